use std::collections::BTreeMap;

use bstr::BString;

use super::codec::{Decoded, Decoder, Encode, decode, ensure};
use super::{Blob, Body, CommitId, DirId, Entry, Meta, Timestamp};
use crate::Result;

/// A complete filesystem tree.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tree {
    /// The root directory's own mode, owner, mtime and xattrs.
    pub meta: Meta,
    pub root: DirId,
    /// The table of hard links; empty when there are none.
    pub links: Blob,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Commit {
    pub tree: Tree,
    pub parents: Vec<CommitId>,
    /// One more than the parents' highest; 1 with no parent.
    pub generation: u64,
    pub time: Timestamp,
    pub author: String,
    pub message: String,
    pub metadata: BTreeMap<String, String>,
    /// What restoring a VM needs beside its files, as JSON.
    pub machine: Option<String>,
    /// Files that were still changing when they were read.
    pub unsettled: Vec<BString>,
    /// A directory beside the tree, with what a step recorded.
    pub attachments: Option<DirId>,
}

impl Tree {
    /// The root as a nameless entry.
    pub fn root_entry(&self) -> Entry {
        Entry { name: BString::default(), meta: self.meta.clone(), body: Body::Dir(self.root) }
    }
}

impl Commit {
    pub fn encode(&self) -> Vec<u8> {
        let mut out = Vec::new();
        self.tree.meta.encode(&mut out);
        out.put_id(self.tree.root.0);
        self.tree.links.encode(&mut out);
        out.put_number(self.parents.len() as u64);
        self.parents.iter().for_each(|parent| out.put_id(parent.0));
        out.put_number(self.generation);
        out.put_time(self.time);
        out.put_bytes(self.author.as_bytes());
        out.put_bytes(self.message.as_bytes());
        out.put_number(self.metadata.len() as u64);
        for (key, value) in &self.metadata {
            out.put_bytes(key.as_bytes());
            out.put_bytes(value.as_bytes());
        }
        out.put_bytes(self.machine.as_deref().unwrap_or_default().as_bytes());
        out.put_number(self.unsettled.len() as u64);
        self.unsettled.iter().for_each(|path| out.put_bytes(path));
        self.attachments.iter().for_each(|id| out.put_id(id.0));
        out
    }

    pub fn decode(id: CommitId, bytes: &[u8]) -> Result<Self> {
        decode(id.0, bytes, |input| {
            Ok(Self {
                tree: Tree {
                    meta: Meta::decode(input)?,
                    root: DirId(input.id()?),
                    links: Blob::decode(input)?,
                },
                parents: input.list(|input| input.id().map(CommitId))?,
                generation: input.number()?,
                time: input.time()?,
                author: input.text()?,
                message: input.text()?,
                metadata: decode_metadata(input)?,
                machine: Some(input.text()?).filter(|json| !json.is_empty()),
                unsettled: input.list(|input| input.bytes().map(BString::from))?,
                attachments: (!input.is_empty()).then(|| input.id().map(DirId)).transpose()?,
            })
        })
    }
}

fn decode_metadata(input: &mut Decoder) -> Decoded<BTreeMap<String, String>> {
    let pairs = input.list(|input| Ok((input.text()?, input.text()?)))?;
    ensure(pairs.is_sorted_by(|a, b| a.0 < b.0), "its metadata is out of order")?;
    Ok(pairs.into_iter().collect())
}
