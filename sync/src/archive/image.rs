//! Finding an image's layers in an OCI layout or a `docker save` archive, and checking their digests.

use std::collections::BTreeMap;
use std::io::{self, Read};

use sbx_store::{Error, Result};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use sha2::{Digest, Sha256};

use super::ArchiveError;
use super::compression::decompressed;
use super::image_files::ImageFiles;

const MAX_LAYERS: usize = 1000;
const MAX_NESTING: usize = 8;
const MAX_DESCRIPTION_CHARS: usize = 4096;
const NAME_ANNOTATIONS: [&str; 2] =
    ["org.opencontainers.image.ref.name", "io.containerd.image.name"];

pub(super) struct Image {
    /// Lowest first.
    pub layers: Vec<Layer>,
    /// How to run it (environment, command, user), as JSON.
    pub config: Option<String>,
}

pub(super) struct Layer {
    file: String,
    sha256: String,
    /// Whether the digest is of the decompressed bytes.
    is_diff_id: bool,
    pub description: String,
}

#[derive(Deserialize)]
struct Descriptor {
    digest: String,
    #[serde(default)]
    annotations: Option<BTreeMap<String, String>>,
    platform: Option<Platform>,
}

#[derive(Deserialize)]
struct Platform {
    os: String,
    architecture: String,
}

/// An index, which has `manifests`, or an image's manifest.
#[derive(Deserialize)]
struct Listing {
    manifests: Option<Vec<Descriptor>>,
    config: Option<Descriptor>,
    layers: Option<Vec<Descriptor>>,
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

fn malformed(reason: impl ToString) -> Error {
    ArchiveError::Image(reason.to_string()).into()
}

fn parse<T: DeserializeOwned>(name: &str, bytes: &[u8]) -> Result<T> {
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    serde_json::from_slice(bytes).map_err(|error| malformed(format!("{name}: {error}")))
}

fn sha256_of(digest: &str) -> Result<String> {
    let hex = digest
        .strip_prefix("sha256:")
        .filter(|hex| hex.len() == 64 && hex.bytes().all(|byte| byte.is_ascii_hexdigit()));
    hex.map(str::to_lowercase)
        .ok_or_else(|| malformed(format!("{digest:.80?} is not a sha256 digest")))
}

/// The one of `images` that has the name `wanted`, or the only one.
fn choose<T>(images: Vec<T>, wanted: Option<&str>, names: impl Fn(&T) -> Vec<String>) -> Result<T> {
    let all = images.iter().flat_map(&names).take(50).collect();
    let is_wanted = |image: &T| {
        wanted.is_none_or(|wanted| {
            names(image)
                .iter()
                .any(|name| name == wanted || name.strip_suffix(":latest") == Some(wanted))
        })
    };
    let mut found = images.into_iter().filter(is_wanted);
    match (found.next(), found.next()) {
        (Some(image), None) => Ok(image),
        (None, _) if wanted.is_none() => Err(malformed("it lists no image")),
        _ => Err(ArchiveError::WhichImage { wanted: wanted.map(str::to_owned), names: all }.into()),
    }
}

impl Descriptor {
    fn file(&self) -> Result<String> {
        Ok(format!("blobs/sha256/{}", sha256_of(&self.digest)?))
    }

    fn json<T: DeserializeOwned>(&self, files: &ImageFiles) -> Result<T> {
        let bytes = files.small(&self.file()?)?;
        if hex::encode(Sha256::digest(&bytes)) != sha256_of(&self.digest)? {
            return Err(ArchiveError::Digest(self.digest.clone()).into());
        }
        parse(&self.digest, &bytes)
    }

    fn names(&self) -> Vec<String> {
        let named =
            NAME_ANNOTATIONS.iter().filter_map(|key| self.annotations.as_ref()?.get(*key).cloned());
        named.chain([self.digest.clone()]).collect()
    }

    fn runs_here(&self) -> bool {
        let here = match std::env::consts::ARCH {
            "x86_64" => "amd64",
            "aarch64" => "arm64",
            other => other,
        };
        self.platform
            .as_ref()
            .is_none_or(|platform| platform.os == "linux" && platform.architecture == here)
    }
}

impl Image {
    pub fn read(files: &ImageFiles, wanted: Option<&str>) -> Result<Self> {
        let (mut layers, config) = match (files.read("manifest.json")?, files.read("index.json")?) {
            // Where there are both, this one lists just the platforms that were saved.
            (Some(_), _) => Self::saved(files, wanted)?,
            (None, Some(_)) => Self::layout(files, wanted)?,
            (None, None) => {
                return Err(malformed(
                    "it has no index.json or manifest.json; `sbx commit --dir` takes a plain directory",
                ));
            }
        };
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
        Ok(Self { layers, config: config.config.map(|config| config.to_string()) })
    }

    fn saved(files: &ImageFiles, wanted: Option<&str>) -> Result<(Vec<Layer>, Config)> {
        let images: Vec<Saved> = parse("manifest.json", &files.small("manifest.json")?)?;
        let image = choose(images, wanted, |image| {
            image.repo_tags.clone().unwrap_or_else(|| vec![image.config.clone()])
        })?;
        let config: Config = parse(&image.config, &files.small(&image.config)?)?;
        let names = image.layers.unwrap_or_default();
        let digests = config
            .rootfs
            .as_ref()
            .and_then(|rootfs| rootfs.diff_ids.as_deref())
            .unwrap_or_default();
        if digests.len() != names.len() {
            return Err(malformed("its configuration does not have one digest for each layer"));
        }
        let layer = |(file, digest): (String, &String)| {
            Ok(Layer {
                file,
                sha256: sha256_of(digest)?,
                is_diff_id: true,
                description: String::new(),
            })
        };
        Ok((names.into_iter().zip(digests).map(layer).collect::<Result<_>>()?, config))
    }

    fn layout(files: &ImageFiles, mut wanted: Option<&str>) -> Result<(Vec<Layer>, Config)> {
        let mut listing: Listing = parse("index.json", &files.small("index.json")?)?;
        for _ in 0..MAX_NESTING {
            let Some(mut images) = listing.manifests else {
                let config =
                    listing.config.ok_or_else(|| malformed("it lists no image"))?.json(files)?;
                let layer = |layer: Descriptor| {
                    Ok(Layer {
                        file: layer.file()?,
                        sha256: sha256_of(&layer.digest)?,
                        is_diff_id: false,
                        description: String::new(),
                    })
                };
                return Ok((
                    listing.layers.into_iter().flatten().map(layer).collect::<Result<_>>()?,
                    config,
                ));
            };
            let is_named = |image: &Descriptor| wanted == Some(&image.digest);
            if images.iter().any(Descriptor::runs_here) && !images.iter().any(is_named) {
                images.retain(Descriptor::runs_here);
            }
            if wanted
                .is_none_or(|wanted| wanted == images.first().map_or("", |first| &first.digest))
            {
                // One image under several names.
                images.dedup_by(|a, b| a.digest == b.digest);
            }
            listing = choose(images, wanted.take(), Descriptor::names)?.json(files)?;
        }
        Err(Error::limit("the nesting of an image's indexes", MAX_NESTING))
    }
}

impl Layer {
    pub fn digest(&self) -> String {
        format!("sha256:{}", self.sha256)
    }

    /// Its bytes, which fail at their end unless they match the digest.
    pub fn open(&self, files: &ImageFiles) -> Result<impl Read + Send> {
        let stored = files.require(&self.file)?;
        let input = if self.is_diff_id { decompressed(stored)? } else { Box::new(stored) };
        Ok(Checked { input, hasher: Sha256::new(), layer: self })
    }

    /// A layer that cannot be read is most often not the layer that it should be.
    pub fn explain(&self, files: &ImageFiles, error: Error) -> Error {
        if error.fault::<ArchiveError>().is_none() {
            return error;
        }
        let check =
            || io::copy(&mut self.open(files)?, &mut io::sink()).map_err(ArchiveError::reading);
        check().err().unwrap_or(error)
    }
}

struct Checked<'a> {
    input: Box<dyn Read + Send>,
    hasher: Sha256,
    layer: &'a Layer,
}

impl Read for Checked<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.input.read(buffer)?;
        self.hasher.update(&buffer[..len]);
        if len == 0
            && !buffer.is_empty()
            && hex::encode(self.hasher.clone().finalize()) != self.layer.sha256
        {
            return Err(io::Error::other(Error::from(ArchiveError::Digest(self.layer.digest()))));
        }
        Ok(len)
    }
}
