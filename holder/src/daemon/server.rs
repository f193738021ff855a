//! Asking whichever server has the store, and starting one if none has.

use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};
use std::{fs, io};

use parking_lot::Mutex;
use rustix::process::Pid;
use sbx_store::Result;
use sbx_store::objects::CommitId;
use serde::de::DeserializeOwned;

use crate::error::HolderError;
use crate::launch::Launched;
use crate::protocol::{Query, Repo, RepoEntry, RepoFolder};
use crate::wire::{Channel, Message};
use crate::{folder, queries_socket, socket};

const RETRY: Duration = Duration::from_millis(3);
/// Leaves the store to a server that is being restarted.
const LAUNCH_DELAY: Duration = Duration::from_millis(50);
const RELAUNCH_DELAY: Duration = Duration::from_secs(1);
/// How often a server that is slow to answer is looked at.
const CHECK_INTERVAL: Duration = Duration::from_millis(100);
/// How long a killed server gets to end before a query fails, since it may be waiting for that.
const STUCK_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Server {
    pub(super) store_dir: PathBuf,
    idle: Mutex<Vec<Channel>>,
    /// The last one that was found dying.
    killed: Mutex<Option<Pid>>,
    starter: Mutex<Starter>,
}

#[derive(Default)]
struct Starter {
    program: Option<PathBuf>,
    launched: Option<Launched>,
    failed_at: Option<Instant>,
}

impl Server {
    pub(super) fn new(store_dir: &Path) -> Self {
        let (idle, killed, starter) = Default::default();
        Self { store_dir: store_dir.into(), idle, killed, starter }
    }

    pub fn store_dir(&self) -> &Path {
        &self.store_dir
    }

    pub fn find(&self, repo: &Repo, folder: &RepoFolder, name: &str) -> Result<Option<RepoEntry>> {
        self.ask(&Query::Find(repo.clone(), folder.clone(), name.into()))
    }

    /// Names in order, with no commit for a folder.
    pub fn list(
        &self,
        repo: &Repo,
        folder: &RepoFolder,
    ) -> Result<Vec<(String, Option<CommitId>)>> {
        self.ask(&Query::List(repo.clone(), folder.clone()))
    }

    pub(super) fn start_with(&self, program: PathBuf) {
        self.starter.lock().program = Some(program);
    }

    pub(super) fn start_none(&self) {
        self.starter.lock().program = None;
    }

    /// Waits for as long as there is no server.
    pub(super) fn ask<T: DeserializeOwned>(&self, query: &Query) -> Result<T> {
        let started = Instant::now();
        loop {
            match self.ask_unless_stuck(query) {
                Some(answer) => return answer,
                None if started.elapsed() < STUCK_TIMEOUT => thread::sleep(RETRY),
                None => return Err(HolderError::ServerStuck.into()),
            }
        }
    }

    /// `None` while a killed server has yet to end.
    pub(super) fn ask_unless_stuck<T: DeserializeOwned>(&self, query: &Query) -> Option<Result<T>> {
        let started = Instant::now();
        while !self.is_stuck() {
            if let Ok(reply) = self.exchange(query) {
                return Some(reply.decode());
            }
            if started.elapsed() > LAUNCH_DELAY {
                self.launch();
            }
            thread::sleep(RETRY);
        }
        None
    }

    /// For what no later server needs to hear.
    pub(super) fn tell(&self, query: &Query) {
        if !self.is_stuck() {
            let _ = self.exchange(query);
        }
    }

    /// A thread that waits for one of our mounts cannot be killed. Until it has its answer, its
    /// process keeps the store's lock and its sockets, so no other server can come.
    pub(super) fn is_stuck(&self) -> bool {
        let mut killed = self.killed.lock();
        killed.take_if(|pid| !is_dying(*pid));
        killed.is_some()
    }

    fn exchange(&self, query: &Query) -> io::Result<Message> {
        let idle = self.idle.lock().pop();
        // An idle connection may be one to a server that has ended since.
        if let Some(reply) = idle.and_then(|channel| self.call(channel, query).ok()) {
            return Ok(reply);
        }
        let stream = socket::connect(&queries_socket(&self.store_dir))?;
        stream.set_read_timeout(Some(CHECK_INTERVAL))?;
        self.call(Channel(stream), query)
    }

    fn call(&self, channel: Channel, query: &Query) -> io::Result<Message> {
        let goes_on = || {
            let killed = socket::peer(&channel.0).filter(|pid| is_dying(*pid));
            killed.inspect(|pid| *self.killed.lock() = Some(*pid)).is_none()
        };
        let reply = channel.call(query, &[], goes_on)?;
        self.idle.lock().push(channel);
        Ok(reply)
    }

    fn launch(&self) {
        let Starter { program, launched, failed_at } = &mut *self.starter.lock();
        match launched.as_mut().map(Launched::take_status) {
            Some(None) => return,
            Some(Some(status)) if status.code().is_some_and(|code| code != 0) => {
                *failed_at = Some(Instant::now());
            }
            _ => {}
        }
        *launched = None;
        // A server would make a deleted store anew.
        if let Some(program) = program
            && failed_at.is_none_or(|at| at.elapsed() > RELAUNCH_DELAY)
            && folder(&self.store_dir).exists()
        {
            match Launched::server(program, &self.store_dir) {
                Ok(server) => *launched = Some(server),
                Err(error) => {
                    if failed_at.replace(Instant::now()).is_none() {
                        tracing::error!(%error, ?program, "reads wait, since no server starts");
                    }
                }
            }
        }
    }
}

/// Whether it will run none of its own code again, though some thread of it is still there.
fn is_dying(pid: Pid) -> bool {
    const KILL: u64 = 1 << (libc::SIGKILL - 1);
    let status = fs::read_to_string(format!("/proc/{}/status", pid.as_raw_nonzero()));
    let status = status.unwrap_or_default();
    let field =
        |name| status.lines().find_map(|line| line.strip_prefix(name)).map_or("", str::trim);
    if field("State:").starts_with('Z') {
        return field("Threads:") != "1";
    }
    let has_kill = |name| u64::from_str_radix(field(name), 16).is_ok_and(|set| set & KILL != 0);
    has_kill("SigPnd:") || has_kill("ShdPnd:")
}
