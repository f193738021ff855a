//! Space, retention and repair.

pub(crate) mod handlers;
mod usage;

use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use sbx_store::maintenance::Housekeeper;
use sbx_store::{Store, Task};

use crate::service::Service;
use crate::{Error, Result};

/// How often the server looks whether retention is due.
const TICK: Duration = Duration::from_millis(500);

rpcs! { "Maintenance";
    unary DiskUsage(DiskUsageRequest) -> DiskUsageReply, Read, usage::disk_usage;
    unary Prune(PruneRequest) -> PruneReply, Admin, handlers::prune;
    unary Gc(GcRequest) -> GcReply, Store, handlers::gc;
    unary Purge(PurgeRequest) -> PurgeReply, Owner, handlers::purge;
    unary Repair(RepairRequest) -> RepairReply, Store, handlers::repair;
}

pub(crate) struct State {
    housekeeping: Mutex<Option<Housekeeping>>,
}

/// The thread that prunes and collects by each repo's policy, and compacts when all is quiet.
struct Housekeeping {
    task: Task,
    /// Dropping it ends the thread.
    running: Sender<()>,
    thread: JoinHandle<()>,
}

impl State {
    /// Runs for every command, so it must be cheap.
    pub fn new(_store: &Arc<Store>) -> Result<Self> {
        Ok(Self { housekeeping: Mutex::default() })
    }

    pub fn start(&self, service: &Service) -> Result<()> {
        let (store, task) = (Arc::clone(&service.store), Task::new("sbx"));
        let (running, stopped) = mpsc::channel();
        let own = task.clone();
        let keep_house = move || {
            let mut housekeeper = Housekeeper::default();
            while stopped.recv_timeout(TICK) == Err(RecvTimeoutError::Timeout) {
                match housekeeper.tick(&store, &own) {
                    Ok(()) | Err(sbx_store::Error::Cancelled) => {}
                    Err(error) => tracing::warn!(%error, "retention failed"),
                }
                for warning in own.take_warnings() {
                    tracing::warn!(warning, "retention");
                }
            }
        };
        let thread = thread::Builder::new()
            .name("retention".into())
            .spawn(keep_house)
            .map_err(Error::failed)?;
        *self.housekeeping.lock().unwrap_or_else(PoisonError::into_inner) =
            Some(Housekeeping { task, running, thread });
        Ok(())
    }

    pub fn shutdown(&self) {
        let housekeeping = self.housekeeping.lock().unwrap_or_else(PoisonError::into_inner).take();
        if let Some(Housekeeping { task, running, thread }) = housekeeping {
            task.cancel();
            drop(running);
            let _ = thread.join();
        }
    }
}

impl crate::Client {
    /// Mends what keeps the store from opening, which no call can, and returns how many
    /// operations are known to be lost. A repair has to follow.
    pub fn mend_store(&self) -> Result<u64> {
        Ok(Store::mend_unopenable(self.store_dir())?)
    }
}
