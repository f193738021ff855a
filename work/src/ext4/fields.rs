//! Fields of on-disk structures. ext4 is little-endian, and its journal big-endian.

/// A field that lies past the end reads as zero, as in a structure of an older, shorter kind.
pub(super) trait Fields {
    fn field<const N: usize>(&self, at: usize) -> [u8; N];

    fn byte(&self, at: usize) -> u8 {
        u8::from_le_bytes(self.field(at))
    }

    fn le16(&self, at: usize) -> u16 {
        u16::from_le_bytes(self.field(at))
    }

    fn le32(&self, at: usize) -> u32 {
        u32::from_le_bytes(self.field(at))
    }

    fn le64(&self, at: usize) -> u64 {
        u64::from_le_bytes(self.field(at))
    }

    fn be16(&self, at: usize) -> u16 {
        u16::from_be_bytes(self.field(at))
    }

    fn be32(&self, at: usize) -> u32 {
        u32::from_be_bytes(self.field(at))
    }
}

impl Fields for [u8] {
    fn field<const N: usize>(&self, at: usize) -> [u8; N] {
        self.get(at..).and_then(<[u8]>::first_chunk).copied().unwrap_or([0; N])
    }
}

pub(super) fn wide(high: impl Into<u64>, low: u32) -> u64 {
    high.into() << 32 | u64::from(low)
}

/// CRC32C as the kernel chains it, with no inversion at either end.
pub(super) fn crc(seed: u32, bytes: &[u8]) -> u32 {
    !crc32c::crc32c_append(!seed, bytes)
}

/// The checksum of `bytes` with the four at `field` taken as zeros.
pub(super) fn crc_around(seed: u32, bytes: &[u8], field: usize) -> u32 {
    crc(crc(crc(seed, &bytes[..field]), &[0; 4]), &bytes[field + 4..])
}
