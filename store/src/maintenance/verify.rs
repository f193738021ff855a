//! Checking everything in the store against its hash.

use std::collections::{HashMap, HashSet};

use bstr::BString;
use parking_lot::Mutex;
use rayon::prelude::*;

use crate::content::walk::Link;
use crate::content::{dir, path};
use crate::history::COMMITS;
use crate::objects::{CommitId, DirId, ObjectId};
use crate::storage::log::{self, Position};
use crate::storage::{Lookup, ObjectStore};
use crate::{ErrorKind, Result, Store, Task, parallel};

#[derive(Debug, Default)]
pub struct Verified {
    pub operations: u64,
    pub commits: u64,
    pub packs: u64,
    pub objects: u64,
    pub bytes: u64,
    pub damage: Vec<Damage>,
}

/// One thing that is wrong, and what it affects where that is known.
#[derive(Debug, Default)]
pub struct Damage {
    pub problem: String,
    pub repo: Option<String>,
    pub commit: Option<CommitId>,
    pub path: Option<BString>,
}

impl Verified {
    fn note<T>(&mut self, result: Result<T>) -> Result<Option<T>> {
        match result {
            Err(error) if error.kind() == ErrorKind::Damaged => {
                self.damage.push(Damage { problem: error.to_string(), ..Damage::default() });
                Ok(None)
            }
            result => result.map(Some),
        }
    }
}

impl Store {
    /// Damage is in the report, not an error. `operation_hash` must still be in the log.
    pub fn verify(&self, task: &Task, operation_hash: Option<&str>) -> Result<Verified> {
        let mut report = Verified::default();
        let mut found = operation_hash.is_none();
        let replayed = log::replay(self.layout(), Position::START, |_, logged, _| {
            found |= operation_hash
                .is_some_and(|hash| logged.hash.to_string().eq_ignore_ascii_case(hash));
            Ok(())
        });
        report.operations = report.note(replayed)?.map_or(0, |end| end.number);
        if !found {
            report.damage.push(Damage {
                problem: "the log has no operation with that hash".into(),
                ..Damage::default()
            });
        }
        self.objects().forget_frames();
        parallel::run(|| {
            let bad = self.verify_packs(task, &mut report)?;
            self.verify_commits(
                task,
                Checker { objects: self.objects(), bad, known: Mutex::default() },
                &mut report,
            )
        })?;
        Ok(report)
    }

    fn verify_packs(&self, task: &Task, report: &mut Verified) -> Result<HashSet<ObjectId>> {
        let (objects, mut bad) = (self.objects(), HashSet::new());
        task.begin("verifying", 0);
        for pack in objects.packs.list()? {
            let (listing, damage) = objects.packs.scan(pack)?;
            report.note(damage.map_or(Ok(()), Err))?;
            let check = |at| {
                let frame = objects.packs.read_frame(at)?;
                frame
                    .slots
                    .iter()
                    .try_for_each(|slot| objects.restore(slot, frame.stored(slot)).map(drop))?;
                task.advance(at.len as u64, 0)
            };
            let results: Vec<_> = listing.par_iter().map(|(at, _)| check(*at)).collect();
            for ((at, slots), result) in listing.iter().zip(results) {
                if report.note(result)?.is_none() {
                    bad.extend(
                        slots
                            .iter()
                            .filter(|slot| objects.get_local(slot.id, slot.kind).is_err())
                            .map(|slot| slot.id),
                    );
                }
                report.objects += slots.len() as u64;
                report.bytes += at.len as u64;
            }
            report.packs += 1;
        }
        Ok(bad)
    }

    fn verify_commits(&self, task: &Task, checker: Checker, report: &mut Verified) -> Result<()> {
        for (key, _) in self.records().list(&COMMITS, b"")? {
            task.check()?;
            let Some((id, repo)) = crate::history::split_member_key(&key) else { continue };
            report.commits += 1;
            let mut paths = Vec::new();
            match self.read_commit(id) {
                Ok(commit) if Link::roots(&commit.tree).all(|root| checker.is_whole(root)) => {
                    continue;
                }
                Ok(commit) => checker.broken_paths(commit.tree.root, b"", &mut paths),
                Err(_) => paths.push(BString::default()),
            }
            report.damage.extend(paths.into_iter().map(|path| Damage {
                problem: "its data is damaged or missing".into(),
                repo: Some(repo.clone()),
                commit: Some(id),
                path: Some(path),
            }));
        }
        Ok(())
    }
}

struct Checker<'a> {
    objects: &'a ObjectStore,
    bad: HashSet<ObjectId>,
    known: Mutex<HashMap<ObjectId, bool>>,
}

impl Checker<'_> {
    fn is_whole(&self, link: Link) -> bool {
        let (id, _) = link.object();
        if matches!(link, Link::Chunk(_)) {
            return !self.bad.contains(&id) && self.objects.contains(id).unwrap_or(false);
        }
        if let Some(known) = self.known.lock().get(&id) {
            return *known;
        }
        let whole = link
            .children(self.objects)
            .is_ok_and(|children| children.into_par_iter().all(|child| self.is_whole(child)));
        self.known.lock().insert(id, whole);
        whole
    }

    fn broken_paths(&self, dir: DirId, at: &[u8], out: &mut Vec<BString>) {
        let before = out.len();
        for entry in dir::load(self.objects, dir).unwrap_or_default() {
            match entry.dir() {
                _ if Link::of_body(&entry.body).is_none_or(|link| self.is_whole(link)) => {}
                Some(inner) => self.broken_paths(inner, &path::join(at, &entry.name), out),
                None => out.push(path::join(at, &entry.name)),
            }
        }
        if out.len() == before {
            out.push(at.into());
        }
    }
}
