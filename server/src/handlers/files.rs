//! `ListFiles`, `ReadFile` and `ReadTar`.

use std::io::{self, BufWriter, Write};
use std::ops::ControlFlow;

use sbx_proto::{
    ListFilesReply, ListFilesRequest, ReadFileReply, ReadFileRequest, ReadTarReply, ReadTarRequest,
};
use sbx_store::IoContext;
use sbx_store::content::read;
use sbx_store::objects::Content;
use sbx_store::storage::Objects;
use sbx_sync::archive::write_tar;
use sbx_work::ext4;

use super::{convert, place};
use crate::Result;
use crate::call::Call;
use crate::error::Relay;
use crate::paging::{PIECE_BYTES, Page, bad_token};
use crate::rpc::Sink;
use crate::service::Service;

/// A token is the commit's id, since a branch may move between pages, and the last path listed.
pub(super) fn list(
    service: &Service,
    call: &Call,
    request: ListFilesRequest,
) -> Result<ListFilesReply> {
    let context = place::context(service, call, &request.scope)?;
    let mut page = Page::new(request.page_size, &request.page_token)?;
    let (rev, after) = match page.start.split_first_chunk::<32>() {
        Some((id, after)) => (hex::encode(id), after),
        None if page.start.is_empty() => (request.rev.clone(), &[][..]),
        None => return Err(bad_token()),
    };
    let commit = place::hold(service, call, &context, &rev)?;
    let (view, mut key) = (&ext4::view(&service.store, &call.task), Vec::new());
    for (path, entry) in view.list(
        &commit.tree,
        &place::path(view, &context, &commit, request.path)?,
        request.recursive,
        after,
        page.wanted(),
    )? {
        if !page.push(&key, convert::entry(&path, &entry)) {
            break;
        }
        key = [&commit.id.as_bytes()[..], &path].concat();
    }
    Ok(ListFilesReply {
        commit: convert::id(commit.id),
        entries: page.items,
        next_page_token: page.next_token,
        ..ListFilesReply::default()
    })
}

pub(super) fn read(
    service: &Service,
    call: &Call,
    request: ReadFileRequest,
    sink: Sink<ReadFileReply>,
) -> Result<()> {
    let context = place::context(service, call, &request.scope)?;
    let commit = place::hold(service, call, &context, &request.rev)?;
    let objects = &ext4::view(&service.store, &call.task);
    let content =
        objects.content(&commit.tree, &place::path(objects, &context, &commit, request.path)?)?;
    let size = content.size();
    let end = size.min(request.offset.saturating_add(request.length.unwrap_or(u64::MAX)));
    let mut offset = request.offset.min(end);
    call.task.begin("reading", end - offset);
    loop {
        if request.sparse {
            offset = read::next_data(objects, content, offset)?.map_or(end, |data| data.min(end));
        }
        let mut stop = end.min(offset + PIECE_BYTES as u64);
        if request.sparse {
            stop = end_of_data(objects, content, offset, stop)?;
        }
        let mut data = vec![0; (stop - offset) as usize];
        read::read_at(objects, content, offset, &mut data)?;
        sink(ReadFileReply {
            commit: convert::id(commit.id),
            size,
            offset,
            data,
            warnings: Vec::new(),
        })?;
        call.task.advance(stop - offset, 0)?;
        if stop == end {
            return Ok(());
        }
        offset = stop;
    }
}

/// Where the first hole after `start` is, looking no further than `limit`.
fn end_of_data(objects: &dyn Objects, content: Content, start: u64, limit: u64) -> Result<u64> {
    let mut end = start;
    let _ = read::visit(objects, content, start..limit, &mut |piece| {
        if piece.offset > end {
            return Ok(ControlFlow::Break(()));
        }
        end = piece.offset + piece.len;
        Ok(ControlFlow::Continue(()))
    })?;
    Ok(end.min(limit))
}

pub(super) fn read_tar(
    service: &Service,
    call: &Call,
    request: ReadTarRequest,
    sink: Sink<ReadTarReply>,
) -> Result<()> {
    let context = place::context(service, call, &request.scope)?;
    let commit = place::hold(service, call, &context, &request.rev)?;
    let view = ext4::view(&service.store, &call.task);
    let path = place::path(&view, &context, &commit, request.path)?;
    let (tree, path) = match view.is_inside_disk(&commit.tree, &path)? {
        true => (view.extract(&commit.tree, &path)?, &[][..]),
        false => (commit.tree.clone(), &path[..]),
    };
    let mut out = BufWriter::with_capacity(PIECE_BYTES, TarSink { sink, relay: Relay::default() });
    let written = write_tar(&view, &call.task, &tree, path, &mut out)
        .and_then(|()| out.flush().context("write", "the archive"));
    out.into_parts().0.relay.finish(written)
}

struct TarSink<'a> {
    sink: Sink<'a, ReadTarReply>,
    relay: Relay,
}

impl Write for TarSink<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let piece = &bytes[..bytes.len().min(PIECE_BYTES)];
        let sent = (self.sink)(ReadTarReply { data: piece.to_vec() });
        self.relay.pass(sent).map(|()| piece.len()).map_err(io::Error::other)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
