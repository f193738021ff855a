//! `CloneRepo`. Run again after a failure, it goes on where it stopped.

use std::path::Path;

use sbx_proto::{self as proto, CheckoutRequest, CloneReply, CloneRequest};
use sbx_sandbox::{Runtimes, Settings, Spec};
use sbx_store::history::{Context, Held, Kind, Setting, check_repo_name};
use sbx_sync::remote::{self, Discovered, PullOptions, Remote};
use sbx_work::driver::{Batch, NewWorkspace, check_new_workspaces};

use super::{credentials, registry, transfer};
use crate::call::Call;
use crate::handlers::place::{self, given};
use crate::handlers::switch;
use crate::sandboxes::lifecycle;
use crate::service::Service;
use crate::{Error, Result};

pub(super) fn clone(
    service: &Service,
    call: &Call,
    mut request: CloneRequest,
) -> Result<CloneReply> {
    let (store, task, scope) =
        (&*service.store, &call.task, request.scope.take().unwrap_or_default());
    let (to, credentials) =
        (call.optional_host_path(&request.to)?, credentials(call, request.credentials.take())?);
    let Remote { name, address } = registry::parse(call, request.remote.take(), "")?;
    let settings = Settings {
        network: sbx_net::Spec::parse(given(&request.network), &request.allow, &request.publish)
            .map_err(sbx_store::Error::from)?,
        ..Settings::default()
    };
    let allowed = given(&request.kind).map(Kind::of_sandbox).transpose()?;
    if request.lazy {
        service.require_server()?;
    }
    let Discovered { address, branches } =
        remote::discover(store, task, address, given(&scope.repo), &credentials)?;
    let last = |name: &str| name.rsplit('/').next().unwrap_or_default().to_owned();
    let repo = address
        .repo
        .clone()
        .or(given(&scope.repo).map(Into::into))
        .unwrap_or_else(|| last(&address.url));
    check_repo_name(&repo)?;
    let to = to.map_or_else(|| call.host_path(&scope.dir).map(|dir| dir.join(last(&repo))), Ok)?;
    let usual = branches.iter().find(|branch| *branch == "main").or(branches.first());
    let branch = given(&scope.branch).or(usual.map(String::as_str)).unwrap_or_default();
    if !branches.iter().any(|known| known == branch) {
        return Err(Error::not_found(format!("{} has no branch {branch:?}", address.url)));
    }
    let new =
        NewWorkspace { dir: Some(to.clone()), branch: Some(branch.into()), is_new_branch: false };
    // Its warnings come when the workspace is made.
    check_new_workspaces(
        store,
        &sbx_store::Task::new(task.actor()),
        &repo,
        std::slice::from_ref(&new),
    )?;

    let remote = Remote { name: given(&name).unwrap_or("origin").into(), address };
    if store.repo(task, &repo).is_ok() && !remote::remotes(store, task, &repo)?.contains(&remote) {
        let taken = Error::from(sbx_store::Error::exists("repo", &repo));
        return Err(
            taken.with_hint("name another with --repo, or use `sbx remote add` and `sbx pull`")
        );
    }
    remote::add_remote(store, task, &repo, &remote)?;
    let context = Context::of_branch(&repo, branch);
    let options = PullOptions {
        remote: Some(remote.name),
        branches: Vec::new(),
        lazy: request.lazy,
        credentials,
    };
    let pulled = remote::pull(store, task, &context, &options)?;
    let reply = CloneReply {
        commits: pulled.commits,
        traffic: transfer::traffic(pulled.traffic),
        ..Default::default()
    };

    let tip = place::hold(service, call, &context, branch)?;
    if let Some(Spec { kind, .. }) = Spec::of(&tip).filter(|_| !request.no_start) {
        let usual = Kind::of_sandbox(&store.setting(Some(&repo), &Setting::SANDBOX_KIND)?)?;
        check_isolation(kind, allowed.unwrap_or(usual))?;
        let program = if kind == Kind::Gvisor { &request.runsc } else { &request.firecracker };
        let settings = Settings { program: call.optional_host_path(program)?, ..settings };
        let sandbox = start(service, call, (&repo, &tip), new, kind, &settings)?;
        return Ok(CloneReply {
            workspace: sandbox.workspace.clone(),
            sandbox: Some(sandbox),
            ..reply
        });
    }
    let checkout = CheckoutRequest {
        scope: Some(proto::Scope { repo, ..proto::Scope::default() }),
        rev: branch.into(),
        to: bytes(&to),
        lazy: request.lazy,
        ..CheckoutRequest::default()
    };
    Ok(CloneReply { workspace: switch::checkout(service, call, checkout)?.workspace, ..reply })
}

fn bytes(path: &Path) -> Vec<u8> {
    path.as_os_str().as_encoded_bytes().into()
}

/// A remote does not get to choose less isolation than this host asks for.
fn check_isolation(kind: Kind, least: Kind) -> Result<()> {
    let rank = |kind| [Kind::Container, Kind::Gvisor, Kind::Vm].iter().position(|it| *it == kind);
    if rank(kind) >= rank(least) {
        return Ok(());
    }
    let refusal = Error::refused(format!(
        "the sandbox is of the kind {kind}, which isolates less than {least}"
    ));
    Err(refusal.with_hint(format!(
        "run this again with --kind {kind}, or with --no-start for its files alone"
    )))
}

fn start(
    service: &Service,
    call: &Call,
    (repo, commit): (&str, &Held),
    new: NewWorkspace,
    kind: Kind,
    settings: &Settings,
) -> Result<proto::Vm> {
    let (asked, new) = (&service.request(call), &[new]);
    sbx_sandbox::check_run(asked, service, kind, settings)?;
    let runtime = service.require(kind)?;
    runtime.check_new(asked, repo, new)?;
    let batch = Batch { command: "clone", repo, commit, new, source: None, allow_other: false };
    let made = runtime.restore(asked, &batch, settings)?;
    lifecycle::describe(
        service,
        call,
        made.first().ok_or_else(|| Error::failed("no sandbox was made"))?,
    )
}
