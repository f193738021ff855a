//! Starting, sharing the store with commands, and stopping.

use std::io::Read;
use std::os::unix::net::UnixStream;

use rustix::net::sockopt::socket_peercred;
use rustix::process::{Pid, Signal, kill_process};
use sbx_proto::upload_request::Part;
use sbx_proto::*;
use tonic::Code;

use crate::common::{Server, TestEnv, assert_contains, exit, wait_until};
use crate::support::*;

fn terminate(served: &Served) {
    kill_process(Pid::from_raw(served.server.pid() as i32).unwrap(), Signal::TERM).unwrap();
    wait_until("the socket to go", || !served.server.socket().exists());
}

#[tokio::test(flavor = "multi_thread")]
async fn sigterm_lets_running_calls_finish_and_commands_wait() {
    let mut served = Served::start("").await;
    let upload = OpenUpload::start(&served.owner, commit_to("r", "main"), |_| {}).await;
    served.wait_for_running_calls(1);
    terminate(&served);
    assert_eq!(
        refused(served.owner.info(InfoRequest {}).await, Code::Unavailable).reason,
        "SHUTTING_DOWN"
    );
    let command = served.env.sbx("show -q main --repo r").spawn();

    upload.send(Part::Tar(tar_of(&[("f", b"late")]))).await;
    let id = upload.finish().await.unwrap().into_inner().id;
    assert_eq!(command.wait().expect(0).text().trim(), id);
    served.server.stop().expect(0);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_command_that_is_slow_to_follow_its_greeting_is_told_to_try_again() {
    let mut served = Served::start("").await;
    let step = |step: &str| {
        let mut request = tonic::Request::new(InfoRequest {});
        request.metadata_mut().insert("sbx-command", step.parse().unwrap());
        request
    };
    served.owner.info(step("greets")).await.unwrap();
    // This one dies, and is not waited for.
    served.connect().await.info(step("greets")).await.unwrap();
    terminate(&served);
    // Longer than a server with nobody to wait for stays. Any longer does no harm.
    tokio::time::sleep(std::time::Duration::from_secs(3)).await;
    let refusal = refused(served.owner.info(step("calls")).await, Code::Unavailable);
    assert_eq!(refusal.reason, "SHUTTING_DOWN");
    served.server.stop().expect(0);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_call_that_outlasts_the_drain_is_cancelled() {
    let served = Served::start("--drain-timeout 0").await;
    let mut upload = OpenUpload::start(&served.owner, commit_to("r", "main"), |_| {}).await;
    served.wait_for_running_calls(1);
    terminate(&served);
    assert!((&mut upload.call).await.unwrap().is_err());
    assert_eq!(served.tip("r", "main"), None);
}

#[test]
fn a_stale_socket_is_harmless_and_a_live_one_is_respected() {
    let env = TestEnv::direct();
    let server = env.serve("");
    assert_contains(&env.sbx("serve").fails(exit::REFUSED), "already");
    let socket = server.socket().to_owned();
    server.kill();
    assert!(socket.exists());
    let id = env.workspace("w").sbx("commit -q --allow-empty").line();
    let _server = env.serve("");
    assert_eq!(env.sbx("show -q main --repo w").line(), id);
}

#[test]
fn stop_returns_once_the_server_has_ended() {
    let env = TestEnv::direct();
    assert_eq!(env.sbx("serve --stop").json()["stopped"], false);
    assert!(!env.store().exists());
    let server = env.serve("");
    assert_eq!(env.sbx("serve --stop").json()["stopped"], true);
    assert_contains(&env.read(format!("/proc/{}/status", server.pid())), "zombie");
    server.stop().expect(0);
}

#[test]
fn a_server_takes_over_from_one_that_started_on_demand() {
    let env = TestEnv::direct();
    env.workspace("w");
    let _watcher = env.sbx("op watch").spawn();
    wait_until("a server", || Server::of(env.store()).is_some());
    let server = env.serve("--listen 127.0.0.1:0");
    env.sbx("repo list").ok();
    assert_contains(&server.stop().expect(0).stderr, "127.0.0.1");
}

#[test]
fn commands_reach_a_store_whose_path_is_too_long_for_a_socket() {
    let env = TestEnv::direct().with_store(&"long/".repeat(40));
    let mut server = env.sbx("serve").spawn();
    wait_until("the socket", || env.store().join("sbx.sock").exists());
    env.workspace("w");
    server.signal(Signal::TERM);
    assert_contains(&server.wait().expect(0).stderr, "sbx.v1.Sbx/Init");
}

#[test]
fn commands_lose_nothing_while_servers_come_and_go() {
    let env = TestEnv::direct();
    env.mkdir("d");
    let script = "for n in $(seq 15); do sbx commit --repo r --branch $0 --dir d --meta n=$n; done";
    let mut writers =
        ["a", "b", "c"].map(|branch| env.call("bash").args(["-ec", script, branch]).spawn());
    while !writers.iter_mut().all(|writer| writer.has_exited()) {
        env.serve("").stop().expect(0);
    }
    for (writer, branch) in writers.into_iter().zip(["a", "b", "c"]) {
        writer.wait().expect(0);
        assert_eq!(env.sbx(&format!("log -q --repo r {branch}")).ok().lines().count(), 15);
    }
}

#[test]
fn blocked_output_does_not_keep_the_store() {
    let env = TestEnv::direct();
    env.sh("mkdir d; truncate -s 40M d/f; sbx commit --repo r --dir d");
    let mut reader = env.sbx("cat main:f --repo r").into_command().spawn().unwrap();
    let mut output = reader.stdout.take().unwrap();
    output.read_exact(&mut [0]).unwrap();
    env.sbx("tag meanwhile --repo r").ok();
    assert_eq!(std::io::copy(&mut output, &mut std::io::sink()).unwrap(), (40 << 20) - 1);
    assert!(reader.wait().unwrap().success());
}

#[test]
fn a_server_started_on_demand_keeps_no_stream_and_leaves_when_unneeded() {
    let env = TestEnv::direct();
    let socket = env.store().join("sbx.sock");
    env.workspace("first");
    // Descriptor 7 stands for whatever else a shell or a CI runner leaves open.
    let watcher =
        |name| env.call("bash").args(["-c", "exec sbx op watch --after 0 7>&1 >$0", name]).spawn();
    let watchers = [watcher("one"), watcher("two")];
    wait_until("the server", || socket.exists());
    env.workspace("second");
    wait_until("both to hear of it", || {
        ["one", "two"].iter().all(|name| env.has(name) && env.read(name).contains("[second]"))
    });

    let holder = socket_peercred(UnixStream::connect(&socket).unwrap()).unwrap().pid;
    for entry in std::fs::read_dir(format!("/proc/{}/fd", holder.as_raw_nonzero())).unwrap() {
        let target = entry.unwrap().path().read_link().unwrap_or_default();
        assert!(!target.to_string_lossy().starts_with("pipe:"), "it holds {target:?}");
    }
    drop(watchers);
    wait_until("the server to leave", || !socket.exists());
    assert_eq!(env.sbx("repo list -q").ok(), "first\nsecond\n");
}

#[tokio::test(flavor = "multi_thread")]
async fn calls_are_logged_as_json_and_counted() {
    let mut served = Served::start("").await;
    put(&mut served.owner, "r", "main", b"x").await;
    refused(read(&mut served.owner, "r", "main", "absent\n").await, Code::NotFound);
    let metrics = served.metrics();
    assert_contains(&metrics, "sbx_calls_total{method=\"sbx.v1.Sbx/Upload\",code=\"Ok\"} 1\n");
    assert_contains(
        &metrics,
        "sbx_calls_total{method=\"sbx.v1.Sbx/ReadFile\",code=\"NotFound\"} 1\n",
    );
    assert_contains(
        &metrics,
        "sbx_call_seconds_bucket{method=\"sbx.v1.Sbx/Upload\",le=\"+Inf\"} 1\n",
    );

    let log = served.server.stop().expect(0).stderr;
    let events: Vec<serde_json::Value> =
        log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let upload = events.iter().find(|event| event["method"] == "/sbx.v1.Sbx/Upload").unwrap();
    assert_eq!((&upload["code"], &upload["actor"]), (&"Ok".into(), &served.info.actor.into()));
}
