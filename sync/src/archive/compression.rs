//! Streams that may be compressed.

use std::io::{self, BufRead, BufReader, BufWriter, Cursor, Read, Write};
use std::path::Path;

use flate2::bufread::GzDecoder;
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
    Ok(match compression {
        Compression::None => Box::new(input),
        Compression::Gzip => {
            Frames::reader(input, |it| Ok(GzDecoder::new(it)), GzDecoder::into_inner)?
        }
        Compression::Zstd => Frames::reader(
            input,
            |input| Ok(zstd::Decoder::with_buffer(input)?.single_frame()),
            zstd::Decoder::into_inner,
        )?,
    })
}

/// Compressed frames in a row, and after them the zeros with which a tar program fills its last block.
struct Frames<R, D> {
    /// `None` at the end.
    decoder: Option<D>,
    start: fn(R) -> io::Result<D>,
    finish: fn(D) -> R,
}

impl<'a, R: BufRead + 'a, D: Read + Send + 'a> Frames<R, D> {
    fn reader(
        input: R,
        start: fn(R) -> io::Result<D>,
        finish: fn(D) -> R,
    ) -> Result<Box<dyn Read + Send + 'a>> {
        let decoder = Some(start(input).map_err(ArchiveError::reading)?);
        Ok(Box::new(BufReader::new(Self { decoder, start, finish })))
    }
}

impl<R: BufRead, D: Read> Read for Frames<R, D> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while let Some(decoder) = self.decoder.as_mut().filter(|_| !buffer.is_empty()) {
            if let len @ 1.. = decoder.read(buffer)? {
                return Ok(len);
            }
            let Some(mut input) = self.decoder.take().map(self.finish) else { break };
            while let ahead @ [0, ..] = input.fill_buf()? {
                let zeros = ahead.iter().take_while(|byte| **byte == 0).count();
                input.consume(zeros);
            }
            if !input.fill_buf()?.is_empty() {
                self.decoder = Some((self.start)(input)?);
            }
        }
        Ok(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_may_be_followed_by_zeros_and_by_nothing_else() {
        for compression in [Compression::Gzip, Compression::Zstd] {
            let mut frames = Vec::new();
            for text in ["one ", "", "two"] {
                let fill = |out: &mut dyn Write| {
                    out.write_all(text.as_bytes()).map_err(ArchiveError::writing)
                };
                compression.write(&mut frames, fill).unwrap();
            }
            let read = |bytes: &[u8]| io::read_to_string(decompressed(bytes).unwrap()).ok();
            for zeros in [0, 1, 2 * BUFFER_BYTES] {
                let padded = [&frames[..], &vec![0; zeros]].concat();
                assert_eq!(read(&padded).as_deref(), Some("one two"));
                assert_eq!(read(&[&padded[..], b"garbage"].concat()), None);
            }
            assert_eq!(read(&frames[..frames.len() - 1]), None);
        }
    }
}
