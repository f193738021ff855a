//! Merge, Revert, and the two ways to end one that stopped at conflicts.

use std::cell::Cell;
use std::os::unix::ffi::OsStringExt;

use prost::Message;
use sbx_proto::{self as proto, MergeOutcome, MergeReply, ResolutionKind};
use sbx_store::history::Context;
use sbx_work::merge::{Choices, Conflict, MergeOptions, Merged, Outcome, Resolution, Side};
use sbx_work::{merge, relocate, verbs};

use crate::call::Call;
use crate::handlers::{convert, place};
use crate::service::Service;
use crate::{Error, Result};

/// These keep a reply under 4 MiB.
const CONFLICT_BYTES: usize = 2 << 20;
const LIST_BYTES: usize = 512 << 10;

pub(super) fn merge(
    service: &Service,
    call: &Call,
    request: proto::MergeRequest,
) -> Result<MergeReply> {
    let context = place::context(service, call, &request.scope)?;
    let kill = kills(&request.options);
    let options = MergeOptions {
        dry_run: request.dry_run,
        no_fast_forward: request.no_fast_forward,
        ..options(service, call, &context, request.options, &request.paths)?
    };
    let rev = named(&request.rev)?;
    answer(call, kill, options, |options| {
        merge::merge(&service.request(call), &context, rev, options)
    })
}

pub(super) fn revert(
    service: &Service,
    call: &Call,
    request: proto::RevertRequest,
) -> Result<MergeReply> {
    let context = place::context(service, call, &request.scope)?;
    let kill = kills(&request.options);
    let options = MergeOptions {
        dry_run: request.dry_run,
        ..options(service, call, &context, request.options, &request.paths)?
    };
    let (rev, parent) = (named(&request.rev)?, request.parent.max(1) as usize);
    answer(call, kill, options, |options| {
        merge::revert(&service.request(call), &context, rev, parent, options)
    })
}

pub(super) fn finish(
    service: &Service,
    call: &Call,
    request: proto::ContinueMergeRequest,
) -> Result<MergeReply> {
    let context = place::context(service, call, &request.scope)?;
    let kill = kills(&request.options);
    let options = options(service, call, &context, request.options, &[])?;
    answer(call, kill, options, |options| {
        merge::continue_merge(&service.request(call), &context, options)
    })
}

pub(super) fn abort(
    service: &Service,
    call: &Call,
    request: proto::AbortMergeRequest,
) -> Result<MergeReply> {
    let context = place::context(service, call, &request.scope)?;
    let abort = || merge::abort_merge(&service.request(call), &context);
    Ok(reply(verbs::ending_users(&call.task, request.kill, abort)?))
}

fn kills(options: &Option<proto::MergeOptions>) -> bool {
    options.as_ref().is_some_and(|options| options.kill)
}

fn answer(
    call: &Call,
    kill: bool,
    options: MergeOptions,
    verb: impl Fn(&MergeOptions) -> sbx_store::Result<Merged>,
) -> Result<MergeReply> {
    // What a process writes as it is ended is set aside, rather than a reason to refuse after all.
    let save = Cell::new(options.save);
    let attempt = || verb(&MergeOptions { save: save.replace(true), ..options.clone() });
    Ok(reply(verbs::ending_users(&call.task, kill, attempt)?))
}

pub(crate) fn amend_status(
    service: &Service,
    call: &Call,
    reply: &mut proto::StatusReply,
) -> Result<()> {
    let Some(workspace) = reply.workspace.as_mut() else { return Ok(()) };
    let scope = proto::Scope { dir: workspace.dir.clone(), ..proto::Scope::default() };
    let context = place::context(service, call, &Some(scope))?;
    let originals = relocate::originals(&service.store, context.workspace()?)?.into_iter();
    workspace.originals = originals.map(|dir| dir.into_os_string().into_vec()).collect();
    if reply.merging.is_empty() {
        return Ok(());
    }
    let Some(unfinished) = merge::unfinished_merge(&service.request(call), &context)? else {
        reply.merging.clear();
        return Ok(());
    };
    let conflicts = unfinished.conflicts.into_iter();
    let conflicts = conflicts
        .map(|(path, kind)| proto::ConflictedPath { path: path.into(), kind: kind.name().into() });
    reply.conflicts = fitting(conflicts, 2 * LIST_BYTES, Message::encoded_len);
    reply.merging = convert::id(unfinished.other);
    reply.clean = false;
    Ok(())
}

/// Here a forgotten field must not stand for `HEAD`.
fn named(rev: &str) -> Result<&str> {
    place::given(rev).ok_or_else(|| Error::invalid("no revision is named"))
}

fn options(
    service: &Service,
    call: &Call,
    context: &Context,
    given: Option<proto::MergeOptions>,
    paths: &[Vec<u8>],
) -> Result<MergeOptions> {
    let (given, paths) = (given.unwrap_or_default(), &mut paths.to_vec());
    place::look_inside(service, call, context, "", paths)?;
    let globs = |side, globs: Vec<String>| globs.into_iter().map(move |glob| (side, glob));
    let preferences =
        globs(Side::Ours, given.ours).chain(globs(Side::Theirs, given.theirs)).collect();
    let mut choices = Choices { preferences, ..Choices::default() };
    for resolution in given.resolutions {
        let path = sbx_store::content::path::normalize(&resolution.path)?;
        let choice = match resolution.kind() {
            ResolutionKind::Content => Resolution::Content(resolution.content),
            _ if !resolution.content.is_empty() => {
                return Err(Error::invalid(format!(
                    "the resolution for {path:?} has content, but its kind is not CONTENT"
                )));
            }
            ResolutionKind::Ours => Resolution::Side(Side::Ours),
            ResolutionKind::Theirs => Resolution::Side(Side::Theirs),
            ResolutionKind::Base => Resolution::Base,
            ResolutionKind::Delete => Resolution::Delete,
            ResolutionKind::Unspecified => {
                return Err(Error::invalid(format!("the resolution for {path:?} has no kind")));
            }
        };
        if choices.resolutions.insert(path.clone(), choice).is_some() {
            return Err(Error::invalid(format!("there are two resolutions for {path:?}")));
        }
    }
    let expect =
        place::given(&given.expect).map(|rev| service.store.resolve(&call.task, context, rev));
    Ok(MergeOptions {
        message: given.message,
        author: place::given(&given.author).map(str::to_owned),
        metadata: given.metadata.into_iter().collect(),
        choices,
        paths: super::restore::tree_paths(context, paths)?,
        save: given.save,
        touch: given.touch,
        expect: expect.transpose()?.map(|resolved| resolved.id),
        ..MergeOptions::default()
    })
}

fn fitting<T>(items: impl Iterator<Item = T>, budget: usize, size: impl Fn(&T) -> usize) -> Vec<T> {
    let mut bytes = 0;
    let fits = |item: &T| {
        bytes += size(item) + 4;
        bytes <= budget
    };
    items.take_while(fits).collect()
}

fn conflict(conflict: Conflict) -> proto::Conflict {
    let [base, ours, theirs] =
        conflict.versions.map(|side| side.map(|side| convert::entry(&side.path, &side.entry)));
    proto::Conflict {
        path: conflict.path.into(),
        kind: conflict.kind.name().into(),
        base,
        ours,
        theirs,
        marked: conflict.marked,
        displaced: conflict.displaced.unwrap_or_default().into(),
    }
}

fn reply(merged: Merged) -> MergeReply {
    let outcome = match merged.outcome {
        Outcome::UpToDate => MergeOutcome::UpToDate,
        Outcome::FastForward => MergeOutcome::FastForward,
        Outcome::Committed => MergeOutcome::Committed,
        Outcome::Conflicted => MergeOutcome::Conflicted,
        Outcome::InProgress => MergeOutcome::InProgress,
        Outcome::Aborted => MergeOutcome::Aborted,
    };
    let settled = merged.settled.into_iter();
    let settled = settled.map(|settled| proto::ConflictedPath {
        path: settled.path.into(),
        kind: settled.kind.name().into(),
    });
    MergeReply {
        outcome: outcome.into(),
        id: convert::id(merged.id),
        branch: merged.branch,
        ours: convert::id(merged.ours),
        theirs: convert::id(merged.theirs),
        bases: merged.bases.into_iter().map(convert::id).collect(),
        conflict_count: merged.conflicts.len() as u64,
        conflicts: fitting(
            merged.conflicts.into_iter().map(conflict),
            CONFLICT_BYTES,
            Message::encoded_len,
        ),
        settled: fitting(settled, LIST_BYTES, Message::encoded_len),
        notes: fitting(merged.notes.into_iter(), LIST_BYTES, String::len),
        change_count: merged.changes.len() as u64,
        generated_count: convert::generated_count(&merged.changes),
        changes: convert::changes_within(&merged.changes, 0, LIST_BYTES).0,
        saved: convert::id(merged.saved),
        warnings: Vec::new(),
    }
}
