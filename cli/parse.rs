//! Arguments with a syntax of their own.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use sbx_proto::IdRange;

/// An unset shell variable must not quietly select the default.
pub fn non_empty(text: &str) -> Result<String, &'static str> {
    match text {
        "" => Err("it must not be empty"),
        _ => Ok(text.to_owned()),
    }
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
        Ok(&[container_id, host_id, count]) if count > 0 => Ok(IdRange {
            container_id,
            host_id,
            count,
        }),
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
    (
        String::from_utf8_lossy(rev).into_owned(),
        colon.map(|colon| bytes[colon + 1..].to_vec()),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_colon_in_a_time_does_not_start_the_path() {
        let split = |text| rev_and_path(OsStr::new(text));
        assert_eq!(split("main@{14:00}"), ("main@{14:00}".into(), None));
        assert_eq!(
            split("main@{14:00}:a:b"),
            ("main@{14:00}".into(), Some(b"a:b".into()))
        );
        assert_eq!(split(":{a"), (String::new(), Some(b"{a".into())));
    }
}
