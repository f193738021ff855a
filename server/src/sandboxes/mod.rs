//! Sandboxes made from images.

pub(crate) mod lifecycle;
mod processes;
mod run;
mod step;

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::thread;
use std::time::Duration;

use sbx_fuse::Mounts;
use sbx_sandbox::{Containers, Gvisor, Runtimes, Uses};
use sbx_store::Store;
use sbx_store::history::Workspace;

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
    uses: Uses,
    /// Some running sandbox is to be suspended once it is idle.
    is_watching: AtomicBool,
}

impl State {
    /// Runs for every command, so it must be cheap.
    pub fn new(store: &Arc<Store>, mounts: &Arc<Mounts>) -> Result<Self> {
        let containers = Containers::new(Arc::clone(store), Arc::clone(mounts));
        let gvisor = Gvisor::new(Arc::clone(store), Arc::clone(mounts));
        Ok(Self { containers, gvisor, uses: Uses::default(), is_watching: AtomicBool::new(false) })
    }

    pub fn start(&self, service: &Service) -> Result<()> {
        let service = Arc::downgrade(&service.handle());
        thread::spawn(move || watch_idle(&service));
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

fn watch_idle(service: &Weak<Service>) {
    let (call, mut seen, mut watched) = (&Call::owner("sbx"), None, Vec::new());
    loop {
        thread::sleep(IDLE_CHECK_INTERVAL);
        let Some(service) = service.upgrade().filter(|it| it.check_serving().is_ok()) else {
            return;
        };
        let newest = Some(service.store.records().newest());
        if std::mem::replace(&mut seen, newest) != newest {
            watched = with_idle_limits(&service, call);
        }
        let (request, state) = (&service.request(call), &service.sandboxes);
        let mut is_watching = false;
        for (workspace, limit) in &watched {
            let runs_on = state.uses.suspend_if_idle(request, &*service, workspace, *limit);
            is_watching |= runs_on.unwrap_or_else(|error| {
                tracing::error!(dir = ?workspace.dir, "cannot suspend an idle sandbox: {error}");
                true
            });
        }
        state.is_watching.store(is_watching, Relaxed);
        call.task.take_warnings();
    }
}

fn with_idle_limits(service: &Service, call: &Call) -> Vec<(Workspace, Duration)> {
    let limit = |it: &Workspace| service.runtime(it.kind())?.settings(it).ok()??.idle;
    let all = service.store.workspaces(&call.task, None).unwrap_or_default().into_iter();
    all.filter_map(|workspace| limit(&workspace).map(|limit| (workspace, limit))).collect()
}
