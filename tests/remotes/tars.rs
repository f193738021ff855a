//! Tar, checked against GNU tar in both directions.

use std::fs;
use std::io::Read;

use tar::{Builder, EntryType, Header};

use crate::common::{Dir, MIB, TestEnv, assert_contains, disk_usage, exit};
use crate::place::fill;

const XATTRS: &str = "--xattrs --xattrs-include='*'";

fn imported(env: &TestEnv, file: &str) -> Dir {
    let out = env.spare();
    let id = env.sbx(&format!("import {file} --repo r -q")).line();
    env.sbx(&format!("checkout {id} --repo r --to")).arg(out.path()).ok();
    out
}

/// Each entry is a name, a type, and a link's target or a file's text. Names are not checked.
pub fn crafted(entries: &[(&str, EntryType, &str)]) -> Vec<u8> {
    let mut builder = Builder::new(Vec::new());
    for (name, kind, text) in entries {
        let (mut header, data) = (Header::new_ustar(), if kind.is_file() { *text } else { "" });
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        if !kind.is_file() {
            header.as_old_mut().linkname[..text.len()].copy_from_slice(text.as_bytes());
        }
        header.set_entry_type(*kind);
        header.set_mode(0o755);
        header.set_uid(rustix::process::getuid().as_raw().into());
        header.set_gid(rustix::process::getgid().as_raw().into());
        header.set_mtime(1_700_000_000);
        header.set_size(data.len() as u64);
        header.set_cksum();
        builder.append(&header, data.as_bytes()).unwrap();
    }
    builder.into_inner().unwrap()
}

#[test]
fn gnu_tar_unpacks_an_export_exactly() {
    let env = TestEnv::new();
    let ws = env.workspace("ws");
    fill(&ws);
    ws.commit("all");
    for (name, magic) in
        [("x.tar", &b"Pax"[..]), ("x.TGZ", b"\x1f\x8b"), ("x.tar.zst", b"\x28\xb5")]
    {
        ws.sbx(&format!("export main -o ../{name}")).ok();
        let mut bytes = fs::read(env.join(name)).unwrap();
        assert!(bytes.starts_with(magic) && (bytes.len() as u64) < 2 * MIB, "{name}");
        if name.ends_with("zst") {
            bytes = zstd::decode_all(&bytes[..]).unwrap();
        }
        env.write("unpack-me", bytes);
        let out = env.mkdir(format!("{name}.out"));
        out.sh(&format!("tar {XATTRS} -xpf ../unpack-me"));
        out.snapshot().assert_eq(&ws.snapshot());
        assert!(disk_usage(&out.join("holes")) < MIB);
        imported(&env, name).snapshot().assert_eq(&ws.snapshot());
    }
}

#[test]
fn every_form_that_gnu_tar_writes_is_imported() {
    let env = TestEnv::new();
    let source = env.mkdir("source");
    fill(&source);
    source.sh("for at in $(seq 40); do echo $at | dd of=holes bs=1 seek=${at}00000 conv=notrunc status=none; done");
    for options in
        ["", "-z", "-S --sparse-version=0.0", "-S --sparse-version=0.1", "-S --sparse-version=1.0"]
    {
        source.sh(&format!("tar --format=posix {XATTRS} {options} -cf ../x.tar ."));
        imported(&env, "x.tar").snapshot().assert_eq(&source.snapshot());
    }
    // These forms hold less, so the oracle is what GNU tar makes of them.
    for (at, options) in
        ["--format=gnu", "--format=gnu -S -V label", "--format=oldgnu -S"].iter().enumerate()
    {
        source.sh(&format!("tar {options} -cf ../x.tar ."));
        let theirs = env.mkdir(format!("theirs{at}"));
        theirs.sh("tar -xpf ../x.tar");
        imported(&env, "x.tar").snapshot().assert_eq(&theirs.snapshot());
    }
}

#[test]
fn pipes_work_both_ways_on_one_store() {
    let env = TestEnv::new();
    let ws = env.workspace("ws");
    fill(&ws);
    ws.commit("all");
    ws.sh("set -o pipefail; sbx export -o - --compress zstd | sbx import - --repo copy -m piped --meta k=v");
    assert_eq!(ws.sbx("log --repo copy --where k=v -q").ok().lines().count(), 1);
    assert_eq!(ws.sh("sbx export main:a/b -o - | tar -t"), "./\n./file\n");
    assert_eq!(ws.sh("sbx export main:a/twin -o - | tar -xO"), "one\n");
    ws.sh("sbx import <(sbx export -o -) --repo second");
}

#[test]
fn an_entry_that_leads_out_of_the_tree_is_refused() {
    use EntryType::{Link, Regular, Symlink};
    let env = TestEnv::new();
    let outside = env.mkdir("outside");
    let (dir, file) = (outside.path().to_str().unwrap(), outside.join("file"));
    let cases: [(&[_], _); 7] = [
        (&[("../file", Regular, "x")], "`..`"),
        (&[("a/../../file", Regular, "x")], "`..`"),
        (&[(file.to_str().unwrap(), Regular, "x")], "absolute"),
        (&[("link", Symlink, dir), ("link/file", Regular, "x")], "symlink"),
        (&[("link", Link, "../file")], "`..`"),
        (&[("link", Link, "absent")], "no earlier file"),
        (&[("file", Regular, "x"), ("file/inner", Regular, "x")], "not a directory"),
    ];
    for (entries, reason) in cases {
        env.write("bad.tar", crafted(entries));
        assert_contains(&env.sbx("import bad.tar --repo r").fails(exit::FAILED), reason);
    }
    assert_eq!(env.sbx("repo list -q").ok(), "");
    assert!(!file.exists());
}

#[test]
fn a_later_entry_replaces_an_earlier_one_but_not_its_hard_links() {
    use EntryType::{Link, Regular};
    let env = TestEnv::new();
    env.write(
        "x.tar",
        crafted(&[
            ("a", Regular, "same"),
            ("b", Link, "a"),
            ("c", Link, "b"),
            ("a", Regular, "same"),
        ]),
    );
    let theirs = env.mkdir("theirs");
    theirs.sh("tar -xpf ../x.tar; chmod 755 .; touch -d @0 .");
    let ours = imported(&env, "x.tar");
    assert_eq!(ours.sh("stat -c %h a b c"), theirs.sh("stat -c %h a b c"));
}

#[test]
fn an_archive_that_is_cut_short_or_is_none_is_refused() {
    let env = TestEnv::new();
    let whole = crafted(&[("a", EntryType::Regular, "text"), ("b", EntryType::Regular, "more")]);
    env.write("whole.tar", &whole);
    env.sh("gzip -k whole.tar");
    let (gzip, zstd) =
        (fs::read(env.join("whole.tar.gz")).unwrap(), zstd::encode_all(&whole[..], 0).unwrap());
    let mut bad_checksum = gzip.clone();
    bad_checksum[gzip.len() - 6] ^= 1;
    let cases: [(&[u8], &str); 11] = [
        (&whole[..514], "cut short"),
        (&whole[..1024], "cut short"),
        (&whole[..1100], "cut short"),
        (&whole[..2048], "cut short"),
        (&gzip[..gzip.len() - 3], "cut short"),
        (&zstd[..zstd.len() - 1], "cut short"),
        (&bad_checksum, "checksum"),
        (&whole.repeat(2), "end marker"),
        (b"", "not a tar"),
        (&[b'x'; 2000], "not a tar"),
        (b"\xfd7zXZ\0", "xz"),
    ];
    for (bytes, reason) in cases {
        env.write("bad", bytes);
        assert_contains(&env.sbx("import bad --repo r").fails(exit::FAILED), reason);
    }
    env.sbx("import absent --repo r").fails(exit::NOT_FOUND);
    assert_eq!(env.sbx("repo list -q").ok(), "");
}

#[test]
fn a_failed_export_leaves_the_old_file() {
    let env = TestEnv::new();
    let ws = env.workspace("ws");
    ws.write(".wh.name", "a layer cannot hold this");
    ws.commit("first");
    let out = env.mkdir("out");
    out.write("x.tar", "old");
    assert_contains(
        &ws.sbx("export --format oci-layer -o ../out/x.tar").fails(exit::USAGE),
        ".wh.name",
    );
    ws.sbx("export --base main -o ../out/x.tar").fails(exit::USAGE);
    ws.sbx("export main:absent -o ../out/x.tar").fails(exit::NOT_FOUND);
    assert_eq!((out.sh("ls -A"), out.read("x.tar")), ("x.tar\n".into(), "old".into()));
}

mod root {
    use super::*;

    #[test]
    #[ignore = "needs root"]
    fn owners_devices_and_capabilities_survive_both_ways() {
        let env = TestEnv::new();
        let source = env.mkdir("source");
        source.sh(
            "mknod null c 1 3; mknod disk b 259 70000; echo x > file; chown 3000000:4000000 file
            setfattr -n security.capability -v 0x0100000200200000000000000000000000000000 file",
        );
        source.sh(&format!("tar --format=posix {XATTRS} --numeric-owner -cf ../x.tar ."));
        imported(&env, "x.tar").snapshot().assert_eq(&source.snapshot());
        let out = env.mkdir("out");
        out.sh(&format!("sbx export main --repo r -o - | tar {XATTRS} -xp"));
        out.snapshot().assert_eq(&source.snapshot());
    }
}

#[test]
fn an_extended_header_may_have_the_type_that_solaris_gives_it() {
    let env = TestEnv::new();
    let mut builder = Builder::new(Vec::new());
    let (mut header, record) = (Header::new_ustar(), "16 path=renamed\n");
    header.set_entry_type(EntryType::new(b'X'));
    header.set_size(record.len() as u64);
    builder.append_data(&mut header, "extended", record.as_bytes()).unwrap();
    env.write(
        "x.tar",
        [builder.get_ref(), &crafted(&[("f", EntryType::Regular, "text")])[..]].concat(),
    );
    assert_eq!(imported(&env, "x.tar").read("renamed"), "text");
}

#[test]
fn an_export_waits_for_its_reader_and_keeps_nobody_else_waiting() {
    let env = TestEnv::new();
    let ws = env.workspace("ws");
    ws.write("big", crate::common::noise(0, 48 * MIB));
    ws.commit("big");
    ws.sbx("export -o ../whole.tar").ok();
    let export = ws.sbx("export main -o -").env("TMPDIR", env.mkdir("tmp").path());
    let mut export = export.into_command().spawn().unwrap();
    let mut bytes = vec![0; 10];
    export.stdout.as_mut().unwrap().read_exact(&mut bytes).unwrap();

    ws.sh("rm big; sbx commit; sbx gc");
    let open = fs::read_dir(format!("/proc/{}/fd", export.id())).unwrap().flatten();
    let mut open = open.filter_map(|fd| fs::read_link(fd.path()).ok());
    assert_eq!(open.find(|file| file.starts_with(env.path())), None);
    let output = export.wait_with_output().unwrap();
    bytes.extend(output.stdout);
    assert!(output.status.success() && bytes == fs::read(env.join("whole.tar")).unwrap());
}
