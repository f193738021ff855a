//! Starting a server for work that must outlive the command.

use std::os::unix::process::ExitStatusExt;
use std::path::Path;

use rustix::process::Signal;
use sbx_holder::launch;

use crate::{Error, Result};

pub(super) struct Launched(launch::Launched);

impl Launched {
    pub fn start(store_dir: &Path) -> Result<Self> {
        launch::own_program()
            .and_then(|program| launch::Launched::server(&program, store_dir))
            .map(Self)
            .map_err(|error| Error::failed(format!("cannot start a server: {error}")))
    }

    /// True if it left of no fault of its own, as it does on finding that another came first.
    pub fn has_left(&mut self) -> Result<bool> {
        let stops = [Signal::KILL, Signal::TERM];
        match self.0.take_status() {
            None => Ok(false),
            Some(status) if status.success() => Ok(true),
            Some(status) if stops.iter().any(|it| status.signal() == Some(it.as_raw())) => Ok(true),
            Some(status) => Err(Error::failed(format!("the server failed to start ({status})"))
                .with_hint(format!("see {}, or run `sbx serve`", self.0.log.display()))),
        }
    }
}
