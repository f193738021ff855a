//! A disk's folder: the file `base`, which names a stored image, and the layers over it.

use std::fs::{self, DirBuilder, File};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use sbx_store::objects::{CommitId, Image, NodeId, ObjectId};
use sbx_store::{Error, IoContext, Result};

const BASE: &str = "base";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Base {
    pub commit: CommitId,
    pub image: Image,
    /// Layers with lower numbers are left over.
    pub first_layer: u64,
}

impl Base {
    fn encode(&self) -> Vec<u8> {
        let root = self.image.root.map_or([0; 32], |root| root.0.0);
        let (len, first_layer) = (self.image.len.to_le_bytes(), self.first_layer.to_le_bytes());
        let body = [self.commit.as_bytes().as_slice(), &root, &len, &first_layer].concat();
        [body.as_slice(), &crc32c::crc32c(&body).to_le_bytes()].concat()
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        let (commit, rest) = bytes.split_first_chunk()?;
        let (root, rest) = rest.split_first_chunk()?;
        let (len, rest) = rest.split_first_chunk()?;
        let root = (*root != [0; 32]).then_some(NodeId(ObjectId(*root)));
        let base = Self {
            commit: CommitId(ObjectId(*commit)),
            image: Image { len: u64::from_le_bytes(*len), root },
            first_layer: u64::from_le_bytes(*rest.first_chunk()?),
        };
        (base.encode() == bytes).then_some(base)
    }
}

pub(super) struct Folder(pub PathBuf);

impl Folder {
    pub fn create(dir: &Path) -> Result<Self> {
        DirBuilder::new().recursive(true).mode(0o700).create(dir).context("create", dir)?;
        Ok(Self(dir.into()))
    }

    pub fn layer_path(&self, number: u64) -> PathBuf {
        self.0.join(format!("{number}.layer"))
    }

    /// In order.
    pub fn layer_numbers(&self) -> Result<Vec<u64>> {
        let mut numbers = Vec::<u64>::new();
        for entry in fs::read_dir(&self.0).context("list", &self.0)? {
            let name = entry.context("list", &self.0)?.file_name();
            let number = name.to_str().and_then(|name| name.strip_suffix(".layer"));
            numbers.extend(number.and_then(|number| number.parse::<u64>().ok()));
        }
        numbers.sort_unstable();
        Ok(numbers)
    }

    pub fn remove_layers_before(&self, first: u64) -> Result<()> {
        let numbers = self.layer_numbers()?.into_iter().filter(|number| *number < first);
        numbers
            .map(|number| self.layer_path(number))
            .try_for_each(|path| fs::remove_file(&path).context("remove", path))
    }

    /// `None` when there is no disk here, or a power cut came before its first sync.
    pub fn read_base(&self) -> Result<Option<Base>> {
        let path = self.0.join(BASE);
        let bytes = match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            bytes => bytes.context("read", &path)?,
        };
        match Base::decode(&bytes) {
            None if bytes.iter().any(|byte| *byte != 0) => {
                Err(Error::DamagedFile { path, offset: 0, reason: "it fails its checksum" })
            }
            base => Ok(base),
        }
    }

    pub fn write_base(&self, base: Base, durably: bool) -> Result<()> {
        let (draft, path) = (self.0.join("base.new"), self.0.join(BASE));
        let mut file = File::create(&draft).context("create", &draft)?;
        file.write_all(&base.encode()).context("write", &draft)?;
        if durably {
            file.sync_data().context("sync", &draft)?;
        }
        fs::rename(&draft, &path).context("replace", &path)?;
        if durably { sync_dir(&self.0) } else { Ok(()) }
    }

    /// Makes the way to the folder durable, since its maker need not have.
    pub fn sync_ancestors(&self) -> Result<()> {
        let readable =
            self.0.ancestors().skip(1).map_while(|dir| Some((File::open(dir).ok()?, dir)));
        readable.take(4).try_for_each(|(file, dir)| file.sync_all().context("sync", dir))
    }
}

pub(crate) fn sync_dir(dir: &Path) -> Result<()> {
    File::open(dir).and_then(|dir| dir.sync_all()).context("sync", dir)
}
