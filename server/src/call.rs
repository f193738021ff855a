//! One running call: who is asking, and what they may name.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use nix::unistd::{Uid, User};
use parking_lot::Mutex;
use sbx_proto::Progress;
use sbx_store::Task;
use sbx_store::objects::Timestamp;

use crate::grant::{self, Grant, Need};
use crate::sandboxes::Rights;
use crate::{Error, Result};

const MAX_HOST_PATH_BYTES: usize = 64 << 10;

#[derive(Clone)]
pub(crate) struct Call {
    /// The actor, the cancel flag, progress, and warnings, which go into the reply by themselves.
    pub task: Task,
    /// `None` for the store's owner.
    token: Option<Token>,
}

#[derive(Clone)]
struct Token {
    grant: Arc<Grant>,
    /// Off limits even inside a granted directory, since it holds every repo.
    store_dir: PathBuf,
    /// The placed workspaces that this call is about.
    placed: Arc<Mutex<Vec<PathBuf>>>,
}

impl Token {
    fn may_name(&self, path: &Path) -> bool {
        self.grant.may_name(path) && !path.starts_with(&self.store_dir)
    }

    fn may_work_in(&self, dir: &Path) -> bool {
        self.may_name(dir) || self.placed.lock().iter().any(|placed| placed == dir)
    }
}

impl Call {
    /// A call by the store's owner, or by the server on its own behalf.
    pub fn owner(actor: &str) -> Self {
        Self { task: Task::new(actor), token: None }
    }

    pub fn with_token(grant: Grant, store_dir: &Path) -> Self {
        let grant = Arc::new(grant);
        let mut task = Task::new(&grant.name).since(grant.created);
        if !grant.covers_every_repo() {
            let grant = Arc::clone(&grant);
            task = task.seeing_only(move |repo| grant.covers(repo));
        }
        let token = Token { grant, store_dir: store_dir.to_owned(), placed: Arc::default() };
        // The store asks this of each directory that it has opened. A lazy workspace's upper lies
        // in the store, and counts as the workspace.
        let reach = token.clone();
        task = task.reaching_only(move |real| {
            let workspace = sbx_fuse::workspace_of_upper(&reach.store_dir, real);
            reach.may_work_in(workspace.as_deref().unwrap_or(real))
        });
        Self { task, token: Some(token) }
    }

    /// The token's name; `None` for the store's owner.
    pub fn token_name(&self) -> Option<&str> {
        self.token.as_ref().map(|token| token.grant.name.as_str())
    }

    pub fn token_made(&self) -> Option<Timestamp> {
        self.token.as_ref().map(|token| token.grant.created)
    }

    /// For a handler whose need depends on the request, beyond what its table line says.
    pub fn require(&self, need: Need) -> Result<()> {
        self.token.as_ref().map_or(Ok(()), |token| token.grant.require(need))
    }

    /// Refuses a repo outside the token's globs, the same whether or not it exists.
    pub fn check_repo(&self, repo: &str) -> Result<()> {
        if self.task.sees(repo) {
            return Ok(());
        }
        Err(Error::denied(format!("token {:?} may not use repo {repo:?}", self.task.actor())))
    }

    /// Whether the caller may name this canonical host path.
    pub fn may_name(&self, path: &Path) -> bool {
        self.token.as_ref().is_none_or(|token| token.may_name(path))
    }

    /// Whether the caller may use the workspace at this canonical path.
    pub fn may_work_in(&self, dir: &Path) -> bool {
        self.token.as_ref().is_none_or(|token| token.may_work_in(dir))
    }

    /// Lets this call use a placed workspace of a repo that it sees. It still cannot name its files.
    pub fn enter_placed(&self, dir: &Path) {
        self.token.iter().for_each(|token| token.placed.lock().push(dir.into()));
    }

    /// `None` for the store's owner.
    pub fn sandbox_rights(&self) -> Option<&Rights> {
        self.token.as_ref().map(|token| &token.grant.sandboxes)
    }

    /// `name`, with what the token's first glob wants around it.
    pub fn own_repo(&self, name: &str) -> String {
        self.token
            .as_ref()
            .map_or("*", |token| &token.grant.first_glob)
            .replacen('*', name, 1)
            .replace('*', "")
    }

    /// Turns a request's host path into a canonical one that the caller may name. It need not exist.
    ///
    /// Every host path in every request must come through here.
    pub fn host_path(&self, bytes: &[u8]) -> Result<PathBuf> {
        let path = Path::new(OsStr::from_bytes(bytes));
        if !path.is_absolute() || bytes.contains(&0) || bytes.len() > MAX_HOST_PATH_BYTES {
            return Err(Error::invalid(format!("{path:?} is not an absolute path")));
        }
        let resolved = grant::resolve(path);
        if self.token.is_none() || (resolved.certain && self.may_name(&resolved.path)) {
            return Ok(resolved.path);
        }
        Err(self.path_denied(bytes))
    }

    /// For a file that was opened by a path from [`Self::host_path`]: refuses a token one that a
    /// link swapped in since then has led to, and a device, whose node can be made anywhere.
    pub fn check_opened(&self, file: &File, path: &Path) -> Result<()> {
        let is_granted = || {
            let real = fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd()));
            real.is_ok_and(|real| self.may_name(&real))
                && file.metadata().is_ok_and(|file| file.is_file())
        };
        if self.token.is_none() || is_granted() {
            return Ok(());
        }
        Err(self.path_denied(path.as_os_str().as_bytes()))
    }

    pub fn path_denied(&self, path: &[u8]) -> Error {
        Error::denied(format!(
            "token {:?} may not name the host path {:?}",
            self.task.actor(),
            OsStr::from_bytes(path)
        ))
        .with_reason("PATH_DENIED")
        .with_hint("stream the data instead, or use a token made with --dir")
    }

    /// The same, for a field that may be empty.
    pub fn optional_host_path(&self, bytes: &[u8]) -> Result<Option<PathBuf>> {
        (!bytes.is_empty()).then(|| self.host_path(bytes)).transpose()
    }

    pub fn progress(&self) -> Progress {
        let progress = self.task.progress();
        Progress {
            phase: progress.phase.to_owned(),
            done_bytes: progress.bytes,
            total_bytes: progress.total_bytes,
            done_files: progress.files,
        }
    }
}

/// The actor's name for a local user.
pub(crate) fn user_name(uid: Uid) -> String {
    User::from_uid(uid).ok().flatten().map_or_else(|| format!("uid {uid}"), |user| user.name)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use sbx_proto::Access;
    use sbx_store::Store;
    use sbx_store::history::Context;
    use sbx_work::capture::DirectorySource;
    use sbx_work::verbs;
    use sbx_work::verbs::CommitOptions;

    use super::*;

    #[test]
    fn a_link_swapped_in_after_the_check_leads_nowhere() {
        let scratch = tempfile::tempdir().unwrap();
        let root = scratch.path().canonicalize().unwrap();
        let (named, private) = (root.join("granted/image"), root.join("private"));
        fs::create_dir(root.join("granted")).unwrap();
        fs::write(&named, "mine").and(fs::write(&private, "secret")).unwrap();
        let grant =
            Grant::new("t".into(), Access::Write, &["*".into()], vec![root.join("granted")]);
        let call = Call::with_token(grant.unwrap(), &root.join("store"));
        let checked = call.host_path(named.as_os_str().as_bytes()).unwrap();
        call.check_opened(&File::open(&checked).unwrap(), &checked).unwrap();

        fs::remove_file(&named).unwrap();
        symlink(private, named).unwrap();
        let refusal = call.check_opened(&File::open(&checked).unwrap(), &checked);
        assert_eq!(refusal.unwrap_err().reason(), "PATH_DENIED");
    }

    /// The store is called as it would be had the link come after [`Call::host_path`] looked.
    #[test]
    fn the_store_reads_no_directory_that_a_link_has_led_it_to() {
        let scratch = tempfile::tempdir().unwrap();
        let root = scratch.path().canonicalize().unwrap();
        let store = Store::try_open(&root.join("store")).unwrap();
        let (granted, upper) = (root.join("granted"), "store/lazy/0000000000000001/upper");
        for dir in ["granted/own", "private", "store/mounts/lowers", upper] {
            fs::create_dir_all(root.join(dir)).unwrap();
        }
        symlink(root.join("private"), root.join(upper).with_file_name("dir")).unwrap();
        let grant = Grant::new("t".into(), Access::Write, &["*".into()], vec![granted.clone()]);
        let call = Call::with_token(grant.unwrap(), store.path());
        let commit_through_link = |target: &str| {
            let link = granted.join("link");
            let _ = fs::remove_file(&link);
            symlink(root.join(target), &link).unwrap();
            let (context, options) = (Context::of_branch("r", "main"), CommitOptions::default());
            let mut source = DirectorySource::new(&store, &link);
            verbs::commit_to_branch(&store, &call.task, &context, &options, &mut source).map(drop)
        };
        commit_through_link("granted/own").unwrap();
        for target in ["private", "store/mounts/lowers", upper] {
            let refusal = Error::from(commit_through_link(target).unwrap_err());
            assert_eq!(refusal.reason(), "PATH_DENIED", "{target}: {refusal}");
        }
    }
}
