//! Copying paths of a commit, or of its disks, into a new directory.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use bstr::BString;
use bytes::Bytes;
use sbx_store::content::{diff, dir, links, path};
use sbx_store::history::{Held, WorkspaceError};
use sbx_store::objects::{Kind, Meta, ObjectId, Timestamp, Tree};
use sbx_store::storage::{Objects, Writer};
use sbx_store::{Error, IoContext, Result, Store, Task};

use super::Restored;
use super::databases::with_journals;
use super::restore::guest_entry;
use crate::ext4::View;
use crate::host::{self, ApplyOptions, StatCache};
use crate::{ext4, verbs};

/// A few objects made for the occasion, over those of a commit and its disks.
struct Layered<'a> {
    top: &'a Writer<'a>,
    rest: &'a View<'a>,
}

impl Objects for Layered<'_> {
    fn get(&self, id: ObjectId, kind: Kind) -> Result<Bytes> {
        self.rest.get(id, kind).or_else(|error| self.top.get(id, kind).map_err(|_| error))
    }
}

/// Copies `paths` of `source` into the empty or absent `dir`, each under its last name.
pub fn restore_to(
    store: &Store,
    task: &Task,
    source: &Held,
    paths: &[BString],
    dir: &Path,
) -> Result<Restored> {
    let (writer, view) = (Writer::dry(store.objects(), task), ext4::view(store, task));
    let links = links::load(&writer, &source.tree)?;
    let (mut entries, mut groups) = (Vec::new(), vec![Vec::new(); links.len()]);
    for typed in &with_journals(&writer, paths, &source.tree, &source.tree)? {
        let path = path::normalize(typed)?;
        let (parent, name) = path::split(&path);
        if view.is_inside_disk(&source.tree, typed)? {
            let extracted = view.extract(&source.tree, typed)?;
            entries.push(guest_entry(&view, &view, source, &path, &extracted)?);
            let inner = links::load(&view, &extracted)?.into_iter();
            groups.extend(
                inner.map(|group| group.iter().map(|link| path::join(name, link)).collect()),
            );
            continue;
        } else if path.is_empty() {
            entries.extend(dir::load(&writer, source.tree.root)?);
        } else {
            entries.push(verbs::entry_at(store, source, &path)?);
        }
        for (group, moved) in links.iter().zip(&mut groups) {
            let taken = group.iter().filter(|link| path::below(&path, link).is_some());
            moved.extend(taken.filter_map(|link| path::below(parent, link)).map(BString::from));
        }
    }
    entries.sort_by(|a, b| a.name.cmp(&b.name));
    entries.dedup();
    if let Some(pair) = entries.windows(2).find(|pair| pair[0].name == pair[1].name) {
        return Err(Error::invalid("name", &pair[0].name, "two of the paths end in it"));
    }
    let (root, links) = (dir::write(&writer, &entries, None)?, links::write(&writer, groups)?);
    let objects = &Layered { top: &writer, rest: &view };

    std::fs::create_dir_all(dir).context("create", dir)?;
    if dir.read_dir().context("list", dir)?.next().is_some() {
        return Err(WorkspaceError::NotEmpty(dir.into()).into());
    }
    let own = dir.metadata().context("read", dir)?;
    let meta = Meta {
        mode: own.mode() & 0o7777,
        uid: own.uid(),
        gid: own.gid(),
        mtime: Timestamp::now(),
        xattrs: Vec::new(),
    };
    let tree = Tree { meta, root, links };
    task.begin("writing", 0);
    let (cache, options) = (&mut StatCache::default(), ApplyOptions::default());
    if !host::apply(objects, task, dir, None, &tree, cache, options)?.is_complete {
        task.warn("some owners, devices or xattrs could not be restored by this user");
    }
    Ok(Restored { changes: diff::trees(objects, None, &tree, &[])?, ..Restored::default() })
}
