//! The kernel modules that a guest loads before it has a root.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use sbx_store::Result;

use crate::compression;
use crate::error::BootError;

const REQUIRED: [&str; 5] =
    ["virtio_mmio", "virtio_blk", "virtio_net", "vmw_vsock_virtio_transport", "ext4"];
/// A checksum that ext4 asks for by name, the device that tells of a restore, and what container
/// tools in the guest need. They are loaded first.
const WANTED: [&str; 6] = ["crc32c_generic", "vmgenid", "overlay", "fuse", "tun", "loop"];

pub(crate) struct Module {
    pub name: String,
    /// Uncompressed, since not every kernel can expand its own.
    pub bytes: Vec<u8>,
}

/// In the order of loading.
pub(crate) fn needed(dir: &Path) -> Result<Vec<Module>> {
    let text = |name: &str| match dir.join(name) {
        path if !path.exists() => Err(BootError::NoModules(path).into()),
        path => compression::read(&path).map(|bytes| String::from_utf8_lossy(&bytes).into_owned()),
    };
    let (index, built_in) = (text("modules.dep")?, text("modules.builtin")?);
    let built_in: HashSet<_> = built_in.lines().map(name_of).collect();
    let lines = index.lines().filter_map(|line| line.split_once(':'));
    let index: HashMap<_, _> = lines.map(|line| (name_of(line.0), line)).collect();

    let mut modules: Vec<Module> = Vec::new();
    for name in WANTED.into_iter().chain(REQUIRED) {
        let Some((file, dependencies)) = index.get(name) else {
            if REQUIRED.contains(&name) && !built_in.contains(name) {
                return Err(BootError::NoDriver { name, dir: dir.into() }.into());
            }
            continue;
        };
        // depmod lists indirect dependencies too, with the most basic one last.
        for file in dependencies.split_whitespace().rev().chain([*file]) {
            let name = name_of(file);
            if modules.iter().all(|module| module.name != name) {
                modules.push(Module { name, bytes: compression::read(&dir.join(file))? });
            }
        }
    }
    Ok(modules)
}

fn name_of(file: &str) -> String {
    let file = file.rsplit('/').next().unwrap_or(file);
    file.split(".ko").next().unwrap_or(file).replace('-', "_")
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn dependencies_come_first_and_once_and_what_is_missing_is_named() {
        let dir = tempfile::tempdir().unwrap();
        let write = |name: &str, bytes: &[u8]| fs::write(dir.path().join(name), bytes).unwrap();
        let failure = || needed(dir.path()).err().unwrap().to_string();
        assert!(failure().contains("modules.dep"));
        write(
            "modules.dep",
            b"virtio-blk.ko.zst: ring.ko core.ko\r\nvirtio_net.ko: ring.ko core.ko\n",
        );
        write("virtio-blk.ko.zst", &zstd::encode_all(&b"blk"[..], 1).unwrap());
        for name in ["ring.ko", "core.ko", "virtio_net.ko"] {
            write(name, b"plain");
        }
        write("modules.builtin", b"a/virtio_mmio.ko\nfs/ext4.ko\n");
        assert!(failure().contains("vmw_vsock_virtio_transport"));

        write("modules.builtin", b"a/virtio_mmio.ko\nfs/ext4.ko\nvmw_vsock_virtio_transport.ko");
        let modules = needed(dir.path()).unwrap();
        let names: Vec<_> = modules.iter().map(|module| &module.name).collect();
        assert_eq!(names, ["core", "ring", "virtio_blk", "virtio_net"]);
        assert_eq!(modules[2].bytes, b"blk");
    }
}
