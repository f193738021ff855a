//! What sandboxes a token may start.

use sbx_proto::SandboxRights;
use sbx_sandbox::{Runtimes, Settings};
use sbx_store::content::dir;
use sbx_store::history::{
    Context, Guard, Held, Kind, Setting, Workspace, check_repo_name, parse_size,
};
use sbx_store::objects::MEMORY;
use sbx_store::storage::key;
use serde::{Deserialize, Serialize};

use crate::call::Call;
use crate::grant::Need;
use crate::handlers::place::{self, given};
use crate::service::Service;
use crate::{Error, ErrorKind, Result};

const MAX_TEMPLATES: usize = 256;
/// For a sandbox that asks for no size, under a token with a limit.
const DEFAULT_MEMORY_BYTES: u64 = 1 << 30;
const WEAKEST_FIRST: [Kind; 3] = [Kind::Container, Kind::Gvisor, Kind::Vm];

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Rights {
    templates: Vec<String>,
    /// The weakest; `None` for the store's default kind.
    kind: Option<Kind>,
    network: sbx_net::Spec,
    max_sandboxes: Option<u32>,
    max_memory_bytes: Option<u64>,
}

impl Rights {
    /// Those that `call` asks for a new token.
    pub fn grant(call: &Call, asked: SandboxRights) -> Result<Self> {
        if asked.templates.len() > MAX_TEMPLATES {
            return Err(sbx_store::Error::limit("the number of templates", MAX_TEMPLATES).into());
        }
        asked.templates.iter().try_for_each(|repo| check_repo_name(repo))?;
        let network = sbx_net::Spec::parse(given(&asked.network), &asked.allow, &[]);
        let rights = Self {
            kind: given(&asked.kind).map(Kind::of_sandbox).transpose()?,
            network: network.map_err(sbx_store::Error::from)?,
            max_sandboxes: Some(asked.max_sandboxes).filter(|count| *count > 0),
            max_memory_bytes: given(&asked.max_memory).map(parse_size).transpose()?,
            templates: asked.templates,
        };
        if rights.kind.is_some() || !rights.network.is_off() {
            call.require(Need::Owner)?;
        }
        Ok(rights)
    }

    pub fn describe(self) -> SandboxRights {
        SandboxRights {
            templates: self.templates,
            kind: self.kind.map(|kind| kind.to_string()).unwrap_or_default(),
            network: self.network.access.to_string(),
            allow: self.network.allow.iter().map(ToString::to_string).collect(),
            max_sandboxes: self.max_sandboxes.unwrap_or_default(),
            max_memory: self.max_memory_bytes.map(|bytes| bytes.to_string()).unwrap_or_default(),
        }
    }

    pub fn has_limits(&self) -> bool {
        self.max_sandboxes.is_some() || self.max_memory_bytes.is_some()
    }

    pub(super) fn has_template(&self, repo: &str) -> bool {
        self.templates.iter().any(|template| template == repo)
    }

    pub(super) fn default_memory(&self) -> Option<u64> {
        self.max_memory_bytes.map(|limit| limit.min(DEFAULT_MEMORY_BYTES))
    }

    fn check_network(&self, call: &Call, asked: &sbx_net::Spec) -> Result<()> {
        let granted = &self.network;
        let is_narrow_enough = granted.allow.is_empty()
            || (!asked.allow.is_empty() && asked.allow.iter().all(|it| granted.allow.contains(it)));
        if !asked.publish.is_empty() {
            Err(denied(call, "publish a port"))
        } else if asked.is_off() || (!granted.is_off() && is_narrow_enough) {
            Ok(())
        } else if granted.is_off() {
            Err(denied(call, "give a sandbox a network"))
        } else {
            let hosts = Vec::from_iter(granted.allow.iter().map(ToString::to_string)).join(", ");
            Err(denied(call, "give a sandbox that much network")
                .with_hint(format!("allow only some of {hosts}")))
        }
    }
}

fn denied(call: &Call, what: &str) -> Error {
    Error::denied(format!("token {:?} may not {what}", call.task.actor()))
}

/// Refuses a token weaker isolation or more network than it was granted.
pub(super) fn check(service: &Service, call: &Call, kind: Kind, settings: &Settings) -> Result<()> {
    let Some(rights) = call.sandbox_rights() else { return Ok(()) };
    // Not the repo's setting, which its own admin can change.
    let default = || Kind::of_sandbox(&service.store.setting(None, &Setting::SANDBOX_KIND)?);
    let weakest = rights.kind.map_or_else(default, Ok)?;
    if !WEAKEST_FIRST.iter().skip_while(|it| **it != weakest).any(|it| *it == kind) {
        return Err(denied(
            call,
            &format!("start the kind {kind}, which is weaker than {weakest}"),
        ));
    }
    rights.check_network(call, &settings.network)
}

/// Refuses `count` more sandboxes past a token's limits. Keep the guard until they are made.
///
/// Those that are not running count too, since any command wakes them.
pub(super) fn reserve<'a>(
    service: &'a Service,
    call: &Call,
    count: usize,
    settings: &Settings,
) -> Result<Option<Guard<'a>>> {
    let Some(rights) = call.sandbox_rights().filter(|it| it.has_limits()) else { return Ok(None) };
    let (store, token) = (&service.store, call.task.actor());
    let guard = store.locks.take(&call.task, key(&[b"sandboxes of", token.as_bytes()]))?;
    let mut present = store.workspaces(&call.task, None)?;
    present.retain(|workspace| Kind::SANDBOXES.contains(&workspace.kind()));
    let past = |what: &str, limit: u64| {
        Error::new(ErrorKind::Exhausted, format!("token {token:?} may have {limit} {what} at most"))
            .with_detail("limit", limit)
            .with_hint("remove a sandbox first")
    };
    if let Some(limit) = rights.max_sandboxes.filter(|it| present.len() + count > *it as usize) {
        return Err(past("sandboxes", limit.into()));
    }
    if let Some(limit) = rights.max_memory_bytes {
        let each = settings
            .charged_bytes
            .ok_or_else(|| denied(call, "fork a sandbox with no limit on memory"))?;
        let charged =
            |it: &Workspace| service.runtime(it.kind())?.settings(it).ok()??.charged_bytes;
        let wanted = each.saturating_mul(count as u64);
        if present.iter().filter_map(charged).fold(wanted, u64::saturating_add) > limit {
            return Err(past("bytes of memory in its sandboxes", limit));
        }
    }
    Ok(Some(guard))
}

/// Both checks, for `count` forks of `source`, which inherit its settings.
pub(crate) fn reserve_forks<'a>(
    service: &'a Service,
    call: &Call,
    source: Option<&Workspace>,
    count: usize,
) -> Result<Option<Guard<'a>>> {
    let Some((source, runtime)) = source.and_then(|it| Some((it, service.runtime(it.kind())?)))
    else {
        return Ok(None);
    };
    let settings = runtime.settings(source)?.unwrap_or_default();
    check(service, call, source.kind(), &settings)?;
    reserve(service, call, count, &settings)
}

/// The memory that a VM gets from `commit`, whatever its record says. Anyone can upload one.
pub(super) fn snapshot_bytes(service: &Service, kind: Kind, commit: &Held) -> Result<Option<u64>> {
    let memory = dir::find(service.store.objects().as_ref(), commit.tree.root, MEMORY.as_bytes())?;
    Ok(memory.filter(|_| kind == Kind::Vm && commit.machine.is_some()).map(|it| it.size()))
}

/// Refuses to let the context's VM, or its forks, outgrow what a token's limit counts it for.
pub(crate) fn check_growth(
    service: &Service,
    call: &Call,
    context: &Context,
    rev: &str,
) -> Result<()> {
    let is_limited = call.sandbox_rights().is_some_and(|it| it.max_memory_bytes.is_some());
    let Some(vm) = context.workspace.as_ref().filter(|it| is_limited && it.kind() == Kind::Vm)
    else {
        return Ok(());
    };
    let charged = service.require(Kind::Vm)?.settings(vm)?.and_then(|it| it.charged_bytes);
    let wanted = snapshot_bytes(service, Kind::Vm, &place::hold(service, call, context, rev)?)?;
    match charged.is_some() && wanted > charged {
        true => Err(denied(call, "take a VM to a commit with more memory")
            .with_hint("run a new one from that commit")),
        false => Ok(()),
    }
}
