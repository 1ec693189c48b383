//! The last tier: an S3-compatible store. It has a thread of its own, so that its TLS and hashing
//! hold up no run, and so that a thread that may block can wait for it.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt};
use object_store::aws::{AmazonS3, AmazonS3Builder};
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt, RetryConfig, WriteMultipart};
use prometheus::IntGauge;
use tokio::runtime::Handle;
use tokio_util::task::TaskTracker;

/// The size of the parts in which a larger value is uploaded.
const PART_BYTES: usize = 32 << 20;
const PATIENCE: Duration = Duration::from_secs(5);

pub struct Remote {
    s3: AmazonS3,
    /// The prefix of this node's objects, which no other node uses.
    prefix: Path,
    boot: u64,
    last_object: AtomicU64,
    thread: Handle,
    deletions: TaskTracker,
    live_bytes: IntGauge,
}

impl Remote {
    /// Opens the remote store, and deletes what an earlier start of this owner left. `url` is
    /// `s3://BUCKET/PREFIX`, and the `AWS_` variables say the rest.
    pub fn open(url: &str, owner: &str, boot: u64, live_bytes: IntGauge) -> io::Result<Arc<Self>> {
        let wrong =
            |why: String| io::Error::other(format!("cannot use the remote store {url}: {why}"));
        let place = url
            .strip_prefix("s3://")
            .ok_or_else(|| wrong("write it like s3://bucket/prefix".into()))?;
        let (bucket, prefix) = place.split_once('/').unwrap_or((place, ""));
        // Without credentials, the library would ask a cloud's metadata address.
        if !std::env::vars_os()
            .any(|(name, _)| name == "AWS_ACCESS_KEY_ID" || name == "AWS_WEB_IDENTITY_TOKEN_FILE")
        {
            return Err(wrong("set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY".into()));
        }
        let retry =
            RetryConfig { max_retries: 4, retry_timeout: PATIENCE, ..RetryConfig::default() };
        let s3 = AmazonS3Builder::from_env().with_bucket_name(bucket).with_retry(retry).build();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let remote = Arc::new(Self {
            s3: s3.map_err(|error| wrong(error.to_string()))?,
            prefix: Path::from(format!("{prefix}/{owner}")),
            boot,
            last_object: 0.into(),
            thread: runtime.handle().clone(),
            deletions: TaskTracker::new(),
            live_bytes,
        });
        std::thread::Builder::new()
            .name("remote-store".into())
            .spawn(move || runtime.block_on(std::future::pending::<()>()))?;
        remote.thread.spawn(remote.clone().clear_earlier_boots());
        Ok(remote)
    }

    pub(crate) async fn put(self: &Arc<Self>, bytes: Bytes) -> Result<Object, String> {
        let name =
            format!("{:x}-{:x}", self.boot, self.last_object.fetch_add(1, Ordering::Relaxed));
        self.live_bytes.add(bytes.len() as i64);
        // The `Object` is made first, so that the upload is deleted even if the caller stops
        // waiting.
        let object = Object {
            remote: self.clone(),
            path: self.prefix.clone().join(name),
            length: bytes.len(),
        };
        let upload = self.thread.spawn(async move {
            let (s3, path) = (&object.remote.s3, &object.path);
            if bytes.len() <= PART_BYTES {
                s3.put(path, bytes.into()).await?;
            } else {
                let mut parts =
                    WriteMultipart::new_with_chunk_size(s3.put_multipart(path).await?, PART_BYTES);
                parts.put(bytes);
                parts.finish().await?;
            }
            Ok(object)
        });
        upload.await.map_err(failed)?.map_err(failed::<object_store::Error>)
    }

    /// Waits a little for objects to be deleted.
    pub(crate) async fn finish(&self) {
        self.deletions.close();
        _ = tokio::time::timeout(PATIENCE, self.deletions.wait()).await;
    }

    async fn clear_earlier_boots(self: Arc<Self>) {
        let own = format!("{:x}-", self.boot);
        let listed = self.s3.list(Some(&self.prefix)).map_ok(|object| object.location);
        let old = listed.try_filter(move |path| {
            std::future::ready(!path.filename().is_some_and(|name| name.starts_with(&own)))
        });
        if let Err(error) = self.s3.delete_stream(old.boxed()).try_for_each(async |_| Ok(())).await
        {
            tracing::warn!("{}", failed(error));
        }
    }
}

/// A value in the remote store, which is deleted when this is dropped.
pub(crate) struct Object {
    remote: Arc<Remote>,
    path: Path,
    length: usize,
}

impl Object {
    pub async fn get(self: Arc<Self>) -> Result<Bytes, String> {
        self.remote.thread.clone().spawn(self.download()).await.map_err(failed)?
    }

    pub fn get_blocking(self: Arc<Self>) -> Result<Bytes, String> {
        let (done, result) = std::sync::mpsc::channel();
        self.remote.thread.clone().spawn(async move { done.send(self.download().await).is_ok() });
        result.recv().map_err(failed)?
    }

    async fn download(self: Arc<Self>) -> Result<Bytes, String> {
        let bytes =
            self.remote.s3.get(&self.path).await.map_err(failed)?.bytes().await.map_err(failed)?;
        if bytes.len() == self.length {
            Ok(bytes)
        } else {
            Err(failed("an object has changed its size"))
        }
    }
}

impl Drop for Object {
    fn drop(&mut self) {
        let (remote, path, length) =
            (self.remote.clone(), std::mem::take(&mut self.path), self.length);
        let delete = async move {
            if let Err(error) = remote.s3.delete(&path).await {
                tracing::warn!("{path} may stay until this node starts again: {}", failed(error));
            }
            remote.live_bytes.sub(length as i64);
        };
        self.remote.deletions.spawn_on(delete, &self.remote.thread);
    }
}

fn failed<E: std::fmt::Display>(error: E) -> String {
    format!("the remote store failed: {error}")
}
