//! A guest's disk, made and edited with e2fsprogs, which are also the oracle.

use std::collections::BTreeMap;
use std::ops::Deref;
use std::os::unix::fs::MetadataExt;

use serde_json::Value;

use crate::common::{Call, Dir, TestEnv};

/// So that a test's seed gives the same layout each time.
const UUID: &str = "5b0e1f4c-7a39-4d62-9c81-3e6f2a8d0b57";

/// A directory with `disk.img`, which is committed as `disks/root` of the repo `vm`.
pub struct Guest(Dir);

impl Guest {
    /// A 32 MiB disk that holds what the script `fill` makes.
    pub fn new(env: &TestEnv, options: &str, fill: &str) -> Self {
        let dir = env.mkdir("guest");
        dir.mkdir("files").sh(fill);
        dir.write("state", "state");
        dir.sh(&format!(
            "truncate -s 1M mem; truncate -s 32M disk.img
             mke2fs -qF -U {UUID} -E hash_seed={UUID} {options} -d files disk.img"
        ));
        Self(dir)
    }

    pub fn sbx(&self, args: &str) -> Call {
        self.0.sbx(&format!("--repo vm {args}"))
    }

    #[track_caller]
    pub fn commit(&self) -> String {
        self.sbx("commit -q --branch main --allow-empty --memory mem --vmstate state")
            .args(["--disk", "root=disk.img"])
            .line()
    }

    /// Runs `debugfs` commands, one to a line, and returns what they print.
    #[track_caller]
    pub fn edit(&self, commands: &str) -> String {
        self.write("commands", commands);
        self.sh(
            "debugfs -w -f commands disk.img 2>complaints; ! grep -v '^debugfs ' complaints >&2",
        )
    }

    /// The number of a file's block on the disk.
    #[track_caller]
    pub fn block_of(&self, path: &str, logical: u64) -> u64 {
        let number = self.sh(&format!("debugfs -R 'bmap {path} {logical}' disk.img"));
        number.trim().parse().unwrap()
    }

    /// Fills `target` with the files that `debugfs` finds once `e2fsck` has replayed the journal.
    #[track_caller]
    pub fn dump(&self, target: &Dir) {
        let target = target.path().display();
        self.sh(&format!(
            "cp disk.img replayed.img; e2fsck -y -E journal_only replayed.img
             rm -rf {target}; mkdir -p {target}; debugfs -R 'rdump / {target}' replayed.img"
        ));
    }

    /// Every entry in the committed disk, by its path there.
    pub fn entries(&self) -> BTreeMap<String, Value> {
        let listing = self.sbx("ls -r main:disks/root").json();
        let entries = listing["entries"].as_array().unwrap().iter();
        let path = |entry: &Value| entry["path"].as_str().unwrap().replacen("disks/root/", "", 1);
        entries.map(|entry| (path(entry), entry.clone())).collect()
    }

    /// Checks the names, sizes and bytes in the committed disk against [`dump`](Self::dump).
    /// Empty files stand in for those that only fill a directory, and are not read.
    #[track_caller]
    pub fn assert_matches_dump(&self) {
        let dump = self.spare();
        self.dump(&dump);
        let entries = self.entries();
        let names = dump.sh("find . -mindepth 1 -printf '%P\\n' | LC_ALL=C sort");
        assert_eq!(Vec::from_iter(entries.keys()), Vec::from_iter(names.lines()));
        for (path, entry) in entries {
            let stat = dump.metadata(&path);
            assert_eq!(entry["kind"] == "directory", stat.is_dir(), "{path}");
            if stat.is_symlink() {
                let target = dump.join(&path).read_link().unwrap();
                assert_eq!(entry["link_target"], target.to_str().unwrap());
            } else if stat.is_file() {
                assert_eq!(
                    [&entry["size"], &entry["mode"]],
                    [stat.len(), (stat.mode() & 0o777).into()]
                );
                let read = || self.sbx("cat").arg(format!("main:disks/root/{path}")).bytes();
                assert!(
                    stat.len() == 0 || read() == std::fs::read(dump.join(&path)).unwrap(),
                    "{path}"
                );
            }
        }
    }
}

impl Deref for Guest {
    type Target = Dir;

    fn deref(&self) -> &Dir {
        &self.0
    }
}
