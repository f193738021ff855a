//! A page server for Firecracker's `Uffd` memory backend.
//!
//! Firecracker keeps its own copy of the descriptor, so a server that goes away freezes the VM at
//! its next fault, with no error. This one never just leaves: it kills a VM that it cannot serve,
//! and fills the memory of any that is still running when it is dropped.

mod handshake;
mod ioctl;
mod pager;

use std::io::{self, PipeReader, PipeWriter};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::process::{PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

pub(crate) use self::handshake::Region;
use self::ioctl::Uffd;
use self::pager::Pager;
use crate::error::{Context, Error, Result};
use crate::files;
use crate::working_set::PageSet;

/// A guest's memory, by offset in its memory file.
pub(crate) trait PageSource: Send + Sync {
    fn size(&self) -> u64;
    /// Fills all of `buffer`, or fails.
    fn read(&self, offset: u64, buffer: &mut [u8]) -> Result<()>;
}

/// What a Firecracker hands over, and all that a page server needs of it.
pub(crate) struct Client {
    pub uffd: OwnedFd,
    pub regions: Vec<Region>,
}

impl Client {
    pub fn receive(stream: &UnixStream) -> Result<Self> {
        handshake::receive(stream).map(|(uffd, regions)| Self { uffd: uffd.0, regions })
    }
}

/// Serves one memory image to any number of Firecrackers.
pub(crate) struct PageServer {
    shared: Arc<Shared>,
    /// Closing this wakes every thread.
    stop: Option<PipeWriter>,
    acceptor: Option<(PathBuf, JoinHandle<()>)>,
}

/// Nothing is filled unasked while this lives. Doing so beside a bulk fetch of the same pages would
/// download them twice, read ahead of them, and keep the guest's own faults waiting.
pub(crate) struct Fetching {
    _open: PipeWriter,
}

struct Shared {
    source: Arc<dyn PageSource>,
    stopped: PipeReader,
    /// Readable once the pages to prefetch are on this host.
    fetched: PipeReader,
    /// What earlier VMs needed, which each new one gets unasked.
    touched: Mutex<PageSet>,
    vms: Mutex<Vec<JoinHandle<()>>>,
}

impl PageServer {
    pub fn new(source: Arc<dyn PageSource>, prefetch: PageSet) -> Result<(Self, Fetching)> {
        let (stopped, stop) = io::pipe().doing("make a pipe")?;
        let (fetched, fetching) = io::pipe().doing("make a pipe")?;
        let (touched, vms) = (Mutex::new(prefetch), Mutex::default());
        let shared = Arc::new(Shared { source, stopped, fetched, touched, vms });
        Ok((Self { shared, stop: Some(stop), acceptor: None }, Fetching { _open: fetching }))
    }

    /// Serves every Firecracker that connects to `socket`.
    pub fn listen(&mut self, socket: &Path) -> Result<()> {
        let (listener, shared) =
            (files::listen(socket).at("listen on", socket)?, self.shared.clone());
        let acceptor = spawn(move || shared.accept(&listener)).doing("start a thread")?;
        self.acceptor = Some((socket.to_owned(), acceptor));
        Ok(())
    }

    /// Serves one of sbx's own VMs. Another server can take over with the same `journal`.
    pub fn serve(&self, client: Client, process: OwnedFd, journal: &Path) -> Result<()> {
        let (mut pager, shared) = (self.shared.pager(client)?, self.shared.clone());
        pager.take_over(journal)?;
        let vm = spawn(move || {
            shared
                .serve(pager, process.as_fd())
                .unwrap_or_else(|error| give_up(Some(process), &error))
        });
        self.shared.vms.lock().push(vm.doing("start a thread")?);
        Ok(())
    }

    pub fn touched(&self) -> PageSet {
        self.shared.touched.lock().clone()
    }

    /// How many VMs depend on this server now.
    pub fn clients(&self) -> usize {
        let vms = self.shared.vms.lock();
        vms.iter().filter(|vm| !vm.is_finished()).count()
    }
}

impl Drop for PageServer {
    fn drop(&mut self) {
        self.stop = None;
        if let Some((socket, acceptor)) = self.acceptor.take() {
            files::discard(&socket);
            // A thread that panicked has said so, and has nothing more to hand over.
            let _ = acceptor.join();
        }
        for vm in std::mem::take(&mut *self.shared.vms.lock()) {
            let _ = vm.join();
        }
    }
}

impl Shared {
    fn accept(self: Arc<Self>, listener: &UnixListener) {
        while let Ok([_, false]) = readable([listener.as_fd(), self.stopped.as_fd()], true) {
            let shared = self.clone();
            let started =
                listener.accept().and_then(|(stream, _)| spawn(move || shared.supervise(&stream)));
            match started {
                Ok(vm) => {
                    let mut vms = self.vms.lock();
                    vms.retain(|vm| !vm.is_finished());
                    vms.push(vm);
                }
                Err(error) => {
                    tracing::error!(%error, "cannot accept a VM at the page server");
                    thread::sleep(std::time::Duration::from_millis(100));
                }
            }
        }
    }

    fn supervise(&self, stream: &UnixStream) {
        let process = files::peer(stream).and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok());
        let client = match Client::receive(stream) {
            Ok(client) => client,
            // Not a Firecracker, and so nothing that waits for us.
            Err(error) => return tracing::warn!(%error, "the page server dropped a connection"),
        };
        let ended = process.as_ref().map_or(stream.as_fd(), OwnedFd::as_fd);
        if let Err(error) = self.pager(client).and_then(|pager| self.serve(pager, ended)) {
            give_up(process, &error);
        }
    }

    fn pager(&self, Client { uffd, regions }: Client) -> Result<Pager> {
        handshake::check(&regions, self.source.size())?;
        Ok(Pager::new(Uffd(uffd), regions, self.source.clone()))
    }

    /// `ended` becomes readable when the VM's process is gone.
    fn serve(&self, mut pager: Pager, ended: BorrowedFd<'_>) -> Result<()> {
        let mut fetched = Some(self.fetched.as_fd());
        loop {
            let watched =
                [pager.uffd.as_fd(), ended, self.stopped.as_fd(), fetched.unwrap_or(ended)];
            match readable(watched, pager.is_idle()).doing("wait for a page fault")? {
                [_, true, _, _] => return Ok(()),
                [_, _, true, _] => return pager.release(),
                [_, _, _, true] if fetched.take().is_some() => {
                    pager.fill_ahead(self.touched.lock().ranges());
                }
                _ => pager.step(|range| self.touched.lock().insert(range))?,
            }
        }
    }
}

fn spawn(work: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    thread::Builder::new().name("sbx-uffd".into()).spawn(work)
}

fn give_up(process: Option<OwnedFd>, error: &Error) {
    let killed = process.is_some_and(|vm| pidfd_send_signal(vm, Signal::KILL).is_ok());
    tracing::error!(%error, killed, "cannot serve a VM's memory");
}

pub(crate) fn readable<const N: usize>(
    fds: [BorrowedFd<'_>; N],
    wait: bool,
) -> Result<[bool; N], Errno> {
    let mut fds = fds.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
    let timeout = (!wait).then(Timespec::default);
    rustix::io::retry_on_intr(|| poll(&mut fds, timeout.as_ref()))?;
    Ok(fds.map(|fd| !fd.revents().is_empty()))
}
