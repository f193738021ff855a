//! A file is destroyed only once the store is known to have it.

use crate::common::{MIB, TestEnv, exit, kill_at, noise, write_at};

#[test]
fn a_damaged_copy_that_nobody_has_noticed_is_stored_again_first() {
    let ways = [
        "rollback HEAD~1",
        "rollback --discard HEAD~1",
        "checkout HEAD~1",
        "workspace rm --delete",
    ];
    for args in ways {
        let env = TestEnv::direct();
        let ws = env.workspace("ws");
        ws.commit("empty");
        ws.write("data", noise(1, MIB));
        // Once its time is old enough, the file is taken on trust.
        std::thread::sleep(std::time::Duration::from_millis(20));
        let id = ws.commit("data");
        let pack = env.sh("find store/packs -type f -size +900k");
        write_at(&env.join(pack.trim()), MIB / 2, b"damage");

        ws.sbx(args).ok();
        assert!(!ws.has("data"));
        assert!(env.sbx(&format!("cat {id}:data --repo ws")).bytes() == noise(1, MIB), "{args}");
    }
}

#[test]
fn a_directory_whose_stored_copy_is_damaged_is_not_deleted_on_trust() {
    let env = TestEnv::direct();
    let ws = env.workspace("ws");
    ws.write("old/a-name-to-find", "data");
    std::thread::sleep(std::time::Duration::from_millis(20));
    ws.commit("first");
    // Its root is too unlike the first to be stored as a delta.
    (0..50).for_each(|number| ws.write(number.to_string(), noise(number, 10)));
    std::thread::sleep(std::time::Duration::from_millis(20));
    let id = ws.commit("second");
    env.sh("rm store/packs/0000000001.pack");
    ws.sbx("workspace rm --delete").run();
    let stored = || env.sbx(&format!("cat {id}:old/a-name-to-find --repo ws")).run().text();
    assert!(ws.has("old/a-name-to-find") || stored() == "data");
}

#[test]
fn a_write_through_a_mapping_shows_in_a_checkout_on_tmpfs() {
    let (env, tmpfs) = (TestEnv::new(), tempfile::tempdir_in("/dev/shm").unwrap());
    let (ws, copy) = (env.workspace("ws"), env.dir(tmpfs.path().join("copy")));
    ws.sh("printf 0000 >db; sbx commit");
    ws.sbx("checkout main -b other --to").arg(copy.path()).ok();
    let map = "import mmap; f = open('db', 'r+b'); m = mmap.mmap(f.fileno(), 0); m[0] = m[0] + 1";
    copy.call("python3").args(["-c", map]).ok();
    assert_eq!(copy.sh("sbx cat $(sbx commit -q):db"), "1000");
}

#[test]
fn undo_goes_back_to_before_a_rollback_that_was_killed_halfway() {
    let env = TestEnv::direct();
    let ws = env.workspace("ws");
    ws.commit("empty");
    ws.sh("seq 20 | xargs touch; sbx commit; echo unsaved >0");
    let before = ws.snapshot();
    assert!(kill_at(ws.sbx("rollback HEAD~1"), "unlinkat", 5));
    assert!(ws.snapshot().paths().len() < before.paths().len());
    ws.sbx("undo").fails(exit::REFUSED);
    ws.sh("sbx rollback HEAD~1; sbx undo");
    assert_eq!(ws.snapshot().paths(), before.paths());
}
