//! The secrets that this node's instances have needed. They are asked of the controller, and kept
//! sealed, so that instances can start while that is down.

mod given;

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use given::GivenSecrets;
use levada_api::ClusterView;
use levada_instance::{GivenSecret, Secrets};
use levada_system::{Sealer, blocking, stored};
use parking_lot::Mutex;

use crate::controller::ControllerHandle;

const RETRY_DELAY: Duration = Duration::from_millis(250);

/// Each secret's revision and sealed value, by its name.
type Kept = BTreeMap<String, (u64, String)>;

pub(crate) struct SecretCache {
    controller: ControllerHandle,
    cluster: ClusterView,
    sealer: Sealer,
    kept: Mutex<Kept>,
    given: GivenSecrets,
    file: Option<tokio::sync::Mutex<PathBuf>>,
}

impl SecretCache {
    /// Opens the secrets in `file`, which are sealed with the node's own `key`.
    pub fn open(
        file: Option<PathBuf>,
        key: &[u8],
        controller: ControllerHandle,
        cluster: ClusterView,
    ) -> io::Result<Arc<Self>> {
        let kept: Option<Kept> = file.as_deref().map(stored::load).transpose()?.flatten();
        let (sealer, kept) = (Sealer::new(key), kept.unwrap_or_default().into());
        let given_file = file.as_ref().map(|file| file.with_file_name("secrets-given.json"));
        let given = GivenSecrets::open(given_file, key)?;
        let secrets =
            Arc::new(Self { controller, cluster, sealer, kept, given, file: file.map(Into::into) });
        tokio::spawn(secrets.clone().follow_changes());
        Ok(secrets)
    }

    /// Returns a secret's revision and value, and waits for the controller if it must.
    async fn get(&self, name: &str) -> io::Result<(u64, String)> {
        loop {
            let unset = || {
                io::Error::other(format!(
                    "the secret {name} is not set; `levada secret set {name}` sets it, or under `levada run` a variable of that name"
                ))
            };
            let wanted = self.revision(name).ok_or_else(unset)?;
            // A later revision is either on its way here, or undone by a restored backup.
            let heard = self.cluster.borrow().revision;
            let is_current = |(revision, _): &(u64, _)| *revision == wanted || *revision > heard;
            let kept = self.kept.lock().get(name).cloned().filter(is_current);
            if let Some(found) = kept
                .and_then(|(revision, sealed)| Some((revision, self.sealer.open(name, &sealed)?)))
            {
                return Ok(found);
            }
            match self.controller.fetch_secret(name).await {
                Ok(found) => {
                    let (revision, value) = found.ok_or_else(unset)?;
                    self.kept
                        .lock()
                        .insert(name.to_owned(), (revision, self.sealer.seal(name, &value)));
                    self.save().await;
                    return Ok((revision, value));
                }
                Err(_) => tokio::time::sleep(RETRY_DELAY).await,
            }
        }
    }

    async fn follow_changes(self: Arc<Self>) {
        let mut cluster = self.cluster.clone();
        while cluster.changed().await.is_ok() {
            let kept: Vec<_> = self
                .kept
                .lock()
                .iter()
                .map(|(name, (revision, _))| (name.clone(), *revision))
                .collect();
            for (name, _) in
                kept.iter().filter(|(name, revision)| self.revision(name) != Some(*revision))
            {
                if self.get(name).await.is_err() {
                    self.kept.lock().remove(name);
                    self.save().await;
                }
            }
        }
    }

    async fn save(&self) {
        let Some(file) = &self.file else { return };
        let locked = file.lock().await;
        let (path, kept) = (locked.clone(), self.kept.lock().clone());
        if let Err(error) = blocking(move || stored::save(&path, &kept)).await {
            tracing::warn!("secrets will be asked for again after a restart: {error}");
        }
    }
}

impl Secrets for SecretCache {
    fn revision(&self, name: &str) -> Option<u64> {
        Some(self.cluster.borrow().secrets.get(name)?.revision)
    }

    fn value<'a>(&'a self, name: &'a str, workflow: &'a str) -> BoxFuture<'a, io::Result<String>> {
        Box::pin(async move {
            loop {
                let known = self.cluster.borrow().secrets.get(name).cloned();
                known
                    .iter()
                    .try_for_each(|it| it.check_for(name, workflow))
                    .map_err(io::Error::other)?;
                let (revision, value) = self.get(name).await?;
                if known.is_some_and(|known| known.revision == revision) {
                    self.given.note(name, revision, &value, workflow).await;
                    return Ok(value);
                }
                // The value is newer than what this node knows of who may have it.
                tokio::time::sleep(RETRY_DELAY).await;
            }
        })
    }

    fn given_to(&self, workflows: &[String]) -> Vec<GivenSecret> {
        self.given.to(workflows)
    }

    fn peek<'a>(
        &'a self,
        name: &'a str,
        workflow: &'a str,
    ) -> BoxFuture<'a, io::Result<Option<String>>> {
        Box::pin(async move {
            let known = self.cluster.borrow().secrets.get(name).cloned();
            if known.is_none_or(|known| known.check_for(name, workflow).is_err()) {
                return Ok(None);
            }
            Ok(self.controller.fetch_secret(name).await?.map(|(_, value)| value))
        })
    }

    fn forget_replaced(&self, age: Duration) -> BoxFuture<'_, ()> {
        Box::pin(self.given.forget_replaced(age, |name| self.revision(name)))
    }
}
