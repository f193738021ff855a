//! The patterns of one `.sbxignore` or `.gitignore`.

use std::borrow::Cow;

use bstr::ByteSlice;
use foldhash::HashMap;

use super::glob::{BadGlob, Glob};
use super::path;

/// How much of a path's end picks the patterns that are tried on it.
const ENDING_BYTES: usize = 12;

#[derive(Debug, Default)]
pub struct IgnoreFile {
    /// By the bytes with which a match must end, and then in the file's order.
    patterns: HashMap<Vec<u8>, Vec<Pattern>>,
    ending_lengths: Vec<usize>,
    /// The lines that match nothing, by number.
    pub bad_lines: Vec<(usize, BadGlob)>,
}

#[derive(Debug)]
struct Pattern {
    line: usize,
    glob: Glob,
    ignores: bool,
    only_dirs: bool,
    /// It is for the whole path, not just the last name.
    is_anchored: bool,
}

impl IgnoreFile {
    pub const MAX_BYTES: usize = 1 << 20;

    pub fn parse(bytes: &[u8]) -> Self {
        let (text, mut file) = (decode(bytes), Self::default());
        // Among lines that end in LF, a CR can be part of a name.
        let line_end = if text.contains(&b'\n') { "\n" } else { "\r" };
        for (number, line) in (1..).zip(text.split_str(line_end)) {
            match Pattern::parse(number, line) {
                Ok(None) => {}
                Ok(Some(pattern)) => {
                    let ending = pattern.glob.ending(ENDING_BYTES);
                    if !file.ending_lengths.contains(&ending.len()) {
                        file.ending_lengths.push(ending.len());
                    }
                    file.patterns.entry(ending).or_default().push(pattern);
                }
                Err(reason) => file.bad_lines.push((number, reason)),
            }
        }
        file
    }

    /// Whether the last pattern that matches `path`, which starts at this file's directory, ignores
    /// it. What is ignored with one of its parents is for the caller to know.
    pub fn verdict(&self, path: &[u8], is_dir: bool) -> Option<bool> {
        let name = path::split(path).1;
        let matches = |pattern: &&Pattern| {
            (is_dir || !pattern.only_dirs)
                && pattern.glob.matches(if pattern.is_anchored { path } else { name })
        };
        let last_match = |length: &usize| {
            self.patterns.get(&path[path.len().checked_sub(*length)?..])?.iter().rfind(matches)
        };
        let found = self.ending_lengths.iter().filter_map(last_match);
        found.max_by_key(|pattern| pattern.line).map(|pattern| pattern.ignores)
    }
}

impl Pattern {
    fn parse(number: usize, line: &[u8]) -> Result<Option<Self>, BadGlob> {
        let line = without_trailing_spaces(line.strip_suffix(b"\r").unwrap_or(line));
        if line.is_empty() || line.starts_with(b"#") {
            return Ok(None);
        }
        let signless = line.strip_prefix(b"!").unwrap_or(line);
        let glob = signless.strip_suffix(b"/").unwrap_or(signless);
        Ok(Some(Self {
            line: number,
            glob: Glob::by_names(glob.strip_prefix(b"/").unwrap_or(glob))?,
            ignores: !line.starts_with(b"!"),
            only_dirs: signless.ends_with(b"/"),
            is_anchored: glob.contains(&b'/'),
        }))
    }
}

/// An escaped space stays.
fn without_trailing_spaces(line: &[u8]) -> &[u8] {
    let end = line.rfind_not_byteset(" ").map_or(0, |last| last + 1);
    let escapes = line[..end].iter().rev().take_while(|byte| **byte == b'\\').count();
    &line[..line.len().min(end + escapes % 2)]
}

/// The bytes as they are, unless a byte order mark says more.
fn decode(bytes: &[u8]) -> Cow<'_, [u8]> {
    let utf16 = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        let units = Vec::from_iter(rest.as_chunks().0.iter().map(|pair| unit(*pair)));
        String::from_utf16_lossy(&units).into_bytes().into()
    };
    match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => rest.into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_at_the_size_limit_is_obeyed() {
        let lines = (0..).map(|number| format!("cache{number}/**/*.t[m]p{number}\n"));
        let text = Vec::from_iter(lines.flat_map(String::into_bytes).take(IgnoreFile::MAX_BYTES));
        let file = IgnoreFile::parse(&text);
        assert_eq!(file.verdict(b"cache30000/a/b.tmp30000", false), Some(true));
        assert_eq!(file.verdict(b"cache30000/a/b.tmp30001", false), None);
    }

    #[test]
    fn forms_that_git_does_not_read_lose_no_file() {
        let utf16 = |text: &str| Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes));
        for text in [utf16("\u{feff}*.log\r\n!a.log"), b"*.log\r!a.log\r".into()] {
            let file = IgnoreFile::parse(&text);
            let verdicts = [&b"b.log"[..], b"a.log", b"c"].map(|path| file.verdict(path, false));
            assert_eq!(verdicts, [Some(true), Some(false), None]);
        }
        // Git would stop at the first NUL, and ignore everything.
        let unmarked = IgnoreFile::parse(&utf16("*.log"));
        assert_eq!(unmarked.verdict(b"c", false), None);
        assert_eq!(unmarked.bad_lines, [(1, BadGlob::Nul)]);
    }
}
