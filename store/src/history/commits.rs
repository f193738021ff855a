//! Reading commits, which repos have them, and keeping them while they are in use.

use std::collections::{BTreeMap, HashMap};
use std::ops::Deref;
use std::sync::Arc;

use bstr::ByteSlice;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::thinning::{Cause, Thinned, Thinning};
use super::{REPOS, Store, ensure_repo};
use crate::content::walk::{Link, ancestry, walk};
use crate::objects::{Blob, Commit, CommitId, DirId, Kind, Meta, ObjectId, Timestamp, Tree};
use crate::storage::{Added, Lookup, Objects, Standing, Table, Transaction, frame, key};
use crate::{Error, Result, Task, unless_damaged};

/// By commit id, then repo name. Knowing an id gives no access without such a record.
pub const COMMITS: Table<Member> = Table::new("commit");
/// Safety commits by repo, newest first.
pub const SAVED: Table<CommitId> = Table::new("saved");
/// Annotations by repo and commit.
pub const NOTES: Table<BTreeMap<String, String>> = Table::new("note");

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    Normal,
    /// Unsaved work, stored before it was overwritten.
    Saved,
    /// The lower layers of an overlay.
    Base,
}

/// A commit's place in one repo.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    /// The repo's [`born`](super::Repo::born).
    pub(crate) repo: u64,
    pub role: Role,
    pub(crate) since: Timestamp,
    /// The store's epoch when all of its contents were last known to be there.
    pub(crate) epoch: u64,
    pub added: Added,
    /// Whether it counts as the repo's history, where that is not what its role suggests.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    admitted: Option<bool>,
}

impl Member {
    /// Whether the features have let it in, as they must before a ref may lead to it.
    pub(crate) fn is_admitted(&self) -> bool {
        self.admitted.unwrap_or(self.role == Role::Normal)
    }

    fn with_admitted(self, admitted: bool) -> Self {
        Self { admitted: Some(admitted).filter(|it| *it != (self.role == Role::Normal)), ..self }
    }
}

fn member_key(id: CommitId, repo: &str) -> Vec<u8> {
    [id.as_bytes(), repo.as_bytes()].concat()
}

pub fn split_member_key(key: &[u8]) -> Option<(CommitId, String)> {
    let (id, repo) = key.split_first_chunk()?;
    Some((CommitId(ObjectId(*id)), repo.to_str().ok()?.to_owned()))
}

/// How many holders each commit in use has, by the tree that they were given.
pub(crate) type Pins = Arc<Mutex<HashMap<PinKey, usize>>>;
type PinKey = (CommitId, DirId, Blob, Option<DirId>);

/// A commit whose contents no collection removes while this lives.
#[derive(Clone)]
pub struct Held {
    pub id: CommitId,
    commit: Arc<Commit>,
    _pin: Arc<Pin>,
}

struct Pin(Pins, PinKey);

impl Drop for Pin {
    fn drop(&mut self) {
        let mut pins = self.0.lock();
        match pins.get_mut(&self.1) {
            Some(count) if *count > 1 => *count -= 1,
            _ => drop(pins.remove(&self.1)),
        }
    }
}

impl Held {
    /// The same commit with `part`, which is made of its own objects, as its tree.
    pub fn showing(&self, part: Tree) -> Self {
        Self { commit: Arc::new(Commit { tree: part, ..Commit::clone(self) }), ..self.clone() }
    }
}

impl Deref for Held {
    type Target = Commit;

    fn deref(&self) -> &Commit {
        &self.commit
    }
}

impl Store {
    /// For its description and parents. Use [`hold`](Self::hold) to read its tree.
    pub fn read_commit(&self, id: CommitId) -> Result<Commit> {
        match self.objects().get(id.0, Kind::Commit) {
            Err(_) if self.thinning(id)? == Some(Thinning::total(Cause::Collected)) => {
                Err(Thinned { id, cause: Cause::Collected }.into())
            }
            bytes => Commit::decode(id, &bytes?),
        }
    }

    /// Fails if the contents were dropped. If only some were, its tree is what is left.
    pub fn hold(&self, id: CommitId) -> Result<Held> {
        loop {
            let (thinning, mut commit) = (self.thinning(id)?, self.read_commit(id)?);
            if let Some(thinning) = &thinning {
                commit = thinning.apply(id, commit)?;
            }
            let key = (id, commit.tree.root, commit.tree.links, commit.attachments);
            *self.pins.lock().entry(key).or_default() += 1;
            let pin = Arc::new(Pin(Arc::clone(&self.pins), key));
            // A collection thins first and looks at the pins afterwards, so one sees the other.
            if self.thinning(id)? == thinning {
                return Ok(Held { id, commit: Arc::new(commit), _pin: pin });
            }
        }
    }

    /// The commits that are held, each with the top of the tree that its holders read.
    pub fn pinned(&self) -> Vec<(CommitId, Vec<Link>)> {
        let roots = |&(id, root, links, attachments): &PinKey| {
            let roots = Link::roots(&Tree { meta: Meta::default(), root, links });
            (id, roots.chain(attachments.map(Link::Dir)).collect())
        };
        self.pins.lock().keys().map(roots).collect()
    }

    /// Visits every record of a commit in a repo, deleted repos included, in order of id.
    pub fn for_each_member(
        &self,
        mut each: impl FnMut(CommitId, &str, &Member) -> Result<()>,
    ) -> Result<()> {
        let mut start = Vec::new();
        loop {
            let page = self.records().page(&COMMITS, b"", &start, 4096)?;
            let Some((last, _)) = page.last() else { return Ok(()) };
            start = [last, &[0][..]].concat();
            for (key, member) in &page {
                split_member_key(key).map_or(Ok(()), |(id, repo)| each(id, &repo, member))?;
            }
        }
    }

    /// The existing repos that have the commit.
    pub fn repos_with(records: &impl Lookup, id: CommitId) -> Result<Vec<String>> {
        let mut repos = Vec::new();
        for (key, _) in records.list(&COMMITS, id.as_bytes())? {
            if let Some((_, repo)) = split_member_key(&key)
                && Self::member(records, &repo, id)?.is_some()
            {
                repos.push(repo);
            }
        }
        Ok(repos)
    }

    pub fn member(records: &impl Lookup, repo: &str, id: CommitId) -> Result<Option<Member>> {
        let Some(member) = records.get(&COMMITS, &member_key(id, repo))? else { return Ok(None) };
        Ok(records
            .get(&REPOS, repo.as_bytes())?
            .filter(|repo| repo.born == member.repo)
            .map(|_| member))
    }

    pub fn annotations(&self, repo: &str, id: CommitId) -> Result<BTreeMap<String, String>> {
        Ok(self.records().get(&NOTES, &key(&[repo.as_bytes(), id.as_bytes()]))?.unwrap_or_default())
    }

    /// Records a commit that was just written, at the store's `epoch` when the writing began.
    pub fn enrol(
        transaction: &mut Transaction,
        repo: &str,
        id: CommitId,
        role: Role,
        epoch: u64,
        added: Added,
    ) -> Result<()> {
        let member = Member {
            repo: ensure_repo(transaction, repo)?.born,
            role,
            since: transaction.time,
            epoch,
            added,
            admitted: None,
        };
        if role == Role::Saved {
            transaction.set(
                &SAVED,
                &key(&[repo.as_bytes(), &(!transaction.number).to_be_bytes()]),
                &id,
            )?;
        }
        Self::revive(transaction, id)?;
        let was_admitted = Self::member(transaction, repo, id)?.is_some_and(|it| it.is_admitted());
        transaction.set(&COMMITS, &member_key(id, repo), &member.with_admitted(was_admitted))
    }

    /// Gives `repo` a commit that the store has, and the ancestors that it lacks.
    pub fn adopt(&self, transaction: &mut Transaction, repo: &str, id: CommitId) -> Result<()> {
        // This very transaction may have brought it back.
        if let Some(Thinning { cause, remains: None }) = Self::thinning_in(transaction, id)? {
            return Err(Thinned { id, cause }.into());
        }
        let mut missing = vec![id];
        while let Some(id) = missing.pop() {
            if Self::member(transaction, repo, id)?.is_none() {
                let epoch = self.checked_at(id)?.unwrap_or(0);
                Self::enrol(transaction, repo, id, Role::Normal, epoch, Added::default())?;
                missing.extend(self.read_commit(id)?.parents);
            }
        }
        Ok(())
    }

    /// Makes the commits that `transaction` has enrolled part of the history of `repo`, unless a
    /// feature refuses them. Pointing a ref at a commit does the same.
    pub fn admit(&self, transaction: &mut Transaction, repo: &str) -> Result<()> {
        let enrolled = Self::members_written(transaction, repo);
        self.admit_history(transaction, repo, enrolled)
    }

    pub(crate) fn members_written(transaction: &Transaction, repo: &str) -> Vec<CommitId> {
        let written = transaction.written(&COMMITS).filter_map(split_member_key);
        written.filter(|(_, of)| of == repo).map(|(id, _)| id).collect()
    }

    pub(super) fn admit_history(
        &self,
        transaction: &mut Transaction,
        repo: &str,
        tips: Vec<CommitId>,
    ) -> Result<()> {
        let new = self.unadmitted(transaction, repo, tips)?;
        if new.is_empty() {
            return Ok(());
        }
        for id in new {
            if let Some(member) = Self::member(transaction, repo, id)? {
                transaction.set(&COMMITS, &member_key(id, repo), &member.with_admitted(true))?;
            }
        }
        self.features.iter().try_for_each(|feature| (feature.admit)(self, transaction, repo))
    }

    /// Those of `tips` and their ancestors that are not yet part of the history of `repo`.
    pub(crate) fn unadmitted(
        &self,
        records: &impl Lookup,
        repo: &str,
        tips: Vec<CommitId>,
    ) -> Result<Vec<CommitId>> {
        let mut found = Vec::new();
        ancestry(&Task::new(""), &mut Default::default(), tips, |id| {
            if Self::member(records, repo, id)?.is_some_and(|member| member.is_admitted()) {
                return Ok(Vec::new());
            }
            // One that is lost brings no data.
            let commit = unless_damaged(self.read_commit(id))?;
            found.extend(commit.is_some().then_some(id));
            Ok(commit.map(|commit| commit.parents).unwrap_or_default())
        })?;
        Ok(found)
    }

    fn checked_at(&self, id: CommitId) -> Result<Option<u64>> {
        Ok(self
            .records()
            .page(&COMMITS, id.as_bytes(), b"", 1)?
            .pop()
            .map(|(_, member)| member.epoch))
    }

    /// Whether new commits may take objects from `commit` by id alone. After a purge or a repair,
    /// or once damage is known, that has to be looked into.
    pub fn is_reusable(&self, commit: &Held) -> Result<bool> {
        let epoch = self.validity()?.epoch;
        if epoch == 0 || self.checked_at(commit.id)? == Some(epoch) {
            return Ok(true);
        }
        let objects = self.objects().as_ref();
        let present = |link: Link| match link.object().0 {
            id if objects.undoubted(frame::short(id))?.is_some() => Ok(true),
            // A remote's word for all beneath an object is good only while nothing is in doubt.
            id if objects.standing(id)? == Standing::Listed => Ok(!objects.doubts().is_empty()),
            id => Err(Error::MissingObject(id)),
        };
        match walk(objects, Link::of_commit(commit), &present) {
            // The walk's only features are remotes, and what one cannot give is not to be had.
            Err(Error::Feature(_)) => Ok(false),
            walked => Ok(unless_damaged(walked)?.is_some()),
        }
    }
}
