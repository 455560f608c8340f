//! Runs another program, for a limited time.

use std::io::{self, ErrorKind, PipeReader, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Output, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{Signal, killpg};
use nix::sys::wait::{Id, WaitPidFlag, waitid};
use nix::unistd::Pid;

/// A program that prints more than this on one stream is stopped, before it fills the memory.
const MAX_OUTPUT: usize = 256 << 20;

/// Runs `command` in a process group of its own, feeds it `input`, and captures what it prints.
///
/// After `timeout` the whole group is killed, and the error's kind is [`ErrorKind::TimedOut`].
/// A program that exits in time is not waited for further, whatever it left in the background.
pub fn run(command: &mut Command, input: Option<&[u8]>, timeout: Duration) -> io::Result<Output> {
    let stdin = if input.is_some() { Stdio::piped() } else { Stdio::null() };
    command.process_group(0).stdin(stdin).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn()?;
    let pid = Pid::from_raw(child.id().cast_signed());

    let printed = converse(&mut child, pid, input.unwrap_or_default(), timeout);
    if printed.is_err() {
        // The child is not reaped yet, so the id cannot have passed to anyone else.
        let _ = killpg(pid, Signal::SIGKILL);
        let _ = child.kill();
    }
    let status = child.wait()?;
    let (stdout, stderr) = printed?;
    Ok(Output { status, stdout, stderr })
}

/// Serves the child's pipes until it exits, and returns its stdout and stderr.
fn converse(
    child: &mut Child,
    pid: Pid,
    mut input: &[u8],
    timeout: Duration,
) -> io::Result<(Vec<u8>, Vec<u8>)> {
    let started = Instant::now();
    let exit = closed_on_exit(pid)?;
    let mut stdin = nonblocking(child.stdin.take())?;
    let mut stdout = nonblocking(child.stdout.take())?;
    let mut stderr = nonblocking(child.stderr.take())?;
    let mut printed = (Vec::new(), Vec::new());
    loop {
        let Some(left) = timeout.checked_sub(started.elapsed()) else {
            let limit = humantime::format_duration(timeout);
            return Err(io::Error::new(ErrorKind::TimedOut, format!("timed out after {limit}")));
        };
        let mut waiting = vec![PollFd::new(exit.as_fd(), PollFlags::POLLIN)];
        waiting.extend(stdin.iter().map(|pipe| PollFd::new(pipe.as_fd(), PollFlags::POLLOUT)));
        waiting.extend(stdout.iter().map(|pipe| PollFd::new(pipe.as_fd(), PollFlags::POLLIN)));
        waiting.extend(stderr.iter().map(|pipe| PollFd::new(pipe.as_fd(), PollFlags::POLLIN)));
        let millis = PollTimeout::try_from(left.as_millis() + 1).unwrap_or(PollTimeout::MAX);
        match poll(&mut waiting, millis) {
            Ok(_) | Err(Errno::EINTR) => {}
            Err(errno) => return Err(errno.into()),
        }
        let exited = waiting[0].any().unwrap_or(false);

        feed(&mut stdin, &mut input);
        drain(&mut stdout, &mut printed.0)?;
        drain(&mut stderr, &mut printed.1)?;
        if exited {
            return Ok(printed);
        }
    }
}

/// A pipe that closes when the process exits, so that one `poll` waits for everything.
fn closed_on_exit(pid: Pid) -> io::Result<PipeReader> {
    let (reader, writer) = io::pipe()?;
    thread::Builder::new().spawn(move || {
        let leave_unreaped = WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT;
        while waitid(Id::Pid(pid), leave_unreaped) == Err(Errno::EINTR) {}
        drop(writer);
    })?;
    Ok(reader)
}

fn nonblocking<P: AsFd>(pipe: Option<P>) -> io::Result<Option<P>> {
    if let Some(pipe) = &pipe {
        fcntl(pipe, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
    }
    Ok(pipe)
}

/// Writes what fits, and closes the pipe once all is written or the program has stopped reading.
fn feed(pipe: &mut Option<impl Write>, input: &mut &[u8]) {
    let Some(open) = pipe else { return };
    match open.write(input) {
        Ok(written) if written < input.len() => *input = &input[written..],
        Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
        _ => *pipe = None,
    }
}

/// Reads what is there, and closes the pipe at its end.
fn drain(pipe: &mut Option<impl Read>, printed: &mut Vec<u8>) -> io::Result<()> {
    let Some(open) = pipe else { return Ok(()) };
    let room = MAX_OUTPUT.saturating_sub(printed.len()) as u64;
    match open.take(room).read_to_end(printed) {
        Ok(_) if printed.len() >= MAX_OUTPUT => return Err(io::Error::other("printed too much")),
        Ok(_) => *pipe = None,
        Err(error) if error.kind() == ErrorKind::WouldBlock => {}
        Err(error) => return Err(error),
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const AMPLE: Duration = Duration::from_secs(60);

    fn shell(script: &str, input: Option<&[u8]>, timeout: Duration) -> io::Result<Output> {
        run(Command::new("sh").args(["-c", script]), input, timeout)
    }

    #[test]
    fn both_streams_and_the_status_are_captured() {
        let output = shell("cat; echo out; echo err >&2; exit 3", None, AMPLE).unwrap();
        assert_eq!(output.status.code(), Some(3));
        assert_eq!((&output.stdout[..], &output.stderr[..]), (&b"out\n"[..], &b"err\n"[..]));
    }

    #[test]
    fn input_larger_than_a_pipe_passes_through_or_is_ignored() {
        let input = vec![b'x'; 3 << 20];
        assert!(shell("cat", Some(&input), AMPLE).unwrap().stdout == input);
        assert!(shell("true", Some(&input), AMPLE).unwrap().status.success());
    }

    #[test]
    fn a_time_out_kills_grandchildren_too() {
        let folder = tempfile::tempdir().unwrap();
        let lock = std::fs::File::create(folder.path().join("lock")).unwrap();
        let script = format!("flock {}/lock sleep 100000 & wait", folder.path().display());
        let error = shell(&script, None, Duration::from_millis(300)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::TimedOut);
        // A survivor would hold the lock for ever.
        lock.lock().unwrap();
    }

    #[test]
    fn a_background_child_that_keeps_the_pipes_open_is_not_waited_for() {
        let output = shell("sleep 600 & echo $!", None, AMPLE).unwrap();
        let pid = String::from_utf8(output.stdout).unwrap().trim().parse().unwrap();
        nix::sys::signal::kill(Pid::from_raw(pid), Signal::SIGKILL).unwrap();
    }

    #[test]
    fn endless_output_is_cut_off() {
        let error = shell("cat /dev/zero", None, AMPLE).unwrap_err();
        assert_eq!(error.to_string(), "printed too much");
    }

    #[test]
    fn a_missing_program_is_an_error() {
        let error = run(&mut Command::new("/nonexistent/program"), None, AMPLE).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::NotFound);
    }
}
