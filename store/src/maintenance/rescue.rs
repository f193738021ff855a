//! Putting refs and commits right after a repair.

use std::collections::HashSet;

use super::repair::LOST;
use crate::history::{Cause, HEADS, REFS, RefKind, Role, Thinning, ref_key, split_ref_key};
use crate::objects::{CommitId, Kind, ObjectId};
use crate::storage::{Added, Intent, Lookup, Transaction, key};
use crate::{Result, Store, Task, unless_damaged};

/// Names the branches of recovered commits, and their repo when nothing tells their own.
const RECOVERED: &str = "recovered";

impl Store {
    /// Moves each ref and workspace whose very commit is lost back to where it was before.
    pub(super) fn rescue_refs(&self, task: &Task) -> Result<()> {
        let mut stranded = HashSet::new();
        for id in self.anchors()? {
            stranded.extend(self.is_lost(id.0)?.then_some(id));
        }
        if stranded.is_empty() {
            return Ok(());
        }
        let intent = Intent::new("repair", None, "move refs off lost commits");
        self.records().transact(task, intent, |transaction| {
            for (key, id) in
                transaction.list(&REFS, b"")?.into_iter().filter(|(_, id)| stranded.contains(id))
            {
                let earlier =
                    self.earlier_commit(task, REFS.name, &key, |old| REFS.decode(old).map(Some))?;
                transaction.remove(&REFS, &key);
                earlier.map_or(Ok(()), |earlier| transaction.set(&REFS, &key, &earlier))?;
                if let Some((repo, kind, name)) = split_ref_key(&key) {
                    let now = earlier
                        .map_or("deleted".into(), |earlier| format!("back at {}", earlier.short()));
                    task.warn(format!(
                        "commit {} is lost, so {} {name:?} of repo {repo:?} is {now}",
                        id.short(),
                        kind.noun()
                    ));
                }
            }
            for (key, mut head) in transaction.list(&HEADS, b"")? {
                head.merging.take_if(|id| stranded.contains(id));
                if head.commit.is_some_and(|id| stranded.contains(&id)) {
                    head.commit = self.earlier_commit(task, HEADS.name, &key, |old| {
                        Ok(HEADS.decode(old)?.commit)
                    })?;
                }
                transaction.set(&HEADS, &key, &head)?;
            }
            // One that is another's parent stays on record as lost.
            self.for_each_member(|id, _, _| {
                let parents = unless_damaged(self.read_commit(id))?.map(|commit| commit.parents);
                stranded.retain(|id| !parents.iter().flatten().any(|parent| parent == id));
                Ok(())
            })?;
            Self::forget_commits(transaction, &stranded)
        })
    }

    /// The last commit that a record named and that can still be held.
    fn earlier_commit(
        &self,
        task: &Task,
        table: &str,
        key: &[u8],
        decode: impl Fn(&[u8]) -> Result<Option<CommitId>>,
    ) -> Result<Option<CommitId>> {
        for logged in self.operations(task, None, u64::MAX) {
            let changes = logged?.operation.changes.into_iter();
            for old in changes
                .filter(|change| change.table == table && change.key == key)
                .filter_map(|change| change.old)
            {
                if let Some(id) = decode(&old)?.filter(|id| self.hold(*id).is_ok()) {
                    return Ok(Some(id));
                }
            }
        }
        Ok(None)
    }

    /// Whether a repair took the commit out of its repos as lost, and its pack has come back since.
    fn has_returned(&self, id: CommitId) -> Result<bool> {
        Ok(self.thinning(id)? == Some(Thinning::total(Cause::Collected))
            && self.records().get(&LOST, id.as_bytes())?.is_some()
            && self.objects().contains(id.0)?)
    }

    pub(super) fn has_returned_commits(&self) -> Result<bool> {
        let lost = self.records().list(&LOST, b"")?;
        let mut ids =
            lost.iter().filter_map(|(id, ())| Some(CommitId(ObjectId(*id.first_chunk()?))));
        ids.try_fold(false, |any, id| Ok(any || self.has_returned(id)?))
    }

    /// The commits in the packs that no repo has, each with its parents, and parents first.
    /// Without `all`, only those that have returned.
    fn orphans(&self, all: bool) -> Result<Vec<(CommitId, Vec<CommitId>)>> {
        let (packs, mut orphans) = (&self.objects().packs, Vec::new());
        for pack in packs.list()? {
            let slots = packs.scan(pack)?.0.into_iter().flat_map(|(_, slots)| slots);
            for id in slots.filter(|slot| slot.kind == Kind::Commit).map(|slot| CommitId(slot.id)) {
                if ((all && !self.is_thinned(id)?) || self.has_returned(id)?)
                    && Self::repos_with(self.records(), id)?.is_empty()
                    && let Some(commit) = unless_damaged(self.read_commit(id))?
                {
                    orphans.push((commit.generation, id, commit.parents));
                }
            }
        }
        orphans.sort();
        orphans.dedup();
        Ok(orphans.into_iter().map(|(_, id, parents)| (id, parents)).collect())
    }

    /// Puts back in their repos the commits whose operations were lost, and returns those that no
    /// ref led to.
    pub(super) fn recover_commits(&self, task: &Task, all: bool) -> Result<Vec<CommitId>> {
        let (orphans, repos) = (self.orphans(all)?, self.repos(task)?);
        let parents: HashSet<_> = orphans.iter().flat_map(|(_, parents)| parents).collect();
        let fallback = if let [only] = repos.as_slice() { only } else { RECOVERED };
        // Their data is unchecked, so they join at an epoch that has passed.
        let enrol = |transaction: &mut Transaction, repo: &str, id| match Self::member(
            transaction,
            repo,
            id,
        )? {
            None => Self::enrol(transaction, repo, id, Role::Normal, 0, Added::default()),
            Some(_) => Ok(()),
        };
        self.records().transact(
            task,
            Intent::new("repair", None, "recover commits"),
            |transaction| {
                Self::advance(transaction, |validity| &mut validity.epoch)?;
                for repo in &repos {
                    let refs = transaction.list(&REFS, &key(&[repo.as_bytes(), b""]))?;
                    for step in self.ancestry(task, refs.into_iter().map(|(_, id)| id).collect())? {
                        enrol(transaction, repo, step.id)?;
                    }
                }
                let mut recovered = Vec::new();
                for (id, own_parents) in &orphans {
                    if !Self::repos_with(transaction, *id)?.is_empty() {
                        continue;
                    }
                    let of_parent = own_parents
                        .first()
                        .map(|id| Self::repos_with(transaction, *id))
                        .transpose()?;
                    let repo = of_parent.iter().flatten().next().map_or(fallback, String::as_str);
                    enrol(transaction, repo, *id)?;
                    transaction.remove(&LOST, id.as_bytes());
                    recovered.push(*id);
                    if !parents.contains(id) {
                        let name = format!("{RECOVERED}/{}", id.short());
                        // No quota may stand in the way of this.
                        transaction.set(&REFS, &ref_key(repo, RefKind::Branch, &name), id)?;
                        task.warn(format!("repo {repo:?} has a new branch {name}"));
                    }
                }
                Ok(recovered)
            },
        )
    }
}
