//! `import`.

use std::fs::File;
use std::io::{Read, Seek};

use sbx_store::history::{Context, Held, RefKind};
use sbx_store::objects::CommitId;
use sbx_store::{Error, Result, Store, Task};
use sbx_work::verbs;
use sbx_work::verbs::CommitOptions;

use super::image::Image;
use super::image_commits::{Reuse, hold_whole, import_image};
use super::image_files::{ImageFiles, Section};
use super::tar_source::Form;
use super::{ArchiveError, Format, TarSource};
use crate::remote;
use crate::remote::bundle;

/// The metadata that tells which version of its origin an image was read from.
pub(super) const STAMP_KEY: &str = "image.origin";

#[derive(Default)]
pub struct ImportOptions {
    /// Told from the contents by default, except that a layer looks like any tar.
    pub format: Option<Format>,
    /// What a layer is laid over; the new commit's parent by default.
    pub base: Option<Held>,
    /// Which image of several: a name, a digest or a platform.
    pub image: Option<String>,
    /// Whether the caller named the branch. A bundle's own name counts otherwise.
    pub branch_is_named: bool,
    /// Refuse what is no root filesystem for this host's processor.
    pub must_run_here: bool,
    /// Recorded in the last commit, so that the same input is recognised unread.
    pub stamp: Option<String>,
    /// For an encrypted bundle.
    pub key: Option<remote::Key>,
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
    let stated = options.format.or(options.base.as_ref().map(|_| Format::OciLayer));
    let mut images = None;
    let format = match stated {
        Some(format) => format,
        None if starts_as_bundle(&file) => Format::Bundle,
        None if options.image.is_some() => Format::Image,
        None => {
            images = ImageFiles::open(store, task, &file, false)?;
            if images.is_some() { Format::Image } else { Format::Tar }
        }
    };
    let as_image = |file: &File, opened: Option<ImageFiles>| {
        options.check(Format::Image)?;
        let files =
            opened.map_or_else(|| ImageFiles::open(store, task, file, true), |it| Ok(Some(it)))?;
        let files = files
            .ok_or_else(|| ArchiveError::Image("it has no index.json or manifest.json".into()))?;
        let image = Image::in_files(&files, options.image.as_deref())?;
        import_image(store, task, context, (&image, &files), &options, Reuse::Never)
    };
    if format == Format::Image {
        return as_image(&file, images);
    }
    options.check(format)?;
    file.rewind().map_err(ArchiveError::Read)?;
    let form = match (format, &options.base) {
        (Format::Bundle, _) => {
            let branch = options.branch_is_named.then_some(context.branch.as_str());
            let (branch, id, commits) =
                remote::read_bundle(store, task, context, branch, file, options.key.as_ref())?;
            return Ok(Imported { format, branch, id, commits });
        }
        (Format::OciLayer, base) => {
            base.iter().try_for_each(|base| sbx_work::capture::check_base(store, base))?;
            Form::Layer(base.clone())
        }
        _ if stated.is_none() => Form::TreeUnlessImage,
        _ => Form::Tree,
    };
    let mut commit = CommitOptions { command: Some("import"), ..options.commit.clone() };
    commit.metadata.extend(options.stamp.clone().map(|stamp| (STAMP_KEY.into(), stamp)));
    match verbs::commit_to_branch(store, task, context, &commit, &mut TarSource::of(&file, form)) {
        Err(error) if matches!(error.fault(), Some(ArchiveError::IsImage)) => as_image(&file, None),
        committed => committed.map(|committed| Imported {
            format,
            branch: context.branch.clone(),
            id: committed.id,
            commits: committed.created.into(),
        }),
    }
}

/// The tip of the context's branch, if it is whole and was imported with a stamp that `fits`.
pub(crate) fn stamped_tip(
    store: &Store,
    context: &Context,
    fits: impl FnOnce(&str) -> bool,
) -> Result<Option<Held>> {
    let tip = store.read_ref(context.repo()?, RefKind::Branch, &context.branch)?;
    let tip = tip.map_or(Ok(None), |id| hold_whole(store, id))?;
    Ok(tip.filter(|tip| tip.metadata.get(STAMP_KEY).is_some_and(|stamp| fits(stamp))))
}

impl ImportOptions {
    /// Whether the caller has anything to say of the new commits.
    pub(crate) fn describes(&self) -> bool {
        let CommitOptions { message, author, metadata, parent, .. } = &self.commit;
        !message.is_empty() || author.is_some() || !metadata.is_empty() || parent.is_some()
    }

    pub(crate) fn check(&self, format: Format) -> Result<()> {
        let (option, reason) = match format {
            _ if self.format.is_some_and(|stated| stated != format) => {
                ("format", "a registry holds only images")
            }
            _ if self.base.is_some() && format != Format::OciLayer => {
                ("base", "only an OCI layer is laid over one")
            }
            _ if self.image.is_some() && format != Format::Image => {
                ("image", "this is no image layout or docker save archive")
            }
            _ if self.key.is_some() && format != Format::Bundle => ("key", "this is no bundle"),
            Format::Bundle if self.must_run_here => {
                ("image", "this is a bundle; take it in with `sbx import`, and name its commit")
            }
            Format::Bundle if self.describes() => {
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
