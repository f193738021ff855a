//! The store's own socket.

use std::path::{Path, PathBuf};

pub(crate) use sbx_holder::socket::{bind, connect, peer};

pub(crate) fn of_store(store_dir: &Path) -> PathBuf {
    store_dir.join("sbx.sock")
}
