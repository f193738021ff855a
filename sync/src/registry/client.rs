//! One registry's requests, made to block, to be tried again and to stop when the task does.

use std::io::{self, Read};
use std::net::IpAddr;
use std::pin::pin;
use std::time::Duration;

use bytes::{Buf, Bytes};
use futures::StreamExt;
use oci_client::client::{BlobResponse, ClientConfig, ClientProtocol};
use oci_client::errors::OciDistributionError;
use oci_client::secrets::RegistryAuth;
use oci_client::{Client, Reference, RegistryOperation};
use sbx_store::{Error, IoContext, Result, Task};
use tokio::runtime::Runtime;
use tokio::sync::mpsc;

use super::error::{Cause, RegistryError};
use super::{Source, credentials};
use crate::archive::image::{Digest, Document, MAX_DOCUMENT_BYTES};
use crate::archive::image_index::{INDEX_TYPES, MANIFEST_TYPES};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const SILENCE_TIMEOUT: Duration = Duration::from_secs(60);
/// The pauses before a request that failed is made again.
const RETRY_MILLIS: [u64; 3] = [200, 1000, 3000];
/// How many pieces a download may be ahead of the import.
const PIECES_AHEAD: usize = 64;
const CANCEL_POLL: Duration = Duration::from_millis(100);

pub(super) struct Connection {
    task: Task,
    reference: Reference,
    auth: RegistryAuth,
    client: Client,
    runtime: Runtime,
}

fn is_loopback(registry: &str) -> bool {
    let host = registry.split(':').next().unwrap_or_default();
    host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback())
}

async fn with_retries<T, F>(request: impl Fn() -> F) -> Result<T, Cause>
where
    F: Future<Output = Result<T, OciDistributionError>>,
{
    let mut pauses = RETRY_MILLIS.into_iter();
    loop {
        match (request().await.map_err(Cause::from), pauses.next()) {
            (Err(Cause::Unreachable(_)), Some(pause)) => {
                tokio::time::sleep(Duration::from_millis(pause)).await;
            }
            (outcome, _) => return outcome,
        }
    }
}

impl Connection {
    /// As with Docker, only a registry on this host may do without TLS.
    pub fn open(task: &Task, source: &Source) -> Result<Self> {
        crate::install_tls_provider();
        let reference = source.reference.clone();
        let client = |protocol| {
            let config = ClientConfig {
                protocol,
                connect_timeout: Some(CONNECT_TIMEOUT),
                read_timeout: Some(SILENCE_TIMEOUT),
                user_agent: concat!("sbx/", env!("CARGO_PKG_VERSION")),
                ..ClientConfig::default()
            };
            Client::try_from(config).map_err(|error| failure(&source.reference, error.into()))
        };
        let mut runtime = tokio::runtime::Builder::new_multi_thread();
        let mut connection = Self {
            task: task.clone(),
            reference,
            auth: credentials::find(task, source),
            client: client(ClientProtocol::Https)?,
            runtime: runtime.worker_threads(1).enable_all().build().context("start", "a thread")?,
        };
        if is_loopback(connection.reference.registry())
            && let Err(error) = connection.wait(connection.log_in())?
            && matches!(Cause::from(error), Cause::Unreachable(why) if !why.contains("certificate"))
        {
            connection.client = client(ClientProtocol::Http)?;
        }
        connection.request(|| connection.log_in())?;
        Ok(connection)
    }

    async fn log_in(&self) -> Result<Option<String>, OciDistributionError> {
        self.client.auth(&self.reference, &self.auth, RegistryOperation::Pull).await
    }

    /// It asks for the headers alone, which registries do not count as a pull.
    pub fn digest_of_tag(&self) -> Result<Digest> {
        self.request(|| self.client.fetch_manifest_digest(&self.reference, &self.auth))?.parse()
    }

    pub fn document(&self, digest: &Digest, kind: Document) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        match kind {
            Document::Manifest => {
                let reference = self.reference.clone_with_digest(digest.to_string());
                let types = [INDEX_TYPES, MANIFEST_TYPES].concat();
                let get = || self.client.pull_manifest_raw(&reference, &self.auth, &types);
                bytes = self.request(get)?.0.into();
            }
            Document::Config => {
                let mut blob = self.download(digest).take(MAX_DOCUMENT_BYTES as u64 + 1);
                blob.read_to_end(&mut bytes).map_err(crate::archive::ArchiveError::reading)?;
            }
        }
        if bytes.len() > MAX_DOCUMENT_BYTES {
            return Err(Error::limit(format!("the size in bytes of {digest}"), MAX_DOCUMENT_BYTES));
        }
        Ok(bytes)
    }

    /// A blob's bytes, unchecked. Addresses that a manifest gives for it are never followed.
    pub fn download(&self, digest: &Digest) -> impl Read + Send + use<'_> {
        let (pieces, received) = mpsc::channel(PIECES_AHEAD);
        let (client, reference) = (self.client.clone(), self.reference.clone());
        let digest = digest.to_string();
        self.runtime.spawn(async move {
            if let Err(cause) = send_blob(&client, &reference, &digest, &pieces).await {
                let _ = pieces.send(Err(cause)).await;
            }
        });
        Download { connection: self, received, piece: Bytes::new() }
    }

    fn request<T, F>(&self, request: impl Fn() -> F) -> Result<T>
    where
        F: Future<Output = Result<T, OciDistributionError>>,
    {
        self.wait(with_retries(request))?.map_err(|cause| failure(&self.reference, cause))
    }

    fn wait<T>(&self, future: impl Future<Output = T>) -> Result<T> {
        self.runtime.block_on(async {
            let mut future = pin!(future);
            loop {
                self.task.check()?;
                if let Ok(output) = tokio::time::timeout(CANCEL_POLL, &mut future).await {
                    return Ok(output);
                }
            }
        })
    }
}

fn failure(reference: &Reference, cause: Cause) -> Error {
    RegistryError { image: reference.whole(), registry: reference.registry().into(), cause }.into()
}

/// A transfer that breaks off goes on from where it was, for as long as it gets further.
async fn send_blob(
    client: &Client,
    reference: &Reference,
    digest: &str,
    pieces: &mpsc::Sender<Result<Bytes, Cause>>,
) -> Result<(), Cause> {
    let (mut sent, mut fruitless) = (0, 0);
    loop {
        let start = sent;
        let get = || client.pull_blob_stream_partial(reference, digest, start, None);
        let (mut stream, mut at) = match with_retries(get).await? {
            BlobResponse::Full(stream) => (stream, 0),
            BlobResponse::Partial(stream) => (stream, start),
        };
        let broken = loop {
            let mut piece = match stream.next().await {
                Some(Ok(piece)) => piece,
                Some(Err(error)) if error.get_ref().is_some_and(|it| it.is::<reqwest::Error>()) => {
                    break error;
                }
                // The library's complaint about the digest, which the reader checks for itself.
                Some(Err(_)) | None => return Ok(()),
            };
            let repeated = (sent - at.min(sent)).min(piece.len() as u64);
            at += piece.len() as u64;
            piece.advance(repeated as usize);
            sent = sent.max(at);
            if pieces.send(Ok(piece)).await.is_err() {
                return Ok(());
            }
        };
        fruitless = if sent > start { 0 } else { fruitless + 1 };
        if fruitless > RETRY_MILLIS.len() {
            return Err(OciDistributionError::from(broken).into());
        }
    }
}

struct Download<'a> {
    connection: &'a Connection,
    received: mpsc::Receiver<Result<Bytes, Cause>>,
    piece: Bytes,
}

impl Read for Download<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.piece.is_empty() {
            let next = self.connection.wait(self.received.recv()).map_err(io::Error::other)?;
            let Some(piece) = next else { return Ok(0) };
            self.piece = piece
                .map_err(|cause| io::Error::other(failure(&self.connection.reference, cause)))?;
        }
        (&mut self.piece).reader().read(buffer)
    }
}
