//! Firecracker's snapshot files, Full and Diff, and disks.

use std::fs;

use fastrand::Rng;

use crate::ask::{Ask, each, let_timestamps_age, number};
use crate::common::{
    Call, Dir, GIB, MIB, PAGE, TestEnv, assert_contains, assert_same_bytes, disk_usage, exit,
    noise, seeds, write_at,
};

/// A VM's files in a directory of their own.
pub struct Vm(pub Dir);

impl Vm {
    const FILES: [(&str, &str); 4] = [
        ("memory", "mem"),
        ("vmstate", "state"),
        ("disks/root", "root.img"),
        ("disks/data", "data.img"),
    ];

    /// Sparse files with `bytes` of data each, which differs for each seed.
    pub fn new(env: &TestEnv, seed: u64, bytes: u64) -> Self {
        let dir = env.mkdir(format!("vm{seed}"));
        dir.sh("truncate -s 64M mem root.img; truncate -s 33554944 data.img");
        dir.write("state", noise(seed, 5000));
        for (n, name) in (1..).zip(["mem", "root.img", "data.img"]) {
            write_at(&dir.join(name), n * MIB, &noise(seed * 10 + n, bytes));
        }
        Self(dir)
    }

    /// A commit of the device state and whatever `args` adds.
    pub fn commit_part(&self, args: &str) -> Call {
        let common = "commit --repo vm --branch main --vmstate state";
        self.0.sbx(&format!("{common} {args}"))
    }

    pub fn commit(&self, memory: &str) -> Call {
        self.commit_part(&format!("{memory} --disk root=root.img --disk data=data.img"))
    }

    #[track_caller]
    pub fn assert_is(&self, rev: &str) -> Dir {
        let out = self.0.fresh(&format!("{rev} --repo vm"));
        for (stored, source) in Self::FILES {
            assert_same_bytes(&out.join(stored), &self.0.join(source));
        }
        out
    }

    /// Changes pages of the memory, and writes the Diff that says so.
    pub fn dirty(&self, pages: &[(u64, Vec<u8>)]) {
        self.0.sh("rm -f diff; truncate -r mem diff");
        for (offset, bytes) in pages {
            write_at(&self.0.join("mem"), *offset, bytes);
            write_at(&self.0.join("diff"), *offset, bytes);
        }
    }
}

#[test]
fn a_snapshot_comes_back_whole_and_sparse() {
    let env = TestEnv::new();
    let vm = Vm::new(&env, 1, MIB);
    write_at(&vm.0.join("mem"), 8 * MIB, &vec![0; 16 * MIB as usize]);
    write_at(&vm.0.join("data.img"), 32 * MIB + 500, b"last sector!");
    vm.0.write("shared/notes", "host file");
    vm.commit(r#"--memory mem --dir shared --machine {"firecracker_version":"1.13.0"}"#).ok();

    let out = vm.assert_is("main");
    assert_eq!(out.read("files/notes"), "host file");
    assert!(disk_usage(out.path()) < 4 * MIB);
    assert_eq!(each(&out.sbx("ls HEAD:disks").json()["entries"], "kind"), ["image"; 2]);
    assert_contains(&out.sbx("show").json()["commit"]["machine"].to_string(), "1.13.0");
}

#[test]
fn a_checked_out_image_stays_an_image_and_rolls_back() {
    let env = TestEnv::new();
    let vm = Vm::new(&env, 1, MIB);
    vm.commit("--memory mem").ok();
    let out = vm.assert_is("main");
    assert!(out.is_clean());
    write_at(&out.join("disks/root"), 2 * MIB - 1, b"two pages");
    write_at(&out.join("disks/root"), 40 * MIB, b"and a third");
    out.sbx("commit").ok();

    let change = &out.sbx("diff HEAD~1 HEAD").json()["changes"][0];
    assert_eq!(change["new"]["kind"], "image");
    assert_eq!([&change["changed_pages"], &change["total_pages"]], [3, 64 * MIB / PAGE]);
    out.sbx("rollback HEAD~1").ok();
    assert_same_bytes(&out.join("disks/root"), &vm.0.join("root.img"));
    assert!(disk_usage(&out.join("disks/root")) < 2 * MIB);
}

#[test]
fn a_page_in_memory_and_on_disk_is_stored_once() {
    let env = TestEnv::new();
    let vm = Vm::new(&env, 1, PAGE);
    let data = noise(7, 4 * MIB);
    write_at(&vm.0.join("root.img"), 8 * MIB, &data);
    for (n, page) in (0..).zip(data.chunks(PAGE as usize).rev()) {
        write_at(&vm.0.join("mem"), 8 * MIB + 3 * n * PAGE, page);
    }
    let stats = &vm.commit("--memory mem").json()["stats"];
    assert!((4 * MIB..5 * MIB).contains(&number(&stats["stored_bytes"])), "{stats}");
}

#[test]
fn an_untouched_disk_is_not_read_again_but_any_write_is_noticed() {
    let env = TestEnv::new();
    let vm = Vm::new(&env, 1, MIB);
    let read_bytes = || number(&vm.commit("--memory mem").json()["stats"]["read_bytes"]);
    let_timestamps_age();
    assert_eq!(read_bytes() / MIB, 3);
    assert_eq!(read_bytes() / MIB, 1);

    let disk = fs::File::options().write(true).open(vm.0.join("root.img")).unwrap();
    let mtime = disk.metadata().unwrap().modified().unwrap();
    write_at(&vm.0.join("root.img"), 2 * MIB, b"same size, same mtime");
    disk.set_modified(mtime).unwrap();
    let_timestamps_age();
    assert_eq!(read_bytes() / MIB, 2);
    vm.assert_is("main");

    // The parent's disk is now another than the one that the file was last seen to hold.
    vm.0.sbx("rollback main~1 --repo vm --branch main").ok();
    assert_eq!(read_bytes() / MIB, 2);
    vm.assert_is("main");
}

#[test]
fn a_missing_disk_moves_nothing_unless_it_is_dropped() {
    let env = TestEnv::new();
    let (old, new) = (Vm::new(&env, 1, MIB), Vm::new(&env, 2, MIB));
    old.commit("--memory mem").ok();
    let partial = |more| new.commit_part(&format!("--memory mem --disk root=root.img {more}"));
    assert_contains(&partial("").fails(exit::REFUSED), "--drop-disk");
    assert_contains(&partial("--disk data=absent").fails(exit::NOT_FOUND), "absent");
    for bad in ["--disk root=data.img", "--disk ../up=data.img", "--drop-disk data --machine {"] {
        partial(bad).fails(exit::USAGE);
    }
    old.assert_is("main");

    partial("--drop-disk data").ok();
    assert_eq!(env.sbx("ls --repo vm main:disks").ok(), "root\n");
}

#[test]
fn a_diff_that_does_not_fit_its_parent_is_refused() {
    let env = TestEnv::new();
    let vm = Vm::new(&env, 1, MIB);
    let first = vm.commit("--memory mem -q").line();
    vm.dirty(&[(0, noise(1, PAGE))]);
    let second = vm.commit("--memory-diff diff --expect main -q").line();

    assert_contains(&vm.commit("--memory-diff diff").fails(exit::USAGE), "--expect");
    vm.commit(&format!("--memory-diff diff --expect {first}")).fails(exit::REFUSED);
    vm.0.sh("truncate -s 128M diff");
    vm.commit("--memory-diff diff --expect main").fails(exit::REFUSED);
    assert_eq!(env.id_of("main --repo vm"), second);
    vm.assert_is("main");
}

#[test]
fn diff_pages_land_at_high_offsets_and_written_zeros_count() {
    let env = TestEnv::new();
    let vm = Vm::new(&env, 1, PAGE);
    vm.0.sh("truncate -s 5G mem");
    for offset in [3 * GIB, 4 * GIB, 5 * GIB - 4 * PAGE] {
        write_at(&vm.0.join("mem"), offset - 4 * PAGE, &noise(offset, 8 * PAGE));
    }
    vm.commit("--memory mem").ok();
    vm.dirty(&[
        (3 * GIB - PAGE, noise(1, 2 * PAGE)),
        (4 * GIB - PAGE, noise(2, 2 * PAGE)),
        (4 * GIB + 2 * PAGE, vec![0; PAGE as usize]),
    ]);
    vm.commit("--memory-diff diff --expect main").ok();
    vm.assert_is("main");
}

#[test]
fn random_diffs_give_the_same_image_and_id_as_full_snapshots() {
    for seed in seeds(2) {
        let (env, mut rng) = (TestEnv::new(), Rng::with_seed(seed));
        let vm = Vm::new(&env, 1, MIB);
        vm.commit("--memory mem").ok();
        for round in 0..6 {
            let memory = fs::read(vm.0.join("mem")).unwrap();
            let pages = Vec::from_iter((0..rng.usize(..12)).map(|_| {
                let (offset, len) = (rng.u64(..1024) * PAGE, rng.u64(1..80) * PAGE);
                let mut bytes = memory[offset as usize..][..len as usize].to_vec();
                match rng.u8(..3) {
                    0 => bytes.fill(0),
                    1 => bytes.iter_mut().step_by(1000).for_each(|byte| *byte ^= 1),
                    _ => bytes = noise(rng.u64(..3), len),
                }
                (offset, bytes)
            }));
            vm.dirty(&pages);
            vm.commit("--memory-diff diff --expect main").ok();
            vm.assert_is("main");

            let full = format!("commit --repo full{round} --memory mem --vmstate state");
            vm.0.sbx(&full).ok();
            let [from_diffs, from_full] = ["vm".into(), format!("full{round}")].map(|repo| {
                let listing = env.sbx("ls main:memory --repo").arg(repo).json();
                each(&listing["entries"], "id")
            });
            assert_eq!(from_diffs, from_full);
        }
    }
}
