//! Keeps the parts of an image from containerd's collector until the image refers to them.

use std::time::{Duration, SystemTime};

use containerd_client::services::v1::{AddResourceRequest, CreateRequest, DeleteRequest, Resource};
use containerd_client::tonic::{Code, Request};
use prost_types::Timestamp;

use crate::containerd::daemon::{Daemon, Reply, SNAPSHOTTER, clean_up, request, unique};
use crate::containerd::outage;

/// How long a lease lasts. That outlasts any pull, and frees what a dead agent held even if nobody
/// sweeps.
const LIFETIME: Duration = Duration::from_hours(12);

pub(in crate::containerd) struct Lease<'a> {
    pub daemon: &'a Daemon,
    pub id: String,
}

impl<'a> Lease<'a> {
    pub(super) async fn take(daemon: &'a Daemon) -> anyhow::Result<Lease<'a>> {
        let id = unique("pull");
        let mut labels = daemon.owner_labels();
        let expiry = Timestamp::from(SystemTime::now() + LIFETIME);
        labels.insert("containerd.io/gc.expire".into(), expiry.to_string());
        let create = request(CreateRequest { id: id.clone(), labels });
        let taken = daemon.leases().create(create).await.answer("taking a lease");
        let lease = Lease { daemon, id };
        if let Err(error) = taken {
            // The lease may exist all the same, if only the answer was lost.
            lease.give_up().await;
            return Err(error);
        }
        Ok(lease)
    }

    /// Makes a request under the lease, which then holds whatever the request makes or finds.
    pub(super) fn request<T>(&self, message: T) -> Request<T> {
        let mut request = request(message);
        let id = self.id.parse().expect("a lease's id is ASCII");
        request.metadata_mut().insert("containerd-lease", id);
        request
    }

    /// Adds a snapshot to the lease. It need not exist yet.
    pub(super) async fn hold_snapshot(&self, key: &str) -> anyhow::Result<()> {
        let resource = Resource { id: key.into(), r#type: format!("snapshots/{SNAPSHOTTER}") };
        let add = request(AddResourceRequest { id: self.id.clone(), resource: Some(resource) });
        self.daemon.leases().add_resource(add).await.answer("leasing a snapshot")
    }

    /// Releases the lease, now or when containerd is back.
    pub(super) async fn give_up(self) {
        let (daemon, id) = (self.daemon.clone(), self.id);
        clean_up(self.daemon, async move {
            let release = || Lease { daemon: &daemon, id: id.clone() }.release();
            if let Err(error) = outage::retry_until_answered(release).await {
                tracing::warn!("after a pull: {error:#}");
            }
        })
        .await;
    }

    /// Releases the lease, and returns when what only it held is gone.
    pub async fn release(self) -> anyhow::Result<()> {
        let delete = request(DeleteRequest { id: self.id, sync: true });
        self.daemon.leases().delete(delete).await.unless(Code::NotFound, "releasing a lease")?;
        Ok(())
    }
}
