//! The records of a pax extended header. Values are bytes, and may hold newlines.

use bstr::{BString, ByteSlice};
use sbx_store::objects::Timestamp;

const XATTR_PREFIX: &[u8] = b"SCHILY.xattr.";
const NANOS: u32 = 1_000_000_000;

pub(super) type Record = (BString, BString);

pub(super) fn parse(mut bytes: &[u8]) -> Option<Vec<Record>> {
    let mut records = Vec::new();
    while bytes.first().is_some_and(|byte| *byte != 0) {
        let digits = bytes.find_byte(b' ')?;
        let record = bytes.split_off(..usize::try_from(number(&bytes[..digits])?).ok()?)?;
        let (key, value) = record.get(digits + 1..)?.strip_suffix(b"\n")?.split_once_str("=")?;
        records.push((key.into(), value.into()));
    }
    Some(records)
}

pub(super) fn put(out: &mut Vec<u8>, key: impl AsRef<[u8]>, value: impl AsRef<[u8]>) {
    let (key, value) = (key.as_ref(), value.as_ref());
    let rest = key.len() + value.len() + 3;
    // The length counts its own digits.
    let digits = |len: usize| len.ilog10() as usize + 1;
    let len = rest + digits(rest + digits(rest));
    out.extend([len.to_string().as_bytes(), b" ", key, b"=", value, b"\n"].concat());
}

pub(super) fn number(text: &[u8]) -> Option<u64> {
    text.to_str().ok()?.parse().ok()
}

pub(super) fn parse_time(text: &[u8]) -> Option<Timestamp> {
    let text = text.to_str().ok()?;
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    if !fraction.bytes().all(|byte| byte.is_ascii_digit()) {
        return None;
    }
    let (seconds, nanos): (i64, u32) =
        (whole.parse().ok()?, format!("{fraction:0<9.9}").parse().ok()?);
    Some(if text.starts_with('-') && nanos > 0 {
        Timestamp { seconds: seconds.checked_sub(1)?, nanos: NANOS - nanos }
    } else {
        Timestamp { seconds, nanos }
    })
}

pub(super) fn format_time(Timestamp { seconds, nanos }: Timestamp) -> String {
    match (seconds, nanos) {
        (_, 0) => seconds.to_string(),
        (..0, _) => format!("-{}.{:09}", -(seconds + 1), NANOS - nanos),
        _ => format!("{seconds}.{nanos:09}"),
    }
}

/// Escaped as GNU tar does it.
pub(super) fn xattr_key(name: &[u8]) -> Vec<u8> {
    [XATTR_PREFIX, &name.replace("%", "%25").replace("=", "%3D")].concat()
}

pub(super) fn xattr_name(key: &[u8]) -> Option<BString> {
    if key == b"RHT.security.selinux" {
        return Some("security.selinux".into());
    }
    Some(key.strip_prefix(XATTR_PREFIX)?.replace("%3D", "=").replace("%25", "%").into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn records_of_every_length_round_trip() {
        for len in 0..1100 {
            let (mut bytes, value) = (Vec::new(), vec![b'\n'; len]);
            put(&mut bytes, "k", &value);
            assert_eq!(parse(&bytes), Some(vec![("k".into(), value.into())]));
        }
    }

    #[test]
    fn times_before_the_epoch_count_backwards() {
        for (text, seconds, nanos) in
            [("-1.250000000", -2, 750_000_000), ("-0.500000000", -1, 500_000_000), ("7", 7, 0)]
        {
            assert_eq!(parse_time(text.as_bytes()), Some(Timestamp { seconds, nanos }));
            assert_eq!(format_time(Timestamp { seconds, nanos }), text);
        }
    }
}
