//! Puts groups on nodes.

use std::collections::{BTreeMap, BTreeSet};

use levada_proto::{Group, Plan, Strategy};

use crate::demand::{Demand, overflow};
use crate::merge::{Merged, UnplacedGroup};
use crate::shape::WeightedGraph;

/// The bonus for leaving a whole group on its nodes, as a fraction of a run's time.
const STAYING: f64 = 0.05;

/// A plan, with steps and nodes by index.
#[derive(Default)]
pub(crate) struct Layout {
    pub parts: Vec<Part>,
    /// For each step, the index of its part in `parts`.
    pub part_of: Vec<Option<usize>>,
}

pub(crate) struct Part {
    pub steps: Vec<usize>,
    pub nodes: Vec<usize>,
    pub spread: Option<u32>,
}

impl Layout {
    pub fn new(shape: &WeightedGraph) -> Self {
        Self { parts: Vec::new(), part_of: vec![None; shape.steps.len()] }
    }

    pub fn push(&mut self, part: Part) {
        part.steps.iter().for_each(|step| self.part_of[*step] = Some(self.parts.len()));
        self.parts.push(part);
    }

    pub fn part(&self, step: usize) -> Option<&Part> {
        Some(&self.parts[(*self.part_of.get(step)?)?])
    }

    /// Converts a plan to a layout, without the groups that no longer fit these steps and nodes.
    pub fn of_plan(shape: &WeightedGraph, plan: &Plan) -> Self {
        let by_label: BTreeMap<&str, usize> =
            shape.steps.iter().map(|step| step.label).zip(0..).collect();
        let mut layout = Self::new(shape);
        for Group { steps, nodes, spread } in &plan.groups {
            let steps: Vec<usize> =
                steps.iter().filter_map(|step| by_label.get(&**step).copied()).collect();
            let nodes = nodes.iter().map(|id| shape.nodes.iter().position(|node| node.id == *id));
            let is_a_block = |depth: u32| {
                let block = |step: usize| {
                    shape.workflow.graph.foreach_at(shape.steps[step].op, depth as usize)
                };
                let inside = (0..shape.steps.len())
                    .filter(|step| block(*step).is_some() && block(*step) == block(steps[0]));
                inside.eq(BTreeSet::from_iter(steps.iter().copied()))
            };
            let can_run = |node: &usize| {
                steps.iter().all(|step| shape.fitness[shape.steps[*step].function].allows(*node))
            };
            if let Some(nodes) = nodes.collect::<Option<Vec<_>>>()
                && nodes.iter().all(can_run)
                && !steps.is_empty()
                && spread.is_none_or(is_a_block)
            {
                layout.push(Part { steps, nodes, spread: *spread });
            }
        }
        layout
    }

    pub fn is_whole(&self, shape: &WeightedGraph) -> bool {
        (0..shape.steps.len()).all(|step| self.part(step).is_some())
    }

    /// Converts the layout to a plan. Its groups and steps are in the order of the workflow's file,
    /// so that equal layouts give equal plans.
    pub fn to_plan(&self, shape: &WeightedGraph, strategy: Strategy) -> Plan {
        let groups = self.parts.iter().map(|part| {
            let steps = BTreeSet::from_iter(part.steps.iter().copied());
            let group = Group {
                steps: steps.iter().map(|step| shape.steps[*step].label.to_owned()).collect(),
                nodes: part.nodes.iter().map(|node| shape.nodes[*node].id).collect(),
                spread: part.spread,
            };
            (steps.first().copied(), group)
        });
        Plan {
            strategy,
            groups: BTreeMap::from_iter(groups).into_values().collect(),
            ..Plan::default()
        }
    }
}

/// Puts each group on nodes, the most constrained group first. Each takes the nodes that break the
/// fewest limits, then those nearest its data and its warm instances, then the fullest.
pub(crate) fn best_fit(shape: &WeightedGraph, merged: &Merged, warm: &Layout) -> Layout {
    let groups = merged.groups.iter().filter(|group| !group.steps.is_empty());
    let urgency = |UnplacedGroup { demand, .. }: &UnplacedGroup| {
        let unfit_nodes = shape.nodes.len() - demand.fit_nodes(shape).len();
        [
            (unfit_nodes + demand.rival_count(shape)) as f64,
            demand.instances,
            demand.stored_bytes,
            demand.work,
        ]
    };
    let mut ranked = Vec::from_iter(groups.map(|group| (urgency(group), group)));
    ranked.sort_by(|a, b| compare(&a.0, &b.0).then(b.1.steps.cmp(&a.1.steps)));
    let mut groups = Vec::from_iter(ranked.into_iter().map(|(_, group)| group.clone()));
    let mut layout = Layout::new(shape);
    let mut taken = vec![Demand::default(); shape.nodes.len()];
    while let Some(clump) = groups.pop() {
        let UnplacedGroup { steps, demand, spread } = &clump;
        let count = spread.map_or(1, |(_, partitions)| partitions).max(demand.nodes_needed(shape));
        let share = demand.share(shape, count, spread.is_some());
        let pulls = pulls(shape, steps, &layout, warm, merged.path_seconds);
        let score = |index: usize| {
            let (node, there, Affinity { seconds, stored_bytes }) =
                (&shape.nodes[index], &taken[index], pulls[index]);
            let after = there.with(shape, &share);
            let before = overflow(node, (there.instances, there.memory_bytes), there.stored_bytes);
            let crowding = (node.busy + there.load + share.load) / node.width();
            let delay = (there.work + share.work) / node.width() - merged.path_seconds;
            [
                (there.rivalries(shape, &share).count()
                    + there.missing_devices(shape, &share, node)) as f64,
                overflow(node, after, there.stored_bytes + share.stored_bytes + stored_bytes)
                    - before,
                (crowding - 1.0).max(0.0) * merged.path_seconds + delay.max(0.0) - seconds,
                node.free_slots() - after.0,
            ]
        };
        let mut ranked: Vec<_> =
            demand.fit_nodes(shape).into_iter().map(|node| (score(node), node)).collect();
        ranked.select_nth_unstable_by(count - 1, |a, b| compare(&a.0, &b.0).then(a.1.cmp(&b.1)));
        let overfills = ranked[..count].iter().any(|(score, _)| score[1] > 0.0);
        if overfills && steps.len() > 1 && spread.is_none() && shape.nodes.len() > count {
            groups.extend(halves(shape, steps).into_iter().rev());
            continue;
        }
        let nodes = BTreeSet::from_iter(ranked[..count].iter().map(|(_, node)| *node));
        for node in &nodes {
            taken[*node].add(shape, &share);
            taken[*node].stored_bytes += pulls[*node].stored_bytes;
        }
        let spread = spread.map(|(depth, _)| depth);
        layout.push(Part { steps: steps.clone(), nodes: nodes.into_iter().collect(), spread });
    }
    layout
}

/// Splits a group in two, because no node has room left for all of it.
fn halves(shape: &WeightedGraph, steps: &[usize]) -> [UnplacedGroup; 2] {
    let mut steps = steps.to_vec();
    steps.sort_unstable();
    <[&[usize]; 2]>::from(steps.split_at(steps.len() / 2)).map(|steps| {
        let mut demand = Demand::default();
        steps.iter().for_each(|step| demand.add(shape, &Demand::of_step(shape, *step)));
        let is_inside =
            |end: &Option<usize>| end.is_some_and(|step| steps.binary_search(&step).is_ok());
        let edges = steps.iter().flat_map(|step| &shape.incident[*step]);
        let inner = edges
            .filter(|edge| shape.ends(**edge).iter().all(is_inside))
            .map(|edge| &shape.edges[*edge]);
        let values = BTreeMap::from_iter(
            inner.filter(|edge| edge.stored_bytes() > 0.0).map(|edge| (edge.from, edge.bytes)),
        );
        demand.stored_bytes = values.values().sum();
        UnplacedGroup { steps: steps.to_vec(), demand, spread: None }
    })
}

/// The time that some steps would save on a node, and the bytes that it would then have to store.
#[derive(Clone, Copy, Default)]
struct Affinity {
    seconds: f64,
    stored_bytes: f64,
}

fn pulls(
    shape: &WeightedGraph,
    steps: &[usize],
    placed: &Layout,
    warm: &Layout,
    path_seconds: f64,
) -> Vec<Affinity> {
    let mut pulls = vec![Affinity::default(); shape.nodes.len()];
    let mut to_home = 0.0;
    let mut shared = BTreeSet::new();
    for &step in steps {
        for node in warm.part(step).into_iter().flat_map(|part| &part.nodes) {
            pulls[*node].seconds += 1.0 / steps.len() as f64;
        }
    }
    // The curve is steep: it keeps a whole group on its node, and only breaks ties for a part of
    // one.
    pulls.iter_mut().for_each(|pull| pull.seconds = pull.seconds.powi(16) * STAYING * path_seconds);
    for &index in steps.iter().flat_map(|step| &shape.incident[*step]) {
        let (edge, ends) = (&shape.edges[index], shape.ends(index));
        to_home += if ends.contains(&None) { edge.seconds } else { 0.0 };
        for part in ends.into_iter().flatten().filter_map(|step| placed.part(step)) {
            for &node in &part.nodes {
                pulls[node].seconds += edge.seconds / part.nodes.len() as f64;
                if edge.stored_bytes() > 0.0 && shared.insert((node, edge.from)) {
                    pulls[node].stored_bytes += edge.bytes;
                }
            }
        }
    }
    pulls.iter_mut().zip(&shape.homes).for_each(|(pull, share)| pull.seconds += to_home * share);
    pulls
}

fn compare(a: &[f64; 4], b: &[f64; 4]) -> std::cmp::Ordering {
    a.partial_cmp(b).unwrap_or(std::cmp::Ordering::Equal)
}
