//! Requests that run at once, such as a collection beside commits and readers.

use std::collections::HashSet;
use std::fs::File;
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Duration;
use std::{io, thread};

use fastrand::Rng;
use sbx_store::history::{Context, RefKind, Thinned};
use sbx_store::objects::{CommitId, Kind};
use sbx_store::storage::{Disk, HostDisk, Writer, frame};
use sbx_store::{Result, Store};
use sbx_work::capture::{Capture, Captured, DirectorySource, Goal};
use sbx_work::driver::Request;
use sbx_work::verbs;
use sbx_work::verbs::CommitOptions;

use crate::common::{TestEnv, seeds, wait_until};
use crate::lab::{self, COMPACT, Files, NOW, REPO, assert_holds, task, version};

/// Commits four versions and thins all but the last.
fn make_garbage(env: &TestEnv, store: &Store) {
    for number in 0..4 {
        lab::commit(store, "main", &env.join("main"), &version(number)).unwrap();
    }
    assert_eq!(lab::keep_last(store, 1).unwrap().thinned.len(), 3);
}

/// Reads its directory, and then runs `pause` before the commit goes on.
struct Pausing<'a, F>(DirectorySource<'a>, F);

impl<F: FnMut() + Send> Capture for Pausing<'_, F> {
    fn capture(&mut self, writer: &Writer, goal: &Goal) -> Result<Captured> {
        self.0.capture(writer, goal).inspect(|_| (self.1)())
    }
}

#[test]
fn a_commit_that_reused_dead_chunks_before_the_collection_began_keeps_them() {
    let env = TestEnv::direct();
    let store = Store::try_open(env.store()).unwrap();
    make_garbage(&env, &store);
    lab::put(&env.join("late"), &version(1));
    let collector = task();
    let committed = thread::scope(|scope| {
        let mut source = Pausing(DirectorySource::new(&store, &env.join("late")), || {
            let gc = scope.spawn(|| store.gc(&collector, NOW).unwrap());
            wait_until("gc to wait", || {
                gc.is_finished() || collector.progress().phase == "waiting for commits"
            });
        });
        let context = Context::of_branch(REPO, "late");
        verbs::commit_to_branch(&store, &task(), &context, &CommitOptions::default(), &mut source)
            .unwrap()
    });
    assert!(committed.added.bytes < 3000, "it was to reuse the dead chunks");
    assert_holds(&store, &[(committed.id, version(1))]);
}

/// Commits the dead versions when a collection is about to write or remove a pack.
#[derive(Default)]
struct Meddler {
    store: OnceLock<Weak<Store>>,
    is_busy: AtomicBool,
    on_removal: bool,
    commits: Mutex<Vec<(CommitId, Files)>>,
}

impl Meddler {
    fn meddle(&self) {
        let Some(store) = self.store.get().and_then(Weak::upgrade) else {
            return;
        };
        if !self.is_busy.swap(true, Relaxed) {
            for number in 0..3 {
                let dir = store.path().with_file_name("late");
                let id = lab::commit(&store, "late", &dir, &version(number)).unwrap();
                self.commits.lock().unwrap().push((id, version(number)));
            }
        }
    }
}

impl Disk for Meddler {
    fn open(&self, path: &Path) -> io::Result<File> {
        if !self.on_removal && path.parent().is_some_and(|folder| folder.ends_with("tmp")) {
            self.meddle();
        }
        HostDisk.open(path)
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        self.meddle();
        HostDisk.remove(path)
    }
}

#[test]
fn a_commit_after_the_last_mark_stores_the_dying_chunks_again() {
    for on_removal in [false, true] {
        let (env, disk) =
            (TestEnv::direct(), Arc::new(Meddler { on_removal, ..Meddler::default() }));
        let store = Arc::new(Store::try_open_on(env.store(), Arc::clone(&disk) as _, &[]).unwrap());
        make_garbage(&env, &store);
        disk.store.set(Arc::downgrade(&store)).unwrap();
        store.gc(&task(), NOW).unwrap();
        let commits = disk.commits.lock().unwrap();
        assert_eq!(commits.len(), 3);
        assert_holds(&store, &commits);
    }
}

/// Starts a commit between a collection and its compaction, and holds it where its pack has a name
/// but is not yet in the index.
#[derive(Default)]
struct SlowPublisher {
    store: OnceLock<Weak<Store>>,
    commit: Mutex<Option<thread::JoinHandle<CommitId>>>,
    is_started: AtomicBool,
    is_renamed: AtomicBool,
}

impl Disk for SlowPublisher {
    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        HostDisk.rename(from, to)?;
        let is_pack = to.extension().is_some_and(|it| it == "pack");
        if is_pack && self.is_started.load(Relaxed) && !self.is_renamed.swap(true, Relaxed) {
            // Nothing shows when the compaction has come to wait for it.
            thread::sleep(Duration::from_millis(500));
        }
        Ok(())
    }

    fn sync_dir(&self, path: &Path) -> io::Result<()> {
        if let Some(store) = self.store.get().and_then(Weak::upgrade)
            && !self.is_started.swap(true, Relaxed)
        {
            let (dir, objects) = (store.path().with_file_name("late"), Arc::clone(store.objects()));
            let commit = move || lab::commit(&store, "late", &dir, &version(1)).unwrap();
            *self.commit.lock().unwrap() = Some(thread::spawn(commit));
            wait_until("the pack to be renamed", || self.is_renamed.load(Relaxed));
            let packs = &objects.packs;
            for (_, slots) in packs.scan(packs.list().unwrap().pop().unwrap()).unwrap().0 {
                assert!(objects.contains(slots[0].id).unwrap(), "the list is ahead of the index");
            }
        }
        HostDisk.sync_dir(path)
    }
}

#[test]
fn compaction_leaves_a_pack_alone_until_it_is_indexed() {
    let (env, disk) = (TestEnv::direct(), Arc::new(SlowPublisher::default()));
    let store = Arc::new(Store::try_open_on(env.store(), Arc::clone(&disk) as _, &[]).unwrap());
    let first = lab::commit(&store, "main", &env.join("main"), &version(0)).unwrap();
    store.gc(&task(), NOW).unwrap();
    disk.store.set(Arc::downgrade(&store)).unwrap();
    store.gc(&task(), COMPACT).unwrap();
    let late = disk.commit.lock().unwrap().take().unwrap().join().unwrap();
    assert_holds(&store, &[(first, version(0)), (late, version(1))]);
}

/// Fails the first sync of the packs' folder, and lets another commit go first when that is cleaned up.
#[derive(Default)]
struct FailingPublisher {
    store: OnceLock<Weak<Store>>,
    commit: Mutex<Option<thread::JoinHandle<CommitId>>>,
    has_failed: AtomicBool,
}

impl Disk for FailingPublisher {
    fn sync_dir(&self, path: &Path) -> io::Result<()> {
        match self.store.get().and_then(Weak::upgrade) {
            Some(store) if path.ends_with("packs") && !self.has_failed.swap(true, Relaxed) => {
                let dir = store.path().with_file_name("other");
                let commit = move || lab::commit(&store, "other", &dir, &version(1)).unwrap();
                *self.commit.lock().unwrap() = Some(thread::spawn(commit));
                Err(io::Error::other("too many open files"))
            }
            _ => HostDisk.sync_dir(path),
        }
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        // The other commit ends in this time, unless it has to wait for the removal.
        thread::sleep(Duration::from_millis(300));
        HostDisk.remove(path)
    }
}

#[test]
fn a_commit_that_fails_to_publish_its_pack_removes_no_other() {
    let (env, disk) = (TestEnv::direct(), Arc::new(FailingPublisher::default()));
    let store = Arc::new(Store::try_open_on(env.store(), Arc::clone(&disk) as _, &[]).unwrap());
    disk.store.set(Arc::downgrade(&store)).unwrap();
    lab::commit(&store, "main", &env.join("main"), &version(0)).unwrap_err();
    let other = disk.commit.lock().unwrap().take().unwrap().join().unwrap();
    assert_holds(&store, &[(other, version(1))]);
}

#[test]
fn a_commit_that_comes_after_the_choice_of_what_to_evict_can_be_spared() {
    let env = TestEnv::direct();
    let store = Store::try_open(env.store()).unwrap();
    lab::commit(&store, "main", &env.join("main"), &version(0)).unwrap();
    let own = frame::short(Kind::Chunk.id_of(&version(0)["shared"]));
    let (evictor, late) = (task(), Files::from([("late".into(), version(0)["shared"].clone())]));
    lab::put(&env.join("late"), &late);
    let spare = |chunks: &mut HashSet<_>| {
        if store.read_ref(REPO, RefKind::Branch, "late")?.is_some() {
            chunks.remove(&own);
        }
        Ok(())
    };
    let committed = thread::scope(|scope| {
        let mut source = Pausing(DirectorySource::new(&store, &env.join("late")), || {
            scope.spawn(|| store.drop_local_copies(&evictor, [own].into(), spare).unwrap());
            wait_until("it to wait", || evictor.progress().phase == "waiting for commits");
        });
        let context = Context::of_branch(REPO, "late");
        verbs::commit_to_branch(&store, &task(), &context, &CommitOptions::default(), &mut source)
            .unwrap()
    });
    assert_holds(&store, &[(committed.id, late)]);
}

#[test]
fn a_lease_keeps_a_commit_that_nothing_else_does() {
    let env = TestEnv::direct();
    let store = Store::try_open(env.store()).unwrap();
    let id = lab::commit(&store, "side", &env.join("side"), &version(9)).unwrap();
    let held = store.hold(id).unwrap();
    verbs::delete_ref(&store, &task(), &Context::of_branch(REPO, "side"), RefKind::Branch, "side")
        .unwrap();
    assert_eq!(store.gc(&task(), NOW).unwrap().commits, 0);
    assert_holds(&store, &[(id, version(9))]);
    drop(held);
    assert_eq!(store.gc(&task(), NOW).unwrap().commits, 1);
    assert!(store.hold(id).err().unwrap().fault::<Thinned>().is_some());
}

#[test]
fn of_checkouts_into_one_directory_only_one_goes_ahead() {
    let env = TestEnv::direct();
    let store = Store::try_open(env.store()).unwrap();
    let ids = [0, 1, 2].map(|at| lab::commit(&store, "main", &env.join("main"), &version(at)));
    let ids = ids.map(|id| id.unwrap().to_string());
    for round in 0..5 {
        let (to, context) = (env.join(format!("out{round}")), Context::of_branch(REPO, "main"));
        let checkout = |id| {
            verbs::checkout_to(
                &Request::new(&store, &task()),
                &context,
                id,
                None,
                &to,
                Default::default(),
            )
            .is_ok()
        };
        let done = thread::scope(|scope| {
            ids.each_ref().map(|id| scope.spawn(|| checkout(id))).map(|one| one.join().unwrap())
        });
        assert_eq!(done.iter().filter(|done| **done).count(), 1);
    }
}

#[test]
fn commits_and_reads_go_on_while_collections_run() {
    for seed in seeds(1) {
        let env = TestEnv::direct();
        let store = Store::try_open(env.store()).unwrap();
        make_garbage(&env, &store);
        let work = |branch: u64| {
            let (mut rng, name) = (Rng::with_seed(seed * 10 + branch), format!("b{branch}"));
            let mut commits = Vec::new();
            for _ in 0..40 {
                let files = version(rng.u64(0..10));
                commits
                    .push((lab::commit(&store, &name, &env.join(&name), &files).unwrap(), files));
                for (age, (id, files)) in commits.iter().rev().take(3).enumerate() {
                    match lab::files_of(&store, *id) {
                        Err(error) if age > 0 && error.fault::<Thinned>().is_some() => {}
                        read => assert!(read.unwrap() == *files),
                    }
                }
            }
            commits.pop().unwrap()
        };
        thread::scope(|scope| {
            let workers = [0, 1, 2].map(|branch| scope.spawn(move || work(branch)));
            let mut options = [NOW, COMPACT].into_iter().cycle();
            while !workers.iter().all(|worker| worker.is_finished()) {
                lab::keep_last(&store, 1).unwrap();
                store.gc(&task(), options.next().unwrap()).unwrap();
                assert_holds(&store, &[]);
            }
            assert_holds(&store, &workers.map(|worker| worker.join().unwrap()));
        });
    }
}
