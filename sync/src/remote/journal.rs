//! The packs that an unfinished push has uploaded, so that the next need not send them again.

use sbx_store::parallel::fan_out;
use sbx_store::storage::frame::{self, Prefix};
use sbx_store::{Result, Task};

use super::bucket::REQUESTS;
use super::manifest::Manifest;
use super::names::Name;
use super::packer::{Frames, PackTables};
use super::peer::Peer;

const FOLDER: &str = "sent";

fn file(name: Name) -> String {
    format!("{FOLDER}/{name}")
}

impl Peer {
    /// Uploads a pack, and notes its frames' tables.
    pub(super) fn upload(&self, task: &Task, frames: Frames) -> Result<PackTables> {
        let head = |raw: &[u8]| Prefix::parse(raw).map_or(0, |prefix| prefix.head_len());
        let heads: Vec<u8> =
            frames.iter().flat_map(|(raw, _)| &raw[..head(raw)]).copied().collect();
        let mut tables = PackTables::new(Name::random()?);
        let bytes = tables.append(frames);
        // Noted first, for a reply that is lost: an upload that never arrived is found out later.
        self.folder.write(&file(tables.name), &heads)?;
        self.bucket.put(task, &tables.name.pack_file(), bytes).map(|()| tables)
    }

    /// The noted packs that are there and that gc has not retired. If `manifest` is still the newest
    /// when the next is published, gc cannot have touched them since.
    pub(super) fn uploaded(&self, task: &Task, manifest: &Manifest) -> Result<Vec<PackTables>> {
        let found = fan_out(&self.folder.names(FOLDER), REQUESTS, |&name| {
            let tables = self.folder.read(&file(name)).and_then(|heads| parse(name, &heads));
            let tables = tables.filter(|_| !manifest.retired.contains_key(&name.pack_file()));
            match tables {
                Some(tables)
                    if self.bucket.size(task, &name.pack_file())? == Some(tables.len()) =>
                {
                    Ok::<_, sbx_store::Error>(Some(tables))
                }
                _ => Ok(None).inspect(|_| self.forget_upload(name)),
            }
        })?;
        Ok(found.into_iter().flatten().collect())
    }

    pub(super) fn forget_upload(&self, name: Name) {
        self.folder.remove(&file(name));
    }
}

fn parse(name: Name, mut heads: &[u8]) -> Option<PackTables> {
    let mut tables = PackTables::new(name);
    while !heads.is_empty() {
        let prefix = Prefix::parse(heads).ok()?;
        tables.push(
            prefix.frame_len(),
            frame::parse_table(heads.split_off(..prefix.head_len())?).ok()?,
        );
    }
    Some(tables)
}
