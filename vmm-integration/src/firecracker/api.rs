//! A blocking client for the calls that sbx makes.

use std::io;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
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
    socket: PathBuf,
    stream: Option<UnixStream>,
    pid: Option<Pid>,
}

impl Api {
    pub fn connect(socket: &Path) -> Result<Self> {
        let stream = files::connect(socket).at("connect to Firecracker at", socket)?;
        Ok(Self { socket: socket.to_owned(), pid: files::peer(&stream), stream: Some(stream) })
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

    fn command(&mut self, request: &str, body: Value) -> Result<()> {
        self.call(request, Some(&body.to_string()), WORK_TIMEOUT).map(drop)
    }

    fn call(&mut self, request: &str, body: Option<&str>, timeout: Duration) -> Result<Vec<u8>> {
        let reply = self.exchange(request, body, timeout).map_err(|source| {
            let request = request.to_owned();
            let source = match source.kind() {
                io::ErrorKind::WouldBlock => io::ErrorKind::TimedOut.into(),
                _ => source,
            };
            Error::NoAnswer { request, source }
        })?;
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
    ) -> io::Result<http::Reply> {
        // A connection that failed is dropped: its late reply would answer the next call.
        let stream = match self.stream.take() {
            Some(stream) => stream,
            None => self.reconnect()?,
        };
        stream.set_read_timeout(Some(timeout))?;
        let reply = http::exchange(&stream, request, body)?;
        self.stream = Some(stream);
        Ok(reply)
    }

    fn reconnect(&self) -> io::Result<UnixStream> {
        let stream = files::connect(&self.socket)?;
        if files::peer(&stream) != self.pid {
            return Err(io::Error::other("another process now owns the socket"));
        }
        Ok(stream)
    }
}
