//! Merging a git directory that both sides changed, without running git.
//!
//! Objects are united and refs are merged by name. `HEAD`, the index and any operation under way
//! come together from one side, the leader. A commit that loses its name gets another.

mod refs;
mod reftable;

use std::collections::{BTreeMap, BTreeSet};

use bstr::{BString, ByteSlice};
use sbx_store::Result;
use sbx_store::content::{dir, path};
use sbx_store::objects::{Body, Entry, Meta, Tree};

use self::refs::{Refs, Stack, bytes_of, is_id};
use super::graft::{self, Grafter};
use super::text::TextMerge;
use super::tree::{Merger, Sides};
use super::{ConflictKind, Side, Three, agreed, try_each};

/// Bare repositories and those of submodules count too.
pub(super) fn is_repository(entries: &[Entry]) -> bool {
    let is_dir = |name: &[u8]| dir::named(entries, name).map(|entry| entry.dir().is_some());
    [&b"HEAD"[..], b"objects", b"refs"].map(is_dir) == [Some(false), Some(true), Some(true)]
}

/// What becomes of a name in a git directory.
#[derive(PartialEq)]
enum Treatment {
    /// The leader's, with the other's refs added later.
    Leader,
    /// Nothing is ever removed.
    Union,
    /// Its own rule.
    Special,
    /// As any files, except that ours wins a conflict.
    Files,
}

fn treatment(entry: &Entry) -> Treatment {
    match entry.name.as_slice() {
        b"objects" | b"lfs" => Treatment::Union,
        name if name.starts_with(b"sharedindex.") => Treatment::Union,
        b"config" | b"shallow" | b"index" | b"worktrees" => Treatment::Special,
        b"refs" | b"logs" | b"reftable" | b"rebase-merge" | b"rebase-apply" | b"sequencer" => {
            Treatment::Leader
        }
        name if entry.dir().is_some() || name == b"description" => Treatment::Files,
        _ => Treatment::Leader,
    }
}

fn whose(side: Side) -> &'static str {
    if side == Side::Ours { "our" } else { "their" }
}

/// The merged refs.
struct MergedRefs {
    refs: Refs,
    /// The names given to the other side's commits, each with the name that it had.
    aside: BTreeMap<BString, BString>,
}

/// `stranded` are further commits of the other side that would be left without a name.
fn merge_refs(sides: &Three<Refs>, leader: Side, stranded: Vec<(BString, BString)>) -> MergedRefs {
    let (base, led, other) = (&sides[0], &sides[leader as usize], &sides[leader.other() as usize]);
    let (mut refs, mut losers) = (led.clone(), stranded);
    // The index fits the leader's branch only where the leader left it.
    let is_fixed = |name: &[u8]| name == b"HEAD" || led.branch() == Some(name);
    refs.0.retain(|name, value| {
        is_fixed(name) || other.get(name).is_some() || base.get(name) != Some(value)
    });
    for (name, value) in &other.0 {
        let before = base.get(name);
        if led.get(name) == Some(value) || (before == Some(value) && name != "HEAD") {
            continue;
        } else if !is_fixed(name) && led.get(name) == before && !refs.clashes_with(name) {
            refs.0.insert(name.clone(), value.clone());
        } else if is_id(value) {
            losers.push((name.clone(), value.clone()));
        }
    }
    let aside = losers.into_iter().map(|(name, id)| (refs.keep_aside(&name, &id), name)).collect();
    MergedRefs { refs, aside }
}

/// Merges by lines, and then adds the sections that theirs made and lost to a conflict.
fn merge_config(texts: Three<&[u8]>) -> Vec<u8> {
    let mut merged = TextMerge::new(texts).favouring(Side::Ours);
    let known: BTreeSet<Vec<u8>> =
        merged.lines().chain(texts[0].lines()).map(|line| line.trim().into()).collect();
    let mut is_lost = false;
    for line in texts[2].lines() {
        if line.trim().starts_with(b"[") {
            is_lost = !known.contains(line.trim());
        }
        if is_lost {
            merged.extend((!merged.ends_with(b"\n")).then_some(b'\n'));
            merged.extend(line.iter().chain(b"\n"));
        }
    }
    merged
}

impl Merger<'_> {
    /// `merged` is our directory with the merged attributes, and `lists` are the entries of `sides`.
    pub(super) fn repository(
        &mut self,
        path: &[u8],
        merged: Entry,
        sides: Sides,
        lists: &Three<Vec<Entry>>,
        depth: usize,
    ) -> Result<Option<Entry>> {
        let empty = dir::write(self.writer, &[], None)?;
        let trees = sides
            .map(|entry| graft::tree_of(&merged.meta, entry.and_then(Entry::dir).unwrap_or(empty)));
        let named = |name: &[u8]| lists.each_ref().map(|list| dir::named(list, name));
        let formats = named(b"reftable").map(|entry| entry.is_some());
        let refs = match try_each(trees.each_ref(), |tree| Refs::read(self.writer, tree))? {
            [base, Some(ours), Some(theirs)]
                if formats[1] == formats[2] && ours.has_ids_like(&theirs) =>
            {
                [base.unwrap_or_default(), ours, theirs]
            }
            _ => return self.whole(path, ConflictKind::Binary, sides, &merged),
        };
        let positions = refs.each_ref().map(Refs::position);
        let leader = if positions[1] == positions[0] && positions[2] != positions[0] {
            Side::Theirs
        } else {
            Side::Ours
        };
        let indexes = named(b"index").map(|entry| entry.map(|entry| &entry.body));
        let index = if positions[1] == positions[2] && indexes[1] == indexes[0] {
            Side::Theirs
        } else {
            leader
        };

        let was_in_git = std::mem::replace(&mut self.in_git, true);
        let mut entries =
            self.children(path, lists, depth, |entry| treatment(entry) == Treatment::Files)?;
        self.in_git = was_in_git;
        for (ours, theirs) in dir::pair(&lists[1], &lists[2]) {
            if ours.or(theirs).is_some_and(|entry| treatment(entry) == Treatment::Union) {
                entries.extend(self.union(ours, theirs, depth)?);
            }
        }
        entries.extend(
            lists[leader as usize]
                .iter()
                .filter(|entry| treatment(entry) == Treatment::Leader)
                .cloned(),
        );
        entries.extend(named(b"index")[index as usize].cloned());
        entries.extend(self.combined(named(b"config"), merge_config)?);
        entries.extend(self.shallow(named(b"shallow"), &trees)?);
        let mut stranded = Vec::new();
        entries.extend(self.worktrees(named(b"worktrees"), leader, &mut stranded)?);
        entries.sort_by(|a, b| a.name.cmp(&b.name));
        entries.dedup_by(|a, b| a.name == b.name);

        let tree = graft::tree_of(&merged.meta, dir::write(self.writer, &entries, merged.dir())?);
        let new = merge_refs(&refs, leader, stranded);
        let other = &trees[leader.other() as usize];
        let tree = self.write_refs(&tree, other, &refs[leader as usize], &new)?;
        let place = if path.is_empty() { b".".as_bstr() } else { path.as_bstr() };
        self.report.notes.push(format!(
            "{place}: has the git objects and refs of both sides, with {} HEAD and {} index",
            whose(leader),
            whose(index)
        ));
        for (aside, name) in &new.aside {
            self.report
                .notes
                .push(format!("{place}: {} {name} is kept as {aside}", whose(leader.other())));
        }
        Ok(Some(Entry { body: Body::Dir(tree.root), ..merged }))
    }

    /// Turns the refs of `git`, which are `old`, into `new`. Their logs come from `other`.
    fn write_refs(&self, git: &Tree, other: &Tree, old: &Refs, new: &MergedRefs) -> Result<Tree> {
        let mut grafter = Grafter::new(self.writer, git)?;
        let head =
            dir::find(self.writer, git.root, b"HEAD")?.filter(|head| head.content().is_some());
        let meta = head.map_or(Meta { mode: 0o644, ..git.meta.clone() }, |head| head.meta);
        let gone: Vec<_> = old.0.keys().filter(|name| new.refs.get(name).is_none()).collect();
        if let Some(stack) = Stack::read(self.writer, git)? {
            let changed = new.refs.0.iter().filter(|(name, value)| old.get(name) != Some(value));
            let changed = changed.map(|(name, value)| (name.clone(), Some(value.clone())));
            for (name, bytes) in stack
                .with(&changed.chain(gone.into_iter().map(|name| (name.clone(), None))).collect())?
            {
                let file = self.file(name.as_bytes(), &meta, &bytes)?;
                grafter.put(&path::join(b"reftable", &file.name), Some(&file), &[])?;
            }
            return grafter.finish();
        }
        for name in &gone {
            grafter.put(name, None, &[])?;
            grafter.put(&path::join(b"logs", name), None, &[])?;
        }
        if let Some(packed) =
            dir::find(self.writer, git.root, b"packed-refs")?.filter(|_| !gone.is_empty())
        {
            let text = refs::filter_packed(&bytes_of(self.writer, Some(&packed))?, |name| {
                new.refs.get(name).is_some()
            });
            grafter.put(&packed.name, Some(&self.file(&packed.name, &packed.meta, &text)?), &[])?;
        }
        for (name, value) in new.refs.0.iter().filter(|(name, value)| old.get(name) != Some(value))
        {
            let file =
                self.file(path::split(name).1, &meta, &[value.as_slice(), b"\n"].concat())?;
            grafter.put(name, Some(&file), &[other])?;
            // The log matters most for a stash, whose older entries nothing else refers to.
            let log = dir::lookup(
                self.writer,
                other,
                &path::join(b"logs", new.aside.get(name).unwrap_or(name)),
            )?;
            grafter.put(&path::join(b"logs", name), log.as_ref(), &[other])?;
        }
        grafter.finish()
    }

    /// Everything that either has. A name stands for its content here, so ours can win.
    fn union(
        &self,
        ours: Option<&Entry>,
        theirs: Option<&Entry>,
        depth: usize,
    ) -> Result<Option<Entry>> {
        path::check_depth(depth)?;
        let (Some(our), Some(their)) = (ours, theirs) else { return Ok(ours.or(theirs).cloned()) };
        if our.name == "alternates" {
            return self.united_lines([None, ours, theirs]);
        }
        if our.dir().is_none() || their.dir().is_none() || our.body == their.body {
            return Ok(ours.cloned());
        }
        let [_, our_list, their_list] = self.load([None, ours, theirs])?;
        let entries = dir::pair(&our_list, &their_list)
            .filter_map(|(a, b)| self.union(a, b, depth + 1).transpose());
        let entries = entries.collect::<Result<Vec<_>>>()?;
        Ok(Some(Entry {
            body: Body::Dir(dir::write(self.writer, &entries, our.dir())?),
            ..our.clone()
        }))
    }

    /// The commits whose parents are missing from both `trees`. A side that has a commit and does
    /// not list it has its parents.
    fn shallow(&self, sides: Sides, trees: &Three<Tree>) -> Result<Option<Entry>> {
        let texts = try_each(sides, |entry| bytes_of(self.writer, entry))?;
        let Some(like) = sides[1].or(sides[2]).filter(|_| texts[1] != texts[2]) else {
            return Ok(sides[1].cloned());
        };
        let listed = texts.each_ref().map(|text| text.lines().collect::<BTreeSet<_>>());
        let mut kept: BTreeSet<_> = listed[1].intersection(&listed[2]).copied().collect();
        for (side, other) in [(1, 2), (2, 1)] {
            let ids = listed[side].difference(&listed[other]).copied().collect();
            kept.extend(self.lacking(&trees[other], ids)?);
        }
        let text: Vec<u8> = kept.iter().flat_map(|id| [id, &b"\n"[..]].concat()).collect();
        (!text.is_empty()).then(|| self.file(&like.name, &like.meta, &text)).transpose()
    }

    /// Those of `ids` that are neither loose objects of `git` nor in the index of one of its packs.
    fn lacking<'a>(&self, git: &Tree, mut ids: Vec<&'a [u8]>) -> Result<Vec<&'a [u8]>> {
        let lookup = |name: &[u8]| dir::lookup(self.writer, git, &path::join(b"objects", name));
        let packs = dir::load(self.writer, lookup(b"pack")?.and_then(|packs| packs.dir()))?;
        for index in packs.iter().filter(|file| file.name.ends_with(b".idx")) {
            if !ids.is_empty() {
                let index = bytes_of(self.writer, Some(index))?;
                ids.retain(|id| !hex::decode(id).is_ok_and(|id| index.contains_str(id)));
            }
        }
        let mut lacking = Vec::new();
        for id in ids.into_iter().filter(|id| is_id(id)) {
            lacking.extend(lookup(&path::join(&id[..2], &id[2..]))?.is_none().then_some(id));
        }
        Ok(lacking)
    }

    fn united_lines(&self, [_, ours, theirs]: Sides) -> Result<Option<Entry>> {
        self.combined([None, ours, theirs], |[_, ours, theirs]| {
            let mut seen = BTreeSet::new();
            let lines = ours.lines().chain(theirs.lines()).filter(|line| seen.insert(*line));
            lines.flat_map(|line| [line, b"\n"].concat()).collect()
        })
    }

    /// A file that `combine` makes, if both sides changed it.
    fn combined(
        &self,
        sides: Sides,
        combine: fn(Three<&[u8]>) -> Vec<u8>,
    ) -> Result<Option<Entry>> {
        let bodies = sides.map(|entry| entry.map(|entry| &entry.body));
        match (agreed(bodies), sides[1].or(sides[2])) {
            (Some(body), _) => Ok(sides[if body == bodies[1] { 1 } else { 2 }].cloned()),
            (None, Some(like)) if like.content().is_some() => {
                let texts = try_each(sides, |entry| bytes_of(self.writer, entry))?;
                self.file(&like.name, &like.meta, &combine(texts.each_ref().map(Vec::as_slice)))
                    .map(Some)
            }
            (None, other) => Ok(other.cloned()),
        }
    }

    /// Each linked worktree's `HEAD` and index stay together. A detached `HEAD` that loses is `stranded`.
    fn worktrees(
        &self,
        sides: Sides,
        leader: Side,
        stranded: &mut Vec<(BString, BString)>,
    ) -> Result<Option<Entry>> {
        let Some(folder) = sides[1].or(sides[2]).filter(|_| agreed(sides).is_none()) else {
            return Ok(agreed(sides).flatten().cloned());
        };
        let (lists, mut entries) = (self.load(sides)?, Vec::new());
        for (name, sides) in super::tree::by_name(&lists) {
            let [led, other] = [leader, leader.other()].map(|side| sides[side as usize]);
            entries.extend(agreed(sides).unwrap_or(led.or(other)).cloned());
            if let Some(lost) = other.and_then(Entry::dir).filter(|_| agreed(sides).is_none()) {
                let refs = Refs::read(self.writer, &graft::tree_of(&folder.meta, lost))?
                    .unwrap_or_default();
                let head = refs.get(b"HEAD").filter(|head| is_id(head)).cloned();
                stranded.extend(
                    head.map(|id| ([b"worktrees/", name.as_slice(), b"/HEAD"].concat().into(), id)),
                );
            }
        }
        Ok(Some(Entry {
            body: Body::Dir(dir::write(self.writer, &entries, None)?),
            ..folder.clone()
        }))
    }
}
