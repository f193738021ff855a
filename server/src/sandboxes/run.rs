//! `Run`.

use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::path::PathBuf;

use sbx_proto::{RunReply, RunRequest};
use sbx_sandbox::{Run, Runtimes, Settings, Spec};
use sbx_store::history::{
    Context, Held, Kind, RefKind, Scope, Setting, WorkspaceError, check_repo_name, parse_duration,
    parse_size,
};
use sbx_store::{IoContext, Task};
use sbx_sync::images::{self, Origin, RunConfig};
use sbx_sync::registry::Source;
use sbx_work::driver::NewWorkspace;
use sbx_work::verbs;

use super::{Rights, lifecycle, processes, rights};
use crate::call::Call;
use crate::grant::Need;
use crate::handlers::place::{self, given};
use crate::service::Service;
use crate::{Error, Result};

/// For placed sandboxes that name no other.
const SHARED_REPO: &str = "sandboxes";
const MAX_CPUS: u32 = 1024;
/// Less is a unit left out.
const MIN_SIZE_BYTES: u64 = 8 << 20;

pub(super) fn run(service: &Service, call: &Call, request: RunRequest) -> Result<RunReply> {
    let (store, asked) = (&*service.store, &service.request(call));
    let to = call.optional_host_path(&request.to)?;
    let context = place::context(service, call, &request.scope)?;
    let revision = match request.archive.is_empty() && request.template.is_empty() {
        true => revision(service, call, &context, &request.image)?,
        false => None,
    };
    let template = given(&request.template)
        .map(|repo| template(service, call, repo, &request.image))
        .transpose()?;
    let (repo, new) = place(service, call, &request, revision.as_ref().map(|it| &*it.0), to)?;
    let kind = match given(&request.kind) {
        Some(kind) => Kind::of_sandbox(kind)?,
        None => Kind::of_sandbox(&store.setting(Some(&repo), &Setting::SANDBOX_KIND)?)?,
    };
    let settings = &settings(call, &request, kind)?;
    rights::check(service, call, kind, settings)?;
    // Whatever is wrong with the request shows before an image is fetched for it.
    amended(Spec::bare(kind), &request)?;
    sbx_sandbox::check_run(asked, service, kind, settings)?;
    service.require(kind)?.check_new(asked, &repo, std::slice::from_ref(&new))?;

    let is_revision = revision.is_some();
    let from = revision.map(|it| it.1).or(template);
    let from = &from.map_or_else(|| image(service, call, &request, &repo), Ok)?;
    let spec = match Spec::of(from) {
        Some(old) if old.kind == kind => old,
        Some(old) => Spec { kind, disk_bytes: None, ..old },
        None => {
            let RunConfig { env, user, workdir, .. } = RunConfig::of(from)?;
            Spec { image: request.image.clone(), env, user, workdir, ..Spec::bare(kind) }
        }
    };
    let mut spec = amended(spec, &request)?;
    spec.memory_bytes =
        spec.memory_bytes.or(call.sandbox_rights().and_then(Rights::default_memory));
    let charged_bytes = spec.memory_bytes.max(rights::snapshot_bytes(service, kind, from)?);
    let settings = &Settings { charged_bytes, ..settings.clone() };
    let _room = rights::reserve(service, call, 1, settings)?;
    let (spec, from_files) = (&spec, request.from_files);
    let run = Run { repo: &repo, new: &new, from, is_revision, from_files, spec, settings };
    let workspace = sbx_sandbox::run(asked, service, &run)?;
    Ok(RunReply {
        sandbox: Some(lifecycle::describe(service, call, &workspace)?),
        ..Default::default()
    })
}

/// The commit that `name` stands for, with a repo that has it, unless it can only be an image.
fn revision(
    service: &Service,
    call: &Call,
    context: &Context,
    name: &str,
) -> Result<Option<(String, Held)>> {
    use sbx_store::ErrorKind::{Invalid, NotFound};
    given(name.trim()).ok_or_else(|| Error::invalid("name an image, an archive or a revision"))?;
    let is_surely_one = name == "HEAD" || name.contains(['~', '^', '{']);
    match service.store.resolve(&call.task, context, name) {
        Ok(resolved) => Ok(Some((resolved.repo, service.store.hold(resolved.id)?))),
        Err(error) if !is_surely_one && matches!(error.kind(), Invalid | NotFound) => Ok(None),
        Err(error) => Err(error.into()),
    }
}

/// The commit that `name` stands for in a repo that the caller may start from.
fn template(service: &Service, call: &Call, repo: &str, name: &str) -> Result<Held> {
    if !call.sandbox_rights().is_some_and(|rights| rights.has_template(repo)) {
        call.check_repo(repo)?;
    }
    let only = repo.to_owned();
    let task = Task::new(call.task.actor()).seeing_only(move |repo| repo == only);
    let context = service.store.context(&task, Scope { repo: Some(repo), ..Scope::default() })?;
    Ok(service.store.hold(service.store.resolve(&task, &context, name)?.id)?)
}

/// The repo, the directory and the branch of the new sandbox.
fn place(
    service: &Service,
    call: &Call,
    request: &RunRequest,
    of_revision: Option<&str>,
    to: Option<PathBuf>,
) -> Result<(String, NewWorkspace)> {
    let scope = request.scope.clone().unwrap_or_default();
    let named = given(&scope.repo).or(of_revision.filter(|repo| *repo != images::REPO));
    let named = named.or(given(&scope.default_repo));
    let shared = to.is_none().then(|| call.own_repo(SHARED_REPO));
    let named = named.or(shared.as_deref());
    let name = match &to {
        Some(to) => verbs::default_repo_name(to)?.replace(char::is_whitespace, "-"),
        None => format!("box-{:010x}", RandomState::new().hash_one(()) >> 24),
    };
    let repo = named.unwrap_or(&name).to_owned();
    check_repo_name(&repo)?;
    call.check_repo(&repo)?;
    let is_new = service.store.refs(&repo, RefKind::Branch, "", "", 1)?.is_empty();
    if named.is_none() && (!is_new || repo == images::REPO) {
        return Err(sbx_store::Error::from(WorkspaceError::NameTaken(repo)).into());
    }
    let default = if is_new && to.is_some() { "main" } else { &name };
    let branch = given(&scope.branch).unwrap_or(default).to_owned();
    let dir = to.unwrap_or_else(|| place::new_dir(service, call, &repo, &branch));
    Ok((repo, NewWorkspace { dir: Some(dir), branch: Some(branch), is_new_branch: true }))
}

fn settings(call: &Call, request: &RunRequest, kind: Kind) -> Result<Settings> {
    let network = sbx_net::Spec::parse(given(&request.network), &request.allow, &request.publish);
    let program = if kind == Kind::Gvisor { &request.runsc } else { &request.firecracker };
    let time = |text| {
        Ok::<_, Error>(given(text).map(parse_duration).transpose()?.filter(|it| !it.is_zero()))
    };
    let settings = Settings {
        network: network.map_err(sbx_store::Error::from)?,
        idle: time(&request.idle)?,
        expire: time(&request.expire)?,
        charged_bytes: None,
        kernel: call.optional_host_path(&request.kernel)?,
        modules: call.optional_host_path(&request.modules)?,
        program: call.optional_host_path(program)?,
    };
    if [&settings.kernel, &settings.modules, &settings.program].iter().any(|it| it.is_some()) {
        call.require(Need::Owner)?;
    }
    if kind != Kind::Vm && (settings.kernel.is_some() || settings.modules.is_some()) {
        return Err(Error::invalid(format!(
            "a sandbox of the kind {kind} has no kernel to choose"
        )));
    }
    Ok(settings)
}

fn amended(mut spec: Spec, request: &RunRequest) -> Result<Spec> {
    let size = |text| match given(text).map(parse_size).transpose()? {
        Some(..MIN_SIZE_BYTES) => {
            Err(sbx_store::Error::invalid("size", text, "give 8M or more, with its unit"))
        }
        size => Ok(size),
    };
    if request.cpus > MAX_CPUS {
        return Err(sbx_store::Error::limit("the number of CPUs", MAX_CPUS as usize).into());
    }
    processes::check_env(&request.env)?;
    spec.env.extend(request.env.iter().cloned());
    spec.user = given(&request.user).map_or(spec.user, Into::into);
    spec.workdir = given(&request.workdir).map_or(spec.workdir, Into::into);
    spec.cpus = Some(request.cpus).filter(|cpus| *cpus > 0).or(spec.cpus);
    spec.memory_bytes = size(&request.memory)?.or(spec.memory_bytes);
    spec.disk_bytes = size(&request.disk_size)?.or(spec.disk_bytes);
    Ok(spec)
}

fn image(service: &Service, call: &Call, request: &RunRequest, repo: &str) -> Result<Held> {
    let origin = match call.optional_host_path(&request.archive)? {
        Some(path) => {
            let file = File::open(&path).context("open", &path)?;
            call.check_opened(&file, &path)?;
            Origin::Archive { file, path }
        }
        None => {
            call.require(Need::Owner)?;
            let credentials = call.optional_host_path(&request.docker_config)?;
            Origin::Registry(Source::new(&request.image, credentials)?)
        }
    };
    let repo = if call.task.sees(images::REPO) { images::REPO } else { repo };
    Ok(images::stored_image(&service.store, &call.task, repo, origin, request.pull)?.commit)
}
