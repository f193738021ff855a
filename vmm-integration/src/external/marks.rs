//! Marks of a capture that is under way, from which the next sbx undoes what a killed one left:
//! a paused VM, and staged files.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use bstr::BString;
use serde::{Deserialize, Serialize};

use super::target::Target;
use crate::capture::Subject;
use crate::error::{Context, Result};
use crate::files;
use crate::firecracker::api::Api;
use crate::vms::{Folder, Vms};

const PAUSED: &str = "paused";

#[derive(Serialize, Deserialize)]
struct Contents {
    process: String,
    socket: BString,
    staging_dirs: Vec<BString>,
}

/// Dropping it removes the staging directories, and then itself.
pub(super) struct Mark {
    path: PathBuf,
    contents: Contents,
}

/// Says that sbx, and not the VM's owner, is the reason for a pause.
pub(super) struct Pausing(PathBuf);

fn as_path(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

impl Mark {
    pub fn create<'a>(
        folder: &Path,
        target: &Target,
        socket: &Path,
        staging_dirs: impl Iterator<Item = &'a Path>,
    ) -> Result<Self> {
        let bytes = |path: &Path| BString::from(path.as_os_str().as_bytes());
        let contents = Contents {
            process: target.identity.clone(),
            socket: bytes(socket),
            staging_dirs: staging_dirs.map(bytes).collect(),
        };
        let mark = Self { path: folder.join(files::random_name()?), contents };
        fs::write(&mark.path, serde_json::json!(mark.contents).to_string())
            .at("write", &mark.path)?;
        Ok(mark)
    }

    pub fn pausing(&self) -> Result<Pausing> {
        let path = self.path.with_extension(PAUSED);
        fs::write(&path, "").at("write", &path)?;
        Ok(Pausing(path))
    }
}

impl Contents {
    fn resume(&self) -> Result<()> {
        let mut api = Api::connect(as_path(&self.socket))?;
        if api
            .pid()
            .map(Target::new)
            .transpose()?
            .is_some_and(|target| target.identity == self.process)
        {
            let subject = Subject::inspect(&mut api)?;
            if !subject.running {
                subject.resume_unsnapshotted(&mut api)?;
            }
        }
        Ok(())
    }
}

impl Drop for Mark {
    fn drop(&mut self) {
        self.contents.staging_dirs.iter().for_each(|dir| files::discard(as_path(dir)));
        files::discard(&self.path);
    }
}

impl Drop for Pausing {
    fn drop(&mut self) {
        files::discard(&self.0);
    }
}

impl Vms {
    pub(crate) fn recover_captures(&self) {
        for path in
            self.entries(Folder::Captures).into_iter().filter(|path| path.extension().is_none())
        {
            let contents = fs::read(&path)
                .ok()
                .and_then(|json| serde_json::from_slice::<Contents>(&json).ok());
            let Some(contents) = contents else {
                // It was cut short, so nothing that it would have covered was begun.
                files::discard(&path);
                continue;
            };
            let paused = path.with_extension(PAUSED);
            if paused.exists()
                && Target::is_alive(&contents.process)
                && let Err(error) = contents.resume()
            {
                tracing::error!(%error, "cannot resume a VM that sbx had paused; trying again next time");
                continue;
            }
            drop(Pausing(paused));
            drop(Mark { path, contents });
        }
    }
}
