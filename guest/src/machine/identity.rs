//! The files that say which machine this is. They lie in memory, over the image's own, so that
//! forks differ in no file of the disk.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use rustix::mount::mount_bind;

use super::network::GATEWAY_ADDRESS;

const DIR: &str = "/dev/.sbx";
const HOSTS: &str = "/etc/hosts";
const HOSTNAME: &str = "/etc/hostname";
const MACHINE_ID: &str = "/etc/machine-id";
const RESOLVER: &str = "/etc/resolv.conf";
const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";
const FIRST_NAME: &str = "sbx-00000000";

fn own(seen_as: &str) -> PathBuf {
    Path::new(DIR).join(Path::new(seen_as).file_name().unwrap_or_default())
}

pub(crate) fn mount() -> io::Result<()> {
    fs::create_dir_all(DIR).and(fs::create_dir_all("/etc"))?;
    let hosts = fs::read_to_string(HOSTS).unwrap_or_default();
    for (path, text) in [
        (HOSTS, format!("127.0.0.1 localhost\n::1 localhost\n127.0.1.1 {FIRST_NAME}\n{hosts}")),
        (HOSTNAME, FIRST_NAME.into()),
        (RESOLVER, format!("nameserver {GATEWAY_ADDRESS}\n")),
        (MACHINE_ID, String::new()),
        (BOOT_ID, String::new()),
    ] {
        fs::write(own(path), text)?;
        if !Path::new(path).is_file() {
            // It may be a link to a file that only the image's own init would make.
            let _ = fs::remove_file(path);
            File::create(path)?;
        }
        mount_bind(own(path), path)?;
    }
    Ok(())
}

pub(super) fn assume(id: &str) -> io::Result<()> {
    let parts = [0..8, 8..12, 12..16, 16..20, 20..32].map(|range| id.get(range).unwrap_or("0"));
    let name = format!("sbx-{}", parts[0]);
    let read = |path| fs::read_to_string(own(path)).unwrap_or_default();
    if read(MACHINE_ID).trim() == id {
        return Ok(());
    }
    rustix::system::sethostname(name.as_bytes())?;
    let hosts = read(HOSTS);
    let is_name = |word: &&str| word.len() == FIRST_NAME.len() && word.starts_with("sbx-");
    let old = hosts.split_whitespace().find(is_name).unwrap_or(FIRST_NAME);
    fs::write(own(HOSTS), hosts.replace(old, &name))?;
    for (path, line) in [(HOSTNAME, name), (BOOT_ID, parts.join("-")), (MACHINE_ID, id.into())] {
        fs::write(own(path), line + "\n")?;
    }
    Ok(())
}
