//! Images from container registries.

mod client;
mod credentials;
mod error;

use std::fs;
use std::io::Read;
use std::path::PathBuf;
use std::sync::OnceLock;

use oci_client::Reference;
use sbx_store::history::{Context, check_text};
use sbx_store::{Error, Result, Store, Task};

use self::client::Connection;
use crate::archive::image::{Blobs, Digest, Document, Image, Layer};
use crate::archive::image_commits::{Reuse, import_image};
use crate::archive::{Format, ImportOptions, Imported, stamped_tip};

const MAX_REFERENCE_BYTES: usize = 1024;
const MAX_LAYER_BYTES: u64 = 1 << 40;
const ARCHIVE_ENDINGS: [&str; 8] =
    [".tar", ".gz", ".tgz", ".zst", ".tzst", ".xz", ".bz2", ".bundle"];

/// An image in a registry, and where its caller's logins are.
#[derive(Clone, Debug)]
pub struct Source {
    reference: Reference,
    docker_config: Option<PathBuf>,
}

impl Source {
    /// `text` is as Docker reads it, and may start with `docker://`. `docker_config` is a directory
    /// such as `~/.docker`; with none, the pull is anonymous.
    pub fn new(text: &str, docker_config: Option<PathBuf>) -> Result<Self> {
        check_text("an image's name", text, MAX_REFERENCE_BYTES)?;
        // A file's name with a slip in it must not be sent to a registry.
        if text.starts_with(['/', '.'])
            || (!text.contains(':') && ARCHIVE_ENDINGS.iter().any(|ending| text.ends_with(ending)))
        {
            return Err(Error::not_found("file", text));
        }
        let reference =
            text.strip_prefix("docker://").unwrap_or(text).parse().map_err(|error| {
                Error::invalid(
                    "image",
                    text,
                    format!("it is no file, and as a registry's image: {error}"),
                )
            })?;
        Ok(Self { reference, docker_config })
    }

    /// With its registry and its tag or digest spelled out.
    pub fn name(&self) -> String {
        self.reference.whole()
    }
}

/// Commits the image's layers to the context's branch, unless that is at this very image already.
/// Only what the store lacks is downloaded.
pub fn pull(
    store: &Store,
    task: &Task,
    context: &Context,
    source: &Source,
    options: ImportOptions,
) -> Result<Imported> {
    options.check(Format::Image)?;
    let registry = Registry { store, task, source, connection: OnceLock::new() };
    let top = match source.reference.digest() {
        Some(digest) => digest.parse()?,
        None => registry.connection()?.digest_of_tag()?,
    };
    let image = Image::at(&registry, top, options.image.as_deref())?;
    let stamp = format!(
        "{}/{}@{}",
        source.reference.registry(),
        source.reference.repository(),
        image.manifest.unwrap_or(top)
    );
    if let Some(tip) = stamped_tip(store, context, |known| known == stamp && !options.describes())?
    {
        let branch = context.branch.clone();
        return Ok(Imported { format: Format::Image, branch, id: tip.id, commits: 0 });
    }
    let options = ImportOptions { stamp: Some(stamp), ..options };
    import_image(store, task, context, (&image, &registry), &options, Reuse::KnownLayers)
}

struct Registry<'a> {
    store: &'a Store,
    task: &'a Task,
    source: &'a Source,
    /// Made when something is first missing here.
    connection: OnceLock<Connection>,
}

impl Registry<'_> {
    fn connection(&self) -> Result<&Connection> {
        if let Some(connection) = self.connection.get() {
            return Ok(connection);
        }
        let connection = Connection::open(self.task, self.source)?;
        Ok(self.connection.get_or_init(|| connection))
    }
}

impl Blobs for Registry<'_> {
    fn document(&self, digest: &Digest, kind: Document) -> Result<Vec<u8>> {
        let kept = self.store.path().join(format!("cache/{}.pulled", digest.hex()));
        if let Some(bytes) = fs::read(&kept).ok().filter(|bytes| Digest::of(bytes) == *digest) {
            return Ok(bytes);
        }
        let bytes = self.connection()?.document(digest, kind)?;
        // If this fails, it is only downloaded again.
        let _ = fs::write(kept, &bytes);
        Ok(bytes)
    }

    fn layer(&self, layer: &Layer) -> Result<Box<dyn Read + Send + '_>> {
        // One that goes on past its size is cut there, and then fails its digest.
        let size = layer.size.unwrap_or(MAX_LAYER_BYTES);
        if size > MAX_LAYER_BYTES {
            return Err(Error::limit("the size in bytes of a layer", MAX_LAYER_BYTES as usize));
        }
        Ok(Box::new(self.connection()?.download(&layer.digest).take(size)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_read_as_docker_reads_them_and_files_are_not() {
        for (typed, name) in [
            ("python", "docker.io/library/python:latest"),
            ("docker://team/app:1.2", "docker.io/team/app:1.2"),
            ("localhost:5000/a/b", "localhost:5000/a/b:latest"),
        ] {
            assert_eq!(Source::new(typed, None).unwrap().name(), name);
        }
        for typed in ["rootfs.tar", "out/image.tar.gz", "./image", "/image", "Upper:1", "a b", ""] {
            assert!(Source::new(typed, None).is_err(), "{typed}");
        }
    }
}
