//! `Diff`.

use std::mem;

use prost::Message;
use sbx_proto::{self as proto, ChangeKind, DiffDetail, DiffReply, DiffRequest};
use sbx_store::history::Context;
use sbx_work::verbs;
use sbx_work::verbs::{Described, Detail, DiffOptions};

use super::place::{self, given};
use super::{convert, history};
use crate::Result;
use crate::call::Call;
use crate::error::Relay;
use crate::paging::PIECE_BYTES;
use crate::rpc::Sink;
use crate::service::Service;

pub(super) fn diff(
    service: &Service,
    call: &Call,
    mut request: DiffRequest,
    sink: Sink<DiffReply>,
) -> Result<()> {
    let (store, context) = (&service.store, place::context(service, call, &request.scope)?);
    place::look_inside(service, call, &context, &request.new, &mut request.paths)?;
    let options = options(&context, &request)?;
    let hold = |rev| place::hold(service, call, &context, rev);
    let (mut batches, mut relay) = (Batches::new(&request, sink), Relay::default());
    let mut emit = |described| relay.pass(batches.push(change(described)));
    // With neither side named, only a workspace gives anything to compare.
    let compared = if request.against_parent {
        if !request.old.is_empty() {
            return Err(crate::Error::invalid("give `old` or `against_parent`, not both"));
        }
        let new = hold(&request.new)?;
        let old = new.parents.first().map(|parent| store.hold(*parent)).transpose()?;
        verbs::diff_commits(store, &call.task, old.as_ref(), &new, &options, &mut emit)
    } else if request.new.is_empty() && (context.workspace.is_some() || request.old.is_empty()) {
        let old = given(&request.old).map(hold).transpose()?;
        verbs::diff_workspace(&service.request(call), &context, old.as_ref(), &options, &mut emit)
    } else {
        verbs::diff_commits(
            store,
            &call.task,
            Some(&hold(&request.old)?),
            &hold(&request.new)?,
            &options,
            &mut emit,
        )
    };
    relay.finish(compared)?;
    batches.flush()
}

fn options(context: &Context, request: &DiffRequest) -> Result<DiffOptions> {
    Ok(DiffOptions {
        paths: history::path_filter(context, &request.paths)?,
        detail: match request.detail() {
            DiffDetail::Unspecified | DiffDetail::Names => Detail::Names,
            DiffDetail::Stat | DiffDetail::Patch => Detail::Content,
        },
        mtimes: request.all,
        summarize_git: !request.all,
        skip_generated: request.skip_generated,
    })
}

fn change(described: Described) -> proto::Change {
    let (changed_pages, total_pages) = described.pages.unwrap_or_default();
    let mut change = proto::Change {
        patch: described.patch.text,
        lines_added: described.patch.lines_added,
        lines_removed: described.patch.lines_removed,
        binary: described.binary,
        changed_pages,
        total_pages,
        summarized_paths: described.summarized,
        generated: described.generated,
        ..convert::change(&described.change)
    };
    if change.summarized_paths > 0
        && matches!(change.kind(), ChangeKind::Touched | ChangeKind::Metadata)
    {
        change.set_kind(ChangeKind::Modified);
    }
    change
}

/// Packs changes into messages of a good size.
struct Batches<'a> {
    sink: Sink<'a, DiffReply>,
    with_patches: bool,
    changes: Vec<proto::Change>,
    bytes: usize,
}

impl<'a> Batches<'a> {
    fn new(request: &DiffRequest, sink: Sink<'a, DiffReply>) -> Self {
        Self {
            sink,
            with_patches: request.detail() == DiffDetail::Patch,
            changes: Vec::new(),
            bytes: 0,
        }
    }

    fn push(&mut self, mut change: proto::Change) -> Result<()> {
        if !self.with_patches {
            change.patch = Vec::new();
        } else if change.patch.len() > PIECE_BYTES {
            self.flush()?;
            for piece in mem::take(&mut change.patch).chunks(PIECE_BYTES) {
                (self.sink)(DiffReply { patch_start: piece.to_vec(), ..DiffReply::default() })?;
            }
        }
        self.bytes += change.encoded_len();
        self.changes.push(change);
        if self.bytes >= PIECE_BYTES { self.flush() } else { Ok(()) }
    }

    /// Must be called at the end. It sends even an empty message, which carries the warnings.
    fn flush(&mut self) -> Result<()> {
        self.bytes = 0;
        (self.sink)(DiffReply { changes: mem::take(&mut self.changes), ..DiffReply::default() })
    }
}
