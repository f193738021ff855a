//! The primitives of the canonical encoding: every value has exactly one form.

use super::{ObjectId, Timestamp};
use crate::{Error, Result};

/// Why some bytes are not what they should encode.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Malformed(pub &'static str);

pub type Decoded<T> = Result<T, Malformed>;

pub trait Encode {
    fn put_number(&mut self, value: u64);
    fn put_bytes(&mut self, bytes: &[u8]);
    fn put_id(&mut self, id: ObjectId);
    fn put_time(&mut self, time: Timestamp);
}

impl Encode for Vec<u8> {
    fn put_number(&mut self, mut value: u64) {
        while value >= 0x80 {
            self.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.push(value as u8);
    }

    fn put_bytes(&mut self, bytes: &[u8]) {
        self.put_number(bytes.len() as u64);
        self.extend_from_slice(bytes);
    }

    fn put_id(&mut self, id: ObjectId) {
        self.extend_from_slice(&id.0);
    }

    // Fixed width, so that a new time shifts nothing and a directory's delta stays small.
    fn put_time(&mut self, time: Timestamp) {
        self.extend_from_slice(&time.seconds.to_le_bytes());
        self.extend_from_slice(&time.nanos.to_le_bytes());
    }
}

pub struct Decoder<'a>(pub &'a [u8]);

impl<'a> Decoder<'a> {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn take(&mut self, len: usize) -> Decoded<&'a [u8]> {
        self.0.split_off(..len).ok_or(Malformed("it ends early"))
    }

    pub fn array<const N: usize>(&mut self) -> Decoded<[u8; N]> {
        let (array, rest) = self.0.split_first_chunk().ok_or(Malformed("it ends early"))?;
        self.0 = rest;
        Ok(*array)
    }

    pub fn byte(&mut self) -> Decoded<u8> {
        self.array().map(|[byte]| byte)
    }

    pub fn number<T: TryFrom<u64>>(&mut self) -> Decoded<T> {
        let mut value = 0;
        for shift in (0..64).step_by(7) {
            let byte = self.byte()?;
            let padded = byte == 0 && shift > 0;
            if padded || (shift == 63 && byte > 1) {
                break;
            }
            value |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return T::try_from(value).map_err(|_| Malformed("a number is out of range"));
            }
        }
        Err(Malformed("a number is badly encoded"))
    }

    pub fn bytes(&mut self) -> Decoded<&'a [u8]> {
        let len = self.number()?;
        self.take(len)
    }

    pub fn text(&mut self) -> Decoded<String> {
        String::from_utf8(self.bytes()?.to_vec()).map_err(|_| Malformed("text is not UTF-8"))
    }

    pub fn id(&mut self) -> Decoded<ObjectId> {
        self.array().map(ObjectId)
    }

    pub fn time(&mut self) -> Decoded<Timestamp> {
        let seconds = i64::from_le_bytes(self.array()?);
        let nanos = u32::from_le_bytes(self.array()?);
        ensure(nanos < 1_000_000_000, "a time is out of range")?;
        Ok(Timestamp { seconds, nanos })
    }

    /// A count and that many items. Memory grows with the input, not with the count it claims.
    pub fn list<T>(&mut self, mut item: impl FnMut(&mut Self) -> Decoded<T>) -> Decoded<Vec<T>> {
        let count: usize = self.number()?;
        ensure(count <= self.0.len(), "a list is longer than its bytes")?;
        (0..count).map(|_| item(self)).collect()
    }
}

pub fn ensure(holds: bool, otherwise: &'static str) -> Decoded<()> {
    if holds { Ok(()) } else { Err(Malformed(otherwise)) }
}

/// Decodes all of the object `id`.
pub(crate) fn decode<'a, T>(
    id: ObjectId,
    bytes: &'a [u8],
    read: impl FnOnce(&mut Decoder<'a>) -> Decoded<T>,
) -> Result<T> {
    let mut input = Decoder(bytes);
    read(&mut input)
        .and_then(|value| ensure(input.is_empty(), "bytes follow its end").map(|()| value))
        .map_err(|Malformed(reason)| Error::DamagedObject { id, reason })
}
