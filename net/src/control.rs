//! Starting a sandbox's gateway and talking to it: one request and one reply on each connection.

use std::ffi::OsString;
use std::fs::{self, DirBuilder, File};
use std::io::ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset, NotFound, UnexpectedEof};
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, thread};

use serde::{Deserialize, Serialize};

use crate::error::cannot;
use crate::{Error, Link, Publish, Result, Spec};

pub(crate) const SOCKET: &str = "gateway.sock";
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Serialize, Deserialize)]
pub(crate) enum Request {
    Connect {
        spec: Spec,
        pid: u32,
        link: Link,
    },
    Hold {
        wake: Vec<OsString>,
    },
    Status,
    /// After the reply, the connection leads to the sandbox's agent.
    Agent,
    Close,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Reply {
    Done(Status),
    PortInUse(std::net::SocketAddr),
    Failed(String),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Status {
    /// With the ports that were chosen.
    pub published: Vec<Publish>,
    /// Since the last TCP connection in or out ended, or the sandbox was connected.
    pub idle: Duration,
}

/// One sandbox's network. Its gateway is a process of its own, which ends with the sandbox.
#[derive(Clone, Debug)]
pub struct Network {
    dir: PathBuf,
    program: Option<PathBuf>,
}

impl Network {
    /// `dir` is this sandbox's alone, and lasts as long. Removing it ends the gateway.
    pub fn at(dir: impl Into<PathBuf>) -> Self {
        Self { dir: dir.into(), program: None }
    }

    /// For a caller that is not `sbx` itself.
    pub fn run_by(self, sbx: impl Into<PathBuf>) -> Self {
        Self { program: Some(sbx.into()), ..self }
    }

    /// Links the sandbox of `pid` to the gateway, for as long as that process lives.
    pub fn connect(&self, spec: &Spec, pid: u32, link: Link) -> Result<Vec<Publish>> {
        if link != Link::Pipes {
            crate::check_host()?;
        }
        let request = Request::Connect { spec: spec.clone(), pid, link };
        let mut answer = self.ask(&request)?;
        if answer.is_none() {
            self.start().map_err(cannot("start the network gateway"))?;
            answer = self.ask(&request)?;
        }
        let ended = || Error::Gateway("the network gateway ended as it started".into());
        Ok(answer.ok_or_else(ended)?.0.published)
    }

    /// Keeps the published ports when the process ends, until the next `connect`. A connection
    /// that comes meanwhile runs the command `wake`, unless that is empty, and waits.
    pub fn hold(&self, wake: &[OsString]) -> Result<()> {
        self.ask(&Request::Hold { wake: wake.to_vec() }).map(drop)
    }

    /// `None` if there is no gateway.
    pub fn status(&self) -> Result<Option<Status>> {
        Ok(self.ask(&Request::Status)?.map(|(status, _)| status))
    }

    /// A stream to the agent of a sandbox that is linked by pipes. `NotFound` once that has ended.
    pub fn dial_agent(&self) -> io::Result<UnixStream> {
        let answer = self.ask(&Request::Agent).map_err(io::Error::other)?;
        let (_, stream) = answer.ok_or(NotFound)?;
        stream.set_read_timeout(None).map(|()| stream)
    }

    /// Makes the pipes for [`Link::Pipes`] anew, and returns the sandbox's stdin and stdout.
    pub fn make_pipes(&self) -> Result<[File; 2]> {
        crate::link::make_pipes(&self.dir).map_err(cannot("make the sandbox's pipes"))
    }

    /// Ends the gateway, if there is one. Its ports are free on return.
    pub fn close(&self) -> Result<()> {
        self.ask(&Request::Close).map(drop)
    }

    /// `None` if there is no gateway, or it ended without a reply.
    fn ask(&self, request: &Request) -> Result<Option<(Status, UnixStream)>> {
        let exchange = || -> io::Result<(Reply, UnixStream)> {
            let mut stream = self.at_socket(UnixStream::connect)?;
            stream.set_read_timeout(Some(PATIENCE))?;
            stream.write_all(&encode(request)?)?;
            let mut length = [0; 4];
            stream.read_exact(&mut length)?;
            let mut reply = vec![0; u32::from_be_bytes(length) as usize];
            stream.read_exact(&mut reply)?;
            Ok((serde_json::from_slice(&reply)?, stream))
        };
        let gone = [NotFound, ConnectionRefused, ConnectionReset, BrokenPipe, UnexpectedEof];
        match exchange() {
            Ok((Reply::Done(status), stream)) => Ok(Some((status, stream))),
            Ok((Reply::PortInUse(address), _)) => Err(Error::PortInUse(address)),
            Ok((Reply::Failed(message), _)) => Err(Error::Gateway(message)),
            Err(error) if gone.contains(&error.kind()) => Ok(None),
            Err(error) => Err(cannot("reach the network gateway")(error)),
        }
    }

    /// The socket listens before the process exists, so there is nothing to wait for.
    fn start(&self) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.dir)?;
        // One that was killed has left its socket.
        let _ = fs::remove_file(self.dir.join(SOCKET));
        let listener = self.at_socket(UnixListener::bind)?;
        let mut gateway = Command::new(self.program.clone().map_or_else(env::current_exe, Ok)?)
            .args(["gateway", "--store", "/"])
            .arg(&self.dir)
            .current_dir("/")
            .stdin(OwnedFd::from(listener))
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()?;
        thread::Builder::new().spawn(move || gateway.wait()).map(drop)
    }

    /// A socket's path has room for about a hundred bytes, and the directory's may be longer.
    fn at_socket<T>(&self, open: impl FnOnce(String) -> io::Result<T>) -> io::Result<T> {
        let dir = File::open(&self.dir)?;
        open(format!("/proc/self/fd/{}/{SOCKET}", dir.as_raw_fd()))
    }
}

/// A length, then JSON.
pub(crate) fn encode(message: &impl Serialize) -> io::Result<Vec<u8>> {
    let json = serde_json::to_vec(message)?;
    Ok([&(json.len() as u32).to_be_bytes()[..], &json].concat())
}
