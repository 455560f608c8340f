//! Stops fwagent before each system call that changes a file or the firewall.
//!
//! strace can inject a fault too, but it counts each call and each thread apart, and cannot fill a
//! disk at that moment.

use std::fs::{self, File};
use std::io;
use std::mem::offset_of;
use std::os::unix::fs::FileExt;
use std::process::Stdio;

use nix::libc;
use nix::sys::ptrace::{self, Options};
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;

use super::host::Host;
use super::run::{Run, spawn, write};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// Creating, writing or syncing a file that nobody reads yet.
    Draft,
    /// Writing to a file under its real name.
    Write,
    /// A rename, link, unlink or mkdir.
    Name,
    /// A transaction for the kernel to check or to commit.
    Transaction,
    Exit,
}

pub enum Then {
    Continue,
    Kill,
    /// The kernel makes the transaction, and does not acknowledge it.
    LoseAnswer,
    /// The kernel discards the transaction, and says nothing.
    LoseRequest,
}

impl Host {
    /// Calls `before` ahead of each step of each thread. The programs that fwagent starts run freely.
    pub fn fwagent_stepwise(
        &self,
        arguments: &str,
        before: impl FnMut(Step) -> Then + Send,
    ) -> Run {
        self.fwagent_stepwise_under("", arguments, before)
    }

    /// The wrapper must leave its process id to fwagent.
    pub fn fwagent_stepwise_under(
        &self,
        wrapper: &str,
        arguments: &str,
        before: impl FnMut(Step) -> Then + Send,
    ) -> Run {
        write("gate", "read -r _; exec \"$@\"");
        let mut command = self.fwagent_command(&format!("sh gate {wrapper}"), arguments);
        let run = self.enter(|| {
            #[expect(clippy::zombie_processes, reason = "`follow` waits for it")]
            let mut child = spawn(command.stdin(Stdio::piped()));
            let pid = Pid::from_raw(child.id().cast_signed());
            let options = Options::PTRACE_O_TRACESYSGOOD | Options::PTRACE_O_TRACECLONE;
            ptrace::seize(pid, options).expect("these tests need ptrace");
            ptrace::interrupt(pid).unwrap();
            drop(child.stdin.take());
            Run {
                code: follow(pid, before),
                stdout: io::read_to_string(child.stdout.unwrap()).unwrap(),
                stderr: io::read_to_string(child.stderr.unwrap()).unwrap(),
            }
        });
        run.shown()
    }
}

/// Gives the exit code, or `None` after a kill.
fn follow(process: Pid, mut before: impl FnMut(Step) -> Then) -> Option<i32> {
    let only_ours = WaitPidFlag::__WALL | WaitPidFlag::__WNOTHREAD;
    loop {
        let (thread, signal) = match waitpid(None, Some(only_ours)).unwrap() {
            WaitStatus::Exited(pid, code) if pid == process => return Some(code),
            WaitStatus::Signaled(pid, ..) if pid == process => return None,
            WaitStatus::PtraceSyscall(thread) => {
                match next_step(thread).map(&mut before) {
                    Some(Then::Kill) => kill(process, Signal::SIGKILL).unwrap(),
                    Some(Then::LoseAnswer) => silence(thread, false).unwrap(),
                    Some(Then::LoseRequest) => silence(thread, true).unwrap(),
                    Some(Then::Continue) | None => {}
                }
                (thread, None)
            }
            WaitStatus::PtraceEvent(thread, ..) => (thread, None),
            WaitStatus::Stopped(thread, signal) => (thread, Some(signal)),
            _ => continue,
        };
        // This fails for a thread that has just been killed.
        let _ = ptrace::syscall(thread, signal);
    }
}

fn next_step(thread: Pid) -> Option<Step> {
    if ptrace::syscall_info(thread).ok()?.op != libc::PTRACE_SYSCALL_INFO_ENTRY {
        return None;
    }
    let (number, arguments) = system_call(thread)?;
    let argument = |index: usize| arguments.get(index).copied();
    match number {
        libc::SYS_write | libc::SYS_writev | libc::SYS_pwrite64 => {
            let file = fs::read_link(format!("/proc/{thread}/fd/{}", argument(0)?)).ok()?;
            let is_draft = file.file_name()?.as_encoded_bytes().starts_with(b".");
            file.starts_with("/run").then_some(if is_draft { Step::Draft } else { Step::Write })
        }
        libc::SYS_openat => (argument(2)? & libc::O_CREAT as u64 != 0).then_some(Step::Draft),
        libc::SYS_fsync | libc::SYS_fdatasync => Some(Step::Draft),
        libc::SYS_renameat | libc::SYS_renameat2 => Some(Step::Name),
        libc::SYS_linkat | libc::SYS_unlinkat | libc::SYS_mkdirat => Some(Step::Name),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_rename | libc::SYS_link | libc::SYS_unlink | libc::SYS_mkdir => Some(Step::Name),
        libc::SYS_sendto => transaction_at(thread, argument(1)?),
        libc::SYS_sendmsg => transaction_at(thread, word_at(thread, parts_of(thread)?)?),
        libc::SYS_exit_group => Some(Step::Exit),
        _ => None,
    }
}

fn system_call(thread: Pid) -> Option<(libc::c_long, Vec<u64>)> {
    let call = fs::read_to_string(format!("/proc/{thread}/syscall")).ok()?;
    let mut words = call.split_whitespace();
    let number = words.next()?.parse().ok()?;
    Some((number, words.map_while(|word| u64::from_str_radix(word.get(2..)?, 16).ok()).collect()))
}

/// The address of the `iovec`s of a `sendmsg`.
fn parts_of(thread: Pid) -> Option<u64> {
    word_at(thread, system_call(thread)?.1.get(1)? + offset_of!(libc::msghdr, msg_iov) as u64)
}

/// Edits the batch that `thread` is about to send, so that it asks for no acknowledgement. Its parts
/// are its start, its body and its end, without which the kernel discards it.
fn silence(thread: Pid, loses_its_end: bool) -> Option<()> {
    let memory = File::options().write(true).open(format!("/proc/{thread}/mem")).ok()?;
    let word = |index: usize| Some(parts_of(thread)? + (index * size_of::<usize>()) as u64);
    let mut message = word_at(thread, word(2)?)?;
    let end = message + word_at(thread, word(3)?)?;
    while message < end {
        let flags = u16::from_ne_bytes(peek(thread, message + 6)?) & !(libc::NLM_F_ACK as u16);
        memory.write_all_at(&flags.to_ne_bytes(), message + 6).ok()?;
        message += u64::from(u32::from_ne_bytes(peek(thread, message)?).next_multiple_of(4));
    }
    if loses_its_end {
        memory.write_all_at(&0usize.to_ne_bytes(), word(5)?).ok()?;
    }
    Some(())
}

fn word_at(thread: Pid, address: u64) -> Option<u64> {
    Some(usize::from_ne_bytes(peek(thread, address)?) as u64)
}

fn transaction_at(thread: Pid, message: u64) -> Option<Step> {
    // A netlink message's type follows its length.
    let kind = u16::from_ne_bytes(peek(thread, message + 4)?);
    (i32::from(kind) == libc::NFNL_MSG_BATCH_BEGIN).then_some(Step::Transaction)
}

fn peek<const BYTES: usize>(thread: Pid, address: u64) -> Option<[u8; BYTES]> {
    let mut bytes = [0; BYTES];
    File::open(format!("/proc/{thread}/mem")).ok()?.read_exact_at(&mut bytes, address).ok()?;
    Some(bytes)
}
