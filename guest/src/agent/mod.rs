//! The program that runs inside a sandbox.
//!
//! ```text
//! sbx-agent              process 1 of a VM, which listens on vsock
//! sbx-agent unix:PATH    listens there
//! sbx-agent stdin        accepts from the listening socket that is its stdin
//! sbx-agent container N  the same, once it has confined itself, to N CPUs unless that is 0
//! sbx-agent piped DIR    process 1 under gVisor, which has lent it this program at DIR
//! sbx-agent relay PATH   joins its stdin and stdout to the agent that listens at PATH
//! ```

mod children;
mod confine;
mod files;
mod jobs;
mod piped;
mod process;
mod sys;
mod users;

use std::fs::{self, File, Permissions};
use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::process::ExitCode;
use std::thread;
use std::time::Duration;

use rustix::net::{Shutdown, SocketFlags};

pub use self::files::pack;
use crate::protocol::{Reply, Request, VSOCK_PORT};
use crate::{machine, wire};

pub fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let ended = match arguments.as_slice() {
        [mode, path] if mode == "relay" => relay(path),
        [mode, lent] if mode == "piped" => piped::run(lent),
        [mode, cpus] if mode == "container" => confine::confine(cpus.parse().unwrap_or(0))
            .and_then(|()| listen("stdin"))
            .and_then(serve),
        arguments => listen(arguments.first().map_or("", String::as_str)).and_then(serve),
    };
    ended.map_or_else(
        |error| {
            eprintln!("sbx-agent: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn listen(address: &str) -> io::Result<OwnedFd> {
    if let Some(path) = address.strip_prefix("unix:") {
        let listener = UnixListener::bind(path)?;
        fs::set_permissions(path, Permissions::from_mode(0o600))?;
        Ok(listener.into())
    } else if address == "stdin" {
        io::stdin().as_fd().try_clone_to_owned()
    } else if std::process::id() == 1 {
        machine::init()?;
        sys::listen_on_vsock(VSOCK_PORT)
    } else {
        Err(io::Error::other("only sbx starts this program"))
    }
}

fn serve(listener: OwnedFd) -> io::Result<()> {
    spawn(children::reap)?;
    loop {
        let accepted = rustix::net::accept_with(&listener, SocketFlags::CLOEXEC);
        // A guest that is out of memory or descriptors may get over it, and must not lose process 1.
        if accepted.map_err(io::Error::from).and_then(|host| spawn(|| talk(host.into()))).is_err() {
            thread::sleep(Duration::from_millis(50));
        }
    }
}

fn spawn<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> io::Result<()> {
    thread::Builder::new().spawn(work).map(drop)
}

fn talk(mut host: File) -> io::Result<()> {
    loop {
        let reply = match wire::receive(&mut host) {
            Ok(Request::Connect { port }) => match connect(port) {
                Ok(server) => {
                    wire::send(&mut host, &Reply::Done)?;
                    return join(&host, &server);
                }
                Err(error) => Err(error),
            },
            Ok(request) => answer(request),
            Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                Err(io::Error::other("its agent is from an older sbx, and cannot do this"))
            }
            Err(error) => return Err(error),
        };
        let failed = |error: io::Error| Reply::Failed {
            errno: error.raw_os_error().unwrap_or(0),
            message: error.to_string(),
        };
        wire::send(&mut host, &reply.unwrap_or_else(failed))?;
    }
}

fn answer(request: Request) -> io::Result<Reply> {
    match request {
        Request::Read { id, from } => return jobs::find(id)?.read(from),
        Request::Write { id, at, data, close } => return jobs::find(id)?.write(at, &data.0, close),
        Request::Ping | Request::Connect { .. } => {}
        Request::Start { id, job, detach } => jobs::start(id, job, detach)?,
        Request::Signal { id, signal, nonce } => jobs::find(id)?.signal(signal, nonce)?,
        Request::Resize { id, size } => jobs::find(id)?.resize(size)?,
        Request::Forget { id } => jobs::forget(id),
        Request::Restored => jobs::forget_attached(),
        Request::Machine { request } => machine::handle(request)?,
    }
    Ok(Reply::Done)
}

fn connect(port: u16) -> io::Result<TcpStream> {
    let loopback: [SocketAddr; 2] =
        [(Ipv6Addr::LOCALHOST, port).into(), (Ipv4Addr::LOCALHOST, port).into()];
    TcpStream::connect(loopback.as_slice())
}

/// Carries bytes until `from` ends, and passes the end on.
fn carry(mut from: impl Read, mut to: impl Write + AsFd) {
    let _ = io::copy(&mut from, &mut to);
    let _ = rustix::net::shutdown(to, Shutdown::Write);
}

fn join(host: &File, server: &TcpStream) -> io::Result<()> {
    thread::scope(|scope| {
        thread::Builder::new().spawn_scoped(scope, || carry(host, server))?;
        carry(server, host);
        Ok(())
    })
}

fn relay(path: &str) -> io::Result<()> {
    let agent = UnixStream::connect(path)?;
    let requests = agent.try_clone()?;
    spawn(|| carry(io::stdin(), requests))?;
    carry(agent, File::from(io::stdout().as_fd().try_clone_to_owned()?));
    Ok(())
}

/// A thread that panicked must not take the sandbox's other commands with it.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
