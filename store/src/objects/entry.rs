//! One name in a directory, and what it stands for.

use bstr::BString;

use super::codec::{Decoded, Decoder, Encode, Malformed, ensure};
use super::{ChunkId, DirId, NodeId, Timestamp};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub name: BString,
    pub meta: Meta,
    pub body: Body,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Meta {
    /// Permission, set-id and sticky bits; the type is in the [`Body`].
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub mtime: Timestamp,
    /// Sorted by name.
    pub xattrs: Vec<(BString, BString)>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Body {
    File(Content),
    Dir(DirId),
    Symlink(BString),
    Fifo,
    CharDevice(Device),
    BlockDevice(Device),
}

/// The bytes of a regular file, cut in one of two ways.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Content {
    Blob(Blob),
    Image(Image),
}

/// Bytes cut where their content says: a whole file, or a span of one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Blob {
    pub len: u64,
    pub data: Data,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Data {
    #[default]
    Zeros,
    Chunk(ChunkId),
    Node(NodeId),
}

/// Bytes cut into aligned pages: guest memory or a disk.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize,
)]
pub struct Image {
    pub len: u64,
    /// `None` when every byte is zero.
    pub root: Option<NodeId>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Device {
    pub major: u32,
    pub minor: u32,
}

/// Whether `name` can be an entry's name, which keeps every stored path inside its tree.
pub fn check_name(name: &[u8]) -> bool {
    !matches!(name, b"" | b"." | b"..") && !name.iter().any(|byte| matches!(byte, b'/' | 0))
}

fn decode_len(input: &mut Decoder) -> Decoded<u64> {
    input.number::<i64>().map(|len| len as u64)
}

impl Entry {
    pub fn encode(&self, out: &mut Vec<u8>) {
        out.put_bytes(&self.name);
        self.meta.encode(out);
        match &self.body {
            Body::File(Content::Blob(blob)) => {
                out.push(1);
                blob.encode(out);
            }
            Body::File(Content::Image(image)) => {
                out.push(2);
                out.put_number(image.len);
                out.push(image.root.is_some().into());
                image.root.into_iter().for_each(|root| out.put_id(root.0));
            }
            Body::Dir(dir) => {
                out.push(3);
                out.put_id(dir.0);
            }
            Body::Symlink(target) => {
                out.push(4);
                out.put_bytes(target);
            }
            Body::Fifo => out.push(5),
            Body::CharDevice(device) | Body::BlockDevice(device) => {
                out.push(if matches!(self.body, Body::CharDevice(_)) { 6 } else { 7 });
                out.put_number(device.major.into());
                out.put_number(device.minor.into());
            }
        }
    }

    pub(crate) fn decode(input: &mut Decoder) -> Decoded<Self> {
        let name = input.bytes()?;
        ensure(check_name(name), "it holds a name that no file can have")?;
        let meta = Meta::decode(input)?;
        let device =
            |input: &mut Decoder| Ok(Device { major: input.number()?, minor: input.number()? });
        let body = match input.byte()? {
            1 => Body::File(Content::Blob(Blob::decode(input)?)),
            2 => {
                let len = decode_len(input)?;
                let root = match input.byte()? {
                    0 => None,
                    1 => Some(NodeId(input.id()?)),
                    _ => return Err(Malformed("an image has an unknown form")),
                };
                Body::File(Content::Image(Image { len, root }))
            }
            3 => Body::Dir(DirId(input.id()?)),
            4 => Body::Symlink(input.bytes()?.into()),
            5 => Body::Fifo,
            6 => Body::CharDevice(device(input)?),
            7 => Body::BlockDevice(device(input)?),
            _ => return Err(Malformed("an entry has an unknown type")),
        };
        Ok(Self { name: name.into(), meta, body })
    }

    pub fn dir(&self) -> Option<DirId> {
        if let Body::Dir(dir) = self.body { Some(dir) } else { None }
    }

    pub fn content(&self) -> Option<Content> {
        if let Body::File(content) = self.body { Some(content) } else { None }
    }

    /// A file's length, or a link target's; otherwise zero.
    pub fn size(&self) -> u64 {
        match &self.body {
            Body::File(content) => content.size(),
            Body::Symlink(target) => target.len() as u64,
            _ => 0,
        }
    }
}

impl Content {
    pub fn size(&self) -> u64 {
        match self {
            Self::Blob(Blob { len, .. }) | Self::Image(Image { len, .. }) => *len,
        }
    }
}

impl Meta {
    pub fn xattr(&self, name: &[u8]) -> Option<&[u8]> {
        self.xattrs.iter().find(|(key, _)| key == name).map(|(_, value)| value.as_slice())
    }

    pub fn equal_but_for_mtime(&self, other: &Self) -> bool {
        (self.mode, self.uid, self.gid, &self.xattrs)
            == (other.mode, other.uid, other.gid, &other.xattrs)
    }

    /// Puts the xattrs into their stored order; of two with one name, the first stays.
    pub fn sort_xattrs(&mut self) {
        self.xattrs.sort_by(|a, b| a.0.cmp(&b.0));
        self.xattrs.dedup_by(|a, b| a.0 == b.0);
    }

    /// Whether a reader would accept this.
    pub fn is_canonical(&self) -> bool {
        self.mode <= 0o7777
            && self.mtime.nanos < 1_000_000_000
            && self.xattrs.is_sorted_by(|a, b| a.0 < b.0)
    }

    pub(crate) fn encode(&self, out: &mut Vec<u8>) {
        for number in [self.mode, self.uid, self.gid] {
            out.put_number(number.into());
        }
        out.put_time(self.mtime);
        out.put_number(self.xattrs.len() as u64);
        for (name, value) in &self.xattrs {
            out.put_bytes(name);
            out.put_bytes(value);
        }
    }

    pub(crate) fn decode(input: &mut Decoder) -> Decoded<Self> {
        let meta = Self {
            mode: input.number()?,
            uid: input.number()?,
            gid: input.number()?,
            mtime: input.time()?,
            xattrs: input.list(|input| Ok((input.bytes()?.into(), input.bytes()?.into())))?,
        };
        ensure(meta.is_canonical(), "a mode or an xattr list is not canonical")?;
        Ok(meta)
    }
}

impl Blob {
    pub fn encode(&self, out: &mut Vec<u8>) {
        out.put_number(self.len);
        match self.data {
            Data::Zeros => out.push(0),
            Data::Chunk(chunk) => {
                out.push(1);
                out.put_id(chunk.0);
            }
            Data::Node(node) => {
                out.push(2);
                out.put_id(node.0);
            }
        }
    }

    pub(crate) fn decode(input: &mut Decoder) -> Decoded<Self> {
        let len = decode_len(input)?;
        let data = match input.byte()? {
            0 => Data::Zeros,
            1 => Data::Chunk(ChunkId(input.id()?)),
            2 => Data::Node(NodeId(input.id()?)),
            _ => return Err(Malformed("a span has an unknown form")),
        };
        Ok(Self { len, data })
    }
}
