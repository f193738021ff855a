//! An overlay's merged tree, from its upper and what that was mounted on.

mod guard;

use std::path::{Path, PathBuf};

use sbx_store::content::Dialect;
use sbx_store::history::{Held, Identity};
use sbx_store::objects::{CommitId, DirId, Tree};
use sbx_store::storage::{Lookup, Table, Transaction, Writer, key};
use sbx_store::{Error, ErrorKind, Fault, Result, Store};
use serde::{Deserialize, Serialize};

use self::guard::Guard;
use super::{Capture, Captured, DirectorySource, Goal};
use crate::host::mounts;

/// The kernel's own limit.
const MAX_LOWERS: usize = 500;

/// What each upper was last committed over, by repo and the upper's identity.
pub(crate) const UPPERS: Table<KnownBase> = Table::new("upper");

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct KnownBase {
    root: DirId,
    lowers: Vec<Identity>,
}

#[derive(Debug, thiserror::Error)]
#[error("the upper {} was committed before over another base", .0.display())]
struct OtherBase(PathBuf);

impl Fault for OtherBase {
    fn kind(&self) -> ErrorKind {
        ErrorKind::Refused
    }

    fn hint(&self) -> Option<String> {
        Some("name what the upper was mounted on, not the commit made from it last".into())
    }
}

pub enum Below {
    /// Top first.
    Lowers(Vec<PathBuf>),
    Commit(Held),
}

pub struct OverlaySource<'a> {
    store: &'a Store,
    upper: PathBuf,
    below: Below,
    dialect: Option<Dialect>,
    layers: Vec<DirectorySource<'a>>,
    base: Option<KnownBase>,
}

impl<'a> OverlaySource<'a> {
    /// With no `dialect`, it is that of the upper's mount.
    pub fn new(
        store: &'a Store,
        upper: &Path,
        below: Below,
        dialect: impl Into<Option<Dialect>>,
    ) -> Self {
        let dialect = dialect.into();
        Self { store, upper: upper.into(), below, dialect, layers: Vec::new(), base: None }
    }
}

/// Merges `lowers`, top first, and adds their sources to `layers`.
pub(crate) fn merge_lowers<'a>(
    store: &'a Store,
    writer: &Writer,
    goal: &Goal,
    lowers: &[PathBuf],
    dialect: Dialect,
    layers: &mut Vec<DirectorySource<'a>>,
) -> Result<Tree> {
    if lowers.len() > MAX_LOWERS {
        return Err(Error::limit("the number of lower layers", MAX_LOWERS));
    }
    // A redirect or a rollback may need any file of a lower, ignored or not.
    let goal = Goal { exact: true, ..goal.clone() };
    let mut merged = None;
    for lower in lowers.iter().rev() {
        let mut layer = DirectorySource::new(store, lower);
        merged = Some(layer.layer(writer, &goal, merged.as_ref(), dialect)?.tree);
        layers.push(layer);
    }
    merged.ok_or_else(|| Error::invalid("overlay", "", "it needs a lower or a base"))
}

impl Capture for OverlaySource<'_> {
    fn capture(&mut self, writer: &Writer, goal: &Goal) -> Result<Captured> {
        let (mounted, point) = mounts::overlay_over(&self.upper).unzip();
        let guard = Guard::new(&self.upper, self.dialect, mounted)?;
        let (base, lowers) = match &self.below {
            Below::Commit(base) => {
                check_base(self.store, base).map(|()| (base.tree.clone(), Vec::new()))?
            }
            Below::Lowers(lowers) => {
                let base = merge_lowers(
                    self.store,
                    writer,
                    goal,
                    lowers,
                    guard.dialect,
                    &mut self.layers,
                )?;
                guard.check_markers(writer, None, &base)?;
                (base, lowers.iter().map(|lower| Identity::of(lower)).collect::<Result<_>>()?)
            }
        };
        self.base = Some(KnownBase { root: base.root, lowers });
        let mut upper = DirectorySource::new(self.store, &self.upper);
        upper.seen_at = point.unwrap_or(upper.seen_at);
        let captured = upper.layer(writer, goal, Some(&base), guard.dialect)?;
        guard.check_markers(writer, Some(&base), &captured.tree)?;
        guard.check_links(writer, &base, &captured.tree)?;
        self.layers.push(upper);
        Ok(captured)
    }

    fn record(&mut self, transaction: &mut Transaction, repo: &str, _: CommitId) -> Result<()> {
        let Some(base) = &self.base else { return Ok(()) };
        let key = key(&[repo.as_bytes(), Identity::of(&self.upper)?.key().as_bytes()]);
        let is_same = |known: &KnownBase| {
            known.root == base.root || (!base.lowers.is_empty() && known.lowers == base.lowers)
        };
        if transaction.get(&UPPERS, &key)?.is_some_and(|known| !is_same(&known)) {
            return Err(OtherBase(self.upper.clone()).into());
        }
        transaction.set(&UPPERS, &key, base)
    }

    fn stored(&mut self, _: CommitId) {
        self.layers.iter_mut().for_each(DirectorySource::save_cache);
    }
}

/// Fails unless every object of `base` is in the store.
pub fn check_base(store: &Store, base: &Held) -> Result<()> {
    if store.is_reusable(base)? {
        return Ok(());
    }
    Err(Error::DamagedObject {
        id: base.id.0,
        reason: "it lacks data, so nothing can be laid over it",
    })
}
