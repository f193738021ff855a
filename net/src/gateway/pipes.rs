//! The gateway's end of a sandbox that is linked by pipes.

use std::fs::File;
use std::io::{self, BufReader};
use std::os::fd::OwnedFd;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;

use rustix::io::ioctl_fionbio;
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;

use super::activity::Activity;
use super::names::Names;
use super::proxy;
use crate::link::PIPES;
use crate::mux::{self, Mux, Nonce};

/// Those that have asked for the proxy.
pub type Clients = mpsc::Receiver<UnixStream>;

pub fn open(dir: &Path) -> io::Result<(Arc<Mux>, Clients)> {
    let open = |name, write: bool| {
        // A plain open would wait for a sandbox that has already ended.
        let mut options = File::options();
        let pipe = options
            .read(!write)
            .write(write)
            .custom_flags(libc::O_NONBLOCK)
            .open(dir.join(name))?;
        ioctl_fionbio(&pipe, false).map(|()| pipe).map_err(io::Error::from)
    };
    let mut input = BufReader::with_capacity(64 << 10, open(PIPES[1], false)?);
    let nonce: Nonce = fastrand::u128(..).to_ne_bytes();
    let mux = Mux::for_host(open(PIPES[0], true)?, &nonce)?;
    let (sender, clients) = mpsc::channel(1);
    let accept = move |_| {
        let (ours, theirs) = UnixStream::pair()?;
        sender.blocking_send(theirs).map(|()| ours.into()).map_err(io::Error::other)
    };
    let serving = mux.clone();
    mux::thread().spawn(move || {
        let _ = mux::skip_to_answer(&mut input, &nonce).and_then(|()| serving.serve(input, accept));
        serving.shut_down();
    })?;
    Ok((mux, clients))
}

/// Runs until the pipes close. Dropping it closes every socket that it opened on the host.
pub async fn serve_proxy(mut clients: Clients, names: Names, activity: Rc<Activity>) {
    let (names, mut tasks) = (Rc::new(names), JoinSet::new());
    while let Some(client) = clients.recv().await {
        while tasks.try_join_next().is_some() {}
        // One that is dropped here was closed with no answer.
        if tasks.len() < mux::MAX_STREAMS {
            let (names, in_use) = (names.clone(), activity.begin());
            tasks.spawn_local(async move {
                let _in_use = in_use;
                client.set_nonblocking(true)?;
                proxy::serve(tokio::net::UnixStream::from_std(client)?, &names).await
            });
        }
    }
}

/// [`Mux::carry`], on a thread of its own.
pub async fn carry(mux: Arc<Mux>, port: u16, socket: OwnedFd) -> io::Result<()> {
    ioctl_fionbio(&socket, false)?;
    let (sender, outcome) = oneshot::channel();
    mux::thread().spawn(move || sender.send(mux.carry(port, socket)))?;
    outcome.await.map_err(io::Error::other)?
}
