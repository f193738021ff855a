//! Where trees come from, and how one becomes a commit.

mod directory;
pub(crate) mod overlay;
mod snapshot;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bstr::BString;
pub use directory::DirectorySource;
pub use overlay::{Below, OverlaySource, check_base};
use sbx_store::content::diff::{self, Change};
use sbx_store::history::{Held, Role, check_text};
use sbx_store::objects::{Commit, CommitId, DirId, Kind, Timestamp, Tree};
use sbx_store::storage::{Added, Intent, Objects, Transaction, Writer};
use sbx_store::{Error, Result, Store, Task, unless_lost};
pub use snapshot::{ImageInput, SnapshotSource, VmParts};

use crate::host::Owners;
use crate::relocate::{Home, record_home};

const MAX_MESSAGE_BYTES: usize = 1 << 20;
const MAX_AUTHOR_BYTES: usize = 4096;
const MAX_METADATA_BYTES: usize = 1 << 20;

/// What a capture is for.
#[derive(Clone, Default)]
pub struct Goal {
    /// The workspace's `HEAD`, or the branch's tip.
    pub parent: Option<Held>,
    /// Whether objects of `parent` may be taken by id alone.
    pub reusable: bool,
    /// Whether the caller named the parent, rather than take whatever the branch was at.
    pub parent_is_named: bool,
    /// What the working copy is about to become.
    pub target: Option<Held>,
    /// What the operation that is being undone wrote.
    pub undone: Option<Held>,
    /// Disregard `.sbxignore`.
    pub exact: bool,
    /// The result is only compared, and then overwritten.
    pub discarding: bool,
    pub allow_changing: bool,
    pub owners: Owners,
    /// The instant to read a directory at. A dry writer does without.
    pub standstill: Option<Arc<dyn Standstill>>,
}

/// A time in which the programs that use a directory do not run. If a capture fails, it is for
/// the owner to end.
pub trait Standstill: Send + Sync {
    fn begin(&self) -> Result<()>;

    /// Every changed file has been read, or copied to be stored later.
    fn end(&self) -> Result<()>;
}

impl Goal {
    /// Whether files stay that only the target ignores. What an undone operation wrote never does.
    pub(crate) fn spares_ignored(&self) -> bool {
        !self.exact && self.undone.is_none()
    }

    /// How `present` differs from the parent. Where that has lost a directory, all of it does.
    pub(crate) fn unsaved(&self, objects: &dyn Objects, present: &Tree) -> Result<Vec<Change>> {
        let parent = self.parent.as_ref().map(|parent| &parent.tree);
        let changes = unless_lost(diff::trees(objects, parent, present, &[]), !self.reusable)?;
        changes.map_or_else(|| diff::trees(objects, None, present, &[]), Ok)
    }
}

#[derive(Clone, Debug)]
pub struct Captured {
    pub tree: Tree,
    /// A VM's machine record, as JSON.
    pub machine: Option<String>,
    /// Files that were stored although they kept changing.
    pub unsettled: Vec<BString>,
    /// For how long its programs stood still.
    pub pause: Duration,
    /// The directory that its files name; by default that of the parent.
    pub home: Option<Home>,
}

impl From<Tree> for Captured {
    fn from(tree: Tree) -> Self {
        Self { tree, machine: None, unsettled: Vec::new(), pause: Duration::ZERO, home: None }
    }
}

/// A source of one tree.
pub trait Capture: Send {
    /// Runs after every check that can come first. With a dry writer, nothing is kept.
    fn capture(&mut self, writer: &Writer, goal: &Goal) -> Result<Captured>;

    /// Runs inside the operation that logs `commit` as the capture, and may add records to it.
    fn record(
        &mut self,
        _transaction: &mut Transaction,
        _repo: &str,
        _commit: CommitId,
    ) -> Result<()> {
        Ok(())
    }

    /// Runs once the capture is durable as `commit`, which may be the parent itself.
    fn stored(&mut self, _commit: CommitId) {}
}

/// A tree that is whole in the store already.
impl Capture for Captured {
    fn capture(&mut self, _: &Writer, _: &Goal) -> Result<Captured> {
        Ok(self.clone())
    }
}

/// What a commit says of itself.
#[derive(Clone, Copy)]
pub struct Description<'a> {
    pub message: &'a str,
    pub author: Option<&'a str>,
    pub metadata: &'a BTreeMap<String, String>,
    pub time: Option<Timestamp>,
}

impl<'a> Description<'a> {
    pub fn of(message: &'a str) -> Self {
        const NONE: &BTreeMap<String, String> = &BTreeMap::new();
        Self { message, author: None, metadata: NONE, time: None }
    }

    pub fn check(&self) -> Result<()> {
        check_text("a message", self.message, MAX_MESSAGE_BYTES)?;
        check_text("an author", self.author.unwrap_or_default(), MAX_AUTHOR_BYTES)?;
        check_metadata(self.metadata)
    }
}

pub fn check_metadata(metadata: &BTreeMap<String, String>) -> Result<()> {
    if let Some(key) = metadata
        .keys()
        .find(|key| key.is_empty() || key.contains('=') || key.contains(char::is_control))
    {
        return Err(Error::invalid(
            "metadata key",
            key,
            "it is empty, or holds `=` or a control character",
        ));
    }
    if metadata.iter().map(|(key, value)| key.len() + value.len()).sum::<usize>()
        > MAX_METADATA_BYTES
    {
        return Err(Error::limit("the size in bytes of a commit's metadata", MAX_METADATA_BYTES));
    }
    Ok(())
}

/// One capture on its way to becoming a commit.
pub struct Ingest<'a> {
    store: &'a Store,
    pub writer: Writer<'a>,
    /// For the commit that it writes.
    pub attachments: Option<DirId>,
    epoch: u64,
}

/// A commit that is durable but not yet in any repo.
#[derive(Clone, Copy)]
pub struct Written {
    pub id: CommitId,
    pub added: Added,
    epoch: u64,
}

impl Written {
    pub fn enrol(self, transaction: &mut Transaction, repo: &str, role: Role) -> Result<()> {
        Store::enrol(transaction, repo, self.id, role, self.epoch, self.added)
    }
}

impl<'a> Ingest<'a> {
    pub fn new(store: &'a Store, task: &'a Task, dry: bool) -> Result<Self> {
        let writer = if dry {
            Writer::dry(store.objects(), task)
        } else {
            Writer::new(store.objects(), task)
        };
        Ok(Self { store, writer, attachments: None, epoch: store.validity()?.epoch })
    }

    /// `goal` with `parent` held and looked into.
    pub fn goal(&self, parent: Option<CommitId>, goal: Goal) -> Result<Goal> {
        let parent = parent.map(|id| self.store.hold(id)).transpose()?;
        let reusable =
            parent.as_ref().map_or(Ok(false), |parent| self.store.is_reusable(parent))?;
        Ok(Goal { parent, reusable, ..goal })
    }

    pub fn write_commit(
        &self,
        captured: &Captured,
        parents: Vec<CommitId>,
        description: Description,
    ) -> Result<Written> {
        let earlier = parents.iter().map(|parent| self.store.read_commit(*parent));
        let earlier = earlier.collect::<Result<Vec<_>>>()?;
        let generation = earlier.iter().map(|parent| parent.generation).max().unwrap_or(0);
        let mut metadata = description.metadata.clone();
        record_home(&self.writer, captured.home.as_ref(), &earlier, &captured.tree, &mut metadata)?;
        let commit = Commit {
            tree: captured.tree.clone(),
            parents,
            generation: generation.saturating_add(1),
            time: description.time.unwrap_or_else(Timestamp::now),
            author: description.author.unwrap_or(self.writer.task().actor()).to_owned(),
            message: description.message.to_owned(),
            metadata,
            machine: captured.machine.clone().filter(|json| !json.is_empty()),
            unsettled: captured.unsettled.clone(),
            attachments: self.attachments,
        };
        if !commit.tree.meta.is_canonical() {
            return Err(Error::invalid("entry", "/", "its mode or xattrs cannot be stored"));
        }
        let id = CommitId(self.writer.put(Kind::Commit, &commit.encode(), None)?);
        Ok(Written { id, added: self.writer.flush()?, epoch: self.epoch })
    }

    /// Logs `captured` as a commit on no branch, described as `intent` is.
    pub fn set_aside(
        &self,
        intent: Intent,
        repo: &str,
        captured: &Captured,
        parent: Option<CommitId>,
        role: Role,
        source: &mut dyn Capture,
    ) -> Result<CommitId> {
        let description = Description::of(&intent.description);
        let written = self.write_commit(captured, parent.into_iter().collect(), description)?;
        self.store.records().transact(self.writer.task(), intent, |transaction| {
            parent
                .into_iter()
                .try_for_each(|parent| self.store.adopt(transaction, repo, parent))?;
            written.enrol(transaction, repo, role)?;
            source.record(transaction, repo, written.id)
        })?;
        source.stored(written.id);
        Ok(written.id)
    }
}
