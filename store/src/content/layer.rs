//! An overlay's merged tree: a layer, stored as it lies on disk, applied to the tree below it.

use std::fmt;

use bstr::{BString, ByteSlice};
use parking_lot::Mutex;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::{dir, links, path};
use crate::objects::{Blob, Body, Device, DirId, Entry, Meta, Tree, check_name};
use crate::storage::Writer;
use crate::{Error, ErrorKind, Fault, Result, parallel};

const WHITEOUT_PREFIX: &[u8] = b".wh.";
const OPAQUE_MARKER: &[u8] = b".wh..wh..opq";
const STAT_OVERRIDES: [&[u8]; 3] = [
    b"user.containers.override_stat",
    b"user.fuseoverlayfs.override_stat",
    b"security.fuseoverlayfs.override_stat",
];

/// How a layer marks deletions and opaque directories. It comes from the mount or the user, never
/// from the contents: one dialect's markers are plain data in another.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Dialect {
    #[default]
    Kernel,
    Userxattr,
    FuseOverlayfs,
    Oci,
}

impl fmt::Display for Dialect {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(match self {
            Self::Kernel => "kernel",
            Self::Userxattr => "userxattr",
            Self::FuseOverlayfs => "fuse-overlayfs",
            Self::Oci => "oci",
        })
    }
}

impl Dialect {
    /// What the names of its own xattrs start with.
    pub fn prefixes(self) -> &'static [&'static [u8]] {
        match self {
            Self::Kernel => &[b"trusted.overlay."],
            Self::Userxattr => &[b"user.overlay."],
            Self::FuseOverlayfs => &[
                b"trusted.overlay.",
                b"user.overlay.",
                b"user.fuseoverlayfs.",
                b"security.fuseoverlayfs.",
            ],
            Self::Oci => &[],
        }
    }

    /// Whether the entry's name or one of its xattrs means something in this dialect.
    pub fn marks(self, entry: &Entry) -> bool {
        (self.has_marker_files() && entry.name.starts_with(WHITEOUT_PREFIX))
            || self.visible(&entry.meta) != entry.meta
    }

    fn has_marker_files(self) -> bool {
        matches!(self, Self::FuseOverlayfs | Self::Oci)
    }

    /// The value of one of its own xattrs, such as `opaque`.
    pub fn marker<'a>(self, meta: &'a Meta, name: &str) -> Option<&'a [u8]> {
        let is_marker = |key: &[u8]| {
            self.prefixes().iter().any(|prefix| key.strip_prefix(*prefix) == Some(name.as_bytes()))
        };
        meta.xattrs.iter().find(|(key, _)| is_marker(key)).map(|(_, value)| value.as_slice())
    }

    fn is_whiteout(self, entry: &Entry) -> bool {
        match entry.body {
            Body::CharDevice(device) => self != Self::Oci && device == Device::default(),
            Body::File(content) => {
                content.size() == 0 && self.marker(&entry.meta, "whiteout").is_some()
            }
            _ => false,
        }
    }

    /// `meta` as the mount shows it.
    pub fn visible(self, meta: &Meta) -> Meta {
        let mut shown = Meta { xattrs: Vec::new(), ..*meta };
        for (key, value) in &meta.xattrs {
            let prefix = self.prefixes().iter().find(|prefix| key.starts_with(prefix));
            let name = if self == Self::FuseOverlayfs && STAT_OVERRIDES.contains(&key.as_slice()) {
                if let Some(stat) = parse_override(value) {
                    (shown.uid, shown.gid, shown.mode) = stat;
                }
                None
            } else if let Some(prefix) = prefix {
                key[prefix.len()..]
                    .strip_prefix(b"overlay.")
                    .map(|escaped| [prefix, escaped].concat())
            } else {
                let wrapped = key.strip_prefix(b"user.containers.override_");
                Some(wrapped.filter(|_| self == Self::FuseOverlayfs).unwrap_or(key).to_vec())
            };
            shown.xattrs.extend(name.map(|name| (name.into(), value.clone())));
        }
        // An ACL starts with the owner's rights, which are those of the mode.
        let acl = shown.xattrs.iter_mut().find(|(name, _)| name == "system.posix_acl_access");
        if let Some([_, _, _, _, 1, 0, rights, ..]) = acl.map(|(_, acl)| acl.as_mut_slice())
            && shown.mode != meta.mode
        {
            *rights = (shown.mode >> 6 & 7) as u8;
        }
        shown.sort_xattrs();
        shown
    }
}

/// `uid:gid:octal-mode`, perhaps with more fields.
fn parse_override(value: &[u8]) -> Option<(u32, u32, u32)> {
    let mut fields = value.to_str().ok()?.trim_end_matches('\0').split(':');
    let (uid, gid) = (fields.next()?.parse().ok()?, fields.next()?.parse().ok()?);
    Some((uid, gid, u32::from_str_radix(fields.next()?, 8).ok()? & 0o7777))
}

#[derive(Debug, thiserror::Error)]
#[error(
    "{path:?} in the layer takes its contents from {origin:?}, which the layers below do not have"
)]
struct Unresolved {
    path: BString,
    origin: BString,
}

impl Fault for Unresolved {
    fn kind(&self) -> ErrorKind {
        ErrorKind::Failed
    }

    fn hint(&self) -> Option<String> {
        Some(
            "give every --lower that the overlay was mounted on, top first, or the right --base"
                .into(),
        )
    }
}

/// The tree that an overlay of `layer` on `base` shows. Only the layer is walked.
pub fn apply_layer(
    writer: &Writer,
    base: Option<&Tree>,
    layer: &Tree,
    dialect: Dialect,
) -> Result<Tree> {
    let merger = Merger { writer, base, dialect, moves: Mutex::default() };
    parallel::run(|| {
        let below = base.map(|base| (BString::default(), base.root));
        let root = merger.dir(b"", layer.root, below, 0)?;
        let tree = Tree { meta: dialect.visible(&layer.meta), root, links: Blob::default() };
        let mut groups = links::regroup(writer, &tree, links::load(writer, layer)?)?;
        if let Some(base) = base {
            groups.extend(merger.surviving_links(base, layer, &tree)?);
        }
        Ok(Tree { links: links::write(writer, groups)?, ..tree })
    })
}

struct Merger<'a> {
    writer: &'a Writer<'a>,
    base: Option<&'a Tree>,
    dialect: Dialect,
    /// Renamed directories: the path below, and the merged path.
    moves: Mutex<Vec<(BString, BString)>>,
}

impl Merger<'_> {
    /// `below` is the directory of the base that shows through, with its path there.
    fn dir(
        &self,
        path: &[u8],
        layer: DirId,
        below: Option<(BString, DirId)>,
        depth: usize,
    ) -> Result<DirId> {
        path::check_depth(depth)?;
        self.writer.task().check()?;
        let mut upper = dir::load(self.writer, layer)?;
        let markers: Vec<_> = upper
            .extract_if(.., |entry| {
                self.dialect.has_marker_files() && entry.name.starts_with(WHITEOUT_PREFIX)
            })
            .collect();
        let (below_path, below) =
            below.filter(|_| dir::named(&markers, OPAQUE_MARKER).is_none()).unzip();
        let mut lower = dir::load(self.writer, below)?;
        if !markers.is_empty() {
            lower.retain(|entry| {
                dir::named(&markers, &[WHITEOUT_PREFIX, &entry.name].concat()).is_none()
            });
        }
        let place =
            Place { path, below_path: below_path.unwrap_or_default(), lower: &lower, depth };
        let pairs: Vec<_> = dir::pair(&lower, &upper).collect();
        let entries = pairs.into_par_iter().filter_map(|pair| match pair {
            (_, Some(upper)) if self.dialect.is_whiteout(upper) => None,
            (_, Some(upper)) => Some(self.entry(&place, upper)),
            (lower, None) => lower.cloned().map(Ok),
        });
        dir::write(self.writer, &entries.collect::<Result<Vec<_>>>()?, below)
    }

    fn entry(&self, place: &Place, upper: &Entry) -> Result<Entry> {
        let marker = |name| self.dialect.marker(&upper.meta, name);
        let path = || path::join(place.path, &upper.name);
        let body = match upper.body {
            Body::Dir(layer) if marker("opaque") == Some(b"y") => {
                Body::Dir(self.dir(&path(), layer, None, place.depth + 1)?)
            }
            Body::Dir(layer) => {
                let (origin, found) = self.origin(place, upper)?;
                let below = found.and_then(|entry| entry.dir());
                if marker("redirect").is_some() {
                    if below.is_none() {
                        return Err(Unresolved { path: path(), origin }.into());
                    }
                    self.moves.lock().push((origin.clone(), path()));
                }
                Body::Dir(self.dir(
                    &path(),
                    layer,
                    below.map(|dir| (origin, dir)),
                    place.depth + 1,
                )?)
            }
            Body::File(_) if marker("metacopy").is_some() => {
                let (origin, found) = self.origin(place, upper)?;
                let content = found
                    .and_then(|entry| entry.content())
                    .filter(|content| content.size() == upper.size());
                Body::File(content.ok_or_else(|| Error::from(Unresolved { path: path(), origin }))?)
            }
            _ => upper.body.clone(),
        };
        Ok(Entry { name: upper.name.clone(), meta: self.dialect.visible(&upper.meta), body })
    }

    /// Where `upper`'s counterpart lies in the base, and the entry there.
    fn origin(&self, place: &Place, upper: &Entry) -> Result<(BString, Option<Entry>)> {
        let name = self.dialect.marker(&upper.meta, "redirect").unwrap_or(&upper.name);
        Ok(match (name.strip_prefix(b"/"), self.base) {
            (Some(path), Some(base)) if !path.is_empty() && path.split_str("/").all(check_name) => {
                (path.into(), dir::lookup(self.writer, base, path)?)
            }
            (Some(_), _) => (name.into(), None),
            (None, _) => {
                (path::join(&place.below_path, name), dir::named(place.lower, name).cloned())
            }
        })
    }

    /// The base's hard links that the layer has neither hidden nor broken by copying up.
    fn surviving_links(
        &self,
        base: &Tree,
        layer: &Tree,
        merged: &Tree,
    ) -> Result<Vec<links::Group>> {
        let moves = self.moves.lock().clone();
        let surviving = |group: &links::Group| {
            let mut kept = Vec::new();
            for old in group {
                let moved = moves.iter().filter_map(|(from, to)| {
                    Some((from.len(), path::join(to, path::below(from, old)?)))
                });
                let path = moved.max().map_or_else(|| old.clone(), |(_, path)| path);
                let origins = moves.iter().filter_map(|(from, to)| {
                    Some((to.len(), path::join(from, path::below(to, &path)?)))
                });
                // Another directory has taken its directory's place.
                if origins.max().is_some_and(|(_, origin)| origin != *old) {
                    continue;
                }
                let top = path::names(&path).next().unwrap_or_default();
                let untouched = !self.dialect.has_marker_files()
                    && dir::find(self.writer, layer.root, top)?.is_none();
                if untouched
                    || (dir::lookup(self.writer, layer, &path)?.is_none()
                        && dir::lookup(self.writer, merged, &path)?.is_some())
                {
                    kept.push(path);
                }
            }
            Ok(kept)
        };
        links::load(self.writer, base)?.par_iter().map(surviving).collect()
    }
}

/// The directory being merged.
struct Place<'a> {
    path: &'a [u8],
    below_path: BString,
    lower: &'a [Entry],
    depth: usize,
}
