//! What sbx asks of the agent in a VM around snapshots. A guest that does not answer holds nothing up
//! for long.

use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use sbx_guest::Agent;
use sbx_guest::machine::Request;
use sbx_sandbox::from_agent;
use sbx_store::history::Workspace;
use sbx_store::objects::Kind;
use sbx_store::{Result, Task};

use super::boot_config::{VSOCK_DIR, VSOCK_NAME};
use super::settings::Settings;
use crate::files;

/// For a request that takes the agent no time.
pub(super) const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);
const FLUSH_TIMEOUT: Duration = Duration::from_secs(60);

pub(super) struct Guest {
    pub agent: Agent,
    /// The same through all of a workspace's restores.
    identity: String,
}

pub(super) fn vsock_socket(workspace: &Workspace, settings: &Settings) -> PathBuf {
    let usual = || workspace.dir.join(VSOCK_DIR).join(VSOCK_NAME);
    settings.vsock.as_ref().map_or_else(usual, PathBuf::from)
}

impl Guest {
    pub fn of(workspace: &Workspace, settings: &Settings) -> Self {
        let identity = Kind::Chunk.id_of(&workspace.tie.id.to_le_bytes()).to_string()[..32].into();
        Self { agent: Agent::firecracker(vsock_socket(workspace, settings)), identity }
    }

    /// Has it write out its caches and hold its disk still. Returns whether it did.
    pub fn freeze(&self, task: &Task) -> bool {
        let ready = self.agent.wait_ready(ANSWER_TIMEOUT);
        let frozen = ready.and_then(|()| self.agent.machine(Request::Freeze, FLUSH_TIMEOUT));
        let warn = |error: &_| {
            task.warn(format!("the commit's disk may lack the guest's latest writes, which its memory has: {error}"))
        };
        frozen.inspect_err(warn).is_ok()
    }

    pub fn thaw(&self) {
        if let Err(error) = self.agent.machine(Request::Thaw, ANSWER_TIMEOUT) {
            tracing::warn!(%error, "a guest is left to thaw its disk by itself");
        }
    }

    pub fn hold_programs(&self) -> Result<()> {
        self.agent.machine(Request::Hold, FLUSH_TIMEOUT).map_err(from_agent)
    }

    pub fn release_programs(&self) -> Result<()> {
        self.agent.machine(Request::Release, FLUSH_TIMEOUT).map_err(from_agent)
    }

    /// Gives a restored guest the time, new randomness and its identity.
    pub fn wake(&self, timeout: Duration) -> Result<()> {
        self.agent.clone().with_patience(timeout).restored().map_err(from_agent)?;
        let seed = (&files::random_bytes::<32>()?).into();
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let (seconds, nanos, identity) = (now.as_secs(), now.subsec_nanos(), self.identity.clone());
        self.agent
            .machine(Request::Wake { seconds, nanos, seed, identity }, timeout)
            .map_err(from_agent)
    }
}
