//! The resources that a set of steps needs on a node.

use std::collections::BTreeMap;

use crate::Node;
use crate::shape::{Step, WeightedGraph};

/// The amount taken off before rounding up, so that noise around a whole number costs no slot.
const SLACK: f64 = 0.05;

#[derive(Clone, Default)]
pub(crate) struct Demand {
    /// The sums of `burst` and of `wanted` over each function's steps.
    functions: BTreeMap<usize, (f64, f64)>,
    pub instances: f64,
    pub memory_bytes: f64,
    /// The number of busy instances, each weighted by its `cpu`.
    pub load: f64,
    /// The core-seconds that one run takes.
    pub work: f64,
    /// The size of the large values that pass between these steps in one run.
    pub stored_bytes: f64,
}

impl Demand {
    pub fn of_step(shape: &WeightedGraph, step: usize) -> Self {
        let Step { function, burst, busy, wanted, seconds, calls, .. } = shape.steps[step];
        let cpu = shape.function(function).cpu;
        // A wider fan-out queues; it does not need more of a node than there is.
        let burst = burst.min(shape.nodes.iter().map(Node::free_slots).fold(0.0, f64::max));
        let mut demand = Self { load: busy * cpu, work: seconds * calls * cpu, ..Self::default() };
        demand.add_function(shape, function, (burst, wanted));
        demand
    }

    pub fn add(&mut self, shape: &WeightedGraph, other: &Self) {
        other
            .functions
            .iter()
            .for_each(|(function, more)| self.add_function(shape, *function, *more));
        self.load += other.load;
        self.work += other.work;
        self.stored_bytes += other.stored_bytes;
    }

    /// Returns one node's share of the demand. Runs rotate among `nodes`, or if `spread` is true,
    /// each run uses them all.
    pub fn share(&self, shape: &WeightedGraph, nodes: usize, spread: bool) -> Self {
        let (nodes, partitions) = (nodes as f64, if spread { nodes as f64 } else { 1.0 });
        let (load, work, stored_bytes) =
            (self.load / nodes, self.work / partitions, self.stored_bytes / partitions);
        let mut share = Self { load, work, stored_bytes, ..Self::default() };
        for (function, (burst, wanted)) in &self.functions {
            share.add_function(shape, *function, (burst / partitions, wanted / nodes));
        }
        share
    }

    /// Returns the number of instances and their memory as they would be with `other` added.
    pub fn with(&self, shape: &WeightedGraph, other: &Self) -> (f64, f64) {
        other.functions.iter().fold((self.instances, self.memory_bytes), |sum, (function, more)| {
            let extra = self.extra_instances(shape, *function, *more);
            (sum.0 + extra, sum.1 + extra * shape.fitness[*function].memory_bytes)
        })
    }

    /// Lists the pairs of a function here and one in `other` that must not share a node.
    pub fn rivalries<'a>(
        &'a self,
        shape: &'a WeightedGraph,
        other: &'a Self,
    ) -> impl Iterator<Item = (usize, usize)> {
        other.functions.keys().flat_map(move |&theirs| {
            let rivals = shape.contention.rivals(theirs).iter();
            rivals.filter(|ours| self.functions.contains_key(ours)).map(move |ours| (*ours, theirs))
        })
    }

    pub fn rival_count(&self, shape: &WeightedGraph) -> usize {
        self.functions.keys().map(|function| shape.contention.rivals(*function).len()).sum()
    }

    /// Returns the most nodes that these steps may take, which leaves some for their rivals.
    pub fn node_limit(&self, shape: &WeightedGraph) -> usize {
        let share = shape.nodes.len() / (1 + self.rival_count(shape));
        share.min(self.fit_nodes(shape).len()).max(1)
    }

    /// Lists the nodes that can run all of these steps.
    pub fn fit_nodes(&self, shape: &WeightedGraph) -> Vec<usize> {
        let mut nodes = Vec::from_iter(0..shape.nodes.len());
        for fitness in self.functions.keys().map(|function| &shape.fitness[*function]) {
            if fitness.is_pinned() {
                nodes.retain(|node| fitness.allows(*node));
            }
        }
        nodes
    }

    /// Returns how many devices a node lacks for one instance of each function here and in `other`.
    /// Such functions would take turns, and load again each time.
    pub fn missing_devices(&self, shape: &WeightedGraph, other: &Self, node: &Node) -> usize {
        let mut wanted: BTreeMap<&str, u32> = BTreeMap::new();
        if !node.offer.devices.is_empty() {
            let others = other.functions.keys().filter(|it| !self.functions.contains_key(it));
            let needs = self.functions.keys().chain(others).map(|it| &shape.function(*it).needs);
            for (kind, count) in needs.flat_map(|needs| &needs.devices) {
                let sum = wanted.entry(kind).or_default();
                *sum = sum.saturating_add(*count);
            }
        }
        let missing = |(kind, count): (_, u32)| count.saturating_sub(node.offer.device_count(kind));
        wanted.into_iter().map(|it| missing(it) as usize).sum()
    }

    /// Returns the number of nodes that it takes to carry this load.
    pub fn nodes_needed(&self, shape: &WeightedGraph) -> usize {
        let most = |of: fn(&Node) -> f64| shape.nodes.iter().map(of).fold(1.0, f64::max);
        let wanted = self.functions.values().map(|(_, wanted)| wanted).sum::<f64>();
        let by_function = self.functions.iter().filter_map(|(function, (_, wanted))| {
            Some(wanted / f64::from(shape.fitness[*function].max_instances?))
        });
        let by_node = (wanted / most(Node::free_slots)).max(self.load / most(Node::width));
        ((by_function.fold(by_node, f64::max) - SLACK).ceil() as usize)
            .clamp(1, self.node_limit(shape))
    }

    /// Returns how far the wanted instances exceed `max_instances`, summed over the functions.
    pub fn backlog(&self, shape: &WeightedGraph) -> f64 {
        let backlogs = self.functions.iter().filter_map(|(function, (_, wanted))| {
            Some(excess(wanted - SLACK, shape.fitness[*function].max_instances?.into()))
        });
        backlogs.sum()
    }

    fn add_function(&mut self, shape: &WeightedGraph, function: usize, more: (f64, f64)) {
        let extra = self.extra_instances(shape, function, more);
        self.instances += extra;
        self.memory_bytes += extra * shape.fitness[function].memory_bytes;
        let known = self.functions.entry(function).or_default();
        *known = (known.0 + more.0, known.1 + more.1);
    }

    /// Returns how many more instances a function needs for `more`. Its steps share its instances.
    fn extra_instances(&self, shape: &WeightedGraph, function: usize, more: (f64, f64)) -> f64 {
        let settings = shape.function(function);
        let instances = |(burst, wanted): (f64, f64)| {
            let most = shape.fitness[function].max_instances.map_or(f64::MAX, f64::from);
            (burst.max(wanted) - SLACK).ceil().max(settings.min_instances.max(1).into()).min(most)
        };
        match self.functions.get(&function) {
            Some(known) => instances((known.0 + more.0, known.1 + more.1)) - instances(*known),
            None => instances(more),
        }
    }
}

/// Returns how far the instances, memory and stored bytes exceed the node's, or 0 if they fit.
/// Instances and stored values draw on the same memory.
pub(crate) fn overflow(
    node: &Node,
    (instances, memory_bytes): (f64, f64),
    stored_bytes: f64,
) -> f64 {
    let quota_bytes = node.capacity.quota_bytes as f64;
    excess(instances, node.free_slots())
        + excess(memory_bytes + stored_bytes.min(quota_bytes), node.capacity.memory_bytes as f64)
        + excess(stored_bytes, quota_bytes)
}

/// Returns the fraction of `amount` that is over the limit.
fn excess(amount: f64, limit: f64) -> f64 {
    if amount > limit { (amount - limit) / amount } else { 0.0 }
}
