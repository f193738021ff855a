//! Going back respects what is running and what is mounted.

use std::os::unix::fs::MetadataExt;

use rustix::process::Signal;

use crate::common::{Mount, Running, TestEnv, Workspace, assert_contains, exit, wait_until};
use crate::start;

const SERVER: &str = "
import signal, sqlite3, sys, time
db = sqlite3.connect('app.db', isolation_level=None)
db.executescript('pragma journal_mode=wal; create table if not exists t(v)')
db.execute('insert into t values(1)')
signal.signal(signal.SIGTERM, lambda *_: (db.execute('insert into t values(2)'), sys.exit()))
ready()
time.sleep(999)";

#[track_caller]
fn assert_refused_for(ws: &Workspace, args: &str, program: &Running) {
    let (files, log) = (ws.snapshot(), ws.sbx("log -q").ok());
    let error = ws.sbx(args).fails(exit::REFUSED);
    assert_contains(&error, &format!("(pid {})", program.pid()));
    assert_contains(&error, "--kill");
    ws.snapshot().assert_eq(&files);
    assert_eq!(ws.sbx("log -q").ok(), log);
}

#[test]
fn an_open_database_stops_every_way_back_before_any_change() {
    let env = TestEnv::new();
    let ws = env.workspace("ws");
    ws.sh("echo 1 >code; sqlite3 app.db 'create table t(v)'");
    ws.commit("first");
    ws.write("code", "2");
    let mut server = start(&ws, SERVER);
    ws.commit("second");
    for args in [
        "rollback HEAD~1",
        "checkout HEAD~1",
        "restore HEAD~1 .",
        "revert HEAD",
        "workspace rm --delete",
    ] {
        assert_refused_for(&ws, args, &server);
    }
    ws.sbx("restore HEAD~1 code").ok();
    assert!(!server.has_exited() && ws.read("code") == "1\n");
}

#[test]
fn kill_ends_the_process_and_saves_its_last_write() {
    let env = TestEnv::new();
    let ws = env.workspace("ws");
    ws.sh("sqlite3 app.db 'create table t(v)'");
    ws.commit("first");
    let mut server = start(&ws, SERVER);
    ws.sbx("rollback --kill").ok();
    assert!(server.has_exited());
    assert_eq!(ws.sh("sqlite3 app.db 'select v from t'"), "");
    ws.sbx("undo").ok();
    assert_eq!(ws.sh("sqlite3 app.db 'select v from t'"), "1\n2\n");
}

#[test]
fn the_other_verbs_end_it_too() {
    for args in ["checkout HEAD~1", "merge try/1", "revert HEAD", "restore HEAD~1 ."] {
        let env = TestEnv::new();
        let ws = env.workspace("ws");
        ws.sh("sqlite3 app.db 'create table t(v)'; sbx commit");
        let mut server = start(&ws, SERVER);
        ws.sh("sbx commit; sbx fork --to ../try; cd ../try/1; sqlite3 app.db 'delete from t'; sbx commit");
        assert_refused_for(&ws, args, &server);
        ws.sbx(&format!("{args} --kill")).ok();
        assert!(server.has_exited());
        assert_eq!(ws.sh("sqlite3 app.db 'select v from t'"), "", "{args}");
        ws.sbx("undo").ok();
        assert_eq!(ws.sh("sqlite3 app.db 'select v from t'"), "1\n2\n", "{args}");
    }
}

#[test]
fn a_file_that_is_only_read_or_run_is_no_obstacle_but_a_mapped_one_is() {
    let env = TestEnv::new();
    let ws = env.workspace("ws");
    ws.write("f", "1");
    ws.commit("first");
    ws.write("f", "2");
    let _reader = start(&ws, "import time\nf = open('f'); ready(); time.sleep(999)");
    ws.sbx("rollback").ok();
    ws.write("f", "3");
    let program = "
import ctypes, time
with open('ws/f', 'r+b') as file: ctypes.CDLL(None).mmap(None, 1, 3, 1, file.fileno(), ctypes.c_long(0))
ready(); time.sleep(999)";
    assert_refused_for(&ws, "rollback", &start(&env, program));
}

#[test]
fn a_running_postgresql_is_in_the_way_even_of_files_that_it_has_closed() {
    let env = TestEnv::unprivileged();
    let (ws, mut server) = crate::databases::postgres(&env);
    ws.commit("first");
    ws.sh("echo '# edited' >>data/pg_ident.conf; touch notes");
    let error = ws.sbx("restore HEAD data/pg_ident.conf").fails(exit::REFUSED);
    assert_contains(&error, &format!("\"postgres\" (pid {})", server.pid()));
    ws.sbx("rollback --kill").ok();
    assert!(server.has_exited() && !ws.has("notes"));
}

#[test]
fn a_log_is_put_back_in_place_and_its_writer_goes_on() {
    let env = TestEnv::new();
    let ws = env.workspace("ws");
    ws.write("old.log", "kept\n");
    ws.commit("first");
    let program = "
import os, signal, time
os.mkdir('logs')
logs = [open(name, 'a', 1) for name in ('old.log', 'logs/new.log')]
for log in logs: log.write('unwanted\\n')
signal.signal(signal.SIGUSR1, lambda *_: [log.write('later\\n') for log in logs])
ready()
time.sleep(999)";
    let mut server = start(&ws, program);
    let inode = ws.metadata("old.log").ino();
    ws.sbx("rollback").ok();
    server.signal(Signal::USR1);
    wait_until("the next line", || !ws.read("logs/new.log").is_empty());
    assert_eq!([ws.read("old.log"), ws.read("logs/new.log")], ["kept\nlater\n", "later\n"]);
    ws.sbx("undo").ok();
    assert_eq!([ws.read("old.log"), ws.read("logs/new.log")], ["kept\nunwanted\n", "unwanted\n"]);
    assert_eq!(ws.metadata("old.log").ino(), inode);
}

#[test]
fn no_line_of_a_busy_log_is_lost() {
    let env = TestEnv::new();
    let ws = env.workspace("ws");
    ws.write("log", "");
    ws.commit("first");
    let program = "
import itertools, time
log = open('log', 'a', 1)
for n in itertools.count():
    log.write(f'{n}\\n')
    if n == 0: ready()
    time.sleep(0.0003)";
    let server = start(&ws, program);
    let mut lines = String::new();
    for _ in 0..5 {
        wait_until("a line", || !ws.read("log").is_empty());
        let saved = ws.sbx("rollback").json()["saved"].as_str().unwrap().to_owned();
        lines += &ws.sbx(&format!("cat {saved}:log")).ok();
    }
    server.kill();
    lines += &ws.read("log");
    assert!(lines.lines().zip(0..).all(|(line, n)| line == n.to_string()), "{lines}");
}

#[test]
fn the_callers_directory_stays() {
    let env = TestEnv::new();
    let ws = env.workspace("ws");
    ws.write("was-a-file", "");
    ws.commit("first");
    let script = "mkdir -p new/deep gone; cd new/deep; echo work >f
        sbx rollback -q >/dev/null; ls -A; test ! -e ../../gone; sbx undo -q >/dev/null; cat f";
    assert_eq!(ws.sh(script), "work\n");
    ws.sh("rm was-a-file; mkdir was-a-file");
    assert_contains(&ws.dir("was-a-file").sbx("rollback").fails(exit::REFUSED), "stands in");
    assert!(ws.has("new/deep/f"));
}

mod root {
    use super::*;

    #[test]
    #[ignore = "needs root"]
    fn mounts_are_left_alone() {
        let env = TestEnv::new();
        let ws = env.workspace("ws");
        env.sh("mkdir outside; echo precious >outside/f; echo precious >file; touch ws/was-a-file");
        ws.sh("mkdir data; echo stored >data/f; echo stored >conf; echo 1 >code");
        ws.commit("first");
        ws.sh("echo 2 >code; mkdir -p new/deep; mount --bind ../file conf
            mount --bind ../outside data; mount --bind ../outside new/deep");
        ws.sbx("rollback").ok();
        assert_eq!(ws.sh("cat code conf data/f new/deep/f"), "1\nprecious\nprecious\nprecious\n");

        ws.sh("echo 3 >code; rm was-a-file; mkdir was-a-file");
        let _mount = Mount::new(&ws, "was-a-file/in", "mount -t tmpfs none");
        assert_contains(&ws.sbx("rollback").fails(exit::REFUSED), "is a mount");
        assert_eq!(ws.read("code"), "3\n");
        env.sbx("workspace rm ws --delete").ok();
        assert_eq!(env.sh("cat file outside/f"), "precious\nprecious\n");
    }
}
