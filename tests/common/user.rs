//! Running as a plain user when the suite itself runs as root.

use std::path::Path;
use std::process::Command;

/// The user and group `nobody`.
pub(super) const NOBODY: u32 = 65534;

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// Puts `sbx` and its shared libraries in `dir`, since other users cannot enter root's home.
pub(super) fn expose_binary(binary: &Path, dir: &Path) {
    let listing = Command::new("ldd").arg(binary).output().unwrap().stdout;
    let listing = String::from_utf8(listing).unwrap();
    let private_libraries = listing
        .lines()
        .filter_map(|line| line.split_once(" => ")?.1.split(" (").next())
        .filter(|path| !path.starts_with("/lib") && !path.starts_with("/usr"))
        .map(Path::new);
    for file in private_libraries.chain([binary]) {
        let source = file.canonicalize().unwrap();
        let target = dir.join(file.file_name().unwrap());
        if std::fs::hard_link(&source, &target).is_err() {
            // A copy made in this process could leak its descriptor into another test's child,
            // and running it would then fail with ETXTBSY.
            let copied = Command::new("cp").args([&source, &target]).status();
            assert!(copied.unwrap().success(), "cannot copy {source:?}");
        }
    }
}
