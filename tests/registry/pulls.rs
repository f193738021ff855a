//! What a pull stores, and what it downloads.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use sbx_store::Task;
use sbx_sync::images::{Origin, REPO, RunConfig, stored_image};
use sbx_sync::registry::Source;
use serde_json::{Value, json};

use crate::common::{Snapshot, TestEnv, assert_contains, exit};
use crate::proxy::{Fault, Proxy};
use crate::server::{MANIFEST, Registry, with_images};

const BIG: u64 = 300_000;

fn downloaded(proxy: &Proxy) -> u64 {
    proxy.take_log().iter().map(|seen| seen.received).sum()
}

fn checked_out(env: &TestEnv, repo: &str) -> Snapshot {
    let out = env.spare();
    env.sbx(&format!("checkout main --repo {repo} --to")).arg(out.path()).ok();
    let snapshot = out.snapshot();
    env.sbx("workspace rm --delete").arg(out.path()).ok();
    snapshot
}

#[test]
fn a_pull_is_the_image_and_downloads_only_what_is_new() {
    let env = TestEnv::new();
    let (registry, [_, v2]) = with_images(&env);
    let proxy = Proxy::start(registry.port);
    let pull = |version: &str, repo: &str| {
        env.sbx(&format!("import 127.0.0.1:{}/app{version} --repo {repo}", proxy.port)).json()
    };
    pull(":v1", "old");
    assert!(downloaded(&proxy) > BIG);
    let first = pull(":v2", "new");
    assert!(downloaded(&proxy) < BIG / 20);
    env.sbx("import image --image v2 --repo archive").ok();
    let expected = checked_out(&env, "archive");
    assert_eq!(expected.paths(), ["big", "version"]);

    assert_eq!(pull(":v2", "new")["id"], first["id"]);
    assert!(
        proxy
            .take_log()
            .iter()
            .all(|seen| !seen.is("GET", "blobs") && !seen.is("GET", "manifests"))
    );
    let pinned = format!("@{}", v2["digest"].as_str().unwrap());
    pull(&pinned, "pinned");
    assert!(proxy.take_log().is_empty());
    for repo in ["new", "pinned"] {
        checked_out(&env, repo).assert_eq(&expected);
    }

    env.sh("for repo in old new pinned archive; do sbx repo rm $repo; done; sbx gc");
    pull(&pinned, "again");
    assert!(downloaded(&proxy) > BIG);
    checked_out(&env, "again").assert_eq(&expected);
    env.sbx("verify").ok();
}

#[test]
fn an_index_gives_this_platform_unless_another_is_named() {
    let env = TestEnv::new();
    let (registry, [mut foreign, mut native]) = with_images(&env);
    let here = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };
    foreign["platform"] = json!({"os": "linux", "architecture": "s390x"});
    native["platform"] = json!({"os": "linux", "architecture": here});
    let media_type = "application/vnd.oci.image.index.v1+json";
    let index =
        json!({"schemaVersion": 2, "mediaType": media_type, "manifests": [foreign, native]});
    registry.put(&env, "latest", media_type, &index.to_string());
    let pull = |options: &str| {
        env.sbx(&format!("import 127.0.0.1:{}/app --repo r {options}", registry.port))
    };
    for (options, version) in [("", "2"), ("--image linux/s390x", "1")] {
        pull(options).ok();
        assert_eq!(env.sbx("cat main:version --repo r").line(), version);
    }
    assert_contains(&pull("--image riscv64").fails(exit::NOT_FOUND), "linux/s390x");
}

#[test]
fn outages_are_waited_out_and_a_broken_download_goes_on() {
    let env = TestEnv::new();
    let (registry, _) = with_images(&env);
    let (proxy, blobs) = (Proxy::start(registry.port), AtomicUsize::new(0));
    proxy.set(move |seen| match seen.is("GET", "blobs").then(|| blobs.fetch_add(1, Relaxed)) {
        Some(0) => Fault::Unavailable,
        Some(2..6) => Fault::CutReply,
        _ => Fault::None,
    });
    env.sbx(&format!("import 127.0.0.1:{}/app:v1 --repo r", proxy.port)).ok();
    assert!(
        env.sbx("cat main:big --repo r").bytes() == std::fs::read(env.join("one/big")).unwrap()
    );
    assert!((BIG * 3 / 2..BIG * 5 / 2).contains(&downloaded(&proxy)));
}

#[test]
fn what_is_absent_or_fails_its_digest_commits_nothing() {
    let env = TestEnv::new();
    let (registry, _) = with_images(&env);
    let pull = |name: &str| env.sbx(&format!("import 127.0.0.1:{}/{name} --repo r", registry.port));
    for name in ["app:v3", "other:v1", &format!("app@sha256:{}", "0".repeat(64))] {
        assert_contains(&pull(name).fails(exit::NOT_FOUND), name);
    }
    let blobs = env.sh("find registry -name data -size +200k; grep -rl --include=data -e diff_ids -e schemaVersion registry");
    let mut refusals = 0;
    for blob in blobs.lines() {
        env.sh(&format!("cp {blob} good; sed -i '0,/[0-9a-e]\\{{2\\}}/s//ff/' {blob}; rm -f $SBX_STORE/cache/*.pulled"));
        let failed = ["app:v2", "app:v1"]
            .into_iter()
            .map(|name| pull(name).run())
            .find(|it| !it.status.success());
        refusals += usize::from(failed.is_some());
        env.sh(&format!("cp good {blob}; sbx repo rm r || true"));
    }
    assert_eq!((refusals, blobs.lines().count()), (5, 5));
    env.sh("truncate -s -1 $(find registry -name data -size +200k)");
    assert_contains(&pull("app:v2").fails(exit::DAMAGED), "digest");
    assert_eq!(env.sbx("repo list -q").ok(), "");
}

#[test]
fn a_known_tag_is_not_asked_about_until_it_is_refreshed() {
    let env = TestEnv::direct();
    let (registry, [v1, _]) = with_images(&env);
    let (proxy, store) = (Proxy::start(registry.port), sbx_sync::open(env.store()).unwrap());
    let stored = |refresh| {
        let source = Source::new(&format!("127.0.0.1:{}/app:v2", proxy.port), None).unwrap();
        stored_image(&store, &Task::new("test"), REPO, Origin::Registry(source), refresh).unwrap()
    };
    let first = stored(false);
    let expected = RunConfig {
        env: vec!["A=b".into()],
        user: "app".into(),
        workdir: "/srv".into(),
        entrypoint: vec!["/init".into()],
        command: vec!["serve".into()],
    };
    assert_eq!((&first.config, stored(true).commit.id), (&expected, first.commit.id));

    let blob = |entry: &Value| {
        format!("image/blobs/{}", entry["digest"].as_str().unwrap().replace(':', "/"))
    };
    registry.put(&env, "v2", MANIFEST, &env.read(blob(&v1)));
    proxy.take_log();
    assert_eq!(stored(false).commit.id, first.commit.id);
    assert!(proxy.take_log().is_empty());
    assert_eq!(stored(true).config, RunConfig::default());
}

#[test]
fn run_starts_a_sandbox_straight_from_a_registry() {
    let env = TestEnv::new();
    env.image();
    env.sh("umoci init --layout image; umoci new --image image:v1
            umoci raw add-layer --image image:v1 image.tar
            umoci config --image image:v1 --config.env A=b --config.workingdir /work");
    let registry = Registry::start(&env, json!({}));
    registry.push(&env, "v1");
    let proxy = Proxy::start(registry.port);
    let costs = ["first", "second"].map(|name| {
        env.sbx(&format!("run 127.0.0.1:{}/app:v1 --kind container --to {name}", proxy.port)).ok();
        assert_eq!(env.existing_workspace(name).exec("", "echo $A $PWD").line(), "b /work");
        downloaded(&proxy)
    });
    assert!(costs[0] > BIG && costs[1] < BIG / 20, "{costs:?}");
}
