//! Lazy VM workspaces.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use rustix::fs::{FallocateFlags, fallocate};

use crate::common::*;
use crate::fixtures::*;

fn open_disk(ws: &Dir) -> File {
    File::options().read(true).write(true).open(ws.join("disks/root")).unwrap()
}

fn stored_disk(ws: &Dir, rev: &str) -> Vec<u8> {
    ws.sbx(&format!("cat {rev}:disks/root")).bytes()
}

#[test]
#[ignore = "needs root"]
fn an_ext4_image_written_through_a_loop_device_passes_e2fsck() {
    let env = TestEnv::new();
    env.write("seed/old", noise(1, MIB));
    env.sh("mkfs.ext4 -q -b 4096 -d seed disk 64M");
    commit_vm(&env);
    let ws = lazy_checkout(&env, "vm", "ws");
    let guest = Mount::new(&env, "guest", "mount -o loop ws/disks/root");
    guest.write("dir/new", noise(2, 3 * MIB));
    guest.sh("rm old; sync -f .; fstrim .");
    let written = guest.snapshot();
    for command in ["rollback", "workspace rm"] {
        assert_contains(&ws.sbx(command).fails(exit::REFUSED), "loop device");
    }
    umount(&env, "guest");

    let copy = copy_of(&ws, &ws.commit("written"));
    copy.sh("e2fsck -fn disks/root");
    Mount::new(&copy, "../check", "mount -o loop,ro disks/root").snapshot().assert_eq(&written);
}

#[test]
#[ignore = "needs root"]
fn random_reads_writes_punches_and_seals_match_a_plain_file() {
    for seed in seeds(2) {
        let (env, mut random) = (TestEnv::new(), fastrand::Rng::with_seed(seed));
        let len = 2 * MIB + random.u64(0..PAGE);
        write_at(&env.join("disk"), MIB, &noise(seed, len - MIB));
        commit_vm(&env);
        let ws = lazy_checkout(&env, "vm", "ws");
        let plain = File::options().read(true).write(true).open(env.join("disk")).unwrap();
        let files = [open_disk(&ws), plain];
        for step in 0..400 {
            let grain = [1, PAGE][random.usize(0..2)];
            let start = random.u64(0..len) / grain * grain;
            let size = random.u64(1..100_000).next_multiple_of(grain).min(len - start);
            match random.u32(0..40) {
                0..15 => {
                    let bytes = noise(random.u64(..), size);
                    files.iter().for_each(|file| file.write_all_at(&bytes, start).unwrap());
                }
                15..22 => {
                    let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
                    files.iter().for_each(|file| fallocate(file, punch, start, size).unwrap());
                }
                22 => files[0].sync_all().unwrap(),
                23 => {
                    let stored = stored_disk(&ws, &ws.commit("sealed"));
                    assert!(stored == fs::read(env.join("disk")).unwrap(), "step {step}");
                    assert!(is_clean(&ws));
                }
                _ => {
                    rustix::fs::fadvise(&files[0], 0, None, rustix::fs::Advice::DontNeed).unwrap();
                    let read = |name| read_at(&env.join(name), start, size);
                    assert!(read("ws/disks/root") == read("disk"), "step {step}");
                }
            }
        }
        assert_same_bytes(&ws.join("disks/root"), &env.join("disk"));
    }
}

#[test]
#[ignore = "needs root"]
fn a_commit_is_one_instant_while_writes_go_on() {
    const PAGES: u64 = 256;
    let env = TestEnv::new();
    env.write("disk", vec![0; (PAGES * PAGE) as usize]);
    commit_vm(&env);
    let ws = lazy_checkout(&env, "vm", "ws");
    let (disk, done) = (open_disk(&ws), AtomicBool::new(false));
    let commits = std::thread::scope(|scope| {
        scope.spawn(|| {
            for count in (1u64..).take_while(|_| !done.load(Relaxed)) {
                disk.write_all_at(&count.to_le_bytes(), count % PAGES * PAGE).unwrap();
            }
        });
        let commits = [(); 5].map(|()| ws.sbx("commit -q").run());
        done.store(true, Relaxed);
        commits
    });
    let mut newest = 0;
    for commit in commits {
        let bytes = stored_disk(&ws, commit.expect(0).text().trim());
        let number = |page: &[u8]| u64::from_le_bytes(*page.first_chunk().unwrap());
        let counts: Vec<_> = bytes.chunks(PAGE as usize).map(number).collect();
        newest = *counts.iter().max().unwrap();
        assert!(counts.iter().all(|count| newest - count < PAGES), "torn: {counts:?}");
    }
    assert!(newest > PAGES);
}

#[test]
#[ignore = "needs root"]
fn forks_share_their_memory_and_not_their_disks() {
    let env = TestEnv::new();
    env.write("disk", noise(1, MIB));
    commit_vm(&env);
    env.sbx("fork main --repo vm -n 2 --lazy --to forks").ok();
    let (one, two) = (env.dir("forks/1"), env.dir("forks/2"));
    let identity = |fork: &Dir| (fork.metadata("memory").dev(), fork.metadata("memory").ino());
    assert_eq!(identity(&one), identity(&two));
    assert_same_bytes(&one.join("memory"), &env.join("memory"));
    assert_eq!(one.read("vmstate"), "devices");
    assert!(fs::write(one.join("memory"), "x").is_err());
    assert!(open_disk(&one).set_len(0).is_err() && open_disk(&one).write_at(b"x", MIB).is_err());

    write_at(&one.join("disks/root"), 5, b"mine");
    assert_same_bytes(&two.join("disks/root"), &env.join("disk"));
    assert!(!is_clean(&one) && is_clean(&two));
    let saved = env.sbx("unmount forks/1 -q").line();
    assert_eq!(&stored_disk(&env, &saved)[5..9], b"mine");
    env.sbx("workspace rm forks/2").ok();
    assert_eq!(env.sh("ls forks"), "");
    assert_nothing_left(&env);
}

#[test]
#[ignore = "needs root"]
fn rollback_checkout_and_undo_move_memory_and_disks_together() {
    let env = TestEnv::new();
    env.write("disk", noise(1, MIB));
    commit_vm(&env);
    let ws = lazy_checkout(&env, "vm", "ws");
    write_at(&ws.join("disks/root"), 0, b"unsaved");
    ws.sbx("rollback").ok();
    assert_same_bytes(&ws.join("disks/root"), &env.join("disk"));
    ws.sbx("undo").ok();
    assert_eq!(read_at(&ws.join("disks/root"), 0, 7), b"unsaved");

    env.write("files/note", "beside the VM");
    env.write("memory", noise(9, MIB));
    env.sbx("commit --repo vm --branch main --memory memory --vmstate vmstate --dir files")
        .args(["--drop-disk", "root", "--disk", "data=disk"])
        .ok();
    ws.sbx("checkout main").fails(exit::REFUSED);
    ws.sbx("checkout main --save").ok();
    assert_same_bytes(&ws.join("memory"), &env.join("memory"));
    assert_eq!(ws.sh("ls disks; cat files/note"), "data\nbeside the VM");
    assert!(is_clean(&ws));

    env.sbx("commit --repo vm --branch plain --dir files").ok();
    assert_contains(&ws.sbx("checkout plain").fails(exit::REFUSED), "not a VM");
}

#[test]
#[ignore = "needs root"]
fn newer_disks_are_never_offered_for_resuming_with_older_memory() {
    let env = TestEnv::new();
    env.sh("echo memory > memory; echo disk > disk; echo devices > vmstate
            sbx commit --repo vm --branch main --memory memory --vmstate vmstate \
              --disk root=disk --machine '{\"vcpus\": 7}'");
    let ws = lazy_checkout(&env, "vm", "ws");
    ws.sbx("commit --allow-empty").ok();
    assert_contains(&ws.sbx("show --json").ok(), "vcpus");
    write_at(&ws.join("disks/root"), 0, b"new");
    assert_contains(&ws.sbx("commit").run().expect(0).stderr, "cannot be resumed");
    assert_lacks(&ws.sbx("show --json").ok(), "vcpus");
}

#[test]
#[ignore = "needs root"]
fn a_rollback_refuses_while_a_disk_that_would_go_is_open_for_writing() {
    let env = TestEnv::new();
    env.write("disk", noise(1, MIB));
    commit_vm(&env);
    let ws = lazy_checkout(&env, "vm", "ws");
    let disk = open_disk(&ws);
    disk.write_all_at(b"unsaved", 0).unwrap();
    assert_contains(&ws.sbx("rollback").fails(exit::REFUSED), &std::process::id().to_string());
    disk.write_all_at(b"goes on", 0).unwrap();
    drop(disk);
    ws.sbx("rollback").ok();
    assert_same_bytes(&ws.join("disks/root"), &env.join("disk"));
}

#[test]
#[ignore = "needs root"]
fn a_disk_that_is_saved_does_not_rely_on_a_damaged_copy() {
    for command in ["rollback", "workspace rm ."] {
        let (env, unsaved) = (TestEnv::new(), noise(2, MIB));
        env.write("disk", &unsaved);
        env.sh("echo state >vmstate; sbx commit --repo other --memory disk --vmstate vmstate");
        let pack = env.store().join("packs/0000000001.pack");
        write_at(&pack, MIB / 2, &[!read_at(&pack, MIB / 2, 1)[0]]);
        env.write("disk", noise(1, MIB));
        commit_vm(&env);
        let ws = lazy_checkout(&env, "vm", "ws");
        write_at(&ws.join("disks/root"), 0, &unsaved);
        env.sbx("-C ws").args(command.split(' ')).ok();
        let saved = env.sbx("log --repo vm --saved -q").line();
        assert!(stored_disk(&env, &saved) == unsaved, "after {command}");
    }
}
