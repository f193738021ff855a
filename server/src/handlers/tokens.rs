//! Bearer tokens. The store holds only the hash of each secret.

use std::ffi::OsStr;
use std::os::unix::ffi::{OsStrExt, OsStringExt};

use bstr::BString;
use rustix::rand::{GetRandomFlags, getrandom};
use sbx_proto::{
    Access, CreateTokenReply, CreateTokenRequest, ListTokensReply, ListTokensRequest,
    RevokeTokenReply, RevokeTokenRequest, Token,
};
use sbx_store::objects::Timestamp;
use sbx_store::storage::{Intent, Lookup, Table};
use serde::{Deserialize, Serialize};

use super::convert;
use crate::call::Call;
use crate::grant::{Grant, Need};
use crate::paging::Page;
use crate::sandboxes::Rights;
use crate::service::Service;
use crate::{Error, Result};

const TOKENS: Table<Record> = Table::new("token");
const NAME_BY_HASH: Table<String> = Table::new("token-hash");

const MAX_NAME_BYTES: usize = 128;
const MAX_RULES: usize = 256;
const MAX_GLOB_BYTES: usize = 256;

#[derive(Serialize, Deserialize)]
struct Record {
    hash: String,
    repos: Vec<String>,
    /// The name of an `Access`.
    access: String,
    dirs: Vec<BString>,
    created: Timestamp,
    #[serde(default)]
    sandboxes: Rights,
}

impl Record {
    fn access(&self) -> Access {
        Access::from_str_name(&self.access).unwrap_or(Access::Read)
    }

    fn grant(&self, name: String) -> Result<Grant> {
        let dirs = self.dirs.iter().map(|dir| OsStr::from_bytes(dir).into()).collect();
        let mut grant = Grant::new(name, self.access(), &self.repos, dirs)?;
        (grant.created, grant.sandboxes) = (self.created, self.sandboxes.clone());
        Ok(grant)
    }

    fn describe(self, name: String) -> Token {
        Token {
            name,
            access: self.access().into(),
            repos: self.repos,
            dirs: self.dirs.into_iter().map(Vec::from).collect(),
            created: convert::time(self.created),
            sandboxes: Some(self.sandboxes.describe()),
        }
    }
}

/// A secret has 256 random bits, so a fast hash is enough.
fn hash(secret: &str) -> String {
    hex::encode(blake3::derive_key("sbx bearer token 1", secret.as_bytes()))
}

pub(crate) fn grant_for(service: &Service, secret: &str) -> Result<Option<Grant>> {
    let (records, hash) = (service.store.records(), hash(secret));
    let Some(name) = records.get(&NAME_BY_HASH, hash.as_bytes())? else {
        return Ok(None);
    };
    let record = records.get(&TOKENS, name.as_bytes())?.filter(|record| record.hash == hash);
    record.map(|record| record.grant(name)).transpose()
}

pub(super) fn create(
    service: &Service,
    call: &Call,
    request: CreateTokenRequest,
) -> Result<CreateTokenReply> {
    let token = request.token.unwrap_or_default();
    validate(&token)?;
    let sandboxes = Rights::grant(call, token.sandboxes.clone().unwrap_or_default())?;
    let mut dirs = Vec::new();
    for dir in &token.dirs {
        // This also keeps a token from handing out directories that it does not have.
        let dir = call.host_path(dir)?;
        if !dir.is_dir() {
            return Err(Error::not_found(format!("no directory {}", dir.display())));
        }
        dirs.push(dir.into_os_string().into_vec().into());
    }
    let mut random = [0u8; 32];
    getrandom(&mut random[..], GetRandomFlags::empty())
        .map_err(|error| Error::failed(format!("cannot make a secret: {error}")))?;
    let secret = format!("sbx_{}", hex::encode(random));
    let access = token.access().as_str_name().to_owned();
    let (name, repos) = (token.name, token.repos);
    let record =
        Record { hash: hash(&secret), repos, access, dirs, created: Timestamp::now(), sandboxes };
    if record.grant(name.clone())?.require(Need::Store).is_ok() && record.sandboxes.has_limits() {
        return Err(Error::invalid(
            "an admin of every repo could make itself a token with no limits",
        ));
    }

    let intent = Intent::new("token", None, format!("create {name}"));
    service.store.records().transact(&call.task, intent, |records| {
        if records.get(&TOKENS, name.as_bytes())?.is_some() {
            return Err(sbx_store::Error::exists("token", &name));
        }
        records.set(&NAME_BY_HASH, record.hash.as_bytes(), &name)?;
        records.set(&TOKENS, name.as_bytes(), &record)
    })?;
    Ok(CreateTokenReply { token: Some(record.describe(name)), secret })
}

fn validate(token: &Token) -> Result<()> {
    let plain = |c: char| c.is_alphanumeric() || "-_.@/:+".contains(c);
    let problem = if token.name.is_empty()
        || token.name.len() > MAX_NAME_BYTES
        || !token.name.chars().all(plain)
    {
        format!("a token's name is 1 to {MAX_NAME_BYTES} letters, digits and -_.@/:+")
    } else if token.access() == Access::Unspecified {
        "a token's access is read, write or admin".to_owned()
    } else if token.repos.is_empty()
        || token.repos.iter().any(|glob| glob.is_empty() || glob.len() > MAX_GLOB_BYTES)
    {
        format!("a token needs repo globs, each of 1 to {MAX_GLOB_BYTES} bytes")
    } else if token.repos.len().max(token.dirs.len()) > MAX_RULES {
        format!("a token has at most {MAX_RULES} repo globs and {MAX_RULES} directories")
    } else {
        return Ok(());
    };
    Err(Error::invalid(problem))
}

pub(super) fn list(
    service: &Service,
    _: &Call,
    request: ListTokensRequest,
) -> Result<ListTokensReply> {
    let page = Page::new(request.page_size, &request.page_token)?;
    let found = service.store.records().page(&TOKENS, b"", &page.start, page.wanted())?;
    let page = page.fill(found.into_iter().map(|(key, record)| {
        let name = String::from_utf8_lossy(&key).into_owned();
        (key, record.describe(name))
    }));
    Ok(ListTokensReply { tokens: page.items, next_page_token: page.next_token })
}

pub(super) fn revoke(
    service: &Service,
    call: &Call,
    request: RevokeTokenRequest,
) -> Result<RevokeTokenReply> {
    let name = request.name;
    let intent = Intent::new("token", None, format!("revoke {name}"));
    service.store.records().transact(&call.task, intent, |records| {
        let record = records.get(&TOKENS, name.as_bytes())?;
        let record = record.ok_or_else(|| sbx_store::Error::not_found("token", &name))?;
        records.remove(&NAME_BY_HASH, record.hash.as_bytes());
        records.remove(&TOKENS, name.as_bytes());
        Ok(())
    })?;
    for running in service.calls(|running| running.call.token_name() == Some(&name)) {
        running.task.cancel();
    }
    Ok(RevokeTokenReply { name })
}
