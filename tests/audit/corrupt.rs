//! Filesystems that are broken get an error, and never a crash or a hang.

use fastrand::Rng;

use crate::common::{TestEnv, assert_contains, exit, read_at, seeds, write_at};
use crate::guest::Guest;

const FILES: &str = "mkdir -p a/b c; seq 9000 > a/f; ln -s f a/link
    for n in $(seq 0 9); do echo $n | dd of=a/holes bs=1k seek=$((n * 8)) status=none; done";

#[test]
fn each_kind_of_damage_is_named() {
    let env = TestEnv::new();
    let guest = Guest::new(&env, "-t ext4 -b 1024", FILES);
    let sound = guest.commit();
    guest.sh("cp disk.img sound.img");
    let shared = format!("sif c block[5] {}", guest.block_of("a/b", 0));
    for (damage, command, problem) in [
        ("ln a a/b/loop", "ls -r main:disks/root", "form a loop"),
        ("ln / c/up", "ls -r main:disks/root", "form a loop"),
        ("ln a/b a/twice", "ls -r main:disks/root", "form a loop"),
        ("zap_block -f a -o 500 -l 1 -p 7 0", "ls main:disks/root/a", "fails its checksum"),
        ("zap_block -f a 0", "ls main:disks/root/a", "a directory is malformed"),
        (&shared, "ls -r main:disks/root", "corrupt"),
        ("sif a/f block[5] 0xfffffff", "cat main:disks/root/a/f", "out of range"),
        ("sif a/f block[1] 0x90004", "cat main:disks/root/a/f", "extent tree is malformed"),
        ("sif a/f size 0x7fffffffffffffff", "cat main:disks/root/a/f", "inode is malformed"),
        ("sif a/link size 0x10000000", "ls main:disks/root/a", "too long"),
        ("sif a/f flags 0x80800", "cat main:disks/root/a/f", "encryption"),
        ("ssv blocks_count 0xfffffff", "ls main:disks/root", "larger than its disk"),
        ("ssv inodes_per_group 0", "ls main:disks/root", "geometry"),
        ("feature compression", "ls main:disks/root", "cannot read"),
    ] {
        println!("{damage}");
        guest.sh("cp sound.img disk.img");
        guest.edit(damage);
        guest.commit();
        assert_contains(&guest.sbx(command).fails(exit::FAILED), problem);
        assert_contains(&guest.sbx(&format!("diff {sound} main")).ok(), "pages changed");
    }
    let diff = guest.sbx(&format!("diff {sound} main")).run();
    assert_contains(&diff.stderr, "disks/root is compared by pages only");
    guest.sbx(&format!("diff {sound} main -- disks/root/a")).fails(exit::FAILED);
}

#[test]
fn endless_nesting_is_refused() {
    let env = TestEnv::new();
    let guest = Guest::new(&env, "-t ext4", "true");
    guest.commit();
    guest.edit(&format!("mkdir {name}\ncd {name}\n", name = "n".repeat(250)).repeat(70));
    guest.commit();
    for command in ["ls -r main:disks/root", "diff main~1 main -- disks/root/"] {
        assert_contains(&guest.sbx(command).run().stderr, "limit of 16384 bytes in one path");
    }
}

#[test]
fn random_damage_to_metadata_never_crashes() {
    for seed in seeds(2) {
        let (env, mut rng) = (TestEnv::new(), Rng::with_seed(seed));
        // Without checksums, the damage reaches the parsers.
        let layout = ["-t ext4 -O ^metadata_csum,inline_data", "-t ext3"][seed as usize % 2];
        let guest = Guest::new(&env, &format!("{layout} -b 1024 -N 32"), FILES);
        guest.write("data", [7; 1024]);
        guest
            .edit(&format!("ea_set a/f user.k v\njo\njw -b {} data\njc", guest.block_of("a/f", 0)));
        let (sound, image) = (guest.commit(), guest.join("disk.img"));
        guest.sh("cp disk.img sound.img; e2image -r disk.img metadata.img");
        let metadata = read_at(&guest.join("metadata.img"), 0, 32 << 20);
        let is_used = |block: &(usize, &[u8])| block.1 != [0; 1024] && !block.1.contains(&0xff);
        let blocks = metadata.chunks(1024).enumerate().filter(is_used);
        let blocks = Vec::from_iter(blocks.take(300).map(|(block, bytes)| {
            let used = (0..1024).filter(|at| bytes[*at] != 0);
            Vec::from_iter(used.map(|at| (block * 1024 + at) as u64).take(200))
        }));
        let mut failures = 0;
        for _ in 0..20 {
            guest.sh("cp sound.img disk.img");
            for places in &blocks {
                if rng.u8(..3) == 0 {
                    let at = places[rng.usize(..places.len())] + rng.u64(..4);
                    write_at(&image, at, &[[0, 0xff, rng.u8(..)][rng.usize(..3)]]);
                }
            }
            guest.commit();
            for command in ["ls -r main:disks/root", &format!("diff {sound} main")] {
                let outcome = guest.sbx(command).run();
                assert!(matches!(outcome.status.code(), Some(0 | 1 | 4)), "{}", outcome.stderr);
                assert!(!outcome.stderr.contains("panicked"), "{}", outcome.stderr);
                failures += usize::from(outcome.status.code() != Some(0));
            }
        }
        assert!(failures > 0);
    }
}
