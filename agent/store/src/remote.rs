//! The last tier: an S3-compatible store. It has a thread of its own, so that its TLS and hashing
//! hold up no run, and so that a thread that may block can wait for it.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;
use futures_util::{StreamExt, TryStreamExt, stream};
use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey};
use object_store::path::Path;
use object_store::{ClientConfigKey, ObjectStore, ObjectStoreExt, RetryConfig};
use prometheus::IntGauge;
use tokio::runtime::Handle;
use tokio_util::task::TaskTracker;

/// The largest object. A larger value is stored as several, so that no request takes long, one that
/// is cut repeats little, and a crash leaves no multipart upload that a listing would miss.
const PART_BYTES: usize = 8 << 20;
/// How many parts of one value are on their way at once.
const PARTS_AT_ONCE: usize = 4;
/// How long one request may take, unless `AWS_TIMEOUT` says otherwise.
const REQUEST_TIMEOUT: &str = "2m";
const RETRIES: usize = 4;
/// How long a stopping agent waits for its objects to be deleted.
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
        if !has_credentials(&AmazonS3Builder::from_env()) {
            return Err(wrong("set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_WEB_IDENTITY_TOKEN_FILE and AWS_ROLE_ARN".into()));
        }
        let timeout = std::env::var("AWS_TIMEOUT").unwrap_or_else(|_| REQUEST_TIMEOUT.into());
        let s3 = AmazonS3Builder::from_env()
            .with_bucket_name(bucket)
            .with_config(AmazonS3ConfigKey::Client(ClientConfigKey::Timeout), timeout)
            .with_retry(RetryConfig { max_retries: RETRIES, ..RetryConfig::default() })
            // Not every server has the bulk form.
            .with_disable_bulk_delete(true)
            .build();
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
        let object = Object { remote: self.clone(), name, length: bytes.len() };
        self.thread.spawn(object.upload(bytes)).await.map_err(failed)?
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
    name: String,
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

    /// Returns the paths of its parts, in order.
    fn parts(&self) -> Vec<Path> {
        let path = |part| self.remote.prefix.clone().join(format!("{}-{part}", self.name));
        (0..self.length.div_ceil(PART_BYTES)).map(path).collect()
    }

    async fn upload(self, bytes: Bytes) -> Result<Self, String> {
        let parts = Vec::from_iter(self.parts().into_iter().zip(bytes.chunks(PART_BYTES)));
        for batch in parts.chunks(PARTS_AT_ONCE) {
            // Each is awaited even if another fails, so that none arrives after the deletion.
            let mut puts = Vec::new();
            for (path, part) in batch {
                puts.push(self.remote.s3.put(path, bytes.slice_ref(part).into()));
            }
            join_all(puts).await.into_iter().try_for_each(|put| put.map(drop)).map_err(failed)?;
        }
        Ok(self)
    }

    async fn download(self: Arc<Self>) -> Result<Bytes, String> {
        let s3 = &self.remote.s3;
        let get = |path: Path| async move { s3.get(&path).await?.bytes().await };
        let mut parts = stream::iter(self.parts()).map(get).buffered(PARTS_AT_ONCE);
        let mut bytes = Vec::with_capacity(self.length);
        while let Some(part) = parts.try_next().await.map_err(failed)? {
            bytes.extend_from_slice(&part);
        }
        if bytes.len() == self.length {
            Ok(bytes.into())
        } else {
            Err(failed("an object has changed its size"))
        }
    }
}

impl Drop for Object {
    fn drop(&mut self) {
        let (remote, length) = (self.remote.clone(), self.length);
        let parts = stream::iter(self.parts()).map(Ok).boxed();
        let delete = async move {
            if let Err(error) = remote.s3.delete_stream(parts).try_for_each(async |_| Ok(())).await
            {
                tracing::warn!("a value may stay until this node starts again: {}", failed(error));
            }
            remote.live_bytes.sub(length as i64);
        };
        self.remote.deletions.spawn_on(delete, &self.remote.thread);
    }
}

/// Returns true if the settings name a source of credentials, by the same rules as the library's.
fn has_credentials(settings: &AmazonS3Builder) -> bool {
    use AmazonS3ConfigKey as Key;

    let has = |key| settings.get_config_value(&key).is_some();
    has(Key::AccessKeyId)
        || has(Key::SecretAccessKey)
        || has(Key::WebIdentityTokenFile) && has(Key::RoleArn)
        || has(Key::ContainerCredentialsRelativeUri)
        || has(Key::ContainerCredentialsFullUri) && has(Key::ContainerAuthorizationTokenFile)
}

fn failed<E: std::fmt::Display>(error: E) -> String {
    format!("the remote store failed: {error}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_source_counts_as_credentials() {
        let has = |names: &str| {
            let set = |settings: AmazonS3Builder, name: &str| {
                settings.with_config(name.parse().unwrap(), "x")
            };
            has_credentials(&names.split(' ').fold(AmazonS3Builder::new(), set))
        };
        assert!(has("aws_access_key_id aws_secret_access_key"));
        assert!(has("aws_web_identity_token_file aws_role_arn"));
        assert!(has("aws_container_credentials_full_uri aws_container_authorization_token_file"));
        for half in
            ["aws_region", "aws_web_identity_token_file", "aws_container_credentials_full_uri"]
        {
            assert!(!has(half), "{half}");
        }
    }
}
