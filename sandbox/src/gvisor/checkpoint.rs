//! Taking one checkpoint: the sandbox stands still while `runsc` writes its memory and its files
//! are looked over.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use sbx_holder::Holder;
use sbx_store::{IoContext, Result};
use sbx_work::capture::Standstill;

use super::runsc::{Call, Runsc};

/// In the sandbox's folder, as is the next.
pub(super) const IMAGE: &str = "image";
/// It tells the next server what a killed one had left paused.
const PAUSED: &str = "paused";

/// Dropping it lets the sandbox run.
pub(super) struct Checkpoint {
    folder: PathBuf,
    /// The sandbox is about to end, and must do nothing that is not saved.
    is_last: bool,
    state: Mutex<State>,
}

struct State {
    pause: Option<Call>,
    save: Option<Call>,
    resume: Option<Call>,
    paused_at: Option<Instant>,
    paused_for: Duration,
}

impl Checkpoint {
    pub fn prepare(
        holder: &Arc<Holder>,
        runsc: &Runsc,
        folder: &Path,
        is_last: bool,
    ) -> Result<Self> {
        let call = |name, options| Call::prepare(holder, runsc, folder, name, options).map(Some);
        let _ = fs::remove_dir_all(folder.join(IMAGE));
        let state = State {
            pause: call("pause", &[])?,
            save: call(
                "checkpoint",
                &["--leave-running", "--compression=none", "--image-path", IMAGE],
            )?,
            resume: call("resume", &[])?,
            paused_at: None,
            paused_for: Duration::ZERO,
        };
        Ok(Self { folder: folder.into(), is_last, state: state.into() })
    }

    pub fn image(&self) -> PathBuf {
        self.folder.join(IMAGE)
    }

    pub fn paused_for(&self) -> Duration {
        self.state.lock().paused_for
    }

    /// For a sandbox that has ended.
    pub fn abandon(&self) {
        self.state.lock().resume = None;
    }

    fn let_run(&self) -> Result<()> {
        let state = &mut *self.state.lock();
        let Some(since) = state.paused_at.take() else { return Ok(()) };
        let _ = state.save.take().map(Call::finish);
        state.resume.take().map_or(Ok(()), Call::finish)?;
        state.paused_for = since.elapsed();
        fs::remove_file(self.folder.join(PAUSED)).context("write to", &self.folder)
    }
}

impl Standstill for Checkpoint {
    fn begin(&self) -> Result<()> {
        let state = &mut *self.state.lock();
        File::create(self.folder.join(PAUSED)).context("write to", &self.folder)?;
        let since = Instant::now();
        state.pause.take().map_or(Ok(()), Call::finish)?;
        state.paused_at = Some(since);
        state.save.iter_mut().try_for_each(Call::release)
    }

    fn end(&self) -> Result<()> {
        let save = self.state.lock().save.take();
        save.map_or(Ok(()), Call::finish)?;
        if self.is_last { Ok(()) } else { self.let_run() }
    }
}

impl Drop for Checkpoint {
    fn drop(&mut self) {
        if let Err(error) = self.let_run() {
            tracing::error!(folder = ?self.folder, "a sandbox stays paused: {error}");
        }
        let _ = fs::remove_dir_all(self.image());
    }
}

/// Finishes what a killed server had begun.
pub(super) fn recover(holder: &Arc<Holder>, runsc: &Runsc, folder: &Path) {
    if fs::remove_file(folder.join(PAUSED)).is_ok() {
        // It fails if the pause had not begun, or was over.
        let _ = Call::prepare(holder, runsc, folder, "resume", &[]).and_then(Call::finish);
    }
    let _ = fs::remove_dir_all(folder.join(IMAGE));
}
