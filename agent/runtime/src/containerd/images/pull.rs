//! Copies an image from its registry into the content store.

use std::collections::HashMap;

use anyhow::Context;
use containerd_client::types::Descriptor;
use oci_client::Reference;
use oci_client::manifest::{OCI_IMAGE_INDEX_MEDIA_TYPE, OciDescriptor, OciManifest};

use super::content::{self, Writer};
use super::layers::descriptor;
use super::lease::Lease;
use super::platform::for_this_platform;
use super::registry::{Download, Repository};

/// Pulls an image, and returns the descriptor of the manifest or index that `image` names.
pub(super) async fn pull(
    lease: &Lease<'_>,
    repository: &Repository,
    image: &Reference,
) -> anyhow::Result<Descriptor> {
    let (target, mut manifest) = copy_manifest(lease, repository, image).await?;
    let mut digest = target.digest.clone();
    if let OciManifest::ImageIndex(index) = &manifest {
        digest = for_this_platform(index)?;
        (_, manifest) =
            copy_manifest(lease, repository, &image.clone_with_digest(digest.clone())).await?;
        content::label(lease.daemon, &target.digest, references([&digest])).await?;
    }
    let OciManifest::Image(manifest) = manifest else {
        anyhow::bail!("an index within an index is not supported");
    };
    let blobs: Vec<_> = [&manifest.config].into_iter().chain(&manifest.layers).collect();
    for blob in &blobs {
        copy_blob(lease, repository, blob).await?;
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

async fn copy_manifest(
    lease: &Lease<'_>,
    repository: &Repository,
    image: &Reference,
) -> anyhow::Result<(Descriptor, OciManifest)> {
    let (json, digest) = repository.manifest(image).await?;
    let manifest: OciManifest = serde_json::from_slice(&json).context("reading its manifest")?;
    let media_type = match &manifest {
        // `content_type` would take it for Docker's, but only OCI's may leave its type out.
        OciManifest::ImageIndex(index) if index.media_type.is_none() => OCI_IMAGE_INDEX_MEDIA_TYPE,
        other => other.content_type(),
    };
    let blob = Descriptor {
        media_type: media_type.into(),
        digest,
        size: json.len() as i64,
        ..Default::default()
    };
    let mut writer = Writer::open(lease, &blob).await?;
    writer.write(&json).await?;
    writer.commit().await?;
    Ok((blob, manifest))
}

async fn copy_blob(
    lease: &Lease<'_>,
    repository: &Repository,
    blob: &OciDescriptor,
) -> anyhow::Result<()> {
    let mut writer = Writer::open(lease, &descriptor(blob)).await?;
    // Pull by digest alone, so that a manifest cannot send the agent to other hosts.
    let mut download = Download::new(repository, &blob.digest, blob.size.try_into()?);
    while writer.wants_more()
        && let Some(chunk) =
            download.next().await.with_context(|| format!("downloading {}", blob.digest))?
    {
        writer.write(&chunk).await?;
    }
    writer.commit().await
}
