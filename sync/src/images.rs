//! The images that sandboxes start from. Each is read once, and kept as a branch.

use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::AtFlags;
use sbx_store::history::{Context, Held};
use sbx_store::objects::Commit;
use sbx_store::storage::key;
use sbx_store::{Error, IoContext, Result, Store, Task};
use sbx_work::verbs::CommitOptions;
use serde::Deserialize;

use crate::archive::image_commits::CONFIG_KEY;
use crate::archive::{self, ImportOptions, stamped_tip};
use crate::registry;

/// Where the store's owner keeps them.
pub const REPO: &str = "images";
/// How much of an image's name its branch shows.
const NAME_CHARS: usize = 60;

pub enum Origin {
    /// An OCI layout, a `docker save` archive or a tar of a root, opened at the canonical `path`.
    Archive {
        file: File,
        path: PathBuf,
    },
    Registry(registry::Source),
}

pub struct StoredImage {
    /// Its tree is the image's root. Its id stays the same for as long as the image is known.
    pub commit: Held,
    pub config: RunConfig,
}

/// How an image asks to be run. What it does not say is empty.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RunConfig {
    /// `K=V`.
    pub env: Vec<String>,
    /// `USER[:GROUP]`.
    pub user: String,
    pub workdir: String,
    pub entrypoint: Vec<String>,
    pub command: Vec<String>,
}

impl RunConfig {
    /// From the last commit of an imported image. Any other commit has an empty one.
    pub fn of(commit: &Commit) -> Result<Self> {
        #[derive(Deserialize)]
        #[serde(rename_all = "PascalCase")]
        struct Stated {
            env: Option<Vec<String>>,
            user: Option<String>,
            working_dir: Option<String>,
            entrypoint: Option<Vec<String>>,
            cmd: Option<Vec<String>>,
        }
        let Some(json) = commit.metadata.get(CONFIG_KEY) else { return Ok(Self::default()) };
        let stated: Stated = serde_json::from_str(json)
            .map_err(|error| Error::invalid("metadata", CONFIG_KEY, error))?;
        Ok(Self {
            env: stated.env.unwrap_or_default(),
            user: stated.user.unwrap_or_default(),
            workdir: stated.working_dir.unwrap_or_default(),
            entrypoint: stated.entrypoint.unwrap_or_default(),
            command: stated.cmd.unwrap_or_default(),
        })
    }
}

/// The image, from its branch of `repo`. It is read only if it is not there, if its archive has
/// changed, or with `refresh`, which asks a registry what a tag names now.
pub fn stored_image(
    store: &Store,
    task: &Task,
    repo: &str,
    origin: Origin,
    refresh: bool,
) -> Result<StoredImage> {
    let (name, stamp) = match &origin {
        Origin::Archive { file, path } => {
            (path.as_os_str().as_bytes().to_vec(), Some(stamp_of(file, path)?))
        }
        Origin::Registry(source) => (source.name().into_bytes(), None),
    };
    let context = Context::of_branch(repo, &branch_for(&name));
    // Sandboxes that start together wait for one import.
    let _guard = store.locks.take(task, key(&[b"image", repo.as_bytes(), &name]))?;
    let is_current = |known: &str| stamp.as_ref().map_or(!refresh, |stamp| stamp == known);
    let commit = match stamped_tip(store, &context, is_current)? {
        Some(known) => known,
        None => {
            let options = ImportOptions { must_run_here: true, stamp, ..ImportOptions::default() };
            let imported = match origin {
                Origin::Archive { file, path } => {
                    let message = format!("Import {:?}", path.file_name().unwrap_or_default());
                    let commit = CommitOptions { message, ..CommitOptions::default() };
                    archive::import(
                        store,
                        task,
                        &context,
                        file,
                        ImportOptions { commit, ..options },
                    )
                }
                Origin::Registry(source) => registry::pull(store, task, &context, &source, options),
            };
            store.hold(imported?.id)?
        }
    };
    Ok(StoredImage { config: RunConfig::of(&commit)?, commit })
}

/// Changes whenever the archive does. In a directory, digests lead from the index to all the rest.
fn stamp_of(file: &File, path: &Path) -> Result<String> {
    let mut stats = vec![rustix::fs::fstat(file).context("read", path)?];
    let inside = |name| rustix::fs::statat(file, name, AtFlags::empty()).ok();
    stats.extend(["index.json", "manifest.json"].into_iter().filter_map(inside));
    let stamp = |stat: &rustix::fs::Stat| {
        format!("{}-{}-{}.{:09}", stat.st_ino, stat.st_size, stat.st_ctime, stat.st_ctime_nsec)
    };
    Ok(Vec::from_iter(stats.iter().map(stamp)).join(" "))
}

/// The end of the name, to be read, and a hash of all of it, to be unique.
fn branch_for(name: &[u8]) -> String {
    let end = &name[name.len().saturating_sub(NAME_CHARS)..];
    let words = end.split(|byte| !byte.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    let hash = blake3::hash(name).to_hex();
    let words = words.map(String::from_utf8_lossy).chain([hash[..16].into()]);
    Vec::from_iter(words).join("-")
}

#[cfg(test)]
mod tests {
    use std::fs;

    use sbx_store::content::dir;

    use super::*;

    #[test]
    fn an_archive_is_read_again_only_once_it_has_changed() {
        let scratch = tempfile::tempdir().unwrap();
        let store = crate::open(&scratch.path().join("store")).unwrap();
        let path = scratch.path().join("root fs..tar");
        let write = |name: &str| {
            let (mut tar, mut header) = (tar::Builder::new(Vec::new()), tar::Header::new_gnu());
            header.set_size(name.len() as u64 * 512);
            tar.append_data(&mut header, name, name.repeat(512).as_bytes()).unwrap();
            fs::write(&path, tar.into_inner().unwrap()).unwrap();
        };
        let stored = || {
            let origin = Origin::Archive { file: File::open(&path).unwrap(), path: path.clone() };
            let task = Task::new("test");
            (
                stored_image(&store, &task, REPO, origin, false).unwrap().commit,
                task.progress().files,
            )
        };
        write("old");
        let (first, again) = (stored(), stored());
        assert_eq!((again.0.id, first.1, again.1), (first.0.id, 1, 0));
        write("newer");
        let names = dir::load(store.objects().as_ref(), stored().0.tree.root).unwrap();
        assert_eq!(Vec::from_iter(names.iter().map(|entry| &entry.name)), ["newer"]);
    }
}
