//! Blobs in containerd's content store.

use std::collections::HashMap;

use anyhow::Context;
use containerd_client::services::v1::{
    Info, ReadContentRequest, UpdateRequest, WriteAction, WriteContentRequest, WriteContentResponse,
};
use containerd_client::tonic::{Code, Streaming};
use containerd_client::types::Descriptor;
use futures_util::stream;
use prost_types::FieldMask;
use serde::de::DeserializeOwned;
use tokio::sync::mpsc;

use super::lease::Lease;
use crate::containerd::daemon::{Daemon, Reply, refusal, request, unique};
use crate::containerd::outage::Unavailable;

/// The most bytes in one message, which is well under gRPC's limit.
const CHUNK_BYTES: usize = 1 << 20;
const WRITING: &str = "storing a blob";

pub(super) async fn read_json<T: DeserializeOwned>(
    daemon: &Daemon,
    digest: &str,
) -> anyhow::Result<T> {
    let doing = format!("reading {digest}");
    let read = request(ReadContentRequest { digest: digest.into(), ..Default::default() });
    let mut chunks = daemon.content().read(read).await.answer(&doing)?;
    let mut json = Vec::new();
    while let Some(chunk) = chunks.message().await.map_err(|status| refusal(&doing, &status))? {
        json.extend(chunk.data);
    }
    serde_json::from_slice(&json).context(doing)
}

/// Adds labels to a blob, and keeps those that it has.
pub(super) async fn label(
    daemon: &Daemon,
    digest: &str,
    labels: HashMap<String, String>,
) -> anyhow::Result<()> {
    let paths = labels.keys().map(|key| format!("labels.{key}")).collect();
    let update = request(UpdateRequest {
        info: Some(Info { digest: digest.into(), labels, ..Default::default() }),
        update_mask: Some(FieldMask { paths }),
    });
    daemon.content().update(update).await.answer("labelling a blob")?;
    Ok(())
}

/// Writes one blob. containerd checks its size and digest at the commit.
pub(super) struct Writer {
    requests: mpsc::Sender<WriteContentRequest>,
    /// containerd's replies, or `None` once the store has the blob, perhaps from another agent.
    replies: Option<Streaming<WriteContentResponse>>,
    next: WriteContentRequest,
}

impl Writer {
    pub(super) async fn open(lease: &Lease<'_>, blob: &Descriptor) -> anyhow::Result<Writer> {
        let next = WriteContentRequest {
            // Under a shared name, one stalled agent would lock the others out.
            r#ref: unique("levada"),
            total: blob.size,
            expected: blob.digest.clone(),
            ..Default::default()
        };
        let (requests, mut queued) = mpsc::channel(1);
        requests
            .send(WriteContentRequest { action: WriteAction::Stat.into(), ..next.clone() })
            .await?;
        let write = lease.request(stream::poll_fn(move |context| queued.poll_recv(context)));
        let replies =
            lease.daemon.content().write(write).await.unless(Code::AlreadyExists, WRITING)?;
        let mut writer = Writer { requests, replies, next };
        writer.receive().await?;
        Ok(writer)
    }

    /// Returns true while the store lacks the blob. It is false from the start if any namespace has
    /// it.
    pub(super) fn wants_more(&self) -> bool {
        self.replies.is_some() && self.next.offset < self.next.total
    }

    pub(super) async fn write(&mut self, data: &[u8]) -> anyhow::Result<()> {
        for piece in data.chunks(CHUNK_BYTES) {
            if self.wants_more() {
                self.next.data.extend_from_slice(piece);
            }
            if self.next.data.len() >= CHUNK_BYTES {
                self.send(WriteAction::Write).await?;
            }
        }
        Ok(())
    }

    pub(super) async fn commit(mut self) -> anyhow::Result<()> {
        self.send(WriteAction::Commit).await
    }

    async fn send(&mut self, action: WriteAction) -> anyhow::Result<()> {
        let data = std::mem::take(&mut self.next.data);
        let message = WriteContentRequest { action: action.into(), data, ..self.next.clone() };
        // If containerd has closed the stream, its reply says why.
        let _ = self.requests.send(message).await;
        self.receive().await
    }

    async fn receive(&mut self) -> anyhow::Result<()> {
        let Some(replies) = &mut self.replies else { return Ok(()) };
        match replies.message().await {
            Ok(Some(reply)) => self.next.offset = reply.offset,
            Ok(None) => return Err(Unavailable(format!("{WRITING}: it hung up")).into()),
            Err(status) if status.code() == Code::AlreadyExists => self.replies = None,
            Err(status) => return Err(refusal(WRITING, &status)),
        }
        Ok(())
    }
}
