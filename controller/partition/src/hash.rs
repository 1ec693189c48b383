//! The first plan, made before anything is measured.

use std::collections::BTreeMap;

use sha2::{Digest, Sha256};

use crate::pack::{Layout, Part};
use crate::shape::WeightedGraph;

/// Deals the steps out in the order of their hashes, so that even a few spread evenly. A function
/// with rivals keeps to one node, to leave them the others.
pub(crate) fn layout(shape: &WeightedGraph) -> Layout {
    let hash = |text: &str| <[u8; 32]>::from(Sha256::digest(text));
    let mut steps: Vec<usize> = (0..shape.steps.len()).collect();
    steps.sort_by_cached_key(|step| hash(shape.steps[*step].label));
    let mut layout = Layout::new(shape);
    let mut settled: BTreeMap<usize, usize> = BTreeMap::new();
    for (step, rotation) in steps.into_iter().zip(usize::from(hash(&shape.workflow.name)[0])..) {
        let function = shape.steps[step].function;
        let settings = shape.function(function);
        let rivals = shape.contention.rivals(function);
        let drawbacks = |node: &usize| {
            let too_small = shape.nodes[*node].capacity.memory_bytes < settings.memory_bytes;
            (too_small, rivals.iter().filter(|rival| settled.get(rival) == Some(node)).count())
        };
        let rotated = (rotation..rotation + shape.nodes.len()).map(|node| node % shape.nodes.len());
        let node = settled.get(&function).copied().or_else(|| rotated.min_by_key(drawbacks));
        let node = node.expect("there is a node");
        if !rivals.is_empty() {
            settled.insert(function, node);
        }
        layout.push(Part { steps: vec![step], nodes: vec![node], spread: None });
    }
    layout
}
