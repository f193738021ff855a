//! Merging over gRPC, with no workspace.

use sbx_proto::merges_client::MergesClient;
use sbx_proto::{
    MergeOptions, MergeOutcome, MergeRequest, Resolution, ResolutionKind, RestoreRequest, Scope,
};
use tonic::transport::Endpoint;
use tonic::{Code, Request};

use crate::common::TestEnv;

fn scope() -> Option<Scope> {
    Some(Scope { repo: "ws".into(), ..Scope::default() })
}

fn request(expect: &str, resolutions: &[(&str, ResolutionKind, &str)]) -> MergeRequest {
    let resolutions = resolutions.iter().map(|&(path, kind, content)| Resolution {
        path: path.into(),
        kind: kind.into(),
        content: content.into(),
    });
    let options = MergeOptions {
        resolutions: resolutions.collect(),
        expect: expect.into(),
        ..MergeOptions::default()
    };
    MergeRequest {
        scope: scope(),
        rev: "side/1".into(),
        options: Some(options),
        ..MergeRequest::default()
    }
}

fn diverge(env: &TestEnv) {
    env.workspace("ws").sh(
        "echo 0 | tee a b c d; seq 9 > e; sbx commit; sbx fork -n 1 --to ../side
         echo 1 | tee a b c d; mv e e1; sbx commit
         cd ../side/1; echo 2 | tee a b c d; mv e e2; sbx commit",
    );
}

#[tokio::test]
async fn conflicts_come_back_as_data_and_resolutions_settle_them() {
    let env = TestEnv::direct();
    diverge(&env);
    let server = env.serve("");
    let mut client =
        MergesClient::connect(format!("unix://{}", server.socket().display())).await.unwrap();
    let first = client.merge(request("", &[])).await.unwrap().into_inner();
    assert_eq!(
        (first.outcome(), first.id.as_str(), first.conflict_count),
        (MergeOutcome::Conflicted, "", 5)
    );
    assert_eq!(first.conflicts[0].marked, b"<<<<<<< HEAD\n1\n=======\n2\n>>>>>>> side/1\n");
    let rename = &first.conflicts[4];
    let sides = [&rename.base, &rename.ours, &rename.theirs].map(|side| side.clone().unwrap().path);
    assert_eq!((rename.kind.as_str(), sides), ("rename", ["e", "e1", "e2"].map(Vec::from)));

    let all = [
        ("a", ResolutionKind::Content, "3\n"),
        ("b", ResolutionKind::Theirs, ""),
        ("c", ResolutionKind::Base, ""),
        ("d", ResolutionKind::Delete, ""),
        ("e", ResolutionKind::Theirs, ""),
    ];
    assert_eq!(client.merge(request("", &all[..3])).await.unwrap().into_inner().conflict_count, 2);
    for (bad, code) in [
        (request("", &[("z", ResolutionKind::Ours, "")]), Code::InvalidArgument),
        (request("", &[("a", ResolutionKind::Unspecified, "")]), Code::InvalidArgument),
        (request("", &[all[0], all[0]]), Code::InvalidArgument),
        (request(&first.bases[0], &all), Code::Aborted),
    ] {
        assert_eq!(client.merge(bad).await.unwrap_err().code(), code);
    }
    assert_eq!(env.sbx("show -q --repo ws main").line(), first.ours);
    let last = client.merge(request(&first.ours, &all)).await.unwrap().into_inner();
    assert_eq!(env.sbx("show -q --repo ws main").line(), last.id);
    assert_eq!(
        env.sh("sbx checkout main --repo ws --to out >&2; cd out; echo *; cat a b c"),
        "a b c e2\n3\n2\n0\n"
    );
}

#[tokio::test]
async fn a_token_merges_only_what_it_may_write_and_names_no_host_path() {
    let env = TestEnv::direct();
    diverge(&env);
    let foreign = env.workspace("other").sh("touch secret; sbx commit -q");
    let server = env.serve("");
    let channel = Endpoint::from_shared(format!("unix://{}", server.socket().display()))
        .unwrap()
        .connect()
        .await
        .unwrap();
    let client = |args: &str| {
        let bearer = format!("Bearer {}", env.sbx(&format!("token create -q {args}")).line());
        MergesClient::with_interceptor(channel.clone(), move |mut request: Request<()>| {
            request.metadata_mut().insert("authorization", bearer.parse().unwrap());
            Ok(request)
        })
    };
    let (mut reader, mut writer) =
        (client("reader --access read --repos ws"), client("writer --access write --repos ws"));
    assert_eq!(reader.merge(request("", &[])).await.unwrap_err().code(), Code::PermissionDenied);
    assert_eq!(writer.merge(request("", &[])).await.unwrap().into_inner().conflict_count, 5);
    let foreign = MergeRequest { rev: foreign.trim().into(), ..request("", &[]) };
    assert_eq!(writer.merge(foreign).await.unwrap_err().code(), Code::NotFound);
    let to = env.join("out").into_os_string().into_encoded_bytes();
    let restore = RestoreRequest {
        scope: scope(),
        rev: "main".into(),
        paths: vec!["a".into()],
        to,
        ..RestoreRequest::default()
    };
    assert_eq!(writer.restore(restore).await.unwrap_err().code(), Code::PermissionDenied);
}
