//! A store in each released format opens whole. `stores/sample.sh` says what they hold.

use crate::common::*;

fn numbers(last: u32) -> Vec<u8> {
    (1..=last).flat_map(|number| format!("{number}\n").into_bytes()).collect()
}

fn assert_whole(env: &TestEnv) {
    assert_eq!(env.sbx("verify").json()["ok"], true);
    let cat = |file: &str| env.sbx("cat --repo files").arg(file).bytes();
    assert_eq!(cat("v1:large"), numbers(40_000));
    assert_eq!(cat("main:large"), numbers(40_001));
    assert_eq!(cat("main:twin"), b"one\ntwo\n");
    assert_eq!(cat("main:sparse"), [&vec![0; 1 << 20][..], b"end\n"].concat());

    let listing = env.sbx("ls --repo files main").json();
    let entries = listing["entries"].as_array().unwrap();
    let kinds: Vec<_> = entries.iter().map(|entry| entry["kind"].as_str().unwrap()).collect();
    assert_eq!(
        kinds.join(" "),
        "block_device char_device file fifo file file symlink file file directory"
    );
    assert_eq!(entries[7]["xattrs"][0]["name"], "user.key");
    assert_eq!(env.sbx("ls --repo files main:wide").ok().lines().count(), 300);

    let log = env.sbx("log --repo files --where reward=1").json();
    assert_eq!(log["commits"][0]["parents"].as_array().unwrap().len(), 2);
    let saved = env.sbx("log --repo files --saved").json();
    assert_eq!(cat(&format!("{}:text", saved["commits"][0]["id"].as_str().unwrap())), b"unsaved\n");

    let mut memory = numbers(60_000);
    memory.resize(5 << 20, 0);
    assert!(env.sbx("cat --repo vm main~1:memory").bytes() == memory);
    memory[5000..5007].copy_from_slice(b"changed");
    assert!(env.sbx("cat --repo vm main:memory").bytes() == memory);
    assert_eq!(env.sbx("show --repo vm main~1").json()["commit"]["machine"], r#"{"vcpus":1}"#);

    assert!(env.sbx("cat --repo long main:code").bytes() == b"\xe8\x10\0\0\0".repeat(30_000));
    assert_contains(&env.sbx("show --repo long main --json").ok(), &format!("{:060000}", 20));
    assert_pruned(env);
}

fn assert_pruned(env: &TestEnv) {
    assert_eq!(env.sbx("cat --repo pruned main:step").bytes(), b"40\n");
    assert_eq!(env.sbx("log --repo pruned -n 2").json()["commits"][1]["thinned"], true);
}

fn assert_steps(env: &TestEnv) {
    assert!(env.sbx("cat --repo steps main:made").bytes() == numbers(50_000));
    assert_contains(&env.sbx("show --repo steps main --output").ok(), "said\n");
}

const VERSION_1: &[u8] = include_bytes!("stores/v1.tar.zst");
const WITH_STEPS: &[u8] = include_bytes!("stores/v1-steps.tar.zst");

fn unpacked(archive: &[u8]) -> TestEnv {
    let env = TestEnv::direct();
    let archive = zstd::decode_all(archive).unwrap();
    tar::Archive::new(archive.as_slice()).unpack(env.store()).unwrap();
    env
}

#[test]
fn a_remote_and_a_bundle_of_version_1_are_taken_in() {
    for old in [VERSION_1, WITH_STEPS].map(unpacked) {
        let (pulled, imported) = (TestEnv::direct(), TestEnv::direct());
        let url = format!("file://{}", old.store().join("remote").display());
        pulled.sbx("remote add --repo pruned origin").arg(url).ok();
        pulled.sbx("pull --repo pruned").ok();
        assert_pruned(&pulled);
        imported.sbx("import --repo pruned").arg(old.store().join("pruned.bundle")).ok();
        assert_pruned(&imported);
    }
}

#[test]
fn so_are_a_shared_remote_and_a_bundle_that_are_encrypted() {
    let (old, pulled, imported) = (unpacked(WITH_STEPS), TestEnv::direct(), TestEnv::direct());
    let [key, bundle, shared] = ["key", "steps.bundle", "shared"].map(|it| old.store().join(it));
    let url = format!("file://{}", shared.display());
    pulled.sbx("remote add --repo steps origin --shared --key").arg(&key).arg(url).ok();
    pulled.sbx("pull --repo steps").ok();
    imported.sbx("import --repo steps --key").arg(&key).arg(bundle).ok();
    [old, pulled, imported].iter().for_each(assert_steps);
}

#[test]
fn version_1_opens_whole_with_its_index_and_without() {
    for archive in [VERSION_1, WITH_STEPS] {
        for with_index in [true, false] {
            let env = unpacked(archive);
            if !with_index {
                std::fs::remove_dir_all(env.store().join("index")).unwrap();
            }
            assert_whole(&env);
            env.sbx("gc --compact").ok();
            assert_whole(&env);
        }
    }
}
