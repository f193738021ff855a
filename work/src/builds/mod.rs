//! The mtimes to give rewritten files, so that a build afterwards is right.
//!
//! Build tools trust an output that is newer than its sources. A whole commit agrees with itself,
//! so it goes back exactly. Where outputs may stay behind, a rewritten source gets the present time
//! and an output never does.

mod layout;
mod makefile;

use std::collections::{BTreeMap, BTreeSet};

use bstr::BString;
use sbx_store::Result;
use sbx_store::content::diff::{self, Change};
use sbx_store::content::{TreeEditor, dir, links, path};
use sbx_store::objects::{Entry, Meta, Timestamp, Tree};
use sbx_store::storage::{Objects, Writer};

use self::layout::{Layout, Role};

/// Older than any source, and still a date that a zip file can hold in every time zone.
const LONG_AGO: Timestamp = Timestamp { seconds: 315_705_600, nanos: 0 };

/// Which mtimes a restore gives.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Times {
    #[default]
    Stored,
    /// The stored ones, unless a build's output may lie where the restore does not reach.
    Whole,
    /// As if the sources had been edited just now.
    Edited,
    /// The present, for every file that is rewritten.
    Now,
}

/// The mtimes that differ from the stored ones.
pub(crate) type Retimed = BTreeMap<BString, Timestamp>;

/// Rewriting `from` into `to`.
pub(crate) struct Rewriting<'a> {
    pub objects: &'a dyn Objects,
    pub from: &'a Tree,
    pub to: &'a Tree,
    /// When the command began. A source that is stored with a later time is new enough.
    pub began: Timestamp,
}

fn is_rewritten(change: &Change) -> bool {
    let body =
        |entry: &Option<Entry>| entry.clone().map(|it| it.dir().is_none().then_some(it.body));
    body(&change.old) != body(&change.new)
}

impl Rewriting<'_> {
    pub fn times(&self, times: Times) -> Result<Retimed> {
        if times == Times::Stored {
            return Ok(Retimed::new());
        }
        let changes = diff::compare(self.objects, Some(self.from), self.to, &[], true)?;
        let mut layout = Layout::new(self.objects, self.from, self.to);
        let mut sources = Vec::new();
        let mut is_exact = times == Times::Whole;
        for change in &changes {
            if times == Times::Now || layout.role(change)? == Role::Source {
                is_exact = is_exact && !layout.may_build_elsewhere(&change.path)?;
                sources.push(change);
            }
        }
        if is_exact { Ok(Retimed::new()) } else { self.as_edited(sources) }
    }

    fn as_edited(&self, mut sources: Vec<&Change>) -> Result<Retimed> {
        // In their stored order, so that an output that was taken for a source stays as it was.
        sources.sort_by_key(|change| change.new.as_ref().map(|new| new.meta.mtime));
        let (mut now, mut last, mut retimed) = (Timestamp::now(), None, Retimed::new());
        let mut dirs = Vec::new();
        for change in sources {
            let Change { path, old, new, .. } = change;
            if old.is_none() || new.is_none() {
                dirs.push(path::split(path).0);
            }
            let Some(new) = new else { continue };
            let stored = new.meta.mtime;
            if !is_rewritten(change) {
                let present = old.iter().map(|old| old.meta.mtime).find(|time| *time > stored);
                retimed.extend(present.map(|time| (path.clone(), time)));
            } else if stored < self.began {
                if last.replace(stored).is_some_and(|last| last != stored) {
                    now = next(now);
                }
                retimed.insert(path.clone(), noticed_by_python(path, old, new, now));
            }
        }
        // Some builds watch a directory for names that come and go.
        for dir in BTreeSet::from_iter(dirs) {
            let stored = dir::lookup(self.objects, self.to, dir)?.filter(|it| it.dir().is_some());
            retimed
                .extend(stored.filter(|it| it.meta.mtime < self.began).map(|_| (dir.into(), now)));
        }
        Ok(retimed)
    }
}

fn next(Timestamp { seconds, nanos }: Timestamp) -> Timestamp {
    Timestamp {
        seconds: seconds + i64::from(nanos == 999_999_999),
        nanos: (nanos + 1) % 1_000_000_000,
    }
}

/// Python keeps its bytecode while the source has the same size and the same whole second.
fn noticed_by_python(path: &[u8], old: &Option<Entry>, new: &Entry, now: Timestamp) -> Timestamp {
    let seems_same =
        |old: &Entry| (old.size(), old.meta.mtime.seconds) == (new.size(), now.seconds);
    match path.ends_with(b".py") && old.as_ref().is_some_and(seems_same) {
        true => Timestamp { seconds: now.seconds + 1, nanos: 0 },
        false => now,
    }
}

/// `edited` mixes `ours` with parts of other commits, whose times say nothing about ours. Dates it
/// so that whoever builds it gets the right output.
pub fn retime(writer: &Writer, ours: &Tree, edited: &Tree) -> Result<Tree> {
    let changes = diff::compare(writer, Some(ours), edited, &[], true)?;
    let mut layout = Layout::new(writer, ours, edited);
    let (mut sources, mut retimed) = (Vec::new(), Retimed::new());
    for change in &changes {
        let kept = change.old.as_ref().filter(|_| !is_rewritten(change));
        if kept.is_some_and(|kept| kept.dir().is_some()) {
            continue;
        }
        match layout.role(change)? {
            // The same bytes, made later on the other side, are no fresher here.
            Role::Source | Role::Output if kept.is_some() => {
                retimed.extend(kept.map(|kept| (change.path.clone(), kept.meta.mtime)));
            }
            Role::Source => sources.push(change),
            Role::Output if change.new.is_some() && layout.is_built(&change.path)? => {
                retimed.insert(change.path.clone(), LONG_AGO);
            }
            Role::Output | Role::Apart => {}
        }
    }
    let began = Timestamp::now();
    retimed
        .extend(Rewriting { objects: writer, from: ours, to: edited, began }.as_edited(sources)?);
    // The names of one inode have one time.
    for group in links::load(writer, edited)? {
        let time = group.iter().find_map(|path| retimed.get(path)).copied();
        retimed.extend(group.into_iter().filter_map(|path| Some((path, time?))));
    }
    let mut editor = TreeEditor::new(writer, Some(edited))?;
    for (path, mtime) in retimed {
        match editor.file(&path)? {
            Some((meta, body)) => editor.set(&path, Meta { mtime, ..meta }, body)?,
            None => {
                let Some(dir) = dir::lookup(writer, edited, &path)? else { continue };
                editor.set_dir(&path, Meta { mtime, ..dir.meta })?;
            }
        }
    }
    editor.finish()
}
