//! One repo's files on a remote: where each lies if the remote is shared, and its encryption.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use sbx_store::{Error, Result, Task};

use super::RemoteError;
use super::address;
use super::backend::{Backend, Listed};
use super::cipher::{Key, Stream};
use super::marker::{self, Marker};
use super::names::Name;
use super::peer::Folder;

const REPOS: &str = "repos";
const MAX_PLAIN_NAME_BYTES: usize = 128;

#[derive(Clone)]
pub(super) struct Bucket {
    pub url: String,
    pub backend: Arc<Backend>,
    pub marker: Marker,
    /// The remote's own.
    pub key: Option<Key>,
    /// The repo's folder, on a shared remote.
    home: Option<String>,
    /// Nothing was there when it was opened, and whatever comes later is under another key.
    is_absent: bool,
    /// It was plain when it was last seen, so its marker was not read.
    is_taken_for_plain: bool,
}

impl Bucket {
    /// One that `creates` makes the remote if it is new.
    pub fn open(backend: Backend, task: &Task, folder: &Folder, creates: bool) -> Result<Self> {
        let address = &backend.address;
        let key = address.key_file.as_deref().map(Key::read).transpose()?;
        let is_plain = key.is_none() && address.repo.is_none();
        let known = folder.marker();
        if creates {
            backend.prepare()?;
        }
        let is_taken_for_plain = is_plain && folder.join("manifest").exists();
        let mut found = match is_taken_for_plain {
            true => Some(Marker::default()),
            false => Marker::fetch(&backend, task)?,
        };
        if found.is_none() {
            // The store's copy stands in for one that the remote has lost.
            found = known.clone().filter(|known| known.unlock(address, key.as_ref()).is_ok());
            if found.is_none() && key.is_some() && holds_data(&backend, task)? {
                let lost = || RemoteError::NoMarker(address.url.clone());
                found = Some(Marker::fetch(&backend, task)?.ok_or_else(lost)?);
            } else if creates {
                let new = found.map_or_else(|| Marker::new(address, key.as_ref()), Ok)?;
                found = match backend.create(task, marker::FILE, new.encode()?)? {
                    true => Some(new),
                    false => Marker::fetch(&backend, task)?,
                };
                found.as_ref().ok_or_else(|| RemoteError::Contended(address.url.clone()))?;
            }
        }
        // A host may have been killed before it made a change of keys known.
        if let (Some(marker), Some(key)) = (&mut found, &key)
            && !marker.keys.is_empty()
            && !marker.keys.contains_key(&key.id())
        {
            *marker = marker.latest(&backend, task)?.1;
        }
        let is_absent = found.is_none() && key.is_some();
        let marker = found.clone().map_or_else(|| Marker::new(address, key.as_ref()), Ok)?;
        let key = marker.unlock(address, key.as_ref())?;
        if found.is_some() && found != known && !is_plain {
            if known.is_some_and(|known| known.id != marker.id) {
                folder.remove("manifest");
            }
            folder.keep_marker(&marker)?;
        }
        let (url, repo) = (address.url.clone(), address.repo.clone());
        let backend = Arc::new(backend);
        let mut bucket =
            Self { url, backend, marker, key, home: None, is_absent, is_taken_for_plain };
        bucket.home = repo.map(|repo| match address::is_plain(&repo) {
            true if bucket.key.is_none() && repo.len() <= MAX_PLAIN_NAME_BYTES => {
                format!("{REPOS}/{repo}")
            }
            _ => format!("{REPOS}/={}", bucket.hidden("repo", repo.as_bytes())),
        });
        Ok(bucket)
    }

    /// For a remote that looks empty: it may have been made anew, shared or encrypted.
    pub fn check_kind(&self, task: &Task) -> Result<()> {
        if self.is_taken_for_plain
            && let Some(marker) = Marker::fetch(&self.backend, task)?
        {
            marker.unlock(&self.backend.address, None)?;
        }
        Ok(())
    }

    /// The same for each repo of a shared remote.
    pub fn neighbours(&self, task: &Task) -> Result<impl Iterator<Item = Self>> {
        let homes = self.backend.folders(task, REPOS)?.into_iter();
        Ok(homes.map(|home| Self { home: Some(home), ..self.clone() }))
    }

    /// A name for `value` that gives it away only if the remote is not encrypted.
    pub fn hidden(&self, purpose: &str, value: &[u8]) -> Name {
        self.key.as_ref().map_or_else(|| Name::of_contents(value), |key| key.name(purpose, value))
    }

    /// The base that a pack lies in, unless it is the repo's own.
    pub fn base_of(&self, pack: Name) -> Option<Name> {
        self.home.as_ref().and(pack.base())
    }

    pub fn gone(&self, file: &str) -> Error {
        RemoteError::Gone { url: self.url.clone(), file: file.to_owned() }.into()
    }

    pub fn get(&self, task: &Task, file: &str, max_bytes: u64) -> Result<Option<Bytes>> {
        if self.is_absent {
            return Ok(None);
        }
        let path = self.path(file);
        let Some(key) = &self.key else { return self.backend.get(task, &path, max_bytes) };
        let sealed = self.backend.get(task, &path, Stream::sealed_len(max_bytes) + 16)?;
        sealed.map(|sealed| key.open(&self.url, &path, &sealed).map(Into::into)).transpose()
    }

    pub fn put(&self, task: &Task, file: &str, bytes: Bytes) -> Result<()> {
        let path = self.path(file);
        self.backend.put(task, &path, self.sealed(&path, bytes)?)
    }

    /// False when the file exists, which after a lost reply may be our own doing.
    pub fn create(&self, task: &Task, file: &str, bytes: Bytes) -> Result<bool> {
        let path = self.path(file);
        self.backend.create(task, &path, self.sealed(&path, bytes)?)
    }

    pub fn has(&self, task: &Task, file: &str) -> Result<bool> {
        Ok(self.backend.size(task, &self.path(file))?.is_some())
    }

    /// Names are from the repo's folder, and sizes those that are stored.
    pub fn list(&self, task: &Task, folder: &str) -> Result<Vec<Listed>> {
        if self.is_absent {
            return Ok(Vec::new());
        }
        let path = self.path(folder);
        let mut files = self.backend.list(task, &path)?;
        for listed in &mut files {
            listed.file =
                format!("{folder}{}", listed.file.strip_prefix(&path).unwrap_or_default());
        }
        Ok(files)
    }

    pub fn delete(&self, task: &Task, files: &[String]) -> Result<()> {
        self.backend.delete(task, &Vec::from_iter(files.iter().map(|file| self.path(file))))
    }

    /// Its name is its salt, so that a range can be read in one request.
    pub fn put_pack(&self, task: &Task, pack: Name, mut bytes: Bytes) -> Result<()> {
        let path = self.pack_path(pack);
        if let Some(key) = &self.key {
            let mut sealed = Vec::new();
            key.stream(pack, &path).seal(&bytes, &mut sealed);
            bytes = sealed.into();
        }
        self.backend.put(task, &path, bytes)
    }

    pub fn read_pack(&self, task: &Task, pack: Name, range: Range<u64>) -> Result<Bytes> {
        let path = self.pack_path(pack);
        let stored = if self.key.is_some() { Stream::cover(&range) } else { range.clone() };
        let mut bytes =
            self.backend.get_range(task, &path, stored)?.ok_or_else(|| self.gone(&path))?;
        if let Some(key) = &self.key {
            let opened = key.stream(pack, &path).open_range(&range, bytes.into());
            bytes = opened.ok_or_else(|| RemoteError::forged(&self.url, &path))?;
        }
        if bytes.len() as u64 != range.end - range.start {
            return Err(RemoteError::damaged(&self.url, format!("{path} is cut short")));
        }
        Ok(bytes)
    }

    /// The packs of a base, or the repo's own, each with the bytes of frames that it holds.
    pub fn packs(&self, task: &Task, base: Option<Name>) -> Result<Vec<(Name, u64)>> {
        let folder = base.map_or("packs".into(), |base| base.base_file("packs"));
        let pack = |Listed { file, bytes, .. }| {
            let bytes = if self.key.is_some() { Stream::plain_len(bytes) } else { bytes };
            Some((Name::parse(file.strip_prefix(&folder)?.strip_prefix('/')?)?, bytes))
        };
        Ok(self.list(task, &folder)?.into_iter().filter_map(pack).collect())
    }

    fn pack_path(&self, pack: Name) -> String {
        let file = pack.pack_file();
        self.base_of(pack).map_or_else(|| self.path(&file), |base| base.base_file(&file))
    }

    fn path(&self, file: &str) -> String {
        match &self.home {
            Some(home) if !file.starts_with("bases/") && !file.starts_with("hooks/") => {
                format!("{home}/{file}")
            }
            _ => file.to_owned(),
        }
    }

    fn sealed(&self, path: &str, bytes: Bytes) -> Result<Bytes> {
        self.key.as_ref().map_or(Ok(bytes.clone()), |key| key.seal(path, &bytes).map(Into::into))
    }
}

fn holds_data(backend: &Backend, task: &Task) -> Result<bool> {
    Ok(!backend.list(task, "manifests")?.is_empty() || !backend.folders(task, REPOS)?.is_empty())
}
