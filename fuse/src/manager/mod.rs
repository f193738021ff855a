//! Everything that a server has mounted for its users, and what it must mount again.

mod claims;
mod views;
mod workspaces;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;
use sbx_holder::{Handle, Holder};
use sbx_store::history::{Kind, Workspace};
use sbx_store::{Result, Store, Task};

use self::claims::Claims;
pub use self::views::View;
use crate::handles::Images;
use crate::kernel::{self, OverlayDriver};
use crate::lazy::{Folder, Host, Mounted};

/// For what the server does of its own accord.
const ACTOR: &str = "sbx";

pub struct Mounts {
    host: Arc<Host>,
    claims: Claims,
    views: Mutex<BTreeMap<PathBuf, Handle>>,
    workspaces: Mutex<BTreeMap<PathBuf, Arc<Mounted>>>,
}

impl Mounts {
    /// Mounts nothing yet.
    pub fn new(store: Arc<Store>) -> Self {
        let (images, holder) = (Images::new(Arc::clone(&store)), Holder::of(&store));
        Self {
            host: Arc::new(Host { store, images, holder }),
            claims: Claims::default(),
            views: Mutex::default(),
            workspaces: Mutex::default(),
        }
    }

    fn store(&self) -> &Arc<Store> {
        &self.host.store
    }

    /// What a new lazy workspace would use, or what is missing.
    pub fn overlay_driver(&self) -> Result<OverlayDriver> {
        kernel::overlay_driver_for(&Folder::parent(self.store()))
    }

    /// Whether [`resume`](Self::resume) has anything to do. It is cheap.
    pub fn has_work(&self) -> Result<bool> {
        Ok(Folder::ids(self.store()).next().is_some() || self.has_views()?)
    }

    /// Adopts what an earlier server had mounted, or mounts it again if the holder has ended too.
    /// For a server that has attached to the holder, and takes no calls yet.
    pub fn resume(&self) -> Result<()> {
        if !Holder::is_running(self.store())
            && let Err(error) = kernel::clear_private_mounts(self.store())
        {
            tracing::warn!("an earlier holder's mount stays: {error}");
        }
        self.remove_orphans(&self.store().workspaces(&Task::new(ACTOR), None)?)?;
        self.mount_all()
    }

    /// What cannot be mounted is logged, and tried again when it is next used.
    pub fn mount_all(&self) -> Result<()> {
        let task = Task::new(ACTOR);
        let mut workspaces = self.store().workspaces(&task, None)?;
        let is_ours = |it: &Workspace| {
            it.kind() == Kind::Lazy || (it.tie.manager.is_some() && it.tie.overlay.is_some())
        };
        workspaces.retain(is_ours);
        let views = self.views(&task)?;
        // By path, since one may lie inside another.
        let mut all = BTreeMap::new();
        all.extend(workspaces.iter().map(|workspace| (&workspace.dir, Ok(workspace))));
        all.extend(views.iter().map(|view| (&view.dir, Err(view))));
        for (dir, wanted) in all {
            let mounted = match wanted {
                Ok(workspace) => self.mounted(workspace).map(drop),
                Err(view) => self.resume_view(view),
            };
            if let Err(error) = mounted {
                tracing::error!(?dir, "cannot mount it again: {error}");
            }
        }
        Ok(())
    }

    /// Whether a view or a lazy workspace is mounted. Views unmounted by other means are forgotten.
    pub fn is_in_use(&self) -> bool {
        self.forget_lost_views();
        !self.views.lock().is_empty()
            || self.workspaces.lock().values().any(|mounted| mounted.is_alive())
    }

    /// Unmounts everything, and keeps what [`resume`](Self::resume) needs.
    pub fn suspend(&self) {
        let views = std::mem::take(&mut *self.views.lock());
        views.into_values().rev().for_each(drop);
        let workspaces = std::mem::take(&mut *self.workspaces.lock());
        for (dir, mounted) in workspaces.into_iter().rev() {
            if let Err(error) = mounted.sync() {
                tracing::error!(?dir, "cannot sync its disks: {error}");
            }
        }
    }
}
