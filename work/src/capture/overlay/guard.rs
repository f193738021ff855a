//! Refusing an upper that would be misread.
//!
//! A sandbox can write any dialect's markers as plain data, so contents never choose a dialect.
//! They only tell that the one at hand is in doubt.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use bstr::BString;
use sbx_store::content::{Dialect, diff, links};
use sbx_store::objects::Tree;
use sbx_store::storage::Objects;
use sbx_store::{ErrorKind, Fault, Result};

#[derive(Debug, thiserror::Error)]
enum Misread {
    #[error("the upper {} was mounted in the dialect {found}, not {stated}", upper.display())]
    OtherDialect { upper: PathBuf, found: Dialect, stated: Dialect },
    #[error("{path:?} in the layers is a marker in the dialect {found}, and plain data in {used}")]
    Marker { path: BString, found: Dialect, used: Dialect },
    #[error(
        "the upper was mounted with index=on, so writes to the hard link {0:?} may lie outside it"
    )]
    Indexed(BString),
}

impl Fault for Misread {
    fn kind(&self) -> ErrorKind {
        ErrorKind::Refused
    }

    fn hint(&self) -> Option<String> {
        Some(match self {
            Self::OtherDialect { found, .. } => format!("pass --dialect {found}"),
            Self::Marker { found, .. } => {
                format!("say how it was mounted with --dialect, such as --dialect {found}")
            }
            Self::Indexed(_) => {
                "commit the mounted view with --dir, or mount with index=off".into()
            }
        })
    }
}

pub(super) struct Guard {
    pub dialect: Dialect,
    /// Neither the user nor the kernel has told the dialect.
    is_assumed: bool,
    is_indexed: bool,
}

impl Guard {
    pub fn new(upper: &Path, stated: Option<Dialect>, mounted: Option<Dialect>) -> Result<Self> {
        // The kernel keeps notes of its own on an upper's root, and they outlast the mount.
        let has_note = |dialect: Dialect, name: &str| {
            let mut keys =
                dialect.prefixes().iter().map(|prefix| [prefix, name.as_bytes()].concat());
            keys.any(|key| rustix::fs::getxattr(upper, &key[..], &mut [0; 0]).is_ok())
        };
        let is_noted =
            |dialect: &Dialect| ["uuid", "impure"].iter().any(|it| has_note(*dialect, it));
        let evident = match mounted {
            Some(dialect) => vec![dialect],
            None => [Dialect::Kernel, Dialect::Userxattr].into_iter().filter(is_noted).collect(),
        };
        let dialect = stated.or(evident.first().copied()).unwrap_or_default();
        // fuse-overlayfs reads the kernel's markers too, and may have mounted the upper since.
        if let Some(&found) = evident.first()
            && !evident.contains(&dialect)
            && dialect != Dialect::FuseOverlayfs
        {
            return Err(
                Misread::OtherDialect { upper: upper.into(), found, stated: dialect }.into()
            );
        }
        let is_assumed = stated.is_none() && evident.is_empty();
        Ok(Self { dialect, is_assumed, is_indexed: has_note(dialect, "origin") })
    }

    /// Looks for markers that have come through as data, in what `merged` adds to `base`.
    pub fn check_markers(
        &self,
        objects: &dyn Objects,
        base: Option<&Tree>,
        merged: &Tree,
    ) -> Result<()> {
        if !self.is_assumed {
            return Ok(());
        }
        for change in diff::trees(objects, base, merged, &[])? {
            let marks = |dialect: &Dialect| change.new.as_ref().is_some_and(|it| dialect.marks(it));
            let others = [Dialect::Userxattr, Dialect::Oci, Dialect::FuseOverlayfs];
            if let Some(found) = others.into_iter().find(marks) {
                return Err(Misread::Marker { path: change.path, found, used: self.dialect }.into());
            }
        }
        Ok(())
    }

    /// With an index, a write through one name of a hard link shows under the others, which the
    /// upper does not list. It is whole as long as no such link was touched.
    pub fn check_links(&self, objects: &dyn Objects, base: &Tree, merged: &Tree) -> Result<()> {
        if !self.is_indexed {
            return Ok(());
        }
        let kept: HashSet<_> = links::load(objects, merged)?.into_iter().collect();
        let touched = links::load(objects, base)?.into_iter().find(|group| !kept.contains(group));
        touched
            .into_iter()
            .flatten()
            .next()
            .map_or(Ok(()), |path| Err(Misread::Indexed(path).into()))
    }
}
