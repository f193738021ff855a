//! Checking everything in the store against its hash.

use std::collections::{HashMap, HashSet};

use bstr::BString;
use parking_lot::Mutex;
use rayon::prelude::*;

use super::read_back::ReadBack;
use crate::content::walk::Link;
use crate::content::{dir, path};
use crate::objects::{CommitId, DirId, ObjectId};
use crate::storage::frame::{self, ShortId};
use crate::storage::log::{self, Position};
use crate::storage::packs::{Location, PackId};
use crate::storage::{ObjectStore, Standing};
use crate::{ErrorKind, Result, Store, Task};

/// Keeps a report small enough for one message.
const MAX_DAMAGE: usize = 5000;

#[derive(Debug, Default)]
pub struct Verified {
    pub operations: u64,
    pub commits: u64,
    pub packs: u64,
    pub objects: u64,
    pub bytes: u64,
    /// Those that are only on a remote, and were found whole there.
    pub remote_objects: u64,
    /// Those that are only on a remote and were not read. What lies beneath them is not counted.
    pub unchecked_objects: u64,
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
    fn add(&mut self, task: &Task, damage: Damage) {
        if self.damage.len() < MAX_DAMAGE {
            self.damage.push(damage);
        } else {
            task.warn(format!("only the first {MAX_DAMAGE} problems are listed"));
        }
    }

    fn note<T>(&mut self, task: &Task, result: Result<T>) -> Result<Option<T>> {
        match result {
            Err(error) if error.kind() == ErrorKind::Damaged => {
                self.add(task, Damage { problem: error.to_string(), ..Damage::default() });
                Ok(None)
            }
            result => result.map(Some),
        }
    }
}

impl Store {
    /// Damage is in the report, not an error. `operation_hash` must still be in the log.
    pub fn verify(&self, task: &Task, operation_hash: Option<&str>) -> Result<Verified> {
        self.check(task, operation_hash, true)
    }

    /// The same, but nothing is downloaded.
    pub fn verify_local(&self, task: &Task, operation_hash: Option<&str>) -> Result<Verified> {
        self.check(task, operation_hash, false)
    }

    fn check(&self, task: &Task, hash: Option<&str>, reads_remotes: bool) -> Result<Verified> {
        self.maintain(task, || {
            let mut report = Verified::default();
            self.verify_log(task, hash, &mut report)?;
            self.objects().doubts().begin_check();
            self.verify_data(task, reads_remotes, &mut report)?;
            self.end_check(task, report.unchecked_objects);
            Ok(report)
        })
    }

    /// A disk that is full, or failing, must not keep the report from its reader.
    pub(super) fn end_check(&self, task: &Task, unchecked_objects: u64) {
        if let Err(error) = self.objects().doubts().end_check(self.layout(), unchecked_objects == 0)
        {
            task.warn(format!("what was found may not be on record: {error}"));
        }
    }

    pub(super) fn verify_log(
        &self,
        task: &Task,
        hash: Option<&str>,
        report: &mut Verified,
    ) -> Result<()> {
        let (known, mut found) = (self.records().end(), hash.is_none());
        let mut is_same_log = true;
        let replayed = log::replay(self.layout(), Position::START, |_, logged, end| {
            found |= hash.is_some_and(|hash| logged.hash.to_string().eq_ignore_ascii_case(hash));
            is_same_log &= end.number != known.number || end.hash == known.hash;
            report.operations = end.number;
            task.check()
        });
        report.note(
            task,
            replayed.and_then(|end| log::check_end(self.layout(), end, known.number)),
        )?;
        let problems = [
            (found, "the log has no operation with that hash"),
            (is_same_log, "the log is not the one that the index was made from"),
        ];
        for (_, problem) in problems.into_iter().filter(|(holds, _)| !holds) {
            report.add(task, Damage { problem: problem.into(), ..Damage::default() });
        }
        Ok(())
    }

    pub(super) fn verify_data(
        &self,
        task: &Task,
        reads_remotes: bool,
        report: &mut Verified,
    ) -> Result<()> {
        let objects = self.objects().as_ref();
        objects.forget_frames();
        let (frames, bad, known, frontier, remote) = Default::default();
        let newest = objects.packs.newest();
        let mut checker = Checker { objects, newest, frames, bad, known, frontier, remote };
        let packs = objects.packs.up_to(newest)?;
        task.begin(
            "verifying",
            packs.iter().filter_map(|pack| objects.packs.size(*pack).ok()).sum(),
        );
        packs.into_iter().try_for_each(|pack| checker.read_pack(task, pack, report))?;
        let of_files = report.damage.len();
        self.verify_commits(task, &checker, report)?;

        let frontier = Vec::from_iter(std::mem::take(checker.frontier.get_mut()));
        let found = if reads_remotes {
            task.begin("reading remotes", 0);
            self.read_all(task, frontier)?
        } else {
            let is_doubted =
                |link: &Link| objects.standing(link.object().0).ok() == Some(Standing::Doubted);
            let (lost, unreached) = frontier.into_iter().partition(is_doubted);
            ReadBack { remote_objects: 0, lost, unreached }
        };
        report.remote_objects = found.remote_objects;
        report.unchecked_objects = found.unreached.len() as u64;
        if found.lost.is_empty() {
            return Ok(());
        }
        checker.remote.extend(found.lost.into_iter().map(|link| (link, false)));
        checker.remote.extend(found.unreached.into_iter().map(|link| (link, true)));
        checker.known.get_mut().clear();
        report.damage.truncate(of_files);
        self.verify_commits(task, &checker, report)
    }

    fn verify_commits(&self, task: &Task, checker: &Checker, report: &mut Verified) -> Result<()> {
        task.begin("checking commits", 0);
        report.commits = 0;
        self.for_each_member(|id, repo, _| {
            task.advance(0, 1)?;
            report.commits += 1;
            let mut paths = Vec::new();
            match self.contents(id) {
                Ok(None) if self.read_commit(id).is_ok() => {}
                Ok(Some(commit)) if checker.are_whole(Link::of_commit(&commit).collect()) => {}
                Ok(Some(commit)) if checker.are_whole(Link::roots(&commit.tree).collect()) => {
                    paths.push("(attachments)".into())
                }
                Ok(Some(commit)) => checker.broken_paths(commit.tree.root, b"", &mut paths),
                _ => paths.push(BString::default()),
            }
            for path in paths {
                let problem = "its data is damaged or missing".into();
                report.add(
                    task,
                    Damage { problem, repo: Some(repo.into()), commit: Some(id), path: Some(path) },
                );
            }
            Ok(())
        })
    }
}

struct Checker<'a> {
    objects: &'a ObjectStore,
    /// Later packs came during the check.
    newest: PackId,
    /// The offsets of the frames whose tables were read.
    frames: HashMap<PackId, Vec<u64>>,
    bad: HashSet<ObjectId>,
    known: Mutex<HashMap<ShortId, bool>>,
    /// Where the trees leave the packs for a remote.
    frontier: Mutex<HashSet<Link>>,
    /// Once remotes prove to lack something: that (`false`), and what is given the benefit of the
    /// doubt. All else there was read.
    remote: HashMap<Link, bool>,
}

impl Checker<'_> {
    fn read_pack(&mut self, task: &Task, pack: PackId, report: &mut Verified) -> Result<()> {
        let objects = self.objects;
        let (listing, damage) = objects.packs.scan(pack)?;
        report.note(task, damage.map_or(Ok(()), Err))?;
        // An interrupted collection may have removed the bases of dead deltas.
        let is_condemned = objects.writers.condemned.read().contains(&pack);
        let check = |at: Location| {
            task.advance(at.len as u64, 0)?;
            let frame = objects.packs.read_frame(at)?;
            let restore = |slot| objects.restore(slot, frame.stored(slot)).map(drop);
            Ok(frame.slots.iter().try_for_each(restore))
        };
        let results: Vec<Result<Result<()>>> =
            listing.par_iter().map(|(at, _)| check(*at)).collect();
        for ((at, slots), result) in listing.iter().zip(results) {
            if !matches!(result, Ok(Ok(()))) {
                report.note(
                    task,
                    result.and_then(|restored| if is_condemned { Ok(()) } else { restored }),
                )?;
                let unreadable =
                    slots.iter().filter(|slot| objects.get_local(slot.id, slot.kind).is_err());
                self.bad.extend(unreadable.map(|slot| slot.id));
            }
            report.objects += slots.len() as u64;
            report.bytes += at.len as u64;
        }
        report.packs += 1;
        self.frames.insert(pack, listing.iter().map(|(at, _)| at.offset).collect());
        Ok(())
    }

    fn is_stored(&self, id: ObjectId) -> bool {
        let was_read = |at: Location| {
            let offsets = self.frames.get(&at.pack);
            offsets.is_some_and(|offsets| offsets.binary_search(&at.offset).is_ok())
                && !self.bad.contains(&id)
        };
        let Ok(Some(found)) = self.objects.packs.locate(frame::short(id)) else { return false };
        let is_stored = found.frame.pack > self.newest || was_read(found.frame);
        if !is_stored {
            self.objects.doubts().note(found.frame);
        }
        is_stored
    }

    fn is_whole(&self, link: Link) -> bool {
        let (id, _) = link.object();
        let is_chunk = matches!(link, Link::Chunk(_));
        if !is_chunk && let Some(known) = self.known.lock().get(&frame::short(id)) {
            return *known;
        }
        if !self.is_stored(id) {
            if !self.objects.is_elsewhere(id).unwrap_or(false) {
                self.objects.note_failure(id);
                return false;
            }
            if self.remote.is_empty() {
                self.frontier.lock().insert(link);
                return true;
            }
            if let Some(verdict) = self.remote.get(&link) {
                return *verdict;
            }
        }
        is_chunk || {
            let whole = link.children(self.objects).is_ok_and(|all| self.are_whole(all));
            self.known.lock().insert(frame::short(id), whole);
            whole
        }
    }

    /// Looks at every one, so that all damage goes on record.
    fn are_whole(&self, links: Vec<Link>) -> bool {
        links.into_par_iter().filter(|link| !self.is_whole(*link)).count() == 0
    }

    fn broken_paths(&self, dir: DirId, at: &[u8], out: &mut Vec<BString>) {
        let before = out.len();
        let is_lost = self.remote.get(&Link::Dir(dir)) == Some(&false);
        for entry in dir::load(self.objects, Some(dir).filter(|_| !is_lost)).unwrap_or_default() {
            match entry.dir() {
                _ if out.len() > MAX_DAMAGE => return,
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
