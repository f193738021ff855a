//! The login that `docker login` left for a registry, in its file or with a helper.

use std::{fs, io};

use docker_credential::{CredentialRetrievalError, DockerCredential};
use oci_client::secrets::RegistryAuth;
use sbx_store::Task;

use super::Source;

/// Docker files its default registry under this name.
const HUB_KEY: &str = "https://index.docker.io/v1/";
/// What every helper prints for a registry that it knows nothing of.
const HELPER_HAS_NONE: &str = "credentials not found";

/// A login that cannot be had is a warning, since a public image needs none.
pub(super) fn find(task: &Task, source: &Source) -> RegistryAuth {
    let Some(dir) = &source.docker_config else { return RegistryAuth::Anonymous };
    let (path, registry) = (dir.join("config.json"), source.reference.registry());
    let key = if registry == "docker.io" { HUB_KEY } else { registry };
    let found = fs::read(&path).map(|config| {
        let config = config.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&config);
        docker_credential::get_credential_from_reader(config, key)
    });
    let reason = match found {
        Ok(Ok(DockerCredential::UsernamePassword(user, password))) => {
            return RegistryAuth::Basic(user, password);
        }
        Ok(Ok(DockerCredential::IdentityToken(_))) => {
            Some("identity tokens are not supported".into())
        }
        Ok(Err(CredentialRetrievalError::NoCredentialConfigured)) => None,
        Ok(Err(CredentialRetrievalError::HelperFailure { helper, stdout, .. })) => {
            (!stdout.contains(HELPER_HAS_NONE)).then(|| format!("{helper} failed"))
        }
        Ok(Err(error)) => Some(error.to_string()),
        Err(error) => (error.kind() != io::ErrorKind::NotFound).then(|| error.to_string()),
    };
    if let Some(reason) = reason {
        task.warn(format!("no login for {registry} is taken from {path:?}: {reason}"));
    }
    RegistryAuth::Anonymous
}
