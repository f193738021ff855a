//! Who is calling.

use std::sync::LazyLock;

use nix::unistd::Uid;
use tonic::codegen::http::{Request, header};
use tonic::transport::server::UdsConnectInfo;

use crate::call::{self, Call};
use crate::handlers::tokens;
use crate::service::Service;
use crate::{Error, ErrorKind, Result};

static OWNER: LazyLock<String> = LazyLock::new(|| call::user_name(Uid::effective()));

/// A token counts wherever it is sent, so the owner can hand a narrower role to its own code.
pub(super) fn authenticate<B>(service: &Service, request: &Request<B>) -> Result<Call> {
    let local = request.extensions().get::<UdsConnectInfo>().map(local_actor).transpose()?;
    let Some(value) = request.headers().get(header::AUTHORIZATION) else {
        return local
            .map(|actor| Call::owner(&actor))
            .ok_or_else(|| unauthenticated("TCP needs a bearer token"));
    };
    let secret = match value.to_str().unwrap_or_default().trim().split_once(' ') {
        Some((scheme, secret)) if scheme.eq_ignore_ascii_case("bearer") => secret.trim(),
        _ => {
            return Err(unauthenticated("the authorization header is not \"Bearer SECRET\""));
        }
    };
    token_call(service, secret)
}

pub(crate) fn token_call(service: &Service, secret: &str) -> Result<Call> {
    let grant = tokens::grant_for(service, secret)?
        .ok_or_else(|| unauthenticated("the token is unknown or revoked"))?;
    Ok(Call::with_token(grant, &service.store_dir))
}

fn local_actor(connection: &UdsConnectInfo) -> Result<String> {
    match connection.peer_cred.map(|peer| Uid::from_raw(peer.uid())) {
        Some(uid) if uid == Uid::effective() => Ok(OWNER.clone()),
        Some(uid) if uid.is_root() => Ok("root".to_owned()),
        _ => Err(Error::denied("the Unix socket is for the store's owner alone")),
    }
}

fn unauthenticated(message: &str) -> Error {
    Error::new(ErrorKind::Unauthenticated, message)
        .with_hint("the store's owner makes one with `sbx token create`")
}
