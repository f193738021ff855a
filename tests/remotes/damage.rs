//! Bad addresses, and remotes whose files are not what was written.

use std::fs;

use crate::common::{MIB, TestEnv, assert_contains, assert_lacks, exit, noise};
use crate::place::{Host, Place, any_file_holds, files_under, flip_byte, sent};

fn pushed(place: &Place) -> Host {
    let host = place.host();
    host.commit_noise("file", 1, MIB);
    host.keyed("push").ok();
    host
}

#[test]
fn a_bad_address_is_refused_and_not_kept() {
    let env = TestEnv::new();
    let ws = env.workspace("ws");
    assert_contains(&ws.sbx("push").fails(exit::NOT_FOUND), "sbx remote add");
    for address in [
        "file://relative",
        "https://127.0.0.1/bucket",
        "s3://",
        "s3://key:hunter2@bucket/x",
        "s3://bucket/a//b",
        "s3://bucket/../x",
        "s3://bucket --endpoint http://key:hunter2@127.0.0.1:1",
        "s3://bucket --endpoint 127.0.0.1:1",
        "s3://bucket --endpoint http://127.0.0.1:1 --region a/b",
        "file:///tmp/x --endpoint http://127.0.0.1:1",
        &format!("file://{}/inside", env.store().display()),
    ] {
        assert_lacks(
            &ws.sbx(&format!("remote add origin {address}")).fails(exit::USAGE),
            "hunter2",
        );
    }
    assert_eq!(ws.sbx("remote list").ok(), "");
    assert!(!any_file_holds(env.store(), b"hunter2"));
}

#[test]
fn remotes_are_named_listed_and_removed() {
    let env = TestEnv::new();
    let add = |name: &str, dir: &str| {
        env.sbx(&format!("remote add --repo new {name}"))
            .arg(format!("FILE://{}/{dir}/", env.path().display()))
    };
    add("one", "with space #1 100%").ok();
    add("one", "with space #1 100%").ok();
    add("one", "other").fails(exit::REFUSED);
    env.write("source/file", "text");
    env.sbx("commit --repo new --dir source").ok();
    env.sbx("push --repo new").ok();
    assert!(env.has("with space #1 100%/manifests"));
    add("two", "other").ok();
    assert_eq!(env.sbx("remote --repo new -q").ok(), "one\ntwo\n");
    env.sbx("push --repo new").fails(exit::USAGE);
    env.sbx("push --repo new three").fails(exit::NOT_FOUND);
    env.sbx("push --repo new two nothing").fails(exit::NOT_FOUND);
    env.sbx("remote rm one --repo new").ok();
    assert_eq!(env.sbx("remote --repo new -q").ok(), "two\n");
}

#[test]
fn damage_to_any_file_is_found_and_nothing_bad_is_stored() {
    let place = Place::directory();
    let a = pushed(&place);
    let b = place.host();
    for folder in ["manifests", "indexes", "packs"] {
        let file = &files_under(&place.path().join(folder))[0];
        let good = fs::read(file).unwrap();
        let len = good.len() as u64;
        let harms: [&dyn Fn(); 5] = [
            &|| flip_byte(file, 0),
            &|| flip_byte(file, len / 2),
            &|| flip_byte(file, len - 1),
            &|| fs::write(file, &good[..good.len() / 2]).unwrap(),
            &|| fs::write(file, "").unwrap(),
        ];
        for harm in harms {
            let fresh = place.host();
            harm();
            fresh.sbx("pull").fails(exit::DAMAGED);
            assert_eq!(fresh.sbx("branch -q").ok(), "");
            fs::write(file, &good).unwrap();
        }
        flip_byte(file, len / 2);
        b.sbx("pull").fails(exit::DAMAGED);
        fs::write(file, &good).unwrap();
    }
    b.sbx("verify").ok();
    b.sbx("pull").ok();
    b.checked_out("main").snapshot().assert_eq(&a.snapshot());
}

#[test]
fn a_lazy_read_of_damaged_data_fails_until_the_remote_is_mended() {
    let place = Place::directory();
    let (_a, b) = (pushed(&place), place.host());
    b.sbx("pull --lazy").ok();
    let pack = &files_under(&place.path().join("packs"))[0];
    flip_byte(pack, MIB / 2);
    b.sbx("cat main:file").fails(exit::DAMAGED);
    flip_byte(pack, MIB / 2);
    let away = place.path().with_file_name("away");
    fs::rename(place.path(), &away).unwrap();
    b.sbx("cat main:file").fails(exit::DAMAGED);
    fs::rename(away, place.path()).unwrap();
    assert!(b.sbx("cat main:file").bytes() == noise(1, MIB));
}

#[test]
fn the_stores_notes_on_a_remote_can_be_lost() {
    let place = Place::directory();
    let (_a, b) = (pushed(&place), place.host_in(TestEnv::direct()));
    b.sbx("pull --lazy").ok();
    b.sbx("cat main:file").bytes();
    for file in files_under(&b.env.store().join("remotes"))
        .iter()
        .filter(|file| file.metadata().unwrap().len() > 30)
    {
        flip_byte(file, 30);
    }
    assert!(b.sbx("cat main:file").bytes() == noise(1, MIB));
    fs::remove_dir_all(b.env.store().join("remotes")).unwrap();
    b.sbx("verify").ok();
    assert!(b.sbx("cat main:file").bytes() == noise(1, MIB));
}

#[test]
fn nothing_is_evicted_to_a_remote_that_has_lost_a_pack() {
    let place = Place::directory();
    let a = pushed(&place);
    fs::remove_file(&files_under(&place.path().join("packs"))[0]).unwrap();
    assert_contains(&a.sbx("remote evict").run().expect(0).stderr, "stays");
    assert!(a.pack_bytes() > MIB);
}

#[test]
fn a_newer_format_is_refused_by_name() {
    let place = Place::directory();
    let a = pushed(&place);
    fs::write(place.path().join("manifests/00000000000000000002"), "sbx manifest 2 anything\n")
        .unwrap();
    for command in ["push", "pull", "gc --remote"] {
        assert_contains(&a.sbx(command).fails(exit::FAILED), "newer sbx");
    }
}

#[test]
fn gc_leaves_files_that_are_not_its_own() {
    let place = Place::directory();
    let a = pushed(&place);
    let strangers = ["packs/notes.txt", "leases/notes.txt", "manifests/notes.txt"]
        .map(|name| place.path().join(name));
    for file in &strangers {
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        fs::write(file, "mine").unwrap();
    }
    a.sbx("gc --remote --now").ok();
    assert!(strangers.iter().all(|file| file.exists()));
}

#[test]
fn a_plain_path_names_a_directory_remote() {
    let env = TestEnv::new();
    let ws = env.workspace("ws");
    ws.sh("echo text > file; sbx commit; sbx remote add origin ../new/remote; sbx push");
    let url = format!("file://{}", env.join("new/remote").display());
    assert_eq!(ws.sbx("remote list").json()["remotes"][0]["url"], url);
    assert_contains(&ws.sbx("push").ok(), "Nothing to push");
    ws.sbx("remote add other s3:bucket").fails(exit::USAGE);
}

#[test]
fn a_pulled_delta_takes_the_place_of_a_whole_copy_that_cannot_be_relied_on() {
    let (place, mut text) = (Place::directory(), noise(1, 3000));
    let (a, b) = (place.host_in(TestEnv::direct()), place.host_in(TestEnv::direct()));
    for first in [1, 2] {
        text[0] = first;
        a.write("file", &text);
        a.commit("edit");
    }
    assert!(sent(a.sbx("push")) < 6000, "the second version was to be a delta");
    let other = b.env.workspace("other");
    other.write("file", &text);
    other.commit("whole");
    let pack = &files_under(&b.env.store().join("packs"))[0];
    let bytes = fs::read(pack).unwrap();
    flip_byte(pack, bytes.windows(32).position(|it| *it == text[100..132]).unwrap() as u64);
    b.sbx("verify").run().expect(exit::DAMAGED);
    b.sbx("pull").ok();
    assert!(b.sbx("cat main:file").bytes() == text);
}
