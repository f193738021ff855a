//! A leaked secret leaves every commit, and the disk.

use std::fs;
use std::path::{Path, PathBuf};

use crate::common::{TestEnv, assert_contains, exit, noise};
use crate::number;

/// A file under `path` that holds `bytes`, which must not compress, and where.
pub fn find(path: &Path, bytes: &[u8]) -> Option<(PathBuf, u64)> {
    if let Ok(entries) = fs::read_dir(path) {
        return entries.flatten().find_map(|entry| find(&entry.path(), bytes));
    }
    // The first test is the quick way past the reserve's zeros.
    let file = fs::read(path).ok().filter(|file| file.contains(&bytes[0]))?;
    let at = file.windows(bytes.len()).position(|window| window == bytes)?;
    Some((path.into(), at as u64))
}

#[test]
fn every_version_and_every_copy_goes_and_the_rest_stays() {
    let env = TestEnv::new();
    let (ws, other) = (env.workspace("ws"), env.workspace("other"));
    let secrets = [noise(1, 2000), noise(2, 300_000)];
    let mut ids = Vec::new();
    for secret in &secrets {
        ws.write("config/key", secret);
        ws.write("config/notes", noise(secret.len() as u64, 1000));
        ids.push(ws.commit("leak"));
    }
    other.write("copy", &secrets[0]);
    other.sh("ln copy link; echo kept > kept; sbx commit");
    let is_stored = |secret: &Vec<u8>| find(env.store(), &secret[..64]).is_some();

    let preview = ws.dir("config").sbx("purge key").run().expect(exit::REFUSED);
    for part in ["config/key", "copy", "3 commits", "remotes", "is in a workspace"] {
        assert_contains(&preview.text(), part);
    }
    assert!(secrets.iter().all(is_stored));

    ws.sh("rm config/key");
    assert_eq!(number(&ws.sbx("purge config/key --yes").json()["commit_count"]), 3);
    assert!(!secrets.iter().any(is_stored));
    env.sbx("verify").ok();
    assert_contains(&ws.sbx("op log").ok(), "purge config/key");
    for (id, secret) in ids.iter().zip(&secrets) {
        ws.sbx(&format!("cat {id}:config/key")).fails(exit::NOT_FOUND);
        assert_eq!(
            ws.sbx(&format!("cat {id}:config/notes")).bytes(),
            noise(secret.len() as u64, 1000)
        );
    }
    assert_eq!(other.sh("sbx checkout main --to ../out -q > /dev/null; ls ../out"), "kept\n");
    assert_eq!(ws.sbx("status").json()["clean"], true);

    // A workspace that still has the file commits it exactly, as ever.
    other.commit("again");
    assert_eq!(other.sbx("cat main:copy").bytes(), secrets[0]);
    env.sbx("verify").ok();
}

#[test]
fn a_clean_version_that_was_a_delta_on_the_secret_is_stored_whole() {
    let env = TestEnv::new();
    let ws = env.workspace("ws");
    let mut settings = noise(1, 4000);
    ws.write("settings", &settings);
    let (leak, secret) = (ws.commit("leak"), settings[1000..1064].to_vec());
    let clean = [1, 2].map(|fill| {
        settings[1000..1064].fill(fill);
        ws.write("settings", &settings);
        (ws.commit("clean"), settings.clone())
    });
    assert!(number(&env.sbx("du").json()["totals"]["data_bytes"]) < 5000, "they were to be deltas");
    ws.sbx("purge settings --yes --rev").arg(leak).ok();
    assert_eq!(find(env.store(), &secret), None);
    for (id, bytes) in clean {
        assert_eq!(ws.sbx(&format!("cat {id}:settings")).bytes(), bytes);
    }
    env.sbx("verify").ok();
}

#[test]
fn a_secret_in_a_pruned_commit_leaves_the_disk_too() {
    let env = TestEnv::new();
    let ws = env.workspace("ws");
    ws.write("key", noise(1, 500));
    ws.write("bulk", noise(2, 500_000));
    ws.sh("sbx commit; rm key; sbx commit; sbx prune --keep-last 1");
    assert!(find(env.store(), &noise(1, 64)).is_some());
    ws.sbx("purge key --yes").ok();
    assert_eq!(find(env.store(), &noise(1, 64)), None);
    ws.sbx("purge no-such-file --yes").fails(exit::NOT_FOUND);
    ws.sbx("purge . --yes").fails(exit::USAGE);
}
