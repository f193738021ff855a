//! Conflicts in generated files. Ours is kept, and the merge says so.

use std::collections::BTreeSet;

use bstr::BString;
use sbx_store::content::dir;
use sbx_store::objects::{CommitId, Entry, Tree};
use sbx_store::storage::Objects;

use super::tree::Merger;
use super::{Three, databases};
use crate::generated::{Generated, Made};

pub(super) struct Ignored<'a> {
    objects: &'a dyn Objects,
    /// Ours and theirs.
    sides: [(Tree, Generated<'a>); 2],
    theirs: Option<CommitId>,
    settled: BTreeSet<(Made, BString)>,
}

impl<'a> Ignored<'a> {
    pub fn new(objects: &'a dyn Objects, sides: [&Tree; 2], theirs: Option<CommitId>) -> Self {
        let sides = sides.map(|tree| (tree.clone(), Generated::new(objects, tree)));
        Self { objects, sides, theirs, settled: BTreeSet::new() }
    }

    /// What made `paths`, if each is generated on every side that has it. In doubt it is a conflict.
    pub fn made(&self, paths: &[BString]) -> Option<Made> {
        let mut made = None;
        for (path, (tree, generated)) in
            paths.iter().flat_map(|path| self.sides.iter().map(move |side| (path, side)))
        {
            let Some(entry) = dir::lookup(self.objects, tree, path).ok()? else { continue };
            let kind = generated.kind(path, entry.dir().is_some()).ok()??;
            if kind == Made::Unknown && databases::is_sqlite(self.objects, &entry).ok()? {
                return None;
            }
            made = made.max(Some(kind));
        }
        made
    }

    /// Takes note of a conflict, if it is one that was settled here.
    pub fn note(&mut self, paths: &[BString]) -> bool {
        let settled = self.made(paths).zip(paths.first().cloned());
        settled.map(|settled| self.settled.insert(settled)).is_some()
    }

    /// Whatever may be more than output is named.
    pub fn notes(&self) -> Vec<String> {
        let of_kind = |kind| self.settled.iter().filter(move |it| it.0 == kind).map(|it| &it.1);
        let counted = |kind, noun, remedy| {
            let (first, count) = (of_kind(kind).next()?, of_kind(kind).count());
            let others = if count > 1 { format!(" and {} more", count - 1) } else { String::new() };
            Some(format!("{first}{others}: both sides changed this {noun}; ours is kept, {remedy}"))
        };
        let theirs = self.theirs.map(|id| format!(", and theirs is in {}", id.short()));
        let named = of_kind(Made::Unknown).map(|path| {
            let theirs = theirs.as_deref().unwrap_or_default();
            format!("{path}: both sides changed this ignored file; ours is kept{theirs}")
        });
        (counted(Made::Output, "build output", "until the next build").into_iter())
            .chain(counted(Made::Installed, "installed file", "so install the dependencies again"))
            .chain(named)
            .collect()
    }
}

impl Merger<'_> {
    /// Whether `path` is a tool's cache, such as cargo's. Its files vouch for one another, so a
    /// mixture of two could pass for fresh.
    pub(super) fn is_cache(&self, path: &[u8], lists: &Three<Vec<Entry>>) -> bool {
        lists[1..].iter().all(|list| dir::named(list, b"CACHEDIR.TAG").is_some())
            && self.ignored.as_ref().and_then(|it| it.made(&[path.into()])) == Some(Made::Output)
    }
}
