//! Red-black deployment, of versions and of plans alike: the new one is made ready on every node,
//! and only then takes all new runs.

mod machine;
#[cfg(test)]
mod tests;

use std::time::{Duration, Instant, SystemTime};

pub use machine::Check;
use machine::Rollout;
pub(crate) use machine::{Proposal, retire};
use tokio::time::timeout;

use crate::error::Error;
use crate::handle::ClusterHandle;
use crate::state::State;

/// How often a rollout is polled while no agent reports.
const POLL_INTERVAL: Duration = Duration::from_millis(250);

/// Rolls a proposal out. The caller holds the workflow's lock, and `is_awaited` says whether
/// another change wants it. `record` changes the state in the step in which the deployment becomes
/// active.
pub(crate) async fn roll_out(
    handle: &ClusterHandle,
    proposal: Proposal<'_>,
    is_awaited: impl Fn() -> bool,
    record: impl FnOnce(&mut State),
) -> Result<(), Error> {
    let begin =
        |state: &mut State| Ok(Rollout::begin(&mut state.cluster, proposal, SystemTime::now()));
    let rollout = handle.ledger.change(begin).await?;
    let began = Instant::now();
    let verdict = loop {
        let verdict = handle.wait_for(|cluster, sessions| {
            rollout.poll(cluster, sessions, began.elapsed(), is_awaited())
        });
        if let Ok(verdict) = timeout(POLL_INTERVAL, verdict).await {
            break verdict;
        } else if handle.ledger.deposed.is_cancelled() {
            return Err(Error::Deposed);
        }
    };
    let activate = |state: &mut State| {
        rollout.activate(&mut state.cluster);
        handle.review_coordinators(&mut state.cluster);
        record(state);
        Ok(())
    };
    let outcome = match verdict {
        Ok(()) => handle.publish(activate).await,
        refused => refused,
    };
    if outcome.is_err() {
        // This need not be saved, since a restart also drops a deployment that is being prepared.
        handle.ledger.change_unsaved(|cluster| rollout.abandon(cluster)).await;
    }
    outcome
}
