//! `Attest` and `CheckAttestation`.

use sbx_proto::{AttestReply, AttestRequest, CheckAttestationReply, CheckAttestationRequest};
use sbx_store::maintenance::{Attestation, Contents};

use crate::Result;
use crate::call::Call;
use crate::handlers::place;
use crate::service::Service;

pub(super) fn attest(
    service: &Service,
    call: &Call,
    request: AttestRequest,
) -> Result<AttestReply> {
    let (store, context) = (&service.store, place::context(service, call, &request.scope)?);
    let resolved = store.resolve(&call.task, &context, &request.rev)?;
    let attestation = store.attest(&call.task, &resolved.repo, resolved.id)?;
    Ok(AttestReply {
        statement: attestation.to_string(),
        commit: resolved.id.to_string(),
        operation: attestation.operation,
        ..AttestReply::default()
    })
}

pub(super) fn check(
    service: &Service,
    call: &Call,
    request: CheckAttestationRequest,
) -> Result<CheckAttestationReply> {
    let attestation = Attestation::parse(&request.statement)?;
    let attested = service.store.check_attestation(&call.task, &attestation)?;
    Ok(CheckAttestationReply {
        repo: attested.repo,
        commit: attestation.commit.to_string(),
        operation: attestation.operation,
        time: attestation.time.to_string(),
        thinned: attested.contents == Contents::Thinned,
        log_checked: attested.has_log,
        ..CheckAttestationReply::default()
    })
}
