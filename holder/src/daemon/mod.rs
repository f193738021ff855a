//! The holder's own process.

mod kept;
mod leases;
mod packs;
mod server;

use std::collections::HashMap;
use std::fs::{File, TryLockError};
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use parking_lot::{Mutex, RwLock};
use sbx_store::{IoContext, Result};

pub use self::kept::Kept;
pub use self::leases::{Lease, Leases};
pub use self::packs::{Local, Packs};
pub use self::server::Server;
use crate::error::HolderError;
use crate::protocol::{Action, FileAction, Name, PASSING, Query, Request};
use crate::wire::{self, Channel, Reply};
use crate::{folder, launch, requests_socket, socket};

const POLL: Duration = Duration::from_millis(50);
/// How long it stays with nothing to hold.
const LINGER: Duration = Duration::from_secs(1);
/// How long it waits, once told to end, for a server to come and shut things down.
const SERVER_TIMEOUT: Duration = Duration::from_secs(30);

/// The store, as far as a process without its lock can use it.
#[derive(Clone)]
pub struct Outside {
    pub server: Arc<Server>,
    pub leases: Arc<Leases>,
    pub packs: Arc<Packs>,
}

/// The part of the holder that serves mounts.
pub trait Filesystems: Send + Sync + 'static {
    fn answer(
        &self,
        kept: &Kept,
        name: Name,
        action: FileAction,
        descriptor: Option<OwnedFd>,
    ) -> Result<Reply>;

    /// Data was purged, so what has been read ahead must go.
    fn forget_copies(&self);

    /// Unmounts what is left once nothing is kept.
    fn leave(&self);
}

/// A process's descriptors by label.
type Descriptors = Mutex<HashMap<String, Arc<OwnedFd>>>;

struct Daemon<F> {
    outside: Outside,
    filesystems: F,
    kept: Kept,
    /// The session whose requests count. Each of them holds this for reading.
    session: RwLock<u64>,
    /// How many are open; `None` once it is leaving.
    connections: Mutex<Option<usize>>,
    is_dismissed: AtomicBool,
}

/// Runs until it holds nothing, its store is deleted, or SIGTERM has had everything shut down.
pub fn run<F: Filesystems>(store_dir: &Path, filesystems: impl FnOnce(Outside) -> F) -> Result<()> {
    launch::detach();
    let _ = rustix::thread::set_name(c"sbx-holder");
    let (dir, path) = (folder(store_dir), requests_socket(store_dir));
    let endings = SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT]);
    let flags = SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK;
    let signals = endings.thread_set_mask().and_then(|()| SignalFd::with_flags(&endings, flags));
    let signals = signals.context("take signals for", &dir)?;

    let lock = File::open(&dir).context("open", &dir)?;
    while let Err(error) = lock.try_lock() {
        match error {
            TryLockError::Error(error) => return Err(error).context("lock", &dir),
            _ if socket::connect(&path).is_ok() => return Ok(()),
            _ => thread::sleep(Duration::from_millis(2)),
        }
    }
    let server = Arc::new(Server::new(store_dir));
    let (leases, packs) = (Arc::new(Leases::new(&server)), Arc::new(Packs::new(&server)));
    let outside = Outside { server, leases, packs };
    let daemon = Arc::new(Daemon {
        filesystems: filesystems(outside.clone()),
        outside,
        kept: Kept::default(),
        // The requests of a session with an earlier holder must not count here.
        session: RwLock::new(u64::from(std::process::id()) << 32),
        connections: Mutex::new(Some(0)),
        is_dismissed: AtomicBool::new(false),
    });
    let serving = Arc::clone(&daemon);
    socket::bind(&path)
        .and_then(|listener| {
            wire::accept_all(listener, "requests", move |channel| serving.serve(&channel))
        })
        .context("listen on", &path)?;

    daemon.wait(&signals, || lock.metadata().is_ok_and(|dir| dir.nlink() == 0));
    *daemon.connections.lock() = None;
    let _ = std::fs::remove_file(path);
    daemon.kept.release(b"");
    daemon.filesystems.leave();
    // The lock goes with the process, and so after its mounts.
    std::mem::forget(lock);
    Ok(())
}

impl<F: Filesystems> Daemon<F> {
    fn wait(&self, signals: &SignalFd, is_deleted: impl Fn() -> bool) {
        let (mut needed_at, mut is_ending) = (Instant::now(), false);
        while !self.is_dismissed.load(SeqCst) && !is_deleted() {
            if launch::is_ready(signals, Some(POLL)) && signals.read_signal().is_ok() && !is_ending
            {
                if self.kept.is_empty() {
                    return;
                }
                let server = Arc::clone(&self.outside.server);
                thread::spawn(move || server.ask::<()>(&Query::ShutDown));
                (needed_at, is_ending) = (Instant::now(), true);
            }
            let mut connections = self.connections.lock();
            // A mount that was detached while in use still has its leases.
            let holds = || !self.kept.is_empty() || !self.outside.leases.is_empty();
            if *connections != Some(0) || (!is_ending && holds()) {
                needed_at = Instant::now();
            } else if needed_at.elapsed() > if is_ending { SERVER_TIMEOUT } else { LINGER } {
                return *connections = None;
            }
        }
    }

    fn serve(&self, channel: &Channel) {
        if self.connections.lock().as_mut().map(|open| *open += 1).is_none() {
            return;
        }
        let mut own_session = None;
        channel.serve(|request, descriptors| match request {
            Request::Hello { program } => {
                self.outside.server.start_with(program.into());
                Reply::of(self.outside.leases.all())
            }
            Request::TakeOver => {
                let mut session = self.session.write();
                self.end(&mut session);
                Reply::of((*own_session.insert(*session), self.kept.names()))
            }
            Request::About { session, name, action } => match self.session.read() {
                current if *current == session => self.answer(name, action, descriptors),
                _ => Err(HolderError::Superseded.into()),
            },
            Request::ForgetCopies => {
                self.outside.leases.forget_copies();
                self.outside.packs.forget_copies();
                self.filesystems.forget_copies();
                Reply::of(())
            }
            Request::Leave => {
                self.outside.server.start_none();
                self.is_dismissed.store(true, SeqCst);
                Reply::of(())
            }
        });
        if let Some(own) = own_session
            && let mut session = self.session.write()
            && *session == own
        {
            self.end(&mut session);
        }
        self.connections.lock().iter_mut().for_each(|open| *open -= 1);
    }

    fn end(&self, session: &mut u64) {
        *session += 1;
        self.kept.release(PASSING.as_bytes());
    }

    fn answer(&self, name: Name, action: Action, mut descriptors: Vec<OwnedFd>) -> Result<Reply> {
        match action {
            Action::Keep(labels) if labels.len() != descriptors.len() => {
                Err(rustix::io::Errno::MFILE).context("keep", name.to_string())
            }
            Action::Keep(labels) => {
                let all = self.kept.get::<Descriptors>(&name).unwrap_or_default();
                all.lock().extend(labels.into_iter().zip(descriptors.into_iter().map(Arc::new)));
                self.kept.insert(name, all);
                Reply::of(())
            }
            Action::Kept(label) => {
                let mut reply = Reply::of(())?;
                reply.descriptor = self.kept.get::<Descriptors>(&name)?.lock().get(&label).cloned();
                Ok(reply)
            }
            Action::Release => {
                self.kept.remove(&name);
                Reply::of(())
            }
            Action::File(action) => {
                self.filesystems.answer(&self.kept, name, action, descriptors.pop())
            }
        }
    }
}
