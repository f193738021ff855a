//! A file is destroyed only once the store is known to have it.

use crate::common::{MIB, TestEnv, noise, write_at};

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
