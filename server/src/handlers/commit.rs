//! `Commit`: a source on this host.

use std::path::PathBuf;

use prost::Message;
use sbx_proto::commit_request::Source;
use sbx_proto::{self as proto, CommitReply, CommitRequest, IdRange};
use sbx_store::Store;
use sbx_store::content::Dialect;
use sbx_store::history::{Attachments, Context, parse_time};
use sbx_store::objects::CommitId;
use sbx_store::storage::Writer;
use sbx_work::capture::{
    Below, Capture, Captured, DirectorySource, Goal, ImageInput, OverlaySource, SnapshotSource,
};
use sbx_work::host::{IdMap, Owners};
use sbx_work::verbs;
use sbx_work::verbs::{CommitOptions, Committed, RequestId};

use super::convert;
use super::place::{self, given};
use crate::call::Call;
use crate::error::Relay;
use crate::grant::Need;
use crate::service::Service;
use crate::{Error, Result, remotes};

/// Each is an open file.
pub(super) const MAX_DISKS: usize = 256;

pub(super) fn commit(
    service: &Service,
    call: &Call,
    request: CommitRequest,
) -> Result<CommitReply> {
    let (store, context) = (&*service.store, place::context(service, call, &request.scope)?);
    let options = options(service, call, &context, &request)?;
    let to_branch = |source: &mut dyn Capture| {
        verbs::commit_to_branch(store, &call.task, &context, &options, source)
    };
    let committed = match &request.source {
        None => verbs::commit_workspace(&service.request(call), &context, &options)?,
        Some(Source::Dir(dir)) => {
            to_branch(&mut DirectorySource::new(store, &call.host_path(dir)?))?
        }
        Some(Source::Overlay(source)) => to_branch(&mut overlay(service, call, &context, source)?)?,
        Some(Source::Snapshot(source)) => {
            let mut files = SnapshotFiles::new(store, call, source)?;
            let committed = to_branch(&mut files);
            files.relay.finish(committed)?
        }
        Some(Source::Firecracker(source)) => {
            let socket = call.host_path(&source.socket)?;
            // Whatever answers on that socket gets to name the host files that are read.
            call.require(Need::Owner)?;
            service.vms.vms.commit_foreign(&call.task, &context, &options, &socket, source.diff)?
        }
    };
    reply(service, call, &context, committed)
}

/// Everything that a request says but its source.
pub(crate) fn options(
    service: &Service,
    call: &Call,
    context: &Context,
    request: &CommitRequest,
) -> Result<CommitOptions> {
    let resolve = |rev| service.store.resolve(&call.task, context, rev).map(|resolved| resolved.id);
    Ok(CommitOptions {
        message: request.message.clone(),
        author: given(&request.author).map(str::to_owned),
        time: given(&request.time).map(parse_time).transpose()?,
        metadata: request.metadata.clone(),
        new_branch: given(&request.new_branch).map(str::to_owned),
        parent: given(&request.parent).map(resolve).transpose()?,
        expect: match request.expect.as_str() {
            "" => None,
            "none" => Some(None),
            rev => Some(Some(resolve(rev)?)),
        },
        request: given(&request.request_id)
            .map(|id| RequestId { id: id.to_owned(), fingerprint: fingerprint(context, request) }),
        attachments: Attachments { output: request.output.clone(), ..Attachments::default() },
        allow_empty: request.allow_empty,
        allow_changing: request.allow_changing,
        owners: Owners { uids: id_map(&request.uid_map)?, gids: id_map(&request.gid_map)? },
        ..CommitOptions::default()
    })
}

pub(crate) fn reply(
    service: &Service,
    call: &Call,
    context: &Context,
    committed: Committed,
) -> Result<CommitReply> {
    remotes::check_auto_push(service, call, context.repo()?);
    Ok(CommitReply {
        id: convert::id(committed.id),
        repo: context.repo()?.to_owned(),
        branch: committed.branch.unwrap_or_default(),
        created: committed.created,
        replayed: committed.replayed,
        paused_micros: committed.pause.as_micros() as u64,
        stats: Some(convert::stats(call, committed.added)),
        ..CommitReply::default()
    })
}

/// Counts what the scope comes to, so that a retry may spell it in another way.
fn fingerprint(context: &Context, request: &CommitRequest) -> String {
    let scope = match context.workspace.as_ref().filter(|_| request.source.is_none()) {
        Some(workspace) => proto::Scope { dir: workspace.key().to_vec(), ..Default::default() },
        None => proto::Scope { branch: context.branch.clone(), ..Default::default() },
    };
    let request = CommitRequest { scope: Some(scope), ..request.clone() };
    blake3::hash(&request.encode_to_vec()).to_string()
}

fn id_map(ranges: &[IdRange]) -> Result<IdMap> {
    let text =
        |range: &IdRange| format!("{}:{}:{}", range.container_id, range.host_id, range.count);
    Ok(ranges.iter().map(text).collect::<Vec<_>>().join(",").parse()?)
}

fn overlay<'a>(
    service: &'a Service,
    call: &Call,
    context: &Context,
    source: &proto::OverlaySource,
) -> Result<OverlaySource<'a>> {
    let below = match (given(&source.base), &source.lowers[..]) {
        (Some(base), []) => Below::Commit(place::hold(service, call, context, base)?),
        (None, lowers @ [_, ..]) => {
            Below::Lowers(lowers.iter().map(|lower| call.host_path(lower)).collect::<Result<_>>()?)
        }
        _ => return Err(Error::invalid("an overlay needs either lowers or a base")),
    };
    let dialect = match source.dialect.try_into() {
        Ok(proto::Dialect::Unspecified) => None,
        Ok(proto::Dialect::Kernel) => Some(Dialect::Kernel),
        Ok(proto::Dialect::Userxattr) => Some(Dialect::Userxattr),
        Ok(proto::Dialect::FuseOverlayfs) => Some(Dialect::FuseOverlayfs),
        Ok(proto::Dialect::Oci) => Some(Dialect::Oci),
        Err(_) => {
            return Err(Error::invalid(format!("unknown dialect {}", source.dialect)));
        }
    };
    Ok(OverlaySource::new(&service.store, &call.host_path(&source.upper)?, below, dialect))
}

/// Opens its files only when they are read, so that a replayed request does not need them any more.
struct SnapshotFiles<'a> {
    store: &'a Store,
    call: &'a Call,
    request: &'a proto::SnapshotSource,
    memory: PathBuf,
    vmstate: PathBuf,
    disks: Vec<(String, PathBuf)>,
    dir: Option<PathBuf>,
    opened: Option<SnapshotSource<'a>>,
    relay: Relay,
}

impl<'a> SnapshotFiles<'a> {
    fn new(store: &'a Store, call: &'a Call, request: &'a proto::SnapshotSource) -> Result<Self> {
        if request.disks.len() > MAX_DISKS {
            return Err(sbx_store::Error::limit("the number of disks", MAX_DISKS).into());
        }
        let disks =
            request.disks.iter().map(|disk| Ok((disk.name.clone(), call.host_path(&disk.path)?)));
        Ok(Self {
            store,
            call,
            request,
            memory: call.host_path(&request.memory)?,
            vmstate: call.host_path(&request.vmstate)?,
            disks: disks.collect::<Result<_>>()?,
            dir: call.optional_host_path(&request.dir)?,
            opened: None,
            relay: Relay::default(),
        })
    }

    fn open(&self) -> Result<SnapshotSource<'a>> {
        let open = |path: &PathBuf, is_diff| -> Result<_> {
            let input = ImageInput::open(path, is_diff)?;
            self.call.check_opened(&input.file, path).map(|()| input)
        };
        let disks = self.disks.iter().map(|(name, path)| Ok((name.clone(), open(path, false)?)));
        Ok(SnapshotSource {
            store: self.store,
            memory: open(&self.memory, self.request.memory_is_diff)?,
            vmstate: open(&self.vmstate, false)?,
            disks: disks.collect::<Result<_>>()?,
            drop_disks: self.request.drop_disks.clone(),
            files: self.dir.as_ref().map(|dir| DirectorySource::new(self.store, dir)),
            machine: given(&self.request.machine).map(str::to_owned),
        })
    }
}

impl Capture for SnapshotFiles<'_> {
    fn capture(&mut self, writer: &Writer, goal: &Goal) -> sbx_store::Result<Captured> {
        let source = self.open();
        let source = self.relay.pass(source)?;
        self.opened.insert(source).capture(writer, goal)
    }

    fn stored(&mut self, commit: CommitId) {
        self.opened.iter_mut().for_each(|source| source.stored(commit));
    }
}
