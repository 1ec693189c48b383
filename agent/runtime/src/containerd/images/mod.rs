//! Makes an image ready to run, going to its registry only if containerd lacks it.

mod content;
mod layers;
mod lease;
mod platform;
mod pull;
mod records;
mod registry;

use std::collections::{BTreeSet, HashMap};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use containerd_client::types::Descriptor;
pub(super) use layers::Defaults;
use layers::Layers;
pub(super) use lease::Lease;
use levada_system::blocking;
use oci_client::Reference;
use parking_lot::Mutex;
use registry::{ATTEMPTS, Repository};

use super::daemon::{Daemon, within};
use super::outage;
use crate::Error;

const LOOKUP_TIMEOUT: Duration = Duration::from_secs(30);
/// How often a registry is asked for a tag of which this node has a copy to fall back on.
const ATTEMPTS_WITH_A_COPY: u32 = 2;

pub(crate) struct Image {
    /// The full name, as containerd knows it.
    pub(super) name: String,
    pub(crate) layers: Layers,
}

/// What this agent last did with an image. It is locked while the image is made ready or removed.
#[derive(Default)]
struct LastUse {
    at: Option<Instant>,
    failure: Option<Error>,
}

/// Pulls, unpacks and removes images. It caches none, so that one removed or replaced in containerd
/// is noticed.
pub(super) struct Images {
    daemon: Daemon,
    hosts_dir: PathBuf,
    uses: Mutex<HashMap<String, Arc<tokio::sync::Mutex<LastUse>>>>,
}

enum Stored {
    Packed(Descriptor),
    Unpacked(Layers),
}

impl Images {
    pub fn new(daemon: Daemon, hosts_dir: PathBuf) -> Self {
        Self { daemon, hosts_dir, uses: Mutex::default() }
    }

    pub async fn get(&self, name: &str) -> Result<Image, Error> {
        let reference = parse(name).await?;
        let (name, asked) = (reference.whole(), Instant::now());
        let lock = self.last_use(&name);
        let mut last = lock.lock().await;
        // Starts that waited share the failure, or each would sit out its own time-out in turn.
        if let Some(error) = last.failure.as_ref().filter(|_| last.at > Some(asked)) {
            return Err(error.clone());
        }
        let layers = self.make_ready(&reference).await;
        *last = LastUse { at: Some(Instant::now()), failure: layers.as_ref().err().cloned() };
        Ok(Image { name, layers: layers? })
    }

    /// Returns an image's name with the digest that its tag has now. If the registry does not say,
    /// this node's newest copy does, and a warning comes with it.
    pub async fn pin(&self, name: &str) -> Result<(String, Option<String>), Error> {
        let reference = parse(name).await?;
        let name = reference.whole();
        // A tag beside a user's own digest is dropped, or that image could pass for the tag's copy.
        if let Some(digest) = reference.digest() {
            return Ok((reference.clone_with_digest(digest.into()).whole(), None));
        }
        let stored = within(LOOKUP_TIMEOUT, records::list(&self.daemon)).await.unwrap_or_default();
        let copies = stored.into_iter().filter(|image| image.name.split('@').next() == Some(&name));
        let newest = copies.max_by_key(|image| {
            // An import replaces a tag's record. A claim only relabels that of a digest.
            let time = if image.name == name { image.updated_at } else { image.created_at };
            time.map(|time| (time.seconds, time.nanos))
        });
        let copy = newest.and_then(|image| image.target);
        let attempts = if copy.is_some() { ATTEMPTS_WITH_A_COPY } else { ATTEMPTS };
        let ask = async {
            let repository = Repository::open(&reference, self.hosts_dir.clone(), attempts).await?;
            repository.manifest(&reference).await
        };
        match (ask.await, copy) {
            (Ok((_, digest)), _) => Ok((format!("{name}@{digest}"), None)),
            (Err(why), Some(copy)) => {
                let warning = format!(
                    "the node's own copy of {name} is used, as its registry gave none: {why:#}"
                );
                Ok((format!("{name}@{}", copy.digest), Some(warning)))
            }
            (Err(why), None) => Err(Error::Pull { image: name, cause: format!("{why:#}") }),
        }
    }

    /// Renews the claims on `wanted` images, and releases the others that were last used before
    /// `as_of`.
    pub async fn keep_only(&self, wanted: &BTreeSet<String>, as_of: Instant) -> anyhow::Result<()> {
        let stored = within(LOOKUP_TIMEOUT, records::list(&self.daemon)).await?;
        for image in stored.into_iter().filter(records::is_removable) {
            if wanted.contains(&image.name) {
                within(LOOKUP_TIMEOUT, records::claim(&self.daemon, &image)).await?;
                continue;
            }
            let lock = self.last_use(&image.name);
            if let Ok(last) = lock.try_lock()
                && last.at < Some(as_of)
            {
                within(LOOKUP_TIMEOUT, records::release(&self.daemon, image)).await?;
            }
        }
        self.uses.lock().retain(|_, lock| {
            Arc::strong_count(lock) > 1 || lock.try_lock().is_ok_and(|last| last.at >= Some(as_of))
        });
        Ok(())
    }

    fn last_use(&self, name: &str) -> Arc<tokio::sync::Mutex<LastUse>> {
        self.uses.lock().entry(name.into()).or_default().clone()
    }

    async fn make_ready(&self, reference: &Reference) -> Result<Layers, Error> {
        let name = reference.whole();
        let cannot_pull =
            |error| outage::to_error(error, |cause| Error::Pull { image: name.clone(), cause });
        let cannot_unpack =
            |error| outage::to_error(error, |cause| Error::Unpack { image: name.clone(), cause });

        let stored = within(LOOKUP_TIMEOUT, self.find(reference)).await.map_err(cannot_unpack)?;
        let stored = match stored {
            Some(Stored::Unpacked(layers)) => return Ok(layers),
            Some(Stored::Packed(target)) => Some(target),
            None => None,
        };
        let lease = Lease::take(&self.daemon).await.map_err(cannot_unpack)?;
        let pull = async {
            tracing::info!("pulling {name}");
            let repository = Repository::open(reference, self.hosts_dir.clone(), ATTEMPTS).await?;
            pull::pull(&lease, &repository, reference).await
        };
        let installed = async {
            let target = match stored {
                Some(target) => target,
                None => pull.await.map_err(cannot_pull)?,
            };
            install(&lease, reference, target).await.map_err(cannot_unpack)
        }
        .await;
        lease.give_up().await;
        installed
    }

    async fn find(&self, reference: &Reference) -> anyhow::Result<Option<Stored>> {
        let daemon = &self.daemon;
        let Some(image) = records::get(daemon, &reference.whole()).await? else {
            // An image that was imported has that digest under another name.
            let mut targets = records::list(daemon).await?.into_iter().filter_map(|it| it.target);
            return Ok(targets
                .find(|it| Some(&*it.digest) == reference.digest())
                .map(Stored::Packed));
        };
        records::claim(daemon, &image).await?;
        let Some(target) = image.target else { return Ok(None) };
        let layers = Layers::read(daemon, &target).await?;
        let unpacked = layers.are_unpacked(daemon).await?;
        Ok(Some(if unpacked { Stored::Unpacked(layers) } else { Stored::Packed(target) }))
    }
}

async fn parse(name: &str) -> Result<Reference, Error> {
    // The first parse compiles a large regular expression.
    let text = name.to_owned();
    let parsed = blocking(|| Reference::try_from(text)).await;
    parsed.map_err(|error| Error::ParseImage { image: name.into(), cause: error.to_string() })
}

/// Unpacks an image and records its name. The name comes last, so that nobody finds half an image
/// under it.
async fn install(
    lease: &Lease<'_>,
    image: &Reference,
    target: Descriptor,
) -> anyhow::Result<Layers> {
    let layers = Layers::read(lease.daemon, &target).await?;
    layers.unpack(lease).await?;
    records::create(lease.daemon, &image.whole(), target, image.digest().is_some()).await?;
    Ok(layers)
}
