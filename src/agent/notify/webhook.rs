//! Posting an alert to a webhook. The URL is a secret, so no failure names any part of it.

use std::time::{Duration, Instant, SystemTime};

use ureq::http::header::{LOCATION, RETRY_AFTER};
use ureq::http::{StatusCode, Uri};

use super::target::{ATTEMPT_TIMEOUT, Failure};
use crate::agent::http;

const MOST_REDIRECTS: usize = 5;
/// Later alerts wait behind the one that is being tried, so a receiver cannot ask for more.
const LONGEST_PAUSE: Duration = Duration::from_secs(300);

pub fn post(url: &str, body: &str) -> Result<(), Failure> {
    let deadline = Instant::now() + ATTEMPT_TIMEOUT;
    let mut url: Uri = url.parse().map_err(|_| Failure::Final("its URL is not valid".into()))?;
    for _ in 0..=MOST_REDIRECTS {
        let client = http::for_webhook(deadline.saturating_duration_since(Instant::now()));
        let answer = client.post(&url).content_type("application/json").send(body);
        let answer = answer.map_err(|error| unreachable(&error, &url))?;
        let header = |name| answer.headers().get(name).and_then(|value| value.to_str().ok());
        let why = format!("HTTP status {}", answer.status().as_u16());
        match (answer.status(), header(LOCATION)) {
            (status, _) if status.is_success() => return Ok(()),
            (status, Some(location)) if status.is_redirection() => {
                url = redirect(&url, location).map_err(|why| Failure::Final(why.into()))?;
            }
            (status, _) if may_pass(status) => {
                let pause = header(RETRY_AFTER).and_then(|value| pause(value, SystemTime::now()));
                return Err(Failure::Passing { why, pause: pause.unwrap_or_default() });
            }
            _ => return Err(Failure::Final(why)),
        }
    }
    Err(Failure::Final("too many redirects".into()))
}

fn may_pass(status: StatusCode) -> bool {
    status.is_server_error()
        || matches!(status, StatusCode::REQUEST_TIMEOUT | StatusCode::TOO_MANY_REQUESTS)
}

fn unreachable(error: &ureq::Error, url: &Uri) -> Failure {
    if matches!(error, ureq::Error::BadUri(_)) {
        return Failure::Final("its URL is not valid".into());
    }
    // An error about a certificate names the host.
    let why = error.to_string().replace(&url.to_string(), "the URL");
    let why = url.host().into_iter().fold(why, |why, host| why.replace(host, "the host"));
    Failure::Passing { why, pause: Duration::ZERO }
}

/// Reads `Retry-After`, which is a number of seconds or a date.
fn pause(value: &str, now: SystemTime) -> Option<Duration> {
    let until_date = || httpdate::parse_http_date(value).ok()?.duration_since(now).ok();
    let asked = value.parse().ok().map(Duration::from_secs).or_else(until_date)?;
    Some(asked.min(LONGEST_PAUSE))
}

/// Where a `Location` header leads from `from`.
fn redirect(from: &Uri, location: &str) -> Result<Uri, &'static str> {
    const INVALID: &str = "a redirect to something that is no HTTP URL";
    let (scheme, authority) = from.scheme_str().zip(from.authority()).ok_or(INVALID)?;
    let (folder, _) = from.path().rsplit_once('/').unwrap_or_default();
    let has_scheme = location.split(['/', '?', '#']).next().is_some_and(|head| head.contains(':'));
    let to = match location.as_bytes() {
        _ if has_scheme => location.into(),
        [b'/', b'/', ..] => format!("{scheme}:{location}"),
        [b'/', ..] => format!("{scheme}://{authority}{location}"),
        [b'?', ..] => format!("{scheme}://{authority}{}{location}", from.path()),
        _ => format!("{scheme}://{authority}{folder}/{location}"),
    };
    let to: Uri = to.parse().map_err(|_| INVALID)?;
    match (scheme, to.scheme_str()) {
        ("https", Some("http")) => Err("a redirect from https to http"),
        (_, Some("http" | "https")) => Ok(to),
        _ => Err(INVALID),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_redirect_may_be_relative_but_never_drops_tls() {
        let from = Uri::from_static("https://me:pw@a.test/x/y?z");
        for (location, to) in [
            ("https://b.test/hook", "https://b.test/hook"),
            ("//b.test/hook", "https://b.test/hook"),
            ("/hook?at=1:2", "https://me:pw@a.test/hook?at=1:2"),
            ("hook", "https://me:pw@a.test/x/hook"),
            ("?new", "https://me:pw@a.test/x/y?new"),
        ] {
            assert_eq!(redirect(&from, location).unwrap(), to);
        }
        for location in ["http://a.test/x", "HTTP://a.test/x", "ftp://a.test/", "a:b", "/a b"] {
            assert!(redirect(&from, location).is_err(), "{location}");
        }
    }

    #[test]
    fn retry_after_is_seconds_or_a_date_and_is_capped() {
        let seconds = |value| pause(value, SystemTime::UNIX_EPOCH).map(|pause| pause.as_secs());
        assert_eq!(seconds("7"), Some(7));
        assert_eq!(seconds("Thu, 01 Jan 1970 00:01:00 GMT"), Some(60));
        assert_eq!(seconds("18446744073709551615"), Some(300));
        assert_eq!(seconds("Fri, 31 Dec 9999 23:59:59 GMT"), Some(300));
        assert_eq!([seconds("-1"), seconds("soon")], [None; 2]);
    }
}
