//! Arguments with a syntax of their own.

use std::env;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use sbx_proto::IdRange;
use sbx_server::Client;

/// An unset shell variable must not quietly select the default.
pub fn non_empty(text: &str) -> Result<String, &'static str> {
    match text {
        "" => Err("it must not be empty"),
        _ => Ok(text.to_owned()),
    }
}

/// A revision, with the times in it pinned to this process's zone, since a server has its own.
pub fn revision(text: &str) -> Result<String, &'static str> {
    non_empty(text).map(|text| pin_times(&text))
}

/// A time such as `2h ago` or `2026-12-25 14:00`, pinned in the same way.
pub fn time(text: &str) -> Result<String, &'static str> {
    non_empty(text).map(|text| pin_time(&text))
}

fn pin_times(revision: &str) -> String {
    let mut parts = revision.split("@{");
    let mut pinned = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        pinned += &match part.split_once('}') {
            Some((time, rest)) => format!("@{{{}}}{rest}", pin_time(time)),
            None => format!("@{{{part}"),
        };
    }
    pinned
}

fn pin_time(text: &str) -> String {
    Client::pin_time(text).unwrap_or_else(|| text.to_owned())
}

/// The directory in which `docker login` keeps this user's logins.
pub fn docker_config() -> Option<PathBuf> {
    let named = env::var_os("DOCKER_CONFIG").filter(|dir| !dir.is_empty());
    named.map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".docker")))
}

/// `KEY=VALUE`.
pub fn pair(text: &str) -> Result<(String, String), &'static str> {
    match text.split_once('=') {
        Some((key, value)) if !key.is_empty() => Ok((key.to_owned(), value.to_owned())),
        _ => Err("expected KEY=VALUE"),
    }
}

/// `CONTAINER:HOST:COUNT`, the columns of `/proc/PID/uid_map`.
pub fn id_range(text: &str) -> Result<IdRange, &'static str> {
    let numbers: Result<Vec<u32>, _> = text.split(':').map(str::parse).collect();
    match numbers.as_deref() {
        Ok(&[container_id, host_id, count]) if count > 0 => {
            Ok(IdRange { container_id, host_id, count })
        }
        _ => Err("expected CONTAINER:HOST:COUNT, such as 0:100000:65536"),
    }
}

/// Splits `REV:PATH`. The path is `None` if there is no colon outside `@{...}`.
pub fn rev_and_path(argument: &OsStr) -> (String, Option<Vec<u8>>) {
    let bytes = argument.as_bytes();
    let mut in_time = false;
    let colon = bytes.iter().position(|&byte| {
        in_time = byte == b'{' || (in_time && byte != b'}');
        byte == b':' && !in_time
    });
    let rev = &bytes[..colon.unwrap_or(bytes.len())];
    (pin_times(&String::from_utf8_lossy(rev)), colon.map(|colon| bytes[colon + 1..].to_vec()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_colon_in_a_time_does_not_start_the_path() {
        let split = |text| rev_and_path(OsStr::new(text));
        let rev = "main@{2026-12-25T14:00:00Z}";
        assert_eq!(split(rev), (rev.into(), None));
        assert_eq!(split("main@{2026-12-25T14:00:00Z}:a:b"), (rev.into(), Some(b"a:b".into())));
        assert_eq!(split(":{a"), (String::new(), Some(b"{a".into())));
    }
}
