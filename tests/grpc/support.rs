//! A running server, clients of it, and requests that many tests make.

use std::io::{Read, Write};
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::time::Duration;

use sbx_proto::commit_request::Source;
use sbx_proto::sbx_client::SbxClient;
use sbx_proto::upload_request::Part;
use sbx_proto::*;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use tokio_stream::wrappers::ReceiverStream;
use tonic::service::Interceptor;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Request, Response, Status};
use tonic_types::StatusExt;

use crate::common::{Server, TestEnv};

pub type Client = SbxClient<InterceptedService<Channel, Bearer>>;
pub type Answer<T> = Result<Response<T>, Status>;

#[derive(Clone)]
pub struct Bearer(pub Option<String>);

impl Interceptor for Bearer {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        if let Some(secret) = &self.0 {
            request
                .metadata_mut()
                .insert("authorization", format!("Bearer {secret}").parse().unwrap());
        }
        Ok(request)
    }
}

/// A server on its store's socket and on a loopback port.
pub struct Served {
    // Before `env`, so that it stops before its store is removed.
    pub server: Server,
    pub env: TestEnv,
    pub owner: Client,
    pub info: InfoReply,
}

impl Served {
    pub async fn start(args: &str) -> Self {
        Self::start_in(TestEnv::direct(), args).await
    }

    pub async fn start_in(env: TestEnv, args: &str) -> Self {
        let server = env.serve(&format!("--listen 127.0.0.1:0 --metrics 127.0.0.1:0 {args}"));
        let mut owner = client(unix_channel(&server).await, None);
        let info = owner.info(InfoRequest {}).await.unwrap().into_inner();
        Self { server, env, owner, info }
    }

    /// A client with a connection of its own.
    pub async fn connect(&self) -> Client {
        client(unix_channel(&self.server).await, None)
    }

    pub async fn connect_tcp(&self, secret: Option<&str>) -> Client {
        let endpoint = Endpoint::from_shared(format!("http://{}", self.info.tcp_addresses[0]));
        client(endpoint.unwrap().connect().await.unwrap(), secret)
    }

    /// A client on TCP, with a token made by `sbx token create ARGS`.
    pub async fn with_token(&self, args: &str) -> Client {
        let secret = self.env.sbx(&format!("token create -q {args}")).line();
        self.connect_tcp(Some(&secret)).await
    }

    pub fn path(&self, name: &str) -> Vec<u8> {
        bytes(self.env.join(name))
    }

    /// Where a branch is, as the CLI says; `None` if it or its repo does not exist.
    pub fn tip(&self, repo: &str, branch: &str) -> Option<String> {
        let outcome = self.env.sbx(&format!("show -q {branch} --repo {repo}")).run();
        (outcome.status.code() != Some(4)).then(|| outcome.expect(0).text().trim().to_owned())
    }

    /// The body of the metrics page.
    pub fn metrics(&self) -> String {
        let mut stream = std::net::TcpStream::connect(&self.info.metrics_address).unwrap();
        stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
        let mut page = String::new();
        stream.read_to_string(&mut page).unwrap();
        page
    }

    pub fn wait_for_running_calls(&self, count: usize) {
        let line = format!("\nsbx_calls_running {count}\n");
        crate::common::wait_until(&line, || self.metrics().contains(&line));
    }
}

pub async fn unix_channel(server: &Server) -> Channel {
    let endpoint = Endpoint::from_shared(format!("unix:{}", server.socket().display()));
    endpoint.unwrap().connect().await.unwrap()
}

pub fn client(channel: Channel, secret: Option<&str>) -> Client {
    SbxClient::with_interceptor(channel, Bearer(secret.map(str::to_owned)))
}

pub fn bytes(path: PathBuf) -> Vec<u8> {
    path.into_os_string().into_vec()
}

pub fn scope(repo: &str, branch: &str) -> Option<Scope> {
    Some(Scope { repo: repo.into(), branch: branch.into(), ..Scope::default() })
}

pub fn commit_to(repo: &str, branch: &str) -> CommitRequest {
    CommitRequest { scope: scope(repo, branch), ..CommitRequest::default() }
}

pub fn commit_dir(repo: &str, branch: &str, dir: Vec<u8>) -> CommitRequest {
    CommitRequest { source: Some(Source::Dir(dir)), ..commit_to(repo, branch) }
}

pub fn header(commit: CommitRequest) -> Part {
    Part::Header(UploadHeader { commit: Some(commit), ..UploadHeader::default() })
}

pub fn tar_of(files: &[(&str, &[u8])]) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    for (name, content) in files {
        let mut header = tar_header(name, tar::EntryType::Regular, content.len());
        header.set_cksum();
        archive.append(&header, *content).unwrap();
    }
    archive.into_inner().unwrap()
}

/// Takes any name, even one that the `tar` crate would refuse.
pub fn tar_header(name: &str, kind: tar::EntryType, size: usize) -> tar::Header {
    let mut header = tar::Header::new_gnu();
    header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
    header.set_entry_type(kind);
    header.set_size(size as u64);
    header.set_mode(0o644);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(1);
    header
}

pub async fn upload(client: &mut Client, parts: Vec<Part>) -> Answer<CommitReply> {
    client
        .upload(tokio_stream::iter(
            parts.into_iter().map(|part| UploadRequest { part: Some(part) }),
        ))
        .await
}

pub async fn upload_tar(
    client: &mut Client,
    commit: CommitRequest,
    tar: &[u8],
) -> Answer<CommitReply> {
    let pieces = tar.chunks(300_001).map(|piece| Part::Tar(piece.to_vec()));
    upload(client, [header(commit)].into_iter().chain(pieces).chain([Part::Finish(true)]).collect())
        .await
}

/// Commits a tree that holds only the file `f`, and returns the id.
pub async fn put(client: &mut Client, repo: &str, branch: &str, content: &[u8]) -> String {
    let reply = upload_tar(client, commit_to(repo, branch), &tar_of(&[("f", content)])).await;
    reply.unwrap().into_inner().id
}

/// An upload that the test feeds at its own pace.
pub struct OpenUpload {
    parts: mpsc::Sender<UploadRequest>,
    pub call: JoinHandle<Answer<CommitReply>>,
}

impl OpenUpload {
    pub async fn start(
        client: &Client,
        commit: CommitRequest,
        prepare: impl FnOnce(&mut Request<ReceiverStream<UploadRequest>>),
    ) -> Self {
        let (parts, receiver) = mpsc::channel(4);
        let mut request = Request::new(ReceiverStream::new(receiver));
        prepare(&mut request);
        let mut client = client.clone();
        let upload =
            Self { parts, call: tokio::spawn(async move { client.upload(request).await }) };
        upload.send(header(commit)).await;
        upload
    }

    /// False once the server has stopped listening.
    pub async fn send(&self, part: Part) -> bool {
        self.parts.send(UploadRequest { part: Some(part) }).await.is_ok()
    }

    pub async fn finish(self) -> Answer<CommitReply> {
        self.send(Part::Finish(true)).await;
        drop(self.parts);
        self.call.await.unwrap()
    }
}

pub async fn read(
    client: &mut Client,
    repo: &str,
    rev: &str,
    path: &str,
) -> Result<Vec<u8>, Status> {
    let request = ReadFileRequest {
        scope: scope(repo, ""),
        rev: rev.into(),
        path: path.into(),
        ..Default::default()
    };
    let parts = collect(client.read_file(request).await).await?;
    Ok(parts.into_iter().flat_map(|part| part.data).collect())
}

pub async fn collect<T>(answer: Answer<tonic::Streaming<T>>) -> Result<Vec<T>, Status> {
    let (mut stream, mut all) = (answer?.into_inner(), Vec::new());
    while let Some(message) = next(&mut stream).await? {
        all.push(message);
    }
    Ok(all)
}

pub async fn next<T>(stream: &mut tonic::Streaming<T>) -> Result<Option<T>, Status> {
    tokio::time::timeout(Duration::from_secs(300), stream.message()).await.expect("the stream hung")
}

pub async fn history(client: &mut Client, repo: &str, branch: &str) -> Vec<Commit> {
    let request = LogRequest { scope: scope(repo, branch), ..LogRequest::default() };
    client.log(request).await.unwrap().into_inner().commits
}

/// Expects a failure with this code, and returns its typed details.
#[track_caller]
pub fn refused<T: std::fmt::Debug>(
    result: Result<T, Status>,
    code: Code,
) -> tonic_types::ErrorInfo {
    let status = result.expect_err("the call succeeded");
    assert_eq!(status.code(), code, "{}", status.message());
    status.get_details_error_info().expect("the status has no details")
}
