//! How a branch has moved: here by the log, and before a pull by what came with it.

use super::{COMMITS, REFS, REPOS, RefKind, Store, ref_key, split_member_key};
use crate::objects::{CommitId, Timestamp};
use crate::storage::{Lookup, Table, key};
use crate::{Error, Result};

/// By [`jump_key`]: where a pulled branch was, until it was moved other than by a new commit.
pub const JUMPS: Table<CommitId> = Table::new("jump");

pub fn jump_key(repo: &str, branch: &str, time: Timestamp) -> Vec<u8> {
    let time = [&(time.seconds as u64 ^ 1 << 63).to_be_bytes()[..], &time.nanos.to_be_bytes()];
    key(&[repo.as_bytes(), branch.as_bytes(), &time.concat()])
}

pub struct Move {
    pub operation: u64,
    pub time: Timestamp,
    pub command: String,
    pub old: Option<CommitId>,
    pub new: Option<CommitId>,
    /// The same operation gave the repo that commit.
    pub is_new_commit: bool,
}

impl Store {
    /// The branch's moves after `time` and after the operation `number`, oldest first.
    pub fn branch_moves(
        &self,
        repo: &str,
        branch: &str,
        time: Option<Timestamp>,
        number: u64,
    ) -> Result<impl Iterator<Item = Result<Move>>> {
        let key = ref_key(repo, RefKind::Branch, branch);
        let born = self.records().get(&REPOS, repo.as_bytes())?.map_or(u64::MAX, |repo| repo.born);
        let mut numbers =
            self.records().changes_after(&key, time, number.max(born.saturating_sub(1)))?;
        // The index has an operation a moment before the log's end says so.
        let newest = self.records().newest();
        numbers.retain(|number| *number <= newest);
        numbers.sort_unstable();
        Ok(numbers.into_iter().map(move |number| {
            let logged = self.records().operation(number)?;
            let operation =
                logged.ok_or_else(|| Error::not_found("operation", number.to_string()))?.operation;
            let change = operation.changes.iter().find(|it| it.table == REFS.name && it.key == key);
            let [old, new] =
                [change.and_then(|it| it.old.as_ref()), change.and_then(|it| it.new.as_ref())]
                    .map(|value| value.map(|value| REFS.decode(value)).transpose());
            let (old, new) = (old?, new?);
            let mut enrolled =
                operation.changes.iter().filter(|it| it.table == COMMITS.name && it.old.is_none());
            let is_new_commit =
                enrolled.any(|it| split_member_key(&it.key).map(|(id, _)| id) == new);
            Ok(Move {
                operation: number,
                time: operation.time,
                command: operation.intent.command,
                old,
                new,
                is_new_commit,
            })
        }))
    }

    /// Where the branch was at `time` on the host that it came from, if its next move here was a pull.
    pub(super) fn pulled_tip_at(
        &self,
        repo: &str,
        branch: &str,
        time: Timestamp,
    ) -> Result<Option<CommitId>> {
        let next = self.branch_moves(repo, branch, Some(time), 0)?.next().transpose()?;
        let arrived = next.filter(|next| ["pull", "import"].contains(&next.command.as_str()));
        let Some(mut at) = arrived.and_then(|arrived| arrived.new) else { return Ok(None) };
        let prefix = key(&[repo.as_bytes(), branch.as_bytes(), b""]);
        let later = [&jump_key(repo, branch, time)[..], &[0]].concat();
        at = self.records().page(&JUMPS, &prefix, &later, 1)?.pop().map_or(at, |(_, from)| from);
        loop {
            let commit = self.read_commit(at)?;
            match commit.parents.first() {
                _ if commit.time <= time => return Ok(Some(at)),
                Some(parent) => at = *parent,
                None => return Ok(None),
            }
        }
    }
}
