//! A workflow of stand-ins as a plain list of calls, each with those that it waits for.

use std::collections::{BTreeSet, HashMap};

use levada_proto::OpId;
use levada_workflow::{BodyId, Graph, OpKind};

/// With no data, FaaSFlow's video takes its short branch. No other has a `switch`.
const NOT_TAKEN: [&str; 3] = ["split_call", "transcode_each", "merge_call"];

#[derive(Clone)]
pub struct Task {
    pub step: String,
    pub seconds: f64,
    /// All are earlier in the list.
    pub after: BTreeSet<usize>,
}

pub fn of(graph: &Graph) -> Vec<Task> {
    let mut walk = Walk { graph, tasks: Vec::new(), ends: HashMap::new() };
    walk.end_of(graph.body(BodyId::ROOT).finish());
    walk.tasks
}

pub fn critical_seconds(tasks: &[Task]) -> f64 {
    let mut ends: Vec<f64> = Vec::new();
    for task in tasks {
        ends.push(task.seconds + task.after.iter().map(|at| ends[*at]).fold(0.0, f64::max));
    }
    ends.into_iter().fold(0.0, f64::max)
}

struct Walk<'a> {
    graph: &'a Graph,
    tasks: Vec<Task>,
    ends: HashMap<OpId, BTreeSet<usize>>,
}

impl Walk<'_> {
    /// The last tasks before this op can begin.
    fn start_of(&mut self, id: OpId) -> BTreeSet<usize> {
        let (graph, op) = (self.graph, self.graph.op(id));
        match (&op.kind, graph.body(op.body).owner) {
            (OpKind::Start, Some(block)) => self.start_of(block),
            _ => graph.predecessors(id).flat_map(|(before, _)| self.end_of(before)).collect(),
        }
    }

    fn end_of(&mut self, id: OpId) -> BTreeSet<usize> {
        if let Some(known) = self.ends.get(&id) {
            return known.clone();
        }
        let op = self.graph.op(id);
        let end = match &op.kind {
            OpKind::Foreach { body, .. } => self.end_of(self.graph.body(*body).finish()),
            OpKind::Switch(cases) => {
                let finishes = cases.iter().map(|case| self.graph.body(case.body).finish());
                finishes.flat_map(|finish| self.end_of(finish)).collect()
            }
            OpKind::Call(call) if !NOT_TAKEN.contains(&&*op.label) => {
                let (after, first) = (self.start_of(id), self.tasks.len());
                let (seconds, calls) =
                    call.estimate.map_or((0.0, 1), |own| (own.time.as_secs_f64(), own.calls));
                let task = |_| Task { step: op.label.clone(), seconds, after: after.clone() };
                self.tasks.extend((0..calls).map(task));
                (first..self.tasks.len()).collect()
            }
            _ => self.start_of(id),
        };
        self.ends.insert(id, end.clone());
        end
    }
}

#[cfg(test)]
mod tests {
    use levada_workflow::Workflow;

    use super::*;

    #[test]
    fn the_critical_path_is_the_slowest_branch_and_counts_a_foreach_once() {
        let yaml = "name: w
functions: {f: {handler: m.f}}
steps:
- {call: f, estimate: {time: 1s}}
- parallel:
  - {id: quick, call: f, estimate: {time: 2s}}
  - {id: all, foreach: [1, 2, 3], as: n, steps: [{id: item, call: f, estimate: {time: 4s, calls: 3}}]}
- {id: last, call: f, estimate: {time: 8s}}";
        let tasks = of(&Workflow::parse(yaml, "levada.yaml".as_ref()).unwrap().graph);
        assert_eq!((tasks.len(), critical_seconds(&tasks)), (6, 13.0));
    }
}
