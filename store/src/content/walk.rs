//! Reaching every object that a tree needs.

use rayon::prelude::*;

use super::dir::{self, Part};
use super::{blob, image, path};
use crate::objects::{Blob, Body, Content, Data, DirId, Kind, NodeId, ObjectId, Tree};
use crate::storage::Objects;
use crate::{Result, parallel};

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

    /// The objects that this one names, in order. A chunk is not read.
    pub fn children(self, objects: &dyn Objects) -> Result<Vec<Self>> {
        Ok(match self {
            Self::Chunk(_) => Vec::new(),
            Self::Dir(id) => match dir::load_part(objects, id)? {
                Part::Entries(entries) => {
                    entries.iter().filter_map(|entry| Self::of_body(&entry.body)).collect()
                }
                Part::Children(_, parts) => {
                    parts.into_iter().map(|(_, id)| Self::Dir(id)).collect()
                }
            },
            Self::FileNode { id, len } => {
                blob::load_node(objects, id, len)?.into_iter().filter_map(Self::of_blob).collect()
            }
            Self::ImageNode { id, level } => {
                let child = |id| match level.checked_sub(1) {
                    Some(level) => Self::ImageNode { id: NodeId(id), level },
                    None => Self::Chunk(id),
                };
                image::load_node(objects, Some(id.0))?.into_iter().flatten().map(child).collect()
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
            true if !matches!(link, Link::Chunk(_)) => {
                descend(objects, link.children(objects)?, depth + 1, enter)
            }
            _ => Ok(()),
        };
        if links.iter().all(|link| matches!(link, Link::Chunk(_))) {
            links.iter().try_for_each(visit)
        } else {
            links.par_iter().try_for_each(visit)
        }
    }
    let roots = roots.into_iter().collect();
    parallel::run(|| descend(objects, roots, 0, enter))
}
