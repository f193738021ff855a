//! One instant of a VM: pause, snapshot, freeze the disks, resume. Storing comes afterwards.

pub(crate) mod copy;
pub(crate) mod staging;
pub(crate) mod storing;

use std::fs::File;
use std::time::{Duration, Instant};

use self::staging::{Room, Slot, StagingDir};
use crate::error::{Error, Result};
use crate::files;
use crate::firecracker::api::{Api, RunState, SnapshotKind};
use crate::firecracker::config::VmConfig;
use crate::firecracker::version::Version;

/// Firecracker's own limit.
pub(crate) const MAX_VMSTATE_BYTES: u64 = 10_000_000;

/// What a process is doing and how it is configured, asked just before a capture.
pub(crate) struct Subject {
    pub version: Version,
    pub config: VmConfig,
    pub running: bool,
}

/// Memory and device state as Firecracker wrote them.
pub(crate) struct Snapshot {
    kind: SnapshotKind,
    memory: File,
    vmstate: Vec<u8>,
    pub pause: Duration,
}

/// What becomes of a running VM once its capture has succeeded.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Then {
    Resume,
    /// The process is about to be ended, and whatever it did from now on would be lost.
    StayPaused,
}

impl Subject {
    pub fn inspect(api: &mut Api) -> Result<Self> {
        let instance = api.instance()?;
        if instance.state == RunState::NotStarted {
            let why = "that Firecracker has not started a VM, so there is nothing to capture";
            return Err(Error::Unsupported(why.into()));
        }
        let (version, config) = (instance.vmm_version, api.config()?);
        config.check_for(version)?;
        Ok(Self { version, config, running: instance.state == RunState::Running })
    }

    /// Chooses between a Diff and a Full, and between tmpfs and disk. `doubt` says why the
    /// process's previous snapshot cannot be built on, if it cannot. The reason for a Full comes
    /// back too.
    pub fn plan(
        &self,
        doubt: Option<String>,
        tmpfs: Option<&StagingDir>,
        disk: &StagingDir,
    ) -> Result<(Slot, Option<String>)> {
        let doubt = self.diff_hazard().or(doubt);
        // An earlier capture's pages are waiting there for this one's.
        let begun = tmpfs.into_iter().chain([disk]).find(|dir| dir.has_snapshot());
        let tmpfs = tmpfs.filter(|_| begun.is_none());
        let disk = begun.unwrap_or(disk);
        let room =
            tmpfs.and_then(|dir| Some((dir, Room::reserve(&dir.path, self.memory_bytes())?)));
        if let Some((dir, room)) = room {
            return Ok((Slot::new(dir, Some(room)), doubt));
        }
        let doubt = match doubt {
            None if !disk.reports_holes()? => {
                Some("the staging directory does not report holes page by page".into())
            }
            doubt => doubt,
        };
        Ok((Slot::new(disk, None), doubt))
    }

    /// Why a Diff of this process would be wrong, if it would.
    fn diff_hazard(&self) -> Option<String> {
        if !self.config.machine_config.track_dirty_pages {
            // Firecracker would guess from resident pages, and miss any that were swapped out.
            return Some("the VM was started without track_dirty_pages".into());
        }
        if self.version.misses_packets_in_diffs() && !self.config.network_interfaces.is_empty() {
            return Some(format!("Firecracker {} leaves packets out of Diffs", self.version));
        }
        (self.version.corrupts_split_diffs() && self.config.has_split_memory()).then(|| {
            format!(
                "Firecracker {} writes corrupt Diffs of guests over 3 GiB or with hot-plug memory",
                self.version
            )
        })
    }

    /// The most that a memory file of this VM can hold.
    fn memory_bytes(&self) -> u64 {
        let hotplug = self.config.memory_hotplug.as_ref();
        let hotplug_mib = hotplug.and_then(|region| region["total_size_mib"].as_u64());
        let mib = self.config.machine_config.mem_size_mib;
        mib.saturating_add(hotplug_mib.unwrap_or(0)).saturating_mul(1 << 20)
    }

    /// Takes a snapshot, and calls `freeze_disks` within the same pause. After a failure a VM that
    /// was running runs again, and its dirty-page record must be taken as lost.
    pub fn capture<D>(
        &self,
        api: &mut Api,
        kind: SnapshotKind,
        slot: &Slot,
        then: Then,
        freeze_disks: impl FnOnce() -> Result<D>,
    ) -> Result<(Snapshot, D)> {
        let (vmstate, memory) = (slot.seen_as("vmstate"), slot.seen_as("memory"));
        let started = Instant::now();
        // Also for a VM that says it is paused: the devices of one that was loaded and never
        // resumed are still live.
        let written = api.pause().and_then(|()| api.snapshot(kind, &vmstate, &memory));
        if let Err(error) = written {
            return Err(self.give_up(error, || self.resume_unsnapshotted(api)));
        }
        // Only now has Firecracker finished the disk requests that were in flight.
        let disks = freeze_disks().map_err(|error| self.give_up(error, || api.resume()))?;
        if self.running && then == Then::Resume {
            api.resume().map_err(|error| self.give_up(error, || api.resume()))?;
        }
        match Snapshot::open(slot, kind, started.elapsed()) {
            Ok(snapshot) => Ok((snapshot, disks)),
            Err(error) if then == Then::StayPaused => Err(self.give_up(error, || api.resume())),
            Err(error) => Err(error),
        }
    }

    fn give_up(&self, capture: Error, resume: impl FnOnce() -> Result<()>) -> Error {
        match self.running.then(resume) {
            // It is gone, which the first error tells of.
            Some(Err(Error::NoAnswer { source, .. }))
                if source.kind() != std::io::ErrorKind::TimedOut =>
            {
                capture
            }
            Some(Err(resume)) => {
                Error::LeftPaused { capture: capture.into(), resume: resume.into() }
            }
            _ => capture,
        }
    }

    /// Resumes a VM that may have been paused with no snapshot taken since.
    pub fn resume_unsnapshotted(&self, api: &mut Api) -> Result<()> {
        if self.version.bare_pause_hangs_vsock() && self.config.vsock.is_some() {
            // These releases wait for the guest to acknowledge a vsock reset that only a snapshot
            // sends. A snapshot to no path sends it, and then fails before it writes anything.
            let _ = api.snapshot(SnapshotKind::Full, "", "");
        }
        api.resume()
    }
}

impl Snapshot {
    fn open(slot: &Slot, kind: SnapshotKind, pause: Duration) -> Result<Self> {
        let memory = slot.open("memory")?;
        Ok(Self {
            kind,
            memory,
            vmstate: files::read_limited(slot.open("vmstate")?, MAX_VMSTATE_BYTES, "vmstate")?,
            pause,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hazard(version: Version, config: serde_json::Value) -> Option<String> {
        let subject =
            Subject { version, config: serde_json::from_value(config).unwrap(), running: true };
        subject.diff_hazard()
    }

    #[test]
    fn diffs_are_distrusted_where_firecracker_gets_them_wrong() {
        use serde_json::json;
        let tracked = json!({"mem_size_mib": 1024, "track_dirty_pages": true});
        let plain = json!({"machine-config": tracked});
        let hotplug = json!({"machine-config": tracked, "memory-hotplug": {}});
        assert!(hazard(Version(1, 14, 1), plain).is_none());
        assert!(hazard(Version(1, 14, 1), hotplug.clone()).is_some());
        assert!(hazard(Version(1, 14, 2), hotplug).is_none());
        let interface = json!({"iface_id": "eth0", "host_dev_name": "tap0"});
        let networked = json!({"machine-config": tracked, "network-interfaces": [interface]});
        assert!(hazard(Version(1, 12, 1), networked.clone()).is_some());
        assert!(hazard(Version(1, 13, 0), networked).is_none());
        assert!(hazard(Version(1, 16, 1), json!({})).is_some());
    }
}
