//! Disks with a partition table.

use std::fs;

use crate::common::{MIB, TestEnv, assert_contains, exit, write_at};
use crate::guest::Guest;

/// First sectors and lengths: a small filesystem, the guest's own at a start that is no multiple of
/// a page, and a larger partition with none.
const PARTITIONS: [(u64, u64); 3] = [(2048, 4096), (8191, 65536), (81920, 70000)];
const DISK_BYTES: u64 = 80 * MIB;

fn mbr(entries: &[(u8, u64, u64)]) -> Vec<u8> {
    let mut sector = vec![0; 446];
    for &(kind, first, len) in entries {
        sector.extend([0, 0, 0, 0, kind, 0, 0, 0]);
        sector.extend([first, len].map(|number| (number as u32).to_le_bytes()).concat());
    }
    sector.resize(510, 0);
    [sector, vec![0x55, 0xaa]].concat()
}

fn gpt() -> Vec<u8> {
    let mut table = [&mbr(&[(0xee, 1, DISK_BYTES / 512 - 1)])[..], b"EFI PART"].concat();
    table.resize(512 + 72, 0);
    table.extend([&2u64.to_le_bytes()[..], &128u32.to_le_bytes(), &128u32.to_le_bytes()].concat());
    for (at, (first, len)) in PARTITIONS.into_iter().enumerate() {
        // Every other entry is unused.
        table.resize(1024 + 256 * at, 0);
        table.extend(
            [&[1; 32][..], &first.to_le_bytes(), &(first + len - 1).to_le_bytes()].concat(),
        );
    }
    table
}

/// Commits the guest's filesystem as the second partition of a disk that starts with `table`.
fn commit(guest: &Guest, table: &[u8]) {
    guest.write("whole.img", table);
    guest.sh(&format!("truncate -s {DISK_BYTES} whole.img; mke2fs -qF small.img 2M"));
    for (file, (first, _)) in ["small.img", "disk.img"].into_iter().zip(PARTITIONS) {
        write_at(&guest.join("whole.img"), first * 512, &fs::read(guest.join(file)).unwrap());
    }
    guest.sbx("commit --branch main --memory mem --vmstate state --disk root=whole.img").ok();
}

#[test]
fn the_largest_filesystem_is_read_and_compared() {
    for table in [mbr(&PARTITIONS.map(|(first, len)| (0x83, first, len))), gpt()] {
        let env = TestEnv::new();
        let guest = Guest::new(&env, "-t ext4", "mkdir d; seq 9000 | tee d/f same");
        commit(&guest, &table);
        guest.assert_matches_dump();
        guest.edit("zap_block -f d/f -l 1 -p 65 2\nwrite state new");
        commit(&guest, &table);
        guest.assert_matches_dump();
        assert_eq!(
            guest.sbx("diff main~1 main --name-status").ok().replace("disks/root", ""),
            "M\t\nM\t/d/f\nA\t/new\n"
        );
    }
}

#[test]
fn a_table_that_lies_gets_an_error() {
    let env = TestEnv::new();
    let guest = Guest::new(&env, "-t ext4", "true");
    let (first, len) = PARTITIONS[1];
    commit(&guest, &mbr(&[(0x83, first, len / 2)]));
    assert_contains(&guest.sbx("ls main:disks/root").fails(exit::FAILED), "larger than its disk");
    let mut tables = vec![mbr(&[(0x83, first, u32::MAX.into()), (0x83, u32::MAX.into(), len)])];
    for field in [512 + 72..512 + 88, 1024..gpt().len()] {
        tables.push(gpt());
        tables.last_mut().unwrap()[field].fill(0xff);
    }
    for table in tables {
        commit(&guest, &table);
        assert_contains(&guest.sbx("cat main:disks/root/f").fails(exit::NOT_FOUND), "no ext2");
    }
}
