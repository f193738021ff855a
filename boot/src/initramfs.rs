//! The archive that a kernel unpacks as its first root, in cpio's `newc` form.

use crate::modules::Module;

const DIR: usize = 0o040_755;
const PROGRAM: usize = 0o100_755;
const CHAR_DEVICE: usize = 0o020_600;
const CONSOLE: [usize; 2] = [5, 1];

pub(crate) fn pack(init: &[u8], modules: &[Module]) -> Vec<u8> {
    let mut archive = Vec::new();
    let mut add = |name: &str, mode: usize, [major, minor]: [usize; 2], data: &[u8]| {
        let (inode, links) = (archive.len(), 1);
        archive.extend(b"070701");
        for field in
            [inode, mode, 0, 0, links, 0, data.len(), 0, 0, major, minor, name.len() + 1, 0]
        {
            archive.extend(format!("{field:08x}").bytes());
        }
        for part in [&[name.as_bytes(), b"\0"].concat(), data] {
            archive.extend_from_slice(part);
            archive.resize(archive.len().next_multiple_of(4), 0);
        }
    };
    add("init", PROGRAM, [0; 2], init);
    add("dev", DIR, [0; 2], &[]);
    add("dev/console", CHAR_DEVICE, CONSOLE, &[]);
    add("modules", DIR, [0; 2], &[]);
    for (order, Module { name, bytes }) in modules.iter().enumerate() {
        add(&format!("modules/{order:03}-{name}"), PROGRAM, [0; 2], bytes);
    }
    add("TRAILER!!!", 0, [0; 2], &[]);
    archive
}
