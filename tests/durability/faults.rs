//! Fails each call to the disk in turn, and cuts the power there.

use std::sync::Arc;

use fastrand::Rng;
use sbx_store::history::{Context, RefKind, Scope};
use sbx_store::maintenance::PurgeOptions;
use sbx_store::objects::CommitId;
use sbx_store::{Result, Store};
use sbx_work::driver::Request;
use sbx_work::verbs;
use sbx_work::verbs::{CommitOptions, RollbackOptions};

use crate::common::{TestEnv, seeds};
use crate::lab::{self, COMPACT, Files, NOW, REPO, assert_holds, task, version};
use crate::sim_disk::{Failure, SimDisk};

const VERSIONS: u64 = 4;
const UNSAVED: u64 = 50;

#[derive(Clone, Copy, Debug)]
enum Fault {
    /// The call fails, and the same process tries again.
    Error,
    /// The process dies and another goes on, and only then is the power cut.
    Kill,
    PowerCut,
    TornWrites,
}

struct World {
    env: TestEnv,
    history: Vec<(CommitId, Files)>,
}

/// Does something, and returns the commits that it acknowledged.
type Action = fn(&World, &Store) -> Result<Vec<(CommitId, Files)>>;

impl World {
    /// A workspace with some history, and an index that is in RocksDB in part.
    fn new(prepare: fn(&Store)) -> Self {
        let mut world = Self { env: TestEnv::direct(), history: Vec::new() };
        let store = Store::try_open(world.env.store()).unwrap();
        verbs::init(&store, &task(), world.env.mkdir("ws").path(), Some(REPO), None).unwrap();
        for number in 0..VERSIONS {
            lab::put(&world.env.join("ws"), &version(number));
            world.history.push((world.commit(&store).unwrap(), version(number)));
            for days in 0..16 {
                verbs::set_config(&store, &task(), None, "undo-window", &format!("{}d", days + 1))
                    .unwrap();
            }
        }
        prepare(&store);
        drop(store);
        world.env.sh("test -e store/index/CURRENT; rm store/reserve; cp -a store pristine");
        world
    }

    fn context(&self, store: &Store) -> Result<Context> {
        store.context(&task(), Scope { dir: Some(&self.env.join("ws")), ..Scope::default() })
    }

    fn commit(&self, store: &Store) -> Result<CommitId> {
        Ok(verbs::commit_workspace(
            &Request::new(store, &task()),
            &self.context(store)?,
            &CommitOptions::default(),
        )?
        .id)
    }

    /// `kept` picks the commits that `action` must leave as they are.
    fn try_every_fault(
        &self,
        action: Action,
        kept: std::ops::RangeFrom<usize>,
        after: fn(&World, &Store),
    ) {
        for seed in seeds(1) {
            let mut rng = Rng::with_seed(seed);
            for fault in [Fault::Error, Fault::Kill, Fault::PowerCut, Fault::TornWrites] {
                let kept = &self.history[kept.clone()];
                let calls = (0..)
                    .take_while(|call| self.trial(action, kept, after, fault, *call, &mut rng));
                assert!(calls.count() >= 2, "the action did not reach the disk");
            }
        }
    }

    /// Returns whether the action made more than `call` calls.
    fn trial(
        &self,
        action: Action,
        kept: &[(CommitId, Files)],
        after: fn(&World, &Store),
        fault: Fault,
        call: u64,
        rng: &mut Rng,
    ) -> bool {
        println!("{fault:?} at call {call}");
        self.env.sh("rm -r store; cp -a pristine store");
        lab::put(&self.env.join("ws"), &version(UNSAVED));
        let disk = SimDisk::over(self.env.store());
        let open = || Store::try_open_on(self.env.store(), Arc::clone(&disk) as _, &[]).unwrap();
        let mut store = open();
        disk.fail_after(
            call,
            if matches!(fault, Fault::Error) { Failure::Once } else { Failure::ForGood },
        );
        let mut outcome = action(self, &store);
        let was_reached = if matches!(fault, Fault::Error) {
            disk.recover()
        } else {
            drop(store);
            let was_reached = disk.recover();
            match fault {
                Fault::PowerCut => disk.cut_power(None),
                Fault::TornWrites => disk.cut_power(Some(rng)),
                Fault::Error | Fault::Kill => {}
            }
            store = open();
            was_reached
        };
        assert!(was_reached || outcome.is_ok(), "{:?}", outcome.err());
        let mut acknowledged = kept.to_vec();
        acknowledged.extend(outcome.iter().flatten().cloned());
        assert_holds(&store, &acknowledged);

        // New commits find whatever the fault left of the old versions, and must not trust it.
        for number in 0..VERSIONS {
            let mut files = version(number);
            files.retain(|name, _| name.starts_with("edited"));
            let id =
                lab::commit(&store, &format!("again/{number}"), &self.env.join("other"), &files);
            acknowledged.push((id.unwrap(), files));
        }
        if outcome.is_err() {
            outcome = action(self, &store);
            acknowledged.extend(outcome.unwrap());
        }
        drop(store);
        disk.cut_power(None);
        let store = open();
        assert_holds(&store, &acknowledged);
        after(self, &store);
        was_reached
    }
}

#[test]
fn a_commit_survives_every_fault() {
    let commit: Action = |world, store| Ok(vec![(world.commit(store)?, version(UNSAVED))]);
    World::new(|_| {}).try_every_fault(commit, 0.., |_, store| {
        let tip = store.read_ref(REPO, RefKind::Branch, "main").unwrap().unwrap();
        assert!(lab::files_of(store, tip).unwrap() == version(UNSAVED));
        assert_eq!(store.read_commit(tip).unwrap().generation, VERSIONS + 1);
    });
}

#[test]
fn a_rollback_survives_every_fault_and_saves_the_unsaved() {
    let rollback: Action = |world, store| {
        let (context, target) = (world.context(store)?, world.history[0].0.to_string());
        verbs::rollback(
            &Request::new(store, &task()),
            &context,
            &target,
            RollbackOptions::default(),
        )
        .map(|_| Vec::new())
    };
    World::new(|_| {}).try_every_fault(rollback, 0.., |world, store| {
        assert_eq!(
            store.read_ref(REPO, RefKind::Branch, "main").unwrap(),
            Some(world.history[0].0)
        );
        let task = task();
        let mut saved = store
            .operations(&task, None, u64::MAX)
            .filter_map(|logged| logged.unwrap().operation.saved());
        assert!(saved.any(|id| lab::files_of(store, id).unwrap() == version(UNSAVED)));
    });
}

#[test]
fn a_prune_survives_every_fault() {
    let prune: Action = |_, store| lab::keep_last(store, 2).map(|_| Vec::new());
    World::new(|_| {}).try_every_fault(prune, 2.., |world, store| {
        assert!(store.is_thinned(world.history[1].0).unwrap());
    });
}

#[test]
fn a_collection_survives_every_fault() {
    let gc: Action = |_, store| store.gc(&task(), NOW).map(|_| Vec::new());
    let world = World::new(|store| assert_eq!(lab::keep_last(store, 1).unwrap().thinned.len(), 3));
    world.try_every_fault(gc, 3.., |_, store| {
        store.gc(&task(), NOW).unwrap();
        assert_eq!(store.usage(&task(), None).unwrap().totals.unwrap().garbage_bytes, 0);
        assert_holds(store, &[]);
    });
}

#[test]
fn compacting_survives_every_fault() {
    let compact: Action = |_, store| store.gc(&task(), COMPACT).map(|_| Vec::new());
    let world = World::new(|store| assert_eq!(store.gc(&task(), NOW).unwrap().written_packs, 1));
    world.try_every_fault(compact, 0.., |world, store| {
        store.gc(&task(), COMPACT).unwrap();
        assert_eq!(store.usage(&task(), None).unwrap().totals.unwrap().garbage_bytes, 0);
        assert_holds(store, &world.history);
    });
}

#[test]
fn compressing_the_log_survives_every_fault() {
    let gc: Action = |_, store| store.gc(&task(), NOW).map(|_| Vec::new());
    let world = World::new(|store| {
        store.gc(&task(), NOW).unwrap();
        lab::fill_segments(store, 1);
    });
    world.try_every_fault(gc, 0.., |world, store| {
        let oldest = world.env.store().join("log/000000000001.log");
        store.gc(&task(), NOW).unwrap();
        assert!(oldest.metadata().unwrap().len() < 100_000);
        let task = task();
        let read = store.operations(&task, None, u64::MAX).map(Result::unwrap);
        assert_eq!(read.count() as u64, store.records().newest());
    });
}

#[test]
fn a_purge_survives_every_fault_and_a_collection_finishes_it() {
    let purge: Action =
        |_, store| match store.purge(&task(), REPO, b"own", &PurgeOptions::default()) {
            // An earlier try got far enough to leave no trace of the path.
            Err(sbx_store::Error::NotFound { .. }) => {
                store.gc(&task(), Default::default()).map(|_| Vec::new())
            }
            purged => purged.map(|_| Vec::new()),
        };
    let mut world = World::new(|_| {});
    world.history.iter_mut().for_each(|(_, files)| drop(files.remove("own")));
    world.try_every_fault(purge, VERSIONS as usize.., |world, store| {
        assert_holds(store, &world.history);
        for number in 0..VERSIONS {
            assert!(crate::purge::find(world.env.store(), &version(number)["own"][..64]).is_none());
        }
    });
}
