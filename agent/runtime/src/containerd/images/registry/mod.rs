//! Reads manifests and blobs from a registry or its mirrors, by the OCI distribution protocol.

mod failure;
mod host;
mod login;
mod settings;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, anyhow};
use bytes::Bytes;
use failure::Failure;
use host::Host;
use levada_system::blocking;
use oci_client::Reference;
use oci_client::manifest::{
    IMAGE_MANIFEST_LIST_MEDIA_TYPE, IMAGE_MANIFEST_MEDIA_TYPE, OCI_IMAGE_INDEX_MEDIA_TYPE,
    OCI_IMAGE_MEDIA_TYPE,
};
use reqwest::header::{ACCEPT, RANGE};
use reqwest::{Response, StatusCode};
use settings::Capability;
use sha2::{Digest, Sha256};

/// How often a request is made while it fails for a reason that may pass.
pub(super) const ATTEMPTS: u32 = 6;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
const MAX_MANIFEST_BYTES: usize = 4 << 20;
const MANIFEST_TYPES: [&str; 4] = [
    OCI_IMAGE_INDEX_MEDIA_TYPE,
    OCI_IMAGE_MEDIA_TYPE,
    IMAGE_MANIFEST_LIST_MEDIA_TYPE,
    IMAGE_MANIFEST_MEDIA_TYPE,
];

/// One repository, at each host that may serve it: its mirrors, and last its own registry.
pub(super) struct Repository {
    hosts: Vec<Host>,
    attempts: u32,
}

impl Repository {
    pub async fn open(
        image: &Reference,
        hosts_dir: PathBuf,
        attempts: u32,
    ) -> anyhow::Result<Self> {
        let image = image.clone();
        // This reads files, the host's certificates among them.
        blocking(move || {
            let all = settings::read(&hosts_dir, image.registry())?.into_iter();
            let hosts = all.map(|(url, settings)| Host::new(url, settings, &image));
            Ok(Self { hosts: hosts.collect::<anyhow::Result<_>>()?, attempts })
        })
        .await
    }

    /// Returns the manifest or index that `image` names, and its digest.
    pub async fn manifest(&self, image: &Reference) -> anyhow::Result<(Vec<u8>, String)> {
        let (name, needed) = match image.digest() {
            Some(digest) => (digest, Capability::Pull),
            None => (image.tag().unwrap_or("latest"), Capability::Resolve),
        };
        let (path, types) = (&format!("manifests/{name}"), &MANIFEST_TYPES.join(", "));
        let fetch = |host| async move {
            let response = Host::get(host, path, (ACCEPT, types)).await?;
            let json = failure::body(response, MAX_MANIFEST_BYTES).await?;
            let digest = format!("sha256:{}", hex::encode(Sha256::digest(&json)));
            match image.digest() {
                Some(wanted) if wanted != digest => {
                    Err(Failure::lasting(format!("the manifest sent for {wanted} is another")))
                }
                _ => Ok((json, digest)),
            }
        };
        self.ask(needed, fetch).await
    }

    /// Asks each host in turn, and all of them again while one fails for a reason that may pass.
    async fn ask<'a, T, F: Future<Output = Result<T, Failure>>>(
        &'a self,
        needed: Capability,
        request: impl Fn(&'a Host) -> F,
    ) -> anyhow::Result<T> {
        let mut hosts = Vec::from_iter(self.hosts.iter().filter(|host| host.can(needed)));
        let mut causes = Vec::new();
        for attempt in 1..=self.attempts {
            let (mut pause, mut again) = (backoff(attempt), Vec::new());
            for host in hosts {
                match request(host).await {
                    Ok(answer) => return Ok(answer),
                    Err(Failure { retry_after: Some(wanted), .. }) if attempt < self.attempts => {
                        pause = pause.max(wanted.min(LONGEST_PAUSE));
                        again.push(host);
                    }
                    Err(failure) => causes.push(format!("{}: {}", host.name, failure.cause)),
                }
            }
            hosts = again;
            if !hosts.is_empty() {
                tokio::time::sleep(pause).await;
            }
        }
        let causes = (!causes.is_empty()).then(|| causes.join("; "));
        Err(anyhow!(causes.context("its hosts.toml lets no host serve it")?))
    }
}

/// A blob on its way. When its transfer is cut, it goes on from there.
pub(super) struct Download<'a> {
    repository: &'a Repository,
    path: String,
    size: u64,
    /// How many bytes have been passed on.
    done: u64,
    /// The transfer under way, and the place in the blob of its next byte.
    transfer: Option<(Response, u64)>,
}

impl<'a> Download<'a> {
    pub fn new(repository: &'a Repository, digest: &str, size: u64) -> Self {
        Self { repository, path: format!("blobs/{digest}"), size, done: 0, transfer: None }
    }

    /// Returns the next bytes, or `None` after the last.
    pub async fn next(&mut self) -> anyhow::Result<Option<Bytes>> {
        let mut cuts = 0;
        while self.done < self.size {
            let (mut response, at) = match self.transfer.take() {
                Some(transfer) => transfer,
                None => self.resume().await?,
            };
            let cause = match response.chunk().await {
                Ok(Some(chunk)) => {
                    let end = at + chunk.len() as u64;
                    self.transfer = Some((response, end));
                    // A host that knows no ranges sends the whole blob again.
                    if end <= self.done {
                        continue;
                    }
                    let repeated = std::mem::replace(&mut self.done, end) - at;
                    return Ok(Some(chunk.slice(repeated as usize..)));
                }
                Ok(None) => "it is shorter than its manifest says".into(),
                Err(error) => Failure::from(error).cause,
            };
            cuts += 1;
            anyhow::ensure!(cuts < self.repository.attempts, cause);
            tokio::time::sleep(backoff(cuts)).await;
        }
        Ok(None)
    }

    async fn resume(&self) -> anyhow::Result<(Response, u64)> {
        let range = format!("bytes={}-", self.done);
        let header = if self.done == 0 { (ACCEPT, "*/*") } else { (RANGE, &*range) };
        let get = |host| Host::get(host, &self.path, header.clone());
        let response = self.repository.ask(Capability::Pull, get).await?;
        let at = if response.status() == StatusCode::PARTIAL_CONTENT { self.done } else { 0 };
        Ok((response, at))
    }
}

fn backoff(attempt: u32) -> Duration {
    FIRST_PAUSE * 2u32.pow(attempt - 1)
}
