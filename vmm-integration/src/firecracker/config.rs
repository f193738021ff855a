//! The parts of Firecracker's configuration that matter to snapshots. The same shape is read from
//! a `--config-file` and from `GET /vm/config`.

use serde::Deserialize;
use serde_json::Value;

use super::version::Version;
use crate::error::{Error, Result};

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub(crate) struct VmConfig {
    pub boot_source: BootSource,
    pub machine_config: MachineConfig,
    pub drives: Vec<DriveConfig>,
    pub network_interfaces: Vec<InterfaceConfig>,
    pub vsock: Option<VsockConfig>,
    pub pmem: Vec<PmemConfig>,
    pub memory_hotplug: Option<Value>,
    /// A custom CPU template. Only a configuration file shows it.
    pub cpu_config: Option<Value>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct BootSource {
    pub boot_args: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct MachineConfig {
    pub vcpu_count: u32,
    pub mem_size_mib: u64,
    pub track_dirty_pages: bool,
    pub huge_pages: Option<String>,
    pub cpu_template: Option<String>,
}

#[derive(Clone, Debug, Deserialize)]
pub(crate) struct DriveConfig {
    pub drive_id: String,
    /// Absent for a vhost-user drive.
    pub path_on_host: Option<String>,
    pub is_read_only: Option<bool>,
    pub io_engine: Option<String>,
}

#[derive(Clone, Debug, Deserialize)]
pub(crate) struct InterfaceConfig {
    pub iface_id: String,
    pub host_dev_name: String,
}

#[derive(Clone, Debug, Deserialize)]
pub(crate) struct VsockConfig {
    pub uds_path: String,
}

#[derive(Clone, Debug, Deserialize)]
pub(crate) struct PmemConfig {
    pub id: String,
    pub path_on_host: String,
    #[serde(default)]
    pub read_only: bool,
}

/// A host file that the guest sees as a device.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, serde::Serialize)]
pub(crate) struct Drive {
    /// Firecracker's id for it, and its name under `disks/` in a commit.
    pub id: String,
    /// The path that a snapshot records, and that a load opens again.
    pub path: String,
    #[serde(default)]
    pub read_only: bool,
    /// Mapped into the guest as persistent memory, so its writes pass no block layer.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub pmem: bool,
}

impl VmConfig {
    /// Every file that belongs to a snapshot of this VM.
    pub fn drives(&self) -> Result<Vec<Drive>> {
        let mut drives = Vec::new();
        for drive in &self.drives {
            let id = drive.drive_id.clone();
            let Some(path) = drive.path_on_host.clone() else {
                return Err(Error::Unsupported(format!(
                    "drive {id:?} has no path_on_host; Firecracker cannot snapshot a VM with a \
                     vhost-user drive"
                )));
            };
            drives.push(Drive {
                id,
                path,
                read_only: drive.is_read_only.unwrap_or(false),
                pmem: false,
            });
        }
        drives.extend(self.pmem.iter().map(|device| Drive {
            id: device.id.clone(),
            path: device.path_on_host.clone(),
            read_only: device.read_only,
            pmem: true,
        }));
        check_drives(&drives)?;
        Ok(drives)
    }

    /// Whether its memory is on hugetlbfs. Transparent huge pages are ordinary memory.
    pub fn huge_pages(&self) -> bool {
        self.machine_config.huge_pages.as_deref() == Some("2M")
    }

    /// Refuses a VM whose snapshots `version` would get wrong.
    pub fn check_for(&self, version: Version) -> Result<()> {
        let is_async = |drive: &&DriveConfig| drive.io_engine.as_deref() == Some("Async");
        match self.drives.iter().find(is_async).filter(|_| version.loses_async_interrupts()) {
            Some(drive) => Err(Error::Unsupported(format!(
                "drive {:?} has the Async engine, and a guest restored from a snapshot of \
                 Firecracker {version} can wait for it forever; use Sync, or 1.15 or later",
                drive.drive_id
            ))),
            None => Ok(()),
        }
    }

    /// Whether guest memory is more than one region: x86 has a gap at 3 GiB.
    pub fn has_split_memory(&self) -> bool {
        self.memory_hotplug.is_some()
            || (cfg!(target_arch = "x86_64") && self.machine_config.mem_size_mib > 3 << 10)
    }
}

/// Ids become file names, so they must be distinct and name nothing outside `disks/`.
pub(crate) fn check_drives(drives: &[Drive]) -> Result<()> {
    for (index, drive) in drives.iter().enumerate() {
        let id = &drive.id;
        let why = if matches!(id.as_str(), "" | "." | "..") || id.contains(['/', '\0']) {
            format!("{id:?} cannot be a file name")
        } else if drives[..index].iter().any(|other| other.id == *id) {
            format!("{id:?} is used twice")
        } else {
            continue;
        };
        return Err(Error::invalid("drive id", why));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn drives(config: Value) -> Result<Vec<Drive>> {
        serde_json::from_value::<VmConfig>(config).unwrap().drives()
    }

    #[test]
    fn a_vhost_user_drive_is_refused_by_name() {
        let config = serde_json::json!({"drives": [{"drive_id": "fast", "socket": "v.sock"}]});
        let message = drives(config).unwrap_err().to_string();
        assert!(message.contains("\"fast\"") && message.contains("vhost-user"));
    }

    #[test]
    fn only_hugetlbfs_counts_as_huge_pages() {
        for (size, expected) in [("2M", true), ("Transparent", false), ("None", false)] {
            let config = serde_json::json!({"machine-config": {"huge_pages": size}});
            assert_eq!(serde_json::from_value::<VmConfig>(config).unwrap().huge_pages(), expected);
        }
    }

    #[test]
    fn async_drives_need_a_release_that_keeps_their_interrupts() {
        let config = serde_json::json!({"drives": [{"drive_id": "d", "io_engine": "Async"}]});
        let config: VmConfig = serde_json::from_value(config).unwrap();
        assert!(config.check_for(Version(1, 14, 4)).is_err());
        assert!(config.check_for(Version(1, 15, 0)).is_ok());
    }

    #[test]
    fn ids_that_collide_or_leave_the_disks_directory_are_refused() {
        let config = |drive: &str| {
            serde_json::json!({
                "drives": [{"drive_id": drive, "path_on_host": "a"}],
                "pmem": [{"id": "data", "path_on_host": "b"}],
            })
        };
        assert_eq!(drives(config("root")).unwrap().len(), 2);
        for id in ["data", "../x", "..", ""] {
            assert!(drives(config(id)).is_err(), "{id}");
        }
    }
}
