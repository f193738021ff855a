//! Sandboxes made from images.

mod expiry;
pub(crate) mod lifecycle;
mod processes;
mod rights;
mod run;
mod step;

use std::collections::HashMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::thread;
use std::time::Duration;

use sbx_fuse::Mounts;
use sbx_sandbox::{Containers, Gvisor, Runtimes, Settings, Uses};
use sbx_store::Store;
use sbx_store::history::Workspace;

use self::expiry::Expiry;
pub(crate) use self::rights::{Rights, check_growth, reserve_forks};
pub use self::step::{Calls, Ended, Step, is_sandbox};
use crate::Result;
use crate::call::Call;
use crate::service::Service;

rpcs! { "Sandboxes";
    unary Run(RunRequest) -> RunReply, Write, run::run;
    stream_out Exec(ExecRequest) -> ExecReply, Write, processes::exec;
    unary StartProcess(StartProcessRequest) -> StartProcessReply, Write, processes::start;
    unary ReadProcess(ReadProcessRequest) -> ReadProcessReply, Write, processes::read;
    unary WriteProcess(WriteProcessRequest) -> WriteProcessReply, Write, processes::write;
    unary SignalProcess(SignalProcessRequest) -> SignalProcessReply, Write, processes::signal;
}

const IDLE_CHECK_INTERVAL: Duration = Duration::from_millis(500);

pub(crate) struct State {
    pub containers: Containers,
    pub gvisor: Gvisor,
    pub expiry: Expiry,
    uses: Uses,
    /// Some sandbox is to be suspended once it is idle, or is to expire.
    is_watching: AtomicBool,
}

impl State {
    /// Runs for every command, so it must be cheap.
    pub fn new(store: &Arc<Store>, mounts: &Arc<Mounts>) -> Result<Self> {
        let containers = Containers::new(Arc::clone(store), Arc::clone(mounts));
        let gvisor = Gvisor::new(Arc::clone(store), Arc::clone(mounts));
        Ok(Self {
            containers,
            gvisor,
            expiry: Expiry::default(),
            uses: Uses::default(),
            is_watching: AtomicBool::new(false),
        })
    }

    pub fn start(&self, service: &Service) -> Result<()> {
        let service = Arc::downgrade(&service.handle());
        thread::spawn(move || watch_unused(&service));
        Ok(self.containers.adopt().and(self.gvisor.adopt())?)
    }

    pub fn holds_server(&self) -> bool {
        self.is_watching.load(Relaxed)
    }

    pub fn shut_down(&self) {
        self.containers.shut_down();
        self.gvisor.shut_down();
    }
}

fn watch_unused(service: &Weak<Service>) {
    let (call, mut seen, mut watched) = (&Call::owner("sbx"), None, HashMap::new());
    loop {
        thread::sleep(IDLE_CHECK_INTERVAL);
        let Some(service) = service.upgrade().filter(|it| it.check_serving().is_ok()) else {
            return;
        };
        let (request, state) = (&service.request(call), &service.sandboxes);
        let newest = Some(service.store.records().newest());
        if std::mem::replace(&mut seen, newest) != newest {
            watched = with_time_limits(&service, call);
            state.expiry.retain(|id| watched.contains_key(&id));
        }
        let mut is_watching = false;
        for (workspace, Settings { idle, expire, .. }) in watched.values() {
            let idle =
                idle.map(|limit| state.uses.suspend_if_idle(request, &*service, workspace, limit));
            let expire =
                expire.map(|limit| state.expiry.end_if_due(request, &*service, workspace, limit));
            for goes_on in idle.into_iter().chain(expire) {
                is_watching |= goes_on.unwrap_or_else(|error| {
                    tracing::error!(dir = ?workspace.dir, "cannot end an unused sandbox: {error}");
                    true
                });
            }
        }
        state.is_watching.store(is_watching, Relaxed);
        call.task.take_warnings();
    }
}

/// By workspace id.
fn with_time_limits(service: &Service, call: &Call) -> HashMap<u64, (Workspace, Settings)> {
    let limited = |workspace: Workspace| {
        let settings = service.runtime(workspace.kind())?.settings(&workspace).ok()??;
        settings.idle.or(settings.expire).map(|_| (workspace.tie.id, (workspace, settings)))
    };
    let all = service.store.workspaces(&call.task, None).unwrap_or_default();
    all.into_iter().filter_map(limited).collect()
}
