//! The service: an open store, the state of each area, and the calls that are running.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock, Weak};

use bytes::Bytes;
use parking_lot::Mutex;
use sbx_store::Store;

use crate::area::{Area, Offer};
use crate::call::Call;
use crate::rpc::{Method, Sink, Source};
use crate::{Error, ErrorKind, Result, audit, maintenance, merges, mounts, remotes, vms};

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
    pub maintenance: maintenance::State,
    pub merges: merges::State,
    pub audit: audit::State,
    pub remotes: remotes::State,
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
            Ok(store) => Arc::new(store),
            Err(sbx_store::Error::Busy(_)) => return Ok(None),
            Err(error) => return Err(error.into()),
        };
        let (mounts, vms) = (mounts::State::new(&store)?, vms::State::new(&store)?);
        let (merges, audit) = (merges::State::new(&store)?, audit::State::new(&store)?);
        let (maintenance, remotes) =
            (maintenance::State::new(&store)?, remotes::State::new(&store)?);
        Ok(Some(Arc::new_cyclic(|this| Self {
            mounts,
            vms,
            maintenance,
            merges,
            audit,
            remotes,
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
            Host::Command => Err(Error::new(ErrorKind::Unavailable, "this needs a server")
                .with_reason(NEEDS_SERVER)
                .with_hint("run `sbx serve`")),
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

    /// In the order in which they are offered requests and shut down. They start in reverse.
    pub fn areas(&self) -> [&dyn Area; 6] {
        [&self.vms, &self.mounts, &self.merges, &self.audit, &self.maintenance, &self.remotes]
    }

    /// The answer of the first area that takes the request.
    pub fn offer<T>(&self, mut ask: impl FnMut(&dyn Area) -> Offer<T>) -> Offer<T> {
        self.areas().into_iter().find_map(|area| ask(area).transpose()).transpose()
    }

    pub fn run(
        &self,
        method: &Method,
        call: &Call,
        source: Source<Bytes>,
        sink: Sink<Bytes>,
    ) -> Result<()> {
        call.require(method.need)?;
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
