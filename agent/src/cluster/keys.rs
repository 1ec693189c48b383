//! Takes over the former coordinator's keys, when this node becomes a workflow's coordinator.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use levada_proto::NodeId;
use levada_system::blocking;

use crate::admission::Admission;
use crate::home::Home;
use crate::peers::Peers;
use crate::triggers::Timetables;

const RETRY_DELAY: Duration = Duration::from_millis(250);

pub(crate) async fn take_keys_over(
    admission: Arc<Admission>,
    peers: Peers,
    timetables: Arc<Timetables>,
) {
    let Admission { node, home, handovers: handed, .. } = &*admission;
    let mut view = admission.cluster.clone();
    loop {
        let cluster = view.borrow_and_update().clone();
        // With a database, the former coordinator brings its keys there itself.
        let own = cluster
            .coordinators
            .iter()
            .filter(|(_, coordinator)| coordinator.node == *node && cluster.database.is_none());
        let due: Vec<_> = own
            .filter_map(|(workflow, coordinator)| {
                Some(((workflow.clone(), coordinator.since), coordinator.from?))
            })
            .collect();
        handed.send_modify(|handed| {
            handed.retain(|done| due.iter().any(|(handover, _)| handover == done))
        });
        let mut is_done = true;
        for (handover, from) in due {
            if handed.borrow().contains(&handover) {
                continue;
            }
            let taken = async {
                pull(&peers, home, from, &handover).await?;
                timetables.take_over(&peers, from, &handover.0, handover.1).await
            };
            match taken.await {
                Ok(()) => handed.send_modify(|handed| _ = handed.insert(handover)),
                Err(error) => {
                    tracing::debug!("cannot take over the keys of {}: {error}", handover.0);
                    is_done = false;
                }
            }
        }
        if !is_done {
            tokio::time::sleep(RETRY_DELAY).await;
        } else if view.changed().await.is_err() {
            return;
        }
    }
}

async fn pull(
    peers: &Peers,
    home: &Home,
    from: NodeId,
    (workflow, since): &(String, u64),
) -> io::Result<()> {
    let body = peers.fetch(from, format!("/peer/keys/{workflow}/{since}")).await?;
    home.take_handover(blocking(move || serde_json::from_slice(&body)).await?).await
}
