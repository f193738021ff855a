//! Remotes, export and import.

mod archives;
mod attest;
mod background;
mod clone;
mod registry;
mod retention;
mod transfer;

use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;
use sbx_proto::{self as proto, AwsCredentials};
use sbx_store::Store;
use sbx_store::history::{Context, RefKind};
use sbx_sync::remote;
use sbx_sync::remote::{Credentials, Key};

use crate::Result;
use crate::call::Call;
use crate::grant::Need;
use crate::handlers::place;
use crate::service::Service;

rpcs! { "Remotes";
    unary AddRemote(AddRemoteRequest) -> RemoteReply, Owner, registry::add;
    unary RemoveRemote(RemoveRemoteRequest) -> RemoteReply, Admin, registry::remove;
    unary ListRemotes(ListRemotesRequest) -> ListRemotesReply, Read, registry::list;
    unary ShowRemote(ShowRemoteRequest) -> ShowRemoteReply, Read, registry::show;
    unary Push(PushRequest) -> TransferReply, Write, transfer::push;
    unary Pull(PullRequest) -> TransferReply, Write, transfer::pull;
    unary CollectRemote(CollectRemoteRequest) -> CollectRemoteReply, Admin, transfer::collect;
    unary PruneRemote(PruneRemoteRequest) -> PruneReply, Admin, retention::prune;
    unary PurgeRemote(PurgeRemoteRequest) -> PurgeReply, Owner, retention::purge;
    unary Keys(KeysRequest) -> KeysReply, Owner, registry::keys;
    unary CloneRepo(CloneRequest) -> CloneReply, Owner, clone::clone;
    unary Attest(AttestRequest) -> AttestReply, Read, attest::attest;
    unary CheckAttestation(CheckAttestationRequest) -> CheckAttestationReply, Read, attest::check;
    unary Evict(EvictRequest) -> EvictReply, Store, transfer::evict;
    stream_out Export(ExportRequest) -> ExportReply, Read, archives::export;
    unary Import(ImportRequest) -> ImportReply, Write, archives::import;
    stream_in ImportStream(ImportStreamRequest) -> ImportReply, Write, archives::import_stream;
}

pub(crate) struct State {
    background: Mutex<Option<background::Background>>,
}

impl State {
    /// Runs for every command, so it must be cheap.
    pub fn new(store: &Arc<Store>) -> Result<Self> {
        remote::set_ambient_credentials(store, from_environment());
        Ok(Self { background: Mutex::default() })
    }
}

impl crate::Client {
    /// What this process's AWS variables say, for a request.
    pub fn aws_credentials() -> AwsCredentials {
        let Credentials {
            access_key_id,
            secret_access_key,
            session_token,
            region,
            endpoint,
            variables,
        } = from_environment();
        AwsCredentials {
            access_key_id,
            secret_access_key,
            session_token,
            region,
            endpoint,
            variables,
        }
    }

    /// Writes a new key to a new file, and returns its id.
    pub fn new_key(file: &Path) -> Result<String> {
        Ok(Key::create(file)?.id())
    }
}

fn from_environment() -> Credentials {
    Credentials::from_variables(|name| std::env::var(name).ok())
}

fn credentials(call: &Call, given: Option<AwsCredentials>) -> Result<Credentials> {
    let AwsCredentials {
        access_key_id,
        secret_access_key,
        session_token,
        region,
        endpoint,
        mut variables,
    } = given.unwrap_or_default();
    variables.retain(|_, _| call.require(Need::Owner).is_ok());
    if !(endpoint.is_empty() && region.is_empty()) {
        // Either decides which host is contacted.
        call.require(Need::Owner)?;
    }
    Ok(Credentials { access_key_id, secret_access_key, session_token, region, endpoint, variables })
}

fn read_key(call: &Call, file: &[u8]) -> Result<Option<Key>> {
    Ok(call.optional_host_path(file)?.as_deref().map(Key::read).transpose()?)
}

/// Warns if auto-push is failing, and returns why.
pub(crate) fn check_auto_push(service: &Service, call: &Call, repo: &str) -> Option<String> {
    let failure = remote::auto_push_failure(&service.store, &call.task, repo);
    let failure = failure.unwrap_or_else(|error| Some(error.to_string()));
    failure.inspect(|failure| call.task.warn(format!("auto-push is failing: {failure}")))
}

fn is_behind(store: &Store, context: &Context) -> Result<bool> {
    let Some(workspace) = &context.workspace else {
        return Ok(false);
    };
    let Some(branch) = &workspace.head.branch else {
        return Ok(false);
    };
    Ok(store.read_ref(&workspace.tie.repo, RefKind::Branch, branch)? != workspace.head.commit)
}

impl State {
    pub fn start(&self, service: &Service) -> Result<()> {
        *self.background.lock() = Some(background::Background::start(Arc::clone(&service.store))?);
        Ok(())
    }

    pub fn shutdown(&self) {
        drop(self.background.lock().take());
    }
}

pub(crate) fn amend_status(
    service: &Service,
    call: &Call,
    reply: &mut proto::StatusReply,
) -> Result<()> {
    let Some(workspace) = &reply.workspace else {
        return Ok(());
    };
    let unpushed =
        remote::unpushed(&service.store, &call.task, &workspace.repo, &workspace.branch)?;
    reply.auto_push_failure = check_auto_push(service, call, &workspace.repo).unwrap_or_default();
    reply
        .unpushed
        .extend(unpushed.into_iter().map(|(remote, commits)| proto::Unpushed { remote, commits }));
    Ok(())
}

/// Fetches in bulk what a checkout would fetch piece by piece.
pub(crate) fn prefetch_checkout(
    service: &Service,
    call: &Call,
    context: &Context,
    request: &proto::CheckoutRequest,
) -> Result<()> {
    let store = &service.store;
    let workspace = context.workspace.as_ref().filter(|_| request.to.is_empty());
    if request.lazy
        || workspace.is_some_and(|it| it.kind().keeps_memory())
        || !remote::has_borrowed(store)?
    {
        return Ok(());
    }
    let Ok(target) = place::hold(service, call, context, &request.rev) else {
        return Ok(());
    };
    let head = workspace.and_then(|workspace| store.hold(workspace.head.commit?).ok());
    Ok(remote::prefetch_tree(
        store,
        &call.task,
        &target.tree,
        head.as_ref().map(|head| &head.tree),
    )?)
}
