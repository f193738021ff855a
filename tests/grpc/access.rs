//! Tokens, TLS, and the owner's socket.

use std::os::unix::fs::PermissionsExt;

use sbx_proto::commit_request::Source;
use sbx_proto::*;
use tonic::Code;
use tonic::transport::{Certificate, ClientTlsConfig, Endpoint};

use crate::common::{MIB, TestEnv, assert_contains, assert_lacks, exit, noise};
use crate::support::*;

#[tokio::test(flavor = "multi_thread")]
async fn tcp_needs_a_live_token_whose_secret_is_kept_nowhere() {
    let served = Served::start("").await;
    let secret = served.env.sbx("token create ci --repos * --access write -q").line();
    for wrong in [None, Some(""), Some("sbx_00"), Some(&secret[..secret.len() - 1])] {
        refused(served.connect_tcp(wrong).await.info(InfoRequest {}).await, Code::Unauthenticated);
    }
    let mut client = served.connect_tcp(Some(&secret)).await;
    put(&mut client, "r", "main", b"x").await;
    assert_eq!(served.env.sbx("op log -n 1").json()["operations"][0]["actor"], "ci");
    assert_eq!(served.env.sbx("token list -q").line(), "ci");
    served.env.sbx("token create ci --repos r").fails(exit::REFUSED);

    let mut watch = client.watch(WatchRequest::default()).await.unwrap().into_inner();
    next(&mut watch).await.unwrap();
    served.env.sbx("token revoke ci").ok();
    refused(client.info(InfoRequest {}).await, Code::Unauthenticated);
    while next(&mut watch).await.is_ok_and(|message| message.is_some()) {}
    served.env.sbx("undo --repo r").run();
    refused(client.info(InfoRequest {}).await, Code::Unauthenticated);

    assert_lacks(&served.server.stop().stderr, &secret);
    served.env.call("grep").args(["-rqaF", &secret]).arg(served.env.store()).fails(1);
}

#[tokio::test(flavor = "multi_thread")]
async fn each_level_allows_only_its_own() {
    let mut served = Served::start("").await;
    put(&mut served.owner, "r", "main", b"x").await;
    for (level, token) in [
        "--repos r --access read",
        "--repos r --access write",
        "--repos r --access admin",
        "--repos * --access admin",
    ]
    .into_iter()
    .enumerate()
    {
        let mut client = served.with_token(&format!("t{level} {token}")).await;
        let tag = CreateRefRequest {
            scope: scope("r", ""),
            kind: RefKind::Tag.into(),
            name: format!("t{level}"),
            ..Default::default()
        };
        let setting = |repo: &str| SetConfigRequest {
            repo: repo.into(),
            key: "undo-window".into(),
            value: "1d".into(),
        };
        let results = [
            (0, read(&mut client, "r", "main", "f").await.err()),
            (1, client.create_ref(tag).await.err()),
            (2, client.set_config(setting("r")).await.err()),
            (3, client.set_config(setting("")).await.err()),
            (3, client.list_tokens(ListTokensRequest::default()).await.err()),
            (3, client.verify(VerifyRequest::default()).await.err()),
        ];
        for (index, (needed, failure)) in results.into_iter().enumerate() {
            let expected = (level < needed).then_some(Code::PermissionDenied);
            assert_eq!(failure.map(|status| status.code()), expected, "{token}, call {index}");
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn undoing_takes_the_rights_that_doing_took() {
    let mut served = Served::start("").await;
    put(&mut served.owner, "r", "main", b"x").await;
    let mut writer = served.with_token("writer --repos r --access write").await;
    let mut admin = served.with_token("admin --repos r --access admin").await;
    let undo = |operation: &str| UndoRequest {
        scope: scope("r", ""),
        operation: operation.into(),
        ..Default::default()
    };
    let last = || served.env.sbx("op log -n 1").json()["operations"][0]["sequence"].to_string();

    served.env.sbx("config set --repo r quota 1G").ok();
    refused(admin.undo(undo(&last())).await, Code::PermissionDenied);

    served.env.sbx("config set --repo r keep-last 1").ok();
    refused(writer.undo(undo(&last())).await, Code::PermissionDenied);
    admin.undo(undo(&last())).await.unwrap();
    refused(writer.undo(undo(&last())).await, Code::PermissionDenied);

    served.env.sbx("repo rm r").ok();
    refused(writer.undo(undo("")).await, Code::PermissionDenied);
    admin.undo(undo("")).await.unwrap();
    refused(writer.undo(undo(&last())).await, Code::PermissionDenied);
    assert_eq!(served.env.sbx("config get --repo r quota").line(), "1G");

    put(&mut writer, "r", "main", b"y").await;
    writer.undo(undo("")).await.unwrap();
    writer.undo(undo(&last())).await.unwrap();
    assert_eq!(read(&mut writer, "r", "main", "f").await.unwrap(), b"y");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_token_does_not_reach_a_repo_that_was_deleted_before_it_was_made() {
    let served = Served::start("").await;
    let mut old = served.with_token("old --repos r --access admin").await;
    put(&mut old, "r", "main", b"private").await;
    served.env.sbx("repo rm r").ok();
    let mut new = served.with_token("new --repos r --access admin").await;
    let listed = new.list_operations(ListOperationsRequest::default()).await.unwrap();
    assert_eq!(listed.into_inner().operations, []);
    let undo = UndoRequest { scope: scope("r", ""), ..Default::default() };
    refused(new.undo(undo.clone()).await, Code::NotFound);
    old.undo(undo).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_token_learns_nothing_of_other_repos() {
    let mut served = Served::start("").await;
    let shared = noise(1, MIB);
    let hidden = put(&mut served.owner, "theirs", "main", &shared).await;
    served.env.workspace("their-workspace");
    let mut client = served.with_token("tenant --repos mine* --access admin").await;
    let own = upload_tar(&mut client, commit_to("mine", "main"), &tar_of(&[("f", &shared)]))
        .await
        .unwrap()
        .into_inner();
    let fresh =
        upload_tar(&mut client, commit_to("mine2", "main"), &tar_of(&[("f", &noise(2, MIB))]))
            .await
            .unwrap()
            .into_inner();
    assert_eq!(own.stats, fresh.stats, "sizes tell what the store already had");
    let show = |repo| ShowRequest { scope: scope(repo, ""), ..Default::default() };
    let shown = client.show(show("mine")).await.unwrap().into_inner().stats;
    assert_eq!(shown, client.show(show("mine2")).await.unwrap().into_inner().stats);

    for repo in ["theirs", "absent"] {
        refused(read(&mut client, repo, "main", "f").await, Code::PermissionDenied);
        refused(
            upload_tar(&mut client, commit_to(repo, "main"), &tar_of(&[])).await,
            Code::PermissionDenied,
        );
    }
    for rev in [&hidden[..], &hidden[..8]] {
        refused(read(&mut client, "mine", rev, "f").await, Code::NotFound);
        let branch = CreateRefRequest {
            scope: scope("mine", ""),
            name: "taken".into(),
            rev: rev.into(),
            ..Default::default()
        };
        refused(client.create_ref(branch).await, Code::NotFound);
        let child = CommitRequest { parent: rev.into(), ..commit_to("mine", "child") };
        refused(upload_tar(&mut client, child, &tar_of(&[])).await, Code::NotFound);
    }
    refused(
        client
            .undo(UndoRequest {
                scope: scope("mine", ""),
                operation: "1".into(),
                ..Default::default()
            })
            .await,
        Code::NotFound,
    );

    let repos = client.list_repos(ListReposRequest::default()).await.unwrap().into_inner().repos;
    assert!(repos.iter().map(|repo| &repo.name).eq(["mine", "mine2"]));
    let workspaces = client.list_workspaces(ListWorkspacesRequest::default()).await;
    assert_eq!(workspaces.unwrap().into_inner(), ListWorkspacesReply::default());
    let log = client.list_operations(ListOperationsRequest::default()).await.unwrap().into_inner();
    assert!(log.operations.iter().map(|operation| &operation.repo).eq(["mine2", "mine"]));
    let mut watch = client
        .watch(WatchRequest { repo: String::new(), after: Some(0) })
        .await
        .unwrap()
        .into_inner();
    next(&mut watch).await.unwrap();
    assert_eq!(next(&mut watch).await.unwrap().unwrap().operation.unwrap().repo, "mine");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_token_names_only_its_own_directories() {
    let served = Served::start("").await;
    served
        .env
        .sh("mkdir -p granted/ok granted2 private; echo secret > private/f; echo x > granted/ok/f
         ln -s ../private granted/out; ln -s ../private/new granted/dangling; ln -s ok granted/in");
    let mut none = served.with_token("none --repos r --access write").await;
    refused(
        none.commit(commit_dir("r", "main", served.path("granted/ok"))).await,
        Code::PermissionDenied,
    );

    let mut client = served.with_token("some --repos r --access write --dir granted").await;
    client.commit(commit_dir("r", "main", served.path("granted/in"))).await.unwrap();
    let checkout = |to| CheckoutRequest {
        scope: scope("r", ""),
        rev: "main".into(),
        to,
        ..Default::default()
    };
    client.checkout(checkout(served.path("granted/copy"))).await.unwrap();

    let inside = served.path("granted/ok");
    for name in [
        "private",
        "private/absent",
        "granted2",
        "granted/../private",
        "granted/out",
        "granted/out/new",
        "granted/dangling",
        "granted/dangling/",
        "granted/absent/../../private",
    ] {
        let path = served.path(name);
        let file = served.path("granted/ok/f");
        let snapshot = SnapshotSource { memory: file.clone(), vmstate: file, ..Default::default() };
        let disk = Disk { name: "root".into(), path: path.clone() };
        for source in [
            Source::Dir(path.clone()),
            Source::Overlay(OverlaySource {
                upper: inside.clone(),
                lowers: vec![path.clone()],
                ..Default::default()
            }),
            Source::Snapshot(SnapshotSource { memory: path.clone(), ..snapshot.clone() }),
            Source::Snapshot(SnapshotSource { disks: vec![disk], ..snapshot }),
            Source::Firecracker(FirecrackerSource { socket: path.clone(), diff: false }),
        ] {
            let request = CommitRequest { source: Some(source), ..commit_to("r", "other") };
            assert_eq!(
                refused(client.commit(request).await, Code::PermissionDenied).reason,
                "PATH_DENIED",
                "{name}"
            );
        }
        refused(client.checkout(checkout(path.clone())).await, Code::PermissionDenied);
        let fork =
            ForkRequest { scope: scope("r", ""), count: 1, to: path.clone(), ..Default::default() };
        refused(client.fork(fork).await, Code::PermissionDenied);
        refused(
            client.init(InitRequest { dir: path, repo: "r".into(), ..Default::default() }).await,
            Code::PermissionDenied,
        );
    }

    served.env.sh("mkdir granted/forks private/empty; ln -s ../../private/empty granted/forks/1");
    let fork = ForkRequest {
        scope: scope("r", ""),
        count: 1,
        to: served.path("granted/forks"),
        ..Default::default()
    };
    assert!(client.fork(fork).await.is_err());
    assert_eq!(served.env.dir("private").snapshot().paths(), ["empty", "f"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_granted_directory_opens_neither_the_store_nor_the_workspace_around_it() {
    let served = Served::start("").await;
    let workspace = served.env.workspace("r");
    workspace.write("sub/f", "x");
    workspace.commit("first");
    let mut client = served.with_token("sub --repos * --access admin --dir r/sub").await;
    let scope = Some(Scope { dir: served.path("r/sub"), ..Scope::default() });
    refused(
        client.rollback(RollbackRequest { scope, ..Default::default() }).await,
        Code::PermissionDenied,
    );
    let wider = Token {
        name: "wider".into(),
        repos: vec!["*".into()],
        access: Access::Admin.into(),
        dirs: vec![served.path("")],
        ..Token::default()
    };
    refused(
        client.create_token(CreateTokenRequest { token: Some(wider) }).await,
        Code::PermissionDenied,
    );

    let mut client = served.with_token("all --repos x --access write --dir .").await;
    refused(
        client.commit(commit_dir("x", "main", served.path("store/packs"))).await,
        Code::PermissionDenied,
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn tls_is_served_and_still_needs_a_token() {
    let env = TestEnv::direct();
    env.sh("openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out cert.pem -subj /CN=localhost \
            -addext subjectAltName=DNS:localhost -addext basicConstraints=critical,CA:FALSE");
    assert_contains(
        &env.sbx("serve --tls-cert key.pem --tls-key cert.pem").fails(exit::USAGE),
        "cert.pem",
    );
    let served = Served::start_in(env, "--tls-cert cert.pem --tls-key key.pem").await;
    let secret = served.env.sbx("token create ci --repos * -q").line();
    let trust = ClientTlsConfig::new()
        .ca_certificate(Certificate::from_pem(served.env.read("cert.pem")))
        .domain_name("localhost");
    let endpoint =
        Endpoint::from_shared(format!("https://{}", served.info.tcp_addresses[0])).unwrap();
    let channel = endpoint.tls_config(trust).unwrap().connect().await.unwrap();
    let info = client(channel.clone(), Some(&secret)).info(InfoRequest {}).await;
    assert_eq!(info.unwrap().into_inner().actor, "ci");
    refused(client(channel, None).info(InfoRequest {}).await, Code::Unauthenticated);
    let plain = Endpoint::from_shared(format!("http://{}", served.info.tcp_addresses[0])).unwrap();
    assert!(client(plain.connect_lazy(), Some(&secret)).info(InfoRequest {}).await.is_err());
}

#[tokio::test(flavor = "multi_thread")]
async fn unix_sockets_are_private_and_never_replace_a_file() {
    let env = TestEnv::direct();
    env.write("precious", "data");
    env.sbx("serve --listen unix:precious").fails(exit::FAILED);
    assert_eq!(env.read("precious"), "data");
    let served = Served::start_in(env, "--listen unix:extra.sock").await;
    for socket in [served.server.socket().to_owned(), served.env.join("extra.sock")] {
        assert_eq!(socket.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    }
}
