//! The graph as people draw it: one vertex for each step, and no bodies.

use std::collections::{BTreeMap, HashMap};

use levada_proto::OpId;

use crate::{OpKind, Workflow};

/// A workflow's steps and the edges between them. Each vertex comes after those that lead to it.
#[derive(Default)]
pub struct Outline<'a> {
    pub vertices: Vec<Vertex<'a>>,
    /// The edges by source and target, each with the pairs of labels under which the metrics count
    /// its bytes.
    pub edges: BTreeMap<(usize, usize), Vec<[&'a str; 2]>>,
}

pub struct Vertex<'a> {
    pub label: &'a str,
    /// A step's keyword; `input`, `output` or `on_failure`; or `join`, where the branches of a
    /// block meet.
    pub kind: &'static str,
    /// The function or workflow that it calls.
    pub target: Option<&'a str>,
    /// The vertex of the innermost block around it.
    pub block: Option<usize>,
}

struct Drawing<'a> {
    workflow: &'a Workflow,
    outline: Outline<'a>,
    vertex_of: HashMap<OpId, usize>,
    /// The ops with which each block's bodies end.
    last_ops: HashMap<OpId, Vec<OpId>>,
    /// The vertex that stands for each block's end.
    ends: HashMap<OpId, usize>,
}

impl Workflow {
    pub fn outline(&self) -> Outline<'_> {
        let (outline, vertex_of, last_ops, ends) = Default::default();
        let mut drawing = Drawing { workflow: self, outline, vertex_of, last_ops, ends };
        self.graph.ops().for_each(|(id, _)| drawing.draw(id));
        drawing.outline
    }
}

impl<'a> Drawing<'a> {
    fn draw(&mut self, id: OpId) {
        let graph = &self.workflow.graph;
        let (op, before) = (graph.op(id), graph.predecessors(id).map(|(op, _)| op));
        // The `try` around a whole workflow is not drawn, since its author did not write it.
        let owner = graph.body(op.body).owner;
        let is_on_failure = owner == graph.outer_try && graph.body(op.body).is_finally;
        let (kind, target) = match (&op.kind, owner) {
            (OpKind::Try(_), _) if Some(id) == graph.outer_try => return self.alias(id, 0),
            (OpKind::Start, None) => ("input", None),
            (OpKind::Start, _) if is_on_failure => ("on_failure", None),
            (OpKind::Finish(_), _) if is_on_failure => return,
            (OpKind::Start, Some(block)) => return self.alias(id, self.vertex_of[&block]),
            (OpKind::Finish(_), _) if owner == graph.outer_try => ("output", None),
            (OpKind::Finish(_), None) => return,
            (OpKind::Finish(_), Some(block)) => {
                let own = before.filter(|last| graph.op(*last).body == op.body);
                return self.last_ops.entry(block).or_default().extend(own);
            }
            (OpKind::Call(call), _) => {
                ("call", Some(&*self.workflow.functions[call.function].name))
            }
            (OpKind::Child { workflow, .. }, _) => ("workflow", Some(&**workflow)),
            (OpKind::Compute(_), _) => ("value", None),
            (OpKind::Fail(_) | OpKind::Raise(_), _) => ("fail", None),
            (OpKind::Switch(_), _) => ("switch", None),
            (OpKind::Foreach { .. }, _) => ("foreach", None),
            (OpKind::Loop { .. }, _) => ("loop", None),
            (OpKind::Try(_), _) => ("try", None),
            (OpKind::Sleep(_), _) => ("sleep", None),
            (OpKind::Wait { .. }, _) => ("wait", None),
        };
        let vertex = self.add(id, kind, target, before.collect());
        self.alias(id, vertex);
    }

    fn alias(&mut self, op: OpId, vertex: usize) {
        self.vertex_of.insert(op, vertex);
    }

    fn add(
        &mut self,
        id: OpId,
        kind: &'static str,
        target: Option<&'a str>,
        before: Vec<OpId>,
    ) -> usize {
        let graph = &self.workflow.graph;
        let sources: Vec<_> =
            before.into_iter().map(|op| (self.end_of(op), &*graph.op(op).label)).collect();
        let (label, vertex) = (&*graph.op(id).label, self.outline.vertices.len());
        for (from, its_label) in sources {
            self.outline.edges.entry((from, vertex)).or_default().push([its_label, label]);
        }
        let block = graph.blocks_around(id).find(|block| Some(*block) != graph.outer_try);
        let block = block.map(|block| self.vertex_of[&block]);
        self.outline.vertices.push(Vertex { label, kind, target, block });
        vertex
    }

    fn end_of(&mut self, op: OpId) -> usize {
        if let Some(last) = self.last_ops.remove(&op).filter(|last| !last.is_empty()) {
            let end = match last[..] {
                [only] => self.end_of(only),
                _ => self.add(op, "join", None, last),
            };
            self.ends.insert(op, end);
        }
        *self.ends.get(&op).unwrap_or(&self.vertex_of[&op])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn edges(steps: &str) -> String {
        let source = format!("name: w\nfunctions: {{f: {{handler: m.f}}}}\nsteps: {steps}");
        let workflow = Workflow::parse(&source, "w".as_ref()).unwrap();
        let Outline { vertices, edges } = workflow.outline();
        let name = |index: usize| match vertices[index].kind {
            "join" => format!("/{}", vertices[index].label),
            _ => vertices[index].label.to_owned(),
        };
        Vec::from_iter(edges.keys().map(|(from, to)| format!("{}>{}", name(*from), name(*to))))
            .join(" ")
    }

    #[test]
    fn a_block_leads_to_its_steps_and_they_to_what_follows() {
        let each = "[{id: each, foreach: [1], as: n, steps: [{id: a, call: f}]}, {id: b, call: f}]";
        assert_eq!(edges(each), "input>each each>a a>b b>output");
        let cases = "[{id: s, switch: [{when: true, steps: [{id: a, call: f}]}, {steps: []}]}]";
        assert_eq!(edges(cases), "input>s s>a s>/s a>/s /s>output");
        let tidy = "[{id: t, try: [{id: a, call: f}], finally: [{id: b, call: f}]}]";
        assert_eq!(edges(tidy), "input>t t>a t>b a>/t b>/t /t>output");
        let told = "[{id: a, call: f}]\non_failure: [{id: b, call: f}]";
        assert_eq!(edges(told), "input>a a>output on_failure>b");
    }
}
