//! What a sandbox is, which travels with its commits, and what this host lets it do, which does not.

use std::path::PathBuf;
use std::time::Duration;

use sbx_store::history::Kind;
use sbx_store::objects::Commit;
use serde::{Deserialize, Serialize};

/// Kept in a commit's machine record, under `sandbox`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Spec {
    pub kind: Kind,
    /// As the user named it.
    pub image: String,
    /// `K=V`.
    pub env: Vec<String>,
    /// `USER[:GROUP]`; empty for root.
    pub user: String,
    pub workdir: String,
    /// These three are `None` for the kind's default.
    pub cpus: Option<u32>,
    pub memory_bytes: Option<u64>,
    pub disk_bytes: Option<u64>,
}

/// Kept with a workspace, and passed on to its forks. A commit never grants any of it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Settings {
    pub network: sbx_net::Spec,
    /// Suspend it once it has not been used for this long.
    pub idle: Option<Duration>,
    /// Commit and remove it once no call has named it for this long.
    pub expire: Option<Duration>,
    /// The memory that it counts for in a token's limit.
    pub charged_bytes: Option<u64>,
    pub kernel: Option<PathBuf>,
    pub modules: Option<PathBuf>,
    /// The caller's Firecracker or `runsc`.
    pub program: Option<PathBuf>,
}

impl Spec {
    /// For files that come with no configuration.
    pub fn bare(kind: Kind) -> Self {
        let (image, env, user, workdir) = Default::default();
        Self { kind, image, env, user, workdir, cpus: None, memory_bytes: None, disk_bytes: None }
    }

    /// What cannot change without a boot.
    pub(crate) fn shape(&self) -> (Kind, Option<u32>, Option<u64>, Option<u64>) {
        (self.kind, self.cpus, self.memory_bytes, self.disk_bytes)
    }

    /// `None` for a commit that is not a sandbox's.
    pub fn of(commit: &Commit) -> Option<Self> {
        let mut machine: serde_json::Value = serde_json::from_str(commit.machine.as_ref()?).ok()?;
        serde_json::from_value(machine.get_mut("sandbox")?.take()).ok()
    }

    /// `machine`, or an empty machine record, with this as its `sandbox`.
    pub fn in_machine(&self, machine: Option<&str>) -> String {
        let parsed = machine.and_then(|json| serde_json::from_str(json).ok());
        let mut machine: serde_json::Map<_, _> = parsed.unwrap_or_default();
        machine.insert("sandbox".into(), serde_json::json!(self));
        serde_json::Value::Object(machine).to_string()
    }
}
