//! The cost model.

use std::collections::BTreeSet;

use crate::demand::{Demand, overflow};
use crate::pack::{Layout, Part};
use crate::shape::WeightedGraph;

/// The cost of a layout. Lower is better, and the fields are compared in order.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub struct Rating {
    /// The number of pairs of functions that share a node and should not, and of the devices that
    /// they must take turns with.
    pub rivalries: usize,
    /// How far the worst node is asked for more than it has, in tenths.
    pub overflow: u32,
    /// The estimated duration of one run.
    pub seconds: f64,
}

impl Rating {
    pub(crate) fn scaled(self, factor: f64) -> Self {
        Self { seconds: self.seconds * factor, ..self }
    }
}

pub(crate) fn rate(shape: &WeightedGraph, layout: &Layout) -> Rating {
    let taken = demands(shape, layout);
    let nodes = || shape.nodes.iter().zip(&taken);
    let overflows = nodes().map(|(node, taken)| {
        overflow(node, (taken.instances, taken.memory_bytes), taken.stored_bytes)
            + taken.backlog(shape)
    });
    // Steps that the graph lets run side by side still share their node's cores.
    let busiest = nodes().map(|(node, taken)| taken.work / node.width()).fold(0.0, f64::max);
    Rating {
        rivalries: nodes()
            .map(|(node, taken)| {
                taken.rivalries(shape, taken).count() / 2
                    + taken.missing_devices(shape, taken, node)
            })
            .sum(),
        overflow: (overflows.fold(0.0, f64::max) * 10.0).ceil() as u32,
        seconds: critical_path(shape, layout, &taken).0.max(busiest),
    }
}

/// Returns the layout's demand on each node.
pub(crate) fn demands(shape: &WeightedGraph, layout: &Layout) -> Vec<Demand> {
    let mut taken = vec![Demand::default(); shape.nodes.len()];
    for Part { steps, nodes, spread } in &layout.parts {
        let mut demand = Demand::default();
        steps.iter().for_each(|step| demand.add(shape, &Demand::of_step(shape, *step)));
        let share = demand.share(shape, nodes.len(), spread.is_some());
        nodes.iter().for_each(|node| taken[*node].add(shape, &share));
    }
    let mut counted = BTreeSet::new();
    for (index, edge) in
        shape.edges.iter().enumerate().filter(|(_, edge)| edge.stored_bytes() > 0.0)
    {
        let [Some(from), Some(to)] = shape.ends(index) else { continue };
        let Some((from, to)) = layout.part(from).zip(layout.part(to)).filter(|_| from != to) else {
            continue;
        };
        let partitions = if from.spread.is_some() { from.nodes.len() as f64 } else { 1.0 };
        for node in from.nodes.iter().filter(|node| to.nodes.contains(node)) {
            if counted.insert((*node, edge.from)) {
                taken[*node].stored_bytes += edge.bytes / partitions;
            }
        }
    }
    taken
}

pub(crate) fn critical_path(
    shape: &WeightedGraph,
    layout: &Layout,
    taken: &[Demand],
) -> (f64, Vec<usize>) {
    let part = |step: usize| layout.part(step).expect("only whole layouts are rated");
    let step_seconds = (0..shape.steps.len()).map(|step| {
        let Part { nodes, spread, .. } = part(step);
        let partitions = if spread.is_some() { nodes.len() } else { 1 };
        let on = |index: &usize| {
            let node = &shape.nodes[*index];
            shape.span(step, node, partitions)
                * ((node.busy + taken[*index].load) / node.width()).max(1.0)
        };
        nodes.iter().map(on).sum::<f64>() / nodes.len() as f64
    });
    let edge_seconds = shape.edges.iter().enumerate().map(|(index, edge)| {
        let ends = shape.ends(index);
        let parts = ends.map(|end| end.map(part));
        let spread_border = ends.into_iter().flatten().find_map(|step| {
            let block = shape
                .workflow
                .graph
                .foreach_at(shape.steps[step].op, part(step).spread? as usize)?;
            shape.crosses(edge, block).then_some(part(step).nodes.len())
        });
        // The fraction of cases in which both ends are on one node.
        let together = match (parts, spread_border) {
            (_, Some(partitions)) => 1.0 / partitions as f64,
            ([None, None], _) => 1.0,
            ([Some(part), None] | [None, Some(part)], _) => {
                part.nodes.iter().map(|node| shape.homes[*node]).sum::<f64>()
                    / part.nodes.len() as f64
            }
            ([Some(a), Some(b)], _) => {
                let rotations = a.nodes.len().max(b.nodes.len());
                let rotations_together =
                    a.nodes.iter().cycle().zip(b.nodes.iter().cycle()).take(rotations);
                rotations_together.filter(|(a, b)| a == b).count() as f64 / rotations as f64
            }
        };
        edge.seconds * (1.0 - together).max(0.0)
    });
    shape.critical_path(&step_seconds.collect::<Vec<_>>(), &edge_seconds.collect::<Vec<_>>())
}
