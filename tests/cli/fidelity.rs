//! What comes back is what was there, in a fresh checkout and in place.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixListener;

use crate::ask::Ask;
use crate::common::{
    GIB, MIB, TestEnv, Workspace, assert_contains, assert_same_bytes, disk_usage, noise, write_at,
};

/// Commits what `make` adds to an empty workspace, and gets it back both ways.
#[track_caller]
fn assert_round_trip(make: impl FnOnce(&Workspace)) {
    let env = TestEnv::new();
    let ws = env.workspace("ws");
    let empty = (ws.sbx("commit -q --allow-empty").line(), ws.snapshot());
    make(&ws);
    let full = (ws.commit("full"), ws.snapshot());

    let out = ws.fresh("HEAD");
    out.snapshot().assert_eq(&full.1);
    assert_eq!(out.changes("status"), [""; 0]);
    for (id, files) in [empty, full] {
        ws.sbx("checkout").arg(id).ok();
        ws.snapshot().assert_eq(&files);
    }
}

#[track_caller]
fn assert_script_round_trip(script: &str) {
    assert_round_trip(|ws| drop(ws.sh(script)));
}

#[test]
fn links_mode_bits_and_xattrs() {
    assert_script_round_trip(
        "mkdir a b empty sticky; echo same >a/one; ln a/one b/two; echo same >lookalike
         touch -r a/one lookalike; ln -s nowhere dangling; ln -s /etc/passwd absolute
         ln dangling linked-symlink; touch nothing setuid
         chmod 6755 setuid; chmod 1777 sticky; chmod 750 .
         setfattr -n user.text -v hello a/one; setfattr -n user.bytes -v 0x00ff0a a
         setfattr -n user.empty .",
    );
}

#[test]
fn times_before_1970_and_after_2038_to_the_nanosecond() {
    assert_script_round_trip(
        "mkdir dir; touch dir/f; ln -s f dir/link
         touch -d 1960-01-01T00:00:00.000000001 dir/f; touch -h -d @0 dir/link
         touch -d 2100-01-01T00:00:00.999999999 dir",
    );
}

#[test]
fn names_are_bytes() {
    let names: [&[u8]; 10] = [
        b"caf\xe9",
        b"caf\xe8",
        b"new\nline",
        b"-rf",
        b" ",
        b"A",
        b"a",
        b"a\\x41",
        b"...",
        &[b'n'; 255],
    ];
    assert_round_trip(|ws| {
        for name in names {
            ws.write(OsStr::from_bytes(name), name);
        }
        ws.commit("names");
        for name in names {
            let target = [b"HEAD:", name].concat();
            assert_eq!(ws.sbx("cat").arg(OsStr::from_bytes(&target)).bytes(), name);
        }
    });
}

#[test]
fn paths_beyond_path_max() {
    let name = "d".repeat(200);
    assert_round_trip(|ws| {
        ws.sh(&format!(
            "exec 3>top; for _ in {{1..45}}; do mkdir {name}; cd {name}; done
             echo deep >f; ln f twin; ln -s f link; setfattr -n user.k -v v f
             ln -L /proc/self/fd/3 far-twin"
        ));
        ws.commit("deep");
        let path = format!("{name}/").repeat(45);
        assert_eq!(ws.sbx(&format!("cat HEAD:{path}f")).ok(), "deep\n");
    });
}

#[test]
fn nesting_deeper_than_the_descriptor_limit() {
    let env = TestEnv::new();
    let ws = env.workspace("ws");
    let path = "d/".repeat(1500);
    ws.sh(&format!(
        "ulimit -Sn 256; sbx commit --allow-empty; mkdir -p {path}; echo deep >{path}f
         sbx commit; sbx checkout HEAD --to ../out; cmp {path}f ../out/{path}f
         sbx diff HEAD~1 HEAD --stat; sbx rollback HEAD~1; rm -r ../out"
    ));
    assert!(!ws.has("d"));
}

#[test]
fn sizes_around_page_and_chunk_boundaries() {
    assert_round_trip(|ws| {
        for size in (0..=22).flat_map(|bits| [(1 << bits) - 1, 1 << bits, (1 << bits) + 1]) {
            ws.write(format!("noise{size}"), noise(size, size));
            ws.write(format!("zeros{size}"), vec![0; size as usize]);
        }
    });
}

#[test]
fn a_fifo_comes_back_and_a_socket_is_skipped_with_a_warning() {
    let env = TestEnv::new();
    let ws = env.workspace("ws");
    ws.sh("mkfifo pipe");
    let _listener = UnixListener::bind(ws.join("daemon.sock")).unwrap();
    let commit = ws.sbx("commit").run().expect(0);
    let checkout = ws.sbx("checkout HEAD --to ../out").run().expect(0);
    assert_contains(&(commit.stderr + &checkout.stderr), "daemon.sock");
    let out = env.dir("out");
    out.snapshot().assert_eq(&ws.snapshot().without("daemon.sock"));
    assert!(ws.is_clean() && out.is_clean());
}

#[test]
fn a_huge_sparse_file_costs_only_its_data() {
    let env = TestEnv::new();
    let ws = env.workspace("ws");
    ws.sh("truncate -s 20G disk.img");
    for n in 0..10 {
        write_at(&ws.join("disk.img"), n * GIB + n * 777, &noise(n, MIB));
    }
    ws.commit("sparse");
    let restored = ws.fresh("HEAD").join("disk.img");
    assert_same_bytes(&restored, &ws.join("disk.img"));
    assert!(disk_usage(&restored) < 12 * MIB);
    assert!(disk_usage(env.store()) < 20 * MIB);
}

#[test]
fn making_and_breaking_a_hard_link_are_changes() {
    let env = TestEnv::new();
    let ws = env.workspace("ws");
    ws.sh("echo same >a; cp -p a b");
    let apart = (ws.commit("apart"), ws.snapshot());
    ws.sh("ln -f a b");
    assert!(!ws.is_clean());
    let joined = (ws.commit("joined"), ws.snapshot());
    for (id, files) in [apart, joined] {
        ws.sbx("checkout").arg(id).ok();
        ws.snapshot().assert_eq(&files);
    }
}

#[test]
fn rollback_rewrites_only_the_edited_file() {
    let env = TestEnv::new();
    let ws = env.workspace("ws");
    (0..1000).for_each(|n| ws.write(n.to_string(), n.to_string()));
    ws.commit("thousand");
    let identities = || {
        let stats = (1..1000).map(|n| ws.metadata(n.to_string()));
        Vec::from_iter(stats.map(|stat| (stat.ino(), stat.ctime(), stat.ctime_nsec())))
    };
    let (files, untouched) = (ws.snapshot(), identities());
    ws.write("0", "edited");
    ws.sbx("rollback").ok();
    ws.snapshot().assert_eq(&files);
    assert!(identities() == untouched);
}

mod root {
    use super::*;

    #[test]
    #[ignore = "needs root"]
    fn owners_capabilities_devices_and_trusted_xattrs() {
        assert_script_round_trip(
            "cp /bin/true ping; chown 1234:5678 ping; chmod 4755 ping; setcap cap_net_raw+ep ping
             ln -s ping link; chown -h 4000000000:7 link; setfattr -h -n trusted.k -v v link
             mkdir dir; chown 1:2 dir; chmod 2775 dir; touch dir/f; chown 0:0 dir/f
             mknod null c 1 3; mknod disk b 259 70000; touch locked; chmod 0 locked",
        );
    }

    #[test]
    #[ignore = "needs root"]
    fn a_change_of_owner_alone_rolls_back_with_the_capability() {
        let env = TestEnv::new();
        let ws = env.workspace("ws");
        ws.sh("cp /bin/true ping; chown 12:34 ping; chmod 4755 ping; setcap cap_net_raw+ep ping");
        ws.commit("capable");
        let before = ws.snapshot();
        ws.sh("chown 56:78 ping; chmod 4755 ping; setcap cap_net_raw+ep ping");
        assert_eq!(ws.changes("status"), ["metadata ping"]);
        ws.sbx("rollback").ok();
        ws.snapshot().assert_eq(&before);
    }
}
