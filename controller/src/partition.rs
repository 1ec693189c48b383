//! Places a workflow's calls on nodes.

use levada_proto::{Group, NodeId, Plan, Strategy};
use levada_workflow::Workflow;
use sha2::{Digest, Sha256};

/// Deals the steps out in the order of their hashes, so that even a few spread evenly.
pub(crate) fn by_hash(workflow: &Workflow, nodes: &[NodeId]) -> Plan {
    let hash = |text: &str| <[u8; 32]>::from(Sha256::digest(text));
    let mut steps: Vec<&String> = workflow.graph.calls().map(|(op, _)| &op.label).collect();
    steps.sort_by_cached_key(|step| hash(step));
    let nodes = nodes.iter().cycle().skip(hash(&workflow.name)[0].into());
    let groups =
        steps.into_iter().zip(nodes).map(|(step, &node)| Group { steps: vec![step.clone()], node });
    Plan { strategy: Strategy::Hash, groups: groups.collect() }
}
