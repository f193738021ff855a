//! `Upload`: a commit whose data the caller streams.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;

use sbx_proto::upload_request::Part;
use sbx_proto::{CommitReply, Extent, UploadFile, UploadHeader, UploadRequest};
use sbx_store::content::PAGE_BYTES;
use sbx_store::objects::{DISKS, MEMORY, VMSTATE};
use sbx_store::storage::Writer;
use sbx_store::{IoContext, Store};
use sbx_sync::archive::TarSource;
use sbx_work::capture::{Capture, Captured, Goal, ImageInput, SnapshotSource};
use sbx_work::verbs;

use super::commit::{self, MAX_DISKS};
use super::place::{self, given};
use crate::call::Call;
use crate::error::Relay;
use crate::rpc::Source;
use crate::service::Service;
use crate::{Error, ErrorKind, Result};

/// The most that ext4 lets a file be.
const MAX_FILE_BYTES: u64 = (16 << 40) - PAGE_BYTES as u64;

pub(super) fn upload(
    service: &Service,
    call: &Call,
    source: Source<UploadRequest>,
) -> Result<CommitReply> {
    let mut parts = Parts { source, ahead: None };
    let Part::Header(header) = parts.next()? else {
        return Err(Error::invalid("an upload starts with its header"));
    };
    let request = header.commit.clone().unwrap_or_default();
    if request.source.is_some() {
        return Err(Error::invalid("an upload's commit has no source"));
    }
    let context = place::context(service, call, &request.scope)?;
    let options = commit::options(service, call, &context, &request)?;
    let mut upload = Upload { store: &service.store, header, parts, relay: Relay::default() };
    let committed =
        verbs::commit_to_branch(&service.store, &call.task, &context, &options, &mut upload);
    commit::reply(service, call, &context, upload.relay.finish(committed)?)
}

struct Parts<'a> {
    source: Source<'a, UploadRequest>,
    ahead: Option<Part>,
}

impl Parts<'_> {
    fn next(&mut self) -> Result<Part> {
        if let Some(part) = self.ahead.take() {
            return Ok(part);
        }
        let message = self
            .source
            .next()
            .ok_or_else(|| Error::invalid("the upload ended without `finish`"))??;
        message.part.ok_or_else(|| Error::invalid("a message of the upload is empty"))
    }

    fn finish(&mut self) -> Result<()> {
        match self.next()? {
            Part::Finish(true) => Ok(()),
            _ => Err(Error::invalid(
                "an upload is a header, then either tar pieces or files with extents, then `finish`",
            )),
        }
    }
}

/// Reads from the caller only once the store has found nothing against the commit.
struct Upload<'a> {
    store: &'a Store,
    header: UploadHeader,
    parts: Parts<'a>,
    relay: Relay,
}

impl Capture for Upload<'_> {
    fn capture(&mut self, writer: &Writer, goal: &Goal) -> sbx_store::Result<Captured> {
        let captured = self.parts.next().and_then(|first| {
            let is_tar = matches!(first, Part::Tar(_));
            self.parts.ahead = Some(first);
            if is_tar { self.tar(writer, goal) } else { self.vm(writer, goal) }
        });
        self.relay.pass(captured)
    }
}

impl Upload<'_> {
    fn tar(&mut self, writer: &Writer, goal: &Goal) -> Result<Captured> {
        let mut reader = TarPieces {
            parts: &mut self.parts,
            piece: io::Cursor::default(),
            relay: Relay::default(),
        };
        let captured = TarSource::new(&mut reader).capture(writer, goal);
        // What is wrong with the archive is the caller's fault, not the server's.
        let is_malformed = matches!(&captured, Err(error @ sbx_store::Error::Feature(_)) if error.kind() == sbx_store::ErrorKind::Failed);
        let captured = reader.relay.finish(captured).map_err(|error| match error.kind() {
            ErrorKind::Failed if is_malformed => Error::invalid(&error).with_hint(error.hint()),
            _ => error,
        })?;
        self.parts.finish().map(|()| captured)
    }

    /// The files go through sparse scratch files, since storing an image takes random access.
    fn vm(&mut self, writer: &Writer, goal: &Goal) -> Result<Captured> {
        writer.task().begin("receiving", 0);
        let mut files = BTreeMap::new();
        loop {
            let file = match self.parts.next()? {
                Part::File(file) => file,
                other => break self.parts.ahead = Some(other),
            };
            check_file(&file)?;
            if files.contains_key(&file.path) {
                return Err(Error::invalid(format!("{:?} is uploaded twice", file.path)));
            } else if files.len() == MAX_DISKS + 2 {
                return Err(sbx_store::Error::limit("the number of disks", MAX_DISKS).into());
            }
            let input = self.receive(writer, &file)?;
            files.insert(file.path, input);
        }
        self.parts.finish()?;
        let mut take = |name| {
            files.remove(name).ok_or_else(|| Error::invalid(format!("the upload has no {name:?}")))
        };
        let (memory, vmstate) = (take(MEMORY)?, take(VMSTATE)?);
        let mut source = SnapshotSource {
            store: self.store,
            memory,
            vmstate,
            disks: files
                .into_iter()
                .map(|(path, disk)| (path[DISKS.len() + 1..].to_owned(), disk))
                .collect(),
            drop_disks: self.header.drop_disks.clone(),
            files: None,
            machine: given(&self.header.machine).map(str::to_owned),
        };
        Ok(source.capture(writer, goal)?)
    }

    fn receive(&mut self, writer: &Writer, file: &UploadFile) -> Result<ImageInput> {
        let (spool, path) = (self.store.spool()?, &file.path);
        spool.set_len(file.size).context("make room for", path)?;
        // In a diff, the rest of a partly covered page would become zeros.
        let may_break_at = |offset: u64| {
            !file.diff || offset == file.size || offset.is_multiple_of(PAGE_BYTES as u64)
        };
        let misaligned = || {
            Error::invalid(format!("the extents of the diff {path:?} must cover whole 4 KiB pages"))
        };
        let mut end = 0;
        loop {
            let Extent { offset, data } = match self.parts.next()? {
                Part::Extent(extent) => extent,
                other => break self.parts.ahead = Some(other),
            };
            if offset < end || offset.saturating_add(data.len() as u64) > file.size {
                return Err(Error::invalid(format!(
                    "the extent of {path:?} at {offset} is out of order, or past the end"
                )));
            } else if offset > end && !(may_break_at(end) && may_break_at(offset)) {
                return Err(misaligned());
            }
            spool.write_all_at(&data, offset).context("receive", path)?;
            end = offset + data.len() as u64;
            writer.task().advance(data.len() as u64, 0)?;
        }
        if !may_break_at(end) {
            return Err(misaligned());
        }
        Ok(ImageInput { file: spool, path: path.into(), is_diff: file.diff })
    }
}

fn check_file(file: &UploadFile) -> Result<()> {
    let is_disk = file.path.split_once('/').is_some_and(|(dir, _)| dir == DISKS);
    if !(is_disk || file.path == MEMORY || (file.path == VMSTATE && !file.diff)) {
        return Err(Error::invalid(format!(
            "{:?} is not {MEMORY}, a whole {VMSTATE} or {DISKS}/NAME",
            file.path
        )));
    }
    if file.size > MAX_FILE_BYTES {
        return Err(sbx_store::Error::limit(
            "the size in bytes of an uploaded file",
            MAX_FILE_BYTES as usize,
        )
        .into());
    }
    Ok(())
}

/// The `tar` parts as one stream, which ends before the first part of another kind.
struct TarPieces<'a, 'b> {
    parts: &'a mut Parts<'b>,
    piece: io::Cursor<Vec<u8>>,
    relay: Relay,
}

impl Read for TarPieces<'_, '_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.piece.position() == self.piece.get_ref().len() as u64 {
            match self.relay.pass(self.parts.next()).map_err(io::Error::other)? {
                Part::Tar(piece) => self.piece = io::Cursor::new(piece),
                other => {
                    self.parts.ahead = Some(other);
                    return Ok(0);
                }
            }
        }
        self.piece.read(buffer)
    }
}
