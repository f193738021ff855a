//! Branches, tags, annotations and repos, as commands.

use std::collections::BTreeMap;

use sbx_store::history::{Context, NOTES, REFS, RefKind, SAVED, SETTINGS, WorkspaceError, ref_key};
use sbx_store::objects::CommitId;
use sbx_store::storage::{Intent, Lookup, key};
use sbx_store::{Error, Result, Store, Task};

use super::undo::{LAST, push_undo, push_undo_always};
use super::workspaces::check_unfollowed;
use crate::capture::{check_metadata, overlay};

/// Makes a branch or a tag at `revision`; with `force`, moves one that exists.
pub fn create_ref(
    store: &Store,
    task: &Task,
    context: &Context,
    kind: RefKind,
    name: &str,
    revision: &str,
    force: bool,
) -> Result<CommitId> {
    let repo = context.repo()?;
    let commit = store.hold(store.resolve(task, context, revision)?.id)?;
    let _room = store.check_quota(task, repo, [commit.id])?;
    store.records().transact(
        task,
        context.intent(kind.noun(), format!("{name} at {}", commit.id.short())),
        |transaction| {
            let set = if force { Store::set_ref } else { Store::add_ref };
            set(store, transaction, repo, kind, name, commit.id)?;
            push_undo(transaction).map(|()| commit.id)
        },
    )
}

/// Returns where it pointed.
pub fn delete_ref(
    store: &Store,
    task: &Task,
    context: &Context,
    kind: RefKind,
    name: &str,
) -> Result<CommitId> {
    let repo = context.repo()?;
    store.repo(task, repo)?;
    let key = ref_key(repo, kind, name);
    store.records().transact(
        task,
        context.intent(kind.noun(), format!("delete {name}")),
        |transaction| {
            let id =
                transaction.get(&REFS, &key)?.ok_or_else(|| Error::not_found(kind.noun(), name))?;
            if kind == RefKind::Branch {
                check_unfollowed(store, task, repo, name, None)?;
            }
            transaction.remove(&REFS, &key);
            push_undo(transaction).map(|()| id)
        },
    )
}

/// Sets annotations, or with an empty value removes them. Returns all that the commit now has.
pub fn annotate(
    store: &Store,
    task: &Task,
    context: &Context,
    revision: &str,
    changes: &BTreeMap<String, String>,
) -> Result<(CommitId, BTreeMap<String, String>)> {
    let resolved = store.resolve(task, context, revision)?;
    let repo = context.repo.as_ref().unwrap_or(&resolved.repo);
    if *repo != resolved.repo {
        return Err(Error::not_found("revision", revision));
    }
    let key = key(&[repo.as_bytes(), resolved.id.as_bytes()]);
    let intent =
        Intent { repo: Some(repo.clone()), ..context.intent("annotate", resolved.id.short()) };
    store.records().transact(task, intent, |transaction| {
        let mut notes = transaction.get(&NOTES, &key)?.unwrap_or_default();
        notes.extend(changes.clone());
        check_metadata(&notes)?;
        notes.retain(|_, value| !value.is_empty());
        if notes.is_empty() {
            transaction.remove(&NOTES, &key);
        } else {
            transaction.set(&NOTES, &key, &notes)?;
        }
        push_undo(transaction).map(|()| (resolved.id, notes))
    })
}

/// Deletes a repo's records, which `undo` brings back. With `force` its workspaces are untied.
pub fn remove_repo(store: &Store, task: &Task, repo: &str, force: bool) -> Result<()> {
    let tables = [
        REFS.name,
        NOTES.name,
        SAVED.name,
        SETTINGS.name,
        LAST.name,
        sbx_store::history::REQUESTS.name,
        overlay::UPPERS.name,
    ];
    let prefix = key(&[repo.as_bytes(), b""]);
    store.records().transact(task, Intent::new("repo rm", Some(repo), repo), |transaction| {
        store.repo(task, repo)?;
        for workspace in store.workspaces(task, Some(repo))? {
            if workspace.tie.manager.is_some() || !(force || workspace.is_missing()) {
                return Err(WorkspaceError::RepoInUse {
                    repo: repo.to_owned(),
                    dir: workspace.dir,
                }
                .into());
            }
            Store::drop_workspace(transaction, &workspace);
        }
        let of_features = store.features.iter().flat_map(|feature| feature.repo_tables);
        for table in tables.iter().chain(of_features) {
            for (key, _) in store.records().page_raw(table, &prefix, &prefix, usize::MAX)? {
                transaction.set_raw(table, &key, None);
            }
        }
        store.drop_repo(task, transaction, repo)?;
        push_undo_always(transaction)
    })
}
