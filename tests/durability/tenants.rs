//! A repo sees nothing of a deleted namesake.

use sbx_store::history::{Context, RefKind};
use sbx_store::objects::Timestamp;
use sbx_store::{ErrorKind, Result, Store, Task};
use sbx_work::driver::Request;
use sbx_work::verbs;

use crate::common::TestEnv;
use crate::lab::{self, REPO, task, version};

fn tenant() -> Task {
    Task::new("tenant").seeing_only(|repo| repo == REPO).since(Timestamp::now())
}

fn seen(store: &Store, task: &Task, repo: Option<&str>) -> Vec<u64> {
    store.operations(task, repo, u64::MAX).map(|logged| logged.unwrap().operation.number).collect()
}

fn undo(store: &Store, task: &Task, operation: Option<u64>) -> Result<()> {
    let (context, name) = (Context::of_branch(REPO, "main"), operation.map(|it| it.to_string()));
    verbs::undo(&Request::new(store, task), &context, name.as_deref()).map(drop)
}

/// Returns the number of the removal.
fn remove(store: &Store, task: &Task) -> u64 {
    verbs::remove_repo(store, task, REPO, false).unwrap();
    store.records().newest()
}

#[track_caller]
fn assert_out_of_reach(store: &Store, task: &Task, operation: Option<u64>) {
    assert_eq!(undo(store, task, operation).unwrap_err().kind(), ErrorKind::NotFound);
    assert_eq!(store.read_ref(REPO, RefKind::Branch, "private").unwrap(), None);
}

#[test]
fn a_new_tenant_can_neither_list_nor_undo_what_the_last_one_did() {
    let env = TestEnv::direct();
    let store = Store::try_open(env.store()).unwrap();
    let old = tenant();
    lab::commit(&store, "private", &env.join("old"), &version(0)).unwrap();
    let removal = remove(&store, &task());
    assert_eq!(seen(&store, &old, None), [removal, 1]);

    let new = tenant();
    assert_eq!(seen(&store, &new, None), [0; 0]);
    [None, Some(removal)].into_iter().for_each(|it| assert_out_of_reach(&store, &new, it));

    let id = lab::commit(&store, "main", &env.join("new"), &version(1)).unwrap();
    for (task, repo) in [(&new, None), (&old, None), (&task(), Some(REPO))] {
        assert_eq!(seen(&store, task, repo), [removal + 1]);
    }
    assert_eq!(seen(&store, &task(), None).len(), 3);
    let hash = store.records().operation(removal).unwrap().unwrap().hash.to_string();
    assert!(store.find_operation(&new, &hash).is_err());

    remove(&store, &new);
    assert_out_of_reach(&store, &new, Some(removal));
    undo(&store, &new, None).unwrap();
    assert_eq!(store.read_ref(REPO, RefKind::Branch, "main").unwrap(), Some(id));
    undo(&store, &new, None).unwrap();
    assert_out_of_reach(&store, &new, None);
}

#[test]
fn a_repo_that_the_owner_brings_back_sees_nothing_of_the_one_in_between() {
    let env = TestEnv::direct();
    let store = Store::try_open(env.store()).unwrap();
    let (old, id) = (tenant(), lab::commit(&store, "main", &env.join("old"), &version(0)).unwrap());
    let first = remove(&store, &task());
    lab::commit(&store, "private", &env.join("new"), &version(1)).unwrap();
    let second = remove(&store, &task());

    undo(&store, &task(), Some(first)).unwrap();
    assert_eq!(store.read_ref(REPO, RefKind::Branch, "main").unwrap(), Some(id));
    assert_eq!(seen(&store, &old, None), [second + 1]);
    remove(&store, &old);
    assert_out_of_reach(&store, &old, Some(second));
}
