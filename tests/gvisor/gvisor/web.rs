//! A Python web server with a database, under load.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::ops::RangeInclusive;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread;
use std::time::Duration;

use crate::common::{TestEnv, Workspace, wait_until};

const COMMITS: usize = 200;
const CLIENTS: u64 = 2;
const PYTHON_ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/corpus/python_root.py");

fn address(env: &TestEnv, sandbox: &Workspace) -> String {
    let all = env.sbx("sandbox list").json();
    let is_it =
        |it: &&serde_json::Value| it["workspace"]["dir"] == sandbox.path().to_str().unwrap();
    let port = &all["vms"].as_array().unwrap().iter().find(is_it).unwrap()["ports"][0];
    port.as_str().unwrap().rsplit_once(':').unwrap().0.into()
}

/// The counter, which must agree with the database.
fn get(address: &str, path: &str) -> std::io::Result<u64> {
    let (mut stream, mut reply) = (TcpStream::connect(address)?, String::new());
    stream.set_read_timeout(Some(Duration::from_secs(120)))?;
    write!(stream, "GET {path} HTTP/1.0\r\n\r\n")
        .and_then(|()| stream.read_to_string(&mut reply))?;
    let body = reply.split_once("\r\n\r\n").ok_or(std::io::ErrorKind::UnexpectedEof)?.1;
    let counter: u64 = body.split(' ').next().unwrap().parse().unwrap();
    assert_eq!(body, format!("{counter} {counter} {}", counter * (counter + 1) / 2));
    Ok(counter)
}

/// As the host's SQLite reads the commit's files.
fn stored_rows(sandbox: &Workspace, env: &TestEnv, commit: &str) -> u64 {
    let copy = env.spare();
    for name in ["hits.db", "hits.db-wal"] {
        copy.write(name, sandbox.sbx(&format!("cat {commit}:/work/{name}")).bytes());
    }
    let said = copy.sh("sqlite3 hits.db 'pragma integrity_check; select count(*) from hits'");
    said.strip_prefix("ok\n").expect(&said).trim().parse().unwrap()
}

#[test]
#[ignore = "needs root and runsc"]
fn every_restored_copy_answers_with_the_state_of_its_commit() {
    let env = TestEnv::new();
    env.image();
    env.call("/usr/bin/python3").args(["-I", PYTHON_ROOT, "python"]).ok();
    env.write("python/web.py", include_str!("web.py"));
    env.sh("tar -rf image.tar -C python .");
    let sandbox = env.sandbox("box", "--kind gvisor -p 8000");
    sandbox.sbx("exec --detach -- python3 /web.py").ok();
    let server = &address(&env, &sandbox);
    wait_until("it to listen", || get(server, "/").is_ok());

    // A commit has every hit that was answered before it, and none that was sent after it.
    let (sent, answered, is_over) =
        (&AtomicU64::new(0), &AtomicU64::new(0), &AtomicBool::new(false));
    let commits: Vec<(String, RangeInclusive<u64>)> = thread::scope(|scope| {
        let committing = scope.spawn(|| {
            let commit = |_| {
                let least = answered.load(SeqCst);
                let id = sandbox.commit("under load");
                let hits = least..=sent.load(SeqCst);
                wait_until("a hit", || answered.load(SeqCst) > *hits.end() || is_over.load(SeqCst));
                (id, hits)
            };
            Vec::from_iter((0..COMMITS).map(commit))
        });
        let clients = Vec::from_iter((0..CLIENTS).map(|_| {
            scope.spawn(|| {
                while !is_over.load(SeqCst) {
                    sent.fetch_add(1, SeqCst);
                    get(server, "/hit").unwrap();
                    answered.fetch_add(1, SeqCst);
                    thread::sleep(Duration::from_millis(25));
                }
            })
        }));
        while !committing.is_finished() && !clients.iter().any(|client| client.is_finished()) {
            thread::sleep(Duration::from_millis(50));
        }
        is_over.store(true, SeqCst);
        committing.join().unwrap()
    });
    assert_eq!(get(server, "/").unwrap(), sent.load(SeqCst));

    let check = |copy: &Workspace, (id, hits): &(String, RangeInclusive<u64>)| {
        let (rows, counter) =
            (stored_rows(&sandbox, &env, id), get(&address(&env, copy), "/").unwrap());
        assert!(
            hits.contains(&rows) && hits.contains(&counter),
            "{id}: {rows} and {counter}, not {hits:?}"
        );
        // The requests that were under way go on in the copy.
        assert!(
            (rows..=rows + CLIENTS).contains(&counter),
            "{id}: {rows} rows, but {counter} hits"
        );
        assert!(get(&address(&env, copy), "/hit").unwrap() > counter);
    };
    let middle = &commits[COMMITS / 2];
    sandbox.sbx(&format!("fork {} -n 8 --to ../try", middle.0)).ok();
    let forks =
        Vec::from_iter((1..=8).map(|number| env.existing_workspace(&format!("try/{number}"))));
    forks.iter().for_each(|fork| check(fork, middle));
    for (commit, copy) in
        commits.iter().rev().step_by(7).zip(forks.iter().chain([&sandbox]).cycle())
    {
        copy.sbx("rollback").arg(&commit.0).ok();
        check(copy, commit);
    }
    sandbox.sbx("verify").ok();
}
