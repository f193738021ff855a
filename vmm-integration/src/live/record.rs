//! What the store's log says of each VM, beside its workspace.

use std::fmt;
use std::path::PathBuf;

use sbx_store::history::{Context, Workspace};
use sbx_store::objects::CommitId;
use sbx_store::storage::{Lookup, Table};
use sbx_store::{Result, Task};
use serde::{Deserialize, Serialize};

use super::settings::{MemoryBackend, Settings};
use crate::error::Error;
use crate::vms::Vms;

/// By workspace id.
pub(super) const VMS: Table<Record> = Table::new("vm");

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum VmState {
    Running,
    Suspended,
    Stopped,
    /// The guest shut down.
    Exited,
    /// Firecracker or sbx ended without warning.
    Crashed,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Record {
    pub settings: Settings,
    /// What `{n}` stands for, if the settings have it.
    pub number: Option<u32>,
    pub state: VmState,
    /// The safety commit that was made when it last ended.
    pub saved: Option<CommitId>,
}

/// A VM, running or not.
#[derive(Clone, Debug)]
pub struct Vm {
    pub workspace: Workspace,
    pub state: VmState,
    pub process: Option<VmProcess>,
    pub number: Option<u32>,
    pub saved: Option<CommitId>,
}

#[derive(Clone, Debug)]
pub struct VmProcess {
    pub pid: u32,
    /// Firecracker's API, without its snapshots.
    pub api_socket: PathBuf,
    /// `None` for a guest that was booted.
    pub memory: Option<MemoryBackend>,
    /// Its agent has been told of its restore.
    pub(crate) is_awake: bool,
}

impl Record {
    pub fn own_settings(&self) -> Settings {
        self.settings.numbered(self.number.unwrap_or_default())
    }
}

impl fmt::Display for VmState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Running => "running",
            Self::Suspended => "suspended",
            Self::Stopped => "stopped",
            Self::Exited => "exited",
            Self::Crashed => "crashed",
        })
    }
}

impl Vms {
    /// The VM of `workspace` as it is now.
    pub fn describe(&self, workspace: &Workspace) -> Result<Vm> {
        // Whoever ends a process records why first, so this order never shows a false crash.
        let process =
            self.processes.lock().get(&workspace.tie.id).map(|(_, process)| process.clone());
        let record = self.record(workspace)?;
        let state = match record.state {
            _ if process.is_some() => VmState::Running,
            VmState::Running => VmState::Crashed,
            state => state,
        };
        let workspace = self.reread(workspace)?;
        Ok(Vm { workspace, state, process, number: record.number, saved: record.saved })
    }

    pub(super) fn set_awake(&self, workspace: &Workspace, is_awake: bool) {
        if let Some((_, process)) = self.processes.lock().get_mut(&workspace.tie.id) {
            process.is_awake = is_awake;
        }
    }

    pub(super) fn reread(&self, workspace: &Workspace) -> Result<Workspace> {
        let found = Workspace::at(self.store.records(), &workspace.dir)?;
        let missing = || {
            sbx_store::Error::not_found("workspace", workspace.dir.as_os_str().as_encoded_bytes())
        };
        found.filter(|found| found.tie.id == workspace.tie.id).ok_or_else(missing)
    }

    pub(super) fn record(&self, workspace: &Workspace) -> Result<Record> {
        let record = self.store.records().get(&VMS, &workspace.key())?;
        record.ok_or_else(|| Error::NotAVmWorkspace(workspace.dir.clone()).into())
    }

    /// Logs a change that has happened already, so it cannot be cancelled.
    pub(super) fn write_record(
        &self,
        actor: &str,
        workspace: &Workspace,
        record: &Record,
    ) -> Result<()> {
        let intent =
            Context::of_workspace(workspace.clone()).intent("vm", record.state.to_string());
        let records = self.store.records();
        records.transact(&Task::new(actor), intent, |log| log.set(&VMS, &workspace.key(), record))
    }
}
