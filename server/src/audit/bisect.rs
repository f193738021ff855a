use sbx_proto::{BisectReply, BisectRequest};
use sbx_sandbox::Spec;
use sbx_work::audit;

use crate::call::Call;
use crate::handlers::history::Describer;
use crate::handlers::{convert, place};
use crate::service::Service;
use crate::{Error, Result};

const MAX_SUSPECTS: usize = 1000;

pub(super) fn bisect(
    service: &Service,
    call: &Call,
    request: BisectRequest,
) -> Result<BisectReply> {
    let (store, context) = (&service.store, place::context(service, call, &request.scope)?);
    if request.good.is_empty() {
        return Err(Error::invalid("a bisection needs a good commit"));
    }
    let resolve = |rev: &String| store.resolve(&call.task, &context, rev).map(|found| found.id);
    let good: Vec<_> = request.good.iter().map(resolve).collect::<Result<_, _>>()?;
    let skipped = request.skipped.iter().map(resolve).collect::<Result<_, _>>()?;
    let bad = store.resolve(&call.task, &context, &request.bad)?;
    let step = audit::bisect(store, &call.task, &good, bad.id, &skipped)?;
    let mut reply = BisectReply {
        next: step.next.map(convert::id).unwrap_or_default(),
        remaining: step.suspects.len() as u32,
        sandbox_kind: Spec::of(&store.read_commit(bad.id)?)
            .map(|it| it.kind.to_string())
            .unwrap_or_default(),
        subdir: context.tree_path(b".")?.into(),
        ..BisectReply::default()
    };
    if let [only] = step.suspects[..] {
        let describer = Describer::new(store, &bad.repo)?;
        reply.first_bad = Some(describer.commit(only, &store.read_commit(only)?)?);
    } else if step.next.is_none() {
        reply.suspects = step.suspects.into_iter().take(MAX_SUSPECTS).map(convert::id).collect();
    }
    Ok(BisectReply { repo: bad.repo, ..reply })
}
