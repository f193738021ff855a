//! One caller's request while it runs: who asks, how far it is, and whether to stop.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use parking_lot::Mutex;

use crate::objects::Timestamp;
use crate::{Error, Result};

const MAX_WARNINGS: usize = 50;

type RepoFilter = Arc<dyn Fn(&str) -> bool + Send + Sync>;

type DirFilter = Arc<dyn Fn(&Path) -> bool + Send + Sync>;

/// Clones share their progress, warnings and cancellation.
#[derive(Clone)]
pub struct Task {
    actor: Arc<str>,
    visible: Option<RepoFilter>,
    since: Option<Timestamp>,
    reach: Option<DirFilter>,
    request: Option<Arc<str>>,
    state: Arc<State>,
}

#[derive(Default)]
struct State {
    cancelled: AtomicBool,
    phase: Mutex<&'static str>,
    total_bytes: AtomicU64,
    bytes: AtomicU64,
    files: AtomicU64,
    warnings: Mutex<Vec<String>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    pub phase: &'static str,
    pub bytes: u64,
    /// Zero when it is not known.
    pub total_bytes: u64,
    pub files: u64,
}

impl Task {
    /// `actor` goes into the operation log, and is the default author.
    pub fn new(actor: &str) -> Self {
        Self {
            actor: actor.into(),
            visible: None,
            since: None,
            reach: None,
            request: None,
            state: Arc::default(),
        }
    }

    /// Marks the operations that it logs, so that a repeat of the request can find them.
    pub fn for_request(self, request: &str) -> Self {
        Self { request: Some(request.into()), ..self }
    }

    /// For the last step of work that cannot be taken back: nothing cancels it.
    pub fn to_finish(&self) -> Self {
        Self { state: Arc::default(), ..self.clone() }
    }

    pub fn request(&self) -> Option<&str> {
        self.request.as_deref()
    }

    /// Makes every other repo look absent.
    pub fn seeing_only(mut self, visible: impl Fn(&str) -> bool + Send + Sync + 'static) -> Self {
        self.visible = Some(Arc::new(visible));
        self
    }

    /// When it got its rights. A repo that was deleted before was not one of those that it sees.
    pub fn since(self, time: Timestamp) -> Self {
        Self { since: Some(time), ..self }
    }

    pub(crate) fn was_there_at(&self, time: Timestamp) -> bool {
        self.since.is_none_or(|since| since <= time)
    }

    /// Limits the host directories that may be read or written, by their real paths.
    pub fn reaching_only(
        mut self,
        allowed: impl Fn(&Path) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.reach = Some(Arc::new(allowed));
        self
    }

    pub fn reaches(&self, real_path: impl FnOnce() -> std::io::Result<PathBuf>) -> bool {
        self.reach.as_ref().is_none_or(|allowed| real_path().is_ok_and(|path| allowed(&path)))
    }

    /// Whether it may put set-id programs, file capabilities and devices on the host. One that is
    /// kept to some directories may not, since any of them would lead out.
    pub fn may_make_privileged(&self) -> bool {
        self.reach.is_none()
    }

    pub fn actor(&self) -> &str {
        &self.actor
    }

    pub fn sees(&self, repo: &str) -> bool {
        self.visible.as_ref().is_none_or(|visible| visible(repo))
    }

    /// Whether figures that depend on other repos' data, such as stored sizes, may be shown.
    pub fn sees_everything(&self) -> bool {
        self.visible.is_none()
    }

    pub fn cancel(&self) {
        self.state.cancelled.store(true, Relaxed);
    }

    /// Fails once the task is cancelled.
    pub fn check(&self) -> Result<()> {
        if self.state.cancelled.load(Relaxed) { Err(Error::Cancelled) } else { Ok(()) }
    }

    pub fn begin(&self, phase: &'static str, total_bytes: u64) {
        *self.state.phase.lock() = phase;
        self.state.total_bytes.store(total_bytes, Relaxed);
        self.state.bytes.store(0, Relaxed);
        self.state.files.store(0, Relaxed);
    }

    /// Counts work done, and fails once the task is cancelled.
    pub fn advance(&self, bytes: u64, files: u64) -> Result<()> {
        self.state.bytes.fetch_add(bytes, Relaxed);
        self.state.files.fetch_add(files, Relaxed);
        self.check()
    }

    pub fn progress(&self) -> Progress {
        Progress {
            phase: *self.state.phase.lock(),
            bytes: self.state.bytes.load(Relaxed),
            total_bytes: self.state.total_bytes.load(Relaxed),
            files: self.state.files.load(Relaxed),
        }
    }

    /// Repeats are dropped.
    pub fn warn(&self, warning: impl Into<String>) {
        let warning = warning.into();
        let mut warnings = self.state.warnings.lock();
        if warnings.len() == MAX_WARNINGS {
            warnings.push("further warnings are left out".to_owned());
        } else if warnings.len() < MAX_WARNINGS && !warnings.contains(&warning) {
            warnings.push(warning);
        }
    }

    pub fn take_warnings(&self) -> Vec<String> {
        std::mem::take(&mut self.state.warnings.lock())
    }
}
