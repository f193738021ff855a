//! A remote's files, through blocking calls that retry.

use std::fs::DirBuilder;
use std::io;
use std::ops::Range;
use std::os::unix::fs::DirBuilderExt;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock, mpsc};
use std::time::Duration;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};
use object_store::aws::AmazonS3Builder;
use object_store::client::{HttpError, HttpErrorKind};
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use object_store::{
    BackoffConfig, ClientOptions, GetOptions, ObjectStoreExt, PutMode, RetryConfig,
};
use sbx_store::{Error, IoContext, Result, Task};
use tokio::runtime::Runtime;

use super::address::{Target, check_endpoint, check_region};
use super::{Address, Credentials, RemoteError};

/// Requests in flight for one transfer.
pub(super) const REQUESTS: usize = 16;
const RETRIES: u32 = 10;
const FIRST_BACKOFF: Duration = Duration::from_millis(40);
const MAX_BACKOFF: Duration = Duration::from_secs(2);
const MAX_REASON_CHARS: usize = 400;
const MAX_LISTED: usize = 20_000_000;

type Backend = Arc<dyn object_store::ObjectStore>;

/// What has crossed the network.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    /// Retries aside.
    pub requests: u64,
    pub sent_bytes: u64,
    pub received_bytes: u64,
}

pub(super) struct Listed {
    /// From the remote's top.
    pub file: String,
    pub bytes: u64,
    /// Seconds from the Unix epoch.
    pub modified: i64,
}

pub(super) struct Bucket {
    pub url: String,
    backend: Backend,
    credentials: Credentials,
    traffic: [AtomicU64; 3],
}

impl Bucket {
    pub fn open(address: &Address, credentials: Credentials) -> Result<Self> {
        let backend: Backend = match address.target() {
            Target::S3 { bucket, prefix } => {
                let prefix =
                    Path::parse(prefix).map_err(|error| Error::invalid("prefix", prefix, error))?;
                Arc::new(PrefixStore::new(s3(address, bucket, &credentials)?, prefix))
            }
            Target::Directory(dir) => {
                let prefix = Path::from_absolute_path(dir)
                    .map_err(|error| Error::invalid("URL", &address.url, error))?;
                Arc::new(PrefixStore::new(LocalFileSystem::new().with_fsync(true), prefix))
            }
        };
        Ok(Self { url: address.url.clone(), backend, credentials, traffic: Default::default() })
    }

    /// Makes a directory remote that is absent, for its owner alone, as a store is.
    pub fn prepare(address: &Address) -> Result<()> {
        let Target::Directory(dir) = address.target() else { return Ok(()) };
        if dir.is_dir() {
            return Ok(());
        }
        DirBuilder::new().recursive(true).mode(0o700).create(dir).context("create", dir)?;
        for parent in dir.ancestors().skip(1).filter_map(|dir| std::fs::File::open(dir).ok()) {
            let _ = parent.sync_all();
        }
        Ok(())
    }

    pub fn traffic(&self) -> Traffic {
        let [requests, sent_bytes, received_bytes] =
            self.traffic.each_ref().map(|count| count.load(Relaxed));
        Traffic { requests, sent_bytes, received_bytes }
    }

    pub fn get(&self, task: &Task, file: &str, max_bytes: u64) -> Result<Option<Bytes>> {
        self.read(task, file, None, max_bytes)
    }

    pub fn get_range(&self, task: &Task, file: &str, range: Range<u64>) -> Result<Bytes> {
        let len = range.end - range.start;
        match self.read(task, file, Some(range.clone()), len) {
            Ok(Some(bytes)) if bytes.len() as u64 == len => return Ok(bytes),
            Ok(Some(_)) => {}
            Ok(None) => return Err(self.gone(file)),
            // A range that starts past the end is refused like any bad request.
            Err(error)
                if task.check().is_err() || !error.to_string().to_lowercase().contains("range") =>
            {
                return Err(error);
            }
            Err(error) if self.size(task, file)?.is_some_and(|size| size >= range.end) => {
                return Err(error);
            }
            Err(_) => {}
        }
        Err(RemoteError::damaged(&self.url, format!("{file} is cut short")))
    }

    pub fn gone(&self, file: &str) -> Error {
        RemoteError::Gone { url: self.url.clone(), file: file.to_owned() }.into()
    }

    pub fn size(&self, task: &Task, file: &str) -> Result<Option<u64>> {
        self.request(task, "read", file, |backend, path| async move {
            if_found(backend.head(&path).await.map(|meta| meta.size))
        })
    }

    pub fn put(&self, task: &Task, file: &str, bytes: Bytes) -> Result<()> {
        self.write(task, file, bytes, PutMode::Overwrite).map(drop)
    }

    /// False when the file exists, which after a lost reply may be our own doing.
    pub fn create(&self, task: &Task, file: &str, bytes: Bytes) -> Result<bool> {
        self.write(task, file, bytes, PutMode::Create)
    }

    pub fn list(&self, task: &Task, folder: &str) -> Result<Vec<Listed>> {
        let found = self.request(task, "list", folder, |backend, path| async move {
            backend.list(Some(&path)).take(MAX_LISTED + 1).try_collect::<Vec<_>>().await
        })?;
        if found.len() > MAX_LISTED {
            return Err(Error::limit("the number of files in a remote", MAX_LISTED));
        }
        let listed = |meta: object_store::ObjectMeta| Listed {
            file: meta.location.into(),
            bytes: meta.size,
            modified: meta.last_modified.timestamp(),
        };
        Ok(found.into_iter().map(listed).collect())
    }

    pub fn delete(&self, task: &Task, files: &[String]) -> Result<()> {
        files.chunks(1000).try_for_each(|files| {
            let paths: Vec<_> = files.iter().map(|file| Path::from(file.as_str())).collect();
            self.request(task, "delete from", "", move |backend, _| {
                let mut deleted =
                    backend.delete_stream(futures::stream::iter(paths.clone()).map(Ok).boxed());
                async move {
                    while let Some(result) = deleted.next().await {
                        if_found(result)?;
                    }
                    Ok(())
                }
            })
        })
    }

    fn read(
        &self,
        task: &Task,
        file: &str,
        range: Option<Range<u64>>,
        max_bytes: u64,
    ) -> Result<Option<Bytes>> {
        let found = self.request(task, "read", file, move |backend, path| {
            let options =
                GetOptions { range: range.clone().map(Into::into), ..GetOptions::default() };
            async move {
                let Some(reply) = if_found(backend.get_opts(&path, options).await)? else {
                    return Ok(None);
                };
                if reply.range.end - reply.range.start > max_bytes {
                    return Ok(Some(None));
                }
                reply.bytes().await.map(|bytes| Some(Some(bytes)))
            }
        })?;
        let too_large =
            || RemoteError::damaged(&self.url, format!("{file} has more than {max_bytes} bytes"));
        let bytes = found.map(|bytes| bytes.ok_or_else(too_large)).transpose()?;
        self.traffic[2].fetch_add(bytes.as_ref().map_or(0, Bytes::len) as u64, Relaxed);
        Ok(bytes)
    }

    fn write(&self, task: &Task, file: &str, bytes: Bytes, mode: PutMode) -> Result<bool> {
        self.traffic[1].fetch_add(bytes.len() as u64, Relaxed);
        self.request(task, "write to", file, move |backend, path| {
            let (bytes, mode) = (bytes.clone(), mode.clone());
            async move {
                match backend.put_opts(&path, bytes.into(), mode.clone().into()).await {
                    Err(object_store::Error::AlreadyExists { .. }) if mode == PutMode::Create => {
                        Ok(false)
                    }
                    result => result.map(|_| true),
                }
            }
        })
    }

    /// The client retries what it knows to be safe. Every request here is, so a connection that
    /// breaks is tried again too.
    fn request<T: Send + 'static, F: Future<Output = object_store::Result<T>> + Send + 'static>(
        &self,
        task: &Task,
        action: &'static str,
        file: &str,
        attempt: impl Fn(Backend, Path) -> F + Send + 'static,
    ) -> Result<T> {
        task.check()?;
        self.traffic[0].fetch_add(1, Relaxed);
        let (backend, path, (done, result)) =
            (Arc::clone(&self.backend), Path::from(file), mpsc::channel());
        let running = runtime()?.spawn(async move {
            for retry in 0.. {
                match attempt(Arc::clone(&backend), path.clone()).await {
                    Err(error) if retry < RETRIES && is_broken_connection(&error) => {}
                    result => return drop(done.send(result)),
                }
                tokio::time::sleep(MAX_BACKOFF.min(FIRST_BACKOFF * (1 << retry))).await;
            }
        });
        loop {
            match result.recv_timeout(Duration::from_millis(100)) {
                Ok(result) => return result.map_err(|error| self.failure(action, &error)),
                Err(mpsc::RecvTimeoutError::Timeout) => {
                    task.check().inspect_err(|_| running.abort())?
                }
                Err(mpsc::RecvTimeoutError::Disconnected) => {
                    let (url, reason) = (self.url.clone(), "the request could not be made".into());
                    return Err(RemoteError::Request { action, url, reason }.into());
                }
            }
        }
    }

    fn failure(&self, action: &'static str, error: &object_store::Error) -> Error {
        let mut reason = error.to_string();
        if let Some(cause) =
            causes(error).last().map(ToString::to_string).filter(|cause| !reason.contains(cause))
        {
            reason = format!("{reason}: {cause}");
        }
        // A server's complaint about a signature quotes the request, keys and all.
        if let Some((_, rest)) = reason.split_once("<Code>") {
            let tag = |name| rest.split_once(name).and_then(|(_, rest)| rest.split('<').next());
            reason = format!(
                "{}: {}",
                tag("").unwrap_or_default(),
                tag("<Message>").unwrap_or_default()
            );
        }
        for secret in self.credentials.secrets().into_iter().filter(|secret| secret.len() > 3) {
            reason = reason.replace(secret, "[hidden]");
        }
        let (url, reason): (_, String) =
            (self.url.clone(), reason.chars().take(MAX_REASON_CHARS).collect());
        let is_denial =
            matches!(
                error,
                object_store::Error::PermissionDenied { .. }
                    | object_store::Error::Unauthenticated { .. }
            ) || ["AccessDenied", "InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken"]
                .iter()
                .any(|code| reason.starts_with(code));
        if is_denial {
            RemoteError::Denied { url, reason }
        } else {
            RemoteError::Request { action, url, reason }
        }
        .into()
    }
}

/// Keys are required, since a client with none would ask the cloud's metadata address for some.
fn s3(
    address: &Address,
    bucket: &str,
    credentials: &Credentials,
) -> Result<object_store::aws::AmazonS3> {
    if !credentials.has_keys() {
        return Err(RemoteError::NoCredentials(address.url.clone()).into());
    }
    if !credentials.secrets().concat().bytes().all(|byte| byte.is_ascii_graphic()) {
        return Err(Error::invalid(
            "AWS key",
            "...",
            "it holds a space or a character that is not ASCII",
        ));
    }
    let or_ambient = |own: &Option<String>, ambient: &str, check: fn(&str) -> Result<String>| {
        own.as_deref().or(Some(ambient)).filter(|text| !text.is_empty()).map(check).transpose()
    };
    let endpoint = or_ambient(&address.endpoint, &credentials.endpoint, check_endpoint)?;
    let is_plain_http = endpoint.as_ref().is_some_and(|endpoint| endpoint.starts_with("http://"));
    // Fails only if one is installed already.
    #[expect(deprecated, reason = "ring lacks post-quantum key exchange, but builds with no CMake")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let options = ClientOptions::new()
        .with_allow_http(is_plain_http)
        .with_no_system_certificates(is_plain_http)
        .with_timeout(Duration::from_secs(600))
        .with_connect_timeout(Duration::from_secs(5))
        .with_read_timeout(Duration::from_secs(120));
    let backoff =
        BackoffConfig { init_backoff: FIRST_BACKOFF, max_backoff: MAX_BACKOFF, base: 3.0 };
    let retry = RetryConfig {
        backoff,
        max_retries: RETRIES as usize,
        retry_timeout: Duration::from_secs(30),
    };
    let mut builder = AmazonS3Builder::new()
        .with_client_options(options)
        .with_retry(retry)
        .with_bucket_name(bucket)
        .with_access_key_id(&credentials.access_key_id)
        .with_secret_access_key(&credentials.secret_access_key);
    if !credentials.session_token.is_empty() {
        builder = builder.with_token(&credentials.session_token);
    }
    if let Some(region) = or_ambient(&address.region, &credentials.region, check_region)? {
        builder = builder.with_region(region);
    }
    if let Some(endpoint) = endpoint {
        builder = builder.with_endpoint(endpoint);
    }
    builder.build().map_err(|error| {
        RemoteError::Request {
            action: "connect to",
            url: address.url.clone(),
            reason: error.to_string(),
        }
        .into()
    })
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

fn if_found<T>(result: object_store::Result<T>) -> object_store::Result<Option<T>> {
    match result {
        Err(object_store::Error::NotFound { .. }) => Ok(None),
        result => result.map(Some),
    }
}

fn causes(error: &object_store::Error) -> impl Iterator<Item = &(dyn std::error::Error + 'static)> {
    std::iter::successors(Some(error as &dyn std::error::Error), |error| error.source())
}

fn is_broken_connection(error: &object_store::Error) -> bool {
    let mut kinds =
        causes(error).filter_map(|cause| Some(cause.downcast_ref::<HttpError>()?.kind()));
    kinds.any(|kind| !matches!(kind, HttpErrorKind::Connect | HttpErrorKind::Timeout))
}
