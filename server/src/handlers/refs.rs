//! Branches and tags.

use sbx_proto::{
    self as proto, CreateRefReply, CreateRefRequest, DeleteRefReply, DeleteRefRequest,
    ListRefsReply, ListRefsRequest,
};
use sbx_store::history::RefKind;
use sbx_work::verbs;

use super::{convert, place};
use crate::call::Call;
use crate::paging::Page;
use crate::service::Service;
use crate::{Error, Result};

fn kind(number: i32) -> Result<RefKind> {
    match number.try_into() {
        Ok(proto::RefKind::Unspecified | proto::RefKind::Branch) => Ok(RefKind::Branch),
        Ok(proto::RefKind::Tag) => Ok(RefKind::Tag),
        Err(_) => Err(Error::invalid(format!("unknown kind of ref {number}"))),
    }
}

pub(super) fn list(
    service: &Service,
    call: &Call,
    request: ListRefsRequest,
) -> Result<ListRefsReply> {
    let context = place::context(service, call, &request.scope)?;
    let (repo, kind) = (context.repo()?, kind(request.kind)?);
    service.store.repo(&call.task, repo)?;
    let page = Page::new(request.page_size, &request.page_token)?;
    let start = String::from_utf8_lossy(&page.start).into_owned().max(request.prefix.clone());
    let found = service.store.refs(repo, kind, &request.prefix, &start, page.wanted())?;
    let page = page.fill(
        found
            .into_iter()
            .map(|(name, id)| (name.clone(), proto::Ref { name, id: convert::id(id) })),
    );
    let followed = context.workspace.and_then(|workspace| workspace.head.branch);
    Ok(ListRefsReply {
        refs: page.items,
        current: followed.filter(|_| kind == RefKind::Branch).unwrap_or_default(),
        next_page_token: page.next_token,
    })
}

pub(super) fn create(
    service: &Service,
    call: &Call,
    request: CreateRefRequest,
) -> Result<CreateRefReply> {
    let (context, kind) = (place::context(service, call, &request.scope)?, kind(request.kind)?);
    let id = verbs::create_ref(
        &service.store,
        &call.task,
        &context,
        kind,
        &request.name,
        &request.rev,
        request.force,
    )?;
    Ok(CreateRefReply { name: request.name, id: convert::id(id) })
}

pub(super) fn delete(
    service: &Service,
    call: &Call,
    request: DeleteRefRequest,
) -> Result<DeleteRefReply> {
    let context = place::context(service, call, &request.scope)?;
    let id = verbs::delete_ref(
        &service.store,
        &call.task,
        &context,
        kind(request.kind)?,
        &request.name,
    )?;
    Ok(DeleteRefReply { name: request.name, id: convert::id(id) })
}
