//! Ways in and out of a store: remotes, archives and registries.

pub mod archive;
pub mod images;
pub mod registry;
pub mod remote;

use std::path::Path;
use std::sync::Arc;

use sbx_store::storage::HostDisk;
use sbx_store::{Result, Store};

/// [`Store::try_open`], for a store that has remotes and reads from them what it lacks.
pub fn open(path: &Path) -> Result<Store> {
    let store = Store::try_open_on(path, Arc::new(HostDisk), &[remote::FEATURE])?;
    remote::attach(&store).map(|()| store)
}

/// Must come before the first TLS client is made.
pub(crate) fn install_tls_provider() {
    // Fails only if one is installed already.
    #[expect(deprecated, reason = "ring lacks post-quantum key exchange, but builds with no CMake")]
    let _ = rustls::crypto::ring::default_provider().install_default();
}
