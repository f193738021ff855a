//! `sbx ui`: the web view's files, and its calls, over HTTP on loopback.
//!
//! The files hold no data. Every call carries a secret in a header. A cookie would also go to the
//! other ports of this host, among them those that sandboxes publish.

mod api;

use std::convert::Infallible;
use std::net::{SocketAddr, TcpListener};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use hyper::header::{self, HeaderName, HeaderValue};
use hyper::server::conn::http1;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use rustix::rand::{GetRandomFlags, getrandom};
use sbx_proto::{InfoRequest, WatchRequest};
use tokio::sync::Semaphore;

use crate::{Client, Error, ErrorKind, Result};

const PAGE: &str = include_str!("../../../ui/index.html");
const SCRIPT: &str = include_str!("../../../ui/dist/app.js");
const STYLE: &str = include_str!("../../../ui/src/app.css");
const ICON: &str = include_str!("../../../ui/icon.svg");
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'";

const MAX_REQUEST_BYTES: usize = 64 << 10;
const MAX_CONNECTIONS: usize = 256;
const BODY_TIMEOUT: Duration = Duration::from_secs(10);

type Reply = Response<Full<Bytes>>;

pub struct Ui {
    listener: TcpListener,
    site: Site,
}

struct Site {
    store_dir: PathBuf,
    address: SocketAddr,
    /// Stands for the store's owner, unless it is a token's.
    secret: String,
    is_token: bool,
}

impl Ui {
    /// With a `token`, nobody gets the owner's rights through it.
    pub fn bind(store_dir: PathBuf, address: SocketAddr, token: Option<String>) -> Result<Self> {
        if !address.ip().is_loopback() {
            let error = Error::invalid(format!("{address} is not a loopback address"));
            return Err(error.with_hint("reach it from elsewhere with `ssh -L`"));
        }
        Client::new(store_dir.clone()).with_token(token.clone()).call(InfoRequest {})?;
        let listen = |error| Error::failed(format!("cannot listen on {address}: {error}"));
        let listener = TcpListener::bind(address).map_err(listen)?;
        let address = listener.local_addr().map_err(listen)?;
        let mut random = [0u8; 32];
        getrandom(&mut random[..], GetRandomFlags::empty())
            .map_err(|error| Error::failed(format!("cannot make a secret: {error}")))?;
        let (is_token, secret) = (token.is_some(), token.unwrap_or(hex::encode(random)));
        Ok(Self { listener, site: Site { store_dir, address, secret, is_token } })
    }

    /// The first address. A browser sends nobody what follows the `#`.
    pub fn url(&self) -> String {
        format!("http://{}/#token={}", self.site.address, self.site.secret)
    }

    pub fn serve(self) -> Result<Infallible> {
        let failed = |error| Error::failed(format!("cannot serve the web view: {error}"));
        // This keeps a server up, so that a slow view holds up no command.
        let client = Client::new(self.site.store_dir.clone());
        std::thread::spawn(move || client.stream(WatchRequest::default(), |_| Ok::<_, Error>(())));
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        self.listener.set_nonblocking(true).map_err(failed)?;
        runtime.map_err(failed)?.block_on(async {
            let listener = tokio::net::TcpListener::from_std(self.listener).map_err(failed)?;
            let (site, places) = (Arc::new(self.site), Arc::new(Semaphore::new(MAX_CONNECTIONS)));
            loop {
                let place = Arc::clone(&places).acquire_owned().await;
                let Ok((connection, _)) = listener.accept().await else {
                    tokio::time::sleep(Duration::from_millis(100)).await;
                    continue;
                };
                let site = Arc::clone(&site);
                let answer = hyper::service::service_fn(move |request| {
                    let site = Arc::clone(&site);
                    async move {
                        Ok::<_, Infallible>(site.answer(request).await.unwrap_or_else(refusal))
                    }
                });
                // The timer switches on hyper's limit on how long a request's head may take.
                let served = http1::Builder::new()
                    .timer(TokioTimer::new())
                    .serve_connection(TokioIo::new(connection), answer);
                tokio::spawn(async move { drop((served.await, place)) });
            }
        })
    }
}

/// Any port will do, since a tunnel may have its own.
fn is_loopback(host: &str) -> bool {
    let is_port = |(_, port): &(&str, &str)| port.parse::<u16>().is_ok();
    let name = host.rsplit_once(':').filter(is_port).map_or(host, |(name, _)| name);
    let address = name.trim_matches(['[', ']']).parse::<std::net::IpAddr>();
    name.eq_ignore_ascii_case("localhost") || address.is_ok_and(|address| address.is_loopback())
}

impl Site {
    async fn answer(&self, request: Request<Incoming>) -> Result<Reply> {
        let get =
            |name: HeaderName| request.headers().get(name).map(|it| it.to_str().unwrap_or("?"));
        let host = get(header::HOST).filter(|host| is_loopback(host));
        let host = host.ok_or_else(|| Error::denied("the Host header is not a loopback name"))?;
        if get(header::ORIGIN).is_some_and(|origin| origin.strip_prefix("http://") != Some(host)) {
            return Err(Error::denied("the request comes from another site"));
        }
        let name = match (request.method(), request.uri().path()) {
            (&Method::POST, path) if let Some(name) = path.strip_prefix("/api/") => name.to_owned(),
            (&Method::GET, "/app.js") => {
                return Ok(reply("text/javascript; charset=utf-8", SCRIPT));
            }
            (&Method::GET, "/app.css") => return Ok(reply("text/css; charset=utf-8", STYLE)),
            (&Method::GET, "/icon.svg") => return Ok(reply("image/svg+xml", ICON)),
            (&Method::GET, path) if !path.starts_with("/api/") => {
                return Ok(reply("text/html; charset=utf-8", PAGE));
            }
            _ => return Err(Error::not_found("no such address")),
        };
        let secret = get(header::AUTHORIZATION).and_then(|value| value.strip_prefix("Bearer "));
        let secret = secret.unwrap_or_default();
        // Hashes compare in constant time.
        let is_owner = !self.is_token
            && blake3::hash(secret.as_bytes()) == blake3::hash(self.secret.as_bytes());
        if !is_owner && !secret.starts_with("sbx_") {
            return Err(Error::new(
                ErrorKind::Unauthenticated,
                "this needs the secret of the address that `sbx ui` printed",
            ));
        }
        let client =
            Client::new(self.store_dir.clone()).with_token((!is_owner).then(|| secret.into()));
        let body = Limited::new(request.into_body(), MAX_REQUEST_BYTES).collect();
        let body = tokio::time::timeout(BODY_TIMEOUT, body).await.ok().and_then(Result::ok);
        let body =
            body.ok_or_else(|| Error::invalid("the request is over 64 KiB, or did not arrive"))?;
        let call = tokio::task::spawn_blocking(move || api::call(&client, &name, &body.to_bytes()));
        Ok(reply("application/json", call.await.map_err(Error::failed)??))
    }
}

fn reply(kind: &'static str, body: impl Into<Bytes>) -> Reply {
    let mut reply = Response::new(Full::new(body.into()));
    let headers = [
        (header::CONTENT_TYPE, kind),
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::REFERRER_POLICY, "same-origin"),
        (header::CACHE_CONTROL, "no-store"),
    ];
    reply
        .headers_mut()
        .extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    reply
}

fn refusal(error: Error) -> Reply {
    let mut reply = reply("application/json", serde_json::json!({ "error": error }).to_string());
    *reply.status_mut() = match error.kind() {
        ErrorKind::Invalid => StatusCode::BAD_REQUEST,
        ErrorKind::Unauthenticated => StatusCode::UNAUTHORIZED,
        ErrorKind::Denied => StatusCode::FORBIDDEN,
        ErrorKind::NotFound => StatusCode::NOT_FOUND,
        ErrorKind::Refused | ErrorKind::Conflict | ErrorKind::Exists => StatusCode::CONFLICT,
        _ => StatusCode::INTERNAL_SERVER_ERROR,
    };
    reply
}
