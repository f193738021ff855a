//! `ls` and `cat` inside a disk.

use serde_json::json;

use crate::common::{MIB, TestEnv, assert_contains, assert_lacks, disk_usage, exit};
use crate::guest::Guest;

const FILES: &str = "
    mkdir -p etc/deep/er many empty
    echo root:x:0 > etc/passwd; chmod 640 etc/passwd; ln etc/passwd etc/deep/twin
    seq 30 > 'etc/deep/er/é ü'; seq 700000 > big
    for n in $(seq 0 29); do echo $n | dd of=holes bs=1k seek=$((n * 320)) status=none; done
    ln -s etc/passwd short; ln -s $(printf 'long/%.0s' $(seq 20)) long
    touch many/a-rather-long-name-{1..300}";

#[test]
fn every_layout_reads_as_debugfs_reads_it() {
    for options in [
        "-t ext4 -b 4096",
        "-t ext4 -b 1024 -O ^64bit,^metadata_csum",
        "-t ext4 -b 1024 -g 1024 -N 512 -O meta_bg,^resize_inode,^flex_bg",
        "-t ext4 -b 65536 -N 1024 -O ^has_journal",
        "-t ext4 -b 1024 -C 16384 -O bigalloc,metadata_csum_seed",
        "-t ext4 -b 4096 -O casefold,large_dir,ea_inode,fast_commit",
        "-t ext3 -b 1024",
        "-t ext2 -b 2048 -I 128 -O ^filetype",
    ] {
        println!("{options}");
        let env = TestEnv::new();
        let guest = Guest::new(&env, options, FILES);
        // This turns the large directory into a hashed one.
        guest.sh("e2fsck -fyD disk.img || test $? = 1");
        guest.commit();
        guest.assert_matches_dump();
    }
}

#[test]
fn files_and_directories_may_lie_in_their_inodes() {
    let env = TestEnv::new();
    let fill = "mkdir d; echo hi > d/tiny; seq 35 > d/spills; ln -s $(seq -s/ 28) link";
    let guest = Guest::new(&env, "-t ext4 -O inline_data", fill);
    guest.commit();
    assert_eq!(guest.sbx("ls main:disks/root/d").ok(), "spills\ntiny\n");
    for name in ["d/tiny", "d/spills"] {
        assert_contains(&guest.edit(&format!("stat {name}")), "Size of inline data");
        let read = guest.sbx(&format!("cat main:disks/root/{name}")).ok();
        assert_eq!(read, guest.read(format!("files/{name}")));
    }
    assert_eq!(guest.entries()["link"]["link_target"], guest.sh("seq -s/ 28").trim());
    assert_eq!(guest.entries()["d/spills"]["xattrs"], json!([]));
}

#[test]
fn owners_times_devices_and_xattrs_are_shown() {
    let env = TestEnv::new();
    let guest = Guest::new(&env, "-t ext4 -b 4096 -O ea_inode", "echo hi > f; mkfifo pipe");
    guest.write("medium", "m".repeat(1000));
    guest.write("large", "l".repeat(4096));
    guest.edit(
        "sif f uid 100000\nsif f gid 70001\nsif f mode 0104711\nsif f mtime 0x10\n\
         sif f mtime_extra 493\nea_set f user.small v\nea_set -f medium f trusted.medium\n\
         ea_set -f large f user.large\nmknod null c 1 3\nmknod nvme b 259 300",
    );
    guest.commit();
    let entries = guest.entries();
    let fields = ["uid", "gid", "mode", "mtime_seconds", "mtime_nanos", "id"];
    assert_eq!(
        json!(fields.map(|field| &entries["f"][field])),
        json!([100000, 70001, 0o4711, (1u64 << 32) + 16, 123, ""])
    );
    assert_eq!(
        entries["f"]["xattrs"],
        json!([
            {"name": "trusted.medium", "value": "m".repeat(1000)},
            {"name": "user.large", "value": "l".repeat(4096)},
            {"name": "user.small", "value": "v"},
        ])
    );
    let device = |name: &str| ["device_major", "device_minor"].map(|field| &entries[name][field]);
    assert_eq!(json!([device("null"), device("nvme")]), json!([[1, 3], [259, 300]]));
    assert_eq!(entries["pipe"]["kind"], "fifo");
}

#[test]
fn reserved_blocks_and_huge_holes_read_as_zeros() {
    let env = TestEnv::new();
    let guest =
        Guest::new(&env, "-t ext4 -b 4096", "seq 20000 > old; touch new; echo start > huge");
    guest.edit("rm old\nfallocate new 0 19\nsif new size 81920\nsif huge size 0x10000000000");
    guest.commit();
    assert!(guest.sbx("cat main:disks/root/new").bytes() == [0; 81920]);
    assert_eq!(guest.sbx("cat main:disks/root/huge --length 7").bytes(), b"start\n\0");
    assert_eq!(guest.sbx("cat main:disks/root/huge --offset 1099511627774").bytes(), [0, 0]);
}

#[test]
fn a_disk_is_entered_only_when_it_is_named() {
    let env = TestEnv::new();
    let guest = Guest::new(&env, "-t ext4", "mkdir etc; echo hi > etc/motd; ln -s etc link");
    guest.commit();
    assert_lacks(&guest.sbx("ls -r main").ok(), "etc");
    assert_eq!(guest.sbx("ls main:disks/root").ok(), "etc/\nlink\nlost+found/\n");
    assert_eq!(guest.sbx("cat main:disks/root --offset 1080 --length 2").bytes(), [0x53, 0xef]);
    let read = guest.sbx("cat main:/disks/./root/etc/../etc/motd").run().expect(0);
    assert_eq!((read.text().as_str(), read.stderr.as_str()), ("hi\n", ""));
    for missing in ["etc/absent", "etc/motd/below", "link/motd"] {
        guest.sbx(&format!("cat main:disks/root/{missing}")).fails(exit::NOT_FOUND);
    }
    guest.sbx("cat main:disks/root/etc").fails(exit::USAGE);
    assert_eq!(guest.sbx("ls main:memory").ok(), "memory\n");
    assert_contains(
        &guest.sbx("cat main:memory/x").fails(exit::NOT_FOUND),
        "no ext2, ext3 or ext4",
    );
}

#[test]
fn a_directory_comes_out_as_it_went_in() {
    let env = TestEnv::new();
    let fill = "mkdir -p p/d; cd p; seq 50000 > f; ln f d/twin; ln -s ../f d/link; mkfifo pipe
                echo end | dd of=holes bs=1M seek=20 status=none; chmod 750 d
                setfattr -n user.k -v v f; find . -exec touch -hd @1000 {} +";
    let guest = Guest::new(&env, "-t ext4", fill);
    guest.commit();
    let wanted = guest.dir("files/p").snapshot();
    guest.sbx("restore main disks/root/p --to restored").ok();
    guest.dir("restored/p").snapshot().assert_eq(&wanted);
    assert!(disk_usage(&guest.join("restored/p/holes")) < MIB);
}
