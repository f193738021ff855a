//! The files that a Makefile makes, as far as its text tells without running any of it.

use std::collections::BTreeSet;

use bstr::{BString, ByteSlice};
use foldhash::{HashMap, HashSet};
use sbx_store::content::path;

const MAX_NESTING: usize = 16;
/// Of text that variables may expand to, in the whole file.
const MAX_EXPANDED_BYTES: usize = 16 << 20;

#[derive(Debug, Default)]
pub(super) struct Targets {
    files: BTreeSet<BString>,
    patterns: Vec<Pattern>,
    /// The files that targets other than phony ones need, and those that are included.
    inputs: BTreeSet<BString>,
    /// Some target lies outside the directory, or could not be worked out.
    is_open_ended: bool,
}

#[derive(Debug)]
struct Pattern {
    /// What stands before and after the `%`.
    start: BString,
    end: BString,
    /// The pattern of a file without which the rule does not apply, if that is known.
    source: Option<BString>,
}

#[derive(Default)]
struct Variables<'a> {
    values: HashMap<&'a [u8], Vec<u8>>,
    budget: usize,
    /// Those that invite another value with `?=`, and whether one has been expanded.
    defaults: HashSet<&'a [u8]>,
    met_default: bool,
}

impl Variables<'_> {
    /// Whatever is not a known variable becomes a `$`.
    fn expand(&mut self, mut text: &[u8], depth: usize) -> Vec<u8> {
        let mut out = Vec::new();
        while let Some((before, after)) = text.split_once_str("$") {
            out.extend(before);
            let mut open = 0;
            let end = after.iter().position(|byte| {
                open += i32::from(b"({".contains(byte)) - i32::from(b")}".contains(byte));
                open <= 0
            });
            let (name, rest) = after.split_at(end.map_or(after.len(), |end| end + 1));
            let name = name.get(1..name.len().saturating_sub(1)).unwrap_or(name);
            self.met_default |= self.defaults.contains(name);
            match self.values.get(name).filter(|it| depth < MAX_NESTING && it.len() < self.budget) {
                Some(value) => {
                    self.budget -= value.len() + 1;
                    out.extend(self.expand(&value.clone(), depth + 1));
                }
                None => out.push(b'$'),
            }
            text = rest;
        }
        [&out, text].concat()
    }
}

impl Targets {
    pub fn parse(text: &[u8]) -> Self {
        let text = text.replace("\r\n", "\n").replace("\\\n", " ");
        let has_search_path = text.contains_str("VPATH") || text.contains_str("vpath");
        let lines = text.lines().map(|line| line.split_str("#").next().unwrap_or_default());
        let mut lines = lines.filter(|line| !line.trim().is_empty()).peekable();
        let mut variables = Variables { budget: MAX_EXPANDED_BYTES, ..Variables::default() };
        let (mut targets, mut rules, mut phony) = (Self::default(), Vec::new(), BTreeSet::new());
        while let Some(line) = lines.next() {
            if line.starts_with(b"\t") {
                targets.is_open_ended |= line.contains_str("../");
                continue;
            }
            let assignment = line
                .split_once_str("=")
                .filter(|(name, _)| !name.trim_end_with(|c| c == ':').contains(&b':'));
            if let Some((name, value)) = assignment {
                let bare = name.trim_end_with(|c| ":?+! \t".contains(c)).fields().last();
                variables.defaults.extend(bare.filter(|_| name.ends_with(b"?")));
                let known = variables.values.entry(bare.unwrap_or_default()).or_default();
                let kept = if name.ends_with(b"+") { &known[..] } else { b"" };
                *known = [kept, value.trim()].join(&b' ').trim().into();
                continue;
            }
            variables.met_default = false;
            variables.expand(line.split_once_str(":").unwrap_or_default().0, 0);
            targets.is_open_ended |= variables.met_default;
            let line = variables.expand(line, 0);
            let Some((made, needs)) = line.split_once_str(":") else {
                if line.fields().next().is_some_and(|it| it.ends_with(b"include")) {
                    targets.is_open_ended = true;
                    targets.inputs.extend(line.fields().skip(1).map(BString::from));
                }
                continue;
            };
            if made.trim() == b".PHONY" {
                phony.extend(needs.fields().map(BString::from));
            }
            let has_recipe =
                needs.contains(&b';') || lines.peek().is_some_and(|it| it.starts_with(b"\t"));
            let needs = needs.split_str(";").next().unwrap_or_default();
            rules.push((made.to_vec(), needs.to_vec(), has_recipe));
        }
        for (made, needs, has_recipe) in rules {
            let made: Vec<_> = made.fields().filter(|it| !phony.contains(it.as_bstr())).collect();
            if made.is_empty() {
                continue;
            }
            targets.inputs.extend(needs.fields().map(BString::from));
            let source = needs.fields().find(|it| it.contains(&b'%'));
            let source = source.filter(|it| !has_search_path && !it.contains(&b'$'));
            // With no recipe, only a program is made: by make's own rules.
            let is_made = |word: &&[u8]| has_recipe || !path::split(word).1.contains(&b'.');
            for word in made.into_iter().filter(is_made) {
                targets.add(word, source);
            }
        }
        targets
    }

    fn add(&mut self, word: &[u8], source: Option<&[u8]>) {
        let inside = path::normalize(word).ok().filter(|_| !word.starts_with(b"/"));
        match inside.filter(|word| !word.contains(&b'$')) {
            None => self.is_open_ended = true,
            Some(word) => match word.split_once_str("%") {
                Some(([], [])) => {}
                Some((start, end)) => self.patterns.push(Pattern {
                    start: start.into(),
                    end: end.into(),
                    source: source.map(BString::from),
                }),
                None => drop(self.files.insert(word)),
            },
        }
    }

    /// Whether a rule makes `path`, which starts at the Makefile's directory, given what `exists`.
    pub fn make(&self, path: &[u8], exists: &dyn Fn(&[u8]) -> bool) -> bool {
        // One step further covers a file that make removes once it has served.
        let is_at_hand = |source: &[u8]| exists(source) || self.make_from(source, exists);
        self.make_from(path, &is_at_hand)
    }

    fn make_from(&self, path: &[u8], is_at_hand: &dyn Fn(&[u8]) -> bool) -> bool {
        let applies = |Pattern { start, end, source }: &Pattern| {
            let stem = path.strip_prefix(&start[..]).and_then(|it| it.strip_suffix(&end[..]));
            stem.is_some_and(|stem| source.iter().all(|it| is_at_hand(&it.replacen("%", stem, 1))))
        };
        self.files.contains(path.as_bstr()) || self.patterns.iter().any(applies)
    }

    pub fn need(&self, path: &[u8]) -> bool {
        self.inputs.contains(path.as_bstr())
    }

    pub fn are_inside(&self) -> bool {
        !self.is_open_ended
    }

    /// The first name of each target's path.
    pub fn tops(&self) -> impl Iterator<Item = &[u8]> {
        let starts = self.patterns.iter().map(|pattern| &pattern.start);
        self.files.iter().chain(starts).filter_map(|path| path::names(path).next())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn targets_are_found_through_variables_patterns_and_continued_lines() {
        let targets = Targets::parse(
            b"CC ?= cc\nOUT := build\r\nPROGRAMS := one \\\r\n two # three\r\nPROGRAMS += four\r\n\
              .PHONY: all\r\nall: $(PROGRAMS)\r\n${PROGRAMS}: main.c\r\n\tcc -o $@ $<\r\n\
              $(OUT)/%.js: %.ts ; tsc $<\r\nmain.c: config.h\r\n",
        );
        let made = ["one", "two", "four", "build/a.js"];
        for path in
            made.into_iter().chain(["all", "three", "main.c", "a.js", "build/b.js", "config.h"])
        {
            assert_eq!(
                targets.make(path.as_bytes(), &|it| it == b"a.ts"),
                made.contains(&path),
                "{path}"
            );
        }
        assert!(targets.are_inside() && targets.need(b"config.h") && !targets.need(b"one"));
    }

    #[test]
    fn a_target_that_is_outside_or_unknown_is_noticed() {
        let endless = "A = $(A)$(A)$(A)$(A)\n$(A): a\n\ttrue";
        let default = "O ?= .\nOUT = $(O)/out\n$(OUT): a ; true";
        for text in
            ["../out: a\n\ttrue", "/out: a ; true", "$(O)/out: a", "include x.mk", endless, default]
        {
            assert!(!Targets::parse(text.as_bytes()).are_inside(), "{text}");
        }
    }
}
