//! The members of a tar stream: ustar, GNU and pax.
//!
//! The `tar` crate parses the fixed header. Its own reader is not used, since it knows no pax
//! sparse files, puts no bound on extended headers and takes a stream that just stops for a whole one.

use std::io::{self, Read};
use std::ops::Range;

use bstr::{BString, ByteSlice};
use parking_lot::Mutex;
use sbx_store::content::Source;
use sbx_store::objects::{Body, Device, Meta, Timestamp};
use sbx_store::{Error, Result, Task};
use tar::{EntryType, GnuExtSparseHeader, GnuSparseHeader, Header};

use super::ArchiveError;
use super::pax::{self, Record};

pub(super) const BLOCK: usize = 512;
const MAX_EXTENDED_BYTES: usize = 16 << 20;
const MAX_EXTENTS: usize = 1 << 22;

pub(super) struct Member {
    /// As the archive spells it.
    pub path: BString,
    pub meta: Meta,
    pub what: What,
}

pub(super) enum What {
    /// Its data follows, and must be read with [`TarReader::data`] or left for `next` to skip.
    File {
        size: u64,
        extents: Vec<Range<u64>>,
    },
    Dir,
    HardLink(BString),
    Special(Body),
}

pub(super) struct TarReader<'a> {
    input: Box<dyn Read + Send + 'a>,
    task: &'a Task,
    /// Whether the stream is known to be whole, so that it needs no end marker.
    vouched: bool,
    offset: u64,
    /// Where the present member's data ends.
    data_end: u64,
    global: Vec<Record>,
}

pub(super) fn is_header(block: &[u8]) -> bool {
    let field = 148..156;
    let sum = |value: fn(u8) -> i64| -> i64 {
        let bytes = block.iter().enumerate();
        bytes.map(|(at, byte)| value(if field.contains(&at) { b' ' } else { *byte })).sum()
    };
    block.len() == BLOCK
        && Header::from_byte_slice(block).cksum().is_ok_and(|stated| {
            [sum(i64::from), sum(|byte| (byte as i8).into())].contains(&stated.into())
        })
}

/// Octal, or GNU's base 256. A blank field is zero.
fn field_number(field: &[u8]) -> Option<i64> {
    if field[0] & 0x80 != 0 {
        let first = i128::from((field[0] << 1) as i8 >> 1);
        let value = field[1..].iter().fold(first, |value, byte| value << 8 | i128::from(*byte));
        return value.try_into().ok();
    }
    match field.split(|byte| *byte == 0).next()?.to_str().ok()?.trim() {
        "" => Some(0),
        digits => i64::from_str_radix(digits, 8).ok(),
    }
}

/// The last record wins.
fn find<'a>(records: &'a [Record], key: &str) -> Option<&'a BString> {
    records.iter().rfind(|(name, _)| name == key).map(|(_, value)| value)
}

impl<'a> TarReader<'a> {
    pub fn new(input: Box<dyn Read + Send + 'a>, task: &'a Task, vouched: bool) -> Self {
        Self { input, task, vouched, offset: 0, data_end: 0, global: Vec::new() }
    }

    /// Where the data of the member just returned lies in the stream.
    pub fn data_range(&self) -> Range<u64> {
        self.offset..self.data_end
    }

    pub fn next(&mut self) -> Result<Option<Member>> {
        let mut records = self.global.clone();
        let mut extended_bytes = 0;
        loop {
            let Some(header) = self.header()? else {
                return match extended_bytes {
                    0 => Ok(None),
                    _ => Err(self.malformed("an extended header describes nothing")),
                };
            };
            let size = self.number(&header.as_old().size)?;
            let kind = header.entry_type();
            let long_key = match kind {
                EntryType::GNULongName => Some("path"),
                EntryType::GNULongLink => Some("linkpath"),
                EntryType::XHeader | EntryType::XGlobalHeader => None,
                // Solaris's name for an extended header.
                _ if kind.as_byte() == b'X' => None,
                _ if kind.as_byte() == b'V' => {
                    self.expect_data(size)?;
                    continue;
                }
                _ => return self.member(&header, size, &records).map(Some),
            };
            if size > (MAX_EXTENDED_BYTES - extended_bytes) as u64 {
                return Err(Error::limit("the size of a tar entry's headers", MAX_EXTENDED_BYTES));
            }
            self.expect_data(size)?;
            let mut bytes = vec![0; size as usize];
            self.read(&mut bytes)?;
            let new = match long_key {
                Some(key) => vec![(key.into(), bytes.trim_end_with(|char| char == '\0').into())],
                None => pax::parse(&bytes).ok_or_else(|| self.malformed("a pax record is bad"))?,
            };
            if kind == EntryType::XGlobalHeader {
                // Only what can sensibly hold for every member, which also bounds what is kept.
                for record in new.into_iter().filter(|(key, value)| {
                    value.len() < 64 && matches!(key.as_slice(), b"uid" | b"gid" | b"mtime")
                }) {
                    self.global.retain(|(key, _)| *key != record.0);
                    self.global.push(record.clone());
                    records.push(record);
                }
            } else {
                extended_bytes += bytes.len();
                records.extend(new);
            }
        }
    }

    /// The present member's bytes. They can be read once, from front to back.
    pub fn data<'r>(
        &'r mut self,
        size: u64,
        extents: Vec<Range<u64>>,
    ) -> impl Source + use<'r, 'a> {
        Data { size, extents, reader: Mutex::new(self) }
    }

    fn header(&mut self) -> Result<Option<Header>> {
        self.task.check()?;
        let padding = self.data_end.next_multiple_of(BLOCK as u64) - self.data_end;
        let unread = self.data_end - self.offset;
        if self.skip(unread)? < unread {
            return Err(ArchiveError::Truncated.into());
        }
        self.skip(padding)?;
        let (start, mut block) = (self.offset, Vec::with_capacity(BLOCK));
        let read = (&mut self.input).take(BLOCK as u64).read_to_end(&mut block);
        self.offset += read.map_err(ArchiveError::reading)? as u64;
        self.data_end = self.offset;
        match block.len() {
            0 if self.vouched => Ok(None),
            BLOCK if block.iter().all(|byte| *byte == 0) => self.drain().map(|()| None),
            _ if is_header(&block) => Ok(Some(Header::from_byte_slice(&block).clone())),
            _ if start == 0 => Err(ArchiveError::NotTar.into()),
            BLOCK => Err(self.malformed("a header fails its checksum")),
            _ => Err(ArchiveError::Truncated.into()),
        }
    }

    /// Reads to the end, which is where a compressed stream has its checksum.
    fn drain(&mut self) -> Result<()> {
        let mut buffer = vec![0; 64 << 10];
        loop {
            self.task.check()?;
            match self.input.read(&mut buffer).map_err(ArchiveError::reading)? {
                0 => return Ok(()),
                len if buffer[..len].iter().all(|byte| *byte == 0) => {}
                _ => return Err(self.malformed("more data follows the archive's end marker")),
            }
        }
    }

    fn member(&mut self, header: &Header, size: u64, records: &[Record]) -> Result<Member> {
        let named = |key| find(records, key).filter(|value| !value.is_empty()).cloned();
        let path = named("GNU.sparse.name").or_else(|| named("path"));
        let path = path.unwrap_or_else(|| header.path_bytes().as_ref().into());
        let target = named("linkpath");
        let target = target.or_else(|| Some(header.link_name_bytes()?.as_ref().into()));
        let target = || {
            let target = target.clone().filter(|target| !target.contains(&0));
            target.ok_or_else(|| ArchiveError::entry(&path, "its link has no usable target"))
        };
        let device = || -> Result<Device> {
            let bytes = header.as_bytes();
            Ok(Device {
                major: self.number(&bytes[329..337])?,
                minor: self.number(&bytes[337..345])?,
            })
        };
        let mut meta = self.meta(header, records)?;
        let stored = self.record_number(records, "size")?.unwrap_or(size);
        let what = match header.entry_type() {
            EntryType::Regular if path.ends_with(b"/") && stored == 0 => What::Dir,
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                self.file(header, stored, records)?
            }
            EntryType::Directory => What::Dir,
            EntryType::Link => What::HardLink(target()?),
            EntryType::Symlink => {
                meta.mode = 0o777;
                What::Special(Body::Symlink(target()?))
            }
            EntryType::Fifo => What::Special(Body::Fifo),
            EntryType::Char => What::Special(Body::CharDevice(device()?)),
            EntryType::Block => What::Special(Body::BlockDevice(device()?)),
            // An incremental dump's directory, with a listing as its data.
            kind if kind.as_byte() == b'D' => self.expect_data(stored).map(|()| What::Dir)?,
            kind => {
                let reason = format!("its type {:?} is unknown", char::from(kind.as_byte()));
                return Err(ArchiveError::entry(&path, reason));
            }
        };
        Ok(Member { path, meta, what })
    }

    fn meta(&self, header: &Header, records: &[Record]) -> Result<Meta> {
        let fields = header.as_old();
        let owner = |key, field| self.record_number(records, key)?.map_or(self.number(field), Ok);
        let mtime = match find(records, "mtime") {
            Some(text) => pax::parse_time(text),
            None => field_number(&fields.mtime).map(|seconds| Timestamp { seconds, nanos: 0 }),
        };
        let xattr = |(key, value): &Record| Some((pax::xattr_name(key)?, value.clone()));
        let mut meta = Meta {
            mode: self.number::<u32>(&fields.mode)? & 0o7777,
            uid: owner("uid", &fields.uid)?,
            gid: owner("gid", &fields.gid)?,
            mtime: mtime.ok_or_else(|| self.malformed("a time is bad"))?,
            xattrs: records.iter().rev().filter_map(xattr).collect(),
        };
        if meta.xattrs.iter().any(|(name, _)| name.is_empty() || name.contains(&0)) {
            return Err(self.malformed("an xattr's name is bad"));
        }
        meta.sort_xattrs();
        if find(records, "SCHILY.acl.access").is_some()
            && meta.xattr(b"system.posix_acl_access").is_none()
        {
            self.task.warn(
                "ACLs written as text are left out; make the archive with --xattrs --xattrs-include='*'",
            );
        }
        Ok(meta)
    }

    fn file(&mut self, header: &Header, stored: u64, records: &[Record]) -> Result<What> {
        let real_size = self.record_number(records, "GNU.sparse.realsize")?;
        let real_size = real_size.or(self.record_number(records, "GNU.sparse.size")?);
        let (size, map) = if header.entry_type() == EntryType::GNUSparse {
            let found = self.old_sparse_map(header)?;
            self.expect_data(stored).map(|()| found)?
        } else {
            self.expect_data(stored)?;
            match real_size {
                None => (stored, vec![0, stored]),
                Some(size)
                    if find(records, "GNU.sparse.major").is_some_and(|major| major == "1") =>
                {
                    (size, self.inline_sparse_map()?)
                }
                Some(size) => {
                    let numbers = records.iter().filter(|(key, _)| {
                        ["map", "offset", "numbytes"]
                            .iter()
                            .any(|name| key.strip_prefix(b"GNU.sparse.") == Some(name.as_bytes()))
                    });
                    let numbers = numbers.flat_map(|(_, value)| value.split_str(","));
                    let map = numbers.map(pax::number).collect::<Option<_>>();
                    (size, map.ok_or_else(|| self.malformed("a sparse map is bad"))?)
                }
            }
        };
        let extents: Vec<_> = map
            .as_chunks()
            .0
            .iter()
            .map(|[start, len]| *start..start.saturating_add(*len))
            .collect();
        let sound = i64::try_from(size).is_ok()
            && extents.windows(2).all(|pair| pair[0].end <= pair[1].start)
            && extents.last().is_none_or(|last| last.end <= size)
            && extents.iter().map(|extent| extent.end - extent.start).sum::<u64>()
                == self.data_end - self.offset;
        if sound {
            Ok(What::File { size, extents })
        } else {
            Err(self.malformed("a sparse map is bad"))
        }
    }

    /// The size, and offsets and lengths in turn, from the header and the blocks after it.
    fn old_sparse_map(&mut self, header: &Header) -> Result<(u64, Vec<u64>)> {
        let gnu = header.as_gnu().ok_or_else(|| self.malformed("a sparse header is bad"))?;
        let mut map = Vec::new();
        let mut add = |reader: &Self, slots: &[GnuSparseHeader]| {
            for slot in slots.iter().filter(|slot| !slot.is_empty()) {
                map.extend([reader.number::<u64>(&slot.offset)?, reader.number(&slot.numbytes)?]);
            }
            check_extents(map.len() as u64 / 2)
        };
        add(self, &gnu.sparse)?;
        let mut more = gnu.is_extended();
        while more {
            let mut block = GnuExtSparseHeader::new();
            self.read(block.as_mut_bytes())?;
            add(self, block.sparse())?;
            more = block.is_extended();
        }
        Ok((self.number(&gnu.realsize)?, map))
    }

    /// Offsets and lengths in turn, from the lines that open the member's data.
    fn inline_sparse_map(&mut self) -> Result<Vec<u64>> {
        let (mut numbers, mut line, mut count) = (Vec::new(), Vec::new(), None);
        let mut block = [0; BLOCK];
        while self.offset + BLOCK as u64 <= self.data_end && line.len() < 32 {
            self.read(&mut block)?;
            for byte in block {
                if byte != b'\n' {
                    line.push(byte);
                    continue;
                }
                let number = pax::number(&std::mem::take(&mut line));
                let number = number.ok_or_else(|| self.malformed("a sparse map is bad"))?;
                match count {
                    None => count = Some(check_extents(number).map(|()| 2 * number as usize)?),
                    Some(_) => numbers.push(number),
                }
                if count == Some(numbers.len()) {
                    return Ok(numbers);
                }
            }
        }
        Err(self.malformed("a sparse map is bad"))
    }

    fn expect_data(&mut self, len: u64) -> Result<()> {
        let end = self.offset.checked_add(len).filter(|end| i64::try_from(*end).is_ok());
        self.data_end = end.ok_or_else(|| self.malformed("a size is out of range"))?;
        Ok(())
    }

    fn read(&mut self, buffer: &mut [u8]) -> Result<()> {
        self.offset += buffer.len() as u64;
        self.input.read_exact(buffer).map_err(ArchiveError::reading)
    }

    fn skip(&mut self, len: u64) -> Result<u64> {
        let skipped = io::copy(&mut (&mut self.input).take(len), &mut io::sink());
        skipped.inspect(|len| self.offset += len).map_err(ArchiveError::reading)
    }

    fn number<T: TryFrom<i64>>(&self, field: &[u8]) -> Result<T> {
        let number = field_number(field).and_then(|number| number.try_into().ok());
        number.ok_or_else(|| self.malformed("a number is bad"))
    }

    fn record_number<T: TryFrom<u64>>(&self, records: &[Record], key: &str) -> Result<Option<T>> {
        let parse = |text: &BString| {
            let number = pax::number(text).and_then(|number| number.try_into().ok());
            number.ok_or_else(|| self.malformed("a number is bad"))
        };
        find(records, key).map(parse).transpose()
    }

    fn malformed(&self, reason: &'static str) -> Error {
        ArchiveError::Malformed { offset: self.offset, reason }.into()
    }
}

fn check_extents(count: u64) -> Result<()> {
    if count > MAX_EXTENTS as u64 {
        return Err(Error::limit("the number of extents of a sparse file", MAX_EXTENTS));
    }
    Ok(())
}

struct Data<'r, 'a> {
    size: u64,
    extents: Vec<Range<u64>>,
    reader: Mutex<&'r mut TarReader<'a>>,
}

impl Source for Data<'_, '_> {
    fn size(&self) -> u64 {
        self.size
    }

    fn extents(&self) -> Result<Vec<Range<u64>>> {
        Ok(self.extents.clone())
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> Result<()> {
        let (mut reader, end) = (self.reader.lock(), offset + buffer.len() as u64);
        let first = self.extents.partition_point(|extent| extent.end <= offset);
        buffer.fill(0);
        for extent in self.extents[first..].iter().take_while(|extent| extent.start < end) {
            let (from, to) = (extent.start.max(offset) - offset, extent.end.min(end) - offset);
            reader.read(&mut buffer[from as usize..to as usize])?;
        }
        Ok(())
    }
}
