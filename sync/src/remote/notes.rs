//! Annotations on their way to and from a remote or a bundle.
//!
//! They can change on both sides, so each key is merged against the value that it had at the last
//! push or pull. Where both sides changed one, this store's value wins.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use sbx_store::history::NOTES;
use sbx_store::objects::{CommitId, ObjectId};
use sbx_store::storage::{Intent, Lookup, Table, Transaction, key};
use sbx_store::{Result, Store, Task};
use sbx_work::capture::check_metadata;

use super::catalog::Catalog;

/// One commit's annotations. On a remote, an empty set says that all were removed.
pub(super) type Notes = BTreeMap<String, String>;

/// By repo, remote and commit: the base of the next merge.
pub(super) const TRACKED_NOTES: Table<Notes> = Table::new("tracked-note");

/// What a push does about annotations.
#[derive(Default)]
pub(super) struct Outgoing {
    /// The remote's next, where they differ from what it has.
    pub changed: BTreeMap<CommitId, Notes>,
    bases: BTreeMap<CommitId, Notes>,
}

impl Outgoing {
    /// Call it once the remote has them.
    pub fn track(&self, transaction: &mut Transaction, repo: &str, remote: &str) -> Result<()> {
        self.bases.iter().try_for_each(|(id, notes)| {
            set(transaction, &TRACKED_NOTES, &tracked_key(repo, remote, *id), notes)
        })
    }
}

fn note_key(repo: &str, id: CommitId) -> Vec<u8> {
    key(&[repo.as_bytes(), id.as_bytes()])
}

fn tracked_key(repo: &str, remote: &str, id: CommitId) -> Vec<u8> {
    key(&[repo.as_bytes(), remote.as_bytes(), id.as_bytes()])
}

fn set(
    transaction: &mut Transaction,
    table: &Table<Notes>,
    key: &[u8],
    notes: &Notes,
) -> Result<()> {
    transaction.remove(table, key);
    if notes.is_empty() { Ok(()) } else { transaction.set(table, key, notes) }
}

/// The records whose keys are `prefix` and then a commit's id.
fn by_commit(
    records: &impl Lookup,
    table: &Table<Notes>,
    prefix: &[u8],
) -> Result<BTreeMap<CommitId, Notes>> {
    let found = records.list(table, prefix)?.into_iter();
    let id = |key: &[u8]| Some(CommitId(ObjectId(key[prefix.len()..].try_into().ok()?)));
    Ok(found.filter_map(|(key, notes)| Some((id(&key)?, notes))).collect())
}

/// `None`, with a warning, if the result is not fit to keep.
fn merge(task: &Task, id: CommitId, [base, ours, theirs]: [&Notes; 3]) -> Option<Notes> {
    let mut merged = ours.clone();
    for key in BTreeSet::from_iter(base.keys().chain(theirs.keys())) {
        let [base, ours, theirs] = [base, ours, theirs].map(|notes| notes.get(key));
        match theirs.filter(|value| !value.is_empty()) {
            theirs if theirs == base || theirs == ours => {}
            None if ours == base => drop(merged.remove(key)),
            Some(value) if ours == base => drop(merged.insert(key.clone(), value.clone())),
            theirs => task.warn(format!(
                "the annotation {key:.80?} of {} was also changed elsewhere, to {:.80?}; yours wins",
                id.short(),
                theirs.map_or("", String::as_str)
            )),
        }
    }
    let left_out =
        |error: &_| task.warn(format!("the annotations of {} stay apart: {error}", id.short()));
    check_metadata(&merged).inspect_err(left_out).ok().map(|()| merged)
}

/// Merges in the annotations that `catalog` has for the repo's commits and for the `arriving` ones.
/// A bundle has no `remote`, and so can only add keys.
pub(super) fn take_notes(
    task: &Task,
    transaction: &mut Transaction,
    (repo, remote): (&str, Option<&str>),
    catalog: &Catalog,
    arriving: &HashSet<CommitId>,
) -> Result<()> {
    for (id, theirs) in catalog.notes() {
        let is_new = arriving.contains(&id);
        if !is_new && Store::member(transaction, repo, id)?.is_none() {
            continue;
        }
        let (key, tracked) =
            (note_key(repo, id), remote.map(|remote| tracked_key(repo, remote, id)));
        // A commit that gc took from the store lost its annotations by nobody's choice.
        let base = match tracked.as_ref().filter(|_| !is_new) {
            Some(tracked) => transaction.get(&TRACKED_NOTES, tracked)?.unwrap_or_default(),
            None => Notes::new(),
        };
        if base == *theirs {
            continue;
        }
        let ours = transaction.get(&NOTES, &key)?.unwrap_or_default();
        if let Some(merged) = merge(task, id, [&base, &ours, theirs]) {
            set(transaction, &NOTES, &key, &merged)?;
            tracked.iter().try_for_each(|key| set(transaction, &TRACKED_NOTES, key, theirs))?;
        }
    }
    Ok(())
}

pub(super) fn notes_of(store: &Store, repo: &str) -> Result<BTreeMap<CommitId, Notes>> {
    by_commit(store.records(), &NOTES, &key(&[repo.as_bytes(), b""]))
}

fn tracked_notes(store: &Store, repo: &str, remote: &str) -> Result<BTreeMap<CommitId, Notes>> {
    by_commit(store.records(), &TRACKED_NOTES, &key(&[repo.as_bytes(), remote.as_bytes(), b""]))
}

pub(super) fn has_unpushed_notes(store: &Store, repo: &str, remote: &str) -> Result<bool> {
    Ok(notes_of(store, repo)? != tracked_notes(store, repo, remote)?)
}

/// For the commits that `catalog` has.
pub(super) fn outgoing_notes(
    store: &Store,
    task: &Task,
    repo: &str,
    remote: &str,
    catalog: &Catalog,
) -> Result<Outgoing> {
    let (local, tracked) = (notes_of(store, repo)?, tracked_notes(store, repo, remote)?);
    let (there, none, mut outgoing) = (catalog.notes(), &Notes::new(), Outgoing::default());
    for &id in BTreeSet::from_iter(local.keys().chain(tracked.keys())) {
        let (ours, base) = (local.get(&id).unwrap_or(none), tracked.get(&id).unwrap_or(none));
        let theirs = there.get(&id).copied();
        if (ours != base || theirs.is_none())
            && catalog.has(id.0)
            && Store::member(store.records(), repo, id)?.is_some()
        {
            // With no record, the remote has lost them with their commit, or never had them.
            let (base, theirs) = theirs.map_or((none, none), |theirs| (base, theirs));
            let Some(merged) = merge(task, id, [base, ours, theirs]) else { continue };
            outgoing.changed.extend((merged != *theirs).then_some((id, merged)));
            outgoing.bases.insert(id, ours.clone());
        } else if ours.is_empty() {
            outgoing.bases.insert(id, Notes::new());
        }
    }
    Ok(outgoing)
}

/// An operation of its own, which undoing the pull leaves alone: the next push would take
/// annotations that were undone for ones that were removed.
pub(super) fn pull_notes(
    store: &Store,
    task: &Task,
    repo: &str,
    remote: &str,
    catalog: &Catalog,
    arriving: &HashSet<CommitId>,
) -> Result<()> {
    let intent = Intent::new("pull", Some(repo), format!("annotations from {remote}"));
    store.records().transact(task, intent, |transaction| {
        store.repo(task, repo)?;
        take_notes(task, transaction, (repo, Some(remote)), catalog, arriving)
    })
}
