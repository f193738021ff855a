use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::Error;

/// Each kind hashes under its own key, so no two kinds share an id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Kind {
    Chunk = 1,
    FileNode = 2,
    ImageNode = 3,
    Dir = 4,
    Commit = 5,
}

impl Kind {
    pub fn from_byte(byte: u8) -> Option<Self> {
        [Self::Chunk, Self::FileNode, Self::ImageNode, Self::Dir, Self::Commit]
            .into_iter()
            .find(|kind| *kind as u8 == byte)
    }

    pub fn key(self) -> &'static [u8; 32] {
        match self {
            Self::Chunk => b"sbx object id: chunk............",
            Self::FileNode => b"sbx object id: file node........",
            Self::ImageNode => b"sbx object id: image node.......",
            Self::Dir => b"sbx object id: directory........",
            Self::Commit => b"sbx object id: commit...........",
        }
    }

    pub fn id_of(self, bytes: &[u8]) -> ObjectId {
        ObjectId(*blake3::keyed_hash(self.key(), bytes).as_bytes())
    }
}

/// The id of an object of any kind.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ObjectId(pub [u8; 32]);

impl fmt::Display for ObjectId {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(&hex::encode(self.0))
    }
}

impl fmt::Debug for ObjectId {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, out)
    }
}

impl FromStr for ObjectId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let mut id = [0; 32];
        hex::decode_to_slice(text, &mut id)
            .map_err(|_| Error::invalid("id", text, "an id has 64 hex digits"))?;
        Ok(Self(id))
    }
}

impl Serialize for ObjectId {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(&self.0)
    }
}

impl<'de> Deserialize<'de> for ObjectId {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let bytes = bstr::BString::deserialize(deserializer)?;
        bytes.as_slice().try_into().map(Self).map_err(serde::de::Error::custom)
    }
}

macro_rules! typed_ids {
    ($($(#[$doc:meta])* $name:ident),*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
        #[serde(transparent)]
        pub struct $name(pub ObjectId);

        impl fmt::Display for $name {
            fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(out)
            }
        }
    )*};
}

typed_ids! {
    /// A piece of a file, or a page of an image.
    ChunkId,
    /// A node of a file's or an image's Merkle tree.
    NodeId,
    DirId,
    CommitId
}

impl CommitId {
    pub fn short(&self) -> String {
        hex::encode(&self.as_bytes()[..6])
    }

    pub fn as_bytes(&self) -> &[u8; 32] {
        &self.0.0
    }
}

impl FromStr for CommitId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        text.parse().map(Self)
    }
}
