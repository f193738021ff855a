//! A tar stream as a tree: alone, or as an OCI layer over another tree. Nothing touches the host.

use std::collections::{BTreeMap, HashMap};
use std::io::Read;

use bstr::BString;
use sbx_store::content::{TreeEditor, blob, dir, links, path};
use sbx_store::history::Held;
use sbx_store::objects::{Body, Content, Meta, Tree};
use sbx_store::storage::Writer;
use sbx_store::{Error, Result};
use sbx_work::capture::{Capture, Captured, Goal};

use super::ArchiveError;
use super::compression::decompressed;
use super::image_files::LAYOUT_PARTS;
use super::tar_reader::{TarReader, What};

pub(super) const WHITEOUT_PREFIX: &[u8] = b".wh.";
const OPAQUE_MARKER: &[u8] = b".wh..wh..opq";
const MAX_MEMBERS: usize = 20_000_000;
/// The kernel's own limit.
const MAX_SYMLINKS: usize = 40;

/// Plain, gzip or zstd.
pub struct TarSource<R> {
    input: R,
    form: Form,
}

pub(super) enum Form {
    Tree,
    /// Fails with [`ArchiveError::IsImage`] on an OCI layout.
    TreeUnlessImage,
    /// An OCI layer, with whiteouts, over this commit or else over the new commit's parent.
    Layer(Option<Held>),
}

impl<R: Read + Send> TarSource<R> {
    /// The archive is the whole tree.
    pub fn new(input: R) -> Self {
        Self::of(input, Form::Tree)
    }

    pub(super) fn of(input: R, form: Form) -> Self {
        Self { input, form }
    }
}

impl<R: Read + Send> Capture for TarSource<R> {
    fn capture(&mut self, writer: &Writer, goal: &Goal) -> Result<Captured> {
        let parent = goal.parent.as_ref().map(|parent| &parent.tree);
        let previous = parent.filter(|_| goal.reusable);
        writer.task().begin("reading", 0);
        let reader = TarReader::new(decompressed(&mut self.input)?, writer.task(), false);
        let tree = match (&self.form, &goal.parent) {
            (Form::Tree | Form::TreeUnlessImage, _) => Assembly::new(writer, None, false)?
                .build(store_files(writer, reader, previous, false)?),
            (Form::Layer(Some(base)), _) => read_layer(writer, reader, Some(&base.tree)),
            (Form::Layer(None), Some(parent)) if !goal.reusable => Err(lacks_data(parent)),
            (Form::Layer(None), _) => read_layer(writer, reader, parent),
        }?;
        if matches!(self.form, Form::TreeUnlessImage) && is_layout(writer, &tree)? {
            return Err(ArchiveError::IsImage.into());
        }
        Ok(tree.into())
    }
}

fn is_layout(writer: &Writer, tree: &Tree) -> Result<bool> {
    LAYOUT_PARTS.iter().try_fold(true, |so_far, part| {
        Ok(so_far && dir::lookup(writer, tree, part.as_bytes())?.is_some())
    })
}

fn lacks_data(base: &Held) -> Error {
    Error::DamagedObject { id: base.id.0, reason: "it lacks data, so nothing can be laid over it" }
}

pub(super) fn read_layer(writer: &Writer, reader: TarReader, base: Option<&Tree>) -> Result<Tree> {
    Assembly::new(writer, base, true)?.build(store_files(writer, reader, base, true)?)
}

struct Item {
    path: BString,
    meta: Meta,
    what: Stored,
}

enum Stored {
    Dir,
    HardLink(BString),
    Body(Body),
}

/// Image builders do write absolute names, and mean the image's root.
fn inside_path(spelled: &[u8], is_layer: bool) -> Result<BString> {
    if spelled.starts_with(b"/") && !is_layer {
        return Err(ArchiveError::entry(spelled, "its path is absolute"));
    }
    if path::names(spelled).any(|name| name == b"..") {
        return Err(ArchiveError::entry(spelled, "its path has `..` in it"));
    }
    if spelled.contains(&0) {
        return Err(ArchiveError::entry(spelled, "its path holds a NUL byte"));
    }
    path::normalize(spelled)
}

fn store_files(
    writer: &Writer,
    mut reader: TarReader,
    previous: Option<&Tree>,
    is_layer: bool,
) -> Result<Vec<Item>> {
    let mut items = Vec::new();
    while let Some(member) = reader.next()? {
        if items.len() == MAX_MEMBERS {
            return Err(Error::limit("the number of entries in an archive", MAX_MEMBERS));
        }
        let path = inside_path(&member.path, is_layer)?;
        let what = match member.what {
            What::Dir => Stored::Dir,
            _ if path.is_empty() => {
                return Err(ArchiveError::entry(&member.path, "the root must be a directory"));
            }
            What::HardLink(target) => Stored::HardLink(inside_path(&target, is_layer)?),
            What::Special(body) => Stored::Body(body),
            What::File { size, extents } => {
                let before = previous.and_then(|tree| dir::lookup(writer, tree, &path).ok()?);
                let like = before.and_then(|entry| entry.content());
                let blob = blob::write(writer, &reader.data(size, extents), like)?;
                Stored::Body(Body::File(Content::Blob(blob)))
            }
        };
        writer.task().advance(0, 1)?;
        items.push(Item { path, meta: member.meta, what });
    }
    Ok(items)
}

struct Assembly<'a> {
    writer: &'a Writer<'a>,
    base: Option<&'a Tree>,
    editor: TreeEditor<'a>,
    is_layer: bool,
    /// Paths that are or were hard links, each with a number that its partners share.
    inodes: HashMap<BString, usize>,
    next_inode: usize,
}

impl<'a> Assembly<'a> {
    fn new(writer: &'a Writer<'a>, base: Option<&'a Tree>, is_layer: bool) -> Result<Self> {
        let groups = base.map_or(Ok(Vec::new()), |base| links::load(writer, base))?;
        let next_inode = groups.len();
        let numbered = groups.into_iter().enumerate();
        let inodes = numbered.flat_map(|(at, group)| group.into_iter().map(move |path| (path, at)));
        let editor = TreeEditor::new(writer, base)?;
        Ok(Self { writer, base, editor, is_layer, inodes: inodes.collect(), next_inode })
    }

    fn build(mut self, items: Vec<Item>) -> Result<Tree> {
        // A whiteout hides only what lies below, wherever in the layer it comes.
        let (whiteouts, items): (Vec<_>, Vec<_>) = items.into_iter().partition(|item| {
            self.is_layer && path::names(&item.path).any(|name| name.starts_with(WHITEOUT_PREFIX))
        });
        // A symlink that the layer turns into a directory leads its whiteouts nowhere.
        for item in
            items.iter().filter(|item| !whiteouts.is_empty() && matches!(item.what, Stored::Dir))
        {
            if let Some((_, Body::Symlink(_))) = self.editor.file(&item.path)? {
                self.editor.remove(&item.path)?;
            }
        }
        whiteouts.iter().try_for_each(|whiteout| self.hide(&whiteout.path))?;
        items.into_iter().try_for_each(|item| self.add(item))?;
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for (path, inode) in self.inodes {
            groups.entry(inode).or_default().push(path);
        }
        groups.into_values().for_each(|group| self.editor.link(group));
        self.editor.finish()
    }

    fn hide(&mut self, whiteout: &[u8]) -> Result<()> {
        // Under something that is no directory below, there is nothing to hide.
        let whiteout = match self.place(whiteout) {
            Err(error) if error.fault::<ArchiveError>().is_some() => return Ok(()),
            placed => placed?,
        };
        let (parent, name) = path::split(&whiteout);
        let (Some(base), Some(hidden)) = (self.base, name.strip_prefix(WHITEOUT_PREFIX)) else {
            return Ok(());
        };
        if name != OPAQUE_MARKER {
            return self.editor.remove(&path::join(parent, hidden));
        }
        let below = dir::lookup(self.writer, base, parent)?.and_then(|entry| entry.dir());
        let entries = dir::load(self.writer, below)?;
        entries.iter().try_for_each(|entry| self.editor.remove(&path::join(parent, &entry.name)))
    }

    fn add(&mut self, item: Item) -> Result<()> {
        self.writer.task().check()?;
        let path = self.place(&item.path)?;
        let (meta, body, inode) = match item.what {
            Stored::Dir => return self.editor.set_dir(&path, item.meta),
            Stored::Body(body) => {
                let inode = self.inodes.contains_key(&path).then(|| self.new_inode());
                (item.meta, body, inode)
            }
            Stored::HardLink(target) => {
                let target = self.place(&target)?;
                let (meta, body) = self.editor.file(&target)?.ok_or_else(|| {
                    let reason =
                        format!("it is a hard link to {target:?}, which is no earlier file");
                    ArchiveError::entry(&item.path, reason)
                })?;
                let unused = self.new_inode();
                (meta, body, Some(*self.inodes.entry(target).or_insert(unused)))
            }
        };
        self.inodes.extend(inode.map(|inode| (path.clone(), inode)));
        self.editor.set(&path, meta, body)
    }

    fn new_inode(&mut self) -> usize {
        self.next_inode += 1;
        self.next_inode
    }

    /// Where `wanted` goes. A layer follows symlinks among its parents, inside the tree, as
    /// container runtimes do; a plain archive may not.
    fn place(&mut self, wanted: &[u8]) -> Result<BString> {
        let (parent, name) = path::split(wanted);
        let symlinks = if self.is_layer { MAX_SYMLINKS } else { 0 };
        let reason = match self.editor.resolve_dir(parent, symlinks)? {
            Ok(dir) => return Ok(path::join(&dir, name)),
            Err((at, Body::Symlink(_))) => format!("it leads through the symlink {at:?}"),
            Err((at, _)) => format!("{at:?} is not a directory"),
        };
        Err(ArchiveError::entry(wanted, reason))
    }
}
