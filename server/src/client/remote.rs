//! A server on another host.

use std::fs;
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::OnceLock;
use std::time::Duration;

use sbx_store::IoContext;
use tonic::codegen::http::Uri;
use tonic::transport::{Certificate, ClientTlsConfig, Endpoint};

use super::forward::Connection;
use crate::{Error, Result};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
/// A host that has vanished sends no reset.
const PING_INTERVAL: Duration = Duration::from_secs(30);

pub(super) struct Remote {
    pub address: String,
    pub tls_ca: Option<PathBuf>,
    pub connection: OnceLock<Connection>,
}

impl Remote {
    /// One serves all calls, since each new one costs a handshake.
    pub fn connection(&self, token: Option<&str>) -> Result<&Connection> {
        if let Some(connection) = self.connection.get() {
            return Ok(connection);
        }
        let connection = Connection::remote(self.endpoint()?, &self.address, token)?;
        Ok(self.connection.get_or_init(|| connection))
    }

    fn endpoint(&self) -> Result<Endpoint> {
        let bad = || {
            Error::invalid(format!("{:?} is not a server's address", self.address))
                .with_hint("give HOST:PORT or https://HOST:PORT")
        };
        let uri: Uri = self.address.trim().parse().map_err(|_| bad())?;
        let authority = uri.authority().filter(|it| it.port().is_some()).ok_or_else(bad)?;
        let host = authority.host().trim_matches(['[', ']']);
        let is_loopback = host.parse().map_or(host == "localhost", |ip: IpAddr| ip.is_loopback());
        let scheme = match uri.scheme_str() {
            None | Some("http") if is_loopback && self.tls_ca.is_none() => "http",
            None | Some("https") => "https",
            Some("http") => {
                return Err(Error::invalid("a token may not cross the network without TLS")
                    .with_hint("use https"));
            }
            Some(_) => return Err(bad()),
        };
        let endpoint =
            Endpoint::from_shared(format!("{scheme}://{authority}")).map_err(|_| bad())?;
        let endpoint =
            endpoint.connect_timeout(CONNECT_TIMEOUT).http2_keep_alive_interval(PING_INTERVAL);
        let tls = ClientTlsConfig::new().domain_name(host);
        let tls = match &self.tls_ca {
            _ if scheme == "http" => return Ok(endpoint),
            Some(file) => {
                tls.ca_certificate(Certificate::from_pem(fs::read(file).context("read", file)?))
            }
            None => tls.with_native_roots(),
        };
        endpoint
            .tls_config(tls)
            .map_err(|error| Error::invalid(format!("cannot set TLS up: {}", cause(&error))))
    }
}

/// The outer errors of a connection say no more than that it failed.
pub(super) fn cause(error: &(dyn std::error::Error + 'static)) -> String {
    std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error).to_string()
}
