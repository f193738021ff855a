//! The machine record of a VM commit: what a restore needs besides the files.

use sbx_sandbox::Spec;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::files;
use crate::firecracker::config::{self, Drive, VmConfig};
use crate::firecracker::program::Program;
use crate::firecracker::version::Version;
use crate::host::{self, Cpu};

/// Every field is optional, since people who commit snapshot files write the record themselves.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Machine {
    pub firecracker_version: Option<Version>,
    pub snapshot_format: Option<Version>,
    pub cpu: Cpu,
    pub cpu_template: Option<String>,
    pub host_kernel: Option<String>,
    pub vcpus: u32,
    pub huge_pages: bool,
    pub drives: Vec<Drive>,
    pub interfaces: Vec<Interface>,
    /// The recorded path of the vsock device's socket.
    pub vsock: Option<String>,
    /// Present if the guest has sbx's agent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sandbox: Option<Spec>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Interface {
    pub id: String,
    pub tap: String,
}

impl Machine {
    /// The record for a VM that runs on this host.
    pub fn describe(config: &VmConfig, version: Version, format: Option<Version>) -> Result<Self> {
        let interfaces = config.network_interfaces.iter().map(|interface| Interface {
            id: interface.iface_id.clone(),
            tap: interface.host_dev_name.clone(),
        });
        let named = config.machine_config.cpu_template.clone().filter(|name| name != "None");
        let custom = config.cpu_config.as_ref().map(|_| "custom".to_owned());
        Ok(Self {
            firecracker_version: Some(version),
            snapshot_format: format,
            cpu: Cpu::of_host().clone(),
            cpu_template: custom.or(named),
            host_kernel: Some(host::kernel_release()),
            vcpus: config.machine_config.vcpu_count,
            huge_pages: config.huge_pages(),
            drives: config.drives()?,
            interfaces: interfaces.collect(),
            vsock: config.vsock.as_ref().map(|vsock| vsock.uds_path.clone()),
            sandbox: None,
        })
    }

    /// With what Firecracker does not report, from the record that the VM was started with.
    pub fn inheriting(self, origin: &Self) -> Self {
        let cpu_template = self.cpu_template.or_else(|| origin.cpu_template.clone());
        Self { cpu_template, sandbox: origin.sandbox.clone(), ..self }
    }

    pub fn parse(json: &[u8]) -> Result<Self> {
        let machine: Self = files::parse_json(json, "machine record")?;
        config::check_drives(&machine.drives)?;
        Ok(machine)
    }

    pub fn to_json(&self) -> String {
        serde_json::json!(self).to_string()
    }

    /// Refuses a snapshot that `program` cannot restore on this host, unless forced. Returns
    /// warnings. Firecracker itself only logs a CPU that differs, and the guest crashes later.
    pub fn check_fit(&self, program: &Program, force: bool) -> Result<Vec<String>> {
        let misfits = self.format_misfit(program).into_iter();
        let misfits: Vec<_> = misfits.chain(self.cpu_misfit(Cpu::of_host())).collect();
        if !force && !misfits.is_empty() {
            return Err(Error::Incompatible { misfits });
        }
        let mut warnings = misfits;
        let kernel = host::kernel_release();
        let series = |release: &str| release.split('.').take(2).collect::<Vec<_>>().join(".");
        if let Some(recorded) = &self.host_kernel
            && series(recorded) != series(&kernel)
        {
            warnings.push(format!(
                "the snapshot was taken under host kernel {recorded:?}, and this is {kernel:?}"
            ));
        }
        Ok(warnings)
    }

    fn format_misfit(&self, program: &Program) -> Option<String> {
        let writer = self.firecracker_version;
        let format = self.snapshot_format.or(writer.and_then(Version::snapshot_format));
        let fits = match (format, writer) {
            (format, Some(Version(major, minor, _)))
                if format.is_none_or(Version::is_ambiguous_format) =>
            {
                (major, minor) == (program.version.0, program.version.1)
            }
            (format, _) => format.is_none_or(|format| program.snapshot_format.loads(format)),
        };
        let name = |version: Option<Version>| version.map_or("unknown".into(), String::from);
        (!fits).then(|| {
            format!(
                "it has format {} (Firecracker {}), and {:?} reads format {} (Firecracker {})",
                name(format),
                name(writer),
                program.path,
                program.snapshot_format,
                program.version
            )
        })
    }

    fn cpu_misfit(&self, host: &Cpu) -> Option<String> {
        let differ = |a: &str, b: &str| !a.is_empty() && !b.is_empty() && a != b;
        // A template exists to show the guest the same features on several models of one vendor.
        let misfit = differ(&self.cpu.arch, &host.arch)
            || differ(&self.cpu.vendor, &host.vendor)
            || (self.cpu_template.is_none() && differ(&self.cpu.model, &host.model));
        misfit.then(|| format!("it was taken on {}, and this host is {host}", self.cpu))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn misfits(record: &str, force: bool) -> Result<Vec<String>> {
        let program = Program {
            path: "/bin/firecracker".into(),
            version: Version(1, 16, 1),
            snapshot_format: Version(10, 0, 0),
            dynamic: false,
        };
        Machine::parse(record.as_bytes())?.check_fit(&program, force)
    }

    #[test]
    fn another_format_is_refused_with_both_sides_named() {
        let old = r#"{"firecracker_version": "1.15.0"}"#;
        let message = misfits(old, false).unwrap_err().to_string();
        for part in ["9.0.0", "1.15.0", "10.0.0", "1.16.1"] {
            assert!(message.contains(part), "{message}");
        }
        assert_eq!(misfits(old, true).unwrap().len(), 1);
        assert!(misfits(r#"{"firecracker_version": "1.99.0"}"#, false).is_err());
        assert!(misfits(r#"{"firecracker_version": "1.16.0"}"#, false).is_ok());
    }

    #[test]
    fn the_two_layouts_of_format_8_are_told_apart() {
        let fits = |record: &str| {
            let (version, snapshot_format) = (Version(1, 14, 2), Version(8, 0, 0));
            let program = Program { path: "/fc".into(), version, snapshot_format, dynamic: false };
            Machine::parse(record.as_bytes()).unwrap().check_fit(&program, false).is_ok()
        };
        assert!(!fits(r#"{"firecracker_version": "1.13.1", "snapshot_format": "8.0.0"}"#));
        assert!(fits(r#"{"firecracker_version": "1.14.0", "snapshot_format": "8.0.0"}"#));
    }

    #[test]
    fn what_a_record_leaves_out_is_not_held_against_it() {
        assert_eq!(misfits("\u{feff}{}\r\n", false).unwrap(), [""; 0]);
    }

    #[test]
    fn a_template_bridges_models_but_not_vendors() {
        let cpu = |vendor: &str, model: &str| Cpu {
            vendor: vendor.into(),
            model: model.into(),
            ..Cpu::default()
        };
        let mut machine = Machine { cpu: cpu("GenuineIntel", "6/85"), ..Machine::default() };
        assert!(machine.cpu_misfit(&cpu("GenuineIntel", "6/106")).is_some());
        machine.cpu_template = Some("T2".into());
        assert!(machine.cpu_misfit(&cpu("GenuineIntel", "6/106")).is_none());
        assert!(machine.cpu_misfit(&cpu("AuthenticAMD", "6/85")).is_some());
    }

    #[test]
    fn another_kernel_series_is_a_warning() {
        let warnings = misfits(r#"{"host_kernel": "2.6.32"}"#, false).unwrap();
        assert!(warnings[0].contains("2.6.32"));
    }
}
