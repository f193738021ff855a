//! Reading commits, which repos have them, and keeping them while they are in use.

use std::collections::{BTreeMap, HashMap};
use std::ops::Deref;
use std::sync::Arc;

use bstr::ByteSlice;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::thinning::{Cause, Thinned, Thinning};
use super::{REPOS, Store, ensure_repo};
use crate::content::walk::{Link, walk};
use crate::objects::{Blob, Commit, CommitId, DirId, Kind, Meta, ObjectId, Timestamp, Tree};
use crate::storage::{Added, Lookup, Objects, Table, Transaction, key};
use crate::{Error, ErrorKind, Result};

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
type PinKey = (CommitId, DirId, Blob);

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
            let key = (id, commit.tree.root, commit.tree.links);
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
        let roots = |&(id, root, links): &PinKey| {
            (id, Link::roots(&Tree { meta: Meta::default(), root, links }).collect())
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
        };
        if role == Role::Saved {
            transaction.set(
                &SAVED,
                &key(&[repo.as_bytes(), &(!transaction.number).to_be_bytes()]),
                &id,
            )?;
        }
        Self::revive(transaction, id)?;
        transaction.set(&COMMITS, &member_key(id, repo), &member)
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

    fn checked_at(&self, id: CommitId) -> Result<Option<u64>> {
        Ok(self
            .records()
            .page(&COMMITS, id.as_bytes(), b"", 1)?
            .pop()
            .map(|(_, member)| member.epoch))
    }

    /// Whether new commits may take objects from `commit` by id alone. After a purge or a repair
    /// that has to be looked into.
    pub fn is_reusable(&self, commit: &Held) -> Result<bool> {
        let epoch = self.validity()?.epoch;
        if epoch == 0 || self.checked_at(commit.id)? == Some(epoch) {
            return Ok(true);
        }
        let objects = self.objects().as_ref();
        let present = |link: Link| match link.object().0 {
            id if objects.contains(id)? => Ok(true),
            id if objects.is_elsewhere(id)? => Ok(false),
            id => Err(Error::MissingObject(id)),
        };
        match walk(objects, Link::roots(&commit.tree), &present) {
            Err(error) if error.kind() == ErrorKind::Damaged => Ok(false),
            walked => walked.map(|()| true),
        }
    }
}
