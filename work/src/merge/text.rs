//! Merging text by lines, by git's rule: edits that overlap or touch are a conflict.
//!
//! `similar`'s own merge lets touching edits through, ends lines at a lone CR and has no deadline.

use std::ops::Range;

use sbx_store::content::patch;
use similar::DiffOp;

use super::{Side, Three, agreed};

/// What follows the marker on the first and the last line of a conflict.
#[derive(Clone, Copy)]
pub(super) struct Markers<'a> {
    pub width: usize,
    pub theirs: &'a str,
}

impl<'a> Markers<'a> {
    pub fn new(theirs: &'a str) -> Self {
        Self { width: 7, theirs }
    }

    fn lines(self) -> [String; 3] {
        let [open, middle, close] = ["<", "=", ">"].map(|sign| sign.repeat(self.width));
        [format!("{open} HEAD"), middle, format!("{close} {}", self.theirs)]
    }

    /// How many lines of `text` open or close a conflict.
    pub fn count_in(self, text: &[u8]) -> usize {
        let [open, _, close] = self.lines();
        let text = text.strip_prefix(b"\xef\xbb\xbf").unwrap_or(text);
        let lines = text.split(|byte| *byte == b'\n').map(<[u8]>::trim_ascii_end);
        lines.filter(|line| *line == open.as_bytes() || *line == close.as_bytes()).count()
    }
}

enum Region<'a> {
    Clean(Vec<&'a [u8]>),
    Conflict(Vec<&'a [u8]>, Vec<&'a [u8]>),
}

pub(super) struct TextMerge<'a>(Vec<Region<'a>>);

/// The base's lines `old` became `added` others.
struct Edit {
    old: Range<usize>,
    added: usize,
}

fn edits(base: &[&[u8]], side: &[&[u8]]) -> Vec<Edit> {
    let (mut edits, mut at) = (Vec::<Edit>::new(), 0);
    for op in patch::diff_lines(base, side) {
        let old = at..at + op.old_range().len();
        at = old.end;
        match (op, edits.last_mut()) {
            (DiffOp::Equal { .. }, _) => {}
            (_, Some(last)) if last.old.end == old.start => {
                last.old.end = old.end;
                last.added += op.new_range().len();
            }
            _ => edits.push(Edit { old, added: op.new_range().len() }),
        }
    }
    edits
}

impl<'a> TextMerge<'a> {
    pub fn new(texts: Three<&'a [u8]>) -> Self {
        let [base, ours, theirs] = texts.map(patch::lines);
        let sides = [&ours, &theirs];
        let mut queues = sides.map(|side| edits(&base, side).into_iter().peekable());
        // How far each side has run ahead of the base.
        let mut shifts = [0isize; 2];
        let (mut merge, mut done) = (Self(Vec::new()), 0);
        while let Some(start) = queues.iter_mut().filter_map(|q| Some(q.peek()?.old.start)).min() {
            let (before, mut end) = (shifts, start);
            while let Some((side, edit)) = (0..2)
                .find_map(|side| Some((side, queues[side].next_if(|edit| edit.old.start <= end)?)))
            {
                end = end.max(edit.old.end);
                shifts[side] += edit.added as isize - edit.old.len() as isize;
            }
            let [ours, theirs] = [0, 1].map(|side| {
                &sides[side][start.saturating_add_signed(before[side])
                    ..end.saturating_add_signed(shifts[side])]
            });
            merge.0.push(Region::Clean(base[done..start].into()));
            match agreed([&base[start..end], ours, theirs]) {
                Some(lines) => merge.0.push(Region::Clean(lines.into())),
                None => merge.push_conflict(ours, theirs),
            }
            done = end;
        }
        merge.0.push(Region::Clean(base[done..].into()));
        merge
    }

    /// Lines that both sides start or end with stay outside the markers.
    fn push_conflict(&mut self, ours: &[&'a [u8]], theirs: &[&'a [u8]]) {
        let start = ours.iter().zip(theirs).take_while(|(a, b)| a == b).count();
        let (same, ours, theirs) = (&ours[..start], &ours[start..], &theirs[start..]);
        let end = ours.iter().rev().zip(theirs.iter().rev()).take_while(|(a, b)| a == b).count();
        self.0.extend([
            Region::Clean(same.into()),
            Region::Conflict(ours[..ours.len() - end].into(), theirs[..theirs.len() - end].into()),
            Region::Clean(ours[ours.len() - end..].into()),
        ]);
    }

    pub fn conflicts(&self) -> usize {
        self.0.iter().filter(|region| matches!(region, Region::Conflict(..))).count()
    }

    pub fn favouring(&self, side: Side) -> Vec<u8> {
        let lines = self.0.iter().map(|region| match (region, side) {
            (Region::Clean(lines), _)
            | (Region::Conflict(lines, _), Side::Ours)
            | (Region::Conflict(_, lines), Side::Theirs) => lines.concat(),
        });
        lines.collect::<Vec<_>>().concat()
    }

    pub fn marked(&self, markers: Markers) -> Vec<u8> {
        let [open, middle, close] = markers.lines();
        let mut out = Vec::new();
        for region in &self.0 {
            let (ours, theirs) = match region {
                Region::Clean(lines) => {
                    out.extend(lines.concat());
                    continue;
                }
                Region::Conflict(ours, theirs) => (ours.concat(), theirs.concat()),
            };
            let is_crlf = [&out, &ours, &theirs].iter().any(|text| text.ends_with(b"\r\n"));
            let ending: &[u8] = if is_crlf { b"\r\n" } else { b"\n" };
            for part in [open.as_bytes(), &ours, middle.as_bytes(), &theirs, close.as_bytes()] {
                out.extend_from_slice(part);
                if !out.ends_with(b"\n") {
                    out.extend_from_slice(ending);
                }
            }
        }
        out
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn marked(texts: Three<&str>) -> String {
        String::from_utf8(TextMerge::new(texts.map(str::as_bytes)).marked(Markers::new("x")))
            .unwrap()
    }

    #[test]
    fn edits_that_touch_conflict_and_others_combine() {
        assert_eq!(marked(["a\nb\nc", "A\nb\nc", "a\nb\nC\nd"]), "A\nb\nC\nd");
        assert_eq!(
            marked(["a\nb\n", "A\nb\n", "a\nB\n"]),
            "<<<<<<< HEAD\nA\nb\n=======\na\nB\n>>>>>>> x\n"
        );
    }

    #[test]
    fn markers_follow_the_line_endings_and_start_a_line() {
        let text = marked(["a\r\nb", "a\r\no", "a\r\nt"]);
        assert_eq!(text, "a\r\n<<<<<<< HEAD\r\no\r\n=======\r\nt\r\n>>>>>>> x\r\n");
        assert_eq!(Markers::new("x").count_in(text.as_bytes()), 2);
    }

    #[test]
    fn a_side_that_agrees_or_stands_still_changes_nothing() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut text = || -> String {
            (0..random.usize(..12))
                .map(|_| ["a\n", "b\n", "\n", "c\r"][random.usize(..4)])
                .collect()
        };
        for _ in 0..2000 {
            let (base, side, other) = (text(), text(), text());
            assert_eq!(marked([&base, &side, &base]), side);
            assert_eq!(marked([&base, &base, &side]), side);
            assert_eq!(marked([&base, &side, &side]), side);
            let [one, mirrored] = [[&base, &side, &other], [&base, &other, &side]]
                .map(|texts| TextMerge::new(texts.map(String::as_bytes)));
            assert_eq!(one.favouring(Side::Ours), mirrored.favouring(Side::Theirs));
        }
    }
}
