use std::fs;
use std::path::Path;
use std::process::Command;

use bstr::ByteSlice;
use sbx_store::storage::Writer;
use sbx_store::{Store, Task};

use super::{Generated, Made, git_index};
use crate::capture::{Capture, DirectorySource, Goal};

fn sh(dir: &Path, script: &str) -> String {
    let mut command = Command::new("sh");
    command.args(["-ec", script]).current_dir(dir).env("HOME", dir).env("GIT_CONFIG_NOSYSTEM", "1");
    let output = command.env_remove("XDG_CONFIG_HOME").output().unwrap();
    assert!(output.status.success(), "{}", output.stderr.as_bstr());
    String::from_utf8(output.stdout).unwrap()
}

fn touch(dir: &Path, path: &str) {
    fs::create_dir_all(dir.join(path).parent().unwrap()).unwrap();
    fs::write(dir.join(path), "").unwrap();
}

fn kinds(dir: &Path, paths: &[&str]) -> Vec<Option<Made>> {
    let (store_dir, task) = (tempfile::tempdir().unwrap(), Task::new("test"));
    let store = Store::try_open(store_dir.path()).unwrap();
    let writer = Writer::dry(store.objects(), &task);
    let tree = DirectorySource::new(&store, dir).capture(&writer, &Goal::default()).unwrap().tree;
    let generated = Generated::new(&writer, &tree).reading(&task, dir);
    paths.iter().map(|path| generated.kind(path.as_bytes(), false).unwrap()).collect()
}

#[test]
fn it_covers_what_git_ignores() {
    const PATHS: [&str; 8] = ["x", "y", "a/x", "a/y", "a/b/x", "a/b/y", "c/b/x", "c/y"];
    const RULES: [&str; 10] = ["x", "!x", "/y", "b/", "!b/", "*", "!*/", "a/*", "**/b/y", "!/a"];
    let mut random = fastrand::Rng::with_seed(4);
    for round in 0..12 {
        let dir = tempfile::tempdir().unwrap();
        PATHS.iter().for_each(|path| touch(dir.path(), path));
        for file in [".gitignore", "a/.gitignore", "a/b/.gitignore"] {
            fs::write(dir.path().join(file), random.choose_multiple(RULES, 2).join("\n")).unwrap();
        }
        let (hash, version) = (["sha1", "sha256"][round % 2], 2 + round % 3);
        let [added, intended] = [(); 2].map(|()| random.choice(PATHS).unwrap());
        let script = format!(
            "git init -q --object-format={hash}; git add -f {added}; git add -fN {intended}
             git update-index --index-version {version}; git ls-files -oi --exclude-standard"
        );
        let ignored = sh(dir.path(), &script);
        let expected = PATHS.map(|path| ignored.lines().any(|line| line == path));
        let found: Vec<_> = kinds(dir.path(), &PATHS).iter().map(Option::is_some).collect();
        assert_eq!(found, expected, "round {round}");

        let index = fs::read(dir.path().join(".git/index")).unwrap();
        (0..index.len()).for_each(|end| assert!(git_index::paths(&index[..end]).len() <= 2));
    }
}

#[test]
fn data_and_other_repositories_are_not_generated() {
    let cases = [
        (".env", None),
        (".env.local", None),
        ("build/app.db-wal", None),
        ("pg/PG_VERSION", None),
        ("pg/base/1/2", None),
        ("trees/one/.git", None),
        ("trees/one/main.c", None),
        ("notes.txt", Some(Made::Unknown)),
        ("main.o", Some(Made::Output)),
        ("build/app", Some(Made::Output)),
        ("cache/CACHEDIR.TAG", Some(Made::Output)),
        ("cache/index.db", Some(Made::Output)),
        ("v/pyvenv.cfg", Some(Made::Installed)),
        ("v/lib/certifi/cacert.pem", Some(Made::Installed)),
        ("v/lib/__pycache__/x.pyc", Some(Made::Output)),
    ];
    let dir = tempfile::tempdir().unwrap();
    cases.iter().for_each(|(path, _)| touch(dir.path(), path));
    fs::write(dir.path().join(".gitignore"), "*").unwrap();
    assert_eq!(kinds(dir.path(), &cases.map(|case| case.0)), cases.map(|case| case.1));
}
