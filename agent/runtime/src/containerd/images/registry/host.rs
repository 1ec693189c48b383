//! Requests to one registry or mirror.

use std::fs;
use std::time::Duration;

use anyhow::Context;
use oci_client::Reference;
use parking_lot::Mutex;
use reqwest::header::{HeaderMap, HeaderName, WWW_AUTHENTICATE};
use reqwest::{Certificate, Client, Identity, Response, StatusCode, Url};

use super::failure::{Failure, check};
use super::login::{self, Authorization};
use super::settings::{Capability, Settings};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a host may be silent. A whole layer may take longer.
const READ_TIMEOUT: Duration = Duration::from_secs(30);

pub(super) struct Host {
    /// Its name and port.
    pub name: String,
    /// The URL of its API, which usually ends in `/v2`.
    api: Url,
    repository: String,
    /// The image's own registry, if this is another. A mirror of several tells them apart by that.
    mirrored: Option<String>,
    capabilities: Option<Vec<Capability>>,
    headers: HeaderMap,
    http: Client,
    authorization: Mutex<Authorization>,
}

impl Host {
    /// Prepares a client. Blocks.
    pub fn new(api: Url, settings: Settings, image: &Reference) -> anyhow::Result<Self> {
        // This fails only if a provider is installed already.
        #[allow(deprecated, reason = "only because ring has no post-quantum algorithms")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let read = |path: &_| fs::read(path).with_context(|| format!("reading {path:?}"));
        let mut http = Client::builder()
            .user_agent(concat!("levada/", env!("CARGO_PKG_VERSION")))
            .connect_timeout(CONNECT_TIMEOUT)
            .read_timeout(READ_TIMEOUT)
            .tls_danger_accept_invalid_certs(settings.skip_verify);
        for path in settings.authorities() {
            http = http.tls_certs_merge(Certificate::from_pem_bundle(&read(&path)?)?);
        }
        let parts = settings.identity().iter().map(read).collect::<anyhow::Result<Vec<_>>>()?;
        if !parts.is_empty() {
            http = http.identity(Identity::from_pem(&parts.join(&b'\n'))?);
        }
        let name = api.authority().rsplit('@').next().unwrap_or_default().to_owned();
        let is_own = name == image.registry() || name == super::settings::DOCKER_HUB;
        Ok(Self {
            api,
            repository: image.repository().into(),
            mirrored: (!is_own).then(|| image.registry().into()),
            name,
            headers: settings.headers()?,
            capabilities: settings.capabilities,
            http: http.build()?,
            authorization: Mutex::default(),
        })
    }

    pub fn can(&self, needed: Capability) -> bool {
        self.capabilities.as_ref().is_none_or(|listed| listed.contains(&needed))
    }

    /// Gets a path below the repository's. Logs in if the host asks for that, also when a token has
    /// run out.
    pub async fn get(&self, path: &str, header: (HeaderName, &str)) -> Result<Response, Failure> {
        let mut url = self.api.clone();
        url.set_path(&format!(
            "{}/{}/{path}",
            self.api.path().trim_end_matches('/'),
            self.repository
        ));
        self.mirrored.iter().for_each(|own| _ = url.query_pairs_mut().append_pair("ns", own));
        let send = || {
            let request = self.http.get(url.clone()).headers(self.headers.clone());
            self.authorization.lock().add_to(request.header(&header.0, header.1)).send()
        };
        let mut response = send().await?;
        // A host to which it redirects gets no credentials, and may not ask for any.
        if response.status() == StatusCode::UNAUTHORIZED && response.url().origin() == url.origin()
        {
            let challenges = response.headers().get_all(WWW_AUTHENTICATE).iter();
            let challenges =
                Vec::from_iter(challenges.filter_map(|text| text.to_str().ok())).join(", ");
            let authorization =
                login::answer(&self.http, &self.name, &self.repository, &challenges).await?;
            *self.authorization.lock() = authorization;
            response = send().await?;
        }
        check("the registry", response).await
    }
}
