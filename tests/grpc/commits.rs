//! Many callers at once, races, retries and cancellation.

use std::collections::BTreeSet;
use std::time::Duration;

use sbx_proto::upload_request::Part;
use sbx_proto::*;
use tokio::task::JoinSet;
use tonic::Code;

use crate::common::{MIB, noise};
use crate::support::*;

const CLIENTS: usize = 64;

#[tokio::test(flavor = "multi_thread")]
async fn sixty_four_clients_on_their_own_branches_lose_nothing() {
    let mut served = Served::start("").await;
    let mut clients = JoinSet::new();
    for number in 0..CLIENTS {
        let (mut client, dir) = (served.connect().await, served.env.mkdir(format!("d{number}")));
        clients.spawn(async move {
            let mut ids = Vec::new();
            for step in 0..3 {
                dir.write("f", format!("{number} {step}"));
                let request = commit_dir("fleet", &format!("b{number}"), bytes(dir.path().into()));
                ids.push(client.commit(request).await.unwrap().into_inner().id);
            }
            (number, ids)
        });
    }
    for (number, ids) in clients.join_all().await {
        let logged = history(&mut served.owner, "fleet", &format!("b{number}")).await;
        assert!(logged.iter().rev().map(|commit| &commit.id).eq(&ids));
        for (step, id) in ids.iter().enumerate() {
            let content = read(&mut served.owner, "fleet", id, "f").await.unwrap();
            assert_eq!(content, format!("{number} {step}").as_bytes());
        }
    }
    served.env.sbx("verify").ok();
}

#[tokio::test(flavor = "multi_thread")]
async fn exactly_one_racer_wins_each_tip() {
    let mut served = Served::start("").await;
    let mut tip = "none".to_owned();
    for round in 0..3 {
        let mut racers = JoinSet::new();
        for number in 0..CLIENTS {
            let mut client = served.connect().await;
            let request = CommitRequest { expect: tip.clone(), ..commit_to("race", "main") };
            let tar = tar_of(&[("f", format!("{round} {number}").as_bytes())]);
            racers.spawn(async move { upload_tar(&mut client, request, &tar).await });
        }
        let (won, lost): (Vec<_>, Vec<_>) =
            racers.join_all().await.into_iter().partition(Result::is_ok);
        assert_eq!(won.len(), 1);
        tip = won[0].as_ref().unwrap().get_ref().id.clone();
        for loss in lost {
            let details = refused(loss, Code::Aborted);
            assert_eq!(
                (details.reason.as_str(), &details.metadata["actual"]),
                ("BRANCH_MOVED", &tip)
            );
        }
    }
    assert_eq!(history(&mut served.owner, "race", "main").await.len(), 3);
}

#[tokio::test(flavor = "multi_thread")]
async fn racers_that_expect_nothing_are_kept_or_told() {
    let mut served = Served::start("").await;
    let mut racers = JoinSet::new();
    for number in 0..CLIENTS {
        let (mut client, tar) =
            (served.connect().await, tar_of(&[("f", number.to_string().as_bytes())]));
        racers.spawn(async move { upload_tar(&mut client, commit_to("race", "main"), &tar).await });
    }
    let mut acknowledged = BTreeSet::new();
    for answer in racers.join_all().await {
        match answer {
            Ok(reply) => assert!(acknowledged.insert(reply.into_inner().id)),
            lost => assert_eq!(refused(lost, Code::Aborted).reason, "BRANCH_MOVED"),
        }
    }
    let logged = history(&mut served.owner, "race", "main").await;
    assert_eq!(BTreeSet::from_iter(logged.into_iter().map(|commit| commit.id)), acknowledged);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_retry_makes_no_second_commit_even_after_a_kill() {
    let served = Served::start("").await;
    served.env.write("dir/f", "one");
    let request = CommitRequest {
        request_id: "step-1".into(),
        expect: "none".into(),
        ..commit_dir("r", "main", served.path("dir"))
    };
    let mut retries = JoinSet::new();
    for _ in 0..8 {
        let (mut client, request) = (served.connect().await, request.clone());
        retries.spawn(async move { client.commit(request).await.unwrap().into_inner() });
    }
    let replies = retries.join_all().await;
    assert!(replies.iter().all(|reply| reply.id == replies[0].id));
    assert_eq!(replies.iter().filter(|reply| !reply.replayed).count(), 1);

    served.server.kill();
    served.env.write("dir/f", "two");
    let mut served = Served::start_in(served.env, "").await;
    let again = served.owner.commit(request.clone()).await.unwrap().into_inner();
    assert_eq!((&again.id, again.replayed), (&replies[0].id, true));
    let different = CommitRequest { message: "another".into(), ..request };
    refused(served.owner.commit(different).await, Code::FailedPrecondition);
    assert_eq!(history(&mut served.owner, "r", "main").await.len(), 1);
}

/// 8 GiB to hash, which no machine does before the test gives up on the call.
fn slow_commit(served: &Served) -> CommitRequest {
    served.env.write("image", noise(1, 32 * MIB));
    let disk = |number| Disk { name: format!("d{number}"), path: served.path("image") };
    let snapshot = SnapshotSource {
        memory: served.path("image"),
        vmstate: served.path("image"),
        disks: (0..250).map(disk).collect(),
        ..SnapshotSource::default()
    };
    CommitRequest {
        source: Some(commit_request::Source::Snapshot(snapshot)),
        ..commit_to("r", "main")
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_deadline_stops_the_work_and_moves_no_ref() {
    let mut served = Served::start("").await;
    let mut request = tonic::Request::new(slow_commit(&served));
    request.set_timeout(Duration::from_millis(500));
    assert!(served.owner.commit(request).await.is_err());
    // The client gives up by itself, perhaps before the server has taken the call up.
    let counted = r#"sbx_calls_total{method="sbx.v1.Sbx/Commit",code="#;
    crate::common::wait_until("the call to end", || served.metrics().contains(counted));
    crate::common::assert_contains(&served.metrics(), &format!(r#"{counted}"Cancelled"}} 1"#));
    served.wait_for_running_calls(0);
    assert_eq!(served.tip("r", "main"), None);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_long_call_reports_progress_until_it_is_cancelled() {
    let mut served = Served::start("").await;
    let mut request = tonic::Request::new(slow_commit(&served));
    request.metadata_mut().insert("sbx-call-id", "big".parse().unwrap());
    let mut client = served.connect().await;
    let commit = tokio::spawn(async move { client.commit(request).await });
    served.wait_for_running_calls(1);
    let watch = served.owner.watch_progress(WatchProgressRequest { call_id: "big".into() }).await;
    let mut progress = watch.unwrap().into_inner();
    while next(&mut progress).await.unwrap().unwrap().done_bytes == 0 {}

    commit.abort();
    while next(&mut progress).await.unwrap().is_some() {}
    assert_eq!(served.tip("r", "main"), None);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_upload_without_its_finish_commits_nothing() {
    let mut served = Served::start("").await;
    let parts = vec![header(commit_to("r", "main")), Part::Tar(tar_of(&[("f", b"whole")]))];
    refused(upload(&mut served.owner, parts).await, Code::InvalidArgument);
    assert_eq!(served.tip("r", "main"), None);
}
