//! Streams that may be compressed.

use std::io::{self, BufReader, BufWriter, Cursor, Read, Write};
use std::path::Path;

use sbx_store::Result;

use super::ArchiveError;
use super::tar_reader::{BLOCK, is_header};

const BUFFER_BYTES: usize = 256 << 10;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Compression {
    #[default]
    None,
    Gzip,
    Zstd,
}

impl Compression {
    /// What a file's name asks for.
    pub fn of_name(path: &Path) -> Self {
        let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
        match extension.to_str() {
            Some("gz" | "tgz") => Self::Gzip,
            Some("zst" | "zstd" | "tzst") => Self::Zstd,
            _ => Self::None,
        }
    }

    /// Compresses into `out` all that `fill` writes.
    pub(super) fn write<T>(
        self,
        out: impl Write,
        fill: impl FnOnce(&mut dyn Write) -> Result<T>,
    ) -> Result<T> {
        let mut out = BufWriter::with_capacity(BUFFER_BYTES, out);
        let (value, ending) = match self {
            Self::None => (fill(&mut out)?, Ok(())),
            Self::Gzip => {
                let mut gzip = flate2::write::GzEncoder::new(&mut out, Default::default());
                (fill(&mut gzip)?, gzip.try_finish())
            }
            Self::Zstd => {
                let mut zstd = zstd::Encoder::new(&mut out, 0).map_err(ArchiveError::writing)?;
                zstd.include_checksum(true).map_err(ArchiveError::writing)?;
                (fill(&mut zstd)?, zstd.do_finish())
            }
        };
        ending.and_then(|()| out.flush()).map(|()| value).map_err(ArchiveError::writing)
    }
}

/// `input`, decompressed if its first bytes say that it is compressed.
pub(super) fn decompressed<'a>(
    mut input: impl Read + Send + 'a,
) -> Result<Box<dyn Read + Send + 'a>> {
    let mut start = Vec::new();
    (&mut input).take(BLOCK as u64).read_to_end(&mut start).map_err(ArchiveError::reading)?;
    let refuse = |name| Err(ArchiveError::Compression(name).into());
    let compression = match start.as_slice() {
        // A first name may start with any bytes.
        block if is_header(block) => Compression::None,
        [0x1f, 0x8b, ..] => Compression::Gzip,
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Compression::Zstd,
        [0xfd, b'7', b'z', b'X', b'Z', ..] => return refuse("xz"),
        [b'B', b'Z', b'h', ..] => return refuse("bzip2"),
        [b'P', b'K', 3, 4, ..] => return refuse("zip"),
        _ => Compression::None,
    };
    let input = BufReader::with_capacity(BUFFER_BYTES, Cursor::new(start).chain(input));
    let open = || -> io::Result<Box<dyn Read + Send + 'a>> {
        Ok(match compression {
            Compression::None => Box::new(input),
            Compression::Gzip => {
                Box::new(BufReader::new(flate2::bufread::MultiGzDecoder::new(input)))
            }
            Compression::Zstd => Box::new(BufReader::new(zstd::Decoder::with_buffer(input)?)),
        })
    };
    open().map_err(ArchiveError::reading)
}
