//! A user's Firecracker configuration, rewritten so that snapshots of the VM restore anywhere.

use std::fs::File;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::settings::Settings;
use crate::error::{Context, Error, Result};
use crate::files;
use crate::firecracker::config::VmConfig;
use crate::firecracker::root::{OWN_DIR, Root};

const WHAT: &str = "Firecracker configuration";
const MAX_CONFIG_BYTES: u64 = 16 << 20;

/// The directory, in a VM's root and in its workspace, of the vsock device's sockets.
pub(super) const VSOCK_DIR: &str = "vsock";
pub(super) const VSOCK_NAME: &str = "v.sock";

/// Firecracker can move only this clock, and Linux prefers another wherever it can.
pub(super) const MOVABLE_CLOCK: &str = "clocksource=kvm-clock";
/// Stands in for Firecracker's own when something has to be added.
pub(super) const BASIC_BOOT_ARGS: &str =
    "reboot=k panic=1 i8042.noaux i8042.nomux i8042.dumbkbd swiotlb=noforce";

/// Fields that name a host file to read at boot.
const BOOT_FILES: [(&str, &str); 3] = [
    ("/boot-source/kernel_image_path", "kernel"),
    ("/boot-source/initrd_path", "initrd"),
    ("/cpu-config", "cpu-config"),
];

pub(super) struct BootConfig {
    json: Value,
    /// The rewritten configuration.
    pub config: VmConfig,
    /// The user's file for each drive, by id.
    pub disks: Vec<(String, PathBuf)>,
    /// Files to show Firecracker, and their names in its own directory.
    boot_files: Vec<(PathBuf, &'static str)>,
    pub warnings: Vec<String>,
}

impl BootConfig {
    /// Relative paths are looked for in `cwd`, as Firecracker would, and then beside the file.
    pub fn read(path: &Path, cwd: &Path, settings: &Settings) -> Result<Self> {
        let bytes =
            files::read_limited(File::open(path).at("open", path)?, MAX_CONFIG_BYTES, WHAT)?;
        let given: VmConfig = files::parse_json(&bytes, WHAT)?;
        let mut json: Value = files::parse_json(&bytes, WHAT)?;
        if !json.pointer(BOOT_FILES[0].0).is_some_and(Value::is_string) {
            return Err(Error::invalid(WHAT, "it has no boot-source.kernel_image_path"));
        }
        let find = |name: &str| {
            let beside = path.with_file_name("").join(name);
            let found = cwd.join(name).canonicalize();
            let found = found.or_else(|error| beside.canonicalize().map_err(|_| error));
            found.at("find", cwd.join(name))
        };

        let mut disks = Vec::new();
        for drive in given.drives()? {
            disks.push((drive.id, find(&drive.path)?));
        }
        let mut boot_files = Vec::new();
        for (pointer, name) in BOOT_FILES {
            if let Some(Value::String(value)) = json.pointer_mut(pointer) {
                boot_files.push((find(value)?, name));
                *value = format!("{OWN_DIR}/{name}");
            }
        }
        let warnings = rewrite(&mut json, settings)?;
        let config = serde_json::from_value(json.clone()).map_err(|e| Error::invalid(WHAT, e))?;
        Ok(Self { json, config, disks, boot_files, warnings })
    }

    /// Puts the files into `root`, and returns Firecracker's arguments for booting from them.
    pub fn install(&self, root: &mut Root) -> Result<Vec<String>> {
        for (host, name) in &self.boot_files {
            root.expose_file(host, Path::new(&root.own(name).1))?;
        }
        let config = root.write_own("config.json", self.json.to_string().as_bytes())?;
        Ok(vec!["--config-file".into(), config])
    }
}

fn rewrite(json: &mut Value, settings: &Settings) -> Result<Vec<String>> {
    let Some(top) = json.as_object_mut() else {
        return Err(Error::invalid(WHAT, "it is not a JSON object"));
    };
    let mut warnings = Vec::new();
    for section in ["logger", "metrics"] {
        if top.remove(section).is_some_and(|value| !value.is_null()) {
            warnings.push(format!(
                "the configuration's {section:?} is left out; Firecracker logs to firecracker.log"
            ));
        }
    }
    top.entry("drives").or_insert(json!([]));
    let defaults = json!({ "vcpu_count": 1, "mem_size_mib": 128 });
    if let Some(machine) = top.entry("machine-config").or_insert(defaults).as_object_mut() {
        machine.insert("track_dirty_pages".into(), true.into());
    }
    let source = top.get_mut("boot-source").and_then(Value::as_object_mut);
    if let Some(source) = source.filter(|_| settings.sync_clock) {
        let given = source.get("boot_args").and_then(Value::as_str).unwrap_or(BASIC_BOOT_ARGS);
        source.insert("boot_args".into(), format!("{MOVABLE_CLOCK} {given}").into());
    }
    if let Some(vsock) = top.get_mut("vsock").and_then(Value::as_object_mut) {
        let name = settings.vsock.as_deref().and_then(|path| path.rsplit('/').next());
        let path = format!("{VSOCK_DIR}/{}", name.unwrap_or(VSOCK_NAME));
        vsock.insert("uds_path".into(), path.into());
    }
    for (section, id_field) in [("drives", "drive_id"), ("pmem", "id")] {
        for drive in objects(top.get_mut(section)) {
            let id = drive.get(id_field).and_then(Value::as_str).unwrap_or_default();
            let path = format!("disks/{id}");
            drive.insert("path_on_host".into(), path.into());
        }
    }
    for interface in objects(top.get_mut("network-interfaces")) {
        let id = interface.get("iface_id").and_then(Value::as_str);
        if let Some(tap) = id.and_then(|id| settings.taps.get(id)) {
            interface.insert("host_dev_name".into(), tap.as_str().into());
        }
    }
    Ok(warnings)
}

fn objects(list: Option<&mut Value>) -> impl Iterator<Item = &mut serde_json::Map<String, Value>> {
    let items = list.and_then(Value::as_array_mut).into_iter().flatten();
    items.filter_map(Value::as_object_mut)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(config: &str) -> Result<BootConfig> {
        let dir = tempfile::tempdir().unwrap();
        for (name, content) in [("vm.json", config), ("vmlinux", ""), ("root.img", "")] {
            std::fs::write(dir.path().join(name), content).unwrap();
        }
        let settings =
            Settings { taps: [("eth0".into(), "tap{n}".into())].into(), ..Settings::default() };
        BootConfig::read(&dir.path().join("vm.json"), Path::new("/nowhere"), &settings.numbered(7))
    }

    #[test]
    fn paths_become_relative_and_tracking_is_switched_on() {
        let boot = read(concat!(
            "\u{feff}",
            r#"{"boot-source": {"kernel_image_path": "vmlinux", "initrd_path": null},
                "drives": [{"drive_id": "root", "path_on_host": "root.img"}],
                "network-interfaces": [{"iface_id": "eth0", "host_dev_name": "tap0"}],
                "vsock": {"guest_cid": 3, "uds_path": "/run/v.sock"}, "logger": null}"#
        ))
        .unwrap();
        assert!(boot.config.machine_config.track_dirty_pages);
        assert_eq!(boot.config.drives().unwrap()[0].path, "disks/root");
        assert!(boot.disks[0].1.ends_with("root.img"));
        assert_eq!(boot.config.network_interfaces[0].host_dev_name, "tap7");
        assert_eq!(boot.config.vsock.unwrap().uds_path, "vsock/v.sock");
        assert_eq!(boot.warnings, [""; 0]);
    }

    #[test]
    fn a_bad_configuration_names_what_is_wrong() {
        for (config, cause) in [
            ("{", "line 1"),
            ("[]", "kernel_image_path"),
            (r#"{"drives": 3}"#, "expected a sequence"),
            (r#"{"boot-source": {"kernel_image_path": "lost"}}"#, "/nowhere/lost"),
        ] {
            let message = read(config).err().unwrap().to_string();
            assert!(message.contains(cause), "{message}");
        }
    }
}
