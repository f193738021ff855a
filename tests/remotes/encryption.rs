//! Encrypted remotes and bundles.

use std::fs;
use std::path::PathBuf;

use crate::common::{MIB, TestEnv, assert_contains, exit, noise};
use crate::place::{Host, Place, any_file_holds, bytes_under, files_under, flip_byte};

fn pushed(place: &Place) -> Host {
    let host = place.host_in(TestEnv::direct());
    host.commit_noise("file", 1, MIB);
    host.sbx("push").ok();
    host
}

/// A host that takes the remote to have these options.
fn host_with(place: &Place, options: &str) -> Host {
    let env = TestEnv::direct();
    let ws = env.workspace("ws");
    ws.sbx(&format!("remote add origin {} {options}", place.url())).ok();
    Host { ws, env }
}

#[test]
fn the_remote_shows_no_contents_names_or_ids() {
    let places = [Place::directory().shared(), Place::directory().shared().encrypted()];
    let [plain, encrypted] = places.map(|place| {
        let host = place.host_of(TestEnv::direct(), "secret-repo");
        host.write("secret-path", noise(1, MIB));
        let id = host.sbx("commit -q -b secret-branch -m secret-message").line();
        host.sh("sbx annotate HEAD secret-note=1; sbx push; sbx remote evict");
        let names = format!("{:?}", files_under(&place.path()));
        let raw_id =
            Vec::from_iter((0..16).map(|at| u8::from_str_radix(&id[2 * at..][..2], 16).unwrap()));
        let needles = [b"secret-".to_vec(), noise(1, 32), id.into_bytes(), raw_id];
        let shown = needles.iter().filter(|needle| any_file_holds(&place.path(), needle)).count();
        assert!(host.sbx("cat HEAD:secret-path").bytes() == noise(1, MIB));
        let is_frame = |file: &PathBuf| fs::read(file).unwrap().starts_with(b"sbxF");
        let shown = shown + usize::from(files_under(&place.path()).iter().any(is_frame));
        (shown + usize::from(names.contains("secret")), bytes_under(&place.path()))
    });
    assert_eq!([plain.0, encrypted.0], [6, 0]);
    assert!(encrypted.1 < plain.1 * 101 / 100);
}

#[test]
fn any_change_to_a_file_is_detected() {
    let place = Place::directory().encrypted();
    let (a, b) = (pushed(&place), place.host_in(TestEnv::direct()));
    let files = files_under(&place.path());
    assert_eq!(files.len(), 4, "{files:?}");
    for (file, other) in files.iter().zip(files.iter().cycle().skip(1)) {
        let good = fs::read(file).unwrap();
        let len = good.len() as u64;
        let harms: [&dyn Fn(); 5] = [
            &|| flip_byte(file, 0),
            &|| flip_byte(file, len / 2),
            &|| flip_byte(file, len - 1),
            &|| fs::write(file, &good[..good.len() / 2]).unwrap(),
            &|| _ = fs::copy(other, file).unwrap(),
        ];
        for harm in harms {
            harm();
            place.host_in(TestEnv::direct()).sbx("pull").fails(exit::DAMAGED);
            fs::write(file, &good).unwrap();
        }
    }
    a.sh("echo more > more; sbx commit; sbx push");
    b.sbx("pull").ok();
    fs::remove_file(files_under(&place.path().join("manifests")).pop().unwrap()).unwrap();
    assert_contains(&b.sbx("pull").fails(exit::DAMAGED), "gone back");
}

#[test]
fn a_changed_pack_is_mended_by_a_push_once_it_is_found() {
    let place = Place::directory().encrypted();
    let a = pushed(&place);
    flip_byte(&files_under(&place.path().join("packs"))[0], MIB / 2);
    assert_contains(&a.sbx("remote evict").run().expect(0).stderr, "stays");
    a.sbx("push").ok();
    place.cloned().snapshot().assert_eq(&a.snapshot());
}

#[test]
fn a_wrong_or_missing_key_is_named_as_such() {
    let (place, plain) = (Place::directory().encrypted(), Place::directory());
    let _hosts = (pushed(&place), pushed(&plain));
    let other = Place::directory().encrypted();
    let (wrong, before) = (format!("--key {}", other.key().display()), files_under(&place.path()));
    for (place, options, complaint) in [
        (&place, "", "is encrypted"),
        (&place, &wrong, "does not open"),
        (&plain, &wrong, "is not encrypted"),
    ] {
        let host = host_with(place, options);
        host.commit_noise("file", 2, 10);
        for command in ["pull", "push --force-with-lease", "gc --remote --now"] {
            assert_contains(&host.sbx(command).fails(exit::FAILED), complaint);
        }
    }
    assert_eq!(files_under(&place.path()), before);
    let env = TestEnv::direct();
    env.write("junk", "not a key");
    env.sbx("remote add origin r --repo r --key junk").fails(exit::USAGE);
    env.sbx("remote add origin r --repo r --key absent").fails(exit::NOT_FOUND);
    env.sbx("key new junk").fails(exit::REFUSED);
    assert_eq!(env.sh("sbx key new key >/dev/null; stat -c %a key; cat junk"), "600\nnot a key");
}

#[test]
fn the_key_changes_and_the_data_stays() {
    let place = Place::directory().encrypted();
    let (a, b, late) =
        (pushed(&place), place.host_in(TestEnv::direct()), place.host_in(TestEnv::direct()));
    b.sbx("pull --lazy").ok();
    let old = a.sbx("key list -q").line();
    let (new, file) = (a.env.sbx("key new next -q").line(), a.env.join("next"));
    let packs = files_under(&place.path().join("packs"));
    a.sbx(&format!("key rm {old}")).fails(exit::REFUSED);
    assert_eq!(a.sbx("key change --keep-old -q").arg(&file).ok().lines().count(), 2);
    late.sbx("pull").ok();
    assert_eq!(b.sbx("key change -q").arg(&file).line(), new);
    assert_contains(&late.sbx("pull").fails(exit::FAILED), "does not open");
    fs::remove_file(place.key()).unwrap();
    late.sbx("key change").arg(&file).ok();
    late.sbx("pull").ok();
    assert!(b.sbx("cat main:file").bytes() == noise(1, MIB));
    assert_eq!(files_under(&place.path().join("packs")), packs);
}

#[test]
fn of_hosts_that_change_keys_at_once_none_is_locked_out() {
    let place = Place::directory().encrypted();
    let first = pushed(&place);
    let hosts = [(); 6].map(|()| place.host_in(TestEnv::direct()));
    hosts.iter().for_each(|host| drop(host.env.sbx("key new next").ok()));
    for change in hosts.each_ref().map(|host| host.sbx("key change --keep-old ../next").spawn()) {
        change.wait().expect(0);
    }
    let old = first.sbx("key list").json()["own"].as_str().unwrap().to_owned();
    assert_eq!(hosts[0].sbx(&format!("key rm -q {old}")).ok().lines().count(), 6);
    hosts.iter().for_each(|host| drop(host.sbx("pull --lazy").ok()));
    assert_contains(&first.sbx("pull").fails(exit::FAILED), "does not open");
    assert!(!any_file_holds(&place.path(), old.as_bytes()));
}

#[test]
fn a_change_of_keys_that_was_cut_short_works_and_is_finished_by_the_next() {
    let place = Place::directory().encrypted();
    let (a, b, marker) = (pushed(&place), place.host(), place.path().join("sbx-remote"));
    let before = fs::read(&marker).unwrap();
    a.sh("sbx key new ../next; sbx key change ../next");
    fs::write(&marker, before).unwrap();
    a.sh("sbx pull; sbx key list");
    assert_contains(&b.sbx("pull").fails(exit::FAILED), "does not open");
}

#[test]
fn records_of_keys_that_are_lost_or_left_over_change_nothing() {
    let place = Place::directory().encrypted();
    let a = pushed(&place);
    a.sh("for n in 1 2; do sbx key new ../$n; sbx key change --keep-old ../$n; done");
    let changes = files_under(&place.path().join("keys"));
    let last = fs::read(&changes[1]).unwrap();
    fs::remove_file(&changes[1]).unwrap();
    assert_eq!(a.sbx("key list -q").ok().lines().count(), 3);

    fs::remove_dir_all(place.path()).unwrap();
    let b = pushed(&place);
    fs::create_dir(place.path().join("keys")).unwrap();
    fs::write(&changes[1], last).unwrap();
    assert_eq!(b.sbx("key list -q").ok().lines().count(), 1);
    place.cloned().snapshot().assert_eq(&b.snapshot());
}

#[test]
fn a_host_that_knew_the_place_as_plain_sends_nothing_once_it_is_encrypted() {
    let place = Place::directory().shared().encrypted();
    let early = host_with(&place, "");
    early.commit_noise("file", 7, 1000);
    early.sbx("push").ok();
    fs::remove_dir_all(place.path()).unwrap();
    let _new = pushed(&place);
    assert_contains(&early.sbx("push").fails(exit::FAILED), "is encrypted");
    assert!(!any_file_holds(&place.path(), &noise(7, 32)));
}

#[test]
fn a_lost_key_record_is_not_replaced_by_a_new_one() {
    let place = Place::directory().encrypted();
    let (a, b) = (pushed(&place), place.host());
    fs::remove_file(place.path().join("sbx-remote")).unwrap();
    b.commit_noise("file", 2, 10);
    assert_contains(&b.sbx("push").fails(exit::DAMAGED), "sbx-remote");
    a.sbx("push").ok();
    place.cloned().snapshot().assert_eq(&a.snapshot());
}

#[test]
fn a_bundle_can_be_encrypted() {
    let env = TestEnv::new();
    let ws = env.workspace("ws");
    ws.write("file", noise(1, 100_000));
    ws.commit("first");
    env.sh("sbx key new key; sbx key new other; sbx -C ws export -o ../a.bundle --key ../key");
    ws.sbx("export -o ../a.tar --key ../key").fails(exit::USAGE);
    let good = fs::read(env.join("a.bundle")).unwrap();
    assert!(!good.windows(32).any(|window| window == noise(1, 32)));
    assert_contains(&env.sbx("import a.bundle --repo r").fails(exit::FAILED), "is encrypted");
    assert_contains(
        &env.sbx("import a.bundle --repo r --key other").fails(exit::FAILED),
        "does not open",
    );
    for offset in [35, 60, good.len() / 2, good.len() - 1] {
        env.write("bad", &good);
        flip_byte(&env.join("bad"), offset as u64);
        env.sbx("import bad --repo r --key key").fails(exit::DAMAGED);
        env.write("bad", &good[..offset.max(47)]);
        env.sbx("import bad --repo r --key key").fails(exit::DAMAGED);
    }
    let other = TestEnv::new();
    other.sbx("import - --repo r --key").arg(env.join("key")).stdin(good).ok();
    assert!(other.sbx("cat main:file --repo r").bytes() == noise(1, 100_000));
}
