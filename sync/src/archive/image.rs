//! Finding a container image's layers, wherever its blobs are, and checking their digests.

use std::fmt;
use std::io::{self, Read};
use std::str::FromStr;

use sbx_store::{Error, Result};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use sha2::{Digest as _, Sha256};

use super::ArchiveError;
use super::compression::decompressed;
use super::image_files::ImageFiles;
use super::image_index::{self, Descriptor, Listing, Platform};

pub(crate) const MAX_DOCUMENT_BYTES: usize = 16 << 20;
const MAX_LAYERS: usize = 1000;
const MAX_DESCRIPTION_CHARS: usize = 4096;

/// Where an image's parts are kept. Whoever asks checks what it gets.
pub(crate) trait Blobs: Sync {
    fn document(&self, digest: &Digest, kind: Document) -> Result<Vec<u8>>;

    fn layer(&self, layer: &Layer) -> Result<Box<dyn Read + Send + '_>>;
}

#[derive(Clone, Copy)]
pub(crate) enum Document {
    /// Or an index.
    Manifest,
    Config,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Digest([u8; 32]);

pub(crate) struct Image {
    /// Lowest first.
    pub layers: Vec<Layer>,
    /// How to run it (environment, command, user), as JSON.
    pub config: Option<String>,
    pub platform: Platform,
    /// A `docker save` archive has none.
    pub manifest: Option<Digest>,
}

pub(crate) struct Layer {
    pub digest: Digest,
    pub size: Option<u64>,
    /// Its name in a `docker save` archive, whose digests are of the decompressed bytes.
    pub saved_as: Option<String>,
    pub description: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Saved {
    config: String,
    repo_tags: Option<Vec<String>>,
    layers: Option<Vec<String>>,
}

#[derive(Deserialize)]
struct Config {
    config: Option<serde_json::Value>,
    rootfs: Option<RootFs>,
    history: Option<Vec<Step>>,
    #[serde(flatten)]
    platform: Platform,
}

#[derive(Deserialize)]
struct RootFs {
    diff_ids: Option<Vec<String>>,
}

#[derive(Deserialize)]
struct Step {
    created_by: Option<String>,
    #[serde(default)]
    empty_layer: bool,
}

pub(super) fn malformed(reason: impl ToString) -> Error {
    ArchiveError::Image(reason.to_string()).into()
}

fn parse<T: DeserializeOwned>(name: impl fmt::Display, bytes: &[u8]) -> Result<T> {
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    serde_json::from_slice(bytes).map_err(|error| malformed(format!("{name}: {error}")))
}

impl Digest {
    pub fn of(bytes: &[u8]) -> Self {
        Self(Sha256::digest(bytes).into())
    }

    pub fn hex(&self) -> String {
        hex::encode(self.0)
    }

    pub fn mismatch(&self) -> Error {
        ArchiveError::Digest(self.to_string()).into()
    }

    pub(super) fn json<T: DeserializeOwned>(&self, blobs: &dyn Blobs, kind: Document) -> Result<T> {
        let bytes = blobs.document(self, kind)?;
        if Self::of(&bytes) == *self { parse(self, &bytes) } else { Err(self.mismatch()) }
    }
}

impl FromStr for Digest {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let bytes = text.strip_prefix("sha256:").and_then(|hex| hex::FromHex::from_hex(hex).ok());
        bytes.map(Self).ok_or_else(|| malformed(format!("{text:.80?} is not a sha256 digest")))
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "sha256:{}", self.hex())
    }
}

impl Image {
    pub(super) fn in_files(files: &ImageFiles, wanted: Option<&str>) -> Result<Self> {
        match (files.read("manifest.json")?, files.read("index.json")?) {
            // Where there are both, this one lists just the platforms that were saved.
            (Some(_), _) => Self::saved(files, wanted),
            (None, Some(_)) => {
                let index: Listing = parse("index.json", &files.small("index.json")?)?;
                Self::chosen(files, index.manifests.unwrap_or_default(), wanted)
            }
            (None, None) => Err(malformed(
                "it has no index.json or manifest.json; `sbx commit --dir` takes a plain directory",
            )),
        }
    }

    /// `top` is an index or a manifest.
    pub fn at(blobs: &dyn Blobs, top: Digest, wanted: Option<&str>) -> Result<Self> {
        let entries = top.json::<Listing>(blobs, Document::Manifest)?.manifests;
        let itself = || vec![Descriptor { digest: top.to_string(), ..Descriptor::default() }];
        Self::chosen(blobs, entries.unwrap_or_else(itself), wanted)
    }

    fn chosen(blobs: &dyn Blobs, entries: Vec<Descriptor>, wanted: Option<&str>) -> Result<Self> {
        let digest = image_index::choose(blobs, entries, wanted)?;
        let manifest: Listing = digest.json(blobs, Document::Manifest)?;
        let config = manifest.config.ok_or_else(|| malformed("its manifest has no config"))?;
        if let Some(kind) = config.media_type.filter(|kind| !image_index::is_image_config(kind)) {
            return Err(malformed(format!("it is no container image, but a {kind:.200?}")));
        }
        let layer = |layer: Descriptor| Layer::new(&layer.digest, layer.size, None);
        let layers = manifest.layers.into_iter().flatten().map(layer).collect::<Result<_>>()?;
        let config = config.digest.parse::<Digest>()?.json(blobs, Document::Config)?;
        Self::new(layers, config, Some(digest))
    }

    fn saved(files: &ImageFiles, wanted: Option<&str>) -> Result<Self> {
        let images: Vec<Saved> = parse("manifest.json", &files.small("manifest.json")?)?;
        let names = |image: &Saved| {
            let tags = image.repo_tags.clone().filter(|tags| !tags.is_empty());
            tags.unwrap_or_else(|| vec![image.config.clone()])
        };
        let is_wanted = |image: &&Saved| {
            wanted.is_none_or(|it| names(image).iter().any(|name| image_index::is_called(name, it)))
        };
        let image = match Vec::from_iter(images.iter().filter(is_wanted))[..] {
            [image] => image,
            _ => return Err(image_index::which_image(wanted, images.iter().flat_map(names))),
        };
        let mut config: Config = parse(&image.config, &files.small(&image.config)?)?;
        let names = image.layers.clone().unwrap_or_default();
        let digests = config.rootfs.take().and_then(|rootfs| rootfs.diff_ids).unwrap_or_default();
        if digests.len() != names.len() {
            return Err(malformed("its configuration does not have one digest for each layer"));
        }
        let layers =
            digests.iter().zip(names).map(|(digest, name)| Layer::new(digest, None, Some(name)));
        Self::new(layers.collect::<Result<_>>()?, config, None)
    }

    fn new(mut layers: Vec<Layer>, config: Config, manifest: Option<Digest>) -> Result<Self> {
        if layers.len() > MAX_LAYERS {
            return Err(Error::limit("the number of an image's layers", MAX_LAYERS));
        }
        let mut steps = config.history.into_iter().flatten().filter(|step| !step.empty_layer);
        let count = layers.len();
        for (number, layer) in (1..).zip(&mut layers) {
            let made_by = steps
                .next()
                .and_then(|step| step.created_by)
                .filter(|text| !text.trim().is_empty());
            let description = made_by.unwrap_or_else(|| format!("Layer {number} of {count}"));
            layer.description = description.trim().chars().take(MAX_DESCRIPTION_CHARS).collect();
        }
        let platform = config.platform;
        Ok(Self {
            layers,
            config: config.config.map(|config| config.to_string()),
            platform,
            manifest,
        })
    }
}

impl Layer {
    fn new(digest: &str, size: Option<u64>, saved_as: Option<String>) -> Result<Self> {
        Ok(Self { digest: digest.parse()?, size, saved_as, description: String::new() })
    }

    /// Its bytes, which fail at their end unless they match the digest.
    pub(super) fn open<'a>(&self, blobs: &'a dyn Blobs) -> Result<impl Read + Send + use<'a>> {
        let stored = blobs.layer(self)?;
        let input = if self.saved_as.is_some() { decompressed(stored)? } else { stored };
        Ok(Checked { input, hasher: Sha256::new(), digest: self.digest })
    }

    /// A layer that cannot be read is most often not the layer that it should be.
    pub(super) fn explain(&self, blobs: &dyn Blobs, error: Error) -> Error {
        if matches!(error.fault(), None | Some(ArchiveError::Digest(_))) {
            return error;
        }
        let check =
            || io::copy(&mut self.open(blobs)?, &mut io::sink()).map_err(ArchiveError::reading);
        check().err().unwrap_or(error)
    }
}

struct Checked<'a> {
    input: Box<dyn Read + Send + 'a>,
    hasher: Sha256,
    digest: Digest,
}

impl Read for Checked<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.input.read(buffer)?;
        self.hasher.update(&buffer[..len]);
        if len == 0 && !buffer.is_empty() && self.hasher.clone().finalize()[..] != self.digest.0 {
            return Err(io::Error::other(self.digest.mismatch()));
        }
        Ok(len)
    }
}
