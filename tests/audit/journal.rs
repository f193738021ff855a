//! Disks that were committed while mounted.

use fastrand::Rng;

use crate::common::{TestEnv, assert_contains, noise, read_at, seeds, write_at};
use crate::guest::Guest;

const BLOCK: u64 = 1024;
const JOURNAL_MAGIC: [u8; 4] = [0xc0, 0x3b, 0x39, 0x98];

/// A disk with one file, and that file's blocks.
fn prepare(env: &TestEnv, features: &str) -> (Guest, Vec<u64>) {
    let guest =
        Guest::new(env, &format!("-t ext4 -b 1024 -J size=1 -O {features}"), "seq 2000 > f");
    let blocks = (0..6).map(|logical| guest.block_of("f", logical)).collect();
    (guest, blocks)
}

/// Logs new contents and revokes for some of `blocks`, and leaves the last transaction open.
fn log_transactions(guest: &Guest, blocks: &[u64], open: &str, rng: &mut Rng) {
    let mut commands = format!("{open}\n");
    for number in 0..8 {
        let (block, other) = (blocks[rng.usize(..3)], blocks[rng.usize(3..6)]);
        let mut data = noise(rng.u64(..), 2 * BLOCK);
        if rng.bool() {
            data[..4].copy_from_slice(&JOURNAL_MAGIC);
        }
        guest.write(format!("data{number}"), data);
        commands += &match number {
            7 => format!("jw -b {block},{other} -c data7\n"),
            2 | 5 => format!("jw -r {block}\n"),
            _ => format!("jw -b {block},{other} data{number}\n"),
        };
    }
    guest.edit(&(commands + "jc"));
}

#[test]
fn replay_agrees_with_e2fsck() {
    let kinds = [
        ("metadata_csum,64bit", "jo -c -v 3"),
        ("metadata_csum,^64bit", "jo -c -v 2"),
        ("metadata_csum,64bit", "jo -c -v 2"),
        ("^metadata_csum,64bit", "jo"),
        ("^metadata_csum,^64bit", "jo"),
    ];
    for seed in seeds(5) {
        let (env, (features, open)) = (TestEnv::new(), kinds[seed as usize % kinds.len()]);
        let (guest, blocks) = prepare(&env, features);
        log_transactions(&guest, &blocks, open, &mut Rng::with_seed(seed));
        guest.commit();
        guest.assert_matches_dump();
        let read = guest.sbx("cat main:disks/root/f").run().expect(0);
        assert_ne!(read.stdout, guest.read("files/f").as_bytes());
        assert_contains(&read.stderr, "page cache");
    }
}

#[test]
fn the_log_wraps_around() {
    let env = TestEnv::new();
    let (guest, blocks) = prepare(&env, "^metadata_csum");
    log_transactions(&guest, &blocks, "jo", &mut Rng::with_seed(1));
    guest.commit();
    // Turn the ring, so that its end falls between a descriptor's two blocks.
    let (image, start) = (guest.join("disk.img"), guest.block_of("<8>", 0));
    assert_eq!(guest.block_of("<8>", 1023), start + 1023);
    let mut ring = read_at(&image, (start + 1) * BLOCK, 1023 * BLOCK);
    ring.rotate_left(6 * BLOCK as usize);
    write_at(&image, (start + 1) * BLOCK, &ring);
    write_at(&image, start * BLOCK + 0x1c, &1018u32.to_be_bytes());
    guest.commit();
    guest.assert_matches_dump();
    assert_eq!(guest.sbx("diff -q main~1 main").ok(), "disks/root\n");
}

#[test]
fn a_change_that_is_only_in_the_journal_is_in_the_diff() {
    let env = TestEnv::new();
    let (guest, blocks) = prepare(&env, "metadata_csum");
    guest.commit();
    guest.write("data", noise(1, BLOCK));
    guest.edit(&format!("jo -c\njw -b {} data\njc", blocks[2]));
    guest.commit();
    for range in ["main~1 main", "main main~1"] {
        assert_eq!(guest.sbx(&format!("diff -q {range}")).ok(), "disks/root\ndisks/root/f\n");
    }
}

mod root {
    use super::*;
    use crate::common::Mount;

    #[test]
    #[ignore = "needs root, for a loop mount"]
    fn fast_commits_give_what_the_kernel_shows() {
        let env = TestEnv::new();
        let fill = "mkdir d; seq 9000 > grows; seq 9000 > shrinks; echo 1 > goes; echo 2 > moves";
        let guest = Guest::new(&env, "-t ext4 -b 4096 -O fast_commit -E lazy_itable_init=0", fill);
        let mount = Mount::new(&guest, "mnt", "mount -o loop,noatime,commit=600 disk.img");
        // The first commit after a mount is always a full one.
        mount.sh("echo 0 > first; sync first");
        guest.commit();
        mount.sh(
            "seq 5000 >> grows; truncate -s 9000 shrinks; rm goes; mv moves d/moved; ln first d/twin
             mkdir new; seq 7000 > new/f; sync new/f grows
             fallocate -p -o 8192 -l 4096 grows; chmod 600 first; sync grows",
        );
        guest.commit();
        let log = guest.sh("debugfs -c -R logdump disk.img");
        assert_contains(&log, "ADD_RANGE");
        assert_contains(&log, "DEL_RANGE");
        let names = mount.sh("find . -mindepth 1 -printf '%P\\n' | LC_ALL=C sort");
        assert_eq!(Vec::from_iter(guest.entries().keys()), Vec::from_iter(names.lines()));
        for file in mount.sh("find . -type f").lines() {
            assert_eq!(guest.sbx(&format!("cat main:disks/root/{file}")).ok(), mount.read(file));
        }
        assert_eq!(
            guest.sbx("diff -q main~1 main").ok().replace("disks/root/", "").replace('\n', " "),
            "disks/root d/moved d/twin first goes grows moves new/ new/f shrinks "
        );
    }
}
