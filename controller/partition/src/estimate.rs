//! Measurements derived from the `estimate` of a workflow's steps.

use levada_proto::OpId;
use levada_workflow::{Estimate, Link, OpKind, Workflow};

use crate::{Measurements, StepMeasurements};

impl Measurements {
    /// Derives measurements from the steps' estimates. Returns `None` if no step has one.
    pub fn estimated(workflow: &Workflow) -> Option<Self> {
        let graph = &workflow.graph;
        let mut measured = Self::default();
        // For each op, over a whole run: the size of its values, and when its last execution ends.
        let (mut bytes, mut ends) = (vec![0.0; graph.ops().len()], vec![0.0; graph.ops().len()]);
        for (id, op) in graph.ops() {
            let label = |op: OpId| graph.op(op).label.clone();
            let read = graph
                .predecessors(id)
                .filter(|(_, link)| *link == Link::Data)
                .map(|(from, _)| from);
            let read: Vec<(OpId, f64)> = read.map(|from| (from, bytes[from.index()])).collect();
            measured
                .edges
                .extend(read.iter().map(|(from, bytes)| ((label(*from), label(id)), *bytes)));
            let before =
                graph.predecessors(id).map(|(from, _)| from).chain(graph.body(op.body).owner);
            ends[id.index()] = before.map(|from| ends[from.index()]).fold(0.0, f64::max);
            let passed_on = read.iter().map(|(_, bytes)| bytes).sum();
            match (&op.kind, graph.body(op.body).owner) {
                (OpKind::Call(call), _) => {
                    let Some(Estimate { time, bytes: size, calls }) = call.estimate else {
                        continue;
                    };
                    let (seconds, calls) = (time.as_secs_f64(), f64::from(calls));
                    measured
                        .steps
                        .insert(label(id), StepMeasurements { seconds, queue_seconds: 0.0, calls });
                    bytes[id.index()] = size as f64 * calls;
                    ends[id.index()] += seconds;
                }
                (OpKind::Finish(_), Some(block)) => {
                    bytes[block.index()] = f64::max(bytes[block.index()], passed_on);
                    ends[block.index()] = ends[id.index()];
                }
                (OpKind::Compute(_), _) => bytes[id.index()] = passed_on,
                _ => {}
            }
        }
        measured.run_seconds = ends.into_iter().fold(0.0, f64::max);
        (!measured.steps.is_empty()).then_some(measured)
    }
}
