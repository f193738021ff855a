//! Moves of a branch other than by a new commit, such as rollbacks. Auto-push repeats them on the
//! remote, which keeps what each left behind until its undo window ends.

use sbx_store::history::{Cause, JUMPS, RefKind, check_ref_name, jump_key};
use sbx_store::objects::{CommitId, Timestamp};
use sbx_store::parallel::fan_out;
use sbx_store::storage::{Lookup, Table, Transaction, key};
use sbx_store::{Result, Store, Task};
use serde::{Deserialize, Serialize};

use super::backend::REQUESTS;
use super::graph::contains;
use super::manifest::Manifest;
use super::names::{Name, Tip, seal, unseal};
use super::peer::Peer;
use super::registry::{TRACKED, tracked_key};

/// By repo, remote and branch: the last operation whose move of the branch was pushed.
pub(super) const FOLLOWED: Table<u64> = Table::new("followed");
/// By the same: the last tip that was found there, and that another store had put there.
pub(super) const PULLED: Table<CommitId> = Table::new("pulled");
/// With this many in a manifest, they go into a file.
const PER_FILE: usize = 128;
const MAX_FILE_BYTES: u64 = 256 << 20;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Jump {
    pub branch: String,
    pub time: Timestamp,
    pub from: Tip,
    /// Seconds from the Unix epoch.
    pub until: i64,
}

/// What has become of a branch since it was last pushed automatically.
pub(super) struct Trail {
    pub branch: String,
    pub tip: CommitId,
    /// Those that are still in their undo window.
    pub jumps: Vec<Jump>,
    /// Where each jump was from, however old.
    left: Vec<CommitId>,
    last_operation: Option<u64>,
    tracked: Option<CommitId>,
    pulled: Option<CommitId>,
    window: i64,
    /// Takes its commits while the remote's branch holds another store's work.
    aside: String,
}

impl Trail {
    /// `None` when the remote has all that there is to know.
    pub fn of(
        store: &Store,
        task: &Task,
        repo: &str,
        remote: &str,
        branch: &str,
    ) -> Result<Option<Self>> {
        let (records, key) = (store.records(), tracked_key(repo, remote, branch));
        let window = store.undo_window(repo)?.as_secs().try_into().unwrap_or(i64::MAX);
        let mut tip = store.read_ref(repo, RefKind::Branch, branch)?;
        let (mut jumps, mut left, mut last_operation) = (Vec::new(), Vec::new(), None);
        let (after, now) = (records.get(&FOLLOWED, &key)?.unwrap_or(0), Timestamp::now().seconds);
        for moved in store.branch_moves(repo, branch, None, after)? {
            let moved = task.check().and(moved)?;
            (tip, last_operation) = (moved.new, Some(moved.operation));
            let Some(from) = moved.old.filter(|_| moved.command != "pull") else { continue };
            let is_collected =
                |id| store.thinning(id).map(|it| it.is_some_and(|it| it.cause == Cause::Collected));
            if let Some(new) = moved.new.filter(|_| moved.is_new_commit)
                && (is_collected(new)? || store.read_commit(new)?.parents.first() == Some(&from))
            {
                continue;
            }
            left.push(from);
            let until = moved.time.seconds.saturating_add(window);
            if until > now && !is_collected(from)? {
                jumps.push(Jump {
                    branch: branch.into(),
                    time: moved.time,
                    from: Tip(from),
                    until,
                });
            }
        }
        let (tracked, pulled) = (records.get(&TRACKED, &key)?, records.get(&PULLED, &key)?);
        let Some(tip) = tip.filter(|_| tip != tracked || !jumps.is_empty()) else {
            return Ok(None);
        };
        let born = store.repo(task, repo)?.created;
        let own = Name::of_contents(format!("{born:?} {:?}", store.path()).as_bytes());
        let (branch, aside) = (branch.to_owned(), format!("{branch}-from-{own:.8}"));
        Ok(Some(Self { branch, tip, jumps, left, last_operation, tracked, pulled, window, aside }))
    }

    /// Moves the remote's branch, or else one [`aside`](Self::aside), whose name it returns.
    pub fn follow(
        &self,
        store: &Store,
        repo: &str,
        manifest: &mut Manifest,
    ) -> Result<Option<String>> {
        let is_known = |id| Store::member(store.records(), repo, id).map(|member| member.is_some());
        let holds = |tip, id| -> Result<bool> {
            Ok(is_known(tip)? && is_known(id)? && contains(store.objects().as_ref(), tip, id)?)
        };
        // Only this store's own commits may be left behind.
        let was_left = |id| {
            self.left.iter().try_fold(false, |was, &from| {
                Result::<_>::Ok(was || from == id || holds(from, id)?)
            })
        };
        let follows = match manifest.branch(&self.branch) {
            None => true,
            Some(theirs) if holds(self.tip, theirs)? => true,
            Some(theirs) if Some(theirs) != self.tracked => false,
            Some(theirs) => {
                let foreign = self.pulled.filter(|id| !holds(self.tip, *id).unwrap_or(false));
                was_left(theirs)? && !foreign.map_or(Ok(false), |id| holds(theirs, id))?
            }
        };
        // Another host may have built on a branch aside too, which is then that host's.
        let is_own = |at| Result::<_>::Ok(holds(self.tip, at)? || was_left(at)?);
        let numbered = (2..).map(|number| format!("{}-{number}", self.aside));
        let mut free = None;
        for name in std::iter::once(self.aside.clone()).chain(numbered) {
            let Some(from) = manifest.branches.get(&name).copied() else {
                free.get_or_insert(name);
                break;
            };
            if !is_own(from.0)? {
                continue;
            } else if follows {
                manifest.branches.remove(&name);
                if !holds(self.tip, from.0)? {
                    let time = Timestamp::now();
                    let until = time.seconds.saturating_add(self.window);
                    manifest.jumps.push(Jump { branch: name.clone(), time, from, until });
                }
            }
            free.get_or_insert(name);
        }
        let aside = free.filter(|_| !follows);
        let name = aside.as_ref().unwrap_or(&self.branch);
        check_ref_name(name)?;
        manifest.branches.insert(name.clone(), Tip(self.tip));
        for jump in self.jumps.iter().map(|jump| Jump { branch: name.clone(), ..jump.clone() }) {
            if !manifest.jumps.contains(&jump) {
                manifest.jumps.push(jump);
            }
        }
        Ok(aside)
    }

    /// Call it once the remote has it.
    pub fn track(&self, transaction: &mut Transaction, repo: &str, remote: &str) -> Result<()> {
        let key = tracked_key(repo, remote, &self.branch);
        self.last_operation.map_or(Ok(()), |number| transaction.set(&FOLLOWED, &key, &number))
    }
}

impl Peer {
    /// Those that are still in their undo window.
    pub(super) fn jumps(&self, task: &Task, manifest: &Manifest) -> Result<Vec<Jump>> {
        let now = Timestamp::now().seconds;
        let files = Vec::from_iter(manifest.jump_files.iter().filter(|(_, until)| **until > now));
        let filed = fan_out(files, REQUESTS, |(name, _)| {
            let file = name.jumps_file();
            let bytes = self.bucket.get(task, &file, MAX_FILE_BYTES)?;
            unseal::<Vec<Jump>>(
                &self.address.url,
                "jumps",
                &bytes.ok_or_else(|| self.bucket.gone(&file))?,
            )
        })?;
        let all = filed.into_iter().flatten().chain(manifest.jumps.iter().cloned());
        Ok(all.filter(|jump| jump.until > now).collect())
    }

    /// Keeps the manifest small, since each push writes it.
    pub(super) fn file_jumps(&self, task: &Task, manifest: &mut Manifest) -> Result<()> {
        if manifest.jumps.len() >= PER_FILE {
            let (jumps, name) = (std::mem::take(&mut manifest.jumps), Name::random()?);
            self.bucket.put(task, &name.jumps_file(), seal("jumps", &jumps)?.into())?;
            manifest
                .jump_files
                .extend(jumps.iter().map(|jump| jump.until).max().map(|it| (name, it)));
        }
        Ok(())
    }
}

/// Records a pulled branch's jumps, by which a time is resolved.
pub(super) fn take_jumps(
    transaction: &mut Transaction,
    repo: &str,
    branch: &str,
    jumps: &[Jump],
) -> Result<()> {
    for (known, from) in
        transaction.list(&JUMPS, &key(&[repo.as_bytes(), branch.as_bytes(), b""]))?
    {
        if Store::member(transaction, repo, from)?.is_none() {
            transaction.remove(&JUMPS, &known);
        }
    }
    let mut own = jumps.iter().filter(|jump| jump.branch == branch);
    own.try_for_each(|jump| {
        transaction.set(&JUMPS, &jump_key(repo, branch, jump.time), &jump.from.0)
    })
}
