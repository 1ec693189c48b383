//! Turns an image in the content store into a chain of snapshots.

use std::collections::HashMap;

use anyhow::{bail, ensure};
use containerd_client::services::v1::ApplyRequest;
use containerd_client::services::v1::snapshots::{CommitSnapshotRequest, StatSnapshotRequest};
use containerd_client::tonic::Code;
use containerd_client::types::Descriptor;
use oci_client::manifest::{OciDescriptor, OciManifest};
use serde::Deserialize;
use sha2::{Digest, Sha256};

use super::content;
use super::lease::Lease;
use super::platform::for_this_platform;
use crate::containerd::daemon::{Daemon, Reply, SNAPSHOTTER, request, unique};
use crate::containerd::snapshot;

/// An image for this platform, as its manifest and configuration describe it.
pub(crate) struct Layers {
    pub defaults: Defaults,
    config_digest: String,
    /// The layers from the bottom up. It is never empty.
    stack: Vec<Layer>,
}

struct Layer {
    blob: Descriptor,
    diff_id: String,
    /// The name of the snapshot of this layer and all below it.
    chain_id: String,
}

// This has only the fields in use, so that an oddity in another does not get an image refused.
#[derive(Deserialize)]
struct Configuration {
    config: Option<Defaults>,
    rootfs: RootFs,
}

#[derive(Clone, Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct Defaults {
    pub env: Option<Vec<String>>,
    pub entrypoint: Option<Vec<String>>,
    pub cmd: Option<Vec<String>>,
    pub working_dir: Option<String>,
}

#[derive(Deserialize)]
struct RootFs {
    diff_ids: Vec<String>,
}

impl Layers {
    pub(super) async fn read(daemon: &Daemon, target: &Descriptor) -> anyhow::Result<Layers> {
        let mut manifest = content::read_json(daemon, &target.digest).await?;
        if let OciManifest::ImageIndex(index) = &manifest {
            manifest = content::read_json(daemon, &for_this_platform(index)?).await?;
        }
        let OciManifest::Image(manifest) = manifest else {
            bail!("an index within an index is not supported");
        };
        let Configuration { config, rootfs } =
            content::read_json(daemon, &manifest.config.digest).await?;
        ensure!(!manifest.layers.is_empty(), "it has no layers");
        ensure!(
            manifest.layers.len() == rootfs.diff_ids.len(),
            "its manifest and its configuration list different layers"
        );

        let mut stack: Vec<Layer> = Vec::new();
        for (blob, diff_id) in manifest.layers.iter().zip(rootfs.diff_ids) {
            let chain_id = stack.last().map_or(diff_id.clone(), |below| {
                let hash = Sha256::digest(format!("{} {diff_id}", below.chain_id));
                format!("sha256:{}", hex::encode(hash))
            });
            stack.push(Layer { blob: descriptor(blob), diff_id, chain_id });
        }
        Ok(Layers {
            defaults: config.unwrap_or_default(),
            config_digest: manifest.config.digest,
            stack,
        })
    }

    /// Returns the name of the snapshot of the whole image.
    pub(crate) fn top(&self) -> &str {
        &self.stack.last().expect("an image has layers").chain_id
    }

    pub(super) async fn are_unpacked(&self, daemon: &Daemon) -> anyhow::Result<bool> {
        has_snapshot(daemon, self.top()).await
    }

    pub(super) async fn unpack(&self, lease: &Lease<'_>) -> anyhow::Result<()> {
        let mut parent = "";
        for layer in &self.stack {
            // Lease the snapshot before looking for it, since only another agent's lease may keep
            // it so far.
            lease.hold_snapshot(&layer.chain_id).await?;
            if !has_snapshot(lease.daemon, &layer.chain_id).await? {
                layer.apply(lease, parent).await?;
            }
            parent = &layer.chain_id;
        }
        let keep = (format!("containerd.io/gc.ref.snapshot.{SNAPSHOTTER}"), self.top().into());
        content::label(lease.daemon, &self.config_digest, HashMap::from([keep])).await
    }
}

impl Layer {
    /// Unpacks this layer on top of `parent`. If that fails, the lease's release removes the
    /// snapshot.
    async fn apply(&self, lease: &Lease<'_>, parent: &str) -> anyhow::Result<()> {
        let mut snapshots = lease.daemon.snapshots();
        let key = unique("unpack");
        let prepare = || lease.request(snapshot::new(&key, parent));
        let mounts = snapshot::prepare(lease.daemon, prepare, "preparing a layer").await?;

        let apply = ApplyRequest { diff: Some(self.blob.clone()), mounts, ..Default::default() };
        let reply = lease.daemon.diff().apply(lease.request(apply)).await;
        let applied = reply.answer("extracting a layer")?.applied.unwrap_or_default().digest;
        // Snapshots are shared by name, so a false one would poison other images.
        ensure!(applied == self.diff_id, "a layer should be {}, but is {applied}", self.diff_id);

        let commit = lease.request(CommitSnapshotRequest {
            snapshotter: SNAPSHOTTER.into(),
            name: self.chain_id.clone(),
            key,
            ..Default::default()
        });
        snapshots.commit(commit).await.unless(Code::AlreadyExists, "committing a layer")?;
        Ok(())
    }
}

async fn has_snapshot(daemon: &Daemon, key: &str) -> anyhow::Result<bool> {
    let stat = request(StatSnapshotRequest { snapshotter: SNAPSHOTTER.into(), key: key.into() });
    let found = daemon.snapshots().stat(stat).await.unless(Code::NotFound, "finding a layer")?;
    Ok(found.is_some())
}

pub(super) fn descriptor(blob: &OciDescriptor) -> Descriptor {
    Descriptor {
        media_type: blob.media_type.clone(),
        digest: blob.digest.clone(),
        size: blob.size,
        ..Default::default()
    }
}
