//! The ways in which distributions compress kernels and modules.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use sbx_store::{IoContext, Result};

use crate::error::BootError;

/// Several times a kernel with its debugging symbols left out.
const MAX_BYTES: usize = 1 << 30;
const LZ4_LEGACY: [u8; 4] = [0x02, 0x21, 0x4c, 0x18];
const LZ4_BLOCK_BYTES: usize = 8 << 20;

/// The whole of a file, uncompressed.
pub(crate) fn read(path: &Path) -> Result<Vec<u8>> {
    let bytes = File::open(path).and_then(read_all).context("read", path)?;
    expand(bytes, path)
}

/// `bytes` themselves if they are in no known format. What follows the first stream is ignored.
pub(crate) fn expand(bytes: Vec<u8>, path: &Path) -> Result<Vec<u8>> {
    let expanded = match bytes.as_slice() {
        input @ [0x1f, 0x8b, ..] => read_all(flate2::bufread::GzDecoder::new(input)),
        input @ [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => {
            read_all(lzma_rust2::XzReader::new(input, false))
        }
        input @ [0x28, 0xb5, 0x2f, 0xfd, ..] => {
            zstd::Decoder::with_buffer(input).and_then(|stream| read_all(stream.single_frame()))
        }
        input if input.starts_with(&LZ4_LEGACY) => lz4_blocks(&input[LZ4_LEGACY.len()..]),
        _ => return Ok(bytes),
    };
    expanded.map_err(|error| {
        BootError::Unusable { path: path.into(), why: format!("it does not decompress: {error}") }
            .into()
    })
}

fn too_large() -> io::Error {
    io::Error::other(format!("it has over {} MiB", MAX_BYTES >> 20))
}

fn read_all(input: impl Read) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    input.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    if bytes.len() > MAX_BYTES { Err(too_large()) } else { Ok(bytes) }
}

/// The format has no end mark. In a kernel, a last word gives the uncompressed size.
fn lz4_blocks(mut input: &[u8]) -> io::Result<Vec<u8>> {
    let (mut bytes, mut buffer) = (Vec::new(), vec![0; LZ4_BLOCK_BYTES]);
    while let Some((length, rest @ [_, ..])) = input.split_first_chunk() {
        let block;
        (block, input) = rest
            .split_at_checked(u32::from_le_bytes(*length) as usize)
            .ok_or(io::ErrorKind::UnexpectedEof)?;
        let length =
            lz4_flex::block::decompress_into(block, &mut buffer).map_err(io::Error::other)?;
        bytes.extend_from_slice(&buffer[..length]);
        if bytes.len() > MAX_BYTES {
            return Err(too_large());
        }
    }
    Ok(bytes)
}
