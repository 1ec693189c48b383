//! The first plan, made before anything is measured.

use std::collections::BTreeMap;

use sha2::{Digest, Sha256};

use crate::demand::Demand;
use crate::pack::{Layout, Part};
use crate::shape::WeightedGraph;

/// Deals the steps out in the order of their hashes, so that even a few spread evenly. A function
/// with rivals or devices keeps to one node, to leave the others to them.
pub(crate) fn layout(shape: &WeightedGraph) -> Layout {
    let hash = |text: &str| <[u8; 32]>::from(Sha256::digest(text));
    let mut steps: Vec<usize> = (0..shape.steps.len()).collect();
    steps.sort_by_cached_key(|step| hash(shape.steps[*step].label));
    let mut layout = Layout::new(shape);
    let mut settled: BTreeMap<usize, usize> = BTreeMap::new();
    let mut taken = vec![Demand::default(); shape.nodes.len()];
    for (step, rotation) in steps.into_iter().zip(usize::from(hash(&shape.workflow.name)[0])..) {
        let function = shape.steps[step].function;
        let settings = shape.function(function);
        let rivals = shape.contention.rivals(function);
        let has_devices = !settings.needs.devices.is_empty();
        let demand = if has_devices { Demand::of_step(shape, step) } else { Demand::default() };
        let drawbacks = |node: &usize| {
            let rivalries = rivals.iter().filter(|rival| settled.get(rival) == Some(node)).count();
            let missing = has_devices
                .then(|| taken[*node].missing_devices(shape, &demand, &shape.nodes[*node]));
            (!shape.fitness[function].allows(*node), rivalries, missing)
        };
        let rotated = (rotation..rotation + shape.nodes.len()).map(|node| node % shape.nodes.len());
        let node = settled.get(&function).copied().or_else(|| rotated.min_by_key(drawbacks));
        let node = node.expect("there is a node");
        if !rivals.is_empty() || has_devices {
            taken[node].add(shape, &demand);
            settled.insert(function, node);
        }
        layout.push(Part { steps: vec![step], nodes: vec![node], spread: None });
    }
    layout
}
