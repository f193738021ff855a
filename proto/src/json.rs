//! How fields print as JSON where their Rust type does not say enough.

use std::fmt::Write;

use serde::{Serialize, Serializer};

/// Bytes as text, losslessly: a byte that is not part of valid UTF-8 becomes `\xNN`.
///
/// So that this can be reversed, a backslash that would itself read as `\xNN` becomes `\x5c`.
/// Every other backslash stays as it is.
pub fn escape(bytes: &[u8]) -> String {
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        let valid = chunk.valid();
        for (at, c) in valid.char_indices() {
            match escaped_byte(&valid.as_bytes()[at..]) {
                Some(_) => text.push_str("\\x5c"),
                None => text.push(c),
            }
        }
        for byte in chunk.invalid() {
            let _ = write!(text, "\\x{byte:02x}");
        }
    }
    text
}

/// The inverse of [`escape`].
pub fn unescape(text: &str) -> Vec<u8> {
    let mut rest = text.as_bytes();
    let mut bytes = Vec::with_capacity(rest.len());
    while let Some(&first) = rest.first() {
        let (byte, width) = escaped_byte(rest).map_or((first, 1), |byte| (byte, 4));
        bytes.push(byte);
        rest = &rest[width..];
    }
    bytes
}

fn escaped_byte(text: &[u8]) -> Option<u8> {
    let [b'\\', b'x', high, low, ..] = *text else {
        return None;
    };
    let digit = |digit: u8| char::from(digit).to_digit(16);
    u8::try_from(digit(high)? * 16 + digit(low)?).ok()
}

/// A `bytes` field: single, optional or repeated.
pub(crate) trait BytesField {
    fn write<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error>;
}

impl BytesField for Vec<u8> {
    fn write<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&escape(self))
    }
}

impl BytesField for Option<Vec<u8>> {
    fn write<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.as_deref().map(escape).serialize(serializer)
    }
}

impl BytesField for Vec<Vec<u8>> {
    fn write<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.iter().map(|bytes| escape(bytes)))
    }
}

pub(crate) fn bytes<S: Serializer>(field: &impl BytesField, to: S) -> Result<S::Ok, S::Error> {
    field.write(to)
}

/// Prints an enum by name, or by number if it comes from a newer peer.
pub(crate) fn enumeration<E, S>(number: &i32, to: S) -> Result<S::Ok, S::Error>
where
    E: TryFrom<i32> + Serialize,
    S: Serializer,
{
    match E::try_from(*number) {
        Ok(known) => known.serialize(to),
        Err(_) => number.serialize(to),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Entry, EntryKind};

    #[test]
    fn escaping_round_trips_every_short_string_of_tricky_bytes() {
        let alphabet = [b'\\', b'x', b'5', b'c', 0xff, 0xc3, 0xa9];
        for mut code in 0..alphabet.len().pow(6) {
            let mut bytes = Vec::new();
            while code > 0 {
                bytes.push(alphabet[code % alphabet.len()]);
                code /= alphabet.len();
            }
            assert_eq!(unescape(&escape(&bytes)), bytes);
        }
    }

    #[test]
    fn paths_print_as_text_and_enums_by_name() {
        let entry = Entry {
            path: b"caf\xc3\xa9\\n/\xff".to_vec(),
            kind: EntryKind::CharDevice.into(),
            ..Entry::default()
        };
        let json = serde_json::to_value(entry).unwrap();
        assert_eq!(json["path"], "café\\n/\\xff");
        assert_eq!(json["kind"], "char_device");
    }
}
