//! What a caller's AWS variables and files say: where its keys come from, and which server to use.

use std::collections::BTreeMap;
use std::fmt;
use std::fs::File;
use std::io::{ErrorKind, Read};

use sbx_store::{Error, IoContext, Result};

const MAX_FILE_BYTES: u64 = 16 << 20;
/// The variables that lead to keys which can be renewed.
const VARIABLES: [&str; 11] = [
    "HOME",
    "PATH",
    "AWS_PROFILE",
    "AWS_DEFAULT_PROFILE",
    "AWS_CONFIG_FILE",
    "AWS_SHARED_CREDENTIALS_FILE",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_ROLE_ARN",
    "AWS_ROLE_SESSION_NAME",
    "AWS_ENDPOINT_URL_STS",
    "AWS_EC2_METADATA_SERVICE_ENDPOINT",
];

/// What the usual AWS variables say. It is kept in memory only.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Credentials {
    pub access_key_id: String,
    pub secret_access_key: String,
    pub session_token: String,
    /// These two count where the remote names none.
    pub region: String,
    pub endpoint: String,
    /// They name files to read and programs to run, so only the store's owner may give them.
    pub variables: BTreeMap<String, String>,
}

#[derive(Clone, PartialEq, Eq)]
pub(super) struct Keys {
    pub id: String,
    pub secret: String,
    pub token: String,
}

#[derive(Clone, PartialEq, Eq)]
pub(super) enum KeySource {
    Fixed(Keys),
    Process { command: String },
    WebIdentity { token_file: String, role: String, session: Option<String> },
}

pub(super) struct Profile<'a> {
    credentials: &'a Credentials,
    name: &'a str,
    /// `None` when neither file has it.
    fields: Option<BTreeMap<String, String>>,
}

impl Credentials {
    /// Reads the AWS variables through `variable`.
    pub fn from_variables(variable: impl Fn(&str) -> Option<String>) -> Self {
        let value =
            |name: &str| Some(variable(name)?.trim().to_owned()).filter(|it| !it.is_empty());
        let first = |names: &[&str]| names.iter().find_map(|name| value(name)).unwrap_or_default();
        let entry = |name: &str| {
            let value = value(name)?;
            // A server has another directory than its caller.
            let is_path = name.ends_with("_FILE") && !value.starts_with("~/");
            let path = std::path::absolute(&value).ok().filter(|_| is_path);
            Some((name.to_owned(), path.map_or(value, |path| path.to_string_lossy().into())))
        };
        Self {
            access_key_id: first(&["AWS_ACCESS_KEY_ID"]),
            secret_access_key: first(&["AWS_SECRET_ACCESS_KEY"]),
            session_token: first(&["AWS_SESSION_TOKEN"]),
            region: first(&["AWS_REGION", "AWS_DEFAULT_REGION"]),
            endpoint: first(&["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"]),
            variables: VARIABLES.into_iter().filter_map(entry).collect(),
        }
    }

    pub(super) fn has_keys(&self) -> bool {
        !self.access_key_id.is_empty() && !self.secret_access_key.is_empty()
    }

    pub(super) fn variable(&self, name: &str) -> Option<&str> {
        self.variables.get(name).map(String::as_str)
    }

    /// Reads the files afresh.
    pub(super) fn profile(&self) -> Result<Profile<'_>> {
        let name = self.variable("AWS_PROFILE").or(self.variable("AWS_DEFAULT_PROFILE"));
        let (name, mut fields) = (name.unwrap_or("default"), None::<BTreeMap<_, _>>);
        for (variable, default, is_config) in [
            ("AWS_CONFIG_FILE", "~/.aws/config", true),
            ("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials", false),
        ] {
            let text = self.read(self.variable(variable).unwrap_or(default))?;
            if let Some(found) = section(&text, name, is_config) {
                fields.get_or_insert_default().extend(found);
            }
        }
        Ok(Profile { credentials: self, name, fields })
    }

    fn read(&self, path: &str) -> Result<String> {
        let path = match (path.strip_prefix("~/"), self.variable("HOME")) {
            (Some(rest), Some(home)) => format!("{home}/{rest}"),
            (Some(_), None) => return Ok(String::new()),
            (None, _) => path.to_owned(),
        };
        let mut bytes = Vec::new();
        match File::open(&path).and_then(|file| file.take(MAX_FILE_BYTES).read_to_end(&mut bytes)) {
            Err(error)
                if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {}
            read => drop(read.context("read", &path)?),
        }
        Ok(String::from_utf8_lossy(&bytes).into())
    }

    /// In the order of Amazon's own tools.
    pub(super) fn key_source(&self) -> Result<Option<KeySource>> {
        if self.has_keys() {
            let [id, secret, token] =
                [&self.access_key_id, &self.secret_access_key, &self.session_token]
                    .map(Clone::clone);
            return Ok(Some(KeySource::Fixed(Keys { id, secret, token })));
        }
        let variables = ["AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN", "AWS_ROLE_SESSION_NAME"];
        let identity = web_identity(variables.map(|name| self.variable(name)));
        match identity.filter(|_| self.variable("AWS_PROFILE").is_none()) {
            Some(identity) => Ok(Some(identity)),
            None => self.profile()?.key_source(),
        }
    }
}

impl fmt::Debug for Credentials {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Credentials").finish_non_exhaustive()
    }
}

impl Profile<'_> {
    fn get(&self, field: &str) -> Option<&str> {
        self.fields.as_ref()?.get(field).map(String::as_str).filter(|value| !value.is_empty())
    }

    pub fn region(&self) -> Option<&str> {
        Some(self.credentials.region.as_str()).filter(|it| !it.is_empty()).or(self.get("region"))
    }

    pub fn endpoint(&self) -> Option<&str> {
        let given = Some(self.credentials.endpoint.as_str()).filter(|it| !it.is_empty());
        given.or(self.get("s3.endpoint_url")).or(self.get("endpoint_url"))
    }

    fn key_source(&self) -> Result<Option<KeySource>> {
        let refuse = |reason| Err(Error::invalid("AWS profile", self.name, reason));
        let fields = ["web_identity_token_file", "role_arn", "role_session_name"];
        if let Some(identity) = web_identity(fields.map(|field| self.get(field))) {
            return Ok(Some(identity));
        }
        // Its own keys would be those of another identity than the one that it stands for.
        if ["role_arn", "sso_session", "sso_start_url"].iter().any(|it| self.get(it).is_some()) {
            return refuse(
                "sbx neither signs on nor assumes a role; use another profile, with `credential_process = aws configure export-credentials --profile NAME`",
            );
        }
        let owned = |field| self.get(field).map(str::to_owned);
        if let (Some(id), Some(secret)) =
            (owned("aws_access_key_id"), owned("aws_secret_access_key"))
        {
            let token = owned("aws_session_token").unwrap_or_default();
            return Ok(Some(KeySource::Fixed(Keys { id, secret, token })));
        }
        if self.fields.is_none() && self.name != "default" {
            return refuse("neither the config file nor the credentials file has it");
        }
        Ok(owned("credential_process").map(|command| KeySource::Process { command }))
    }
}

fn web_identity([token_file, role, session]: [Option<&str>; 3]) -> Option<KeySource> {
    let (token_file, role, session) = (token_file?.into(), role?.into(), session.map(Into::into));
    Some(KeySource::WebIdentity { token_file, role, session })
}

/// A profile's fields. One that is indented under `s3 =` is called `s3.NAME`.
fn section(text: &str, profile: &str, is_config: bool) -> Option<BTreeMap<String, String>> {
    let (mut fields, mut is_inside) = (None::<BTreeMap<_, _>>, false);
    let mut parent = None::<(String, usize)>;
    for raw in text.trim_start_matches('\u{feff}').lines() {
        let (line, indent) = (raw.trim(), raw.len() - raw.trim_start().len());
        if let Some((header, _)) = line.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
            let name = match header.trim().split_once(char::is_whitespace) {
                Some(("profile", name)) if is_config => Some(name.trim().trim_matches('"')),
                _ => Some(header.trim()).filter(|name| !is_config || *name == "default"),
            };
            (is_inside, parent) = (name == Some(profile), None);
            if is_inside {
                fields.get_or_insert_default();
            }
        } else if is_inside
            && !line.starts_with(['#', ';'])
            && let Some((name, value)) = line.split_once('=')
        {
            let (mut name, value) = (name.trim().to_lowercase(), value.trim());
            match &parent {
                Some((parent, outer)) if indent > *outer => name = format!("{parent}.{name}"),
                _ => parent = value.is_empty().then(|| (name.clone(), indent)),
            }
            fields.get_or_insert_default().insert(name, value.to_owned());
        }
    }
    fields
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_profile_is_read_as_people_write_it() {
        let text = "\u{feff}[default]\r\nregion=a\r\n\r\n[ profile  two ] ; note\r\n# region = no\r\n  \
                    Region = b \r\ns3 =\r\n  endpoint_url = http://c/?x=y\r\nlast = d\r\n[two]\r\nregion = e";
        let fields = |profile, is_config| {
            let fields = section(text, profile, is_config)?;
            Some(
                Vec::from_iter(fields.iter().map(|(name, value)| format!("{name}={value}")))
                    .join(" "),
            )
        };
        assert_eq!(fields("default", true).unwrap(), "region=a");
        assert_eq!(
            fields("two", true).unwrap(),
            "last=d region=b s3= s3.endpoint_url=http://c/?x=y"
        );
        assert_eq!(fields("two", false).unwrap(), "region=e");
        assert_eq!(fields("three", true), None);
    }
}
