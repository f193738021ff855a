//! Starting a server for work that must outlive the command.

use std::fs::{self, OpenOptions};
use std::io;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};
use std::thread::{self, JoinHandle};

use crate::{Error, Result};

/// A longer log is set aside when the next server starts.
const MAX_LOG_BYTES: u64 = 8 << 20;

pub(super) struct Launched {
    /// Reaps the server, should this process outlive it.
    waiter: Option<JoinHandle<io::Result<ExitStatus>>>,
    log: PathBuf,
}

impl Launched {
    pub fn start(store_dir: &Path) -> Result<Self> {
        let log = store_dir.join("server.log");
        let spawn = || {
            if fs::metadata(&log).is_ok_and(|log| log.len() > MAX_LOG_BYTES) {
                fs::rename(&log, log.with_extension("log.old"))?;
            }
            // The log is not worth failing for, on a full disk least of all.
            let stderr = OpenOptions::new().create(true).append(true).open(&log);
            Command::new(std::env::current_exe()?)
                .args(["serve", "--on-demand", "--store"])
                .arg(store_dir)
                // A line for each call would make the log grow without end.
                .env("SBX_LOG", std::env::var_os("SBX_LOG").unwrap_or("warn".into()))
                .current_dir("/")
                .stdin(Stdio::null())
                .stdout(Stdio::null())
                .stderr(stderr.map_or_else(|_| Stdio::null(), Stdio::from))
                .spawn()
        };
        let mut child =
            spawn().map_err(|error| Error::failed(format!("cannot start a server: {error}")))?;
        Ok(Self { waiter: Some(thread::spawn(move || child.wait())), log })
    }

    /// True if it left in good order, as it does on finding that another server came first.
    pub fn has_left(&mut self) -> Result<bool> {
        let Some(waiter) = self.waiter.take_if(|waiter| waiter.is_finished()) else {
            return Ok(false);
        };
        if let Ok(Ok(status)) = waiter.join()
            && !status.success()
        {
            return Err(Error::failed(format!("the server failed to start ({status})"))
                .with_hint(format!("see {}, or run `sbx serve`", self.log.display())));
        }
        Ok(true)
    }
}
