//! containerd's records of images, and the labels that say which agents use each.
//!
//! Only an image that Levada has pulled by its digest is ever removed.

use std::collections::HashMap;
use std::time::Duration;

use containerd_client::services::v1::{
    CreateImageRequest, DeleteImageRequest, GetImageRequest, Image, ListImagesRequest,
    UpdateImageRequest,
};
use containerd_client::tonic::Code;
use containerd_client::types::Descriptor;
use levada_system::wall_clock;
use prost_types::FieldMask;

use crate::containerd::daemon::{Daemon, Reply, request};

const REMOVABLE: &str = "levada.removable";
/// The start of the label by which an owner claims an image. Its value is the time of the claim.
const CLAIM: &str = "levada.claim.";
const RENEW_AFTER: Duration = Duration::from_hours(24);
/// How long a claim holds. An agent that is gone for good never withdraws its own.
const CLAIM_LIFETIME: Duration = Duration::from_hours(7 * 24);

pub(super) async fn get(daemon: &Daemon, name: &str) -> anyhow::Result<Option<Image>> {
    let get = request(GetImageRequest { name: name.into() });
    let found = daemon.images().get(get).await.unless(Code::NotFound, "finding the image")?;
    Ok(found.and_then(|reply| reply.image))
}

pub(super) async fn list(daemon: &Daemon) -> anyhow::Result<Vec<Image>> {
    let list = request(ListImagesRequest::default());
    Ok(daemon.images().list(list).await.answer("listing images")?.images)
}

/// Records an image under a name. One that is `removable` starts with this agent's claim.
pub(super) async fn create(
    daemon: &Daemon,
    name: &str,
    target: Descriptor,
    removable: bool,
) -> anyhow::Result<()> {
    let mut labels = HashMap::new();
    if removable {
        labels.extend([
            (REMOVABLE.into(), "true".into()),
            (own_claim(daemon), wall_clock().to_string()),
        ]);
    }
    let image = Image { name: name.into(), target: Some(target), labels, ..Default::default() };
    let create = request(CreateImageRequest { image: Some(image), ..Default::default() });
    daemon.images().create(create).await.unless(Code::AlreadyExists, "naming the image").map(drop)
}

pub(super) fn is_removable(image: &Image) -> bool {
    image.labels.contains_key(REMOVABLE)
}

/// Makes or renews this agent's claim on an image that is removable.
pub(super) async fn claim(daemon: &Daemon, image: &Image) -> anyhow::Result<()> {
    let made_at = image.labels.get(&own_claim(daemon));
    if !is_removable(image) || made_at.is_some_and(|time| age(time) < RENEW_AFTER) {
        return Ok(());
    }
    set_claim(daemon, image, wall_clock().to_string()).await.map(drop)
}

/// Withdraws this agent's claim, and removes the image if no other holds.
pub(super) async fn release(daemon: &Daemon, mut image: Image) -> anyhow::Result<()> {
    if image.labels.contains_key(&own_claim(daemon)) {
        // containerd deletes a label whose value is empty.
        let Some(updated) = set_claim(daemon, &image, String::new()).await? else { return Ok(()) };
        image = updated;
    }
    if image
        .labels
        .iter()
        .any(|(label, time)| label.starts_with(CLAIM) && age(time) < CLAIM_LIFETIME)
    {
        return Ok(());
    }
    tracing::info!("removing the unused image {}", image.name);
    let delete = request(DeleteImageRequest { name: image.name, sync: true, ..Default::default() });
    daemon.images().delete(delete).await.unless(Code::NotFound, "removing an image").map(drop)
}

async fn set_claim(daemon: &Daemon, image: &Image, value: String) -> anyhow::Result<Option<Image>> {
    let label = own_claim(daemon);
    let update = request(UpdateImageRequest {
        update_mask: Some(FieldMask { paths: vec![format!("labels.{label}")] }),
        image: Some(Image { labels: HashMap::from([(label, value)]), ..image.clone() }),
        ..Default::default()
    });
    let reply =
        daemon.images().update(update).await.unless(Code::NotFound, "labelling an image")?;
    Ok(reply.and_then(|reply| reply.image))
}

fn own_claim(daemon: &Daemon) -> String {
    format!("{CLAIM}{}", daemon.owner)
}

fn age(time: &str) -> Duration {
    Duration::from_micros(wall_clock().saturating_sub(time.parse().unwrap_or(0)))
}
