//! A workspace of each kind, on `main` at a commit with an empty directory `work`.

use std::ops::Deref;

use crate::common::{Dir, Mount, TestEnv};

pub struct Subject {
    pub place: Place,
    _mount: Option<Mount>,
    pub env: TestEnv,
}

/// A workspace, whose files are reached only as its own programs reach them.
pub struct Place {
    dir: Dir,
    /// How a path names `work` on the command line.
    work: &'static str,
    /// Its commits hold processes, so something is always unsaved.
    pub keeps_memory: bool,
    /// Whether sbx may delete its directory.
    pub can_be_deleted: bool,
}

impl Deref for Place {
    type Target = Dir;

    fn deref(&self) -> &Dir {
        &self.dir
    }
}

impl Place {
    /// Runs a script in `work`, and commits nothing.
    #[track_caller]
    pub fn run(&self, script: &str) -> String {
        self.sbx("exec -q --no-commit -- sh -ec").arg(format!("cd work; {script}")).ok()
    }

    /// Each file as `NAME=TEXT`.
    #[track_caller]
    pub fn files(&self) -> Vec<String> {
        let script = r#"for name in *; do test ! -f $name || { read -r text <$name; echo $name=$text; }; done"#;
        self.run(script).lines().map(String::from).collect()
    }

    /// Runs a script, and commits.
    #[track_caller]
    pub fn step(&self, script: &str) -> String {
        self.run(script);
        self.sbx("commit -q -m").arg(script).line()
    }

    pub fn path_of(&self, name: &str) -> String {
        format!("{}/{name}", self.work)
    }

    #[track_caller]
    pub fn stored(&self, rev: &str, name: &str) -> String {
        self.sbx(&format!("cat {rev}:{}", self.path_of(name))).line()
    }

    #[track_caller]
    pub fn head(&self) -> String {
        self.sbx("log -q -n 1").line()
    }

    /// Two forks, on the branches `try/1` and `try/2`.
    #[track_caller]
    pub fn forks(&self) -> [Self; 2] {
        self.sbx("fork -n 2 --to ../try").ok();
        [1, 2].map(|n| Self {
            dir: self.dir.dir(format!("../try/{n}")),
            can_be_deleted: true,
            ..*self
        })
    }
}

fn on_host(env: TestEnv, mount: Option<Mount>) -> Subject {
    let place = Place {
        dir: env.dir("ws"),
        work: "work",
        keeps_memory: false,
        can_be_deleted: mount.is_none(),
    };
    Subject { place, _mount: mount, env }
}

pub fn directory() -> Subject {
    let env = TestEnv::new();
    env.sh("mkdir -p ws/work; cd ws; sbx init; sbx commit");
    on_host(env, None)
}

pub fn overlay() -> Subject {
    let env = TestEnv::new();
    env.sh("mkdir -p lower/work");
    let mount = Mount::overlay(&env, "ws", &["lower"], "upper", "");
    mount.sh("sbx init; sbx commit");
    on_host(env, Some(mount))
}

fn mounted(env: TestEnv) -> Subject {
    env.sh("mkdir -p source/work; sbx commit --repo ws --dir source; sbx checkout main --repo ws --lazy --to ws");
    on_host(env, None)
}

pub fn lazy() -> Subject {
    mounted(TestEnv::new())
}

/// On the overlay that the holder serves.
pub fn lazy_without_root() -> Subject {
    mounted(TestEnv::with_fuse_overlay())
}

fn sandbox(kind: &str, keeps_memory: bool) -> Subject {
    let env = TestEnv::new();
    env.sandbox("ws", &format!("--kind {kind}"));
    let place = Place { dir: env.dir("ws"), work: "/work", keeps_memory, can_be_deleted: true };
    Subject { place, _mount: None, env }
}

pub fn container() -> Subject {
    sandbox("container", false)
}

pub fn gvisor() -> Subject {
    sandbox("gvisor", true)
}
