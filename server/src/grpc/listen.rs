//! The addresses that the server listens on.

use std::convert::Infallible;
use std::fmt::Display;
use std::net::{SocketAddr, ToSocketAddrs};
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use futures::{Stream, StreamExt};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, UnixListener};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio_stream::wrappers::{TcpListenerStream, UnixListenerStream};
use tonic::transport::server::Connected;
use tonic::transport::{Identity, Server, ServerTlsConfig};

use super::dispatch::Front;
use super::watched::Watched;
use super::{ServeOptions, SocketFile, metrics};
use crate::service::TcpAddresses;
use crate::{Error, Result, socket};

const MAX_STREAMS_PER_CONNECTION: u32 = 1024;
/// What a client may send ahead of the handler, on one stream and on one connection.
const STREAM_WINDOW_BYTES: u32 = 2 << 20;
const CONNECTION_WINDOW_BYTES: u32 = 32 << 20;
const MAX_FRAME_BYTES: u32 = 256 << 10;
const BACKLOG: i32 = 4096;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Address {
    Unix(PathBuf),
    /// `HOST:PORT`.
    Tcp(String),
}

impl FromStr for Address {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match (text.strip_prefix("unix://").or(text.strip_prefix("unix:")), text.rsplit_once(':')) {
            (Some(path), _) if !path.is_empty() => Ok(Self::Unix(path.into())),
            (None, Some((host, port))) if !host.is_empty() && port.parse::<u16>().is_ok() => {
                Ok(Self::Tcp(text.to_owned()))
            }
            _ => Err("expected unix:PATH or HOST:PORT"),
        }
    }
}

/// PEM files.
pub struct Tls {
    pub certificate: PathBuf,
    pub key: PathBuf,
}

pub(super) struct Listeners {
    unix: Vec<(UnixListener, SocketFile)>,
    tcp: Vec<TcpListener>,
    tcp_server: Server,
    metrics: Option<TcpListener>,
    stall_timeout: Duration,
}

impl Listeners {
    /// The store's socket comes last, so that once it is there all the others are too.
    pub fn bind(store_dir: &Path, options: &ServeOptions) -> Result<Self> {
        let mut listeners = Self {
            unix: Vec::new(),
            tcp: Vec::new(),
            tcp_server: tcp_server(options)?,
            metrics: None,
            stall_timeout: options.stall_timeout,
        };
        let own = socket::of_store(store_dir);
        for address in &options.listen {
            match address {
                Address::Unix(path) if crate::grant::resolve(path).path == own => {}
                Address::Unix(path) => listeners.unix.push(bind_unix(path)?),
                Address::Tcp(address) => {
                    let resolved = resolve(address)?;
                    if options.tls.is_none() && needs_tls(&resolved) {
                        return Err(Error::invalid(format!(
                            "{address} is not a loopback address, so it needs TLS"
                        ))
                        .with_hint("give --tls-cert and --tls-key"));
                    }
                    listeners.tcp.push(bind_tcp(address, &resolved, "grpc")?);
                }
            }
        }
        if let Some(address) = &options.metrics {
            listeners.metrics = Some(bind_tcp(address, &resolve(address)?, "metrics")?);
        }
        listeners.unix.push(bind_unix(&own)?);
        Ok(listeners)
    }

    pub fn tcp_addresses(&self) -> TcpAddresses {
        let address = |listener: &TcpListener| Some(listener.local_addr().ok()?.to_string());
        TcpAddresses {
            grpc: self.tcp.iter().filter_map(address).collect(),
            metrics: self.metrics.as_ref().and_then(address),
        }
    }

    /// Serves on each until `stopped` says so.
    pub fn spawn(
        self,
        front: &Arc<Front>,
        stopped: &watch::Receiver<bool>,
        servers: &mut JoinSet<()>,
    ) -> Vec<SocketFile> {
        let mut files = Vec::new();
        for (listener, file) in self.unix {
            let connections = accepted(UnixListenerStream::new(listener));
            servers.spawn(serve(base_server(), connections, Arc::clone(front), stopped.clone()));
            files.push(file);
        }
        for listener in self.tcp {
            // As long as a keep-alive's interval and its timeout together.
            let patience = 2 * self.stall_timeout;
            let connections = accepted(TcpListenerStream::new(listener))
                .map(move |stream| Watched::new(stream, patience));
            servers.spawn(serve(
                self.tcp_server.clone(),
                connections,
                Arc::clone(front),
                stopped.clone(),
            ));
        }
        if let Some(listener) = self.metrics {
            tokio::spawn(metrics::serve(
                accepted(TcpListenerStream::new(listener)),
                Arc::clone(front),
            ));
        }
        files
    }
}

/// Outlasts failures to accept, such as running out of descriptors.
fn accepted<T: Send>(
    incoming: impl Stream<Item = io::Result<T>> + Send,
) -> impl Stream<Item = T> + Send {
    incoming.filter_map(|result| async {
        if let Err(error) = &result {
            tracing::warn!(%error, "cannot accept a connection");
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        result.ok()
    })
}

async fn serve<IO>(
    server: Server,
    connections: impl Stream<Item = IO>,
    front: Arc<Front>,
    mut stopped: watch::Receiver<bool>,
) where
    IO: AsyncRead + AsyncWrite + Connected + Unpin + Send + 'static,
{
    let router = tower::service_fn(move |request| {
        let front = Arc::clone(&front);
        async move { Ok::<_, Infallible>(front.route(request).await) }
    });
    let shutdown = async move { drop(stopped.changed().await) };
    if let Err(error) = server
        .serve_with_incoming_shutdown(router, connections.map(Ok::<_, Infallible>), shutdown)
        .await
    {
        tracing::error!(%error, "a listener failed");
    }
}

fn base_server() -> Server {
    Server::builder()
        .max_concurrent_streams(MAX_STREAMS_PER_CONNECTION)
        .initial_stream_window_size(STREAM_WINDOW_BYTES)
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
        .max_frame_size(MAX_FRAME_BYTES)
}

fn tcp_server(options: &ServeOptions) -> Result<Server> {
    let server = base_server()
        .http2_keepalive_interval(Some(options.stall_timeout))
        .http2_keepalive_timeout(Some(options.stall_timeout));
    let Some(tls) = &options.tls else {
        return Ok(server);
    };
    let read = |path: &Path| {
        fs::read(path)
            .map_err(|error| Error::failed(format!("cannot read {}: {error}", path.display())))
    };
    let identity = Identity::from_pem(read(&tls.certificate)?, read(&tls.key)?);
    server
        .tls_config(ServerTlsConfig::new().identity(identity).timeout(options.stall_timeout))
        .map_err(|error| {
            let cause = std::error::Error::source(&error)
                .map_or_else(|| error.to_string(), ToString::to_string);
            Error::invalid(format!(
                "cannot use {} and {} for TLS: {cause}",
                tls.certificate.display(),
                tls.key.display()
            ))
        })
}

fn needs_tls(addresses: &[SocketAddr]) -> bool {
    !addresses.iter().all(|address| address.ip().to_canonical().is_loopback())
}

fn cannot_listen(address: impl Display) -> impl FnOnce(io::Error) -> Error {
    move |error| Error::failed(format!("cannot listen on {address}: {error}"))
}

fn resolve(address: &str) -> Result<Vec<SocketAddr>> {
    address.to_socket_addrs().map(Iterator::collect).map_err(cannot_listen(address))
}

fn bind_tcp(address: &str, resolved: &[SocketAddr], protocol: &str) -> Result<TcpListener> {
    let bind = || {
        let listener = std::net::TcpListener::bind(resolved)?;
        listener.set_nonblocking(true)?;
        // The standard library's backlog of 128 is too short for a fleet that connects at once.
        rustix::net::listen(&listener, BACKLOG)?;
        tracing::info!(protocol, address = %listener.local_addr()?, "listening");
        TcpListener::from_std(listener)
    };
    bind().map_err(cannot_listen(address))
}

fn bind_unix(path: &Path) -> Result<(UnixListener, SocketFile)> {
    let bind = || {
        let listener = socket::bind(path)?;
        let file = SocketFile(path.to_owned());
        listener.set_nonblocking(true)?;
        tracing::info!(protocol = "grpc", address = %format_args!("unix:{}", path.display()), "listening");
        Ok((UnixListener::from_std(listener)?, file))
    };
    bind().map_err(cannot_listen(path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_loopback_goes_without_tls() {
        let needs = |list: &str| {
            needs_tls(&Vec::from_iter(list.split(' ').map(|text| text.parse().unwrap())))
        };
        assert!(!needs("127.0.0.1:1 127.1.2.3:1 [::1]:1 [::ffff:127.0.0.1]:1"));
        for open in ["0.0.0.0:1", "[::]:1", "192.0.2.1:1", "127.0.0.1:1 192.0.2.1:1"] {
            assert!(needs(open), "{open}");
        }
    }
}
