//! Where a remote is.

use std::path::{Path, PathBuf};

use reqwest::Url;
use sbx_store::history::check_text;
use sbx_store::{Error, Result};
use serde::{Deserialize, Serialize};

const MAX_URL_BYTES: usize = 4096;

/// It never holds a secret, so it can be stored and shown.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Address {
    pub url: String,
    pub endpoint: Option<String>,
    pub region: Option<String>,
    /// Whether the bucket's name goes before the server's, and not in the path.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub virtual_hosted: bool,
    /// On a shared remote, the name that the repo has there.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub repo: Option<String>,
    /// For an encrypted remote.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub key_file: Option<PathBuf>,
}

#[derive(Clone, Copy)]
pub(super) enum Target<'a> {
    S3 { bucket: &'a str, prefix: &'a str },
    Directory(&'a Path),
}

impl Address {
    /// `url` is `s3://BUCKET[/PREFIX]` or `file:///DIR`.
    pub fn new(url: &str, endpoint: Option<&str>, region: Option<&str>) -> Result<Self> {
        check_text("a URL", url, MAX_URL_BYTES)?;
        let (scheme, rest) = url.trim().split_once("://").unwrap_or_default();
        let url = match scheme.to_lowercase().as_str() {
            "s3" => check_bucket(rest.trim_end_matches('/')).map(|rest| format!("s3://{rest}"))?,
            "file" if endpoint.or(region).is_some() => {
                return Err(Error::invalid("URL", url, "only s3:// takes an endpoint or a region"));
            }
            "file" => format!("file://{}", check_directory(rest)?.display()),
            _ => {
                let scheme = if scheme.is_empty() { "..." } else { scheme };
                let reason =
                    "give s3://BUCKET/PREFIX or file:///DIR; a server's address goes in --endpoint";
                return Err(Error::invalid("kind of URL", scheme, reason));
            }
        };
        Ok(Self {
            url,
            endpoint: endpoint.map(check_endpoint).transpose()?,
            region: region.map(check_region).transpose()?,
            virtual_hosted: false,
            repo: None,
            key_file: None,
        })
    }

    pub(super) fn target(&self) -> Target<'_> {
        match self.url.strip_prefix("s3://") {
            Some(rest) => {
                let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
                Target::S3 { bucket, prefix }
            }
            None => Target::Directory(Path::new(self.url.trim_start_matches("file://"))),
        }
    }

    /// Names this place in the store's files and records.
    pub(super) fn key(&self) -> String {
        self.hashed(&self.repo.as_ref().map(|repo| format!("\0{repo}")).unwrap_or_default())
    }

    /// The same for all the repos of a shared remote.
    pub(super) fn pool_key(&self) -> String {
        self.hashed("")
    }

    fn hashed(&self, suffix: &str) -> String {
        let text =
            format!("{}\0{}{suffix}", self.url, self.endpoint.as_deref().unwrap_or_default());
        blake3::hash(text.as_bytes()).to_hex()[..32].to_owned()
    }
}

pub(super) fn is_plain(text: &str) -> bool {
    !text.is_empty()
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte))
}

// The refused text is never echoed where it might hold a password.
fn check_bucket(rest: &str) -> Result<&str> {
    let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
    if !is_plain(bucket) || rest.contains('?') || bucket.starts_with('.') {
        let reason = "it takes a bucket and a prefix only; keys go in the AWS variables, and a host in --endpoint";
        return Err(Error::invalid("URL", "s3://...", reason));
    }
    object_store::path::Path::parse(prefix)
        .map_err(|error| Error::invalid("prefix", prefix, error))?;
    Ok(rest)
}

fn check_directory(rest: &str) -> Result<PathBuf> {
    let path = rest.strip_prefix("localhost").unwrap_or(rest);
    if !path.starts_with('/') || path.contains(char::is_control) {
        return Err(Error::invalid(
            "URL",
            "file://...",
            "it needs an absolute path, as in file:///srv/sbx",
        ));
    }
    Ok(Path::new(path).components().collect())
}

pub(super) fn check_endpoint(text: &str) -> Result<String> {
    check_text("an endpoint", text, MAX_URL_BYTES)?;
    let is_bare = |url: &Url| {
        matches!(url.scheme(), "http" | "https")
            && url.username().is_empty()
            && url.password().or(url.query()).or(url.fragment()).is_none()
    };
    let url = Url::parse(text.trim()).ok().filter(is_bare).ok_or_else(|| {
        Error::invalid(
            "endpoint",
            "...",
            "give http://HOST[:PORT] or https://HOST[:PORT], with no keys in it",
        )
    })?;
    Ok(url.as_str().trim_end_matches('/').to_owned())
}

pub(super) fn check_region(text: &str) -> Result<String> {
    if is_plain(text) {
        Ok(text.to_owned())
    } else {
        Err(Error::invalid("region", text, "give one such as eu-west-1"))
    }
}
