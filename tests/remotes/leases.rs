//! How long a remote keeps what a lazy reader relies on.

use std::fs;

use serde_json::Value;

use crate::common::{MIB, TestEnv, assert_contains, exit, noise, wait_until};
use crate::place::{Host, Place, bytes_under, files_under};

const DAY: i64 = 86_400;

/// A writer, and a reader that has pulled its `main` and `side` lazily. Only `side` has `file`.
fn lent(place: &Place) -> (Host, Host) {
    let (writer, reader) = (place.host(), place.host_in(TestEnv::direct()));
    writer.commit_noise("small", 1, 100);
    writer.write("file", noise(2, MIB));
    writer.sh("sbx commit -b side; sbx push --all");
    reader.sbx("pull --all --lazy").ok();
    (writer, reader)
}

/// Makes the reader's lease as it would be `days` later.
fn age(place: &Place, reader: &Host, days: i64) {
    let [file] = &files_under(&place.path().join("leases"))[..] else { panic!("not one lease") };
    let text = fs::read_to_string(file).unwrap();
    let mut lease: Value = serde_json::from_str(text.split_once('\n').unwrap().1).unwrap();
    lease["until"] = (lease["until"].as_i64().unwrap() - days * DAY).into();
    let json = lease.to_string();
    let hash = blake3::hash(json.as_bytes()).to_hex();
    fs::write(file, format!("sbx lease 1 {}\n{json}", &hash[..32])).unwrap();
    age_marks(reader, days);
}

/// The store renews a lease once its own copy is a day old.
fn age_marks(reader: &Host, days: i64) {
    let store = reader.env.store().display();
    reader.sh(&format!("touch -cd '{days} days ago' {store}/remotes/*/lease"));
}

/// Whether the remote still has `file` once its branch is deleted and gc has run.
fn survives_gc(place: &Place, writer: &Host) -> bool {
    writer.sh("sbx push origin side; sbx push origin --delete side; sbx gc --remote --now");
    bytes_under(&place.path().join("packs")) > MIB
}

#[test]
fn a_lease_runs_out_after_thirty_days() {
    let place = Place::directory();
    let (writer, reader) = lent(&place);
    age(&place, &reader, 29);
    assert!(survives_gc(&place, &writer));
    age(&place, &reader, 2);
    assert!(!survives_gc(&place, &writer));
    assert!(files_under(&place.path().join("leases")).is_empty());
    assert!(reader.sbx("cat main:small").bytes() == noise(1, 100));
    assert_contains(&reader.sbx("cat side:file").fails(exit::DAMAGED), "is missing");

    writer.sbx("push origin side").ok();
    reader.sbx("pull origin side --lazy").ok();
    assert!(reader.sbx("cat side:file").bytes() == noise(2, MIB));
}

#[test]
fn a_pull_or_a_running_server_renews_it() {
    let place = Place::directory();
    let (writer, reader) = lent(&place);
    age(&place, &reader, 29);
    reader.sbx("pull origin main --lazy").ok();
    age(&place, &reader, 29);
    let lease = || fs::read(&files_under(&place.path().join("leases"))[0]).ok();
    let (old, server) = (lease(), reader.env.serve(""));
    wait_until("the lease is renewed", || lease() != old);
    drop(server);
    age(&place, &reader, 29);
    assert!(survives_gc(&place, &writer));
    assert!(reader.sbx("cat side:file").bytes() == noise(2, MIB));
}

/// The full pull brought nothing of the pruned parent, and still ended the use of the remote.
#[test]
fn work_on_a_pruned_lazy_commit_is_made_whole_by_a_full_pull() {
    let place = Place::directory();
    let (_, reader) = lent(&place);
    reader.sh("sbx checkout side; sbx status; echo new > new; sbx commit");
    reader.sh("sbx prune --keep-last 1; sbx pull --all");
    fs::remove_dir_all(place.path()).unwrap();
    assert!(reader.sbx("cat side:file").bytes() == noise(2, MIB));
    reader.sbx("verify").ok();
}

/// The renewed lease named no commit that had the file, though a local one still needed it.
#[test]
fn what_was_taken_from_a_dropped_commit_is_fetched_before_its_lease_ends() {
    for meanwhile in ["", "rm store/remotes/*/lease"] {
        let place = Place::directory();
        let (writer, reader) = lent(&place);
        reader
            .env
            .sh("sbx --repo ws restore side file; sbx --repo ws branch -d side; sbx gc --now");
        age(&place, &reader, 2);
        reader.env.sh(meanwhile);
        reader.sbx("pull origin main --lazy").ok();
        assert!(!survives_gc(&place, &writer));
        assert!(reader.sbx("cat main:file").bytes() == noise(2, MIB));
    }
}

#[test]
fn it_is_fetched_also_from_a_tree_that_a_purge_has_left_incomplete() {
    let place = Place::directory();
    let (writer, reader) = lent(&place);
    writer.commit_noise("secret", 3, 1000);
    writer.sh("rm file; sbx commit; sbx push");
    reader.sbx("pull --all --lazy").ok();
    reader.env.sh("sbx --repo ws restore side~1 file");
    writer.sh("sbx prune --remote --keep-last 1; sbx purge secret --remote origin --yes");
    reader.env.sh("sbx --repo ws branch -d side; sbx gc --now");
    age(&place, &reader, 2);
    reader.sbx("pull origin side --lazy").ok();
    writer.sbx("gc --remote --now").ok();
    fs::remove_dir_all(place.path()).unwrap();
    assert!(reader.sbx("cat main:file").bytes() == noise(2, MIB));
}

/// A full pull found nothing left to fetch there, and ended the use of the remote.
#[test]
fn a_remote_that_looks_empty_for_a_while_is_still_relied_on() {
    let place = Place::directory();
    let ((_, reader), away) = (lent(&place), place.path().with_file_name("away"));
    fs::rename(place.path(), &away).unwrap();
    age_marks(&reader, 2);
    reader.sbx("pull --all").ok();
    assert!(!place.path().exists());
    fs::rename(&away, place.path()).unwrap();
    assert!(reader.sbx("cat side:file").bytes() == noise(2, MIB));
}
