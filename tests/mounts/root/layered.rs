//! The overlay that the holder serves: for plain users, and for a store that lies on an overlay.

use std::fs;

use crate::common::*;
use crate::fixtures::*;

#[test]
#[ignore = "needs root"]
fn random_calls_act_as_in_a_plain_directory() {
    let env = TestEnv::with_fuse_overlay();
    for seed in seeds(2) {
        env.call("python3").args(["-c", TWIN, &seed.to_string()]).ok();
    }
}

#[test]
#[ignore = "needs root"]
fn an_upper_that_fuse_overlayfs_wrote_shows_the_same() {
    let env = TestEnv::with_fuse_overlay();
    varied(&env);
    let ws = lazy_checkout(&env, "src", "ws");
    env.sh("sbx serve --stop --all; ln -s layered/store/lazy/* folder; mkdir old");
    let layers = "lowerdir=src,upperdir=folder/upper,workdir=folder/work,writeback=0,timeout=0";
    let old = Mount::new(&env, "old", &format!("fuse-overlayfs -o {layers}"));
    old.sh("rm -r other dir/deep many/file-1*; mkdir dir/deep; echo new > dir/deep/new
            echo more >> large; mv nothing dir/moved; chmod 700 empty");
    let shown = old.snapshot();
    drop(old);
    assert_commits_as_shown(&ws);
    ws.snapshot().assert_eq(&shown);
    ws.sh("mkdir other; rm -r dir/deep; mv many dir/deep; echo back > dir/deep/file-1");
    assert_commits_as_shown(&ws);
}

#[test]
#[ignore = "needs root"]
fn deleting_and_moving_copy_no_data_and_no_ignore_file_hides_a_deletion() {
    let env = TestEnv::with_fuse_overlay();
    varied(&env);
    let ws = lazy_checkout(&env, "src", "ws");
    ws.sh("echo '.*' > .sbxignore; rm large; mv many few; : > sparse");
    assert!(disk_usage(&env.store().join("lazy")) < 8 * PAGE);
    let copy = copy_of(&ws, &ws.commit("less"));
    copy.snapshot().assert_eq(&ws.snapshot().without(".sbxignore"));
}

#[test]
#[ignore = "needs root"]
fn a_long_listing_misses_nothing_while_its_entries_go() {
    let env = TestEnv::with_fuse_overlay();
    varied(&env);
    let ws = lazy_checkout(&env, "src", "ws");
    (0..2000).for_each(|n| ws.write(format!("many/new-{n}"), ""));
    let remove = |entry: std::io::Result<fs::DirEntry>| fs::remove_file(entry?.path());
    fs::read_dir(ws.join("many")).unwrap().try_for_each(remove).unwrap();
    fs::remove_dir(ws.join("many")).unwrap();
}

#[test]
#[ignore = "needs root"]
fn a_commit_has_what_was_stored_through_a_mapping_that_is_still_there() {
    const MAP: &str = "import mmap, os; mapped = mmap.mmap(os.open('other', os.O_RDWR), 0)
mapped[0:1] = b'O'; os.system('sbx cat $(sbx commit -q):other')";
    let env = TestEnv::with_fuse_overlay();
    varied(&env);
    assert_eq!(lazy_checkout(&env, "src", "ws").call("python3").args(["-c", MAP]).ok(), "Other\n");
}

#[test]
#[ignore = "needs root"]
fn a_mapped_file_and_a_written_one_come_from_one_instant() {
    const COUNT: &str = "import itertools, mmap, os, time
mapped, plain = mmap.mmap(os.open('a', os.O_RDWR), 0), os.open('z', os.O_WRONLY)
for n in itertools.count(1):
    mapped[:] = b'%08d' % n; os.pwrite(plain, b'%08d' % n, 0); time.sleep(0.0005)";
    let env = TestEnv::with_fuse_overlay();
    varied(&env);
    let ws = lazy_checkout(&env, "src", "ws");
    ws.sh("printf 00000000 | tee a z");
    let _writer = ws.call("python3").args(["-c", COUNT]).spawn();
    wait_until("it to count", || ws.read("z") != "00000000");
    for _ in 0..5 {
        let id = ws.commit("counting");
        let [a, z] = ["a", "z"].map(|name| ws.sbx(&format!("cat {id}:{name}")).ok().parse::<i64>());
        assert!((0..=1).contains(&(a.clone().unwrap() - z.clone().unwrap())), "{a:?} and {z:?}");
    }
}
