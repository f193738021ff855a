//! `Checkout`, `Rollback` and `Undo`.

use std::cell::Cell;

use sbx_proto::{
    CheckoutReply, CheckoutRequest, RestoreStats, RollbackReply, RollbackRequest, UndoReply,
    UndoRequest,
};
use sbx_store::Store;
use sbx_store::history::Context;
use sbx_work::driver::Request;
use sbx_work::verbs;
use sbx_work::verbs::{CheckoutOptions, ForkOptions, RollbackOptions, Switch, Switched, Unsaved};

use super::place::{self, given};
use super::{admin, convert};
use crate::call::Call;
use crate::grant::Need;
use crate::service::Service;
use crate::{Error, Result, remotes, sandboxes};

pub(crate) fn checkout(
    service: &Service,
    call: &Call,
    request: CheckoutRequest,
) -> Result<CheckoutReply> {
    if request.lazy && request.to.is_empty() {
        return Err(Error::invalid("only a new workspace can be lazy").with_hint("give --to DIR"));
    }
    let to = call.optional_host_path(&request.to)?;
    let context = place::context(service, call, &request.scope)?;
    let asked = Request { force: request.force, ..service.request(call) };
    let new_branch = given(&request.new_branch);
    remotes::prefetch_checkout(service, call, &context, &request)?;
    if let Some(to) = to {
        let options = ForkOptions { lazy: request.lazy, allow_other: request.allow_other };
        let workspace =
            verbs::checkout_to(&asked, &context, &request.rev, new_branch, &to, options)?;
        let done = call.task.progress();
        return Ok(CheckoutReply {
            workspace: Some(convert::workspace(&workspace)),
            stats: (!request.lazy).then_some(RestoreStats {
                written_paths: done.files,
                removed_paths: 0,
                written_bytes: done.bytes,
            }),
            ..CheckoutReply::default()
        });
    }
    sandboxes::check_growth(service, call, &context, &request.rev)?;
    // What a process writes as it is ended is set aside, rather than a reason to refuse after all.
    let save = Cell::new(request.save);
    let switched = verbs::ending_users(&call.task, request.kill, || {
        let options =
            CheckoutOptions { new_branch: new_branch.map(str::to_owned), save: save.replace(true) };
        verbs::checkout(&asked, &context, &request.rev, &options)
    })?;
    Ok(CheckoutReply {
        workspace: switched.workspace.as_ref().map(convert::workspace),
        saved: convert::id(switched.saved),
        stats: stats(&switched),
        ..CheckoutReply::default()
    })
}

/// `None` where no file is written.
fn stats(switched: &Switched) -> Option<RestoreStats> {
    let workspace = switched.workspace.as_ref()?;
    (!workspace.kind().keeps_memory()).then(|| convert::restore_stats(&switched.changes))
}

pub(super) fn rollback(
    service: &Service,
    call: &Call,
    request: RollbackRequest,
) -> Result<RollbackReply> {
    let (store, context) = (&service.store, place::context(service, call, &request.scope)?);
    let expect =
        given(&request.expect).map(|rev| store.resolve(&call.task, &context, rev)).transpose()?;
    sandboxes::check_growth(service, call, &context, &request.rev)?;
    let how = Switch {
        unsaved: if request.discard { Unsaved::Discard } else { Unsaved::Save },
        exact: request.exact,
        touch: request.touch,
        dry_run: request.dry_run,
        ..Switch::default()
    };
    let options = RollbackOptions { how, expect: expect.map(|resolved| resolved.id) };
    let asked = Request { force: request.force, ..service.request(call) };
    let switched = verbs::ending_users(&call.task, request.kill, || {
        verbs::rollback(&asked, &context, &request.rev, options)
    })?;
    let mut reply = RollbackReply {
        id: convert::id(switched.id),
        previous: convert::id(switched.previous),
        saved: convert::id(switched.saved),
        stats: stats(&switched),
        branch: switched
            .workspace
            .map_or(context.branch, |workspace| workspace.head.branch.unwrap_or_default()),
        ..RollbackReply::default()
    };
    if request.dry_run {
        (reply.changes, reply.truncated) = convert::changes(&switched.changes, request.max_changes);
    }
    Ok(reply)
}

pub(super) fn undo(service: &Service, call: &Call, request: UndoRequest) -> Result<UndoReply> {
    let (store, context) = (&service.store, place::context(service, call, &request.scope)?);
    call.require(need_to_undo(store, call, &context, given(&request.operation))?)?;
    let undone = verbs::ending_users(&call.task, request.kill, || {
        verbs::undo(&service.request(call), &context, given(&request.operation))
    })?;
    Ok(UndoReply {
        undone: Some(convert::operation(store, &undone.operation)?),
        head: convert::id(undone.workspace.and_then(|workspace| workspace.head.commit)),
        saved: convert::id(undone.saved),
        ..UndoReply::default()
    })
}

/// Undoing takes the rights that doing took. That goes by what was changed and not by the command,
/// since the operation may itself be an undo.
fn need_to_undo(store: &Store, call: &Call, context: &Context, name: Option<&str>) -> Result<Need> {
    let Some(name) = name else {
        // Of what an undo finds by itself, only a repo's removal takes more than write access.
        let is_gone = store.repo(&call.task, context.repo()?).is_err();
        return Ok(if is_gone { Need::Admin } else { Need::Write });
    };
    let operation = store.find_operation(&call.task, name)?.operation;
    if operation.intent.command == "repo rm" {
        return Ok(Need::Admin);
    }
    let repo = operation.intent.repo.as_deref();
    let to_set = |key| admin::need_to_set(repo, &String::from_utf8_lossy(key));
    let least = if repo.is_some() { Need::Write } else { Need::Store };
    Ok(operation.settings_changed().map(to_set).fold(least, Need::max))
}
