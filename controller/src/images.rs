//! Fixes the images of a new version to the digests that their tags have now. Agents look them up,
//! since they have the registries' logins, mirrors and default image.

use std::collections::BTreeSet;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use levada_proto::cluster::Cluster;
use levada_proto::control::{PinnedImage, Question};
use levada_workflow::Workflow;
use levada_workflow::pack::PinnedImages;
use quinn::Connection;

use crate::error::Error;
use crate::handle::ClusterHandle;
use crate::sessions::{Sessions, ask};
use crate::state::State;

/// How many agents are asked for an image that the first cannot find.
const AGENTS_ASKED: usize = 3;
const LOOKUPS_AT_ONCE: usize = 4;
const TIMEOUT: Duration = Duration::from_secs(120);

/// Returns the workflow's images with their digests, and any warnings. There are none in a cluster
/// that runs no containers.
pub(crate) async fn pin(
    handle: &ClusterHandle,
    workflow: &Workflow,
) -> Result<(PinnedImages, Vec<String>), Error> {
    // Just after a restart, it is not known yet which nodes run containers.
    let have_reported = |cluster: &Cluster, sessions: &Sessions| {
        let mut working = cluster.members.iter().filter(|member| member.takes_work());
        working
            .all(|it| sessions.get(&it.id).is_none_or(|session| session.has_reported))
            .then_some(())
    };
    handle.wait_for(have_reported).await;
    let (agents, mut images, mut warnings) = (agents(handle), PinnedImages::new(), Vec::new());
    if !agents.is_empty() {
        let names = BTreeSet::from_iter(workflow.images().map(String::from));
        let lookups = stream::iter(names).map(|name| pin_one(&agents, name));
        for (name, pinned) in lookups.buffered(LOOKUPS_AT_ONCE).try_collect::<Vec<_>>().await? {
            images.insert(name, pinned.name);
            warnings.extend(pinned.warning);
        }
    }
    Ok((images, warnings))
}

/// Tells the agents which images to keep. A rollback then needs no registry.
pub(crate) fn review_kept(state: &mut State) {
    let latest = state.versions.values().flat_map(|versions| versions.iter().rev().take(2));
    state.cluster.kept_images = latest.flat_map(|kept| kept.version.images.clone()).collect();
}

/// Returns a few agents that run containers, each with its name.
fn agents(handle: &ClusterHandle) -> Vec<(String, Connection)> {
    let (cluster, sessions) = (handle.current(), handle.sessions.borrow());
    let able = cluster.members.iter().filter(|member| member.takes_work()).filter_map(|member| {
        let session = sessions.get(&member.id).filter(|it| it.report.runs_containers)?;
        Some((member.name.clone(), session.connection.clone()?))
    });
    able.take(AGENTS_ASKED).collect()
}

async fn pin_one(
    agents: &[(String, Connection)],
    name: String,
) -> Result<(String, PinnedImage), Error> {
    let (question, mut first_refusal) = (Question::PinImage(name.clone()), None);
    let mut own_copy = None;
    for (node, agent) in agents {
        let answer = ask::<Result<_, String>>(agent, &question, TIMEOUT).await;
        match answer.unwrap_or_else(|why| Err(format!("it did not look up an image: {why}"))) {
            Ok(pinned @ PinnedImage { warning: Some(_), .. }) => _ = own_copy.get_or_insert(pinned),
            Ok(pinned) => return Ok((name, pinned)),
            Err(cause) => {
                _ = first_refusal.get_or_insert(Error::Refused { node: node.clone(), cause })
            }
        }
    }
    Ok((name, own_copy.ok_or(first_refusal.unwrap_or(Error::NoNodes))?))
}
