//! The partitioner, a pure function: a graph, measurements and nodes in; a plan and reasons out.
//!
//! `shape` weighs the graph, `merge` grows groups along its critical path, `pack` puts them on
//! nodes, and `rate` is the cost model that says whether that is better than what there is.
//!
//! This crate is internal to Levada and promises no stable API.

#![forbid(unsafe_code)]

mod demand;
mod estimate;
mod explain;
mod fitness;
mod hash;
mod inputs;
mod merge;
mod pack;
mod rate;
mod shape;

use explain::Choice;
pub use inputs::{Contention, Measurements, Node, StepMeasurements, counted_bytes};
use levada_proto::{Plan, Strategy};
use levada_workflow::Workflow;
use pack::Layout;
pub use rate::Rating;
use shape::WeightedGraph;

/// The ratio of ratings below which a new layout is worth its cold starts.
const WORTH_MOVING: f64 = 0.9;

/// Plans one workflow for one cluster, which must have a node.
pub struct Partitioner<'a> {
    shape: WeightedGraph<'a>,
}

impl<'a> Partitioner<'a> {
    pub fn new(workflow: &'a Workflow, measured: &Measurements, nodes: &'a [Node]) -> Self {
        Self { shape: WeightedGraph::new(workflow, &workflow.functions, measured, nodes) }
    }

    /// Returns the plan for a workflow that has not been measured.
    pub fn by_hash(&self) -> Plan {
        let layout = hash::layout(&self.shape);
        let mut plan = layout.to_plan(&self.shape, Strategy::Hash);
        plan.explanation.warnings = explain::warnings(&self.shape, &layout);
        plan
    }

    /// Returns the best plan that it finds, which is never rated worse than `by_hash`. It has the
    /// groups of `current` unless others are clearly better.
    pub fn best(&self, current: Option<&Plan>) -> Plan {
        let shape = &self.shape;
        let merged = merge::along_critical_path(shape);
        let warm = current.map_or_else(Layout::default, |plan| Layout::of_plan(shape, plan));
        let rated = |choice, layout: Layout| {
            // Go through a plan, as `rate` does, since sums of floats depend on their order.
            let layout = Layout::of_plan(shape, &layout.to_plan(shape, Strategy::Grouped));
            (rate::rate(shape, &layout), choice, layout)
        };
        let grouped = rated(Choice::Grouped, pack::best_fit(shape, &merged, &warm));
        let hashed = rated(Choice::Hashed, hash::layout(shape));
        let floor = hashed.0;
        let mut best = if grouped.0 <= hashed.0 { grouped } else { hashed };
        if current.is_some_and(|plan| plan.strategy == Strategy::Grouped) && warm.is_whole(shape) {
            let kept = rated(Choice::Kept, warm);
            if kept.0 <= floor && kept.0.scaled(WORTH_MOVING) <= best.0 {
                best = kept;
            }
        }
        let (rating, choice, layout) = best;
        let strategy = if choice == Choice::Hashed { Strategy::Hash } else { Strategy::Grouped };
        let explanation = explain::explain(shape, &layout, choice, &merged, rating);
        Plan { explanation, ..layout.to_plan(shape, strategy) }
    }

    /// Rates a plan. Returns `None` if it lacks a step, or uses a node that is not there or
    /// cannot run its step.
    pub fn rate(&self, plan: &Plan) -> Option<Rating> {
        let layout = Layout::of_plan(&self.shape, plan);
        layout.is_whole(&self.shape).then(|| rate::rate(&self.shape, &layout))
    }
}
