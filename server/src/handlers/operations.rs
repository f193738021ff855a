//! The operation log, past and to come.

use std::time::Duration;

use sbx_proto::{ListOperationsReply, ListOperationsRequest, WatchReply, WatchRequest};

use super::{convert, place};
use crate::call::Call;
use crate::paging::{Page, bad_token};
use crate::rpc::Sink;
use crate::service::Service;
use crate::{Error, Result};

/// How soon an idle watch notices that it is cancelled.
const PATIENCE: Duration = Duration::from_millis(100);

pub(super) fn list(
    service: &Service,
    call: &Call,
    request: ListOperationsRequest,
) -> Result<ListOperationsReply> {
    let (store, context) = (&service.store, place::context(service, call, &request.scope)?);
    let mut page = Page::new(request.page_size, &request.page_token)?;
    let newest = store.records().newest();
    let start = match &page.start[..] {
        [] => newest,
        start => u64::from_be_bytes(start.try_into().map_err(|_| bad_token())?),
    };
    for logged in store.operations(&call.task, context.repo.as_deref(), start) {
        let logged = logged?;
        if !page.push(&logged.operation.number.to_be_bytes(), convert::operation(store, &logged)?) {
            break;
        }
    }
    let head = store.records().operation(newest)?.filter(|_| call.task.sees_everything());
    Ok(ListOperationsReply {
        operations: page.items,
        head: head.map(|logged| logged.hash.to_string()).unwrap_or_default(),
        next_page_token: page.next_token,
    })
}

pub(super) fn watch(
    service: &Service,
    call: &Call,
    request: WatchRequest,
    sink: Sink<WatchReply>,
) -> Result<()> {
    // Waiting in a command's process would keep everyone else out of the store.
    service.require_server()?;
    let (records, repo) = (service.store.records(), place::optional_repo(call, &request.repo)?);
    let mut cursor = request.after.unwrap_or_else(|| records.newest());
    if cursor > records.newest() {
        return Err(Error::invalid(format!("the cursor {cursor} is past the end of the log")));
    }
    sink(WatchReply { operation: None, cursor })?;
    loop {
        call.task.check()?;
        service.check_serving()?;
        if records.wait_after(cursor, PATIENCE) <= cursor {
            continue;
        }
        cursor += 1;
        if let Some(logged) = records.operation(cursor)?
            && service.store.shows(&call.task, repo, &logged.operation)?
        {
            sink(WatchReply {
                operation: Some(convert::operation(&service.store, &logged)?),
                cursor,
            })?;
        }
    }
}
