use sbx_proto as proto;
use sbx_store::maintenance::{BranchUsage, RepoUsage, Totals};

use crate::Result;
use crate::call::Call;
use crate::handlers::place::optional_repo;
use crate::service::Service;

pub(super) fn disk_usage(
    service: &Service,
    call: &Call,
    request: proto::DiskUsageRequest,
) -> Result<proto::DiskUsageReply> {
    let usage = service.store.usage(&call.task, optional_repo(call, &request.repo)?)?;
    Ok(proto::DiskUsageReply {
        repos: usage.repos.into_iter().map(repo).collect(),
        totals: usage.totals.map(totals),
        warnings: Vec::new(),
    })
}

fn repo(RepoUsage { name, quota, share, branches }: RepoUsage) -> proto::RepoUsage {
    proto::RepoUsage {
        name,
        commits: share.commits,
        logical_bytes: share.logical_bytes,
        unique_bytes: share.unique_bytes,
        stored_bytes: share.stored_bytes,
        exclusive_bytes: share.exclusive_bytes,
        quota_bytes: quota.unwrap_or(0),
        branches: branches.into_iter().map(branch).collect(),
    }
}

fn branch(BranchUsage { name, tip_bytes, share }: BranchUsage) -> proto::BranchUsage {
    proto::BranchUsage {
        name,
        commits: share.commits,
        logical_bytes: share.logical_bytes,
        unique_bytes: share.unique_bytes,
        stored_bytes: share.stored_bytes,
        exclusive_bytes: share.exclusive_bytes,
        tip_bytes,
    }
}

fn totals(totals: Totals) -> proto::UsageTotals {
    proto::UsageTotals {
        logical_bytes: totals.logical_bytes,
        saved_by_zeros: totals.saved_by_zeros,
        saved_by_dedup: totals.saved_by_dedup,
        saved_by_compression: totals.saved_by_compression,
        disk_bytes: totals.disk_bytes,
        data_bytes: totals.data_bytes,
        structure_bytes: totals.structure_bytes,
        garbage_bytes: totals.garbage_bytes,
        log_bytes: totals.log_bytes,
        index_bytes: totals.index_bytes,
        other_bytes: totals.other_bytes,
    }
}
