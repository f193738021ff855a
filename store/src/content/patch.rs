//! Text patches in git's format.

use std::io::Write;
use std::time::{Duration, Instant};

use similar::{Algorithm, DiffOp};

use crate::objects::{Body, Entry};

/// Larger files count as binary.
pub const MAX_TEXT_BYTES: usize = 16 << 20;
const CONTEXT_LINES: usize = 3;
/// After this a patch is still right, but no longer the shortest.
const PATIENCE: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Patch {
    pub text: Vec<u8>,
    pub lines_added: u64,
    pub lines_removed: u64,
}

pub fn is_text(bytes: &[u8]) -> bool {
    !bytes.contains(&0)
}

/// Lines with their endings. Only a line feed ends one, as in git.
pub fn lines(text: &[u8]) -> Vec<&[u8]> {
    text.split_inclusive(|byte| *byte == b'\n').collect()
}

pub fn diff_lines(old: &[&[u8]], new: &[&[u8]]) -> Vec<DiffOp> {
    similar::capture_diff_slices_deadline(
        Algorithm::Myers,
        old,
        new,
        Some(Instant::now() + PATIENCE),
    )
}

/// One side of a patch: git's mode for the entry, and its text or link target.
pub type Side<'a> = Option<(u32, &'a [u8])>;

/// `None` for what git cannot hold.
pub fn git_mode(entry: &Entry) -> Option<u32> {
    match entry.body {
        Body::File(_) if entry.meta.mode & 0o100 != 0 => Some(0o100755),
        Body::File(_) => Some(0o100644),
        Body::Symlink(_) => Some(0o120000),
        _ => None,
    }
}

fn quoted(prefix: &str, path: &[u8]) -> String {
    let escaped: String = (path.iter())
        .map(|byte| match byte {
            b'"' | b'\\' => format!("\\{}", char::from(*byte)),
            b' '..=b'~' => char::from(*byte).to_string(),
            _ => format!("\\{byte:03o}"),
        })
        .collect();
    if escaped.len() == path.len() {
        format!("{prefix}{escaped}")
    } else {
        format!("\"{prefix}{escaped}\"")
    }
}

impl Patch {
    pub fn between(path: &[u8], old: Side, new: Side) -> Self {
        let mut patch = Self::default();
        match (old, new) {
            _ if old == new => {}
            (Some((from, _)), Some((to, _))) if from >> 12 != to >> 12 => {
                patch.append(path, old, None);
                patch.append(path, None, new);
            }
            _ => patch.append(path, old, new),
        }
        patch
    }

    fn line(&mut self, line: std::fmt::Arguments) {
        let _ = writeln!(self.text, "{line}");
    }

    fn append(&mut self, path: &[u8], old: Side, new: Side) {
        let (a, b) = (quoted("a/", path), quoted("b/", path));
        self.line(format_args!("diff --git {a} {b}"));
        match (old, new) {
            (None, Some((mode, _))) => self.line(format_args!("new file mode {mode:o}")),
            (Some((mode, _)), None) => self.line(format_args!("deleted file mode {mode:o}")),
            (Some((from, _)), Some((to, _))) if from != to => {
                self.line(format_args!("old mode {from:o}\nnew mode {to:o}"))
            }
            _ => {}
        }
        let [before, after] =
            [old, new].map(|side| side.map_or(Vec::new(), |(_, text)| lines(text)));
        if before == after {
            return;
        }
        let tab = if path.contains(&b' ') { "\t" } else { "" };
        let label = |side: Side, name: String| side.map_or("/dev/null".into(), |_| name + tab);
        self.line(format_args!("--- {}\n+++ {}", label(old, a), label(new, b)));
        // Positions are counted here, since an insertion's own index on the other side is loose.
        let mut shift = 0isize;
        for hunk in similar::group_diff_ops(diff_lines(&before, &after), CONTEXT_LINES) {
            let removed: usize = hunk.iter().map(|op| op.old_range().len()).sum();
            let added: usize = hunk.iter().map(|op| op.new_range().len()).sum();
            let start = hunk
                .iter()
                .map(DiffOp::old_range)
                .find(|range| !range.is_empty())
                .map_or(0, |range| range.start);
            let span = |start: usize, len: usize| format!("{},{len}", start + usize::from(len > 0));
            self.line(format_args!(
                "@@ -{} +{} @@",
                span(start, removed),
                span(start.saturating_add_signed(shift), added)
            ));
            shift += added as isize - removed as isize;
            for op in hunk {
                if matches!(op, DiffOp::Equal { .. }) {
                    self.push_lines(b' ', &before[op.old_range()]);
                } else {
                    self.lines_removed += self.push_lines(b'-', &before[op.old_range()]);
                    self.lines_added += self.push_lines(b'+', &after[op.new_range()]);
                }
            }
        }
    }

    fn push_lines(&mut self, sign: u8, lines: &[&[u8]]) -> u64 {
        for line in lines {
            self.text.push(sign);
            self.text.extend_from_slice(line);
            if !line.ends_with(b"\n") {
                self.text.extend_from_slice(b"\n\\ No newline at end of file\n");
            }
        }
        lines.len() as u64
    }
}
