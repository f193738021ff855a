//! `sbx serve`: owning the store, listening, and leaving in good order.

mod auth;
mod codec;
mod dispatch;
mod greetings;
mod listen;
mod metrics;
mod stop;
mod watched;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fs, thread};

use nix::sys::signal::SigSet;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

pub(crate) use self::auth::token_call;
pub(crate) use self::codec::RawCodec;
use self::dispatch::Front;
pub(crate) use self::dispatch::forget_replies;
pub(crate) use self::greetings::{CALLS, GREETS};
use self::listen::Listeners;
pub use self::listen::{Address, Tls};
use self::stop::Listener;
pub use self::stop::stop;
use crate::service::{Host, MAX_CALLS, Service};
use crate::{Error, Result, VERSION, socket};

/// The header by which a caller names a call, to ask for its progress.
pub(crate) const CALL_ID_HEADER: &str = "sbx-call-id";

const POLL: Duration = Duration::from_millis(100);
/// How long a server started on demand stays with nothing to do.
const LINGER: Duration = Duration::from_secs(1);
/// Lets calls that are on their way be told to try again, rather than be cut off.
const PARTING_GRACE: Duration = Duration::from_millis(50);
/// How long a live command gets between its greeting and its call.
const GREETING_TIMEOUT: Duration = Duration::from_secs(30);
/// How long the last replies get to reach their callers, and cancelled calls to notice.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

pub struct ServeOptions {
    /// Where to listen, beside the store's own socket.
    pub listen: Vec<Address>,
    pub tls: Option<Tls>,
    /// `HOST:PORT` for Prometheus.
    pub metrics: Option<String>,
    /// How long running calls get to finish at shutdown.
    pub drain_timeout: Duration,
    /// How long a streaming client may neither send nor receive.
    pub stall_timeout: Duration,
    pub max_upload_bytes: u64,
    /// Detach from the command that started it, and leave when nothing holds it.
    pub on_demand: bool,
}

/// Serves until SIGTERM or SIGINT. The process must end after it.
pub fn serve(store_dir: &Path, options: ServeOptions) -> Result<()> {
    // The mask is inherited, and `sbx exec` blocks the signals that must stop a server.
    let _ = SigSet::all().thread_unblock();
    if options.on_demand {
        sbx_holder::launch::detach();
    }
    let Some(service) = take_store(store_dir, options.on_demand)? else {
        if options.on_demand {
            return Ok(());
        }
        return Err(Error::refused(format!(
            "a server already owns the store {}",
            store_dir.display()
        ))
        .with_hint("stop it first with `sbx serve --stop`"));
    };
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .enable_all()
        .max_blocking_threads(MAX_CALLS + 16)
        // As much as the main thread has, on which the same handlers run in a command.
        .thread_stack_size(8 << 20)
        .build()
        .map_err(|error| Error::failed(format!("cannot start the server's threads: {error}")))?;
    let (signals, listeners) = {
        let _context = runtime.enter();
        (Signals::install()?, Listeners::bind(&service.store_dir, &options)?)
    };
    service.addresses.get_or_init(|| listeners.tcp_addresses());
    service.start()?;
    let served = runtime.block_on(run(&service, listeners, signals, options));
    service.stop();
    runtime.shutdown_timeout(FLUSH_TIMEOUT);
    tracing::info!("stopped");
    served
}

/// Waits for commands that have the store. `None` if a server has it, unless that one started on
/// demand and this one did not: then it takes over.
fn take_store(store_dir: &Path, on_demand: bool) -> Result<Option<Arc<Service>>> {
    loop {
        if let Some(service) = Service::try_open(store_dir, Host::Server)? {
            return Ok(Some(service));
        }
        match Listener::at(&socket::of_store(store_dir))? {
            Some(other) if on_demand || other.is_here_to_stay() => return Ok(None),
            Some(other) => other.stop()?,
            None => thread::sleep(Duration::from_millis(2)),
        }
    }
}

async fn run(
    service: &Arc<Service>,
    listeners: Listeners,
    mut signals: Signals,
    options: ServeOptions,
) -> Result<()> {
    let (on_demand, drain_timeout) = (options.on_demand, options.drain_timeout);
    let (front, health) = Front::new(Arc::clone(service), &options).await?;
    let (stop, stopped) = watch::channel(false);
    let mut servers = JoinSet::new();
    let socket_files = listeners.spawn(&front, &stopped, &mut servers);
    tracing::info!(version = VERSION, pid = std::process::id(), store = %service.store_dir.display(), "serving");

    tokio::select! {
        () = signals.next() => {}
        () = until_unneeded(service, on_demand) => {}
    }
    service.drain();
    tracing::info!(calls = service.activity().0, "draining");
    health.stop_serving().await;
    // From here on a new command waits for the store's lock.
    drop(socket_files);
    sleep(PARTING_GRACE).await;
    tokio::select! {
        _ = timeout(drain_timeout, until(|| service.activity().0 == 0)) => {}
        () = signals.next() => {}
    }
    for call in service.calls(|_| true) {
        call.task.cancel();
    }
    tokio::select! {
        _ = timeout(GREETING_TIMEOUT, until(|| !front.greetings.are_open())) => {}
        () = signals.next() => {}
    }
    stop.send_replace(true);
    let _ = timeout(FLUSH_TIMEOUT, servers.join_all()).await;
    Ok(())
}

async fn until(done: impl Fn() -> bool) {
    while !done() {
        sleep(POLL / 10).await;
    }
}

async fn until_unneeded(service: &Arc<Service>, on_demand: bool) {
    let (mut seen, mut busy_at) = (0, Instant::now());
    while !service.holder.wants_shutdown() {
        sleep(POLL).await;
        let (running, admitted) = service.activity();
        let held = || service.holds_server();
        if !on_demand || running > 0 || admitted != seen || tokio::task::block_in_place(held) {
            (seen, busy_at) = (admitted, Instant::now());
        } else if busy_at.elapsed() >= LINGER && service.drain_if_still(admitted) {
            return;
        }
    }
}

struct Signals {
    terminate: Signal,
    interrupt: Signal,
}

impl Signals {
    fn install() -> Result<Self> {
        let install = |kind| {
            signal(kind).map_err(|error| Error::failed(format!("cannot handle signals: {error}")))
        };
        Ok(Self {
            terminate: install(SignalKind::terminate())?,
            interrupt: install(SignalKind::interrupt())?,
        })
    }

    async fn next(&mut self) {
        tokio::select! {
            _ = self.terminate.recv() => {}
            _ = self.interrupt.recv() => {}
        }
    }
}

/// Removes the socket's file on drop.
struct SocketFile(PathBuf);

impl Drop for SocketFile {
    fn drop(&mut self) {
        // One that stays behind is stale, and harmless.
        let _ = fs::remove_file(&self.0);
    }
}
