//! A Firecracker binary, and what it says about itself.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::version::Version;
use crate::error::{Context, Error, Result};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Program {
    pub path: PathBuf,
    pub version: Version,
    pub snapshot_format: Version,
    /// Needs the host's libraries wherever it runs. Upstream's releases are static.
    pub dynamic: bool,
}

/// Inode and change time: enough to notice an upgrade in place.
type Identity = (u64, i64, i64);

/// Asking takes two process starts, which is much of a restore.
static ASKED: Mutex<BTreeMap<PathBuf, (Identity, Program)>> = Mutex::new(BTreeMap::new());

impl Program {
    pub fn inspect(path: &Path) -> Result<Self> {
        let path = locate(path)?;
        let found = fs::metadata(&path).at("inspect", &path)?;
        let identity = (found.ino(), found.ctime(), found.ctime_nsec());
        if let Some((known, program)) = ASKED.lock().get(&path)
            && *known == identity
        {
            return Ok(program.clone());
        }
        let version = ask(&path, "--version")?;
        if version < Version::OLDEST_SUPPORTED {
            return Err(Error::Unsupported(format!(
                "{path:?} is Firecracker {version}; sbx needs {} or later",
                Version::OLDEST_SUPPORTED
            )));
        }
        let program = Self {
            version,
            snapshot_format: ask(&path, "--snapshot-version")?,
            dynamic: has_interpreter(&path).unwrap_or(true),
            path: path.clone(),
        };
        ASKED.lock().insert(path, (identity, program.clone()));
        Ok(program)
    }
}

/// Resolves a bare name through `PATH`, as a shell would, and any links.
pub(crate) fn locate(name: &Path) -> Result<PathBuf> {
    let mut candidates = vec![name.to_owned()];
    if name.components().count() == 1 {
        let dirs = std::env::var_os("PATH").unwrap_or_default();
        let dirs = std::env::split_paths(&dirs).filter(|dir| dir.is_absolute());
        candidates = dirs.map(|dir| dir.join(name)).collect();
    }
    let found = candidates.iter().find(|path| path.is_file());
    found
        .and_then(|path| path.canonicalize().ok())
        .ok_or_else(|| Error::NoProgram { name: name.into() })
}

fn ask(path: &Path, flag: &str) -> Result<Version> {
    let mut command = Command::new(path);
    let output = command.arg(flag).stdin(Stdio::null()).output();
    let stdout = output.at("run", path)?.stdout;
    let text = String::from_utf8_lossy(&stdout);
    let line = text.lines().next().unwrap_or_default();
    let version = line.trim_start_matches("Firecracker ").parse();
    version.map_err(|_| {
        let why = format!("{path:?} answers {flag} with {line:?}");
        Error::invalid("Firecracker binary", why)
    })
}

/// Looks for `PT_INTERP` among a 64-bit little-endian ELF file's program headers.
fn has_interpreter(path: &Path) -> Option<bool> {
    const PT_INTERP: u64 = 3;
    let file = File::open(path).ok()?;
    let number = |offset: u64, size: usize| {
        let mut bytes = [0; 8];
        file.read_exact_at(&mut bytes[..size], offset).ok()?;
        Some(u64::from_le_bytes(bytes))
    };
    if number(0, 6)?.to_le_bytes() != *b"\x7fELF\x02\x01\0\0" {
        return None;
    }
    let (table, entry_size, entries) = (number(0x20, 8)?, number(0x36, 2)?, number(0x38, 2)?);
    let kind = |index| number(table.checked_add(index * entry_size)?, 4);
    Some((0..entries).any(|index| kind(index) == Some(PT_INTERP)))
}
