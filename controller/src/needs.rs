//! Refuses a workflow that no node could run.

use levada_proto::cluster::{Cluster, Member};
use levada_workflow::{Function, Workflow};

use crate::error::Error;
use crate::rollout::Check;

/// How many nodes a refusal explains.
const NODES_NAMED: usize = 5;

/// Checks that some member, up or not, could run each function that a step calls. `levada run`
/// checks nothing else, and tries a function whatever its `memory`.
pub(crate) fn check(cluster: &Cluster, workflow: &Workflow, check: Check) -> Result<(), Error> {
    for function in called_functions(workflow) {
        let lack = |member: &Member| {
            let lack = member.offer.lack(&workflow.name, &function.needs);
            let lack = lack.or_else(|| {
                lack_of_memory(member, function).filter(|_| check == Check::Handlers)
            })?;
            Some(format!("{} {lack}", member.name))
        };
        let lacks: Option<Vec<_>> = cluster.members.iter().map(lack).collect();
        let Some(lacks) = lacks.filter(|lacks| !lacks.is_empty()) else { continue };
        let mut causes = lacks[..lacks.len().min(NODES_NAMED)].join("; ");
        if lacks.len() > NODES_NAMED {
            causes += &format!("; and {} more", lacks.len() - NODES_NAMED);
        }
        return Err(Error::Unfit { function: function.name.clone(), causes });
    }
    Ok(())
}

/// Checks that each function has a node that can try its new code now.
pub(crate) fn check_loadable(cluster: &Cluster, workflow: &Workflow) -> Result<(), Error> {
    for Function { name, needs, .. } in called_functions(workflow) {
        let (fit, unfit): (Vec<_>, Vec<_>) =
            cluster.members.iter().partition(|member| member.offer.meets(&workflow.name, needs));
        let any_works = |members: &[&Member]| members.iter().any(|member| member.takes_work());
        if let Some(Member { name: node, .. }) = fit.first()
            && !any_works(&fit)
            && any_works(&unfit)
        {
            return Err(Error::Conflict(format!(
                "`{name}` cannot be loaded, as it needs a node such as {node}, which is down or draining"
            )));
        }
    }
    Ok(())
}

fn called_functions(workflow: &Workflow) -> impl Iterator<Item = &Function> {
    let mut called = vec![false; workflow.functions.len()];
    workflow.graph.calls().for_each(|(_, call)| called[call.function] = true);
    workflow.functions.iter().zip(called).filter_map(|(it, is_called)| is_called.then_some(it))
}

fn lack_of_memory(Member { capacity, .. }: &Member, function: &Function) -> Option<String> {
    let (has, wanted) = (capacity.memory_bytes, function.memory_bytes);
    (has < wanted)
        .then(|| format!("has {} MiB, less than its `memory` of {} MiB", has >> 20, wanted >> 20))
}
