//! The service: an open store, its drivers, and the calls that are running.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock, Weak};

use bytes::Bytes;
use parking_lot::Mutex;
use sbx_holder::Holder;
use sbx_store::Store;
use sbx_work::driver::{NeedsServer, Request};

use crate::call::Call;
use crate::rpc::{Method, Sink, Source};
use crate::{Error, ErrorKind, Result, maintenance, mounts, remotes, sandboxes, vms};

/// The reason of an error that makes the client start a server and call again.
pub(crate) const NEEDS_SERVER: &str = "NEEDS_SERVER";
/// The reason of an error that promises that the call did nothing, and can be made again.
pub(crate) const SHUTTING_DOWN: &str = "SHUTTING_DOWN";

/// Each running call has a thread.
pub(crate) const MAX_CALLS: usize = 4096;
const MAX_CALLS_PER_TOKEN: usize = 1024;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Host {
    /// A command's own process, which ends with the call.
    Command,
    Server,
}

pub(crate) struct Service {
    pub mounts: mounts::State,
    pub vms: vms::State,
    pub sandboxes: sandboxes::State,
    pub maintenance: maintenance::State,

    pub remotes: remotes::State,
    pub holder: Arc<Holder>,
    pub store: Arc<Store>,
    /// Canonical.
    pub store_dir: PathBuf,
    /// Set once a server listens.
    pub addresses: OnceLock<TcpAddresses>,
    host: Host,
    draining: AtomicBool,
    running: Mutex<Running>,
    this: Weak<Self>,
}

#[derive(Clone, Default)]
pub(crate) struct TcpAddresses {
    pub grpc: Vec<String>,
    pub metrics: Option<String>,
}

#[derive(Default)]
struct Running {
    calls: HashMap<u64, RunningCall>,
    admitted: u64,
}

pub(crate) struct RunningCall {
    pub call: Call,
    /// The caller's own name for it, by which its progress is asked for.
    pub id: String,
}

/// A call's place among the running ones, given up on drop.
pub(crate) struct Admission {
    service: Arc<Service>,
    number: u64,
}

impl Service {
    /// `None` while another process has the store.
    pub fn try_open(dir: &Path, host: Host) -> Result<Option<Arc<Self>>> {
        let store = match sbx_sync::open(dir) {
            Ok(mut store) => {
                store.features.extend([sbx_holder::FEATURE, sbx_sandbox::FEATURE]);
                Arc::new(store)
            }
            Err(sbx_store::Error::Busy(_)) => return Ok(None),
            Err(error) => return Err(error.into()),
        };
        let (mounts, vms) = (mounts::State::new(&store)?, vms::State::new(&store)?);

        let (maintenance, remotes) =
            (maintenance::State::new(&store)?, remotes::State::new(&store)?);
        let sandboxes = sandboxes::State::new(&store, &mounts.mounts)?;
        Ok(Some(Arc::new_cyclic(|this| Self {
            sandboxes,
            mounts,
            vms,
            maintenance,
            remotes,
            holder: Holder::of(&store),
            store_dir: store.path().to_owned(),
            store,
            addresses: OnceLock::new(),
            host,
            draining: AtomicBool::new(false),
            running: Mutex::default(),
            this: Weak::clone(this),
        })))
    }

    /// A handle for a thread. The store stays locked until every handle is dropped.
    pub fn handle(&self) -> Arc<Self> {
        self.this.upgrade().expect("a service is only ever reached through its Arc")
    }

    /// For work that must outlive the command. Ask before changing anything: on this error the
    /// client starts a server and makes the call again.
    pub fn require_server(&self) -> Result<()> {
        match self.host {
            Host::Server => Ok(()),
            Host::Command => Err(sbx_store::Error::from(NeedsServer).into()),
        }
    }

    /// Set once the server has been asked to stop. Calls that would never end must then end.
    pub fn check_serving(&self) -> Result<()> {
        match self.draining.load(SeqCst) {
            false => Ok(()),
            true => Err(Error::new(ErrorKind::Unavailable, "the server is shutting down")
                .with_reason(SHUTTING_DOWN)),
        }
    }

    /// For the verbs.
    pub fn request<'a>(&'a self, call: &'a Call) -> Request<'a> {
        let is_served = self.host == Host::Server;
        Request { drivers: self, is_served, ..Request::new(&self.store, &call.task) }
    }

    /// Whether a server must take over before a command runs, as when a killed one has left
    /// something to recover.
    pub fn wants_server(&self) -> Result<bool> {
        Ok(Holder::is_running(&self.store) || self.mounts.mounts.has_work()?)
    }

    /// Runs once in a server, before its first call. It goes on without a part that fails, but not
    /// without knowing what the holder needs kept.
    pub fn start(&self) -> Result<()> {
        self.holder.attach()?;
        let mounts = self.mounts.mounts.resume().map_err(Error::from);
        let held = [mounts, self.vms.vms.adopt().map_err(Error::from), self.sandboxes.start(self)];
        // A part that failed has not claimed all that is its own.
        if held.iter().all(Result::is_ok) {
            self.holder.sweep();
        }
        for started in
            held.into_iter().chain([self.remotes.start(self), self.maintenance.start(self)])
        {
            if let Err(error) = started {
                tracing::error!(%error, "part of the server did not start");
            }
        }
        Ok(())
    }

    /// Whether a server started on demand must stay. It is asked ten times a second.
    pub fn holds_server(&self) -> bool {
        self.vms.vms.is_busy() || self.mounts.mounts.is_in_use() || self.sandboxes.holds_server()
    }

    /// Runs once in a server, after its last call. What the holder keeps goes on, unless the holder
    /// itself has been told to end.
    pub fn stop(&self) {
        let is_ending = self.holder.wants_shutdown();
        let leaves_running = !is_ending && self.holder.is_in_use();
        if leaves_running {
            self.vms.vms.leave();
        } else {
            self.sandboxes.shut_down();
            self.vms.vms.shut_down();
            self.mounts.mounts.suspend();
        }
        self.maintenance.shutdown();
        self.remotes.shutdown();
        if is_ending {
            self.holder.dismiss();
        } else if leaves_running {
            // Dropping its handles would release what they stand for.
            std::mem::forget(self.handle());
            // What this misses, the next start replays.
            let _ = self.store.objects().packs.index.sync();
        }
    }

    pub fn run(
        &self,
        method: &Method,
        call: &Call,
        source: Source<Bytes>,
        sink: Sink<Bytes>,
    ) -> Result<()> {
        call.require(method.need)?;
        if self.holder.take_loss() {
            tracing::error!("the holder has died, so everything is mounted again");
            self.mounts.mounts.mount_all()?;
        }
        (method.handle)(self, call, source, sink)
    }

    pub fn admit(&self, call: &Call, id: &str) -> Result<Admission> {
        let mut running = self.running.lock();
        self.check_serving()?;
        let token = call.token_name();
        let same_token =
            || running.calls.values().filter(|other| other.call.token_name() == token).count();
        if running.calls.len() >= MAX_CALLS
            || (token.is_some() && same_token() >= MAX_CALLS_PER_TOKEN)
        {
            let message = format!(
                "too many calls at once: at most {MAX_CALLS_PER_TOKEN} for a token, {MAX_CALLS} in all"
            );
            return Err(Error::new(ErrorKind::Exhausted, message)
                .with_hint("try again when some have finished"));
        }
        running.admitted += 1;
        let number = running.admitted;
        running.calls.insert(number, RunningCall { call: call.clone(), id: id.to_owned() });
        Ok(Admission { service: self.handle(), number })
    }

    /// The running calls that `wanted` picks.
    pub fn calls(&self, wanted: impl Fn(&RunningCall) -> bool) -> Vec<Call> {
        let running = self.running.lock();
        running
            .calls
            .values()
            .filter(|running| wanted(running))
            .map(|running| running.call.clone())
            .collect()
    }

    /// How many calls are running, and how many there have ever been.
    pub fn activity(&self) -> (usize, u64) {
        let running = self.running.lock();
        (running.calls.len(), running.admitted)
    }

    /// Refuses calls from now on.
    pub fn drain(&self) {
        self.draining.store(true, SeqCst);
    }

    /// Does the same, unless a call has come since [`Self::activity`] said `admitted`.
    pub fn drain_if_still(&self, admitted: u64) -> bool {
        let running = self.running.lock();
        let still = running.admitted == admitted;
        self.draining.fetch_or(still, SeqCst);
        still
    }
}

impl Drop for Admission {
    fn drop(&mut self) {
        self.service.running.lock().calls.remove(&self.number);
    }
}
