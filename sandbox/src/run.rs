//! From an image or a commit to a running sandbox.

use sbx_store::content::{TreeEditor, blob, dir, path};
use sbx_store::history::{Held, Kind, Workspace, WorkspaceError};
use sbx_store::objects::{Body, CommitId, Content, Meta, Tree};
use sbx_store::storage::{Intent, Lookup, Table, Writer};
use sbx_store::{Result, Store, parallel};
use sbx_work::capture::{Captured, Description, Ingest};
use sbx_work::driver::{Batch, NewWorkspace, Request};

use crate::{Boot, HOSTNAME, Runtimes, SandboxError, Settings, Spec};

/// The first commit of each boot, by a hash of all that went into it. It keeps no commit.
const BOOTS: Table<CommitId> = Table::new("boot");

pub struct Run<'a> {
    pub repo: &'a str,
    pub new: &'a NewWorkspace,
    /// An image, or the commit of a sandbox of any kind.
    pub from: &'a Held,
    /// Whether the sandbox goes on with the history of `from`, where it can.
    pub is_revision: bool,
    /// Leave the memory of `from` aside.
    pub from_files: bool,
    pub spec: &'a Spec,
    pub settings: &'a Settings,
}

/// Refuses what could not run, before an image is fetched for it.
pub fn check_run(
    request: &Request,
    runtimes: &dyn Runtimes,
    kind: Kind,
    settings: &Settings,
) -> Result<()> {
    let checks = runtimes.require(kind)?.checks(settings);
    if let Some((detail, fix)) = checks.into_iter().find_map(|it| Some((it.detail, it.fix?))) {
        return Err(SandboxError::Lacking { kind, detail, fix }.into());
    }
    // gVisor is linked by pipes.
    if !settings.network.is_off() && kind != Kind::Gvisor {
        sbx_net::check_host()?;
    }
    request.require_server()
}

pub fn run(request: &Request, runtimes: &dyn Runtimes, run: &Run) -> Result<Workspace> {
    let Request { store, task, .. } = *request;
    let Run { repo, new, from, spec, settings, .. } = *run;
    let (runtime, old) = (runtimes.require(spec.kind)?, Spec::of(from));
    let message = &format!("Run {}", spec.image);
    let restore = |commit: &Held, parent: Option<CommitId>| {
        let mut commit = commit.clone();
        if parent.is_none() || Spec::of(&commit).as_ref() != Some(spec) {
            let machine = Some(spec.in_machine(commit.machine.as_deref()));
            let captured = Captured { machine, ..commit.tree.clone().into() };
            let (ingest, parents) = (Ingest::new(store, task, false)?, Vec::from_iter(parent));
            commit = store
                .hold(ingest.write_commit(&captured, parents, Description::of(message))?.id)?;
        }
        let (commit, new) = (&commit, std::slice::from_ref(new));
        let batch = Batch { command: "run", repo, commit, new, source: None, allow_other: false };
        let made = runtime.restore(request, &batch, settings)?;
        made.into_iter().next().ok_or_else(|| WorkspaceError::NotInOne.into())
    };
    if let Some(old) = old.as_ref().filter(|old| old.kind.keeps_memory() && !run.from_files) {
        if old.shape() == spec.shape() {
            return restore(from, run.is_revision.then_some(from.id));
        }
        task.warn("it starts from the commit's files alone, since the kind or the limits differ");
    }

    let writer = Writer::new(store.objects(), task);
    let files = &parallel::run(|| match &old {
        Some(old) => {
            furnish(&writer, &runtimes.require(old.kind)?.files(store, &writer, from)?, spec)
        }
        None => furnish(&writer, &from.tree, spec),
    })?;
    writer.flush()?;
    let is_same_layout = !spec.kind.keeps_memory() && old.is_none_or(|old| old.kind == spec.kind);
    let parent = (run.is_revision && is_same_layout).then_some(from.id);
    let boot = Boot { repo, new, files, spec, settings, message, parent };
    if !spec.kind.keeps_memory() {
        return runtime.boot(request, &boot);
    }
    let key = format!("{files:?} {:?} {}", spec.shape(), runtime.boot_key(settings)?);
    let key = blake3::hash(key.as_bytes());
    if let Some(booted) = booted(store, key.as_bytes())? {
        return restore(&booted, None);
    }
    let workspace = runtime.boot(request, &boot)?;
    let first = workspace.head.commit.ok_or(WorkspaceError::NoCommit)?;
    let intent = Intent::new("run", Some(repo), "kept the boot for later sandboxes");
    store.records().transact(task, intent, |log| log.set(&BOOTS, key.as_bytes(), &first))?;
    Ok(workspace)
}

/// An earlier boot, if the store still has all of it.
fn booted(store: &Store, key: &[u8]) -> Result<Option<Held>> {
    let Some(id) = store.records().get(&BOOTS, key)? else { return Ok(None) };
    let Ok(commit) = store.hold(id) else { return Ok(None) };
    Ok((store.thinning(id)?.is_none() && store.is_reusable(&commit)?).then_some(commit))
}

/// Adds what images leave to their runtime. The result depends on nothing else, so that it is
/// stored once.
fn furnish(writer: &Writer, image: &Tree, spec: &Spec) -> Result<Tree> {
    let mut editor = TreeEditor::new(writer, Some(image))?;
    let find = |path: &[u8]| dir::lookup(writer, image, path);
    // A link on the way stays as it is.
    let is_free = |mut path: &[u8]| -> Result<bool> {
        loop {
            path = path::split(path).0;
            if let Some(above) = find(path)? {
                return Ok(above.dir().is_some());
            }
        }
    };
    let mode = |mode| Meta { mode, ..Meta::default() };
    let workdir = path::normalize(spec.workdir.as_bytes())?;
    let dirs = [(&b"dev"[..], 0o755), (b"proc", 0o555), (b"tmp", 0o1777), (&workdir[..], 0o755)];
    for (at, (path, bits)) in dirs.into_iter().enumerate() {
        let is_repeat = dirs[..at].iter().any(|earlier| earlier.0 == path);
        if !is_repeat && find(path)?.is_none() && is_free(path)? {
            editor.set_dir(path, mode(bits))?;
        }
    }
    let mut write = |path: &[u8], text: &str| {
        let content = Content::Blob(blob::write_bytes(writer, text.as_bytes())?);
        if is_free(path)? { editor.set(path, mode(0o644), Body::File(content)) } else { Ok(()) }
    };
    write(b"etc/resolv.conf", sbx_net::RESOLV_CONF)?;
    if find(b"etc/hosts")?.is_none_or(|hosts| hosts.content().is_some_and(|it| it.size() == 0)) {
        write(b"etc/hosts", &format!("127.0.0.1 localhost {HOSTNAME}\n::1 localhost\n"))?;
    }
    editor.finish()
}
