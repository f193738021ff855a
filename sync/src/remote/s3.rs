//! The S3 client: setting it up, running its calls, and what its failures mean.

use std::pin::Pin;
use std::sync::{LazyLock, mpsc};
use std::time::Duration;
use std::{fmt, io};

use futures::StreamExt;
use object_store::aws::{AmazonS3, AmazonS3Builder};
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService,
    ReqwestConnector,
};
use object_store::{ClientOptions, RetryConfig};
use sbx_store::{IoContext, Result, Task};
use tokio::runtime::Runtime;

use super::keychain::Keychain;
use super::profile::Keys;

const MAX_REASON_CHARS: usize = 400;
const MAX_COMPLAINT_BYTES: usize = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Trouble {
    /// An outage, or throttling.
    Passing,
    /// No HTTP came back.
    Unreached,
    Denied,
    Expired,
    Unimplemented,
    Lasting,
}

/// A reply that says no.
#[derive(Debug, thiserror::Error)]
struct Refusal {
    status: u16,
    code: String,
    message: String,
    /// Where it says that the bucket is, if that is its complaint.
    region: Option<String>,
}

impl fmt::Display for Refusal {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.code.as_str() {
            "" => write!(out, "HTTP status {}", self.status)?,
            code => write!(out, "{code:.80}: {:.240}", self.message)?,
        }
        let name = |region| write!(out, "; the bucket is in the region {region:.40}");
        self.region.as_ref().map_or(Ok(()), name)
    }
}

/// Turns replies that say no into [`Refusal`]s, of which the client would keep only some text.
#[derive(Debug)]
struct Inspector(HttpClient);

#[derive(Debug)]
struct Connector {
    is_plain_http: bool,
}

impl HttpConnector for Connector {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        let plain = self.is_plain_http;
        let options = options.clone().with_allow_http(plain).with_no_system_certificates(plain);
        Ok(HttpClient::new(Inspector(ReqwestConnector::default().connect(&options)?)))
    }
}

impl HttpService for Inspector {
    fn call<'own: 'call, 'call>(
        &'own self,
        request: HttpRequest,
    ) -> Pin<Box<dyn Future<Output = Result<HttpResponse, HttpError>> + Send + 'call>> {
        Box::pin(async move {
            let reply = self.0.execute(request).await?;
            let status = reply.status().as_u16();
            if matches!(status, 200..=299 | 304 | 404 | 409 | 412 | 416) {
                return Ok(reply);
            }
            let header = reply.headers().get("x-amz-bucket-region");
            let header = header.and_then(|region| region.to_str().ok()).map(str::to_owned);
            let (mut pieces, mut body) = (reply.into_body().bytes_stream(), Vec::new());
            while let Some(Ok(piece)) = pieces.next().await
                && body.len() < MAX_COMPLAINT_BYTES
            {
                body.extend_from_slice(&piece);
            }
            let body = String::from_utf8_lossy(&body);
            let [code, message, region] =
                ["Code", "Message", "Region"].map(|name| tag(&body, name));
            let region = region.or(header.filter(|_| matches!(status, 301 | 400)));
            let (code, message) = (code.unwrap_or_default(), message.unwrap_or_default());
            Err(HttpError::new(HttpErrorKind::Unknown, Refusal { status, code, message, region }))
        })
    }
}

fn tag(xml: &str, name: &str) -> Option<String> {
    xml.split_once(&format!("<{name}>"))?.1.split('<').next().map(Into::into)
}

/// It neither retries nor limits a request's time: its limits would count an upload as silence.
pub(super) fn builder(bucket: &str, region: Option<&str>, is_plain_http: bool) -> AmazonS3Builder {
    crate::install_tls_provider();
    let options = ClientOptions::new()
        .with_timeout_disabled()
        .with_read_timeout_disabled()
        .with_connect_timeout(Duration::from_secs(5));
    AmazonS3Builder::new()
        .with_client_options(options)
        .with_http_connector(Connector { is_plain_http })
        .with_retry(RetryConfig { max_retries: 0, ..RetryConfig::default() })
        .with_bucket_name(bucket)
        .with_region(region.unwrap_or("us-east-1"))
}

/// Keys are required, since a client with none would ask the cloud's metadata address for some.
pub(super) fn client(
    bucket: &str,
    is_virtual_hosted: bool,
    Keychain { endpoint, region, .. }: &Keychain,
    keys: &Keys,
) -> object_store::Result<AmazonS3> {
    let is_plain_http = endpoint.as_ref().is_some_and(|endpoint| endpoint.starts_with("http://"));
    let mut builder = builder(bucket, region.as_deref(), is_plain_http)
        .with_virtual_hosted_style_request(is_virtual_hosted)
        .with_access_key_id(&keys.id)
        .with_secret_access_key(&keys.secret);
    if !keys.token.is_empty() {
        builder = builder.with_token(&keys.token);
    }
    if let Some(endpoint) = endpoint {
        let host = if is_virtual_hosted { format!("://{bucket}.") } else { "://".into() };
        builder = builder.with_endpoint(endpoint.replacen("://", &host, 1));
    }
    builder.build()
}

/// Waits for `work`, and drops it if the task is cancelled.
pub(super) fn run<T: Send + 'static>(
    task: &Task,
    work: impl Future<Output = T> + Send + 'static,
) -> Result<T> {
    let (done, result) = mpsc::channel();
    let running = runtime()?.spawn(async move { drop(done.send(work.await)) });
    loop {
        match result.recv_timeout(Duration::from_millis(100)) {
            Ok(result) => return Ok(result),
            Err(mpsc::RecvTimeoutError::Timeout) => {
                task.check().inspect_err(|_| running.abort())?
            }
            Err(lost) => return Err(io::Error::other(lost)).context("make", "a request"),
        }
    }
}

fn runtime() -> Result<&'static Runtime> {
    static RUNTIME: LazyLock<io::Result<Runtime>> = LazyLock::new(|| {
        let threads = sbx_store::parallel::threads().min(4);
        tokio::runtime::Builder::new_multi_thread()
            .worker_threads(threads)
            .thread_name("remote")
            .enable_all()
            .build()
    });
    RUNTIME.as_ref().map_err(io::Error::kind).context("start", "network threads")
}

pub(super) async fn within<T>(
    limit: Duration,
    work: impl Future<Output = object_store::Result<T>>,
) -> object_store::Result<T> {
    tokio::time::timeout(limit, work).await.map_err(|_| {
        let silence = io::Error::other(format!("no answer in {} s", limit.as_secs()));
        let source = Box::new(HttpError::new(HttpErrorKind::Timeout, silence));
        object_store::Error::Generic { store: "S3", source }
    })?
}

fn causes(error: &object_store::Error) -> impl Iterator<Item = &(dyn std::error::Error + 'static)> {
    std::iter::successors(Some(error as &dyn std::error::Error), |error| error.source())
}

fn refusal(error: &object_store::Error) -> Option<&Refusal> {
    causes(error).find_map(|cause| cause.downcast_ref())
}

pub(super) fn trouble(error: &object_store::Error) -> Trouble {
    match refusal(error).map(|refusal| (refusal.status, refusal.code.as_str())) {
        Some((_, "ExpiredToken" | "TokenRefreshRequired")) => Trouble::Expired,
        Some((401 | 403, _) | (_, "InvalidToken" | "InvalidAccessKeyId")) => Trouble::Denied,
        Some((501, _) | (_, "NotImplemented")) => Trouble::Unimplemented,
        Some((408 | 429 | 500.., _) | (_, "RequestTimeout" | "SlowDown" | "IncompleteBody")) => {
            Trouble::Passing
        }
        None if causes(error).any(|cause| cause.is::<HttpError>())
            && !describe(error, None).contains("certificate") =>
        {
            Trouble::Unreached
        }
        _ => Trouble::Lasting,
    }
}

pub(super) fn describe(error: &object_store::Error, keys: Option<&Keys>) -> String {
    let text = error.to_string();
    // A server's complaint about a signature quotes the request, keys and all.
    let mut reason = match (refusal(error), tag(&text, "Code")) {
        (Some(refusal), _) => refusal.to_string(),
        (None, Some(code)) => format!("{code}: {}", tag(&text, "Message").unwrap_or_default()),
        (None, None) if causes(error).any(|cause| cause.is::<HttpError>()) => {
            causes(error).last().map_or(text, ToString::to_string)
        }
        (None, None) => text,
    };
    for secret in keys.iter().flat_map(|keys| [&keys.token, &keys.secret, &keys.id]) {
        if secret.len() > 3 {
            reason = reason.replace(secret, "[hidden]");
        }
    }
    reason.chars().take(MAX_REASON_CHARS).collect()
}
