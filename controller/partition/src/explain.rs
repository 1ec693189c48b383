//! Why a plan is as it is, in words.

use std::collections::BTreeMap;

use levada_proto::{EdgeVerdict, Explanation};
use levada_workflow::Function;

use crate::merge::{Merged, Verdict};
use crate::pack::Layout;
use crate::shape::WeightedGraph;
use crate::{Node, Rating, rate};

/// Which layout won.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Choice {
    Hashed,
    Grouped,
    Kept,
}

pub(crate) fn explain(
    shape: &WeightedGraph,
    layout: &Layout,
    choice: Choice,
    merged: &Merged,
    rating: Rating,
) -> Explanation {
    let (_, path) = rate::critical_path(shape, layout, &rate::demands(shape, layout));
    let on_path = path.iter().rev().map(|edge| &shape.vertices[shape.edges[*edge].to]);
    let on_path = on_path.filter(|vertex| vertex.is_call).filter_map(|vertex| vertex.anchor);

    let mut between: BTreeMap<(usize, usize), (f64, Option<Verdict>)> = BTreeMap::new();
    for (index, edge) in shape.edges.iter().enumerate() {
        if let [Some(from), Some(to)] = shape.ends(index)
            && from != to
        {
            let (bytes, verdict) = between.entry((from, to)).or_default();
            *bytes += edge.bytes;
            *verdict = verdict.or(merged.verdicts[index]);
        }
    }
    let edges = between.into_iter().map(|((from, to), (bytes, verdict))| {
        let is_merged = layout.part_of[from] == layout.part_of[to];
        let would_merge = matches!(verdict, Some(Verdict::Critical | Verdict::OneForeach));
        let why = match choice {
            _ if is_merged == would_merge => reason(shape, verdict),
            Choice::Hashed => "no grouping is rated better than hash".to_owned(),
            Choice::Grouped => "no node had room left for their whole group".to_owned(),
            Choice::Kept => "left as it was, since a change would gain too little".to_owned(),
        };
        let [from, to] = [from, to].map(|step| shape.steps[step].label.to_owned());
        EdgeVerdict { from, to, bytes: bytes.round() as u64, merged: is_merged, why }
    });
    Explanation {
        estimated_seconds: Some(rating.seconds),
        critical_path: on_path.map(|step| shape.steps[step].label.to_owned()).collect(),
        edges: edges.collect(),
        warnings: warnings(shape, layout),
    }
}

fn reason(shape: &WeightedGraph, verdict: Option<Verdict>) -> String {
    let most = |of: fn(&Node) -> f64| shape.nodes.iter().map(of).fold(0.0, f64::max);
    let mib = |bytes: f64| format!("{:.1} MiB", bytes / f64::from(1 << 20));
    match verdict {
        None => "not on the critical path".to_owned(),
        Some(Verdict::Critical) => "on the critical path".to_owned(),
        Some(Verdict::OneForeach) => "in one foreach".to_owned(),
        Some(Verdict::Slots { instances, .. }) if instances > most(Node::free_slots) => {
            format!(
                "together they need {instances} slots, and no node has over {}",
                most(Node::free_slots)
            )
        }
        Some(Verdict::Slots { instances, memory_bytes }) => {
            format!("no node has memory for their {instances} instances, {}", mib(memory_bytes))
        }
        Some(Verdict::Quota { bytes }) => {
            format!("{} would stay in memory, which is over the store's quota", mib(bytes))
        }
        Some(Verdict::Rivals(one, other)) => {
            let [one, other] = [one, other].map(|function| &shape.function(function).name);
            format!("`avoid` keeps `{one}` and `{other}` apart")
        }
        Some(Verdict::Needs) => "no node has the labels, volumes and devices for both".to_owned(),
        Some(Verdict::Spread) => "a heavy foreach is spread over several nodes".to_owned(),
        Some(Verdict::Slower) => "they are faster on the cores of two nodes".to_owned(),
    }
}

/// Returns a warning for each constraint that the layout breaks.
pub(crate) fn warnings(shape: &WeightedGraph, layout: &Layout) -> Vec<String> {
    let stranded = shape.steps.iter().filter(|step| shape.fitness[step.function].is_stranded);
    let mut warnings = Vec::from_iter(stranded.map(|step| {
        let Function { name, needs, .. } = shape.function(step.function);
        let lack = shape.nodes[0].offer.lack(&shape.workflow.name, needs).unwrap_or_default();
        format!("no node of this plan can run `{name}` (one {lack}), so its calls wait for one")
    }));
    for (node, taken) in shape.nodes.iter().zip(rate::demands(shape, layout)) {
        for (one, other) in
            taken.rivalries(shape, &taken).filter(|(one, other)| one < other).take(10)
        {
            let [one, other] = [one, other].map(|function| &shape.function(function).name);
            warnings.push(format!(
                "`{one}` and `{other}` share a node despite `avoid`: there are too few nodes"
            ));
        }
        if taken.missing_devices(shape, &taken, node) > 0 {
            warnings.push(
                "a node has too few devices for all its functions, so they take turns".to_owned(),
            );
        }
        if taken.instances > node.free_slots()
            || taken.memory_bytes > node.capacity.memory_bytes as f64
        {
            warnings.push(
                "a node has too few slots or too little memory to keep all its functions warm"
                    .to_owned(),
            );
        }
    }
    warnings.sort();
    warnings.dedup();
    warnings
}
