//! A commit holds what was there: nothing stale, nothing missing, and no trace left.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rustix::fs::inotify::{self, CreateFlags, WatchFlags};

use crate::ask::{Ask, history, let_timestamps_age, number};
use crate::common::{MIB, TestEnv, noise};

#[test]
fn other_bytes_of_the_same_size_and_mtime_are_noticed() {
    let env = TestEnv::new();
    let (ws, _) = history(&env, ["00"]);
    let mtime = ws.metadata("f").modified().unwrap();
    for round in 1..12 {
        if round == 11 {
            let_timestamps_age();
            ws.commit("the file is now trusted");
        }
        let file = File::options().write(true).open(ws.join("f")).unwrap();
        file.write_all_at(format!("{round:02}").as_bytes(), 0).unwrap();
        file.set_modified(mtime).unwrap();
        ws.commit("same size");
        assert_eq!(ws.sbx("cat HEAD:f").ok(), format!("{round:02}"));
    }
}

#[test]
fn files_that_swap_names_are_noticed() {
    let env = TestEnv::new();
    let ws = env.workspace("ws");
    ws.sh("mkdir x y; echo 1 >x/f; echo 2 >y/f; touch -d 2020-01-01 x/f y/f x y");
    let_timestamps_age();
    ws.commit("before");
    ws.sh("mv x t; mv y x; mv t y");
    assert_eq!(ws.changes("status"), ["modified x/f", "modified y/f"]);
}

#[test]
fn new_names_are_noticed_in_a_directory_whose_mtime_was_put_back() {
    let env = TestEnv::new();
    let ws = env.workspace("ws");
    ws.sh("mkdir d; echo 1 >d/a; echo 2 >d/b; touch -d 2020-01-01 d");
    let_timestamps_age();
    ws.commit("before");
    ws.sh("rm d/a; echo 3 >d/c; touch -d 2020-01-01 d");
    assert_eq!(ws.changes("status"), ["deleted d/a", "added d/c"]);
}

#[test]
fn writes_through_an_already_dirty_mapping_are_noticed() {
    let env = TestEnv::new();
    let ws = env.workspace("ws");
    ws.write("db", [b'0'; 4096]);
    let script = "
import mmap, subprocess, time
with open('db', 'r+b') as file:
    view = mmap.mmap(file.fileno(), 0)
    for byte in b'12':
        view[0] = byte
        time.sleep(2.1 if byte == b'1'[0] else 0)
        subprocess.run(['sbx', 'commit'], check=True)";
    ws.call("python3").args(["-c", script]).ok();
    assert!(ws.sbx("cat HEAD:db").ok().starts_with("20"));
}

#[test]
fn git_repositories_and_git_ignored_files_are_ordinary_files() {
    let env = TestEnv::new();
    let ws = env.workspace("ws");
    ws.sh("git init -q; git init -q nested; echo .env >.gitignore; echo 1 >.env; echo 1 >nested/f");
    ws.commit("first");
    ws.sh("echo 2 >nested/f; echo 2 >.env");
    ws.commit("second");
    ws.fresh("HEAD").snapshot().assert_eq(&ws.snapshot());
    assert_eq!(ws.sbx("cat HEAD~1:.env").ok(), "1\n");
}

#[test]
fn deletions_by_another_program_are_changes_and_roll_back() {
    let env = TestEnv::new();
    let ws = env.workspace("ws");
    ws.sh("git init -q; touch tracked untracked; git add tracked; git commit -qm one");
    ws.commit("both");
    let before = ws.snapshot();
    ws.sh("rm tracked untracked");
    assert_eq!(ws.changes("status"), ["deleted tracked", "deleted untracked"]);
    ws.sbx("rollback").ok();
    ws.snapshot().assert_eq(&before);
}

#[test]
fn a_second_commit_reads_only_what_changed() {
    let env = TestEnv::new();
    let ws = env.workspace("ws");
    for n in 0..3000 {
        ws.write(format!("{}/{n}", n % 30), noise(n, 1000));
    }
    let_timestamps_age();
    assert_eq!(ws.sbx("commit").json()["stats"]["read_bytes"], 3_000_000);
    ws.write("7/7", "edited");
    assert_eq!(ws.sbx("commit").json()["stats"]["read_bytes"], 6);
}

#[test]
fn one_change_in_a_huge_directory_stores_little() {
    let env = TestEnv::new();
    let ws = env.workspace("ws");
    for n in 0..12_000 {
        ws.write(blake3::hash(&u32::to_le_bytes(n)).to_string(), "");
    }
    let whole = number(&ws.sbx("commit").json()["stats"]["stored_bytes"]);
    ws.write("8-in-the-middle", "");
    let change = number(&ws.sbx("commit").json()["stats"]["stored_bytes"]);
    assert!(change < whole / 10, "{change} of {whole} bytes");
    assert_eq!(ws.sbx("ls HEAD").ok().lines().count(), 12_001);
}

#[test]
fn reading_commands_and_commits_leave_no_trace_even_briefly() {
    let env = TestEnv::new();
    let ws = env.mkdir("ws");
    ws.sh("git init -q; git init -q nested; echo 1 >nested/f");
    let before = ws.snapshot();
    let events = inotify::init(CreateFlags::NONBLOCK | CreateFlags::CLOEXEC).unwrap();
    let writes = WatchFlags::CREATE | WatchFlags::MOVE | WatchFlags::MODIFY | WatchFlags::ATTRIB;
    for path in before.0.keys() {
        inotify::add_watch(&events, ws.join(path), writes).unwrap();
    }
    for args in ["init", "status", "commit", "diff", "fork -n 1 --to ../forks"] {
        ws.sbx(args).ok();
    }
    ws.snapshot().assert_eq(&before);
    let pending = rustix::io::read(&events, &mut [0; 4096]);
    assert_eq!(pending, Err(rustix::io::Errno::AGAIN));
}

/// Runs `test` while another thread repeats `disturb` with a count.
fn while_disturbed(disturb: impl Fn(u64) + Sync, test: impl FnOnce()) {
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }
    let stopped = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let _stop = Stop(&stopped);
        let rounds = (0..).take_while(|_| !stopped.load(Ordering::Relaxed));
        // A thread that sleeps is woken sooner on a busy machine than one that spins.
        let paced = rounds.inspect(|_| std::thread::sleep(Duration::from_micros(200)));
        scope.spawn(|| paced.for_each(&disturb));
        test();
    });
}

#[test]
fn a_growing_file_is_stored_as_a_prefix_and_vanishing_files_do_no_harm() {
    let env = TestEnv::new();
    let ws = env.workspace("ws");
    ws.write("log", noise(0, 8 * MIB));
    let log = File::options().append(true).open(ws.join("log")).unwrap();
    let disturb = |n: u64| {
        writeln!(&log, "line {n}").unwrap();
        fs::create_dir_all(ws.join(format!("tmp{n}/inner"))).unwrap();
        File::create(ws.join(format!("tmp{n}/inner/f"))).unwrap();
        let _ = fs::remove_dir_all(ws.join(format!("tmp{}", n.wrapping_sub(3))));
    };
    while_disturbed(disturb, || {
        for _ in 0..5 {
            ws.commit("live");
        }
    });
    let stored = ws.sbx("cat HEAD:log").bytes();
    assert!(stored.len() as u64 >= 8 * MIB);
    assert!(fs::read(ws.join("log")).unwrap().starts_with(&stored));
}
