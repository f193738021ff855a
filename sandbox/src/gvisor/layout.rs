//! A gVisor sandbox as a commit: `files/` is its root, and `memory/` is the directory that
//! `runsc checkpoint` wrote at the same instant.

use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::Path;

use bstr::BString;
use rayon::prelude::*;
use sbx_store::content::{FileSource, blob, dir, links, pages, path, read};
use sbx_store::history::{Held, Kind};
use sbx_store::objects::{Body, Commit, Content, DirId, Entry, FILES, MEMORY, Meta, Tree};
use sbx_store::storage::{Objects, Writer};
use sbx_store::{IoContext, Result, Task, parallel};
use sbx_work::capture::Captured;
use serde::{Deserialize, Serialize};

use super::error::GvisorError;
use super::runsc::Runsc;
use crate::{Cpu, SandboxError, Spec};

/// The part of a file that one thread writes at a time.
const STRIPE_BYTES: u64 = 1 << 20;

/// What a restore needs. It is kept in the machine record, under `gvisor`.
#[derive(Serialize, Deserialize)]
struct Origin {
    runsc: String,
    cpu: Cpu,
    /// The files that the memory goes with. A purge, or a commit of a copy, can change the tree's.
    files: DirId,
}

fn mode(mode: u32) -> Meta {
    Meta { mode, ..Meta::default() }
}

pub(super) fn files_of(writer: &Writer, commit: &Commit) -> Result<Tree> {
    SandboxError::check_kind(commit, Kind::Gvisor)?;
    let files = links::subtree(writer, &commit.tree, FILES.as_bytes())?;
    files.ok_or_else(|| GvisorError::OtherLayout.into())
}

pub(super) fn memory_of(objects: &dyn Objects, commit: &Commit) -> Result<Option<DirId>> {
    Ok(dir::find(objects, commit.tree.root, MEMORY.as_bytes())?.and_then(|entry| entry.dir()))
}

pub(super) fn tree_of(writer: &Writer, files: &Tree, memory: Option<DirId>) -> Result<Tree> {
    let mut entries = vec![Entry { name: FILES.into(), ..files.root_entry() }];
    entries.extend(memory.map(|id| Entry {
        name: MEMORY.into(),
        meta: mode(0o700),
        body: Body::Dir(id),
    }));
    let mut groups = links::load(writer, files)?;
    groups.iter_mut().flatten().for_each(|link| *link = path::join(FILES.as_bytes(), link));
    let (root, links) = (dir::write(writer, &entries, None)?, links::write(writer, groups)?);
    Ok(Tree { meta: mode(0o755), root, links })
}

/// `memory` comes with the `runsc` that saved it.
pub(super) fn captured(
    writer: &Writer,
    spec: &Spec,
    files: &Tree,
    memory: Option<(DirId, &Runsc)>,
) -> Result<Captured> {
    let origin = memory.map(|(_, runsc)| {
        let (runsc, cpu) = (runsc.version.clone(), Cpu::of_host().clone());
        serde_json::json!({ "gvisor": Origin { runsc, cpu, files: files.root } }).to_string()
    });
    let tree = tree_of(writer, files, memory.map(|(id, _)| id))?;
    Ok(Captured { machine: Some(spec.in_machine(origin.as_deref())), ..tree.into() })
}

/// The memory to restore, or `None` if the commit can only start from its files.
pub(super) fn examine(
    objects: &dyn Objects,
    commit: &Held,
    runsc: &Runsc,
    force: bool,
) -> Result<Option<DirId>> {
    let origin = || {
        let mut machine: serde_json::Value = serde_json::from_str(commit.machine.as_ref()?).ok()?;
        serde_json::from_value::<Origin>(machine.get_mut("gvisor")?.take()).ok()
    };
    let files = dir::find(objects, commit.tree.root, FILES.as_bytes())?.and_then(|it| it.dir());
    let Some(origin) = origin().filter(|origin| Some(origin.files) == files) else {
        return Ok(None);
    };
    let Some(memory) = memory_of(objects, commit)? else { return Ok(None) };
    origin
        .check(&runsc.version, Cpu::of_host())
        .or_else(|unfit| force.then_some(()).ok_or(unfit))?;
    Ok(Some(memory))
}

impl Origin {
    fn check(&self, runsc: &str, cpu: &Cpu) -> Result<(), GvisorError> {
        let model = |cpu: &Cpu| Cpu { name: String::new(), ..cpu.clone() };
        let [saved, here] = if self.runsc != runsc {
            [&self.runsc, runsc].map(|version| format!("under runsc {}", version.escape_debug()))
        } else if model(&self.cpu) != model(cpu) {
            [&self.cpu, cpu].map(|cpu| format!("on {cpu}"))
        } else {
            return Ok(());
        };
        Err(GvisorError::Unfit { saved, here })
    }
}

/// Stores the directory `image`. `like` is an earlier one that is whole in the store.
pub(super) fn store_memory(writer: &Writer, image: &Path, like: Option<DirId>) -> Result<DirId> {
    let (earlier, mut entries) = (dir::load(writer, like)?, Vec::new());
    for found in fs::read_dir(image).context("list", image)? {
        let path = found.context("list", image)?.path();
        let name = BString::from(path.file_name().unwrap_or_default().as_bytes());
        let file = File::open(&path).context("open", &path)?;
        let size = file.metadata().context("read", &path)?.len();
        let (source, like) =
            (FileSource { file: &file, path: &path, size }, dir::named(&earlier, &name));
        let write = if name == pages::FILE_NAME { pages::write } else { blob::write };
        let content = Content::Blob(write(writer, &source, like.and_then(Entry::content))?);
        entries.push(Entry { name, meta: mode(0o600), body: Body::File(content) });
    }
    entries.sort_by(|a, b| a.name.cmp(&b.name));
    dir::write(writer, &entries, like)
}

/// Makes the directory `image`. It gets regular files alone, whatever the commit says.
pub(super) fn write_memory(
    objects: &dyn Objects,
    task: &Task,
    memory: DirId,
    image: &Path,
) -> Result<()> {
    let _ = fs::remove_dir_all(image);
    fs::create_dir(image).context("create", image)?;
    parallel::run(|| {
        for entry in dir::load(objects, memory)? {
            let content = entry.content().ok_or(GvisorError::OtherLayout)?;
            let (path, size) = (&image.join(path::as_host(&entry.name)), content.size());
            let file = File::create_new(path).context("create", path)?;
            file.set_len(size).context("write", path)?;
            let write = |buffer: &mut Vec<u8>, stripe: u64| {
                task.check()?;
                let len = read::read_at(objects, content, stripe * STRIPE_BYTES, buffer)?;
                file.write_all_at(&buffer[..len], stripe * STRIPE_BYTES).context("write", path)
            };
            let stripes = (0..size.div_ceil(STRIPE_BYTES)).into_par_iter();
            stripes.try_for_each_init(|| vec![0; STRIPE_BYTES as usize], write)?;
        }
        Ok(())
    })
}

#[test]
fn another_processor_is_refused_with_both_named() {
    let cpu =
        |model: &str, name: &str| Cpu { model: model.into(), name: name.into(), ..Cpu::default() };
    let files = DirId(sbx_store::objects::Kind::Dir.id_of(b""));
    let origin = Origin { runsc: "1".into(), cpu: cpu("6/85", "a"), files };
    assert!(origin.check("1", &cpu("6/85", "b")).is_ok());
    let refusal = origin.check("1", &cpu("6/106", "a")).unwrap_err().to_string();
    assert!(refusal.contains("6/85") && refusal.contains("6/106"), "{refusal}");
}
