//! Why a VM's files cannot be made.

use std::path::PathBuf;

use bstr::BString;
use sbx_store::{ErrorKind, Fault};

#[derive(Debug, thiserror::Error)]
pub(crate) enum BootError {
    #[error("this host has no kernel to boot, in /boot or /lib/modules")]
    NoKernel,
    #[error("cannot use {path:?}: {why}")]
    Unusable { path: PathBuf, why: String },
    #[error("{0:?} is missing, so the kernel's modules cannot be found")]
    NoModules(PathBuf),
    #[error("the kernel lacks {name}: it is neither built in nor among the modules in {dir:?}")]
    NoDriver { name: &'static str, dir: PathBuf },
    #[error("the image does not fit on a disk of {} MiB", .0 >> 20)]
    DiskFull(u64),
    #[error("ext4 cannot hold {path:?}: {why}")]
    Unfit { path: BString, why: &'static str },
}

impl Fault for BootError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::NoKernel | Self::NoModules(_) | Self::NoDriver { .. } => ErrorKind::NotFound,
            Self::Unusable { .. } | Self::DiskFull(_) | Self::Unfit { .. } => ErrorKind::Invalid,
        }
    }

    fn hint(&self) -> Option<String> {
        let hint = match self {
            Self::NoKernel | Self::NoDriver { .. } => {
                "install a distribution's kernel (Debian: linux-image-amd64), or pass --kernel FILE"
            }
            Self::NoModules(_) => "pass --modules DIR, a directory that depmod has indexed",
            Self::DiskFull(_) => "pass a larger --disk-size",
            Self::Unusable { .. } | Self::Unfit { .. } => return None,
        };
        Some(hint.into())
    }
}
