//! The bytes under a URL, through blocking calls that retry and renew their keys.

use std::fs::DirBuilder;
use std::ops::Range;
use std::os::unix::fs::DirBuilderExt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use object_store::{GetOptions, GetResultPayload, ObjectStoreExt, PutMode};
use parking_lot::Mutex;
use sbx_store::{Error, IoContext, Result, Task};

use super::address::Target;
use super::keychain::{Keychain, Offered};
use super::names::random_bytes;
use super::profile::Keys;
use super::s3::{self, Trouble, within};
use super::{Address, RemoteError};

/// Requests in flight for one transfer.
pub(super) const REQUESTS: usize = 16;
/// How long a command goes on trying one request.
pub(super) const PATIENCE: Duration = Duration::from_secs(90);
/// The same for a server that has never answered, whose address may be mistyped.
const FIRST_PATIENCE: Duration = Duration::from_secs(8);
const FIRST_BACKOFF: Duration = Duration::from_millis(40);
const MAX_BACKOFF: Duration = Duration::from_secs(4);
const SILENCE: Duration = Duration::from_secs(30);
/// An upload gets time for this many bytes a second. TCP notices a dead peer much sooner.
const SLOWEST_UPLOAD: u64 = 4000;
const MAX_LISTED: usize = 20_000_000;

type Client = Arc<dyn object_store::ObjectStore>;

/// What has crossed the network.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    /// Retries aside.
    pub requests: u64,
    pub sent_bytes: u64,
    pub received_bytes: u64,
}

pub(super) struct Listed {
    pub file: String,
    pub bytes: u64,
    /// Seconds from the Unix epoch.
    pub modified: i64,
}

pub(super) struct Backend {
    pub address: Address,
    keychain: Keychain,
    patience: Duration,
    client: Mutex<Option<(Option<Keys>, Client)>>,
    has_answered: AtomicBool,
    traffic: [AtomicU64; 3],
}

impl Backend {
    pub fn new(address: &Address, keychain: Keychain, patience: Duration) -> Self {
        let (client, has_answered, traffic) = Default::default();
        Self { address: address.clone(), keychain, patience, client, has_answered, traffic }
    }

    /// Makes a directory remote that is absent, for its owner alone, as a store is.
    pub fn prepare(&self) -> Result<()> {
        let Target::Directory(dir) = self.address.target() else { return Ok(()) };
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

    /// As much of `range` as the file has.
    pub fn get_range(&self, task: &Task, file: &str, range: Range<u64>) -> Result<Option<Bytes>> {
        match self.read(task, file, Some(range.clone()), range.end - range.start) {
            // A range that starts past the end is refused like any bad request.
            Err(error)
                if matches!(error.fault(), Some(RemoteError::Request { .. }))
                    && self.size(task, file)?.is_some_and(|size| size <= range.start) =>
            {
                Ok(Some(Bytes::new()))
            }
            result => result,
        }
    }

    pub fn size(&self, task: &Task, file: &str) -> Result<Option<u64>> {
        self.request(task, "read", file, |client, path| async move {
            if_found(within(SILENCE, client.head(&path)).await.map(|meta| meta.size))
        })
    }

    pub fn put(&self, task: &Task, file: &str, bytes: Bytes) -> Result<()> {
        self.write(task, file, bytes, PutMode::Overwrite).map(drop)
    }

    /// False when the file exists, which after a lost reply may be our own doing.
    pub fn create(&self, task: &Task, file: &str, bytes: Bytes) -> Result<bool> {
        self.write(task, file, bytes, PutMode::Create)
    }

    /// Every file below `folder`.
    pub fn list(&self, task: &Task, folder: &str) -> Result<Vec<Listed>> {
        let found = self.request(task, "list", folder, |client, path| async move {
            let (mut files, mut found) =
                (client.list(Some(&path)).take(MAX_LISTED + 1), Vec::new());
            while let Some(meta) = within(SILENCE, files.try_next()).await? {
                let modified = meta.last_modified.timestamp();
                found.push(Listed { file: meta.location.into(), bytes: meta.size, modified });
            }
            Ok(found)
        })?;
        if found.len() > MAX_LISTED {
            return Err(Error::limit("the number of files in a remote", MAX_LISTED));
        }
        Ok(found)
    }

    /// The folders right below `folder`.
    pub fn folders(&self, task: &Task, folder: &str) -> Result<Vec<String>> {
        self.request(task, "list", folder, |client, path| async move {
            let found = within(10 * SILENCE, client.list_with_delimiter(Some(&path))).await?;
            Ok(found.common_prefixes.into_iter().map(String::from).collect())
        })
    }

    pub fn delete(&self, task: &Task, files: &[String]) -> Result<()> {
        files.chunks(1000).try_for_each(|files| {
            let paths: Vec<_> = files.iter().map(|file| Path::from(file.as_str())).collect();
            self.request(task, "delete from", "", move |client, _| {
                let mut deleted =
                    client.delete_stream(futures::stream::iter(paths.clone()).map(Ok).boxed());
                within(10 * SILENCE, async move {
                    while let Some(result) = deleted.next().await {
                        if_found(result)?;
                    }
                    Ok(())
                })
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
        let found = self.request(task, "read", file, move |client, path| {
            let options =
                GetOptions { range: range.clone().map(Into::into), ..GetOptions::default() };
            async move {
                let reply = within(SILENCE, client.get_opts(&path, options)).await;
                let Some(reply) = if_found(reply)? else { return Ok(None) };
                let len = reply.range.end - reply.range.start;
                if len > max_bytes {
                    return Ok(Some(None));
                }
                if !matches!(reply.payload, GetResultPayload::Stream(_)) {
                    return reply.bytes().await.map(|bytes| Some(Some(bytes)));
                }
                let (mut pieces, mut bytes) =
                    (reply.into_stream(), Vec::with_capacity(len as usize));
                while let Some(piece) = within(SILENCE, pieces.try_next()).await? {
                    bytes.extend_from_slice(&piece);
                    if bytes.len() as u64 > max_bytes {
                        return Ok(Some(None));
                    }
                }
                Ok(Some(Some(Bytes::from(bytes))))
            }
        })?;
        let too_large = || {
            RemoteError::damaged(
                &self.address.url,
                format!("{file} has more than {max_bytes} bytes"),
            )
        };
        let bytes = found.map(|bytes| bytes.ok_or_else(too_large)).transpose()?;
        self.traffic[2].fetch_add(bytes.as_ref().map_or(0, Bytes::len) as u64, Relaxed);
        Ok(bytes)
    }

    fn write(&self, task: &Task, file: &str, bytes: Bytes, mode: PutMode) -> Result<bool> {
        self.traffic[1].fetch_add(bytes.len() as u64, Relaxed);
        let limit = 2 * SILENCE + Duration::from_secs(bytes.len() as u64 / SLOWEST_UPLOAD);
        let action = if mode == PutMode::Create { CREATE } else { "write to" };
        self.request(task, action, file, move |client, path| {
            let (bytes, mode) = (bytes.clone(), mode.clone());
            async move {
                match within(limit, client.put_opts(&path, bytes.into(), mode.clone().into())).await
                {
                    Err(object_store::Error::AlreadyExists { .. }) if mode == PutMode::Create => {
                        Ok(false)
                    }
                    result => result.map(|_| true),
                }
            }
        })
    }

    /// Every request here is safe to repeat.
    fn request<T: Send + 'static, F: Future<Output = object_store::Result<T>> + Send + 'static>(
        &self,
        task: &Task,
        action: &'static str,
        file: &str,
        attempt: impl Fn(Client, Path) -> F,
    ) -> Result<T> {
        self.traffic[0].fetch_add(1, Relaxed);
        let (mut refused, mut denial) = (Vec::new(), None::<Error>);
        let (mut failing_since, mut backoff) = (None, FIRST_BACKOFF);
        loop {
            task.check()?;
            let Some((keys, client)) = self.client(task, &refused)? else {
                let none = || RemoteError::NoCredentials(self.address.url.clone()).into();
                return Err(denial.unwrap_or_else(none));
            };
            let error = match s3::run(task, attempt(client, Path::from(file)))? {
                Ok(done) => return Ok(done).inspect(|_| self.has_answered.store(true, Relaxed)),
                Err(error) => error,
            };
            let (trouble, url) = (s3::trouble(&error), self.address.url.clone());
            let reason = s3::describe(&error, keys.as_ref().map(|(_, keys)| keys));
            self.has_answered.fetch_or(trouble != Trouble::Unreached, Relaxed);
            match (trouble, keys) {
                (Trouble::Denied | Trouble::Expired, Some(keys)) => {
                    let is_expired = trouble == Trouble::Expired;
                    denial.get_or_insert(RemoteError::Denied { url, reason, is_expired }.into());
                    refused.push(keys);
                }
                (Trouble::Passing | Trouble::Unreached, _) => {
                    let patience = match self.has_answered.load(Relaxed) {
                        true => self.patience,
                        false => self.patience.min(FIRST_PATIENCE),
                    };
                    if failing_since.get_or_insert_with(Instant::now).elapsed() >= patience {
                        return Err(RemoteError::Unavailable { action, url, reason }.into());
                    }
                    // By a random part, so that a fleet does not come back all at once.
                    let [jitter] = random_bytes()?;
                    pause(task, backoff / 2 + backoff * u32::from(jitter) / 512)?;
                    backoff = MAX_BACKOFF.min(2 * backoff);
                }
                (Trouble::Unimplemented, _) if action == CREATE => {
                    return Err(RemoteError::IgnoresConditions(url).into());
                }
                _ => return Err(RemoteError::Request { action, url, reason }.into()),
            }
        }
    }

    /// `None` when there are no keys but `refused` ones.
    fn client(
        &self,
        task: &Task,
        refused: &[Offered],
    ) -> Result<Option<(Option<Offered>, Client)>> {
        let (address, target) = (&self.address, self.address.target());
        let offered = match target {
            Target::S3 { .. } => self.keychain.keys(task, refused)?,
            Target::Directory(_) => None,
        };
        let (keys, mut known) = (offered.as_ref().map(|(_, keys)| keys), self.client.lock());
        if let Some((_, client)) = known.as_ref().filter(|(known, _)| known.as_ref() == keys) {
            return Ok(Some((offered, Arc::clone(client))));
        }
        let invalid = |error: &dyn std::fmt::Display| Error::invalid("URL", &address.url, error);
        let client: Client = match (target, keys) {
            (Target::S3 { .. }, None) => return Ok(None),
            (Target::S3 { bucket, prefix }, Some(keys)) => Arc::new(PrefixStore::new(
                s3::client(bucket, address.virtual_hosted, &self.keychain, keys).map_err(
                    |error| {
                        let (url, reason) = (address.url.clone(), s3::describe(&error, Some(keys)));
                        RemoteError::Request { action: "connect to", url, reason }
                    },
                )?,
                Path::parse(prefix).map_err(|error| invalid(&error))?,
            )),
            (Target::Directory(dir), _) => Arc::new(PrefixStore::new(
                LocalFileSystem::new().with_fsync(true),
                Path::from_absolute_path(dir).map_err(|error| invalid(&error))?,
            )),
        };
        *known = Some((keys.cloned(), Arc::clone(&client)));
        Ok(Some((offered, client)))
    }
}

const CREATE: &str = "create a file in";

/// Sleeps, unless the task is cancelled meanwhile.
pub(super) fn pause(task: &Task, time: Duration) -> Result<()> {
    let end = Instant::now() + time;
    while let Some(left) = end.checked_duration_since(Instant::now()) {
        task.check()?;
        std::thread::sleep(left.min(Duration::from_millis(100)));
    }
    Ok(())
}

fn if_found<T>(result: object_store::Result<T>) -> object_store::Result<Option<T>> {
    match result {
        Err(object_store::Error::NotFound { .. }) => Ok(None),
        result => result.map(Some),
    }
}
