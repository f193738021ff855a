//! Databases under load recover from every commit as from a power cut.

use crate::common::{Dir, TestEnv, Workspace, tool, wait_until};
use crate::start;

const COMMITS: usize = 200;

/// Commits again and again, and hands `check` a copy of each commit.
fn check_commits(ws: &Workspace, mut check: impl FnMut(&Dir)) {
    ws.commit("first");
    let copy = ws.spare();
    ws.sbx("checkout main -b copy --to").arg(copy.path()).ok();
    for _ in 0..COMMITS {
        let id = ws.commit("under load");
        copy.sbx("rollback --discard").arg(id).ok();
        check(&copy);
    }
}

/// Money moves between accounts, so their sum stays; each move is counted.
fn sqlite(journal: &str) {
    let env = TestEnv::new();
    let ws = env.workspace("ws");
    let program = format!(
        "
import os, random, sqlite3, time
db = sqlite3.connect('app.db', isolation_level=None)
db.executescript('''pragma journal_mode={journal}; pragma synchronous=off; pragma cache_size=10;
    pragma wal_autocheckpoint=60; create table moves(n); insert into moves values(0);
    create table account(id integer primary key, balance, note); create index i on account(balance);
    with recursive ids(id) as (values(1) union all select id + 1 from ids where id < 2000)
    insert into account select id, 0, randomblob(200) from ids;''')
ready()
while True:
    db.execute('begin')
    for amount in (7, -7) * 10:
        change = 'update account set balance = balance + ?, note = ? where id = ?'
        db.execute(change, (amount, os.urandom(200), random.randint(1, 2000)))
    db.execute('update moves set n = n + 1')
    db.execute('commit')
    time.sleep(random.uniform(0, 0.004))"
    );
    let _writer = start(&ws, &program);
    let mut counts = Vec::new();
    check_commits(&ws, |copy| {
        let query = "pragma integrity_check; select sum(balance) from account; select n from moves";
        let answer = copy.call("sqlite3").args(["app.db", query]).ok();
        let moves = answer.strip_prefix("ok\n0\n").unwrap_or_else(|| panic!("{answer}"));
        counts.push(moves.trim().parse::<u64>().unwrap());
    });
    assert!(counts.is_sorted() && counts[COMMITS - 1] > counts[0] + COMMITS as u64, "{counts:?}");
}

#[test]
fn sqlite_with_a_write_ahead_log() {
    sqlite("wal");
}

#[test]
fn sqlite_with_a_rollback_journal() {
    sqlite("delete");
}

#[test]
fn git() {
    let env = TestEnv::new();
    let ws = env.workspace("ws");
    ws.sh("git init -q; git config gc.auto 0; git commit -q --allow-empty -m first");
    let script = "for ((n = 1; ; n++)); do
        echo $n >f$((n % 9)); git add .; git commit -qm $n; ((n % 20)) || git gc -q --prune=now
        sleep 0.01
    done";
    let mut writer = ws.call("bash").args(["-ec", script]).spawn();
    let mut counts = Vec::new();
    check_commits(&ws, |copy| {
        let count = copy.sh("git fsck --connectivity-only >&2; git rev-list --count HEAD");
        counts.push(count.trim().parse::<u64>().unwrap());
    });
    assert!(!writer.has_exited(), "{}", writer.wait().stderr);
    assert!(counts.is_sorted() && counts[COMMITS - 1] > counts[0] + 20, "{counts:?}");
}

/// A server in `ws/data` with pgbench's tables, small. It takes no root.
pub fn postgres(env: &TestEnv) -> (Workspace, crate::common::Running) {
    let ws = env.workspace("ws");
    let settings = "listen_addresses=''\nfsync=off\nshared_buffers=1MB\nmax_connections=8\n\
        min_wal_size=2MB\nmax_wal_size=4MB\nautovacuum=off\ndynamic_shared_memory_type=mmap\n";
    ws.call(tool("initdb")).args(["--no-sync", "--wal-segsize=1", "-U", "tester", "data"]).ok();
    ws.call("tee").args(["-a", "data/postgresql.conf"]).stdin(settings).ok();
    let script = r#"exec "$0" -D data -k "$HOME" 2>"$HOME/log""#;
    let server = ws.call("sh").args(["-c", script]).arg(tool("postgres")).spawn();
    wait_until("PostgreSQL", || {
        ws.call("sh").args(["-c", "pg_isready -h ~"]).run().status.success()
    });
    ws.sh(
        "psql -qh ~ -U tester postgres -c 'create table account(id int primary key, balance int);
        insert into account select generate_series(1, 20000), 0;
        create table moves(n int); insert into moves values(0)'",
    );
    (ws, server)
}

#[test]
fn postgresql() {
    let env = TestEnv::unprivileged();
    let (ws, _server) = postgres(&env);
    env.write(
        "move.sql",
        "\\set from random(1, 10000)\n\\set to random(10001, 20000)\nbegin;\n\
         update account set balance = balance - 7 where id = :from;\n\
         update account set balance = balance + 7 where id = :to;\n\
         update moves set n = n + 1;\ncommit;\n",
    );
    let script = "exec pgbench -h ~ -U tester -nf move.sql -c 2 -R 300 -T 9999 postgres";
    let mut load = env.call("bash").args(["-c", script]).spawn();
    let mut counts = Vec::new();
    check_commits(&ws, |copy| {
        let query = "select count(*) || '/' || sum(balance) || '/' || (select n from moves) || '/' from account";
        let recover = copy.call("postgres").args(["--single", "-D", "data", "postgres"]);
        let answer = recover.stdin(query).ok();
        let moves = answer.split_once("\"20000/0/").unwrap_or_else(|| panic!("{answer}")).1;
        counts.push(moves.split('/').next().unwrap().parse::<u64>().unwrap());
    });
    assert!(!load.has_exited(), "{}", load.wait().stderr);
    assert!(counts.is_sorted() && counts[COMMITS - 1] > counts[0] + COMMITS as u64, "{counts:?}");
}
