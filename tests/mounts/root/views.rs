//! `sbx mount`.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;

use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;

use crate::common::*;
use crate::fixtures::*;

const AS_NOBODY: &str = "setpriv --reuid 65534 --regid 65534 --clear-groups";

#[test]
#[ignore = "needs root"]
fn a_view_is_faithful_and_read_only() {
    let env = TestEnv::new();
    let ws = varied(&env);
    ws.sh(
        "mknod device b 300 70000; chown 12:34 other; setfattr -n trusted.overlay.opaque -v y dir",
    );
    let id = ws.commit("what only root can make");
    assert_eq!(ws.sbx("mount -q HEAD ../view").line(), id);
    let view = env.dir("view");
    view.snapshot().assert_eq(&ws.snapshot());
    assert_eq!(view.sh("./program ran"), "ran\n");
    let mapped = "import mmap; f = open('large', 'rb')
assert mmap.mmap(f.fileno(), 0, prot=mmap.PROT_READ)[:] == open('../src/large', 'rb').read()";
    view.call("python3").args(["-c", mapped]).ok();
    assert_eq!(view.metadata("first").nlink(), 2);

    let sparse = File::open(view.join("sparse")).unwrap();
    assert_eq!(seek(&sparse, SeekFrom::Data(0)), Ok(64 * MIB));
    assert_eq!(seek(&sparse, SeekFrom::Hole(64 * MIB)), Ok(65 * MIB));
    assert_eq!(seek(&sparse, SeekFrom::Data(65 * MIB)), Err(Errno::NXIO));
    env.sh("cp view/sparse copy");
    assert!(disk_usage(&env.join("copy")) < 2 * MIB);
    for name in ["other", "new"] {
        let error = fs::write(view.join(name), "x").unwrap_err();
        assert_eq!(error.kind(), std::io::ErrorKind::ReadOnlyFilesystem);
    }
}

#[test]
#[ignore = "needs root"]
fn inode_numbers_outlast_a_mount_and_unmounting_leaves_nothing() {
    let env = TestEnv::new();
    varied(&env);
    let inodes = || {
        env.sbx("mount main view --repo src").ok();
        let listing = env.sh("find view -printf '%i %P\\n' | od -c");
        env.sbx("unmount view").ok();
        listing
    };
    assert_eq!(inodes(), inodes());
    assert!(!env.has("view"));
    assert_nothing_left(&env);
}

#[test]
#[ignore = "needs root"]
fn a_warm_view_needs_no_server() {
    let env = TestEnv::direct();
    varied(&env);
    let server = env.serve("");
    env.sbx("mount main view --repo src").ok();
    let read = "timeout -s KILL 60 grep -rc hello view/dir view/many view/large";
    let cold = env.sh(read);
    let pid = server.pid();
    assert_eq!(env.sh(&format!("trap 'kill -CONT {pid}' EXIT; kill -STOP {pid}; {read}")), cold);
}

#[test]
#[ignore = "needs root"]
fn a_repo_view_follows_its_refs() {
    let env = TestEnv::new();
    let ws = env.workspace("ws");
    ws.write("file", "one");
    let first = ws.commit("one");
    ws.sh("sbx tag v1; sbx branch try/a; sbx branch main/side; sbx mount ../repo");
    ws.write("file", "two");
    let repo = env.dir("repo");
    assert_eq!(repo.read("branches/main/file"), "one");
    assert!(!repo.has("tags/v2"));
    let second = ws.commit("two");
    ws.sh("sbx tag v2; sbx tag -d v1");

    assert_eq!(repo.read("branches/main/file"), "two");
    assert_eq!(
        repo.sh("find branches tags -type f | sort"),
        "branches/main/file\nbranches/main:side/file\nbranches/try/a/file\ntags/v2/file\n"
    );
    let mut ids = [first.clone(), second];
    ids.sort();
    assert_eq!(repo.sh("ls commits").lines().collect::<Vec<_>>(), ids);
    assert_eq!(repo.read(format!("commits/{}/file", &first[..8])), "one");

    let other = env.workspace("other");
    other.write("secret", "of another repo");
    assert!(!repo.has(format!("commits/{}", other.commit("elsewhere"))));
}

#[test]
#[ignore = "needs root"]
fn others_come_in_only_when_allowed_and_as_modes_permit() {
    let env = TestEnv::new();
    let ws = env.workspace("ws");
    ws.sh("echo a > open; echo b > private; chmod 600 private; sbx commit
           sbx mount main ../closed; sbx mount main ../shared --allow-other");
    let may_read = |file| !env.sh(&format!("{AS_NOBODY} cat {file} || true")).is_empty();
    assert_eq!(
        ["closed/open", "shared/open", "shared/private"].map(may_read),
        [false, true, false]
    );
}

#[test]
#[ignore = "needs root"]
fn bad_requests_are_refused_and_change_nothing() {
    let env = TestEnv::new();
    let ws = varied(&env);
    assert_contains(&ws.sbx("mount main dir").fails(exit::REFUSED), "empty");
    ws.sbx("mount main ../store/inside").fails(exit::REFUSED);
    ws.sbx("mount absent ../view").fails(exit::NOT_FOUND);
    env.sbx("mount view --repo absent").fails(exit::NOT_FOUND);
    assert_contains(&ws.sbx("unmount dir").fails(exit::NOT_FOUND), "nothing is mounted");
    ws.sbx("checkout main --lazy --to dir").fails(exit::REFUSED);
    env.write("forks/2/taken", "");
    ws.sbx("fork -n 3 --lazy --to ../forks").fails(exit::REFUSED);
    assert_eq!(ws.sbx("branch -q").ok(), "main\n");
    assert_nothing_left(&env);

    ws.sh("sbx mount main ../view; sbx mount main ../view");
    assert_eq!(mounts_under(&env.join("view")).len(), 1);
    assert_contains(&ws.sbx("mount ../view").fails(exit::REFUSED), "mounted");
    umount(&env, "view");
    assert_nothing_left(&env);
}

#[test]
#[ignore = "needs root"]
fn damaged_data_is_an_io_error_and_a_log_line() {
    let env = TestEnv::direct();
    let ws = env.workspace("ws");
    let bytes = noise(1, 4 * MIB);
    ws.write("large", &bytes);
    ws.commit("whole");
    let packs = fs::read_dir(env.store().join("packs")).unwrap().flatten();
    let pack = packs.map(|pack| pack.path()).max_by_key(|pack| disk_usage(pack)).unwrap();
    write_at(&pack, pack.metadata().unwrap().len() / 2, b"damage");

    let server = env.serve("");
    ws.sbx("mount main ../view").ok();
    let file = File::open(env.join("view/large")).unwrap();
    let mut failures = 0;
    for (at, wanted) in (0..).step_by(1 << 16).zip(bytes.chunks(1 << 16)) {
        let mut found = vec![0; wanted.len()];
        match std::os::unix::fs::FileExt::read_exact_at(&file, &mut found, at) {
            Ok(()) => assert!(found == wanted, "wrong bytes at {at}"),
            Err(error) => {
                assert_eq!(Errno::from_io_error(&error), Some(Errno::IO));
                failures += 1;
            }
        }
    }
    assert!((1..16).contains(&failures), "{failures} of 64 reads failed");
    drop(file);
    assert_contains(&server.stop().stderr, "damaged");
}
