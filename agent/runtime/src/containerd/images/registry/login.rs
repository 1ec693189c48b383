//! Answers a registry's demand for a login, with what `docker login` has saved.

use std::env;
use std::fs::File;
use std::path::PathBuf;

use docker_credential::{CredentialRetrievalError, DockerCredential};
use levada_system::blocking;
use reqwest::{Client, RequestBuilder};
use serde_json::Value;

use super::failure::{Failure, body, check};
use super::settings::DOCKER_HUB;

const MAX_ANSWER_BYTES: usize = 1 << 20;

/// What a request carries to show who makes it.
#[derive(Default)]
pub(super) enum Authorization {
    #[default]
    Nothing,
    Basic(String, String),
    Bearer(String),
}

impl Authorization {
    pub fn add_to(&self, request: RequestBuilder) -> RequestBuilder {
        match self {
            Self::Nothing => request,
            Self::Basic(user, password) => request.basic_auth(user, Some(password)),
            Self::Bearer(token) => request.bearer_auth(token),
        }
    }
}

/// Answers the challenges of a `WWW-Authenticate` header from `host`.
pub(super) async fn answer(
    http: &Client,
    host: &str,
    repository: &str,
    challenges: &str,
) -> Result<Authorization, Failure> {
    let server = if host == DOCKER_HUB { "https://index.docker.io/v1/" } else { host }.to_owned();
    let (basic, identity_token) = match blocking(move || saved_login(&server)).await {
        None => (Authorization::Nothing, None),
        Some(DockerCredential::UsernamePassword(user, password)) => {
            (Authorization::Basic(user, password), None)
        }
        Some(DockerCredential::IdentityToken(token)) => (Authorization::Nothing, Some(token)),
    };
    let challenges = http_auth::parse_challenges(challenges).unwrap_or_default();
    let bearer = challenges.iter().find(|it| it.scheme.eq_ignore_ascii_case("bearer"));
    let parameter = |name: &str| {
        let (_, value) = bearer?.params.iter().find(|(key, _)| key.eq_ignore_ascii_case(name))?;
        Some(value.to_unescaped())
    };
    let Some(realm) = parameter("realm") else { return Ok(basic) };
    let mut fields = vec![("scope", format!("repository:{repository}:pull"))];
    fields.extend(parameter("service").map(|service| ("service", service)));
    let request = match identity_token {
        None => basic.add_to(http.get(realm).query(&fields)),
        // An identity token is a refresh token of OAuth 2.
        Some(token) => {
            let grant = [
                ("grant_type", "refresh_token"),
                ("client_id", "levada"),
                ("refresh_token", &token),
            ];
            fields.extend(grant.map(|(name, value)| (name, value.to_owned())));
            http.post(realm).form(&fields)
        }
    };
    let response = check("its token service", request.send().await?).await?;
    let granted: Value =
        serde_json::from_slice(&body(response, MAX_ANSWER_BYTES).await?).unwrap_or_default();
    let token = ["token", "access_token"]
        .iter()
        .find_map(|key| granted[key].as_str().filter(|it| !it.is_empty()));
    let missing = || Failure::lasting("its token service gave no token".into());
    token.map(|token| Authorization::Bearer(token.into())).ok_or_else(missing)
}

/// Finds a server's credentials in Docker's `config.json`, or asks the helper that it names. Blocks.
fn saved_login(server: &str) -> Option<DockerCredential> {
    use CredentialRetrievalError::{HelperFailure, NoCredentialConfigured};
    // A service often has no `HOME`. `home_dir` then asks the user database.
    let dir = env::var_os("DOCKER_CONFIG").map(PathBuf::from);
    let path = dir.or_else(|| Some(env::home_dir()?.join(".docker")))?.join("config.json");
    match docker_credential::get_credential_from_reader(File::open(&path).ok()?, server) {
        Ok(login) => Some(login),
        // A helper also fails for a registry that it does not know.
        Err(NoCredentialConfigured | HelperFailure { .. }) => None,
        Err(error) => {
            // A public image needs a token too, and gets one without a login.
            tracing::warn!("cannot use the login in {}: {error}", path.display());
            None
        }
    }
}
