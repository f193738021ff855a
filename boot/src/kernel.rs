//! Finding a distribution's kernel, and getting from it the image that Firecracker loads.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use bstr::ByteSlice;
use sbx_store::{IoContext, Result};

use crate::error::BootError;
use crate::{compression, initramfs, modules};

/// A kernel's file, and where its modules are if not where its release says.
#[derive(Clone, Debug)]
pub struct Kernel {
    pub path: PathBuf,
    modules: Option<PathBuf>,
}

pub struct BootFiles {
    /// Uncompressed.
    pub kernel: Vec<u8>,
    pub initramfs: Vec<u8>,
}

impl Kernel {
    /// With no `path`, the kernel that this host runs, or else the newest one that it has.
    pub fn find(path: Option<&Path>, modules: Option<&Path>) -> Result<Self> {
        let running = rustix::system::uname().release().to_string_lossy().into_owned();
        let path = path.map(Path::to_owned).or_else(|| installed(Path::new("/"), &running));
        let path = path.ok_or(BootError::NoKernel)?;
        fs::File::open(&path).context("read the kernel", &path)?;
        Ok(Self { path, modules: modules.map(Path::to_owned) })
    }

    /// Changes when the files do, and costs no read of them.
    pub fn stamp(&self) -> Result<String> {
        let found = fs::metadata(&self.path).context("read the kernel", &self.path)?;
        let Self { path, modules } = self;
        Ok(format!("{path:?} {} {}.{} {modules:?}", found.len(), found.mtime(), found.mtime_nsec()))
    }

    /// `init` is a static program. It finds the modules to load in `/modules`, in order of name.
    pub fn boot_files(&self, init: &[u8]) -> Result<BootFiles> {
        let kernel = self.image()?;
        let modules = match &self.modules {
            Some(dir) => modules::needed(dir)?,
            None => {
                let release = release(&kernel).ok_or_else(|| self.unusable("it is not Linux"))?;
                let dir = Path::new("/lib/modules").join(release);
                // Kernels that are built for VMs often have every driver in them.
                let is_whole = kernel.contains_str("virtio_blk") && !dir.exists();
                if is_whole { Vec::new() } else { modules::needed(&dir)? }
            }
        };
        Ok(BootFiles { initramfs: initramfs::pack(init, &modules), kernel })
    }

    fn image(&self) -> Result<Vec<u8>> {
        let mut image = compression::read(&self.path)?;
        if let Some(payload) = payload(&image) {
            image = compression::expand(payload.to_vec(), &self.path)?;
        }
        let is_arm = image.get(0x38..0x3c) == Some(b"ARM\x64");
        if !image.starts_with(b"\x7fELF") && !is_arm {
            let why = "it is not a kernel, plain or compressed with gzip, xz, zstd or LZ4";
            return Err(self.unusable(why).into());
        }
        Ok(image)
    }

    fn unusable(&self, why: &str) -> BootError {
        BootError::Unusable { path: self.path.clone(), why: why.into() }
    }
}

fn installed(root: &Path, running: &str) -> Option<PathBuf> {
    let image_of = |release: &str| {
        let places = [format!("boot/vmlinuz-{release}"), format!("lib/modules/{release}/vmlinuz")];
        places.map(|place| root.join(place)).into_iter().find(|path| path.is_file())
    };
    let numbers = |release: &String| -> Vec<u64> {
        release.split(|c: char| !c.is_ascii_digit()).filter_map(|part| part.parse().ok()).collect()
    };
    image_of(running).or_else(|| {
        let entries = fs::read_dir(root.join("lib/modules")).ok()?.flatten();
        let releases = entries.filter_map(|entry| entry.file_name().into_string().ok());
        image_of(&releases.filter(|release| image_of(release).is_some()).max_by_key(numbers)?)
    })
}

/// The compressed kernel inside an x86 bzImage or an EFI zboot image.
fn payload(image: &[u8]) -> Option<&[u8]> {
    let word = |at: usize| Some(u32::from_le_bytes(*image.get(at..)?.first_chunk()?) as usize);
    let (start, length) = if image.get(0x202..0x206) == Some(b"HdrS") {
        let setup_sectors = usize::from(image[0x1f1]) + 1;
        (setup_sectors * 512 + word(0x248)?, word(0x24c)?)
    } else if image.get(4..8) == Some(b"zimg") {
        (word(8)?, word(12)?)
    } else {
        return None;
    };
    image.get(start..start + length)
}

/// What `uname -r` prints under this kernel.
fn release(image: &[u8]) -> Option<&str> {
    const BANNER: &str = "Linux version ";
    image.find_iter(BANNER).find_map(|at| {
        let word = image[at + BANNER.len()..].split(|byte| *byte == b' ').next()?.to_str().ok()?;
        (word.starts_with(|c: char| c.is_ascii_digit()) && !word.contains('/')).then_some(word)
    })
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::process::Command;

    use super::*;

    const ELF: &[u8] = b"\x7fELF Linux version %s, Linux version 6.1.0-9-amd64 (debian) and so on";

    fn bz_image(compressed: &[u8]) -> Vec<u8> {
        let mut image = vec![0; 3 * 512 + 7];
        image[0x1f1] = 2;
        image[0x202..0x206].copy_from_slice(b"HdrS");
        image[0x248] = 7;
        image[0x24c..0x250].copy_from_slice(&(compressed.len() as u32 + 4).to_le_bytes());
        [&image, compressed, &(ELF.len() as u32).to_le_bytes(), b"more code"].concat()
    }

    fn image_in(bytes: &[u8]) -> Result<Vec<u8>> {
        let mut file = tempfile::NamedTempFile::new().unwrap();
        file.write_all(bytes).unwrap();
        Kernel::find(Some(file.path()), None)?.image()
    }

    #[test]
    fn every_compression_gives_the_same_image() {
        let mut plain = tempfile::NamedTempFile::new().unwrap();
        plain.write_all(ELF).unwrap();
        let run = |program, flags: &[&str]| {
            Command::new(program).args(flags).arg("-c").arg(plain.path()).output().unwrap().stdout
        };
        let block = lz4_flex::block::compress(ELF);
        for compressed in [
            run("gzip", &[]),
            run("xz", &["--check=crc32", "--x86", "--lzma2"]),
            zstd::encode_all(ELF, 3).unwrap(),
            [b"\x02\x21\x4c\x18", &(block.len() as u32).to_le_bytes(), &block[..]].concat(),
        ] {
            assert_eq!(image_in(&compressed).unwrap(), ELF);
            assert_eq!(image_in(&bz_image(&compressed)).unwrap(), ELF);
            assert!(image_in(&compressed[..compressed.len() / 2]).is_err());
        }
        assert_eq!(release(ELF), Some("6.1.0-9-amd64"));
    }

    #[test]
    fn what_is_no_kernel_is_refused() {
        let image = bz_image(b"BZh91AY");
        for bytes in [&b""[..], b"#!/bin/sh", &image, &image[..0x206], &image[..0x300]] {
            assert!(image_in(bytes).unwrap_err().to_string().contains("not a kernel"));
        }
    }

    #[test]
    fn the_running_kernel_comes_first_and_then_the_newest() {
        let root = tempfile::tempdir().unwrap();
        let root = root.path();
        assert_eq!(installed(root, "6.1.0-9"), None);
        fs::create_dir(root.join("boot")).unwrap();
        for release in ["6.1.0-9", "6.1.0-10", "7.0.0"] {
            fs::create_dir_all(root.join("lib/modules").join(release)).unwrap();
        }
        for image in ["boot/vmlinuz-6.1.0-9", "lib/modules/6.1.0-10/vmlinuz"] {
            fs::write(root.join(image), "").unwrap();
        }
        assert_eq!(installed(root, "6.1.0-9"), Some(root.join("boot/vmlinuz-6.1.0-9")));
        assert_eq!(installed(root, "5.4"), Some(root.join("lib/modules/6.1.0-10/vmlinuz")));
    }
}
