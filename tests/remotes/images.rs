//! OCI layers and images, checked against umoci.

use std::fs;

use serde_json::json;
use tar::EntryType::{Directory, Link, Regular, Symlink};

use crate::common::{Dir, TestEnv, assert_contains, exit};
use crate::place::{files_under, flip_byte, number};
use crate::tars::crafted;

/// The image `image:v1` with these layers.
fn build_image(env: &TestEnv, layers: &[&str]) {
    env.sh("umoci init --layout image; umoci new --image image:v1");
    for layer in layers {
        env.sh(&format!(
            "umoci raw add-layer --history.created_by 'add {layer}' --image image:v1 {layer}"
        ));
    }
}

fn unpacked(env: &TestEnv) -> Dir {
    let rootless = if crate::common::is_root() { "" } else { "--rootless" };
    env.sh(&format!("umoci raw unpack {rootless} --image image:v1 unpacked"));
    env.dir("unpacked")
}

fn checked_out(env: &TestEnv, repo: &str) -> Dir {
    let out = env.spare();
    env.sbx(&format!("checkout main --repo {repo} --to")).arg(out.path()).ok();
    out
}

/// Whiteouts of every kind, in awkward orders, and paths through what lies below.
fn write_awkward_layers(env: &TestEnv) {
    let lower = [
        ("./", Directory, ""),
        ("usr/", Directory, ""),
        ("usr/lib/", Directory, ""),
        ("usr/lib/old", Regular, "old"),
        ("lib", Symlink, "/usr/lib"),
        ("opaque/", Directory, ""),
        ("opaque/hidden", Regular, "x"),
        ("gone/", Directory, ""),
        ("gone/inner", Regular, "x"),
        ("swap", Regular, "a file first"),
        ("one", Regular, "linked"),
        ("usr/lib/stays", Regular, "x"),
        ("was-link", Symlink, "usr/lib"),
        ("two", Link, "one"),
    ];
    let upper = [
        ("opaque/", Directory, ""),
        ("opaque/new", Regular, "before the marker"),
        ("opaque/.wh..wh..opq", Regular, ""),
        (".wh.gone", Regular, ""),
        (".wh.never", Regular, ""),
        ("lib/through", Regular, "through a symlink"),
        ("lib/.wh.old", Regular, ""),
        ("swap/", Directory, ""),
        ("/swap/absolute", Regular, "x"),
        ("three", Link, "one"),
        ("was-link/", Directory, ""),
        ("was-link/.wh..wh..opq", Regular, ""),
        ("two", Regular, "linked"),
    ];
    env.write("lower.tar", crafted(&lower));
    env.write("upper.tar", crafted(&upper));
}

#[test]
fn an_image_is_what_umoci_unpacks_in_every_wrapping() {
    let env = TestEnv::new();
    write_awkward_layers(&env);
    build_image(&env, &["lower.tar", "upper.tar"]);
    env.sh("umoci config --image image:v1 --config.env A=b; tar -C image -cf image.tar .; tar -C image -czf image.tgz .");
    let theirs = unpacked(&env).snapshot().without_mtimes();
    for file in ["image", "image.tar", "image.tgz"] {
        assert_eq!(number(&env.sbx(&format!("import {file} --repo {file}")).json()["commits"]), 2);
        checked_out(&env, file).snapshot().without_mtimes().assert_eq(&theirs);
    }
    let shown = env.sbx("show main --repo image").ok();
    assert_contains(&shown, "add upper.tar");
    assert_contains(&shown, "A=b");
    assert_eq!(env.sbx("cat main~1:gone/inner --repo image").ok(), "x");

    env.sbx("import lower.tar --repo layers").ok();
    env.sbx("import upper.tar --repo layers --format oci-layer").ok();
    checked_out(&env, "layers").snapshot().without_mtimes().assert_eq(&theirs);
    env.sbx("import image.tar --repo plain --format tar").ok();
    assert!(checked_out(&env, "plain").has("oci-layout"));
}

#[test]
fn umoci_applies_exported_layers() {
    let env = TestEnv::new();
    let ws = env.workspace("ws");
    ws.sh("mkdir -p keep gone/deep dir; echo x > gone/deep/x; echo f > file; echo d > dir/d; head -c 300000 /dev/urandom > keep/big
        echo a > a; ln a b; echo c > c; ln -s a link; truncate -s 1M holes; setfattr -n user.k -v v a");
    ws.commit("first");
    ws.sh("rm -r gone file dir link; mkdir file; echo in > file/in; echo now > dir; cp -a b b2; mv b2 b; ln c keep/c; chmod 700 keep");
    ws.commit("second");
    ws.sbx("export main~1 --format oci-layer -o ../1.tar").ok();
    ws.sbx("export main --format oci-layer --base main~1 -o ../2.tar").ok();
    assert!(env.metadata("2.tar").len() < 50_000);
    build_image(&env, &["1.tar", "2.tar"]);
    unpacked(&env).snapshot().without_mtimes().assert_eq(&ws.snapshot().without_mtimes());

    ws.sbx("import ../2.tar --base main~1 --branch again").ok();
    env.sbx("checkout again --repo ws --to again").ok();
    env.dir("again").snapshot().assert_eq(&ws.snapshot());
}

#[test]
fn a_docker_save_archive_is_imported_and_checked() {
    let env = TestEnv::new();
    write_awkward_layers(&env);
    build_image(&env, &["lower.tar", "upper.tar", "lower.tar"]);
    let [lower, upper] = ["lower.tar", "upper.tar"]
        .map(|file| env.sh(&format!("sha256sum {file}"))[..64].to_owned());
    let (repeat, config) = ("e".repeat(64), format!("{}.json", "c".repeat(64)));
    let layers = [&lower, &upper, &repeat].map(|name| format!("{name}/layer.tar"));
    let saved = env.mkdir("saved");
    saved.sh(&format!(
        "mkdir {lower} {upper} {repeat}; cp ../lower.tar {}; cp ../upper.tar {}; ln -s ../{} {}",
        layers[0], layers[1], layers[0], layers[2]
    ));
    let diff_ids = [&lower, &upper, &lower].map(|hex| format!("sha256:{hex}"));
    saved.write(&config, json!({"rootfs": {"type": "layers", "diff_ids": diff_ids}}).to_string());
    saved.write(
        "manifest.json",
        json!([{"Config": config, "RepoTags": ["box:latest"], "Layers": layers}]).to_string(),
    );
    saved.sh("tar -cf ../saved.tar *");
    assert_eq!(number(&env.sbx("import saved.tar --repo r --image box").json()["commits"]), 3);
    checked_out(&env, "r")
        .snapshot()
        .without_mtimes()
        .assert_eq(&unpacked(&env).snapshot().without_mtimes());

    flip_byte(&saved.join(&layers[1]), 1024);
    assert_contains(&env.sbx("import saved --repo bad").fails(exit::DAMAGED), &upper);
    assert_eq!(env.sbx("repo list -q").ok(), "r\n");
}

#[test]
fn one_of_several_images_must_be_chosen() {
    let env = TestEnv::new();
    write_awkward_layers(&env);
    build_image(&env, &["lower.tar"]);
    env.sh("umoci tag --image image:v1 alias");
    env.sbx("import image --repo same").ok();
    env.sh("umoci raw add-layer --image image:v1 --tag v2 upper.tar");
    assert_contains(&env.sbx("import image --repo r").fails(exit::USAGE), "v2");
    env.sbx("import image --repo r --image v3").fails(exit::NOT_FOUND);
    assert_eq!(number(&env.sbx("import image --repo r --image v2").json()["commits"]), 2);
}

#[test]
fn a_blob_that_fails_its_digest_imports_nothing() {
    let env = TestEnv::new();
    write_awkward_layers(&env);
    build_image(&env, &["lower.tar", "upper.tar"]);
    env.sh("umoci gc --layout image");
    let blobs = files_under(&env.join("image/blobs"));
    assert_eq!(blobs.len(), 4);
    for blob in blobs {
        let good = fs::read(&blob).unwrap();
        flip_byte(&blob, good.len() as u64 / 2);
        assert_contains(&env.sbx("import image --repo r").fails(exit::DAMAGED), "digest");
        fs::write(blob, good).unwrap();
    }
    env.mkdir("plain");
    assert_contains(&env.sbx("import plain --repo r").fails(exit::FAILED), "commit --dir");
    assert_eq!(env.sbx("repo list -q").ok(), "");
}

#[test]
fn a_layout_is_an_image_whatever_comes_with_it() {
    let env = TestEnv::new();
    write_awkward_layers(&env);
    build_image(&env, &["lower.tar"]);
    env.sh("mkdir -p image/{ingest,many}; touch image/many/{1..300}; cd image
            tar -cf ../few.tar ingest oci-layout blobs index.json
            tar -czf ../many.tgz many index.json blobs oci-layout");
    for file in ["few.tar", "many.tgz"] {
        env.sbx(&format!("import {file} --repo {file}")).ok();
        assert_eq!(env.sbx(&format!("cat main:one --repo {file}")).ok(), "linked");
        assert_eq!(env.sbx(&format!("log -q --repo {file}")).ok().lines().count(), 1);
    }
}
