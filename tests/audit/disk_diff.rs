//! `diff` and `log -- PATH` inside a disk.

use fastrand::Rng;

use crate::common::{MIB, TestEnv, Workspace, assert_contains, noise, seeds, write_at};
use crate::guest::Guest;

/// Commits the disk, and its files as `debugfs` dumps them into a plain workspace.
fn commit_both(guest: &Guest, plain: &Workspace) {
    guest.commit();
    guest.dump(&plain.dir("disks/root"));
    plain.sbx("commit --allow-empty").ok();
}

/// Returns the patch, in which the two agree.
#[track_caller]
fn assert_same_diff(guest: &Guest, plain: &Workspace, range: &str) -> String {
    let found = guest.sbx(&format!("diff {range}")).ok();
    let files = found.lines().filter(|line| !line.starts_with("# disks/root: "));
    let wanted = plain.sbx(&format!("diff {range}")).ok();
    assert_eq!(Vec::from_iter(files), Vec::from_iter(wanted.lines()), "diff {range}");
    wanted
}

fn edit_at_random(guest: &Guest, plain: &Workspace, rng: &mut Rng) {
    let mut pick = |test: &str| {
        let found = plain.dir("disks/root").sh(&format!("find . {test} -printf '/%P\\n' | sort"));
        rng.choice(Vec::from_iter(found.lines())).unwrap().to_owned()
    };
    let (dir, file) = (pick("-type d"), pick("-type f -size +0"));
    let name = rng.u32(..);
    guest.write("text", format!("{name}\n").repeat(rng.usize(1..500)));
    let commands = match rng.u8(..7) {
        0 => format!("cd {dir}\nwrite text {name}"),
        1 => format!("cd {dir}\nmkdir {name}\ncd {name}\nwrite text inner\nsymlink link inner"),
        2 => format!("rm {file}\ncd {dir}\nwrite text {name}"),
        3 => format!("sif {file} mode 0100{}", ["755", "600"][rng.usize(..2)]),
        4 => format!("sif {file} size {}", rng.u8(1..9)),
        5 => format!("cd {dir}\nln {file} {name}\nunlink {file}"),
        // No inode tells of this one.
        _ => format!("zap_block -f {file} -l 1 -p {} 0", rng.u8(b'a'..=b'z')),
    };
    println!("{commands}");
    guest.edit(&commands);
}

#[test]
fn random_edits_diff_as_their_dumps_do() {
    let layouts = ["-t ext4 -b 4096", "-t ext2 -b 1024", "-t ext4 -b 1024 -C 8192 -O bigalloc"];
    let fill =
        "for d in a a/b a/b/c d; do mkdir $d; for f in 1 2 3; do seq $f 400 > $d/$f; done; done
                ln a/b/c/1 d/twin; ln a/1 a/b/twin";
    for seed in seeds(3) {
        let (env, mut rng) = (TestEnv::new(), Rng::with_seed(seed));
        let guest = Guest::new(&env, layouts[seed as usize % layouts.len()], fill);
        let plain = env.workspace("plain");
        commit_both(&guest, &plain);
        for _ in 0..8 {
            edit_at_random(&guest, &plain, &mut rng);
            commit_both(&guest, &plain);
            assert_same_diff(&guest, &plain, "main~1 main");
        }
        assert_contains(&assert_same_diff(&guest, &plain, "main~8 main"), "diff --git");
        assert_same_diff(&guest, &plain, "main main~8");
        assert_same_diff(
            &guest,
            &plain,
            "main~8 main -- disks/root/a/b disks/root/a disks/root/d/1",
        );
    }
}

#[test]
fn a_file_overwritten_in_place_is_found_under_all_its_names() {
    let env = TestEnv::new();
    let fill =
        "mkdir -p a/b z/y; touch a/b/{1..300}; echo old > a/b/f; ln a/b/f z/y/g; echo x > z/h";
    let guest = Guest::new(&env, "-t ext4", fill);
    guest.commit();
    guest.edit("zap_block -f a/b/f -l 1 -p 99 0");
    guest.commit();
    let names = guest.sbx("diff -q main~1 main").ok();
    assert_eq!(names, "disks/root\ndisks/root/a/b/f\ndisks/root/z/y/g\n");
    let patch = guest.sbx("diff main~1 main -- disks/root/z").ok();
    assert!(patch.starts_with("diff --git a/disks/root/z/y/g") && patch.ends_with("-old\n+cld\n"));
}

#[test]
fn a_reformatted_disk_is_compared_by_content() {
    let env = TestEnv::new();
    let guest = Guest::new(&env, "-t ext4 -b 4096", "seq 9000 > same; echo 1 > other");
    guest.commit();
    guest.sh("echo 2 > files/other; mke2fs -qF -t ext3 -b 1024 -d files disk.img");
    guest.commit();
    assert_eq!(guest.sbx("diff -q main~1 main").ok(), "disks/root\ndisks/root/other\n");
}

#[test]
fn an_unknown_filesystem_falls_back_to_pages() {
    let env = TestEnv::new();
    let guest = Guest::new(&env, "-t ext4", "true");
    for seed in 0..2 {
        write_at(&guest.join("disk.img"), 0, &noise(seed, MIB));
        guest.commit();
    }
    let diff = guest.sbx("diff main~1 main").run().expect(0);
    assert_contains(&diff.text(), "# disks/root: 256 of 8192 pages changed");
    assert_eq!((diff.text().lines().count(), diff.stderr.as_str()), (1, ""));
}

#[test]
fn log_and_blame_follow_a_guest_file() {
    let env = TestEnv::new();
    let guest = Guest::new(&env, "-t ext4", "mkdir etc; echo root > etc/passwd");
    let first = guest.commit();
    guest.write("passwd", "root\nmallory\n");
    guest.edit("cd etc\nwrite passwd other");
    let second = guest.commit();
    guest.edit("cd etc\nrm passwd\nwrite passwd passwd");
    let third = guest.commit();
    guest.edit("sif etc/passwd mtime 1");
    guest.commit();
    let log = |path: &str| guest.sbx(&format!("log -q -- disks/root/{path}")).ok();
    assert_eq!(log("etc/passwd"), format!("{third}\n{first}\n"));
    assert_eq!(log("etc"), format!("{third}\n{second}\n{first}\n"));
    assert_eq!(log("absent"), "");
    assert_eq!(guest.sbx("blame -q disks/root/etc/passwd").ok(), format!("{first}\n{third}\n"));
}

mod root {
    use super::*;
    use crate::common::Mount;

    #[test]
    #[ignore = "needs root, for a loop mount"]
    fn a_disk_that_the_kernel_has_mounted() {
        for options in ["-t ext4 -b 4096", "-t ext4 -b 1024 -O inline_data", "-t ext3 -b 4096"] {
            let env = TestEnv::new();
            let options = format!("{options} -E lazy_itable_init=0");
            let guest = Guest::new(&env, &options, "mkdir -p a/b; seq 5000 > a/b/f; seq 9 > g");
            let plain = env.workspace("plain");
            let mount = Mount::new(&guest, "mnt", "mount -o loop,noatime,commit=600 disk.img");
            let commit = || {
                guest.commit();
                let copy =
                    format!("rm -rf disks; mkdir disks; cp -a {:?} disks/root", mount.path());
                plain.sh(&copy);
                plain.commit("copy");
            };
            commit();
            for step in [
                "mkdir many; for n in $(seq 200); do echo $n > many/file-number-$n; done; ln g a/h",
                "echo more >> a/h; rm many/*1; mv a/b many/moved",
                "echo over | dd of=many/moved/f conv=notrunc status=none; chmod 700 many",
                "mv many/moved a/back; rm -r many; mkdir -p c/d; seq 3000 > c/d/e; rm g a/h; mkdir g",
            ] {
                // This commits the journal, but leaves the metadata itself unwritten.
                mount.sh(&format!("{step}; find . -type f -exec sync {{}} +; sync ."));
                commit();
                assert_contains(&assert_same_diff(&guest, &plain, "main~1 main"), "diff --git");
            }
            assert_eq!(guest.sbx("cat main:disks/root/c/d/e").ok(), mount.read("c/d/e"));
            assert_same_diff(&guest, &plain, "main main~4");
        }
    }
}
