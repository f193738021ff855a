//! Reaching every object that a tree needs, and every commit before another.

use foldhash::HashSet;
use rayon::prelude::*;

use super::dir::{self, Part};
use super::{PAGE, blob, image, path};
use crate::objects::{
    Blob, Body, Commit, CommitId, Content, Data, DirId, Kind, NodeId, ObjectId, Tree,
};
use crate::storage::Objects;
use crate::storage::frame::{self, ShortId};
use crate::{Result, Task, parallel};

/// An object, with what it takes to read its children.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Link {
    Dir(DirId),
    FileNode { id: NodeId, len: u64 },
    ImageNode { id: NodeId, level: u32 },
    Chunk(ObjectId),
}

impl Link {
    pub fn roots(tree: &Tree) -> impl Iterator<Item = Self> + use<> {
        std::iter::once(Self::Dir(tree.root)).chain(Self::of_blob(tree.links))
    }

    /// Those of its tree, and its attachments.
    pub fn of_commit(commit: &Commit) -> impl Iterator<Item = Self> + use<> {
        Self::roots(&commit.tree).chain(commit.attachments.map(Self::Dir))
    }

    pub fn of_body(body: &Body) -> Option<Self> {
        match *body {
            Body::Dir(dir) => Some(Self::Dir(dir)),
            Body::File(Content::Blob(blob)) => Self::of_blob(blob),
            Body::File(Content::Image(image)) => {
                image.root.map(|id| Self::ImageNode { id, level: image::root_level(image.len) })
            }
            _ => None,
        }
    }

    fn of_blob(blob: Blob) -> Option<Self> {
        match blob.data {
            Data::Zeros => None,
            Data::Chunk(chunk) => Some(Self::Chunk(chunk.0)),
            Data::Node(id) => Some(Self::FileNode { id, len: blob.len }),
        }
    }

    pub fn object(self) -> (ObjectId, Kind) {
        match self {
            Self::Dir(id) => (id.0, Kind::Dir),
            Self::FileNode { id, .. } => (id.0, Kind::FileNode),
            Self::ImageNode { id, .. } => (id.0, Kind::ImageNode),
            Self::Chunk(id) => (id, Kind::Chunk),
        }
    }

    pub fn short_id(self) -> ShortId {
        frame::short(self.object().0)
    }

    pub fn is_chunk(self) -> bool {
        matches!(self, Self::Chunk(_))
    }

    /// The objects that this one names, in order. A chunk is not read.
    pub fn children(self, objects: &dyn Objects) -> Result<Vec<Self>> {
        Ok(self.spans(objects)?.into_iter().filter_map(|(link, _)| link).collect())
    }

    /// The same, each with the bytes of file that it stands for. `None` is all zeros.
    pub(crate) fn spans(self, objects: &dyn Objects) -> Result<Vec<(Option<Self>, u64)>> {
        Ok(match self {
            Self::Chunk(_) => Vec::new(),
            Self::Dir(id) => match dir::load_part(objects, id)? {
                Part::Entries(entries) => entries
                    .iter()
                    .map(|entry| {
                        (Self::of_body(&entry.body), entry.content().map_or(0, |it| it.size()))
                    })
                    .collect(),
                Part::Children(_, parts) => {
                    parts.into_iter().map(|(_, id)| (Some(Self::Dir(id)), 0)).collect()
                }
            },
            Self::FileNode { id, len } => {
                let spans = blob::load_node(objects, id, len)?.into_iter();
                spans.map(|span| (Self::of_blob(span), span.len)).collect()
            }
            Self::ImageNode { id, level } => {
                let child = |id| match level.checked_sub(1) {
                    Some(level) => Self::ImageNode { id: NodeId(id), level },
                    None => Self::Chunk(id),
                };
                let len = PAGE.saturating_mul(image::child_pages(level));
                let children = image::load_node(objects, Some(id.0))?.into_iter().flatten();
                children.map(|id| (Some(child(id)), len)).collect()
            }
        })
    }
}

/// Offers each object under `roots` to `enter`, parents first and on all cores, and goes below
/// those for which it says `true`.
pub fn walk(
    objects: &dyn Objects,
    roots: impl IntoIterator<Item = Link>,
    enter: &(dyn Fn(Link) -> Result<bool> + Sync),
) -> Result<()> {
    fn descend(
        objects: &dyn Objects,
        links: Vec<Link>,
        depth: usize,
        enter: &(dyn Fn(Link) -> Result<bool> + Sync),
    ) -> Result<()> {
        // A directory may take a few levels of parts, and a file some of nodes.
        path::check_depth(depth / 2)?;
        let visit = |link: &Link| match enter(*link)? {
            true if !link.is_chunk() => descend(objects, link.children(objects)?, depth + 1, enter),
            _ => Ok(()),
        };
        if links.iter().all(|link| link.is_chunk()) {
            links.iter().try_for_each(visit)
        } else {
            links.par_iter().try_for_each(visit)
        }
    }
    let roots = roots.into_iter().collect();
    parallel::run(|| descend(objects, roots, 0, enter))
}

/// A walk that goes a level at a time, so that each can be fetched in bulk, or compared.
pub struct Levels<'a> {
    pub task: &'a Task,
    pub objects: &'a dyn Objects,
    /// Told of the objects that are about to be read.
    pub prefetch: &'a dyn Fn(Vec<ShortId>) -> Result<()>,
    /// Trees whose objects need no visit, and where to read them. Only those that lie at the same
    /// depth are noticed, so that the cost follows the difference.
    pub known: Option<(&'a dyn Objects, Vec<Link>)>,
}

impl<'a> Levels<'a> {
    pub fn new(task: &'a Task, objects: &'a dyn Objects) -> Self {
        Self { task, objects, prefetch: &|_| Ok(()), known: None }
    }

    /// Offers each object under `roots` once, and goes below those for which `enter` says `true`.
    pub fn walk(self, roots: Vec<Link>, mut enter: impl FnMut(Link) -> Result<bool>) -> Result<()> {
        self.walk_spans(roots, |link, _| enter(link))
    }

    /// The same, with the bytes of file that each stands for.
    pub(crate) fn walk_spans(
        self,
        roots: Vec<Link>,
        mut enter: impl FnMut(Link, u64) -> Result<bool>,
    ) -> Result<()> {
        let (known_objects, known) = self.known.unwrap_or((self.objects, Vec::new()));
        let (mut known, mut seen) = (HashSet::from_iter(known), HashSet::default());
        let mut level = vec![Vec::from_iter(roots.into_iter().map(|link| (Some(link), 0)))];
        for depth in 0.. {
            path::check_depth(depth / 2)?;
            let mut entered = Vec::new();
            for (link, len) in
                level.into_iter().flatten().filter_map(|(link, len)| Some((link?, len)))
            {
                self.task.check()?;
                if seen.insert(link)
                    && !known.remove(&link)
                    && enter(link, len)?
                    && !link.is_chunk()
                {
                    entered.push(link);
                }
            }
            if entered.is_empty() {
                break;
            }
            (self.prefetch)(entered.iter().map(|link| link.short_id()).collect())?;
            level =
                entered.par_iter().map(|link| link.spans(self.objects)).collect::<Result<_>>()?;
            known = known
                .into_par_iter()
                .flat_map_iter(|link| link.children(known_objects).unwrap_or_default())
                .collect();
        }
        Ok(())
    }
}

/// Adds `tips` and their ancestors to `seen`, and offers each that is new to `enter`, which says
/// the parents to go on to.
pub fn ancestry(
    task: &Task,
    seen: &mut std::collections::HashSet<CommitId>,
    tips: impl IntoIterator<Item = CommitId>,
    mut enter: impl FnMut(CommitId) -> Result<Vec<CommitId>>,
) -> Result<()> {
    let mut ahead = Vec::from_iter(tips);
    while let Some(id) = ahead.pop() {
        task.check()?;
        if seen.insert(id) {
            ahead.extend(enter(id)?);
        }
    }
    Ok(())
}
