//! Bundles: history in one file.

use std::fs;

use crate::common::{MIB, TestEnv, assert_contains, exit, noise};
use crate::place::{Place, fill, flip_byte};

#[test]
fn whole_and_incremental_bundles_carry_history_exactly() {
    let (a, b) = (Place::directory().host(), TestEnv::new());
    fill(&a);
    a.commit("first");
    a.sbx("tag golden").ok();
    a.commit_noise("second", 2, 1000);
    a.sbx("export main -o").arg(b.join("whole.bundle")).ok();
    a.sh("mv big moved");
    a.commit_noise("third", 3, 1000);
    a.sbx("export main --format bundle --base main~1 -o").arg(b.join("rest")).ok();
    assert!(b.metadata("rest").len() < 10_000);

    assert_contains(&b.sbx("import rest --repo r").fails(exit::NOT_FOUND), "earlier bundle");
    for file in ["whole.bundle", "rest", "rest", "whole.bundle"] {
        b.sbx(&format!("import {file} --repo r")).ok();
    }
    assert_eq!(b.sbx("log main --repo r -q").ok(), a.sbx("log -q").ok());
    assert_eq!(b.sbx("tag --repo r -q").ok(), "golden\n");
    b.sbx("checkout main --repo r --to out").ok();
    b.dir("out").snapshot().assert_eq(&a.snapshot());
    b.sbx("verify").ok();
    // The store has the base, but only in another repo.
    b.sbx("import rest --repo stranger").fails(exit::NOT_FOUND);
}

#[test]
fn a_vm_goes_to_the_branch_that_it_came_from() {
    let (a, b) = (Place::directory().host(), TestEnv::new());
    a.commit_vm(0);
    a.commit_vm(1);
    a.sbx("export vm -o").arg(b.join("1.bundle")).ok();
    assert!(b.metadata("1.bundle").len() < 2 * MIB + 200_000, "deltas stay deltas");
    let memory = a.commit_vm(2);
    a.sbx("export vm --base vm~1 -o").arg(b.join("2.bundle")).ok();
    b.sh("sbx import 1.bundle --repo r; sbx import - --repo r < 2.bundle");
    assert!(b.sbx("cat vm:memory --repo r").bytes() == memory);
    b.sbx("verify").ok();
}

#[test]
fn a_diverged_branch_stays() {
    let (a, b) = (Place::directory().host(), Place::directory().host());
    let (theirs, ours) = (a.commit_noise("file", 1, 10), b.commit_noise("file", 2, 10));
    a.sbx("export -o").arg(b.env.join("x.bundle")).ok();
    assert_contains(&b.sbx("import ../x.bundle").fails(exit::REFUSED), "--branch");
    b.sbx("import ../x.bundle --branch theirs").ok();
    assert_eq!((b.tip("main"), b.tip("theirs")), (ours, theirs));
}

#[test]
fn a_damaged_bundle_imports_nothing_even_where_the_store_has_its_data() {
    let env = TestEnv::new();
    let ws = env.workspace("ws");
    ws.write("file", noise(1, 20_000));
    ws.commit("first");
    ws.sbx("export -o ../good.bundle").ok();
    let good = fs::read(env.join("good.bundle")).unwrap();
    let len = good.len() as u64;
    for offset in
        [11, 40, 300, len / 2].into_iter().chain((1..330).step_by(23).map(|back| len - back))
    {
        env.write("bad", &good);
        flip_byte(&env.join("bad"), offset);
        env.sbx("import bad --repo r").fails(exit::DAMAGED);
        env.write("bad", &good[..offset as usize]);
        env.sbx("import bad --repo r").fails(exit::DAMAGED);
    }
    assert_eq!(env.sbx("repo list -q").ok(), "ws\n");
}

/// The mark that gc left on the commit refused its branch, and kept its tag away.
#[test]
fn a_commit_that_gc_has_taken_can_come_back() {
    let (a, b) = (Place::directory().host(), Place::directory().host());
    let id = a.commit_noise("file", 1, 10);
    a.sbx("tag golden").ok();
    a.sbx("export -o").arg(b.env.join("x.bundle")).ok();
    b.sh("sbx import ../x.bundle; sbx undo; sbx gc --now; sbx import ../x.bundle");
    assert_eq!([b.tip("main"), b.tip("golden")], [id.clone(), id]);
    b.sbx("verify").ok();
}

#[test]
fn a_bundle_of_a_commit_on_no_branch_names_none() {
    let (a, b) = (Place::directory().host(), TestEnv::new());
    let id = a.commit_noise("file", 1, 10);
    a.sh(&format!("sbx checkout {id}; sbx export -o {}", b.join("a.bundle").display()));
    let ws = b.workspace("ws");
    ws.sh("sbx commit -b other --allow-empty");
    assert_contains(&ws.sbx("import ../a.bundle").fails(exit::REFUSED), "other");
}
