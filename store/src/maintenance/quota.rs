//! A limit on the distinct data that a repo's commits hold.
//!
//! It counts bytes before compression and with no regard to other repos. So a refusal tells nothing
//! about them, and a retry gains nothing from the packs that a refused commit left.

use std::collections::{HashMap, HashSet};
use std::time::Instant;

use parking_lot::Mutex;

use super::graph::sized_children;
use crate::content::walk::Link;
use crate::history::{COMMITS, Setting, parse_size, split_member_key};
use crate::objects::CommitId;
use crate::storage::frame::{self, ShortId};
use crate::storage::{Local, Lookup, Table, Transaction, key};
use crate::{Error, ErrorKind, Fault, Result, Store};

pub(super) const QUOTA: Setting =
    Setting { key: "quota", default: "", check: |value| parse_size(value).map(drop) };
/// By repo: its use when last measured, plus an upper bound for each commit since.
pub(super) const CHARGED: Table<u64> = Table::new("charged");

#[derive(Debug, thiserror::Error)]
#[error(
    "repo {repo:?} holds {}, and this commit would bring it to {}, past its quota of {}",
    size(*used), size(*needed), size(*quota)
)]
struct OverQuota {
    repo: String,
    used: u64,
    needed: u64,
    quota: u64,
}

fn size(bytes: u64) -> String {
    match bytes.max(1).ilog2() / 10 {
        0 => format!("{bytes} bytes"),
        power => {
            let unit = ["KiB", "MiB", "GiB", "TiB", "PiB", "EiB"][power as usize - 1];
            format!("{:.1} {unit} ({bytes} bytes)", bytes as f64 / (1u64 << (10 * power)) as f64)
        }
    }
}

impl Fault for OverQuota {
    fn kind(&self) -> ErrorKind {
        ErrorKind::Refused
    }

    fn hint(&self) -> Option<String> {
        Some(
            "make room with `sbx prune` and `sbx gc`, or raise it with `sbx config set quota SIZE`"
                .into(),
        )
    }
}

/// Measuring holds up every operation, so a repo that keeps being refused is not measured each time.
#[derive(Default)]
struct Refusals(Mutex<HashMap<String, Refusal>>);

struct Refusal {
    used: u64,
    trusted_until: Instant,
    /// The newest operation then.
    operation: u64,
}

/// Runs in the operation that gives `repo` a commit on a branch, and may refuse it.
pub(super) fn charge(store: &Store, transaction: &mut Transaction, repo: &str) -> Result<()> {
    let key = key(&[repo.as_bytes(), b""]);
    let Some(quota) = store.quota(repo)? else {
        transaction.remove(&CHARGED, &key);
        return Ok(());
    };
    let new = transaction.written(&COMMITS).filter_map(split_member_key).map(|(id, _)| id);
    let new: Vec<_> = new.collect();
    let growth = new
        .iter()
        .try_fold(0u64, |sum, id| Ok::<_, Error>(sum.saturating_add(store.growth(*id)?)))?;
    let bound = transaction.get(&CHARGED, &key)?.map(|used| used.saturating_add(growth));
    if let Some(bound) = bound.filter(|bound| *bound <= quota || growth == 0) {
        return transaction.set(&CHARGED, &key, &bound);
    }
    let refuse = |used, needed| Err(OverQuota { repo: repo.into(), used, needed, quota }.into());
    let (refusals, started) = (store.extension::<Refusals>(), Instant::now());
    if let Some(last) = refusals.0.lock().get(repo)
        && started < last.trusted_until
        && !store.has_freed_since(repo, last.operation)?
        && last.used.saturating_add(growth) > quota
    {
        return refuse(last.used, last.used.saturating_add(growth));
    }
    let (mut seen, mut used) = (HashSet::new(), 0);
    store.for_each_member(|id, of, _| {
        if of == repo && Store::member(store.records(), repo, id)?.is_some() {
            used += store.distinct_bytes(store.top(id)?, &mut seen)?;
        }
        Ok(())
    })?;
    let mut needed = used;
    for id in new {
        needed += store.distinct_bytes(store.top(id)?, &mut seen)?;
    }
    if needed <= quota || needed == used {
        return transaction.set(&CHARGED, &key, &needed);
    }
    let trusted_until = Instant::now() + 10 * started.elapsed();
    refusals
        .0
        .lock()
        .insert(repo.into(), Refusal { used, trusted_until, operation: transaction.number - 1 });
    refuse(used, needed)
}

type Span = (Link, u64);

impl Store {
    pub(super) fn quota(&self, repo: &str) -> Result<Option<u64>> {
        let value = self.setting(Some(repo), &QUOTA)?;
        (!value.is_empty()).then(|| parse_size(&value)).transpose()
    }

    fn has_freed_since(&self, repo: &str, operation: u64) -> Result<bool> {
        for number in operation + 1..=self.records().newest() {
            let intent = self.records().operation(number)?.map(|logged| logged.operation.intent);
            if intent.is_some_and(|intent| intent.repo.is_none_or(|of| of == repo)) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The top of a commit's tree, if it has one.
    fn top(&self, id: CommitId) -> Result<Vec<Span>> {
        let commit = if self.is_lost(id.0)? { None } else { self.contents(id)? };
        Ok(commit.map(|commit| (Link::Dir(commit.tree.root), 0)).into_iter().collect())
    }

    /// What `link` names, as far as it is in this store.
    fn spans(&self, link: Link) -> Result<Vec<Span>> {
        match sized_children(&Local(self.objects()), link) {
            Err(Error::MissingObject(_)) => Ok(Vec::new()),
            children => {
                Ok(children?.into_iter().filter_map(|(link, len)| Some((link?, len))).collect())
            }
        }
    }

    fn distinct_bytes(&self, mut next: Vec<Span>, seen: &mut HashSet<ShortId>) -> Result<u64> {
        let mut bytes = 0u64;
        while let Some((link, len)) = next.pop() {
            match link {
                _ if !seen.insert(frame::short(link.object().0)) => {}
                Link::Chunk(_) => bytes = bytes.saturating_add(len),
                _ => next.extend(self.spans(link)?),
            }
        }
        Ok(bytes)
    }

    /// At least the data that a commit has and its parents lack. Equal subtrees are not entered.
    fn growth(&self, id: CommitId) -> Result<u64> {
        let (mut new, mut old) = (self.top(id)?, Vec::new());
        for parent in self.read_commit(id)?.parents {
            old.extend(self.top(parent)?);
        }
        let (mut seen, mut bytes) = (HashSet::new(), 0u64);
        while !new.is_empty() {
            let shared: HashSet<_> = new.iter().map(|(link, _)| *link).collect();
            old.retain(|(link, _)| seen.insert(*link) && !shared.contains(link));
            new.retain(|(link, _)| seen.insert(*link));
            let chunks = new.iter().filter(|(link, _)| matches!(link, Link::Chunk(_)));
            bytes = chunks.fold(bytes, |sum, (_, len)| sum.saturating_add(*len));
            let expand = |spans: Vec<Span>| {
                let children = spans.into_iter().map(|(link, _)| self.spans(link));
                children.collect::<Result<Vec<_>>>().map(|children| children.concat())
            };
            (new, old) = (expand(new)?, expand(old)?);
        }
        Ok(bytes)
    }
}
