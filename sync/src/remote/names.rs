//! The names of a remote's files, and the checked text that some of them hold.

use std::fmt;

use bstr::ByteSlice;
use sbx_store::objects::CommitId;
use sbx_store::{Error, IoContext, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::RemoteError;

const VERSION: u32 = 1;
/// The names in a base start with this byte, and have this many in common.
const BASE_MARK: u8 = 0xba;
const BASE_BYTES: usize = 8;

/// Never used twice, so a file that gc has condemned cannot come back to life.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize,
)]
#[serde(into = "String", try_from = "String")]
pub(super) struct Name(pub [u8; 16]);

impl Name {
    /// Never that of anything in a base.
    pub fn random() -> Result<Self> {
        let name = Self(random_bytes()?);
        if name.base().is_some() { Self::random() } else { Ok(name) }
    }

    pub fn new_base() -> Result<Self> {
        let mut name = random_bytes::<16>()?;
        name[0] = BASE_MARK;
        name[BASE_BYTES..].fill(0);
        Ok(Self(name))
    }

    /// A new name for a pack or a pin of this base.
    pub fn member(mut self) -> Result<Self> {
        self.0[BASE_BYTES..].copy_from_slice(&random_bytes::<{ 16 - BASE_BYTES }>()?);
        Ok(self)
    }

    /// On a shared remote, the base that this pack or pin belongs to.
    pub fn base(mut self) -> Option<Self> {
        self.0[BASE_BYTES..].fill(0);
        (self.0[0] == BASE_MARK).then_some(self)
    }

    pub fn of_contents(bytes: &[u8]) -> Self {
        let hash = blake3::hash(bytes);
        Self(std::array::from_fn(|at| hash.as_bytes()[at]))
    }

    pub fn parse(text: &str) -> Option<Self> {
        Self::try_from(text.to_owned()).ok().filter(|name| name.to_string() == text)
    }

    pub fn pack_file(self) -> String {
        format!("packs/{self}")
    }

    pub fn index_file(self) -> String {
        format!("indexes/{self}")
    }

    pub fn lease_file(self) -> String {
        format!("leases/{self}")
    }

    pub fn jumps_file(self) -> String {
        format!("jumps/{self}")
    }

    pub fn pin_file(self) -> String {
        format!("pins/{self}")
    }

    pub fn hook_file(self) -> String {
        format!("hooks/{self}")
    }

    pub fn base_file(self, file: &str) -> String {
        format!("bases/{self}/{file}")
    }
}

pub(super) fn random_bytes<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    rustix::rand::getrandom(&mut bytes[..], rustix::rand::GetRandomFlags::empty())
        .context("read", "random bytes")?;
    Ok(bytes)
}

impl fmt::Display for Name {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(&hex::encode(self.0))
    }
}

impl From<Name> for String {
    fn from(name: Name) -> Self {
        name.to_string()
    }
}

impl TryFrom<String> for Name {
    type Error = hex::FromHexError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        hex::FromHex::from_hex(text).map(Self)
    }
}

/// A commit id, written in hex.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub(super) struct Tip(pub CommitId);

impl From<Tip> for String {
    fn from(tip: Tip) -> Self {
        tip.0.to_string()
    }
}

impl TryFrom<String> for Tip {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse().map(Self)
    }
}

/// The line `sbx WHAT VERSION HASH`, then the JSON that it is the hash of.
pub(super) fn seal(what: &str, value: &impl Serialize) -> Result<Vec<u8>> {
    let json = serde_json::to_vec(value).map_err(|error| Error::invalid("record", what, error))?;
    Ok([format!("sbx {what} {VERSION} {}\n", Name::of_contents(&json)).into_bytes(), json].concat())
}

pub(super) fn unseal<T: DeserializeOwned>(origin: &str, what: &str, bytes: &[u8]) -> Result<T> {
    let damaged = |reason: &str| RemoteError::damaged(origin, format!("its {what} {reason}"));
    let (line, json) = bytes.split_once_str("\n").unwrap_or_default();
    let rest = line.to_str().ok().and_then(|line| line.strip_prefix(&format!("sbx {what} ")));
    let (version, hash) = rest.and_then(|rest| rest.split_once(' ')).unwrap_or_default();
    match version.parse() {
        Ok(VERSION) if Name::parse(hash) == Some(Name::of_contents(json)) => {
            serde_json::from_slice(json).map_err(|error| damaged(&format!("is malformed: {error}")))
        }
        Ok(version) if version > VERSION => {
            Err(RemoteError::Newer { origin: origin.into(), version }.into())
        }
        _ => Err(damaged("fails its checksum")),
    }
}
