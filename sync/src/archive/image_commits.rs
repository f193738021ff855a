//! An image's layers as commits, all in one operation.

use std::fs;
use std::path::PathBuf;

use sbx_store::history::{Context, Held, RefKind, Role, check_ref_name, check_repo_name, ref_key};
use sbx_store::objects::CommitId;
use sbx_store::{Error, Result, Store, Task, parallel};
use sbx_work::capture::{Description, Ingest};
use sbx_work::verbs::undo::push_undo;

use super::compression::decompressed;
use super::image::{Blobs, Image, Layer};
use super::tar_reader::TarReader;
use super::tar_source::read_layer;
use super::{ArchiveError, Format, ImportOptions, Imported};

/// The metadata that says how to run an image.
pub(crate) const CONFIG_KEY: &str = "oci.config";

/// Whether a layer that was read before, over the same layers, is taken from the store unread.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Reuse {
    /// Naming a digest must not be enough to get at another caller's files.
    Never,
    KnownLayers,
}

/// The cache's note of a commit that has the tree which some layers make.
struct KnownLayers(PathBuf);

impl KnownLayers {
    fn new(store: &Store, layers: &[Layer]) -> Self {
        let digests = String::from_iter(layers.iter().map(|layer| layer.digest.hex()));
        Self(store.path().join(format!("cache/{}.pulled", blake3::hash(digests.as_bytes()))))
    }

    fn find(&self, store: &Store, task: &Task) -> Result<Option<Held>> {
        let noted = fs::read_to_string(&self.0).ok().and_then(|id| id.parse().ok());
        let Some(id) = noted else { return Ok(None) };
        let is_visible = Store::repos_with(store.records(), id)?.iter().any(|repo| task.sees(repo));
        if is_visible { hold_whole(store, id) } else { Ok(None) }
    }

    /// If this fails, the layer is only downloaded again.
    fn note(&self, id: CommitId) {
        let _ = fs::write(&self.0, id.to_string());
    }
}

/// The commit, unless it has lost any of its files.
pub(crate) fn hold_whole(store: &Store, id: CommitId) -> Result<Option<Held>> {
    let Ok(commit) = store.hold(id) else { return Ok(None) };
    Ok((store.thinning(id)?.is_none() && store.is_reusable(&commit)?).then_some(commit))
}

pub(crate) fn import_image(
    store: &Store,
    task: &Task,
    context: &Context,
    (image, blobs): (&Image, &dyn Blobs),
    options: &ImportOptions,
    reuse: Reuse,
) -> Result<Imported> {
    let (repo, branch, given) = (context.repo()?, &context.branch, &options.commit);
    check_repo_name(repo).and(check_ref_name(branch))?;
    if options.must_run_here && !image.platform.runs_here() {
        return Err(ArchiveError::OtherPlatform(image.platform.name()).into());
    }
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
        let known = KnownLayers::new(store, &image.layers[..=at]);
        let found = if reuse == Reuse::KnownLayers { known.find(store, task)? } else { None };
        let layered = match &found {
            Some(commit) => commit.tree.clone(),
            None => parallel::run(|| {
                let reader = TarReader::new(decompressed(layer.open(blobs)?)?, task, true);
                read_layer(&ingest.writer, reader, tree.as_ref())
                    .map_err(|error| layer.explain(blobs, error))
            })?,
        };
        let (mut metadata, mut message) = (given.metadata.clone(), &layer.description);
        metadata.insert("oci.layer".into(), layer.digest.to_string());
        if at + 1 == image.layers.len() {
            metadata.extend(image.config.clone().map(|config| (CONFIG_KEY.into(), config)));
            metadata.extend(options.stamp.clone().map(|stamp| (super::STAMP_KEY.into(), stamp)));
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
        // The writer and the held commit stay, to hold off gc until the commits are logged.
        written.push((commit, known, (ingest, found)));
    }
    let id = written.last().ok_or_else(|| ArchiveError::Image("it has no layers".into()))?.0.id;
    let _room = store.check_quota(task, repo, [id])?;
    store.records().transact(task, context.intent("import", "image"), |transaction| {
        Store::expect_tip(transaction, repo, branch, tip)?;
        start.iter().try_for_each(|start| store.adopt(transaction, repo, start.id))?;
        for (commit, ..) in &written {
            commit.enrol(transaction, repo, Role::Normal)?;
        }
        store.admit(transaction, repo)?;
        store.set_ref(transaction, repo, RefKind::Branch, branch, id)?;
        push_undo(transaction)
    })?;
    if reuse == Reuse::KnownLayers {
        written.iter().for_each(|(commit, known, _)| known.note(commit.id));
    }
    Ok(Imported {
        format: Format::Image,
        branch: branch.clone(),
        id,
        commits: written.len() as u64,
    })
}
