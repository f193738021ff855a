//! Forwarding calls to a server.

use std::io;
use std::path::Path;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use hyper_util::rt::TokioIo;
use sbx_proto::{InfoReply, InfoRequest, WatchProgressRequest};
use tokio::runtime::Runtime;
use tonic::client::Grpc;
use tonic::codegen::http::uri::PathAndQuery;
use tonic::transport::{Channel, Endpoint};
use tonic::{Request, Status};

use super::remote::cause;
use super::{Observer, QUIET_PERIOD};
use crate::grpc::{CALL_ID_HEADER, CALLS, GREETS, RawCodec};
use crate::rpc::{self, Sink};
use crate::{Error, ErrorKind, Result, Rpc, VERSION, socket};

pub(super) struct Connection {
    channel: Channel,
    runtime: Runtime,
}

impl Connection {
    /// `None` if no server answers: there is no socket, it is stale, or its server is leaving.
    pub fn open(store_dir: &Path) -> Result<Option<Self>> {
        let path = socket::of_store(store_dir);
        let Ok(stream) = socket::connect(&path) else {
            return Ok(None);
        };
        let runtime = runtime()?;
        // Asking first means that a failure of the real call is never just a server that had left.
        let (channel, info) = match runtime.block_on(greet(stream)) {
            Ok(greeted) => greeted,
            Err(error) if error.kind() == ErrorKind::Unavailable => return Ok(None),
            Err(error) => return Err(error),
        };
        check_version(&info, &format!("{} (process {})", path.display(), info.pid))?;
        Ok(Some(Self { channel, runtime }))
    }

    pub fn remote(endpoint: Endpoint, address: &str, token: Option<&str>) -> Result<Self> {
        let runtime = runtime()?;
        let channel = runtime.block_on(endpoint.connect()).map_err(|error| {
            Error::new(ErrorKind::Unavailable, format!("cannot reach {address}: {}", cause(&error)))
        })?;
        let (connection, mut info) = (Self { channel, runtime }, InfoReply::default());
        let sink: Sink<Bytes> = &mut |bytes| rpc::decode(bytes).map(|reply| info = reply);
        connection.exchange(InfoRequest::PATH, token, Bytes::new(), None, sink)?;
        check_version(&info, address).map(|()| connection)
    }

    pub fn exchange(
        &self,
        path: &'static str,
        token: Option<&str>,
        request: Bytes,
        observer: Option<&Observer>,
        sink: Sink<Bytes>,
    ) -> Result<()> {
        static MADE: AtomicU64 = AtomicU64::new(0);
        let id = format!("{}-{}", std::process::id(), MADE.fetch_add(1, Relaxed));
        let bearer = token.map(|secret| format!("Bearer {secret}"));
        let mut headers = vec![CALLS, (CALL_ID_HEADER, id.as_str())];
        headers.extend(bearer.as_deref().map(|bearer| ("authorization", bearer)));
        let follow = async {
            if let Some(observer) = observer {
                tokio::time::sleep(QUIET_PERIOD).await;
                let request = rpc::encode(&WatchProgressRequest { call_id: id.clone() });
                let sink: Sink<Bytes> =
                    &mut |bytes| rpc::decode(bytes).map(|progress| observer(&progress));
                // The call itself reports whatever goes wrong.
                let _ = exchange(
                    &self.channel,
                    WatchProgressRequest::PATH,
                    &headers[2..],
                    request,
                    sink,
                )
                .await;
            }
            std::future::pending().await
        };
        self.runtime.block_on(async {
            tokio::select! {
                result = exchange(&self.channel, path, &headers, request, sink) => result,
                never = follow => never,
            }
        })
    }
}

fn runtime() -> Result<Runtime> {
    let built = tokio::runtime::Builder::new_current_thread().enable_all().build();
    built.map_err(|error| Error::failed(format!("cannot talk to the server: {error}")))
}

fn check_version(info: &InfoReply, server: &str) -> Result<()> {
    if info.version == VERSION {
        return Ok(());
    }
    Err(Error::failed(format!(
        "this is sbx {VERSION}, but the server on {server} is sbx {}",
        info.version
    ))
    .with_reason("VERSION_MISMATCH")
    .with_hint("restart the server, or use the sbx that matches it"))
}

async fn greet(stream: std::os::unix::net::UnixStream) -> Result<(Channel, InfoReply)> {
    let mut stream = Some(stream);
    let connector = tower::service_fn(move |_| {
        let stream = stream.take().ok_or_else(|| io::Error::from(io::ErrorKind::ConnectionReset));
        std::future::ready(stream.and_then(|stream| {
            stream.set_nonblocking(true)?;
            tokio::net::UnixStream::from_std(stream).map(TokioIo::new)
        }))
    });
    let channel = Endpoint::from_static("http://localhost").connect_with_connector_lazy(connector);
    let mut info = InfoReply::default();
    let sink: Sink<Bytes> = &mut |bytes| rpc::decode(bytes).map(|reply| info = reply);
    exchange(&channel, InfoRequest::PATH, &[GREETS], Bytes::new(), sink).await?;
    Ok((channel, info))
}

async fn exchange(
    channel: &Channel,
    path: &'static str,
    headers: &[(&'static str, &str)],
    request: Bytes,
    sink: Sink<'_, Bytes>,
) -> Result<()> {
    let mut grpc = Grpc::new(channel.clone()).max_decoding_message_size(usize::MAX);
    grpc.ready().await.map_err(|error| Status::unavailable(error.to_string()))?;
    let mut request = Request::new(request);
    for (name, value) in headers {
        // To leave out a token would be to act as the owner.
        let value = value.parse().map_err(|_| Error::invalid(format!("malformed {name}")))?;
        request.metadata_mut().insert(*name, value);
    }
    let path = PathAndQuery::from_static(path);
    let mut replies = grpc.server_streaming(request, path, RawCodec).await?.into_inner();
    while let Some(reply) = replies.message().await? {
        sink(reply)?;
    }
    Ok(())
}
