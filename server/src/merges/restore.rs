//! Restore.

use bstr::BString;
use sbx_proto::{RestoreReply, RestoreRequest};
use sbx_store::history::Context;
use sbx_work::{merge, verbs};

use crate::call::Call;
use crate::handlers::{convert, place};
use crate::service::Service;
use crate::{Error, Result};

const MAX_PATHS: usize = 10_000;

fn check_count(paths: &[Vec<u8>]) -> Result<()> {
    if paths.len() > MAX_PATHS {
        return Err(Error::invalid(format!("more than {MAX_PATHS} paths are named"))
            .with_hint("name their directories"));
    }
    Ok(())
}

/// Paths as the caller typed them, from the root.
pub(super) fn tree_paths(context: &Context, typed: &[Vec<u8>]) -> Result<Vec<BString>> {
    check_count(typed)?;
    if typed.iter().any(Vec::is_empty) {
        return Err(Error::invalid("a path is empty").with_hint("say `.` for everything"));
    }
    typed.iter().map(|path| Ok(context.tree_path(path)?)).collect()
}

pub(super) fn restore(
    service: &Service,
    call: &Call,
    mut request: RestoreRequest,
) -> Result<RestoreReply> {
    if request.paths.is_empty() {
        return Err(Error::invalid("no path is named").with_hint("say `.` for everything"));
    }
    let (store, task) = (&service.store, &call.task);
    let context = place::context(service, call, &request.scope)?;
    let source = place::hold(service, call, &context, &request.rev)?;
    place::look_inside(service, call, &context, &request.rev, &mut request.paths)?;
    let restored = match call.optional_host_path(&request.to)? {
        Some(dir) => {
            check_count(&request.paths)?;
            let paths: Vec<_> = request.paths.into_iter().map(BString::from).collect();
            merge::restore_to(store, task, &source, &paths, &dir)?
        }
        None => {
            let paths = tree_paths(&context, &request.paths)?;
            verbs::ending_users(task, request.kill, || {
                merge::restore(&service.request(call), &context, &source, &paths, request.touch)
            })?
        }
    };
    Ok(RestoreReply {
        source: convert::id(source.id),
        id: convert::id(restored.id),
        changes: convert::changes(&restored.changes, 0).0,
        stats: Some(convert::restore_stats(&restored.changes)),
        saved: convert::id(restored.saved),
        warnings: Vec::new(),
    })
}
