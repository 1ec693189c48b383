//! Making a snapshot that can be written to.

use containerd_client::services::v1::snapshots::PrepareSnapshotRequest;
use containerd_client::tonic::Request;
use containerd_client::types::Mount;

use super::daemon::{Daemon, Reply, SNAPSHOTTER};

pub(super) fn new(key: &str, parent: &str) -> PrepareSnapshotRequest {
    PrepareSnapshotRequest {
        snapshotter: SNAPSHOTTER.into(),
        key: key.into(),
        parent: parent.into(),
        ..Default::default()
    }
}

pub(super) async fn prepare(
    daemon: &Daemon,
    request: impl Fn() -> Request<PrepareSnapshotRequest>,
    doing: &str,
) -> anyhow::Result<Vec<Mount>> {
    let mut reply = daemon.snapshots().prepare(request()).await;
    // If containerd is killed while it makes a snapshot, it leaves a folder. That fails the next
    // attempt, which also removes it.
    if reply.as_ref().is_err_and(|status| status.message().contains("failed to rename")) {
        reply = daemon.snapshots().prepare(request()).await;
    }
    Ok(reply.answer(doing)?.mounts)
}
