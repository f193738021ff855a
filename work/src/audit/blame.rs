//! Which commit wrote each line of a file.
//!
//! Lines are handed from a commit to whichever parent already had them, newest commit first.
//! Those that no parent takes are the commit's own.

use std::collections::BTreeMap;
use std::sync::Arc;

use bstr::BString;
use sbx_store::content::patch::{self, MAX_TEXT_BYTES};
use sbx_store::content::{diff, dir, read};
use sbx_store::history::Held;
use sbx_store::objects::{CommitId, Entry};
use sbx_store::{Error, Result, Store, Task};
use similar::DiffOp;

use super::Summaries;
use super::versions::{surely_kept, witness};
use crate::ext4;
use crate::ext4::DiskError;

#[derive(Debug)]
pub struct Blame {
    pub text: Vec<u8>,
    /// For each line: where it came from, and its index in the file there.
    pub lines: Vec<(Arc<Origin>, usize)>,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Origin {
    pub commit: CommitId,
    /// What the file was called then.
    pub path: BString,
    /// The commits just before it cannot be read, so the line may be theirs.
    pub approximate: bool,
}

/// A line's index in some version of the file, and in the one asked about.
type Line = (usize, usize);

struct Version {
    commit: Held,
    path: BString,
    text: Arc<Vec<u8>>,
}

struct Blamer<'a> {
    store: &'a Store,
    task: &'a Task,
    summaries: Summaries<'a>,
    /// By generation, so that a commit's turn comes after all its children's.
    suspects: BTreeMap<(u64, CommitId, BString), (Version, Vec<Line>)>,
    settled: Vec<Option<(Arc<Origin>, usize)>>,
}

/// `path` is normalised, and may lead into a disk.
pub fn blame(store: &Store, task: &Task, commit: &Held, path: &[u8]) -> Result<Blame> {
    let view = ext4::view(store, task);
    let text = read::to_vec(&view, view.content(&commit.tree, path)?, MAX_TEXT_BYTES)?
        .ok_or_else(|| Error::limit("the size in bytes of a file to blame", MAX_TEXT_BYTES))?;
    if !patch::is_text(&text) {
        return Err(Error::invalid("path", path, "it is not a text file"));
    }
    let count = patch::lines(&text).len();
    let mut blamer = Blamer {
        store,
        task,
        summaries: Summaries::new(store, task, true),
        suspects: BTreeMap::new(),
        settled: vec![None; count],
    };
    let newest =
        Version { commit: commit.clone(), path: path.into(), text: Arc::new(text.clone()) };
    blamer.suspect(newest, (0..count).map(|line| (line, line)).collect());
    while let Some((_, (version, lines))) = blamer.suspects.pop_last() {
        task.check()?;
        blamer.examine(version, lines)?;
    }
    Ok(Blame { text, lines: blamer.settled.into_iter().flatten().collect() })
}

impl Blamer<'_> {
    fn suspect(&mut self, version: Version, lines: Vec<Line>) {
        if !lines.is_empty() {
            let key = (version.commit.generation, version.commit.id, version.path.clone());
            self.suspects.entry(key).or_insert((version, Vec::new())).1.extend(lines);
        }
    }

    fn examine(&mut self, version: Version, mut lines: Vec<Line>) -> Result<()> {
        let unchanged_since = self.skip_unchanged(version.commit.id, &version.path)?;
        if unchanged_since != version.commit.id {
            self.suspect(Version { commit: self.store.hold(unchanged_since)?, ..version }, lines);
            return Ok(());
        }
        let (mut earlier, mut approximate) = (Vec::new(), false);
        for parent in &version.commit.parents {
            let witness = witness(self.store, self.task, Some(*parent), &version.path)?;
            approximate |= witness.after_gap;
            match witness.commit.map_or(Ok(None), |parent| self.version_in(parent, &version)) {
                Ok(Some(same)) if same.text == version.text => {
                    self.suspect(same, lines);
                    return Ok(());
                }
                Err(error) if error.fault::<DiskError>().is_some() => approximate = true,
                found => earlier.extend(found?),
            }
        }
        for old in earlier {
            let sources = line_sources(&old.text, &version.text);
            let passed = lines.iter().filter_map(|(now, asked)| Some((sources[*now]?, *asked)));
            self.suspect(old, passed.collect());
            lines.retain(|(now, _)| sources[*now].is_none());
        }
        if approximate && !lines.is_empty() {
            self.task
                .warn("some commits were thinned or cannot be read, so some lines may be older");
        }
        let origin =
            Arc::new(Origin { commit: version.commit.id, path: version.path, approximate });
        for (now, asked) in lines {
            self.settled[asked] = Some((Arc::clone(&origin), now));
        }
        Ok(())
    }

    /// Follows first parents for as long as summaries show that the path stayed as it was.
    fn skip_unchanged(&mut self, mut id: CommitId, path: &[u8]) -> Result<CommitId> {
        loop {
            self.task.check()?;
            let summary = self.summaries.take(id)?;
            match summary.parents.first() {
                Some(parent) if surely_kept(self.store, &summary, path)? => id = *parent,
                _ => return Ok(id),
            }
        }
    }

    /// The same file in `parent`, if it was text there.
    fn version_in(&self, parent: Held, child: &Version) -> Result<Option<Version>> {
        let objects = self.store.objects().as_ref();
        let stored = |commit: &Held| -> Result<_> {
            Ok(dir::lookup(objects, &commit.tree, &child.path)?.and_then(|entry| entry.content()))
        };
        let same = |commit, path| Some(Version { commit, path, text: Arc::clone(&child.text) });
        match (stored(&parent)?, stored(&child.commit)?) {
            (Some(old), Some(new)) if old == new => return Ok(same(parent, child.path.clone())),
            (None, new @ Some(_)) => {
                let changes = diff::trees(objects, Some(&parent.tree), &child.commit.tree, &[])?;
                let moved = changes.into_iter().find(|change| {
                    change.new.is_none() && change.old.as_ref().and_then(Entry::content) == new
                });
                return Ok(moved.and_then(|change| same(parent, change.path)));
            }
            _ => {}
        }
        let view = ext4::view(self.store, self.task);
        let content = view.lookup(&parent.tree, &child.path)?.and_then(|entry| entry.content());
        let text =
            content.map_or(Ok(None), |content| read::to_vec(&view, content, MAX_TEXT_BYTES))?;
        Ok(text.filter(|text| patch::is_text(text)).map(|text| Version {
            commit: parent,
            path: child.path.clone(),
            text: Arc::new(text),
        }))
    }
}

/// For each line of `new`, the line of `old` that it was.
fn line_sources(old: &[u8], new: &[u8]) -> Vec<Option<usize>> {
    let (old, new) = (patch::lines(old), patch::lines(new));
    let mut sources = vec![None; new.len()];
    for op in patch::diff_lines(&old, &new) {
        if let DiffOp::Equal { .. } = op {
            op.new_range().zip(op.old_range()).for_each(|(new, old)| sources[new] = Some(old));
        }
    }
    sources
}
