//! Who may measure, prune, collect, repair and purge.

use sbx_proto::maintenance_client::MaintenanceClient;
use sbx_proto::*;
use tonic::Code;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::Channel;

use crate::support::*;

/// With a token made by `sbx token create ARGS`.
async fn with_token(
    served: &Served,
    args: &str,
) -> MaintenanceClient<InterceptedService<Channel, Bearer>> {
    let secret = served.env.sbx(&format!("token create -q {args}")).line();
    let endpoint = Channel::from_shared(format!("http://{}", served.info.tcp_addresses[0]));
    let channel = endpoint.unwrap().connect().await.unwrap();
    MaintenanceClient::with_interceptor(channel, Bearer(Some(secret)))
}

fn prune(repo: &str) -> PruneRequest {
    PruneRequest { scope: scope(repo, ""), keep_last: Some(1), ..Default::default() }
}

fn purge() -> PurgeRequest {
    PurgeRequest { scope: scope("r", ""), path: b"f".to_vec(), confirm: true, ..Default::default() }
}

#[tokio::test(flavor = "multi_thread")]
async fn each_call_needs_its_level_and_no_token_may_purge() {
    let mut served = Served::start("").await;
    let old = put(&mut served.owner, "r", "main", b"old").await;
    put(&mut served.owner, "r", "main", b"new").await;
    let tokens = [
        "--repos r --access read",
        "--repos * --access write",
        "--repos r --access admin",
        "--repos * --access admin",
    ];
    for (level, token) in tokens.into_iter().enumerate() {
        let mut client = with_token(&served, &format!("t{level} {token}")).await;
        let results = [
            (0, client.disk_usage(DiskUsageRequest::default()).await.err()),
            (2, client.prune(prune("r")).await.err()),
            (3, client.gc(GcRequest { dry_run: true, ..Default::default() }).await.err()),
            (3, client.gc(GcRequest::default()).await.err()),
            (3, client.repair(RepairRequest::default()).await.err()),
            (4, client.purge(purge()).await.err()),
        ];
        for (index, (needed, failure)) in results.into_iter().enumerate() {
            let expected = (level < needed).then_some(Code::PermissionDenied);
            assert_eq!(failure.map(|status| status.code()), expected, "{token}, call {index}");
        }
        assert_eq!(read(&mut served.owner, "r", &old, "f").await.is_ok(), level < 2, "{token}");
        read(&mut served.owner, "r", "main", "f").await.unwrap();
    }
    MaintenanceClient::new(unix_channel(&served.server).await).purge(purge()).await.unwrap();
    refused(read(&mut served.owner, "r", "main", "f").await, Code::NotFound);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_tenant_neither_measures_nor_prunes_another() {
    let mut served = Served::start("").await;
    for repo in ["mine", "theirs"] {
        put(&mut served.owner, repo, "main", b"shared").await;
    }
    let mut client = with_token(&served, "tenant --repos mine --access admin").await;
    refused(client.prune(prune("theirs")).await, Code::PermissionDenied);
    let theirs = DiskUsageRequest { repo: "theirs".into() };
    refused(client.disk_usage(theirs).await, Code::PermissionDenied);

    let usage = client.disk_usage(DiskUsageRequest::default()).await.unwrap().into_inner();
    let [repo] = &usage.repos[..] else { panic!("{usage:?}") };
    assert_eq!((repo.name.as_str(), repo.unique_bytes), ("mine", 6));
    assert_eq!((repo.stored_bytes, repo.exclusive_bytes, usage.totals), (0, 0, None));
}
