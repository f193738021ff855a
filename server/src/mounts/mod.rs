//! Commits as filesystems.

mod views;

use std::sync::Arc;

use sbx_fuse::Mounts;
use sbx_proto::HostCheck;
use sbx_store::Store;

use crate::Result;

rpcs! { "Mounts";
    unary Mount(MountRequest) -> MountReply, Write, views::mount;
    unary Unmount(UnmountRequest) -> UnmountReply, Write, views::unmount;
    unary ListMounts(ListMountsRequest) -> ListMountsReply, Read, views::list;
}

pub(crate) struct State {
    pub mounts: Arc<Mounts>,
}

impl State {
    /// Runs for every command, so it must be cheap.
    pub fn new(store: &Arc<Store>) -> Result<Self> {
        Ok(Self { mounts: Arc::new(Mounts::new(Arc::clone(store))) })
    }

    /// For `Doctor`: whether views and lazy workspaces can be mounted.
    pub fn checks(&self) -> [HostCheck; 2] {
        let fuse = sbx_fuse::fuse_available().map(|()| "/dev/fuse can be mounted".to_owned());
        let overlay = self.mounts.overlay_driver().map(|driver| driver.to_string());
        [("fuse", fuse), ("overlay", overlay)].map(|(name, found)| {
            let (ok, detail, fix) = match found {
                Ok(detail) => (true, detail, String::new()),
                Err(lack) => (false, lack.to_string(), lack.hint().unwrap_or_default()),
            };
            HostCheck { name: name.into(), ok, detail, fix }
        })
    }
}
