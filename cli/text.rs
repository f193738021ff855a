//! Values as people read them. Whatever a user or a sandbox wrote goes through [`Text`] or [`Lines`].

use std::fmt::{self, Display, Write};

use jiff::Timestamp;
use jiff::tz::TimeZone;

/// One line of untrusted text, with control characters and invalid bytes escaped.
pub struct Text<T>(pub T);

/// The same, keeping line breaks and tabs.
pub struct Lines<T>(pub T);

impl<T: AsRef<[u8]>> Display for Text<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        escape(self.0.as_ref(), false, f)
    }
}

impl<T: AsRef<[u8]>> Display for Lines<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        escape(self.0.as_ref(), true, f)
    }
}

fn escape(bytes: &[u8], keep_layout: bool, f: &mut fmt::Formatter<'_>) -> fmt::Result {
    for chunk in bytes.utf8_chunks() {
        let mut chars = chunk.valid().chars().peekable();
        while let Some(c) = chars.next() {
            match c {
                '\n' | '\t' if keep_layout => f.write_char(c)?,
                '\r' if keep_layout && chars.peek() == Some(&'\n') => {}
                '\n' | '\t' | '\r' => write!(f, "{}", c.escape_default())?,
                _ if c.is_ascii_control() => write!(f, "\\x{:02x}", u32::from(c))?,
                _ if c.is_control() || reorders_text(c) => write!(f, "{}", c.escape_unicode())?,
                _ => f.write_char(c)?,
            }
        }
        for byte in chunk.invalid() {
            write!(f, "\\x{byte:02x}")?;
        }
    }
    Ok(())
}

/// Bidirectional overrides can make one file name look like another.
fn reorders_text(c: char) -> bool {
    matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Enough of an id to name it.
pub fn short(id: &str) -> &str {
    id.get(..12).unwrap_or(id)
}

/// The first line of a commit's message.
pub fn subject(message: &str) -> Text<&str> {
    Text(message.lines().next().unwrap_or_default())
}

pub fn size(bytes: u64) -> String {
    const UNITS: [&str; 6] = ["KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
    match bytes.checked_ilog2().unwrap_or(0) as usize / 10 {
        0 => format!("{bytes} B"),
        power => {
            format!("{:.1} {}", bytes as f64 / (1u64 << (10 * power)) as f64, UNITS[power - 1])
        }
    }
}

/// "1 file", "2 files", "2 branches".
pub fn count(number: u64, noun: &str) -> String {
    match number {
        1 => format!("1 {noun}"),
        _ if noun.ends_with("ch") => format!("{number} {noun}es"),
        _ => format!("{number} {noun}s"),
    }
}

/// A reply's time in the local zone.
pub fn time(rfc3339: &str) -> String {
    rfc3339.parse().map_or_else(|_| Text(rfc3339).to_string(), local)
}

/// Seconds since the epoch in the local zone.
pub fn unix_time(seconds: i64) -> String {
    Timestamp::from_second(seconds).map_or_else(|_| format!("@{seconds}"), local)
}

fn local(time: Timestamp) -> String {
    time.to_zoned_datetime(TimeZone::system()).strftime("%Y-%m-%d %H:%M:%S").to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn controls_and_invalid_bytes_are_escaped() {
        let hostile = b"a\x1b[2J\xc2\x9b\xff\r\n\tz\xe2\x80\xae\r";
        assert_eq!(Text(hostile).to_string(), r"a\x1b[2J\u{9b}\xff\r\n\tz\u{202e}\r");
        assert_eq!(Lines(hostile).to_string(), "a\\x1b[2J\\u{9b}\\xff\n\tz\\u{202e}\\r");
    }

    #[test]
    fn sizes_use_binary_units() {
        let sizes = [0, 1023, 1024, 3 << 29, u64::MAX].map(size);
        assert_eq!(sizes, ["0 B", "1023 B", "1.0 KiB", "1.5 GiB", "16.0 EiB"]);
    }
}
