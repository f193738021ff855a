//! A commit is a state that the directory was in, whoever writes to it and however.

use crate::common::{
    Dir, MIB, Running, TestEnv, Workspace, assert_contains, disk_usage, exit, noise, wait_until,
};
use crate::{start, state};

/// Files between `a` and `z`, so that a reading takes a while to get from one to the other.
fn wide(env: &TestEnv) -> Workspace {
    let ws = env.workspace("ws");
    ws.sh("mkdir m; cd m; seq 1500 | xargs touch");
    ws
}

/// `put(name, n)` writes the number, and must do so in one step. `a` leads `z` by one at most.
const COUNT: &str = "
import itertools, time
for n in itertools.count():
    put('a', n), put('z', n)
    if n == 0: ready()
    time.sleep(0.0005)";

fn counter(dir: &Dir, put: &str) -> Running {
    start(dir, &format!("import os\n{put}{COUNT}"))
}

#[track_caller]
fn assert_commits_are_instants(ws: &Workspace) {
    assert_instants(ws, "");
}

#[track_caller]
fn assert_instants(ws: &Dir, source: &str) {
    let mut last = 0;
    for _ in 0..12 {
        ws.sbx(&format!("commit {source}")).ok();
        let number =
            |name| ws.sbx(&format!("cat --repo ws main:{name}")).ok()[..9].parse::<u64>().unwrap();
        let (a, z) = (number("a"), number("z"));
        assert!(a == z || a == z + 1, "a is {a} and z is {z}");
        assert!(a >= last);
        last = a;
    }
    wait_until("the writer to go on", || ws.read("a")[..9].parse::<u64>().unwrap() > last);
}

const KEPT_OPEN: &str = "
files = {name: os.open(name, os.O_RDWR | os.O_CREAT) for name in 'az'}
def put(name, n): os.pwrite(files[name], b'%09d' % n, 0)";

#[test]
fn files_that_are_kept_open() {
    let env = TestEnv::new();
    let ws = wide(&env);
    let _writer = counter(&ws, KEPT_OPEN);
    assert_commits_are_instants(&ws);
}

#[test]
fn files_that_are_mapped_and_closed() {
    let env = TestEnv::new();
    let ws = wide(&env);
    let put = "
import ctypes
map_file = ctypes.CDLL(None).mmap
map_file.restype = ctypes.c_void_p
def view(name):
    with open('ws/' + name, 'w+b') as file:
        file.truncate(100)
        return map_file(None, 100, 3, 1, file.fileno(), ctypes.c_long(0))
views = {name: view(name) for name in 'az'}
def put(name, n):
    ctypes.c_uint64.from_address(views[name]).value = int.from_bytes(b'%08d' % n, 'little')
for name in 'az': ctypes.memset(views[name] + 8, 48, 1)";
    let _writer = counter(&env, put);
    for _ in 0..12 {
        ws.sbx("commit").ok();
        let number = |name| ws.sbx(&format!("cat HEAD:{name}")).ok()[..8].parse::<u64>().unwrap();
        assert!(number("a").checked_sub(number("z")).is_some_and(|lead| lead <= 1));
    }
}

#[test]
fn a_writer_that_cannot_be_traced() {
    let env = TestEnv::new();
    let ws = wide(&env);
    let writer = counter(&ws, KEPT_OPEN);
    let _tracer = ws.call("strace").args(["-qe", "none", "-p", &writer.pid().to_string()]).spawn();
    let status = format!("/proc/{}/status", writer.pid());
    wait_until("the tracer", || {
        !std::fs::read_to_string(&status).unwrap().contains("TracerPid:\t0")
    });
    assert_commits_are_instants(&ws);
}

#[test]
fn a_steady_writer_fails_no_exec_and_no_fork() {
    let env = TestEnv::new();
    let ws = wide(&env);
    let _writer = counter(&ws, KEPT_OPEN);
    ws.sbx("exec -- touch made").ok();
    ws.sbx("fork -n 1 --to ../forks").ok();
    assert!(env.has("forks/1/made") && env.read("forks/1/a") >= env.read("forks/1/z"));
}

#[test]
fn a_writer_goes_on_when_sbx_is_killed_in_the_pause() {
    let env = TestEnv::direct();
    let ws = wide(&env);
    let writer = counter(&ws, KEPT_OPEN);
    wait_until("a commit to be killed while the writer is paused", || {
        let mut commit = ws.sbx("commit").spawn();
        while !commit.has_exited() && state(&writer) != 't' {}
        let was_paused = state(&writer) == 't';
        commit.kill();
        was_paused
    });
    let stopped_at = ws.read("a");
    wait_until("the writer to go on", || ws.read("a") > stopped_at);
}

#[test]
fn an_idle_open_file_pauses_nobody() {
    let env = TestEnv::new();
    let ws = env.workspace("ws");
    let _holder = start(
        &ws,
        "import time\nf = open('db', 'wb', 0); f.write(b'x'); time.sleep(.1); ready(); time.sleep(999)",
    );
    assert_eq!(ws.sbx("commit").json()["paused_micros"], 0);
    assert_eq!(ws.sbx("cat HEAD:db").ok(), "x");
}

mod root {
    use super::*;
    use crate::common::Mount;

    #[test]
    #[ignore = "needs root"]
    fn an_upper_that_is_written_through_its_mount() {
        let env = TestEnv::new();
        let merged = Mount::overlay(&env, "merged", &["lower"], "upper", "");
        merged.sh("mkdir m; cd m; seq 1500 | xargs touch");
        let _writer = counter(&merged, KEPT_OPEN);
        assert_instants(&merged, "--repo ws --upper ../upper --lower ../lower");
    }

    #[test]
    #[ignore = "needs root"]
    fn files_that_are_replaced_from_outside_the_workspace() {
        let put = "
def put(name, n):
    with open('ws/new', 'w') as file: file.write('%09d' % n)
    os.rename('ws/new', 'ws/' + name)";
        // A plain user's sbx suspects whatever that user runs, so it sees only these processes.
        let script = r#"python3 -c "$0" & until test -e ws/z; do sleep 0.01; done
            for n in 1 2 3 4 5 6; do sbx -C ws commit -q; done"#;
        for user in ["0", "65534"] {
            let env = if user == "0" { TestEnv::direct() } else { TestEnv::unprivileged() };
            let ws = wide(&env);
            let program = format!("import os\nready = int{put}{COUNT}");
            let mut apart =
                env.call("unshare").with_root().args(["--pid", "--kill-child", "--mount-proc"]);
            apart =
                apart.args(["--setuid", user, "--setgid", user, "bash", "-ec", script, &program]);
            for id in apart.ok().lines() {
                let number =
                    |name| ws.sbx(&format!("cat {id}:{name}")).ok().parse::<u64>().unwrap();
                assert!(number("a").checked_sub(number("z")).is_some_and(|lead| lead <= 1));
            }
        }
    }

    #[test]
    #[ignore = "needs root"]
    fn a_writer_that_may_not_be_paused_is_named_and_nothing_is_stored() {
        let (env, as_root) = (TestEnv::unprivileged(), TestEnv::direct());
        let ws = env.workspace("ws");
        let first = ws.commit("empty");
        ws.sh("touch restless");
        std::fs::write(ws.join("restless"), noise(0, 24 * MIB)).unwrap();
        // It writes whenever the file has been read, so that no reading can be lucky.
        let program = format!(
            "
import ctypes, fcntl, os
path = {:?}
file = os.open(path, os.O_RDWR)
fcntl.lockf(file, fcntl.LOCK_EX)
libc = ctypes.CDLL(None)
events = libc.fanotify_init(4, 0)
libc.fanotify_mark(events, 1, ctypes.c_uint64(0x10000), -1, path.encode())
ready()
while True:
    opened = os.read(events, 24)[16:20]
    os.pwrite(file, os.urandom(8), 0)
    os.write(events, opened + (1).to_bytes(4, 'little'))",
            ws.join("restless")
        );
        let writer = start(&as_root, &program);
        let before = disk_usage(env.store());
        let error = ws.sbx("commit").fails(exit::REFUSED);
        assert_contains(&error, "\"restless\" keeps changing");
        assert_contains(&error, &format!("(pid {})", writer.pid()));
        assert_contains(&error, "--allow-changing");
        assert!(disk_usage(env.store()) < before + MIB);
        assert_eq!(ws.sbx("log -q").line(), first);

        ws.sbx("commit --allow-changing").ok();
        assert_eq!(ws.sbx("show").json()["commit"]["changing"], serde_json::json!(["restless"]));
    }
}
