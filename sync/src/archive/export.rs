//! `export`.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use sbx_store::history::Context;
use sbx_store::objects::{CommitId, Timestamp};
use sbx_store::{Error, IoContext, Result, Store, Task};
use sbx_work::ext4;

use super::tar_writer::{write_layer, write_tar};
use super::{ArchiveError, Compression, Format};
use crate::remote;

#[derive(Clone, Copy)]
pub struct Export<'a> {
    pub revision: &'a str,
    /// For a tar of one directory or file.
    pub path: &'a [u8],
    /// What a layer or a bundle builds on.
    pub base: Option<&'a str>,
    pub format: Format,
    pub compression: Compression,
    /// Encrypts a bundle.
    pub key: Option<&'a remote::Key>,
}

#[derive(Clone, Copy, Debug)]
pub struct Exported {
    pub commit: CommitId,
    pub commits: u64,
    pub bytes: u64,
}

impl Export<'_> {
    fn check(&self) -> Result<()> {
        let reason = match self.format {
            Format::Image => "an image can only be imported; export an oci-layer instead",
            Format::Tar if self.base.is_some() => {
                "a tar is a whole tree; a base goes with oci-layer or bundle"
            }
            Format::OciLayer | Format::Bundle if !self.path.is_empty() => {
                "only a tar can be of one path"
            }
            Format::Bundle if self.compression != Compression::None => {
                "a bundle is compressed already"
            }
            Format::Tar | Format::OciLayer if self.key.is_some() => {
                "only a bundle can be encrypted"
            }
            _ => return Ok(()),
        };
        Err(Error::invalid("export of", self.revision, reason))
    }
}

pub fn export(
    store: &Store,
    task: &Task,
    context: &Context,
    export: Export,
    out: &mut (dyn Write + Send),
) -> Result<Exported> {
    export.check()?;
    let resolved = store.resolve(task, context, export.revision)?;
    let commit = store.hold(resolved.id)?;
    let base =
        export.base.map(|base| store.hold(store.resolve(task, context, base)?.id)).transpose()?;
    let (mut out, mut commits) = (Counted(out, 0), 1);
    if export.format == Format::Bundle {
        let tip = (&commit, resolved.branch.clone());
        let write = |bytes: &[u8]| out.write_all(bytes).map_err(ArchiveError::writing);
        commits = remote::write_bundle(
            store,
            task,
            &resolved.repo,
            tip,
            base.as_ref(),
            export.key,
            write,
        )?;
        out.flush().map_err(ArchiveError::writing)?;
    } else {
        let base = base.as_ref().map(|base| &base.tree);
        if export.path.is_empty() {
            remote::prefetch_tree(store, task, &commit.tree, base)?;
        }
        let view = ext4::view(store, task);
        let (tree, path) = match view.is_inside_disk(&commit.tree, export.path)? {
            true => (view.extract(&commit.tree, export.path)?, &[][..]),
            false => (commit.tree.clone(), export.path),
        };
        export.compression.write(&mut out, |out| match export.format {
            Format::OciLayer => write_layer(&view, task, base, &tree, out),
            _ => write_tar(&view, task, &tree, path, out),
        })?;
    }
    Ok(Exported { commit: commit.id, commits, bytes: out.1 })
}

/// The file appears whole or not at all, and is its owner's alone, as the store is.
pub fn export_to_file(
    store: &Store,
    task: &Task,
    context: &Context,
    export: Export,
    path: &Path,
) -> Result<Exported> {
    let refuse =
        |reason| Err(Error::invalid("output", path.as_os_str().as_encoded_bytes(), reason));
    if path.starts_with(store.path()) {
        return refuse("it lies inside the store");
    }
    if path.symlink_metadata().is_ok_and(|meta| !meta.is_file()) {
        return refuse("it exists, and is not a regular file");
    }
    let partial = path.with_file_name(format!(
        ".sbx-export-{}-{}",
        std::process::id(),
        Timestamp::now().nanos
    ));
    let mut file = File::options()
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(&partial)
        .context("create", path)?;
    let written = self::export(store, task, context, export, &mut file).and_then(|exported| {
        file.sync_data().and_then(|()| fs::rename(&partial, path)).context("write", path)?;
        let dir = path.parent().and_then(|dir| File::open(dir).ok());
        dir.map_or(Ok(()), |dir| dir.sync_all()).context("sync", path).map(|()| exported)
    });
    written.inspect_err(|_| drop(fs::remove_file(&partial)))
}

struct Counted<W>(W, u64);

impl<W: Write> Write for Counted<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes).inspect(|len| self.1 += *len as u64)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}
