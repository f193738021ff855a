//! Repos, settings and verification.

use std::collections::HashMap;

use sbx_proto::{
    self as proto, GetConfigReply, GetConfigRequest, ListReposReply, ListReposRequest,
    RemoveRepoReply, RemoveRepoRequest, SetConfigReply, SetConfigRequest, VerifyReply,
    VerifyRequest,
};
use sbx_store::Store;
use sbx_store::history::RefKind;
use sbx_work::verbs;

use super::convert;
use super::place::{self, given};
use crate::Result;
use crate::call::Call;
use crate::grant::Need;
use crate::paging::Page;
use crate::service::Service;

pub(super) fn list_repos(
    service: &Service,
    call: &Call,
    request: ListReposRequest,
) -> Result<ListReposReply> {
    let store = &service.store;
    let names = store.repos(&call.task)?.into_iter();
    let repos = names.map(|name| (name.clone(), proto::Repo { name, ..proto::Repo::default() }));
    let mut page = Page::new(request.page_size, &request.page_token)?.fill(repos);
    let mut workspaces: HashMap<_, u64> = HashMap::new();
    for workspace in store.workspaces(&call.task, None)? {
        *workspaces.entry(workspace.tie.repo).or_default() += 1;
    }
    for repo in &mut page.items {
        let count =
            |kind| store.refs(&repo.name, kind, "", "", usize::MAX).map(|refs| refs.len() as u64);
        (repo.branches, repo.tags) = (count(RefKind::Branch)?, count(RefKind::Tag)?);
        repo.workspaces = workspaces.get(&repo.name).copied().unwrap_or(0);
    }
    Ok(ListReposReply { repos: page.items, next_page_token: page.next_token })
}

pub(super) fn remove_repo(
    service: &Service,
    call: &Call,
    request: RemoveRepoRequest,
) -> Result<RemoveRepoReply> {
    call.check_repo(&request.repo)?;
    verbs::remove_repo(&service.store, &call.task, &request.repo, request.force)?;
    Ok(RemoveRepoReply { repo: request.repo })
}

pub(super) fn get_config(
    service: &Service,
    call: &Call,
    request: GetConfigRequest,
) -> Result<GetConfigReply> {
    let repo = place::optional_repo(call, &request.repo)?;
    Ok(GetConfigReply {
        settings: verbs::config(&service.store, &call.task, repo, given(&request.key))?,
    })
}

pub(super) fn set_config(
    service: &Service,
    call: &Call,
    request: SetConfigRequest,
) -> Result<SetConfigReply> {
    let repo = place::optional_repo(call, &request.repo)?;
    call.require(need_to_set(repo, &request.key))?;
    verbs::set_config(&service.store, &call.task, repo, &request.key, &request.value)?;
    Ok(SetConfigReply { key: request.key, value: request.value.trim().to_owned() })
}

/// A quota that its own tenant could lift would bound nothing.
pub(super) fn need_to_set(repo: Option<&str>, key: &str) -> Need {
    if repo.is_none() || key.to_lowercase().contains("quota") { Need::Store } else { Need::Admin }
}

pub(super) fn verify(
    service: &Service,
    call: &Call,
    request: VerifyRequest,
) -> Result<VerifyReply> {
    let verify = if request.local { Store::verify_local } else { Store::verify };
    let report = verify(&service.store, &call.task, given(request.operation_hash.trim()))?;
    Ok(VerifyReply {
        ok: report.damage.is_empty() && (request.local || report.unchecked_objects == 0),
        remote_objects: report.remote_objects,
        unchecked_objects: report.unchecked_objects,
        operations: report.operations,
        commits: report.commits,
        packs: report.packs,
        objects: report.objects,
        bytes: report.bytes,
        damage: report.damage.into_iter().map(damage).collect(),
        ..VerifyReply::default()
    })
}

pub(crate) fn damage(damage: sbx_store::maintenance::Damage) -> proto::Damage {
    proto::Damage {
        problem: damage.problem,
        repo: damage.repo.unwrap_or_default(),
        commit: convert::id(damage.commit),
        path: damage.path.unwrap_or_default().into(),
    }
}
