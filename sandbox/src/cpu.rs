//! The processor that saved memory was running on.

use std::fs;
use std::sync::OnceLock;

use serde::{Deserialize, Serialize};

/// A processor model. Empty fields are unknown.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Cpu {
    pub arch: String,
    pub vendor: String,
    /// Family and model on x86, the part number on Arm. Steppings restore one another.
    pub model: String,
    /// For people; never compared.
    pub name: String,
}

impl Cpu {
    pub fn of_host() -> &'static Self {
        static CPU: OnceLock<Cpu> = OnceLock::new();
        CPU.get_or_init(|| Self::parse(&fs::read_to_string("/proc/cpuinfo").unwrap_or_default()))
    }

    fn parse(cpuinfo: &str) -> Self {
        let pairs = cpuinfo.lines().filter_map(|line| line.split_once(':'));
        let value = |key| pairs.clone().find(|(name, _)| name.trim() == key).map(|it| it.1.trim());
        let model = match (value("cpu family"), value("model")) {
            (Some(family), Some(model)) => format!("{family}/{model}"),
            _ => value("CPU part").unwrap_or_default().to_owned(),
        };
        let vendor = value("vendor_id").or(value("CPU implementer"));
        Self {
            arch: std::env::consts::ARCH.to_owned(),
            vendor: vendor.unwrap_or_default().to_owned(),
            model,
            name: value("model name").unwrap_or_default().to_owned(),
        }
    }
}

impl std::fmt::Display for Cpu {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { arch, vendor, model, name } = self;
        let text = format!("{arch} {vendor} model {model} ({name})");
        write!(f, "{}", text.trim_end_matches(" ()").escape_debug())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_x86_and_arm_processors() {
        let x86 = Cpu::parse(
            "vendor_id\t: AuthenticAMD\ncpu family\t: 23\nmodel name\t: EPYC\nmodel\t\t: 1\n",
        );
        assert_eq!((&*x86.vendor, &*x86.model), ("AuthenticAMD", "23/1"));
        let arm = Cpu::parse("CPU implementer\t: 0x41\nCPU part\t: 0xd40\n");
        assert_eq!((&*arm.vendor, &*arm.model), ("0x41", "0xd40"));
    }
}
