//! `import`.

use std::fs::File;
use std::io::{Read, Seek};

use sbx_store::history::{Context, Held, RefKind, Role, check_ref_name, check_repo_name, ref_key};
use sbx_store::objects::CommitId;
use sbx_store::{Error, Result, Store, Task, parallel};
use sbx_work::capture::{Description, Ingest};
use sbx_work::verbs;
use sbx_work::verbs::CommitOptions;
use sbx_work::verbs::undo::push_undo;

use super::compression::decompressed;
use super::image::Image;
use super::image_files::{ImageFiles, Section};
use super::tar_reader::TarReader;
use super::tar_source::{lacks_data, read_layer};
use super::{ArchiveError, Format, TarSource};
use crate::remote;
use crate::remote::bundle;

#[derive(Default)]
pub struct ImportOptions {
    /// Told from the contents by default, except that a layer looks like any tar.
    pub format: Option<Format>,
    /// What a layer is laid over; the new commit's parent by default.
    pub base: Option<Held>,
    /// Which image of several.
    pub image: Option<String>,
    /// Whether the caller named the branch. A bundle's own name counts otherwise.
    pub branch_is_named: bool,
    /// Only the message, author, metadata and parent count.
    pub commit: CommitOptions,
}

#[derive(Clone, Debug)]
pub struct Imported {
    pub format: Format,
    pub branch: String,
    /// Where the branch is now.
    pub id: CommitId,
    /// How many are new to the repo.
    pub commits: u64,
}

/// `file` is a regular file, or the directory of an image.
pub fn import(
    store: &Store,
    task: &Task,
    context: &Context,
    mut file: File,
    options: ImportOptions,
) -> Result<Imported> {
    let mut images = None;
    let format = match options.format.or(options.base.as_ref().map(|_| Format::OciLayer)) {
        Some(format) => format,
        None if starts_as_bundle(&file) => Format::Bundle,
        None => {
            images = ImageFiles::open(store, task, &file, false)?;
            if images.is_some() { Format::Image } else { Format::Tar }
        }
    };
    options.check(format)?;
    file.rewind().map_err(ArchiveError::Read)?;
    let mut source = match (format, &options.base) {
        (Format::Bundle, _) => {
            let branch = options.branch_is_named.then_some(context.branch.as_str());
            let (branch, id, commits) = remote::read_bundle(store, task, context, branch, file)?;
            return Ok(Imported { format, branch, id, commits });
        }
        (Format::Image, _) => {
            let files = images.map_or_else(
                || ImageFiles::open(store, task, &file, true),
                |files| Ok(Some(files)),
            )?;
            let files = files.ok_or_else(|| {
                ArchiveError::Image("it has no index.json or manifest.json".into())
            })?;
            return parallel::run(|| import_image(store, task, context, &files, &options));
        }
        (Format::OciLayer, Some(base)) if !store.is_reusable(base)? => {
            return Err(lacks_data(base));
        }
        (Format::OciLayer, base) => TarSource::layer(file, base.clone()),
        (Format::Tar, _) => TarSource::new(file),
    };
    let options = CommitOptions { command: Some("import"), ..options.commit };
    let committed = verbs::commit_to_branch(store, task, context, &options, &mut source)?;
    Ok(Imported {
        format,
        branch: context.branch.clone(),
        id: committed.id,
        commits: committed.created.into(),
    })
}

/// A commit for each layer, all in one operation.
fn import_image(
    store: &Store,
    task: &Task,
    context: &Context,
    files: &ImageFiles,
    options: &ImportOptions,
) -> Result<Imported> {
    let (repo, branch, given) = (context.repo()?, &context.branch, &options.commit);
    check_repo_name(repo).and(check_ref_name(branch))?;
    let image = Image::read(files, options.image.as_deref())?;
    let _guard = store.locks.take(task, ref_key(repo, RefKind::Branch, branch))?;
    let tip = store.read_ref(repo, RefKind::Branch, branch)?;
    if tip.is_some() && given.parent.is_some_and(|parent| Some(parent) != tip) {
        return Err(Error::BranchMoved {
            branch: branch.clone(),
            expected: given.parent,
            actual: tip,
        });
    }
    let start = given.parent.or(tip).map(|id| store.hold(id)).transpose()?;
    let (mut parent, mut tree, mut written) =
        (start.as_ref().map(|start| start.id), None, Vec::new());
    task.begin("reading", 0);
    for (at, layer) in image.layers.iter().enumerate() {
        let ingest = Ingest::new(store, task, false)?;
        let reader = TarReader::new(decompressed(layer.open(files)?)?, task, true);
        let layered = read_layer(&ingest.writer, reader, tree.as_ref())
            .map_err(|error| layer.explain(files, error))?;
        let (mut metadata, mut message) = (given.metadata.clone(), &layer.description);
        metadata.insert("oci.layer".into(), layer.digest());
        if at + 1 == image.layers.len() {
            metadata.extend(image.config.clone().map(|config| ("oci.config".into(), config)));
            message = if given.message.is_empty() { message } else { &given.message };
        }
        let description = Description {
            message,
            time: given.time,
            author: given.author.as_deref(),
            metadata: &metadata,
        };
        description.check()?;
        let commit = ingest.write_commit(
            &tree.insert(layered).clone().into(),
            Vec::from_iter(parent),
            description,
        )?;
        parent = Some(commit.id);
        // Each writer stays, to hold off gc until the commits are logged.
        written.push((commit, ingest));
    }
    let id = written.last().ok_or_else(|| ArchiveError::Image("it has no layers".into()))?.0.id;
    store.records().transact(task, context.intent("import", "image"), |transaction| {
        Store::expect_tip(transaction, repo, branch, tip)?;
        start.iter().try_for_each(|start| store.adopt(transaction, repo, start.id))?;
        for (commit, _) in &written {
            commit.enrol(transaction, repo, Role::Normal)?;
        }
        store.admit(transaction, repo)?;
        store.set_ref(transaction, repo, RefKind::Branch, branch, id)?;
        push_undo(transaction)
    })?;
    Ok(Imported {
        format: Format::Image,
        branch: branch.clone(),
        id,
        commits: written.len() as u64,
    })
}

impl ImportOptions {
    fn check(&self, format: Format) -> Result<()> {
        let CommitOptions { message, author, metadata, parent, .. } = &self.commit;
        let describes =
            !message.is_empty() || author.is_some() || !metadata.is_empty() || parent.is_some();
        let (option, reason) = match format {
            _ if self.base.is_some() && format != Format::OciLayer => {
                ("base", "only an OCI layer is laid over one")
            }
            _ if self.image.is_some() && format != Format::Image => {
                ("image", "this is no image layout or docker save archive")
            }
            Format::Bundle if describes => {
                ("message", "a bundle's commits keep their own messages, metadata and parents")
            }
            _ => return Ok(()),
        };
        Err(Error::invalid("option", option, reason))
    }
}

fn starts_as_bundle(file: &File) -> bool {
    let mut start = [0; bundle::MAGIC.len()];
    Section { file, range: 0..u64::MAX }.read_exact(&mut start).is_ok() && start == bundle::MAGIC
}
