//! The numbered manifests, of which the highest is the remote's state. Each is written once.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use sbx_store::history::check_ref_name;
use sbx_store::objects::{CommitId, Timestamp};
use sbx_store::parallel::fan_out;
use sbx_store::{Error, Result, Task};
use serde::{Deserialize, Serialize};

use super::RemoteError;
use super::bucket::Bucket;
use super::jumps::Jump;
use super::marker;
use super::names::{Name, Tip, seal, unseal};

const MAX_BYTES: u64 = 256 << 20;
const MAX_INDEXES: usize = 256;
/// The newest manifests that are never deleted.
const KEPT: u64 = 16;
const RACERS: usize = 4;
pub(super) const ATTEMPTS: usize = 50;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Manifest {
    /// 0 for a remote that has none.
    pub number: u64,
    /// Tells our own write from a rival's with the same contents.
    nonce: Name,
    /// Changes whenever gc takes something away.
    pub epoch: Name,
    pub branches: BTreeMap<String, Tip>,
    pub tags: BTreeMap<String, Tip>,
    /// Oldest first.
    pub indexes: Vec<Name>,
    /// Files that gc will delete, and since when, in seconds from the Unix epoch.
    pub retired: BTreeMap<String, i64>,
    /// How many of the indexes, from the first on, are cold.
    #[serde(default, skip_serializing_if = "is_default")]
    pub cold: usize,
    /// The size of the others when they were last looked into.
    #[serde(default, skip_serializing_if = "is_default")]
    pub hot_bytes: u64,
    #[serde(default, skip_serializing_if = "is_default")]
    pub jumps: Vec<Jump>,
    /// Files of older jumps, and when the last in each expires.
    #[serde(default, skip_serializing_if = "is_default")]
    pub jump_files: BTreeMap<Name, i64>,
    /// These three are for a shared remote.
    #[serde(default, skip_serializing_if = "is_default")]
    pub repo: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub base: Option<Reference>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub pins: BTreeSet<Name>,
}

/// A base's index, which counts as one of the repo's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Reference {
    pub base: Name,
    pub index: Name,
}

impl Reference {
    pub fn file(self) -> String {
        self.base.base_file(&self.index.index_file())
    }
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

fn file(number: u64) -> String {
    format!("manifests/{number:020}")
}

fn numbers(bucket: &Bucket, task: &Task) -> Result<Vec<u64>> {
    let listed = bucket.list(task, "manifests")?.into_iter();
    let number = |name: &str| {
        name.strip_prefix("manifests/")?.parse().ok().filter(|number| file(*number) == name)
    };
    Ok(listed.filter_map(|listed| number(&listed.file)).collect())
}

impl Manifest {
    pub fn newest(bucket: &Bucket, task: &Task) -> Result<Self> {
        for _ in 0..ATTEMPTS {
            let Some(number) = numbers(bucket, task)?.into_iter().max() else {
                return Ok(Self::default());
            };
            let Some(bytes) = bucket.get(task, &file(number), MAX_BYTES)? else { continue };
            let manifest = Self::decode(&bucket.url, &bytes)?;
            if manifest.number != number || number == u64::MAX {
                return Err(RemoteError::damaged(&bucket.url, "its manifest has the wrong number"));
            }
            return Ok(manifest);
        }
        Err(RemoteError::Contended(bucket.url.clone()).into())
    }

    pub fn decode(origin: &str, bytes: &[u8]) -> Result<Self> {
        let manifest: Self = unseal(origin, "manifest", bytes)?;
        for name in manifest.branches.keys().chain(manifest.tags.keys()) {
            check_ref_name(name).map_err(|error| RemoteError::damaged(origin, error))?;
        }
        if manifest.indexes.len() > MAX_INDEXES {
            return Err(Error::limit("the number of a remote's indexes", MAX_INDEXES));
        }
        if manifest.cold > manifest.indexes.len() {
            return Err(RemoteError::damaged(origin, "its manifest is malformed"));
        }
        Ok(manifest)
    }

    pub fn encode(&self) -> Result<Vec<u8>> {
        seal("manifest", self)
    }

    pub fn branch(&self, name: &str) -> Option<CommitId> {
        self.branches.get(name).map(|tip| tip.0)
    }

    pub fn tips(&self) -> impl Iterator<Item = CommitId> {
        self.branches.values().chain(self.tags.values()).map(|tip| tip.0)
    }

    /// The manifest to follow this one, as yet the same but for the jumps that have expired.
    pub fn successor(&self) -> Result<Self> {
        let mut next = Self { number: self.number + 1, nonce: Name::random()?, ..self.clone() };
        let now = Timestamp::now().seconds;
        next.jumps.retain(|jump| jump.until > now);
        next.jump_files.retain(|_, until| *until > now);
        Ok(next)
    }

    /// False when another may have taken its place; the caller then looks at the newest again.
    pub fn publish(&self, bucket: &Bucket, task: &Task) -> Result<bool> {
        let (file, bytes) = (file(self.number), Bytes::from(self.encode()?));
        if bytes.len() as u64 > MAX_BYTES {
            return Err(Error::limit(
                "the size in bytes of a remote's manifest",
                MAX_BYTES as usize,
            ));
        }
        if !bucket.create(task, &file, bytes.clone())?
            && bucket.get(task, &file, MAX_BYTES)? != Some(bytes)
        {
            return Ok(false);
        }
        // The number may have been free only because its first holder was old enough to be deleted.
        let numbers = numbers(bucket, task)?;
        if numbers.iter().any(|number| number.saturating_sub(self.number) >= KEPT) {
            return Ok(false);
        }
        if numbers.len() as u64 >= 2 * KEPT {
            let old =
                numbers.into_iter().filter(|number| self.number.saturating_sub(*number) >= KEPT);
            // Keys that may not delete can still push.
            let _ = bucket.delete(task, &old.map(self::file).collect::<Vec<_>>());
        }
        Ok(true)
    }
}

/// Refuses a server that lets two create-only writes of one name succeed. Some do only when the
/// writes race, so one that has not `passed` before is raced.
pub(super) fn check_conditions(bucket: &Bucket, task: &Task, passed: bool) -> Result<()> {
    let bytes = bucket.marker.encode()?;
    let create_marker = || bucket.backend.create(task, marker::FILE, bytes.clone());
    let refusal = || Err(RemoteError::IgnoresConditions(bucket.url.clone()).into());
    if create_marker()? {
        if create_marker()? {
            return refusal();
        }
    } else if passed {
        return Ok(());
    }
    let file = format!("probes/{}", Name::random()?);
    let winners = fan_out(&[(); RACERS], RACERS, |()| {
        bucket.create(task, &file, Bytes::from_static(b"probe\n"))
    });
    let _ = bucket.delete(task, &[file]);
    if winners?.into_iter().filter(|won| *won).count() > 1 { refusal() } else { Ok(()) }
}
