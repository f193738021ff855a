//! Reversing an operation.
//!
//! Each workspace, and each repo for what is done outside one, has a record that names its last
//! undoable operation. An undo puts that record back with the rest, so the next goes further back.

use bstr::BString;
use sbx_store::content::path;
use sbx_store::history::{
    Context, HEADS, NOTES, REFS, REPOS, SETTINGS, TIES, Workspace, WorkspaceError, split_ref_key,
};
use sbx_store::objects::CommitId;
use sbx_store::storage::{
    Intent, Logged, Lookup, Operation, RecordChange, Table, Transaction, key,
};
use sbx_store::{Error, ErrorKind, Fault, Result, Store};

use super::Switch;
use super::switch::{Move, switch};
use crate::driver::{Purpose, Request, interruption};

/// By repo and workspace id.
pub(super) const LAST: Table<u64> = Table::new("undo");

#[derive(Debug, thiserror::Error)]
enum UndoError {
    #[error("there is nothing to undo")]
    Nothing,
    #[error("operation {0} changed nothing that can be undone")]
    Irreversible(u64),
    #[error("operation {number} cannot be undone: a later one has changed the {what} again")]
    Overtaken { number: u64, what: String },
    #[error("operation {0} rewrote the files of another workspace")]
    Elsewhere(u64),
}

impl Fault for UndoError {
    fn kind(&self) -> ErrorKind {
        if matches!(self, Self::Nothing) { ErrorKind::NotFound } else { ErrorKind::Refused }
    }

    fn hint(&self) -> Option<String> {
        Some(match self {
            Self::Elsewhere(_) => {
                "run `sbx undo` in that workspace, which `sbx op log` names".into()
            }
            _ => "see `sbx op log`; `sbx rollback REV` returns to any commit".into(),
        })
    }
}

pub struct Undone {
    pub operation: Logged,
    /// The context's workspace afterwards.
    pub workspace: Option<Workspace>,
    pub saved: Option<CommitId>,
}

fn stack_key(intent: &Intent) -> Vec<u8> {
    let workspace = intent.workspace.map_or(Vec::new(), |id| id.to_be_bytes().into());
    key(&[intent.repo.as_deref().unwrap_or_default().as_bytes(), &workspace])
}

/// Makes this operation the next to be undone where it was asked for, if it changes anything.
pub fn push_undo(transaction: &mut Transaction) -> Result<()> {
    if transaction.has_changes()? { push_undo_always(transaction) } else { Ok(()) }
}

pub(crate) fn push_undo_always(transaction: &mut Transaction) -> Result<()> {
    let (key, number) = (stack_key(&transaction.intent), transaction.number);
    transaction.set(&LAST, &key, &number)
}

fn removes_repo(operation: &Operation) -> bool {
    operation.changes.iter().any(|change| change.table == REPOS.name && change.new.is_none())
}

/// Commits, request ids and the like stay on record; only a deleted repo gets everything back.
fn reversible_changes(operation: &Operation) -> Vec<&RecordChange> {
    let everything = removes_repo(operation);
    let is_reversible = |change: &&RecordChange| match change.table.as_str() {
        table if table == LAST.name || table == Store::LIVES.name => false,
        table if table == TIES.name => change.old.is_none() || change.new.is_none(),
        table => everything || [REFS.name, HEADS.name, NOTES.name, SETTINGS.name].contains(&table),
    };
    operation.changes.iter().filter(is_reversible).collect()
}

/// Reverses `operation`, a number or a hash prefix, or with none the context's last.
pub fn undo(request: &Request, context: &Context, operation: Option<&str>) -> Result<Undone> {
    let Request { store, task, .. } = *request;
    let locked =
        context.workspace.as_ref().map(|_| store.lock_workspace(task, context)).transpose()?;
    let logged = match operation {
        Some(name) => store.find_operation(task, name)?,
        None => {
            let repo = context.repo()?;
            let last = store.records().get(&LAST, &stack_key(&context.intent("undo", "")))?;
            match last.map(|number| store.records().operation(number)).transpose()?.flatten() {
                Some(logged) if store.shows(task, Some(repo), &logged.operation)? => logged,
                _ => return Err(UndoError::Nothing.into()),
            }
        }
    };
    let undone = &logged.operation;
    let description = format!("operation {} ({})", undone.number, undone.intent.command);
    let intent = Intent {
        workspace: undone.intent.workspace,
        ..Intent::new("undo", undone.intent.repo.as_deref(), description)
    };
    let reverse = |transaction: &mut Transaction| reverse(store, transaction, undone);
    let saved = match (undone.intent.files_before, &locked) {
        (None, locked) => {
            // Its user means the operation that was interrupted, which the log does not have.
            let mut own = locked.iter().filter(|_| operation.is_none());
            own.try_for_each(|(_, workspace)| interruption::refuse_marked(store, workspace))?;
            store.records().transact(task, intent, reverse).map(|()| None)?
        }
        (Some(before), Some((_, workspace)))
            if undone.intent.workspace == Some(workspace.tie.id) =>
        {
            check_reversible(store, store.records(), undone)?;
            let target = store.hold(before)?;
            let how = Switch { undone: undone.intent.files_after, ..Switch::default() };
            let to = Move { target, how, intent, update: Some(&reverse) };
            request
                .with_copy(workspace, Purpose::Switch, |copy| {
                    switch(store, task, workspace, copy, to)
                })?
                .saved
        }
        _ => return Err(UndoError::Elsewhere(undone.number).into()),
    };
    let workspace = locked
        .map(|(_, workspace)| Workspace::at(store.records(), &workspace.dir))
        .transpose()?
        .flatten();
    Ok(Undone { operation: logged, workspace, saved })
}

fn check_reversible(store: &Store, records: &impl Lookup, operation: &Operation) -> Result<()> {
    let number = operation.number;
    let reversible = reversible_changes(operation);
    if reversible.is_empty() && operation.intent.files_before.is_none() {
        return Err(UndoError::Irreversible(number).into());
    }
    for change in reversible {
        if records.get_raw(&change.table, &change.key)?.map(BString::from) != change.new {
            let name = split_ref_key(&change.key).filter(|_| change.table == REFS.name);
            let what = name.map_or(change.table.clone(), |(_, kind, name)| {
                format!("{} {name:?}", kind.noun())
            });
            return Err(UndoError::Overtaken { number, what }.into());
        }
        let Some(value) = change.old.as_ref().or(change.new.as_ref()) else { continue };
        if change.table == TIES.name
            && let Some(kind) = TIES.decode(value)?.manager
        {
            return Err(
                WorkspaceError::WrongKind { dir: path::as_host(&change.key).into(), kind }.into()
            );
        }
        // What comes back must still have its contents.
        match &change.old {
            Some(old) if change.table == REFS.name => drop(store.hold(REFS.decode(old)?)?),
            Some(old) if change.table == HEADS.name => {
                drop(HEADS.decode(old)?.commit.map(|id| store.hold(id)).transpose()?)
            }
            _ => {}
        }
    }
    Ok(())
}

fn reverse(store: &Store, transaction: &mut Transaction, operation: &Operation) -> Result<()> {
    check_reversible(store, transaction, operation)?;
    if let Some(repo) = &operation.intent.repo
        && transaction
            .get(&REPOS, repo.as_bytes())?
            .map_or(!removes_repo(operation), |repo| repo.born > operation.number)
    {
        return Err(Error::not_found("repo", repo));
    }
    let mut changes = reversible_changes(operation);
    let is_marker =
        |change: &&RecordChange| [LAST.name, Store::LIVES.name].contains(&&*change.table);
    for change in operation.changes.iter().filter(is_marker) {
        if transaction.get_raw(&change.table, &change.key)?.map(BString::from) == change.new {
            changes.push(change);
        } else if change.table == Store::LIVES.name && removes_repo(operation) {
            Store::restart_life(transaction, &change.key)?;
        }
    }
    for change in changes {
        transaction.set_raw(&change.table, &change.key, change.old.clone().map(Vec::from));
    }
    Ok(())
}
