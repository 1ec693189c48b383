//! Which nodes can run a function, and what its instances take of them.

use levada_workflow::{Function, Workflow};

use crate::inputs::counted_bytes;
use crate::{Measurements, Node};

pub(crate) struct Fitness {
    /// Whether each node meets the function's needs. None if that leaves no choice: all do, or none.
    fit_nodes: Option<Vec<bool>>,
    /// True if no node meets them, so that its calls will wait wherever they are put.
    pub is_stranded: bool,
    /// The most instances that a node can have, by `max_instances` and by its devices.
    pub max_instances: Option<u32>,
    /// The memory that an instance counts for.
    pub memory_bytes: f64,
}

impl Fitness {
    pub fn new(
        workflow: &Workflow,
        function: &Function,
        measured: &Measurements,
        nodes: &[Node],
    ) -> Self {
        let Function { name, needs, max_instances, .. } = function;
        let meets = |node: &Node| node.offer.meets(&workflow.name, needs);
        let is_large = |node: &Node| node.capacity.memory_bytes >= function.memory_bytes;
        // `memory` is a ceiling, so a node that is too small is better than none.
        let has_large = nodes.iter().any(|node| meets(node) && is_large(node));
        let fit =
            Vec::from_iter(nodes.iter().map(|node| meets(node) && (is_large(node) || !has_large)));
        let by_devices = |node: &Node| {
            needs.devices.iter().map(|(kind, each)| node.offer.device_count(kind) / each).min()
        };
        let fit_nodes = nodes.iter().zip(&fit).filter(|(_, is_fit)| **is_fit);
        let by_devices = fit_nodes.filter_map(|(node, _)| by_devices(node)).max();
        let is_stranded = !fit.contains(&true);
        Self {
            fit_nodes: (!is_stranded && fit.contains(&false)).then_some(fit),
            is_stranded,
            max_instances: max_instances.iter().copied().chain(by_devices).min(),
            memory_bytes: counted_bytes(function, measured.peak_bytes.get(name).copied()) as f64,
        }
    }

    /// True if a plan may put the function on the node with this index.
    pub fn allows(&self, node: usize) -> bool {
        self.fit_nodes.as_ref().is_none_or(|fit| fit[node])
    }

    pub fn is_pinned(&self) -> bool {
        self.fit_nodes.is_some()
    }
}
