//! Makes an image ready to run, going to its registry only if containerd lacks it.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::{Duration, Instant};

use containerd_client::services::v1::{self as api, CreateImageRequest, GetImageRequest};
use containerd_client::tonic::Code;
use containerd_client::types::Descriptor;
use oci_client::Reference;

use super::daemon::{Daemon, Reply, request, within};
use super::layers::Layers;
use super::lease::Lease;
use super::{outage, registry};
use crate::Error;
use levada_system::blocking;

const LOOKUP_TIMEOUT: Duration = Duration::from_secs(30);

pub(crate) struct Image {
    /// The full name, as containerd knows it.
    pub(super) name: String,
    pub(crate) layers: Layers,
}

/// A lock that is held while an image is made ready. It holds the last failure, and its time.
type ImageLock = tokio::sync::Mutex<Option<(Instant, Error)>>;

/// Pulls and unpacks images. It caches none, so that one removed or replaced in containerd is
/// noticed.
#[derive(Default)]
pub(super) struct Images {
    locks: Mutex<HashMap<String, Weak<ImageLock>>>,
}

impl Images {
    pub(super) async fn get(&self, daemon: &Daemon, name: &str) -> Result<Image, Error> {
        // The first parse compiles a large regular expression.
        let text = name.to_owned();
        let reference = blocking(|| Reference::try_from(text))
            .await
            .map_err(|error| Error::ParseImage { image: name.into(), cause: error.to_string() })?;
        let name = reference.whole();
        let asked = Instant::now();
        let lock = self.lock_for(&name);
        let mut last_failure = lock.lock().await;
        // Starts that waited share the failure, or each would sit out its own time-out in turn.
        if let Some((failed, error)) = &*last_failure
            && *failed > asked
        {
            return Err(error.clone());
        }
        let layers = make_ready(daemon, &reference).await;
        *last_failure = layers.as_ref().err().map(|error| (Instant::now(), error.clone()));
        Ok(Image { name, layers: layers? })
    }

    fn lock_for(&self, name: &str) -> Arc<ImageLock> {
        let mut locks = self.locks.lock().unwrap_or_else(PoisonError::into_inner);
        locks.retain(|_, lock| lock.strong_count() > 0);
        let lock = locks.get(name).and_then(Weak::upgrade).unwrap_or_default();
        locks.insert(name.into(), Arc::downgrade(&lock));
        lock
    }
}

async fn make_ready(daemon: &Daemon, reference: &Reference) -> Result<Layers, Error> {
    let name = reference.whole();
    let cannot_pull =
        |error| outage::to_error(error, |cause| Error::Pull { image: name.clone(), cause });
    let cannot_unpack =
        |error| outage::to_error(error, |cause| Error::Unpack { image: name.clone(), cause });

    let stored = within(LOOKUP_TIMEOUT, find(daemon, &name)).await.map_err(cannot_unpack)?;
    let stored = match stored {
        Some(Stored::Unpacked(layers)) => return Ok(layers),
        Some(Stored::Packed(target)) => Some(target),
        None => None,
    };
    let lease = Lease::take(daemon).await.map_err(cannot_unpack)?;
    let installed = async {
        let target = match stored {
            Some(target) => target,
            None => {
                tracing::info!("pulling {name}");
                registry::pull(&lease, reference).await.map_err(cannot_pull)?
            }
        };
        install(&lease, &name, target).await.map_err(cannot_unpack)
    }
    .await;
    lease.give_up().await;
    installed
}

enum Stored {
    Packed(Descriptor),
    Unpacked(Layers),
}

async fn find(daemon: &Daemon, name: &str) -> anyhow::Result<Option<Stored>> {
    let get = request(GetImageRequest { name: name.into() });
    let found = daemon.images().get(get).await.unless(Code::NotFound, "finding the image")?;
    let Some(target) = found.and_then(|reply| reply.image?.target) else { return Ok(None) };
    let layers = Layers::read(daemon, &target).await?;
    let unpacked = layers.are_unpacked(daemon).await?;
    Ok(Some(if unpacked { Stored::Unpacked(layers) } else { Stored::Packed(target) }))
}

/// Unpacks an image and records its name. The name comes last, so that nobody finds half an image
/// under it.
async fn install(lease: &Lease<'_>, name: &str, target: Descriptor) -> anyhow::Result<Layers> {
    let layers = Layers::read(lease.daemon, &target).await?;
    layers.unpack(lease).await?;
    let image = api::Image { name: name.into(), target: Some(target), ..Default::default() };
    let create = request(CreateImageRequest { image: Some(image), ..Default::default() });
    lease.daemon.images().create(create).await.unless(Code::AlreadyExists, "naming the image")?;
    Ok(layers)
}
