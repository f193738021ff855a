//! Writing what a sandbox sends onto the host, which must not trust it.

use std::cell::Cell;
use std::fs;
use std::io::{self, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use tar::{Archive, EntryType};

/// For an entry's names and attributes, which are read into memory.
const MAX_HEADER_BYTES: u64 = 1 << 20;

struct Rationed<'a, R>(R, &'a Cell<u64>);

impl<R: Read> Read for Rationed<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer)?;
        let left = self.1.get().checked_sub(count as u64);
        let too_long = || io::Error::other(format!("a header is past {MAX_HEADER_BYTES} bytes"));
        self.1.set(left.ok_or_else(too_long)?);
        Ok(count)
    }
}

/// Makes `to` the directory or the one file that `archive` holds. Nothing outside `to` is written,
/// and no owner, special file or set-id bit is kept.
pub fn extract(archive: impl Read, to: &Path) -> io::Result<()> {
    let ration = Cell::new(MAX_HEADER_BYTES);
    let mut archive = Archive::new(Rationed(archive, &ration));
    let mut entries = archive.entries()?;
    let mut top = entries.next().ok_or(io::ErrorKind::UnexpectedEof)??;
    ration.set(u64::MAX);
    match top.header().entry_type() {
        EntryType::Directory => fs::create_dir_all(to)?,
        EntryType::Regular | EntryType::Symlink => return top.unpack(to).map(drop),
        _ => return Err(io::Error::other("it is not a file, a directory or a symlink")),
    }
    loop {
        ration.set(MAX_HEADER_BYTES);
        let Some(mut entry) = entries.next().transpose()? else { return Ok(()) };
        match entry.header().entry_type() {
            // Its owner may always write to a directory, or its contents could not follow.
            EntryType::Directory => {
                let path: PathBuf = to.join(entry.path()?).components().collect();
                if path.is_symlink() {
                    return Err(io::Error::other(format!("{path:?} is a symlink")));
                }
                if entry.unpack_in(to)? && path.starts_with(to) {
                    let mode = entry.header().mode()? & 0o777 | 0o700;
                    fs::set_permissions(path, PermissionsExt::from_mode(mode))?;
                }
            }
            EntryType::Regular | EntryType::Symlink => {
                ration.set(u64::MAX);
                entry.unpack_in(to)?;
            }
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use tar::{Builder, Header};

    use super::*;

    fn archive(entries: &[(EntryType, &str, &str)]) -> Vec<u8> {
        let mut builder = Builder::new(Vec::new());
        for (kind, name, target) in [(EntryType::Directory, ".", "")].iter().chain(entries) {
            let mut header = Header::new_gnu();
            header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
            header.set_link_name_literal(target).unwrap();
            header.set_entry_type(*kind);
            header.set_mode(0o4555);
            header.set_size(0);
            header.set_cksum();
            builder.append(&header, io::empty()).unwrap();
        }
        builder.into_inner().unwrap()
    }

    #[test]
    fn nothing_lands_outside_the_destination() {
        use EntryType::{Directory, Link, Regular, Symlink};
        let cases: [&[_]; 6] = [
            &[(Regular, "../outside/new", "")],
            &[(Symlink, "a", "../outside"), (Regular, "a/new", "")],
            &[(Symlink, "a", "../outside/kept"), (Regular, "a", "")],
            &[(Symlink, "a", "../outside"), (Directory, "a", "")],
            &[(Symlink, "a", "../outside"), (Directory, "a/", ""), (Directory, "a/.", "")],
            &[(Link, "a", "../outside/kept")],
        ];
        for entries in cases {
            let scratch = tempfile::tempdir().unwrap();
            let outside = scratch.path().join("outside");
            fs::create_dir(&outside).and(fs::write(outside.join("kept"), "kept")).unwrap();
            fs::set_permissions(&outside, PermissionsExt::from_mode(0o700)).unwrap();
            let _ = extract(&archive(entries)[..], &scratch.path().join("to"));
            assert_eq!(fs::read_dir(&outside).unwrap().count(), 1, "{entries:?}");
            assert_eq!(fs::read(outside.join("kept")).unwrap(), b"kept", "{entries:?}");
            assert_eq!(outside.metadata().unwrap().permissions().mode() & 0o777, 0o700);
        }
    }

    #[test]
    fn set_id_bits_are_dropped_and_directories_stay_writable() {
        let scratch = tempfile::tempdir().unwrap();
        let entries = [(EntryType::Directory, "d", ""), (EntryType::Regular, "d/f", "")];
        extract(&archive(&entries)[..], scratch.path()).unwrap();
        let mode = |name| scratch.path().join(name).metadata().unwrap().permissions().mode();
        assert_eq!((mode("d") & 0o7777, mode("d/f") & 0o7777), (0o755, 0o555));
    }

    #[test]
    fn an_endless_name_is_refused() {
        let mut header = Header::new_gnu();
        header.set_entry_type(EntryType::GNULongName);
        header.set_size(u32::MAX.into());
        header.set_cksum();
        let endless = header.as_bytes().chain(io::repeat(b'a'));
        let error = extract(endless, Path::new("/nonexistent")).unwrap_err();
        assert!(error.to_string().contains("a header is past"), "{error}");
    }
}
