//! What a token for one repo may do with remotes and archives, over gRPC.

use sbx_proto::import_stream_request::Part;
use sbx_proto::remotes_client::RemotesClient;
use sbx_proto::*;
use tonic::transport::Channel;
use tonic::{Code, Request};

use crate::common::{MIB, Server, TestEnv, noise};
use crate::place::{Host, Place, files_under};

/// A host on which repo `ws` has pushed a file, and a token for repo `tenant`, which has the same remote.
struct Tenant {
    client: RemotesClient<Channel>,
    secret: String,
    _server: Server,
    host: Host,
    place: Place,
}

impl Tenant {
    async fn start() -> Self {
        let place = Place::directory();
        let host = place.host_in(TestEnv::direct());
        host.commit_noise("file", 1, MIB);
        host.sbx("push").ok();
        host.sbx(&format!("remote add origin {} --repo tenant", place.address())).ok();
        let secret = host.env.sbx("token create -q tenant --repos tenant --access write").line();
        let server = host.env.serve("--listen 127.0.0.1:0");
        let owner =
            sbx_client::SbxClient::connect(format!("unix://{}", server.socket().display())).await;
        let info = owner.unwrap().info(InfoRequest {}).await.unwrap().into_inner();
        let client =
            RemotesClient::connect(format!("http://{}", info.tcp_addresses[0])).await.unwrap();
        Self { client, secret, _server: server, host, place }
    }

    fn request<T>(&self, message: T) -> Request<T> {
        let mut request = Request::new(message);
        request
            .metadata_mut()
            .insert("authorization", format!("Bearer {}", self.secret).parse().unwrap());
        request
    }

    async fn pull(&self, request: PullRequest) -> Result<TransferReply, Code> {
        let reply =
            self.client.clone().pull(self.request(PullRequest { scope: scope(), ..request })).await;
        reply.map(|reply| reply.into_inner()).map_err(|status| status.code())
    }
}

fn scope() -> Option<Scope> {
    Some(Scope { repo: "tenant".into(), ..Scope::default() })
}

#[tokio::test(flavor = "multi_thread")]
async fn a_token_chooses_no_host_and_no_path() {
    let tenant = Tenant::start().await;
    let mut client = tenant.client.clone();
    let remote = Remote { name: "own".into(), url: tenant.place.address(), ..Remote::default() };
    let added = client
        .add_remote(tenant.request(AddRemoteRequest {
            scope: scope(),
            remote: Some(remote),
            for_new_repos: false,
        }))
        .await;
    assert_eq!(added.unwrap_err().code(), Code::PermissionDenied);
    let credentials =
        Some(AwsCredentials { region: "elsewhere".into(), ..AwsCredentials::default() });
    assert_eq!(
        tenant.pull(PullRequest { credentials, ..PullRequest::default() }).await,
        Err(Code::PermissionDenied)
    );
    let file = tenant.host.join("file").into_os_string().into_encoded_bytes();
    let imported = client
        .import(tenant.request(ImportRequest { scope: scope(), file, ..ImportRequest::default() }))
        .await;
    assert_eq!(imported.unwrap_err().code(), Code::PermissionDenied);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_pull_gains_nothing_that_the_remote_only_names() {
    let tenant = Tenant::start().await;
    let pack = &files_under(&tenant.place.path().join("packs"))[0];
    let whole = std::fs::read(pack).unwrap();
    std::fs::write(pack, &whole[..whole.len() / 2]).unwrap();
    assert_eq!(tenant.pull(PullRequest::default()).await, Err(Code::DataLoss));
    assert_eq!(
        tenant.pull(PullRequest { lazy: true, ..PullRequest::default() }).await,
        Err(Code::PermissionDenied)
    );
    assert_eq!(tenant.host.sbx("branch --repo tenant -q").ok(), "");

    std::fs::write(pack, whole).unwrap();
    let before = tenant.host.pack_bytes();
    let pulled = tenant.pull(PullRequest::default()).await.unwrap();
    assert!(pulled.traffic.unwrap().received_bytes > MIB);
    assert_eq!(tenant.host.pack_bytes(), before, "it is proved, and not stored twice");
    assert!(tenant.host.sbx("cat main:file --repo tenant").bytes() == noise(1, MIB));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_bundle_is_streamed_in_and_out() {
    let tenant = Tenant::start().await;
    let mut client = tenant.client.clone();
    let bundle = tenant.host.sbx("export --format bundle -o -").bytes();
    let header = Part::Header(ImportRequest { scope: scope(), ..ImportRequest::default() });
    let unfinished = [header, Part::Data(bundle)];
    let stream = |parts: Vec<Part>| {
        tokio_stream::iter(parts.into_iter().map(|part| ImportStreamRequest { part: Some(part) }))
    };
    let cut = client.import_stream(tenant.request(stream(unfinished.to_vec()))).await;
    assert_eq!(cut.unwrap_err().code(), Code::InvalidArgument);
    let imported = client
        .import_stream(tenant.request(stream([&unfinished[..], &[Part::Finish(true)]].concat())))
        .await;
    assert_eq!(imported.unwrap().into_inner().id, tenant.host.tip("main"));

    let request = ExportRequest { scope: scope(), rev: "main".into(), ..ExportRequest::default() };
    let (mut replies, mut tar) =
        (client.export(tenant.request(request)).await.unwrap().into_inner(), Vec::new());
    while let Some(reply) = replies.message().await.unwrap() {
        tar.extend(reply.data);
    }
    assert!(tenant.host.call("tar").args(["-xO", "./file"]).stdin(tar).bytes() == noise(1, MIB));
}
