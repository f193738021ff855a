//! A blocking client for the calls that sbx makes.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use rustix::process::Pid;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::config::VmConfig;
use super::http;
use super::version::Version;
use crate::error::{Context, Error, Result};
use crate::files;

/// For calls that only ask. Firecracker answers one call at a time.
const QUERY_TIMEOUT: Duration = Duration::from_secs(60);
/// For calls that write all of a guest's memory, or may queue behind one that does.
const WORK_TIMEOUT: Duration = Duration::from_secs(15 * 60);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
pub(crate) enum RunState {
    #[serde(rename = "Not started")]
    NotStarted,
    Running,
    Paused,
}

/// The reply to `GET /`.
#[derive(Debug, Deserialize)]
pub(crate) struct Instance {
    pub state: RunState,
    pub vmm_version: Version,
}

/// Which of a guest's pages a snapshot holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub(crate) enum SnapshotKind {
    /// All of them.
    Full,
    /// Those written since the process's previous snapshot.
    Diff,
}

/// One connection to a Firecracker, made again after a failure.
pub(crate) struct Api {
    /// The socket's inode, which leads to the same process whatever becomes of its name.
    socket: OwnedFd,
    stream: Option<UnixStream>,
    pid: Option<Pid>,
}

impl Api {
    pub fn connect(socket: &Path) -> Result<Self> {
        files::open_path(socket).and_then(Self::through).at("connect to Firecracker at", socket)
    }

    pub fn through(socket: OwnedFd) -> io::Result<Self> {
        let stream = UnixStream::connect(files::fd_path(&socket))?;
        Ok(Self { socket, pid: files::peer(&stream), stream: Some(stream) })
    }

    pub fn socket(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }

    /// The process that answers.
    pub fn pid(&self) -> Option<Pid> {
        self.pid
    }

    pub fn instance(&mut self) -> Result<Instance> {
        let reply = self.call("GET /", None, QUERY_TIMEOUT)?;
        files::parse_json(&reply, "reply from Firecracker")
    }

    pub fn config(&mut self) -> Result<VmConfig> {
        let reply = self.call("GET /vm/config", None, QUERY_TIMEOUT)?;
        files::parse_json(&reply, "reply from Firecracker")
    }

    pub fn pause(&mut self) -> Result<()> {
        self.command("PATCH /vm", json!({ "state": "Paused" }))
    }

    pub fn resume(&mut self) -> Result<()> {
        self.command("PATCH /vm", json!({ "state": "Resumed" }))
    }

    /// Paths are as Firecracker sees them.
    pub fn snapshot(&mut self, kind: SnapshotKind, vmstate: &str, memory: &str) -> Result<()> {
        let body = json!({
            "snapshot_type": kind,
            "snapshot_path": vmstate,
            "mem_file_path": memory,
        });
        self.command("PUT /snapshot/create", body)
    }

    pub fn load(&mut self, body: Value) -> Result<()> {
        self.command("PUT /snapshot/load", body)
    }

    /// What the metadata service holds, as JSON.
    pub fn metadata(&mut self) -> Result<String> {
        let reply = self.call("GET /mmds", None, QUERY_TIMEOUT)?;
        Ok(String::from_utf8_lossy(&reply).into_owned())
    }

    pub fn set_metadata(&mut self, json: &str) -> Result<()> {
        self.call("PUT /mmds", Some(json), QUERY_TIMEOUT).map(drop)
    }

    /// Someone else's call, with whatever reply it gets.
    pub fn relay(&mut self, request: &str, body: Option<&str>) -> Result<http::Reply> {
        self.exchange(request, body, QUERY_TIMEOUT)
    }

    pub fn command(&mut self, request: &str, body: Value) -> Result<()> {
        self.call(request, Some(&body.to_string()), WORK_TIMEOUT).map(drop)
    }

    fn call(&mut self, request: &str, body: Option<&str>, timeout: Duration) -> Result<Vec<u8>> {
        let reply = self.exchange(request, body, timeout)?;
        if (200..300).contains(&reply.status) {
            return Ok(reply.body);
        }
        let fault: Value = serde_json::from_slice(&reply.body).unwrap_or_default();
        Err(Error::Rejected {
            request: request.to_owned(),
            message: match fault["fault_message"].as_str().or(fault["error"].as_str()) {
                Some(message) => message.to_owned(),
                None => format!("status {}", reply.status),
            },
        })
    }

    fn exchange(
        &mut self,
        request: &str,
        body: Option<&str>,
        timeout: Duration,
    ) -> Result<http::Reply> {
        // A connection that failed is dropped: its late reply would answer the next call.
        let reconnect = || UnixStream::connect(files::fd_path(&self.socket));
        let exchanged = self.stream.take().map_or_else(reconnect, Ok).and_then(|stream| {
            stream.set_read_timeout(Some(timeout))?;
            let reply = http::exchange(&stream, request, body)?;
            self.stream = Some(stream);
            Ok(reply)
        });
        exchanged.map_err(|source| Error::NoAnswer {
            request: request.to_owned(),
            source: match source.kind() {
                io::ErrorKind::WouldBlock => io::ErrorKind::TimedOut.into(),
                _ => source,
            },
        })
    }
}
