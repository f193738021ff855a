use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::mem;

use prost::Message;
use sbx_proto::{BlameLine, BlameReply, BlameRequest};
use sbx_store::Store;
use sbx_store::content::patch;
use sbx_store::objects::CommitId;
use sbx_work::{audit, ext4};

use crate::Result;
use crate::call::Call;
use crate::handlers::{convert, place};
use crate::paging::PIECE_BYTES;
use crate::rpc::Sink;
use crate::service::Service;

const MAX_LINE_BYTES: usize = 1 << 20;
const MAX_SUBJECT_CHARS: usize = 200;

pub(super) fn blame(
    service: &Service,
    call: &Call,
    request: BlameRequest,
    sink: Sink<BlameReply>,
) -> Result<()> {
    let context = place::context(service, call, &request.scope)?;
    let commit = place::hold(service, call, &context, &request.rev)?;
    let view = &ext4::view(&service.store, &call.task);
    let inside = sbx_sandbox::locate(view, &commit, &request.path, true)?;
    let path = inside.map_or_else(|| context.tree_path(&request.path), Ok)?;
    let blame = audit::blame(&service.store, &call.task, &commit, &path)?;
    let (mut described, mut reply, mut bytes) = (HashMap::new(), BlameReply::default(), 0);
    let lines = patch::lines(&blame.text).into_iter().zip(&blame.lines);
    for (number, (text, (origin, index))) in (1..).zip(lines) {
        let of_commit = match described.entry(origin.commit) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert(describe(&service.store, origin.commit)?),
        };
        let text = text.strip_suffix(b"\n").unwrap_or(text);
        let line = BlameLine {
            line: number,
            text: text[..text.len().min(MAX_LINE_BYTES)].to_vec(),
            original_path: origin.path.to_vec(),
            original_line: *index as u32 + 1,
            approximate: origin.approximate,
            ..of_commit.clone()
        };
        bytes += line.encoded_len();
        reply.lines.push(line);
        if bytes >= PIECE_BYTES {
            sink(mem::take(&mut reply))?;
            bytes = 0;
        }
    }
    sink(reply)
}

/// The fields that all of a commit's lines share.
fn describe(store: &Store, id: CommitId) -> Result<BlameLine> {
    let commit = store.detailed(id, store.read_commit(id)?)?;
    let subject = commit.message.lines().next().unwrap_or_default();
    Ok(BlameLine {
        commit: convert::id(id),
        time: convert::time(commit.time),
        subject: subject.chars().take(MAX_SUBJECT_CHARS).collect(),
        author: commit.author,
        ..BlameLine::default()
    })
}
