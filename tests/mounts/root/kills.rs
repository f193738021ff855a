//! The server is killed at random moments, under programs that must notice nothing.

use std::time::Duration;

use rustix::process::Signal;

use crate::common::*;
use crate::fixtures::*;

/// Moves money between rows, so the sum tells whether a transaction was torn or lost.
const DATABASE: &str = r#"
import os, sqlite3, time
db = sqlite3.connect("bank.db", isolation_level=None)
db.execute("pragma journal_mode = " + os.environ["MODE"])
done = 0
while not os.path.exists("../../stop"):
    db.executescript(f"""begin; update money set n = n - 1 where id = {done % 500};
        update money set n = n + 1 where id = {done * 7 % 500}; insert into steps values (0); commit""")
    done += 1
    assert db.execute("select sum(n), (select count(*) from steps) from money").fetchone() == (0, done)
    time.sleep(0.03)
assert db.execute("pragma integrity_check").fetchone() == ("ok",)
"#;

const CREATE: &str = r#"
import sqlite3
db = sqlite3.connect("bank.db")
db.executescript("create table money (id integer primary key, n, pad); create table steps (n)")
db.executemany("insert into money values (?, 0, randomblob(500))", [(n,) for n in range(500)])
db.commit()
"#;

const CHECK: &str = r#"
import sqlite3
db = sqlite3.connect("bank.db")
print(*db.execute("pragma integrity_check").fetchone(), *db.execute("select sum(n) from money").fetchone())
"#;

/// Each round first touches a file that nothing has read yet.
const GIT: &str = "
    for ((n = 0; ; n++)); do
        test ! -e ../../stop || break
        echo $n >> files/$((n % 100)); git add files/$((n % 100)); git commit -qm $n; sleep 0.2
    done
    git fsck --no-progress; test $(git rev-list --count HEAD) = $((n + 1))";

/// A path through a repo's view always needs the server, and leads to the newest packs.
const READER: &str = "
    until test -e stop; do cat all/branches/forks/*/files/0 > /dev/null; sleep 0.1; done";

/// A call that a kill cuts off may fail. What it has acknowledged must stay.
const COMMITS: &str = "
    until test -e stop; do
        for n in 1 2; do sbx -C forks/$n commit -q >> acknowledged-$n 2>> failures || true; done
        sbx gc --now > /dev/null 2>> failures || true
    done";

#[test]
#[ignore = "needs root"]
fn git_and_sqlite_in_lazy_forks_outlast_a_hundred_kills() {
    outlast(TestEnv::direct(), 100);
}

#[test]
#[ignore = "needs root"]
fn so_they_do_on_the_overlay_that_the_holder_serves() {
    outlast(TestEnv::with_fuse_overlay(), 20);
}

fn outlast(env: TestEnv, kills: usize) {
    let source = env.workspace("src");
    (0..100).for_each(|n| source.write(format!("files/{n}"), noise(n, 20_000)));
    source.sh("git init -q; git config gc.auto 0; git add files; git commit -qm start");
    source.call("python3").args(["-c", CREATE]).ok();
    source.sh("sbx commit; sbx fork -n 2 --lazy --to ../forks; sbx mount ../all");
    env.sh("touch acknowledged-1 acknowledged-2");

    let bash = |dir: &Dir, script| dir.call("bash").args(["-euc", script]).spawn();
    let mut programs = vec![bash(&env, READER), bash(&env, COMMITS)];
    for (fork, mode) in [("forks/1", "wal"), ("forks/2", "delete")] {
        let fork = env.dir(fork);
        programs.push(bash(&fork, GIT));
        programs.push(fork.call("python3").args(["-c", DATABASE]).env("MODE", mode).spawn());
    }
    let mut random = fastrand::Rng::with_seed(seeds(1).next().unwrap());
    let acknowledged = |n: usize| env.read(format!("acknowledged-{n}"));
    for kill in 0..kills {
        if kill % 10 == 0 {
            let before = acknowledged(2);
            wait_until("a commit", || acknowledged(2) != before);
        }
        std::thread::sleep(Duration::from_millis(random.u64(..200)));
        wait_until("a server to kill", || {
            Server::of(env.store()).is_some_and(|pid| Server::end_process(pid, Signal::KILL))
        });
    }
    env.write("stop", "");
    programs.into_iter().for_each(|program| drop(program.wait().expect(0)));

    env.sbx("verify").ok();
    for n in [1, 2] {
        let fork = env.existing_workspace(&format!("forks/{n}"));
        let (log, ids) = (fork.sbx("log -q").ok(), acknowledged(n));
        ids.lines().for_each(|id| assert_contains(&log, id));
        for id in ids.lines().step_by(3) {
            assert_eq!(copy_of(&fork, id).call("python3").args(["-c", CHECK]).ok(), "ok 0\n");
        }
        assert_commits_as_shown(&fork);
    }
    let failures = env.read("failures");
    let is_cut_off = |line: &str| line.starts_with("hint: ") || line.contains("server");
    assert!(failures.lines().all(is_cut_off), "{failures}");
}
