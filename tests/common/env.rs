//! One test's private world: a scratch directory, a store, a clean environment.

use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::ops::Deref;
use std::os::unix::fs::{PermissionsExt, chown, symlink};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::user::{NOBODY, expose_binary, is_root};
use super::{Call, Dir, Server, Workspace, mount, server};

/// Derefs to the scratch [`Dir`], where commands run unless told otherwise.
pub struct TestEnv {
    root: Dir,
    server: Option<Server>,
}

impl TestEnv {
    /// With `SBX_TEST_SERVER=1`, a server owns the store and the CLI forwards to it.
    pub fn new() -> Self {
        Self::direct().serving_if_asked()
    }

    /// Never starts a server: for tests that start their own, or kill or damage things.
    pub fn direct() -> Self {
        Self::create(None)
    }

    /// Like [`new`](Self::new), but nothing runs as root. Make the files with `sh`.
    pub fn unprivileged() -> Self {
        Self::create(is_root().then_some(NOBODY)).serving_if_asked()
    }

    /// For root: hands a copy of another test's store to a plain user.
    pub fn unprivileged_with_copy_of(store: &Path) -> Self {
        let env = Self::create(Some(NOBODY));
        let script = format!(r#"cp -a "$0" "$1" && chown -R {NOBODY}:{NOBODY} "$1""#);
        let mut copy = Command::new("sh");
        copy.args(["-c", &script]).args([store, env.store()]);
        Call::new(copy).ok();
        env.serving_if_asked()
    }

    fn create(user: Option<u32>) -> Self {
        let scratch = tempfile::Builder::new().prefix("sbx-test-").tempdir();
        let root = scratch.unwrap().keep().canonicalize().unwrap();
        fs::set_permissions(&root, Permissions::from_mode(0o755)).unwrap();
        let (home, bin) = (root.join("home"), root.join("home/bin"));
        fs::create_dir_all(&bin).unwrap();
        let binary = Path::new(env!("CARGO_BIN_EXE_sbx"));
        match user {
            Some(_) => expose_binary(binary, &bin),
            None => symlink(binary, bin.join("sbx")).unwrap(),
        }
        for dir in [&root, &home] {
            chown(dir, user, user).unwrap();
        }
        let launcher = Launcher { store: root.join("store"), home, user };
        Self { root: Dir::new(root, launcher), server: None }
    }

    /// Starts a server if `SBX_TEST_SERVER=1`, after set-up that had to come first.
    pub fn serving_if_asked(mut self) -> Self {
        if std::env::var_os("SBX_TEST_SERVER").is_some_and(|value| value == "1") {
            self.server = Some(self.serve(""));
        }
        self
    }

    /// Moves the store, before its first use, to `name` in the scratch directory.
    pub fn with_store(mut self, name: &str) -> Self {
        self.root.launcher.store = self.join(name);
        self
    }

    pub fn store(&self) -> &Path {
        &self.root.launcher.store
    }

    /// Runs `sbx serve` with more arguments, and returns once the store's socket answers.
    #[track_caller]
    pub fn serve(&self, args: &str) -> Server {
        Server::start(self.sbx(&format!("serve {args}")), self.store())
    }

    /// A workspace at `name`, in a new repo of that name. The directory may exist already.
    #[track_caller]
    pub fn workspace(&self, name: &str) -> Workspace {
        let dir = self.mkdir(name);
        dir.sbx("init").ok();
        Workspace(dir)
    }

    /// The workspace that a checkout or a fork made at `name`.
    pub fn existing_workspace(&self, name: &str) -> Workspace {
        Workspace(self.dir(name))
    }
}

impl Deref for TestEnv {
    type Target = Dir;

    fn deref(&self) -> &Dir {
        &self.root
    }
}

impl Drop for TestEnv {
    fn drop(&mut self) {
        if std::thread::panicking() && std::env::var_os("SBX_TEST_KEEP").is_some() {
            eprintln!("kept {}", self.path().display());
            return;
        }
        self.server = None;
        server::stop_on_demand(self.store());
        mount::detach_all_under(self.path());
        if fs::remove_dir_all(self.path()).is_err() {
            // Read-only directories stop a plain user.
            let script = r#"chmod -Rf u+rwX "$0"; rm -rf --one-file-system "$0""#;
            let mut remove = Command::new("sh");
            let _ = remove.args(["-c", script]).arg(self.path()).status();
        }
    }
}

/// Starts programs with none of the developer's settings.
#[derive(Clone)]
pub(super) struct Launcher {
    pub(super) home: PathBuf,
    store: PathBuf,
    pub(super) user: Option<u32>,
}

impl Launcher {
    pub(super) fn call(&self, program: &OsStr, cwd: &Path) -> Call {
        let bin = self.home.join("bin");
        let path = std::env::join_paths([bin.clone()].into_iter().chain(search_path()));
        let mut command = Command::new(program);
        command
            .current_dir(cwd)
            .env_clear()
            .env("PATH", path.unwrap())
            .env("HOME", &self.home)
            .env("SBX_STORE", &self.store)
            .envs([
                ("USER", "tester"),
                ("TZ", "UTC"),
                ("LC_ALL", "C.UTF-8"),
                ("GIT_CONFIG_NOSYSTEM", "1"),
                // Or git would go on changing files after it has returned.
                ("GIT_CONFIG_COUNT", "1"),
                ("GIT_CONFIG_KEY_0", "maintenance.auto"),
                ("GIT_CONFIG_VALUE_0", "false"),
                ("GIT_AUTHOR_NAME", "tester"),
                ("GIT_AUTHOR_EMAIL", "tester@example.com"),
                ("GIT_COMMITTER_NAME", "tester"),
                ("GIT_COMMITTER_EMAIL", "tester@example.com"),
            ]);
        if let Some(user) = self.user {
            command.uid(user).gid(user).env("LD_LIBRARY_PATH", bin);
        }
        Call::new(command)
    }
}

/// What `scripts/deps` installed, then the system's programs, then the developer's.
fn search_path() -> Vec<PathBuf> {
    let var = |name| std::env::var_os(name).unwrap_or_default();
    let cache = match var("XDG_CACHE_HOME") {
        dir if dir.is_empty() => Path::new(&var("HOME")).join(".cache"),
        dir => dir.into(),
    };
    let mut dirs =
        vec![cache.join("sbx/venv/bin"), cache.join("sbx/tools/bin"), cache.join("sbx/runsc")];
    // Debian keeps PostgreSQL's server off the path.
    let versions = fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
    dirs.extend(versions.map(|version| version.path().join("bin")));
    dirs.extend(["/usr/bin", "/bin", "/usr/sbin", "/sbin"].map(PathBuf::from));
    dirs.extend(std::env::split_paths(&var("PATH")));
    dirs
}

/// The full path of a program that tests use. A missing one fails the test by name.
#[track_caller]
pub fn tool(name: &str) -> PathBuf {
    let mut candidates = search_path().into_iter().map(|dir| dir.join(name));
    match candidates.find(|path| path.is_file()) {
        Some(path) => path,
        None => panic!("{name} is not installed; run `scripts/deps test`"),
    }
}
