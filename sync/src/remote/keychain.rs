//! Getting the keys to a bucket, and new ones when they run out or are refused.

use std::collections::HashMap;
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey, AwsCredentialProvider};
use parking_lot::{Mutex, RwLock};
use sbx_store::objects::Timestamp;
use sbx_store::{Error, Result, Task};
use serde::Deserialize;
use tokio::io::{AsyncRead, AsyncReadExt};

use super::address::{check_endpoint, check_region};
use super::profile::{KeySource, Keys};
use super::s3::{self, run, within};
use super::{Address, Credentials, RemoteError};

/// Keys that do not say when they run out are looked up again this often, in seconds.
const RECHECK: i64 = 60;
/// How long before they run out keys are renewed, in seconds.
const MARGIN: i64 = 300;
const PATIENCE: Duration = Duration::from_secs(120);
const MAX_OUTPUT_BYTES: u64 = 1 << 20;
const MAX_PROVIDERS: usize = 256;
/// A provider's keys are tried, and then its renewed ones.
const TRIES: usize = 2;

/// The keys that a process knows of.
#[derive(Default)]
pub(super) struct Keyring {
    pub ambient: RwLock<Credentials>,
    /// What the owner last brought to a call that worked, by server and URL.
    remembered: Mutex<HashMap<String, Credentials>>,
    providers: Mutex<HashMap<(Credentials, bool), Arc<Provider>>>,
}

/// The places to get one remote's keys from, best first.
#[derive(Default)]
pub(super) struct Keychain {
    providers: Vec<Arc<Provider>>,
    /// The one whose keys were used last.
    preferred: AtomicUsize,
    pub endpoint: Option<String>,
    pub region: Option<String>,
}

/// Keys, and the number of their provider.
pub(super) type Offered = (usize, Keys);

struct Provider {
    credentials: Credentials,
    /// Its keys are those of the instance's role.
    is_instance: bool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    held: Option<Held>,
    /// The client's own provider, which keeps keys until they are about to run out.
    service: Option<(Option<KeySource>, AwsCredentialProvider)>,
}

/// Times are in seconds from the Unix epoch.
struct Held {
    keys: Keys,
    renew_at: i64,
    good_until: i64,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct ProcessOutput {
    version: u32,
    access_key_id: String,
    secret_access_key: String,
    session_token: Option<String>,
    expiration: Option<String>,
}

impl Keyring {
    pub fn remember(&self, address: &Address, given: &Credentials) {
        if given.key_source().is_ok_and(|source| source.is_some()) {
            self.remembered.lock().insert(address.pool_key(), given.clone());
        }
    }

    /// Keys that a caller gives outright stand alone, so that wrong ones are noticed.
    pub fn keychain(
        &self,
        address: &Address,
        given: &Credentials,
        instance: bool,
    ) -> Result<Keychain> {
        let (ambient, mut candidates) = (self.ambient.read().clone(), vec![(given.clone(), false)]);
        if !given.has_keys() {
            let remembered = self.remembered.lock().get(&address.pool_key()).cloned();
            let others = remembered.into_iter().chain([ambient.clone()]);
            candidates.extend(others.filter(|other| other != given).map(|other| (other, false)));
            candidates.extend(instance.then_some((ambient, true)));
        }
        let (mut endpoint, mut region) = (address.endpoint.clone(), address.region.clone());
        for profile in candidates.iter().filter_map(|(credentials, _)| credentials.profile().ok()) {
            endpoint = endpoint.or_else(|| profile.endpoint().map(Into::into));
            region = region.or_else(|| profile.region().map(Into::into));
        }
        let mut known = self.providers.lock();
        if known.len() > MAX_PROVIDERS {
            known.clear();
        }
        let provider = |key: (Credentials, bool)| {
            let (credentials, is_instance) = key.clone();
            let new = || Arc::new(Provider { credentials, is_instance, state: Mutex::default() });
            Arc::clone(known.entry(key).or_insert_with(new))
        };
        Ok(Keychain {
            providers: candidates.into_iter().map(provider).collect(),
            preferred: AtomicUsize::new(0),
            endpoint: endpoint.as_deref().map(check_endpoint).transpose()?,
            region: region.as_deref().map(check_region).transpose()?,
        })
    }
}

impl Keychain {
    /// Keys that are not among the `refused` ones, if there are any.
    pub fn keys(&self, task: &Task, refused: &[Offered]) -> Result<Option<Offered>> {
        let is_refused = |keys: &Keys| refused.iter().any(|(_, refused)| refused == keys);
        let (first, mut failure) = (self.preferred.load(Relaxed), None);
        for at in (first..self.providers.len()).chain(0..first) {
            if refused.iter().filter(|(of, _)| *of == at).count() >= TRIES {
                continue;
            }
            match self.providers[at].keys(task, self.region.as_deref(), is_refused) {
                Ok(Some(keys)) if !is_refused(&keys) => {
                    self.preferred.store(at, Relaxed);
                    return Ok(Some((at, keys)));
                }
                Ok(_) => {}
                Err(error) => failure = task.check().map(|()| failure.or(Some(error)))?,
            }
        }
        failure.map_or(Ok(None), Err)
    }
}

impl Provider {
    fn keys(
        &self,
        task: &Task,
        region: Option<&str>,
        is_refused: impl Fn(&Keys) -> bool,
    ) -> Result<Option<Keys>> {
        let (mut state, now) = (self.state.lock(), Timestamp::now().seconds);
        if state.held.as_ref().is_some_and(|held| is_refused(&held.keys)) {
            *state = State::default();
        }
        if state.held.as_ref().is_none_or(|held| held.renew_at <= now) {
            match (self.fetch(task, region, &mut state), &mut state.held) {
                (Ok(new), held) => *held = new,
                (Err(error), Some(held)) if now < held.good_until => {
                    tracing::warn!(%error, "keys were not renewed, and are used while they last");
                    held.renew_at = held.good_until.min(now + RECHECK);
                }
                (Err(error), _) => return Err(error),
            }
        }
        Ok(state.held.as_ref().map(|held| held.keys.clone()))
    }

    fn fetch(&self, task: &Task, region: Option<&str>, state: &mut State) -> Result<Option<Held>> {
        let source = if self.is_instance { None } else { self.credentials.key_source()? };
        let (keys, expiry) = match source {
            None if !self.is_instance => return Ok(None),
            Some(KeySource::Fixed(keys)) => (keys, None),
            Some(KeySource::Process { command }) => self.run_process(task, &command)?,
            source => (self.ask_service(task, source, region, state)?, None),
        };
        let all = [&keys.id, &keys.secret, &keys.token];
        if !all.iter().all(|part| part.bytes().all(|byte| byte.is_ascii_graphic())) {
            let reason = "it holds a space or a character that is not ASCII";
            return Err(Error::invalid("AWS key", "...", reason));
        }
        let now = Timestamp::now().seconds;
        let renew_at = expiry.map_or(now + RECHECK, |end| end - MARGIN.min((end - now) / 2));
        Ok(Some(Held { keys, renew_at, good_until: expiry.unwrap_or(now + MARGIN) }))
    }

    fn run_process(&self, task: &Task, line: &str) -> Result<(Keys, Option<i64>)> {
        let failed = |reason: &dyn std::fmt::Display| -> Error {
            RemoteError::NoRenewal { from: "credential_process", reason: format!("{reason:.400}") }
                .into()
        };
        let mut command = tokio::process::Command::new("/bin/sh");
        command.args(["-c", line]).envs(&self.credentials.variables).kill_on_drop(true);
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let output = async move {
            let mut child = command.spawn()?;
            let (out, err) =
                tokio::try_join!(drain(child.stdout.take()), drain(child.stderr.take()))?;
            Ok::<_, std::io::Error>((child.wait().await?, out, err))
        };
        let ended = run(task, async { tokio::time::timeout(PATIENCE, output).await })?;
        let (status, out, err) =
            ended.map_err(|_| failed(&"it did not end"))?.map_err(|it| failed(&it))?;
        if !status.success() {
            return Err(failed(&format!("{status}: {}", String::from_utf8_lossy(&err).trim())));
        }
        // What it printed is never quoted.
        let parsed =
            serde_json::from_slice::<ProcessOutput>(&out).ok().filter(|it| it.version == 1);
        let parsed = parsed.ok_or_else(|| {
            failed(&"it must print JSON with Version 1, AccessKeyId and SecretAccessKey")
        })?;
        let expiry = parsed.expiration.map(|time| time.parse::<jiff::Timestamp>()).transpose();
        let expiry = expiry.map_err(|_| failed(&"its Expiration is not a time in RFC 3339"))?;
        let (id, secret) = (parsed.access_key_id, parsed.secret_access_key);
        let keys = Keys { id, secret, token: parsed.session_token.unwrap_or_default() };
        Ok((keys, expiry.map(|time| Timestamp::from(time).seconds)))
    }

    /// Asks STS for a web identity's keys or, with no `source`, the metadata service for the role's.
    fn ask_service(
        &self,
        task: &Task,
        source: Option<KeySource>,
        region: Option<&str>,
        state: &mut State,
    ) -> Result<Keys> {
        let from = if source.is_some() { "the web identity" } else { "the instance's role" };
        let failed = |error| RemoteError::NoRenewal { from, reason: s3::describe(&error, None) };
        let service = match state.service.as_ref().filter(|(known, _)| *known == source) {
            Some((_, service)) => Arc::clone(service),
            None => {
                let client =
                    self.service_client(source.as_ref(), region)?.build().map_err(failed)?;
                Arc::clone(&state.service.insert((source, Arc::clone(client.credentials()))).1)
            }
        };
        let found = run(task, async move { within(PATIENCE, service.get_credential()).await })?;
        let found = found.map_err(failed)?;
        let token = found.token.clone().unwrap_or_default();
        Ok(Keys { id: found.key_id.clone(), secret: found.secret_key.clone(), token })
    }

    fn service_client(
        &self,
        source: Option<&KeySource>,
        region: Option<&str>,
    ) -> Result<AmazonS3Builder> {
        use AmazonS3ConfigKey::*;
        let (mut settings, variable, endpoint) = match source {
            Some(KeySource::WebIdentity { token_file, role, session }) => {
                let mut settings = vec![(WebIdentityTokenFile, token_file), (RoleArn, role)];
                settings.extend(session.as_ref().map(|name| (RoleSessionName, name)));
                (settings, "AWS_ENDPOINT_URL_STS", StsEndpoint)
            }
            _ => (Vec::new(), "AWS_EC2_METADATA_SERVICE_ENDPOINT", MetadataEndpoint),
        };
        let url = self.credentials.variable(variable).map(check_endpoint).transpose()?;
        settings.extend(url.as_ref().map(|url| (endpoint, url)));
        let is_plain = url.as_ref().map_or(source.is_none(), |url| url.starts_with("http://"));
        let builder = s3::builder("none", region, is_plain);
        Ok(settings
            .into_iter()
            .fold(builder, |builder, (key, value)| builder.with_config(key, value)))
    }
}

async fn drain(pipe: Option<impl AsyncRead + Unpin>) -> std::io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if let Some(pipe) = pipe {
        pipe.take(MAX_OUTPUT_BYTES).read_to_end(&mut bytes).await?;
    }
    Ok(bytes)
}
