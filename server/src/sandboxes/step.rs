//! A command as one step of history. The command line and `Exec` both take it through these calls.

use std::fs::{self, File};
use std::path::Path;
use std::time::{Duration, Instant};

use sbx_proto::{self as proto, CommitRequest, RollbackRequest, Scope, StatusReply, StatusRequest};
use sbx_store::IoContext;
use sbx_store::history::Kind;

use crate::{Error, Result, Unary};

/// A command line may be longer than a commit's message or metadata.
const MAX_TEXT_BYTES: usize = 256 << 10;
/// The steps that are in the way may never end, as a server does not.
const LONGEST_WAIT: Duration = Duration::from_secs(60);

pub trait Calls {
    fn call<R: Unary>(&self, request: R) -> Result<R::Reply>;

    fn store_dir(&self) -> &Path;

    /// Asked again and again while other steps have `lock`: whether to go on waiting for them.
    fn waits_for(&self, lock: &Path) -> Result<bool>;
}

pub struct Step {
    pub workspace: proto::Workspace,
    request: CommitRequest,
    options: proto::Step,
    text: String,
    /// The state to go back to.
    before: String,
    /// Shared, unless the step may roll back: that would undo the others too.
    _lock: File,
}

#[derive(Default)]
pub struct Ended {
    pub commit: String,
    pub rolled_back_to: String,
    /// What the rollback saved.
    pub saved: String,
}

/// Whether commands run inside a workspace of this kind, and never on the host.
pub fn is_sandbox(kind: &str) -> bool {
    Kind::of_sandbox(kind).is_ok()
}

impl Step {
    /// Finds whatever would stop the commit before the command runs.
    pub fn begin(
        calls: &impl Calls,
        scope: Option<Scope>,
        options: proto::Step,
        words: &[Vec<u8>],
    ) -> Result<Self> {
        sbx_work::capture::check_metadata(&options.metadata)?;
        let look = || calls.call(StatusRequest { scope: scope.clone(), max_changes: 1 });
        let mut status = look()?;
        let dir = status.workspace.clone().unwrap_or_default().dir;
        let (lock, has_waited) = take_turn(calls, &dir, options.rollback_on_failure)?;
        if has_waited || options.rollback_on_failure {
            status = look()?;
        }
        let (text, is_ready) =
            (command_line(words), is_ready(&status, options.rollback_on_failure));
        let request = CommitRequest {
            scope,
            author: options.author.clone(),
            allow_changing: options.allow_changing,
            ..CommitRequest::default()
        };
        let workspace = status.workspace.unwrap_or_default();
        let before = match is_ready {
            true => workspace.head.clone(),
            // This either saves the work, or says what is in the way.
            false => {
                calls
                    .call(CommitRequest { message: format!("Before: {text}"), ..request.clone() })?
                    .id
            }
        };
        Ok(Self { workspace, request, options, text, before, _lock: lock })
    }

    pub fn end(
        self,
        calls: &impl Calls,
        code: u8,
        duration_ms: u64,
        output: Option<Vec<u8>>,
    ) -> Result<Ended> {
        let Self { request, options, text, before, .. } = self;
        let (scope, mut metadata) = (request.scope.clone(), options.metadata);
        metadata.insert("command".into(), text.clone());
        metadata.insert("exit_code".into(), code.to_string());
        metadata.insert("duration_ms".into(), duration_ms.to_string());
        let message = if options.message.is_empty() { text } else { options.message };
        let committed = calls.call(CommitRequest { message, metadata, output, ..request });
        let mut rollback = proto::RollbackReply::default();
        if code != 0 && options.rollback_on_failure {
            // With a revision the branch moves, so it must still be where this step left it.
            let (rev, expect) =
                committed.as_ref().map(|commit| (before, commit.id.clone())).unwrap_or_default();
            rollback = calls.call(RollbackRequest { scope, rev, expect, ..Default::default() })?;
        }
        match committed {
            Ok(commit) => {
                Ok(Ended { commit: commit.id, rolled_back_to: rollback.id, saved: rollback.saved })
            }
            Err(error) if rollback.saved.is_empty() => Err(error),
            Err(error) => {
                Err(error.with_hint(format!("it was rolled back, and saved as {}", rollback.saved)))
            }
        }
    }
}

fn is_ready(status: &StatusReply, may_go_back: bool) -> bool {
    let Some(workspace) = &status.workspace else { return false };
    // Memory is never saved, and worth a commit of its own only as a place to go back to.
    let has_memory = Kind::of_sandbox(&workspace.kind).is_ok_and(Kind::keeps_memory);
    (status.clean || (has_memory && !may_go_back && status.merging.is_empty()))
        && !workspace.branch.is_empty()
        && status.branch_tip == workspace.head
        && !(workspace.head.is_empty() && may_go_back)
}

/// Also returns whether it had to wait.
fn take_turn(calls: &impl Calls, dir: &[u8], alone: bool) -> Result<(File, bool)> {
    let folder = calls.store_dir().join("steps");
    fs::create_dir_all(&folder).context("create", &folder)?;
    let path = folder.canonicalize().context("find", &folder)?;
    let path = path.join(format!("{:.32}", blake3::hash(dir).to_hex()));
    let (lock, start) = (File::create(&path).context("create", &path)?, Instant::now());
    let mut has_waited = false;
    loop {
        match if alone { lock.try_lock() } else { lock.try_lock_shared() } {
            Err(fs::TryLockError::WouldBlock) if calls.waits_for(&path)? => has_waited = true,
            Err(fs::TryLockError::Error(error)) => return Ok(Err(error).context("lock", &path)?),
            _ => return Ok((lock, has_waited)),
        }
        if alone && start.elapsed() > LONGEST_WAIT {
            let error =
                Error::refused("another step is still running here, which a rollback would undo");
            return Err(error.with_hint("let it end, or run this one in a fork"));
        }
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// The words as a shell would take them.
fn command_line(words: &[Vec<u8>]) -> String {
    let quoted = |word: &Vec<u8>| {
        let is_plain = |c: char| c.is_alphanumeric() || "%+,-./:=@_".contains(c);
        match str::from_utf8(word) {
            Ok(word) if !word.is_empty() && word.chars().all(is_plain) => word.to_owned(),
            Ok(word) => format!("'{}'", word.replace('\'', r"'\''")),
            Err(_) => format!("$'{}'", word.escape_ascii()),
        }
    };
    let mut line = words.iter().map(quoted).collect::<Vec<_>>().join(" ");
    if line.len() > MAX_TEXT_BYTES {
        line.truncate(line.floor_char_boundary(MAX_TEXT_BYTES));
        line += " ...";
    }
    line
}
