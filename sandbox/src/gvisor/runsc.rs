//! The `runsc` program, and single calls of it.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rustix::fs::{CWD, Mode, mkfifoat};
use sbx_guest::printable;
use sbx_holder::launch::is_ready;
use sbx_holder::{Holder, Process};
use sbx_store::history::Kind;
use sbx_store::{IoContext, Result};
use serde::{Deserialize, Serialize};

use super::error::GvisorError;
use crate::{SandboxError, Settings};

/// Each sandbox has a state directory of its own, so all have one name.
pub(super) const CONTAINER: &str = "sandbox";
pub(super) const STATE: &str = "state";
/// Earlier releases keep no file of pages, or end the sandbox that they save.
const OLDEST_RELEASE: u32 = 20240729;
const FIX: &str = "install gVisor's runsc of 20240729 or later, on PATH or named by SBX_RUNSC";
const FLAGS: [&str; 4] = [
    // Its one link is the agent's pipes.
    "--network=none",
    // Writes go straight to the workspace, and what the host changes there shows inside.
    "--overlay2=none",
    "--file-access=shared",
    "--ignore-cgroups",
];
/// For a call, which may have to write all of a large sandbox's memory to a slow disk.
const PATIENCE: Duration = Duration::from_secs(1800);
const MAX_LOG_BYTES: u64 = 1 << 20;

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Runsc {
    pub path: PathBuf,
    pub version: String,
}

pub(super) fn lacking(detail: String, fix: &str) -> SandboxError {
    SandboxError::Lacking { kind: Kind::Gvisor, detail, fix: fix.into() }
}

impl Runsc {
    pub fn find(settings: &Settings) -> Result<Self, SandboxError> {
        /// By inode and ctime.
        static VERSIONS: Mutex<BTreeMap<(u64, i64, i64), String>> = Mutex::new(BTreeMap::new());
        let on_path = || {
            let dirs = std::env::var_os("PATH")?;
            std::env::split_paths(&dirs).map(|dir| dir.join("runsc")).find(|it| it.is_file())
        };
        let named =
            settings.program.clone().or_else(|| Some(std::env::var_os("SBX_RUNSC")?.into()));
        let path =
            named.or_else(on_path).ok_or_else(|| lacking("runsc is not on PATH".into(), FIX))?;
        let cannot = |error| lacking(format!("cannot run {}: {error}", path.display()), FIX);
        let file = path.metadata().map_err(cannot)?;
        let key = (file.ino(), file.ctime(), file.ctime_nsec());
        let known = VERSIONS.lock().get(&key).cloned();
        let version = match known {
            Some(version) => version,
            None => {
                let output = Command::new(&path).arg("--version").output().map_err(cannot)?;
                let version = check_version(&String::from_utf8_lossy(&output.stdout));
                version.map_err(|why| lacking(format!("{} {why}", path.display()), FIX))?
            }
        };
        VERSIONS.lock().insert(key, version.clone());
        Ok(Self { path, version })
    }

    /// It starts up, and then waits for `gate`.
    pub fn command(&self, folder: &Path, gate: &Gate) -> Command {
        let mut command = Command::new(&self.path);
        // The path of its socket is short this way, however long the store's.
        command.current_dir(folder).arg(format!("--root=/proc/self/cwd/{STATE}"));
        command.args(FLAGS).arg("--log").arg(&gate.0);
        command
    }
}

/// A build that names no date is taken to be new.
fn check_version(output: &str) -> Result<String, String> {
    let line = output.lines().next().unwrap_or_default();
    let version = printable(line.strip_prefix("runsc version ").ok_or("is not runsc")?);
    let date = version.split(|c: char| !c.is_ascii_digit()).find(|digits| digits.len() == 8);
    match date.and_then(|date| date.parse().ok()) {
        Some(..OLDEST_RELEASE) => Err(format!("is too old: its version is {version}")),
        _ => Ok(version),
    }
}

/// A named pipe in the place of a file that `runsc` writes, at which it waits until it is opened.
pub(super) struct Gate(pub PathBuf);

impl Gate {
    pub fn new(path: PathBuf) -> Result<Self> {
        let _ = fs::remove_file(&path);
        mkfifoat(CWD, &path, Mode::RUSR | Mode::WUSR).context("create", &path)?;
        Ok(Self(path))
    }

    /// It stays open for as long as the file.
    pub fn open(&self) -> Result<File> {
        let pipe = File::options().read(true).write(true).open(&self.0).context("open", &self.0)?;
        // Nothing reads a log, so a long error has to fit. A usual one fits without this.
        let _ = rustix::pipe::fcntl_setpipe_size(&pipe, MAX_LOG_BYTES as usize);
        Ok(pipe)
    }
}

/// A call that has started up, so that a paused sandbox does not wait for that. Dropping it kills it.
pub(super) struct Call {
    name: &'static str,
    process: Process,
    gate: Gate,
    opened: Option<File>,
    log: PathBuf,
}

impl Call {
    pub fn prepare(
        holder: &Arc<Holder>,
        runsc: &Runsc,
        folder: &Path,
        name: &'static str,
        options: &[&str],
    ) -> Result<Self> {
        let gate = Gate::new(folder.join(format!("{name}.gate")))?;
        let (mut command, log) = (runsc.command(folder, &gate), folder.join(format!("{name}.log")));
        command.arg(name).args(options).arg(CONTAINER).stdin(Stdio::null()).stdout(Stdio::null());
        command.stderr(File::create(&log).context("create", &log)?);
        Ok(Self {
            name,
            process: holder.spawn("runsc-call", &mut command)?,
            gate,
            opened: None,
            log,
        })
    }

    pub fn release(&mut self) -> Result<()> {
        if self.opened.is_none() {
            self.opened = Some(self.gate.open()?);
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<()> {
        self.release()?;
        is_ready(&self.process, Some(PATIENCE));
        let said = match self.process.status() {
            Some(status) if status.success() => return Ok(()),
            Some(_) => read_log(&self.log),
            None => format!("it has not ended in {PATIENCE:?}"),
        };
        Err(explain(self.name, &said).into())
    }
}

pub(super) fn read_log(path: &Path) -> String {
    let mut bytes = Vec::new();
    let _ = File::open(path).and_then(|log| log.take(MAX_LOG_BYTES).read_to_end(&mut bytes));
    String::from_utf8_lossy(&bytes).into()
}

pub(super) fn explain(call: &'static str, said: &str) -> GvisorError {
    let before = said.split_once("\").beforeSave: deleted").map(|(before, _)| before);
    match before.and_then(|before| before.rsplit_once("gofer.dentry(\"")) {
        Some((_, path)) => {
            GvisorError::DeletedInUse(printable(&format!("/{}", path.trim_start_matches('/'))))
        }
        None => GvisorError::Failed { call, said: printable(said.trim()) },
    }
}

#[test]
fn a_release_is_judged_by_its_date() {
    for fit in ["0.0~20240729.0", "release-20260105.1", "VERSION_MISSING"] {
        assert_eq!(check_version(&format!("runsc version {fit}\nspec: 1.2.0\n")), Ok(fit.into()));
    }
    for (output, why) in [("runsc version 0.0~20221219.0\n", "too old"), ("runc 1.1", "not runsc")]
    {
        assert!(check_version(output).unwrap_err().contains(why), "{output}");
    }
}
