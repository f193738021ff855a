//! One FUSE mount, and the threads that serve it.

use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, TryRecvError};
use std::time::Duration;

use fuser::{Config, Filesystem, MountOption, Notifier, SessionACL};
use parking_lot::Mutex;
use sbx_store::{IoContext, Result};

use super::watchdog::Watchdog;
use super::{SOURCE, cached_stat, fuse_available};
use crate::error::MountError;

/// How long an unmount waits for the threads. They stay for as long as a program uses the mount.
const GRACE: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Access {
    pub writable: bool,
    pub allow_other: bool,
    /// Have the kernel enforce modes and ACLs.
    pub check_permissions: bool,
    /// This and the next take the privilege to mount.
    pub allow_set_id: bool,
    pub allow_devices: bool,
    pub forbid_programs: bool,
}

/// Unmounts when dropped.
pub(crate) struct Session {
    dir: PathBuf,
    mount: Option<u64>,
    notifier: Notifier,
    /// Nothing is sent: it disconnects when the threads have ended.
    ended: Mutex<Receiver<()>>,
}

impl Session {
    /// Returns once the mount is usable.
    pub fn mount(filesystem: impl Filesystem, dir: &Path, access: Access) -> Result<Self> {
        fuse_available()?;
        let session = match fuser::Session::new(filesystem, dir, &config(access)) {
            Err(error) if error.to_string().contains("user_allow_other") => {
                return Err(MountError::OthersForbidden.into());
            }
            session => session.context("mount", dir)?,
        };
        let notifier = session.notifier();
        let connection = cached_stat(dir).context("open", dir)?.stx_dev_minor;
        let (running, ended) = mpsc::channel();
        let serve = move || {
            let watchdog = Watchdog::start(connection)
                .inspect_err(|error| tracing::warn!("a mount has no watchdog: {error}"));
            if let Err(error) = session.run() {
                tracing::error!("a mount stopped: {error}");
            }
            drop((watchdog, running));
        };
        std::thread::Builder::new().name("mount".into()).spawn(serve).context("serve", dir)?;
        Ok(Self {
            dir: dir.into(),
            mount: super::mount_at(dir),
            notifier,
            ended: Mutex::new(ended),
        })
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    pub fn notifier(&self) -> Notifier {
        self.notifier.clone()
    }

    /// False once something else has unmounted or aborted it.
    pub fn is_alive(&self) -> bool {
        self.ended.lock().try_recv() == Err(TryRecvError::Empty)
            && super::mount_at(&self.dir) == self.mount
    }

    fn unmount(&mut self) -> Result<()> {
        // Whatever else is there now is not ours to remove.
        if super::mount_at(&self.dir) == self.mount {
            super::detach(&self.dir)?;
        }
        if self.ended.get_mut().recv_timeout(GRACE) == Err(RecvTimeoutError::Timeout) {
            tracing::info!(dir = ?self.dir, "unmounted, but still in use");
        }
        Ok(())
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        if let Err(error) = self.unmount() {
            tracing::warn!(dir = ?self.dir, "cannot unmount: {error}");
        }
    }
}

fn config(access: Access) -> Config {
    let mut config = Config::default();
    config.mount_options = vec![MountOption::FSName(SOURCE.into()), MountOption::NoAtime];
    config.mount_options.push(if access.writable { MountOption::RW } else { MountOption::RO });
    config
        .mount_options
        .extend(access.check_permissions.then_some(MountOption::DefaultPermissions));
    config.mount_options.extend(access.allow_set_id.then_some(MountOption::Suid));
    config.mount_options.extend(access.allow_devices.then_some(MountOption::Dev));
    config.mount_options.extend(access.forbid_programs.then_some(MountOption::NoExec));
    config.acl = if access.allow_other { SessionACL::All } else { SessionACL::Owner };
    // More than the cores, since some wait for the disk or a remote.
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    config.n_threads = Some((2 * cores).clamp(4, 16));
    config
}
