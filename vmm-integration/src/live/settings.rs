//! How a VM is run on this host. Settings stay with the workspace, and forks inherit them.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::firecracker::root::Jailer;

/// Below this a guest would spend much of its time paused.
const SHORTEST_INTERVAL: Duration = Duration::from_millis(100);

/// Where a restored guest's memory comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum MemoryBackend {
    /// A file on the mount, read on first touch and shared by forks.
    Fuse,
    /// Pages copied in on first touch.
    Uffd,
    /// A plain file, written out whole before the guest runs.
    Copy,
}

impl MemoryBackend {
    pub fn name(self) -> &'static str {
        match self {
            Self::Fuse => "fuse",
            Self::Uffd => "uffd",
            Self::Copy => "copy",
        }
    }
}

impl std::str::FromStr for MemoryBackend {
    type Err = sbx_store::Error;

    fn from_str(name: &str) -> sbx_store::Result<Self> {
        let mut all = [Self::Fuse, Self::Uffd, Self::Copy].into_iter();
        all.find(|backend| backend.name().eq_ignore_ascii_case(name)).ok_or_else(|| {
            sbx_store::Error::invalid("memory backend", name, "give fuse, uffd or copy")
        })
    }
}

/// In `taps`, `netns` and `vsock`, `{n}` stands for a number that no other VM of the store has.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Settings {
    /// A path, or a name to find on `PATH`.
    pub firecracker: PathBuf,
    pub firecracker_args: Vec<String>,
    pub jailer: Option<Jailer>,
    /// `None` takes the first that this host and this guest allow.
    pub memory: Option<MemoryBackend>,
    /// Keep disks as plain files, even where there is FUSE.
    pub copy_disks: bool,
    /// Host tap devices by interface id.
    pub taps: BTreeMap<String, String>,
    pub netns: Option<String>,
    /// The vsock device's host socket, if not `vsock/v.sock` in the workspace.
    pub vsock: Option<String>,
    /// Move a restored guest's wall clock on to the present.
    pub sync_clock: bool,
    pub commit_every: Option<Duration>,
    /// What the metadata service holds. No snapshot has it, and it may be secret, so no commit does.
    pub metadata: Option<String>,
    /// Present for a VM that has sbx's agent.
    pub sandbox: Option<sbx_sandbox::Settings>,
}

impl Settings {
    pub(crate) fn check(&self) -> Result<()> {
        if self.commit_every.is_some_and(|every| every < SHORTEST_INTERVAL) {
            let why = format!("the shortest is {SHORTEST_INTERVAL:?}");
            return Err(Error::invalid("commit interval", why));
        }
        let reserved = ["--api-sock", "--config-file", "--log-path", "--no-api"];
        let detaching = ["--daemonize", "--new-pid-ns"];
        let jailer_args = self.jailer.iter().flat_map(|jailer| &jailer.args);
        let mut args = self.firecracker_args.iter().chain(jailer_args);
        match args.find(|arg| reserved.contains(&arg.as_str()) || detaching.contains(&arg.as_str()))
        {
            Some(arg) => {
                let why = format!("with {arg}, sbx could not supervise the process");
                Err(Error::invalid("argument", why))
            }
            None => Ok(()),
        }
    }

    pub(crate) fn uses_number(&self) -> bool {
        let mut names = self.taps.values().chain(&self.netns).chain(&self.vsock);
        names.any(|name| name.contains("{n}"))
            || self.jailer.as_ref().is_some_and(|it| it.uid_per_vm)
    }

    /// These settings for the VM that has `number`.
    pub(crate) fn numbered(&self, number: u32) -> Self {
        let mut settings = self.clone();
        let names = settings.taps.values_mut();
        for name in names.chain(&mut settings.netns).chain(&mut settings.vsock) {
            *name = name.replace("{n}", &number.to_string());
        }
        if let Some(jailer) = settings.jailer.as_mut().filter(|jailer| jailer.uid_per_vm) {
            jailer.uid = jailer.uid.saturating_add(number);
        }
        settings
    }

    pub(crate) fn for_fork(mut self) -> Self {
        if let Some(sandbox) = &mut self.sandbox {
            sandbox.network = sandbox.network.for_fork();
        }
        self
    }
}
