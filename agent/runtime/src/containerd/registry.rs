//! Copies an image from its registry into the content store.

use std::collections::HashMap;
use std::net::IpAddr;
use std::time::Duration;

use anyhow::Context;
use containerd_client::types::Descriptor;
use docker_credential::{CredentialRetrievalError, DockerCredential};
use futures_util::TryStreamExt;
use oci_client::client::{ClientConfig, ClientProtocol};
use oci_client::errors::OciDistributionError;
use oci_client::manifest::{
    IMAGE_MANIFEST_LIST_MEDIA_TYPE, IMAGE_MANIFEST_MEDIA_TYPE, OCI_IMAGE_INDEX_MEDIA_TYPE,
    OCI_IMAGE_MEDIA_TYPE, OciDescriptor, OciManifest,
};
use oci_client::secrets::RegistryAuth;
use oci_client::{Client, Reference};

use super::content::{self, Writer};
use super::layers::{descriptor, for_this_platform};
use super::lease::Lease;
use levada_system::blocking;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a registry may be silent. A whole layer may take longer.
const READ_TIMEOUT: Duration = Duration::from_secs(30);
const MANIFEST_TYPES: [&str; 4] = [
    OCI_IMAGE_INDEX_MEDIA_TYPE,
    OCI_IMAGE_MEDIA_TYPE,
    IMAGE_MANIFEST_LIST_MEDIA_TYPE,
    IMAGE_MANIFEST_MEDIA_TYPE,
];

/// Pulls an image, and returns the descriptor of the manifest or index that `image` names.
pub(super) async fn pull(lease: &Lease<'_>, image: &Reference) -> anyhow::Result<Descriptor> {
    let source = Source { client: client(image).await?, login: login(image).await?, lease };
    let (target, mut manifest) = source.copy_manifest(image).await?;
    let mut digest = target.digest.clone();
    if let OciManifest::ImageIndex(index) = &manifest {
        digest = for_this_platform(index)?;
        (_, manifest) = source.copy_manifest(&image.clone_with_digest(digest.clone())).await?;
        content::label(lease.daemon, &target.digest, references([&digest])).await?;
    }
    let OciManifest::Image(manifest) = manifest else {
        anyhow::bail!("an index within an index is not supported");
    };
    let blobs: Vec<_> = [&manifest.config].into_iter().chain(&manifest.layers).collect();
    for blob in &blobs {
        source.copy_blob(image, blob).await?;
    }
    let children = references(blobs.iter().map(|blob| &blob.digest));
    content::label(lease.daemon, &digest, children).await?;
    Ok(target)
}

/// Returns labels that keep `children` as long as the labelled blob is kept.
fn references<'a>(children: impl IntoIterator<Item = &'a String>) -> HashMap<String, String> {
    let label = |(n, child): (usize, &String)| {
        (format!("containerd.io/gc.ref.content.levada.{n}"), child.clone())
    };
    children.into_iter().enumerate().map(label).collect()
}

struct Source<'a> {
    client: Client,
    login: RegistryAuth,
    lease: &'a Lease<'a>,
}

impl Source<'_> {
    async fn copy_manifest(&self, image: &Reference) -> anyhow::Result<(Descriptor, OciManifest)> {
        let pull = self.client.pull_manifest_raw(image, &self.login, &MANIFEST_TYPES);
        let (json, digest) = pull.await.map_err(explain)?;
        let manifest: OciManifest =
            serde_json::from_slice(&json).context("reading its manifest")?;
        let media_type = match &manifest {
            // `content_type` would take it for Docker's, but only OCI's may leave its type out.
            OciManifest::ImageIndex(index) if index.media_type.is_none() => {
                OCI_IMAGE_INDEX_MEDIA_TYPE
            }
            other => other.content_type(),
        };
        let blob = Descriptor {
            media_type: media_type.into(),
            digest,
            size: json.len() as i64,
            ..Default::default()
        };
        let mut writer = Writer::open(self.lease, &blob).await?;
        writer.write(&json).await?;
        writer.commit().await?;
        Ok((blob, manifest))
    }

    async fn copy_blob(&self, image: &Reference, blob: &OciDescriptor) -> anyhow::Result<()> {
        let mut writer = Writer::open(self.lease, &descriptor(blob)).await?;
        if writer.wants_more() {
            // Pull by digest alone, so that a manifest cannot send the agent to other hosts.
            let pull = self.client.pull_blob_stream(image, blob.digest.as_str());
            let mut chunks = pull.await.map_err(explain)?.stream;
            let doing = || format!("downloading {}", blob.digest);
            while writer.wants_more()
                && let Some(chunk) = chunks.try_next().await.with_context(doing)?
            {
                writer.write(&chunk).await?;
            }
        }
        writer.commit().await
    }
}

async fn client(image: &Reference) -> anyhow::Result<Client> {
    // This fails only if a provider is installed already.
    #[allow(deprecated, reason = "only because ring has no post-quantum algorithms")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let plain = is_loopback(image.resolve_registry());
    let config = ClientConfig {
        protocol: if plain { ClientProtocol::Http } else { ClientProtocol::Https },
        connect_timeout: Some(CONNECT_TIMEOUT),
        read_timeout: Some(READ_TIMEOUT),
        ..Default::default()
    };
    // Making a client reads the host's certificates.
    Ok(blocking(|| Client::try_from(config)).await?)
}

/// Finds the registry's credentials in Docker's `config.json`, or asks the helper that it names.
async fn login(image: &Reference) -> anyhow::Result<RegistryAuth> {
    use CredentialRetrievalError::{
        ConfigNotFound, ConfigReadError, HelperFailure, NoCredentialConfigured,
    };
    let server = match image.registry() {
        "docker.io" => "https://index.docker.io/v1/".to_owned(),
        other => other.to_owned(),
    };
    match blocking(move || docker_credential::get_credential(&server)).await {
        Ok(DockerCredential::UsernamePassword(user, password)) => {
            Ok(RegistryAuth::Basic(user, password))
        }
        Ok(DockerCredential::IdentityToken(token)) => {
            Ok(RegistryAuth::Basic("<token>".into(), token))
        }
        // A helper also fails for a registry that it does not know.
        Err(ConfigNotFound | ConfigReadError | NoCredentialConfigured | HelperFailure { .. }) => {
            Ok(RegistryAuth::Anonymous)
        }
        Err(error) => Err(error).context("reading Docker's credentials"),
    }
}

fn is_loopback(registry: &str) -> bool {
    let host = match registry.strip_prefix('[') {
        Some(rest) => rest.split(']').next(),
        None => registry.split(':').next(),
    };
    host.is_some_and(|host| {
        host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
    })
}

fn explain(error: OciDistributionError) -> anyhow::Error {
    match error {
        OciDistributionError::RegistryError { envelope, .. } => {
            let messages: Vec<_> = envelope.errors.into_iter().map(|error| error.message).collect();
            anyhow::anyhow!("the registry says \"{}\"", messages.join(", "))
        }
        // Docker Hub answers so for a misspelt name, too.
        OciDistributionError::UnauthorizedError { .. } => {
            anyhow::anyhow!("it does not exist, or is private")
        }
        other => other.into(),
    }
}

#[cfg(test)]
mod tests {
    use super::is_loopback;

    #[test]
    fn only_loopback_goes_without_tls() {
        for registry in ["localhost", "localhost:5000", "127.0.0.2:5000", "[::1]:5000"] {
            assert!(is_loopback(registry), "{registry}");
        }
        for registry in ["docker.io", "localhost.example", "127.0.0.1.example:80", "192.0.2.1"] {
            assert!(!is_loopback(registry), "{registry}");
        }
    }
}
