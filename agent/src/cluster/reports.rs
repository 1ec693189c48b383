//! What this node tells the controller: its reports, and the answers to its questions.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;

use levada_net::link;
use levada_proto::Offer;
use levada_proto::cluster::{Capacity, Cluster};
use levada_proto::control::{HEARTBEAT, PinnedImage, Question, Report};
use levada_runtime::{Kind, Runtime};
use levada_store::Quota;
use quinn::{Connection, SendStream};
use tokio::sync::watch;

use super::kept_runs;
use crate::admission::Handovers;
use crate::home::Home;
use crate::observe::Metrics;
use crate::shards::Shards;
use crate::versions::VersionsHandle;

pub(crate) struct Reporter {
    pub capacity: Capacity,
    pub offer: Arc<Offer>,
    pub shards: Shards,
    pub runtime: Arc<Runtime>,
    pub quota: Arc<Quota>,
    pub metrics: Arc<Metrics>,
    pub home: Arc<Home>,
    pub versions: VersionsHandle,
    pub handovers: Handovers,
    /// The follower's part of a report.
    pub report: watch::Receiver<Report>,
}

impl Reporter {
    /// Sends a report at each change, and as a heartbeat.
    pub(super) async fn report_all(
        &self,
        mut stream: SendStream,
        mut clusters: watch::Receiver<Option<Arc<Cluster>>>,
    ) -> io::Result<Infallible> {
        let mut reports = self.report.clone();
        // A report on what an earlier connection described may not hold for this one.
        clusters.changed().await.map_err(io::Error::other)?;
        reports.mark_unchanged();
        loop {
            let has_changed = tokio::time::timeout(HEARTBEAT, reports.changed()).await.is_ok();
            let capacity = Capacity {
                quota_bytes: self.quota.bytes(),
                gained_bytes: self.metrics.gained_bytes.get() as u64,
                ..self.capacity
            };
            let handed = self.handovers.borrow().iter().cloned().collect();
            let runs_containers = self.runtime.kind() == Kind::Containerd;
            let mut report =
                Report { capacity, handed, runs_containers, ..reports.borrow_and_update().clone() };
            report.has_moved_in = self.home.has_moved_in();
            report.lacks_database = self.home.database_trouble().is_some();
            if report.draining {
                report.runs = kept_runs::all(&self.home);
                report.guest_calls = self.shards.load().await.guest_calls;
            }
            self.metrics
                .controller_messages
                .with_label_values(&[if has_changed { "report" } else { "heartbeat" }])
                .inc();
            link::write_frame(&mut stream, &report).await?;
        }
    }

    pub(super) async fn answer_all(&self, connection: &Connection) -> io::Result<Infallible> {
        loop {
            let (mut send, mut receive) = connection.accept_bi().await?;
            // Errors on one stream are ignored, since the controller may have stopped waiting.
            match link::read_frame(&mut receive).await {
                Ok(Question::Samples) => {
                    let encode = |registry: &_| {
                        let mut frame = Vec::new();
                        link::put_frame(&mut frame, &Metrics::samples(registry)).map(|()| frame)
                    };
                    if let Ok(frame) = self.metrics.read(encode).await {
                        _ = send.write_chunk(frame.into()).await;
                    }
                }
                Ok(Question::RunsWithSecret(name)) => {
                    let (home, versions) = (self.home.clone(), self.versions.clone());
                    tokio::spawn(async move {
                        tokio::select! {
                            runs = kept_runs::with_secret(&home, &versions, &name) => {
                                _ = link::write_frame(&mut send, &runs).await;
                            }
                            _ = send.stopped() => {}
                        }
                    });
                }
                Ok(Question::PinImage(image)) => {
                    let runtime = self.runtime.clone();
                    tokio::spawn(async move {
                        let pinned =
                            runtime.pin_image(Some(&*image).filter(|it| !it.is_empty())).await;
                        let pinned = pinned.map(|(name, warning)| PinnedImage { name, warning });
                        _ = link::write_frame(&mut send, &pinned.map_err(|why| why.to_string()))
                            .await;
                    });
                }
                Err(_) => {}
            }
        }
    }
}
