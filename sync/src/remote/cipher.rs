//! Keys, and the encryption of files: AES-256-GCM in the STREAM construction, under a key that
//! HKDF-SHA-256 derives for each file.

use std::fs::File;
use std::io::{Read, Write};
use std::ops::Range;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use ring::aead::{AES_256_GCM, Aad, LessSafeKey, Nonce};
use ring::{hkdf, hmac};
use sbx_store::{Error, IoContext, Result};

use super::RemoteError;
use super::names::{Name, random_bytes};

/// A ranged read fetches whole segments. A file's last is shorter than this, and no other is.
const SEGMENT_BYTES: usize = 8 << 10;
const TAG_BYTES: usize = 16;
const SEALED_BYTES: usize = SEGMENT_BYTES + TAG_BYTES;
const FILE_PREFIX: &str = "sbx-key-1-";
const MAX_FILE_BYTES: u64 = 64 << 10;

/// A user's key, or the one that a remote's files are encrypted under.
#[derive(Clone)]
pub struct Key(pub(super) [u8; 32]);

impl Key {
    pub(super) fn random() -> Result<Self> {
        random_bytes().map(Self)
    }

    /// Writes a new key to a new file, which is its owner's alone.
    pub fn create(path: &Path) -> Result<Self> {
        let key = Self::random()?;
        let text = format!("# sbx key {}\n{FILE_PREFIX}{}\n", key.id(), hex::encode(key.0));
        let mut file = match File::options().write(true).create_new(true).mode(0o600).open(path) {
            Err(error) if error.kind() == std::io::ErrorKind::AlreadyExists => {
                return Err(Error::exists("file", path.as_os_str().as_encoded_bytes()));
            }
            file => file.context("create", path)?,
        };
        let mut write = || {
            file.write_all(text.as_bytes())?;
            file.sync_all()?;
            path.parent().map_or(Ok(()), |dir| File::open(dir)?.sync_all())
        };
        write().context("write", path).map(|()| key)
    }

    pub fn read(path: &Path) -> Result<Self> {
        let (mut bytes, flags) = (Vec::new(), rustix::fs::OFlags::NONBLOCK.bits() as i32);
        let file = File::options().read(true).custom_flags(flags).open(path);
        file.and_then(|file| file.take(MAX_FILE_BYTES).read_to_end(&mut bytes))
            .context("read the key", path)?;
        Self::parse(&String::from_utf8_lossy(&bytes)).ok_or_else(|| {
            let reason = "it does not hold one key, as `sbx key new` writes it";
            Error::invalid("key file", path.as_os_str().as_encoded_bytes(), reason)
        })
    }

    fn parse(text: &str) -> Option<Self> {
        let text = text.trim_start_matches('\u{feff}').to_lowercase();
        let mut lines =
            text.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#'));
        let digits = lines.next()?.strip_prefix(FILE_PREFIX).filter(|_| lines.next().is_none())?;
        hex::FromHex::from_hex(digits).ok().map(Self)
    }

    /// Tells keys apart, and gives nothing away.
    pub fn id(&self) -> String {
        hex::encode(&self.name("id", b"").0[..8])
    }

    /// A name for `value` that only the key's holders can work out.
    pub(super) fn name(&self, purpose: &str, value: &[u8]) -> Name {
        let key: hmac::Key = self.derive(b"", ["sbx name ", purpose], hmac::HMAC_SHA256);
        let tag = hmac::sign(&key, value);
        Name(std::array::from_fn(|at| tag.as_ref()[at]))
    }

    /// No two contents may ever be sealed with the same `salt` and `file`.
    pub(super) fn stream(&self, salt: Name, file: &str) -> Stream {
        Stream(LessSafeKey::new(self.derive(&salt.0, ["sbx file ", file], &AES_256_GCM)))
    }

    /// A random salt, and then the stream.
    pub(super) fn seal(&self, file: &str, plain: &[u8]) -> Result<Vec<u8>> {
        let salt = Name::random()?;
        let mut sealed = salt.0.to_vec();
        self.stream(salt, file).seal(plain, &mut sealed);
        Ok(sealed)
    }

    pub(super) fn open(&self, origin: &str, file: &str, sealed: &[u8]) -> Result<Vec<u8>> {
        let opened = sealed
            .split_first_chunk()
            .filter(|(_, rest)| rest.len() % SEALED_BYTES != 0)
            .and_then(|(salt, rest)| self.stream(Name(*salt), file).open(0, rest.into()));
        opened.ok_or_else(|| RemoteError::forged(origin, file))
    }

    fn derive<L: hkdf::KeyType, K: for<'a> From<hkdf::Okm<'a, L>>>(
        &self,
        salt: &[u8],
        info: [&str; 2],
        kind: L,
    ) -> K {
        let secret = hkdf::Salt::new(hkdf::HKDF_SHA256, salt).extract(&self.0);
        let info = info.map(str::as_bytes);
        secret.expand(&info, kind).expect("HKDF can give one key").into()
    }
}

/// One file's segments.
pub(super) struct Stream(LessSafeKey);

impl Stream {
    pub fn seal(&self, plain: &[u8], out: &mut Vec<u8>) {
        let rest = self.seal_full(0, plain, out);
        self.seal_last((plain.len() - rest.len()) as u64, rest, out);
    }

    /// Seals the full segments of `plain`, which lies at `offset`, and returns what is left.
    pub fn seal_full<'a>(&self, offset: u64, plain: &'a [u8], out: &mut Vec<u8>) -> &'a [u8] {
        out.reserve(Self::sealed_len(plain.len() as u64) as usize);
        let (full, rest) = plain.as_chunks::<SEGMENT_BYTES>();
        for (number, segment) in (offset / SEGMENT_BYTES as u64..).zip(full) {
            self.seal_segment(number, segment, out);
        }
        rest
    }

    pub fn seal_last(&self, offset: u64, rest: &[u8], out: &mut Vec<u8>) {
        self.seal_segment(offset / SEGMENT_BYTES as u64, rest, out);
    }

    fn seal_segment(&self, number: u64, plain: &[u8], out: &mut Vec<u8>) {
        let (start, nonce) = (out.len(), nonce(number, plain.len() < SEGMENT_BYTES));
        out.extend_from_slice(plain);
        let tag = self.0.seal_in_place_separate_tag(nonce, Aad::empty(), &mut out[start..]);
        out.extend_from_slice(tag.expect("a segment is not too long for AES-GCM").as_ref());
    }

    /// The sealed bytes that hold `plain`. The file may end sooner.
    pub fn cover(plain: &Range<u64>) -> Range<u64> {
        let (segment, sealed) = (SEGMENT_BYTES as u64, SEALED_BYTES as u64);
        plain.start / segment * sealed..plain.end.div_ceil(segment) * sealed
    }

    /// As much of `plain` as there is in `sealed`, which was read from its [`cover`](Self::cover).
    pub fn open_range(&self, plain: &Range<u64>, sealed: Vec<u8>) -> Option<bytes::Bytes> {
        let opened = bytes::Bytes::from(self.open(plain.start / SEGMENT_BYTES as u64, sealed)?);
        let start = (plain.start as usize % SEGMENT_BYTES).min(opened.len());
        Some(opened.slice(start..opened.len().min(start + (plain.end - plain.start) as usize)))
    }

    fn open(&self, first: u64, mut bytes: Vec<u8>) -> Option<Vec<u8>> {
        let (len, mut opened) = (bytes.len(), 0);
        for (number, start) in (first..).zip((0..len).step_by(SEALED_BYTES)) {
            let end = len.min(start + SEALED_BYTES);
            let (nonce, space) =
                (nonce(number, end - start < SEALED_BYTES), &mut bytes[opened..end]);
            opened += self.0.open_within(nonce, Aad::empty(), space, start - opened..).ok()?.len();
        }
        bytes.truncate(opened);
        Some(bytes)
    }

    pub fn sealed_len(plain: u64) -> u64 {
        plain + (plain / SEGMENT_BYTES as u64 + 1) * TAG_BYTES as u64
    }

    pub fn plain_len(sealed: u64) -> u64 {
        sealed.saturating_sub(sealed.div_ceil(SEALED_BYTES as u64) * TAG_BYTES as u64)
    }
}

fn nonce(number: u64, is_last: bool) -> Nonce {
    let mut nonce = [0; 12];
    nonce[3..11].copy_from_slice(&number.to_be_bytes());
    nonce[11] = is_last.into();
    Nonce::assume_unique_for_key(nonce)
}

#[cfg(test)]
mod tests {
    use super::*;

    const EDGES: [usize; 6] = [0, 1, 8191, 8192, 8193, 3 * 8192];

    #[test]
    fn any_range_opens_and_any_change_is_noticed() {
        let (key, mut random) = (Key([7; 32]), fastrand::Rng::with_seed(1));
        for len in EDGES {
            let plain = Vec::from_iter((0..len).map(|_| random.u8(..)));
            let sealed = key.seal("file", &plain).unwrap();
            assert_eq!(key.open("", "file", &sealed).unwrap(), plain);
            assert!(key.open("", "other", &sealed).is_err());
            assert!(Key([8; 32]).open("", "file", &sealed).is_err());
            let (salt, body) = sealed.split_first_chunk().unwrap();
            assert_eq!(Stream::sealed_len(len as u64), body.len() as u64);
            assert_eq!(Stream::plain_len(body.len() as u64), len as u64);
            for _ in 0..50 {
                let start = random.usize(..=len);
                let end = random.usize(start..=len);
                let range = start as u64..end as u64;
                let cover = Stream::cover(&range);
                let part = &body[cover.start as usize..body.len().min(cover.end as usize)];
                let opened = key.stream(Name(*salt), "file").open_range(&range, part.into());
                assert_eq!(opened.unwrap(), plain[start..end]);

                let mut changed = sealed.clone();
                changed[random.usize(..sealed.len())] ^= 1 << random.u8(..8);
                assert!(key.open("", "file", &changed).is_err());
            }
            let boundaries = (16..sealed.len()).step_by(SEALED_BYTES);
            for cut in boundaries.chain([0, 15, sealed.len() - 1]) {
                assert!(key.open("", "file", &sealed[..cut]).is_err(), "{len} cut to {cut}");
            }
        }
    }

    #[test]
    fn a_key_file_is_read_as_editors_save_it() {
        let line = format!("{FILE_PREFIX}{}", "aB".repeat(32));
        let saved = format!("\u{feff}# note\r\n\r\n  {} \r\n", line.to_uppercase());
        assert_eq!(Key::parse(&saved).unwrap().0, [0xab; 32]);
        for bad in ["", &line[..line.len() - 2], &format!("{line}\n{line}")] {
            assert!(Key::parse(bad).is_none());
        }
    }
}
