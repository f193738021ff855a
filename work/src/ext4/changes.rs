//! Comparing two trees, disks included.

use bstr::BString;
use sbx_store::Result;
use sbx_store::content::diff::{self, Change};
use sbx_store::content::path;
use sbx_store::objects::{MEMORY, Tree};

use super::view::image_of;
use super::{DiskError, View};

/// Which changed disks a comparison looks into.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Descent {
    /// The new side's pages are not in the store.
    Never,
    /// Those that a path leads into. One that cannot be read counts as changed.
    WhenAsked,
    /// Also those that both trees have. One that cannot be read fails if a path leads into it.
    Always,
}

impl View<'_> {
    /// As [`diff::compare`], with paths that may lead into disks.
    pub(crate) fn changes(
        &self,
        (old, new): (Option<&Tree>, &Tree),
        paths: &[BString],
        mtimes: bool,
        descent: Descent,
    ) -> Result<Vec<Change>> {
        let mut outer = paths.to_vec();
        for tree in old.into_iter().chain([new]) {
            for wanted in paths {
                outer.extend(self.image_on(tree, wanted)?.map(|(at, _)| at.into()));
            }
        }
        let mut changes = Vec::new();
        for change in diff::compare(self.objects, old, new, &outer, mtimes)? {
            let is_selected = paths.is_empty()
                || paths.iter().any(|wanted| path::below(wanted, &change.path).is_some());
            let stands_in =
                self.descend(&change, is_selected, paths, mtimes, descent, &mut changes)?;
            changes.extend((is_selected || stands_in).then_some(change));
        }
        changes.sort_by(|a, b| a.path.cmp(&b.path));
        changes.dedup_by(|a, b| a.path == b.path);
        Ok(changes)
    }

    /// Adds the changes inside a disk. Returns whether the disk's own must stand in for them.
    fn descend(
        &self,
        change: &Change,
        is_selected: bool,
        paths: &[BString],
        mtimes: bool,
        descent: Descent,
        changes: &mut Vec<Change>,
    ) -> Result<bool> {
        let at = &change.path;
        let images = [&change.old, &change.new].map(|entry| entry.as_ref().and_then(image_of));
        if images[0] == images[1] || at == MEMORY {
            return Ok(false);
        }
        let mut inner = Vec::from_iter(paths.iter().filter_map(|wanted| path::below(at, wanted)));
        if is_selected {
            let is_wanted = !inner.is_empty() || images.iter().all(Option::is_some);
            inner = Vec::from_iter((is_wanted && descent == Descent::Always).then_some(&[][..]));
        } else if descent == Descent::Never && !inner.is_empty() {
            self.task.warn(format!("{at}: the files in a disk are compared between commits only"));
            return Ok(true);
        }
        for inner in inner {
            let error = match self.diff_disk(at, images, inner, mtimes) {
                Ok(found) => {
                    changes.extend(found);
                    continue;
                }
                Err(error) => error,
            };
            match error.fault() {
                Some(DiskError::Unknown) if is_selected => {}
                Some(fault) if is_selected || descent == Descent::WhenAsked => {
                    self.task.warn(format!("{at} is compared by pages only: {fault}"));
                }
                _ => return Err(error),
            }
            return Ok(true);
        }
        Ok(false)
    }
}
