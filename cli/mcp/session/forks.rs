//! A session's forks: branches named NAME/N, each with a workspace in the forks directory.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use sbx_proto::{self as proto, Scope};
use sbx_server::Error;
use serde_json::{Value, json};

use super::{MAX_ITEMS, Session, arguments, text};
use crate::context::bytes;
use crate::failure::{Failure, Result};

const MAX_FORKS: u32 = 64;
const MAX_NAME_BYTES: usize = 100;

fn check_fork_name(name: &str) -> Result {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || matches!(c, '-' | '_');
    if name.is_empty() || name.len() > MAX_NAME_BYTES || !name.chars().all(is_plain) {
        return Err(Failure::usage(
            format!("{name:?} cannot name a fork"),
            "use letters, digits, - and _",
        ));
    }
    Ok(())
}

impl Session {
    pub(super) fn scope(&self, fork: Option<String>) -> Result<Option<Scope>> {
        let Some(fork) = fork.filter(|fork| !fork.is_empty()) else {
            return Ok(Some(self.scope.clone()));
        };
        fork.split('/').try_for_each(check_fork_name)?;
        let dir = self.forks.as_ref().map(|forks| forks.join(&fork));
        if !fork.contains('/') || dir.as_ref().is_some_and(|dir| !dir.is_dir()) {
            return Err(no_such(&fork));
        }
        Ok(Some(Scope {
            dir: dir.map(bytes).unwrap_or_default(),
            branch: fork,
            ..self.scope.clone()
        }))
    }

    pub fn fork(&self, arguments: arguments::Fork) -> Result<Value> {
        let count = arguments.count.unwrap_or(1);
        if !(1..=MAX_FORKS).contains(&count) {
            return Err(Failure::usage(
                format!("{count} forks cannot be made"),
                format!("ask for 1 to {MAX_FORKS}"),
            ));
        }
        let scope = self.scope(arguments.fork)?;
        let name = arguments.name.map_or_else(|| self.free_name(), Ok)?;
        check_fork_name(&name)?;
        let reply = self.client.call(proto::ForkRequest {
            rev: self.revision(&scope, arguments.rev)?,
            scope,
            count,
            to: self
                .forks
                .as_deref()
                .map(|forks: &Path| bytes(forks.join(&name)))
                .unwrap_or_default(),
            prefix: name,
            lazy: arguments.lazy,
            ..Default::default()
        })?;
        let forks =
            reply.forks.iter().map(|fork| json!({ "fork": fork.branch, "dir": text(&fork.dir) }));
        Ok(json!({ "id": reply.id, "forks": forks.collect::<Value>(), "warnings": reply.warnings }))
    }

    fn free_name(&self) -> Result<String> {
        let mut name = "try".to_owned();
        for number in 2.. {
            let request = proto::ListRefsRequest {
                scope: self.scope(None)?,
                prefix: format!("{name}/"),
                page_size: 1,
                ..Default::default()
            };
            if self.client.call(request)?.refs.is_empty()
                && self.forks.as_ref().is_none_or(|forks| !forks.join(&name).exists())
            {
                break;
            }
            name = format!("try{number}");
        }
        Ok(name)
    }

    pub fn forks(&self, arguments: arguments::Forks) -> Result<Value> {
        let mut request = proto::ListRefsRequest {
            scope: self.scope(None)?,
            kind: proto::RefKind::Branch.into(),
            prefix: arguments.name.map(|name| name + "/").unwrap_or_default(),
            ..Default::default()
        };
        let mut forks = Vec::new();
        loop {
            let page = self.client.call(request.clone())?;
            let found = page.refs.into_iter().filter_map(|branch| {
                let dir = text(&self.scope(Some(branch.name.clone())).ok()??.dir);
                let unsaved = self.has_unsaved_work(&branch.name).ok()?;
                Some(json!({ "fork": branch.name, "dir": dir, "head": branch.id, "unsaved": unsaved }))
            });
            forks.extend(found.take(MAX_ITEMS + 1 - forks.len()));
            request.page_token = page.next_page_token;
            if request.page_token.is_empty() || forks.len() > MAX_ITEMS {
                return Ok(json!({ "forks": forks }));
            }
        }
    }

    pub fn remove_fork(
        &self,
        arguments::RemoveFork { fork, kill }: arguments::RemoveFork,
    ) -> Result<Value> {
        let reply = match self.status_of(&fork)? {
            Some(status) => self.client.call(proto::RemoveWorkspaceRequest {
                dir: status.workspace.unwrap_or_default().dir,
                delete: true,
                with_branch: true,
                discard: false,
                kill,
            })?,
            None => {
                let (scope, kind) = (self.scope(None)?, proto::RefKind::Branch.into());
                self.client.call(proto::DeleteRefRequest { scope, kind, name: fork.clone() })?;
                Default::default()
            }
        };
        Ok(json!({ "removed": fork, "saved": reply.saved, "warnings": reply.warnings }))
    }

    /// Of its files. Fails if there is no such fork.
    pub(super) fn has_unsaved_work(&self, fork: &str) -> Result<bool> {
        Ok(self.status_of(fork)?.is_some_and(|status| !status.changes.is_empty()))
    }

    /// `None` for a fork that is only a branch.
    fn status_of(&self, fork: &str) -> Result<Option<proto::StatusReply>> {
        fork.split('/').try_for_each(check_fork_name)?;
        let Some(scope) = self.scope(Some(fork.into()))?.filter(|_| self.forks.is_some()) else {
            return Ok(None);
        };
        let dir = std::fs::canonicalize(OsStr::from_bytes(&scope.dir)).map(bytes).ok();
        let status =
            self.client.call(proto::StatusRequest { scope: Some(scope), max_changes: 1 })?;
        // A plain directory there would stand for a workspace above it.
        let is_the_fork =
            |it: &proto::Workspace| Some(&it.dir) == dir.as_ref() && it.repo == self.scope.repo;
        match status.workspace.as_ref().is_some_and(is_the_fork) {
            true => Ok(Some(status)),
            false => Err(no_such(fork)),
        }
    }
}

fn no_such(fork: &str) -> Failure {
    Error::not_found(format!("no fork {fork:?}")).with_hint("the forks tool lists them").into()
}
