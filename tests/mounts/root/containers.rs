//! Lazy forks under containers.

use std::os::unix::fs::MetadataExt;

use crate::common::*;
use crate::fixtures::*;

#[test]
#[ignore = "needs root"]
fn the_manuals_bubblewrap_recipe_works() {
    let manual = include_str!("../../../docs/mounts.md");
    let section = manual.split_once("### Episodes with bubblewrap").unwrap().1;
    let recipe = section.split("```").nth(1).unwrap().strip_prefix("sh").unwrap();
    let env = TestEnv::new();
    env.sh(r#"mkdir -p rootfs/{proc,dev,etc,root}; echo base > rootfs/etc/motd
              cp --parents -L /bin/sh $(ldd /bin/sh | grep -o '/[^ ]*') rootfs"#);
    env.sh(recipe);

    let fork = env.dir("episodes/1");
    fork.snapshot().assert_eq(&env.dir("rootfs").snapshot());
    assert!(is_clean(&fork));
    for episode in 1..=3 {
        let file = |path| env.sbx(&format!("cat --repo agent episode-{episode}:{path}")).ok();
        assert_eq!(file("root/answer"), format!("{episode}\n"));
        assert_eq!(file("etc/motd"), "base\nvisited\n");
    }
}

#[test]
#[ignore = "needs root"]
fn id_maps_store_owners_as_a_rootless_container_sees_them() {
    let env = TestEnv::new();
    let source = varied(&env);
    source.sh("chown 7:8 other; sbx commit");
    let ws = lazy_checkout(&env, "src", "ws");
    ws.sh("touch by-root by-user by-stranger; chown 100000:200000 . by-root
           chown 101000:200050 by-user; chown 999:999 by-stranger");
    let id = ws.sbx("commit -q --uid-map 0:100000:65536 --gid-map 0:200000:65536").line();
    let copy = copy_of(&ws, &id);
    let owner = |name| (copy.metadata(name).uid(), copy.metadata(name).gid());
    assert_eq!(
        [".", "by-root", "by-user", "by-stranger", "other"].map(owner),
        [(0, 0), (0, 0), (1000, 50), (65534, 65534), (7, 8)]
    );
}
