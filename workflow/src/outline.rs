//! The graph as people draw it: one vertex for each step, and no bodies.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use levada_proto::OpId;

use crate::{Op, OpKind, Workflow};

/// A workflow's steps and the edges between them. Each vertex comes after those that lead to it.
#[derive(Default)]
pub struct Outline<'a> {
    pub vertices: Vec<Vertex<'a>>,
    /// The edges by source and target, each with the pairs of labels under which the metrics count
    /// its bytes.
    pub edges: BTreeMap<(usize, usize), Vec<[&'a str; 2]>>,
    /// The edges that only bring a value into a block, and are no way to reach their target.
    pub reads: BTreeSet<(usize, usize)>,
}

pub struct Vertex<'a> {
    pub label: &'a str,
    /// A step's keyword; `input` or `output`; `catch`, `finally` or `on_failure`, where such a
    /// handler begins; or `join`, where the branches of a block meet.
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
            (OpKind::Start, Some(block)) => return self.open_body(id, block),
            (OpKind::Finish(_), _) if owner == graph.outer_try => ("output", None),
            (OpKind::Finish(_), None) => return,
            (OpKind::Finish(_), Some(block)) => {
                // No path goes on from a `fail`.
                let fails = |last: &Op| matches!(last.kind, OpKind::Fail(_) | OpKind::Raise(_));
                let own = before.filter(|last| graph.op(*last).body == op.body);
                let own = own.filter(|last| !fails(graph.op(*last)));
                return self.last_ops.entry(block).or_default().extend(own);
            }
            (OpKind::Call(call), _) => {
                ("call", Some(&*self.workflow.functions[call.function].name))
            }
            (OpKind::Child { workflow, .. }, _) => ("workflow", Some(&**workflow)),
            (OpKind::Compute(_), _) => ("value", None),
            (OpKind::Fail(_) | OpKind::Raise(_), _) => ("fail", None),
            (OpKind::Switch(cases), _) => {
                // With no default, a path leads around all the cases.
                if cases.iter().all(|case| case.when.is_some()) {
                    self.last_ops.insert(id, vec![id]);
                }
                ("switch", None)
            }
            (OpKind::Foreach { .. }, _) => ("foreach", None),
            (OpKind::Loop { .. }, _) => ("loop", None),
            (OpKind::Try(_), _) => ("try", None),
            (OpKind::Sleep(_), _) => ("sleep", None),
            (OpKind::Wait { .. }, _) => ("wait", None),
        };
        let before = Vec::from_iter(before);
        let vertex = self.add(id, kind, target, before.clone());
        self.alias(id, vertex);
        let (inside, outside): (Vec<_>, Vec<_>) =
            before.into_iter().partition(|source| graph.op(*source).body == op.body);
        let ways = BTreeSet::from_iter(inside.into_iter().map(|source| self.end_of(source)));
        let read = BTreeSet::from_iter(outside.into_iter().map(|source| self.end_of(source)));
        self.outline.reads.extend(read.difference(&ways).map(|source| (*source, vertex)));
    }

    /// Draws the first op of a block's body. Only a handler gets a vertex of its own.
    fn open_body(&mut self, start: OpId, block: OpId) {
        let graph = &self.workflow.graph;
        let body = Some(graph.op(start).body);
        let vertex = match graph.op(block).kind {
            OpKind::Try(parts) if parts.catch == body => {
                // It leaves from the `try` itself, and not from the end of its steps.
                let vertex = self.add(start, "catch", None, Vec::new());
                self.outline.edges.insert((self.vertex_of[&block], vertex), Vec::new());
                vertex
            }
            OpKind::Try(parts) if parts.finally == body => {
                let last = self.last_ops.remove(&block).filter(|last| !last.is_empty());
                self.add(start, "finally", None, last.unwrap_or(vec![block]))
            }
            _ => self.vertex_of[&block],
        };
        self.alias(start, vertex);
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
        let Outline { vertices, edges, reads } = workflow.outline();
        let name = |index: usize| match vertices[index].kind {
            "join" => format!("/{}", vertices[index].label),
            kind @ ("catch" | "finally") => kind.to_owned(),
            _ => vertices[index].label.to_owned(),
        };
        let arrow = |edge| if reads.contains(edge) { '~' } else { '>' };
        let edges = edges.keys().map(|it| format!("{}{}{}", name(it.0), arrow(it), name(it.1)));
        Vec::from_iter(edges).join(" ")
    }

    #[test]
    fn a_block_leads_to_its_steps_and_they_to_what_follows() {
        let each = "[{id: each, foreach: [1], as: n, steps: [{id: a, call: f}]}, {id: b, call: f}]";
        assert_eq!(edges(each), "input>each each>a a>b b>output");
        let cases = "[{id: s, switch: [{when: true, steps: [{id: a, call: f}]}, {steps: []}]}]";
        assert_eq!(edges(cases), "input>s s>a s>/s a>/s /s>output");
        let told = "[{id: a, call: f}]\non_failure: [{id: b, call: f}]";
        assert_eq!(edges(told), "input>a a>output on_failure>b");
    }

    #[test]
    fn a_switch_without_a_default_has_a_path_around_it_and_a_fail_leads_nowhere() {
        let maybe = "[{id: s, switch: [{when: true, steps: [{id: a, call: f}]}]}]";
        assert_eq!(edges(maybe), "input>s s>a s>/s a>/s /s>output");
        let guard =
            "[{id: s, switch: [{when: true, steps: [{id: no, fail: x}]}]}, {id: a, call: f}]";
        assert_eq!(edges(guard), "input>s s>no s>a a>output");
    }

    #[test]
    fn reading_a_value_from_outside_a_block_is_no_way_into_it() {
        let case = "{when: true, steps: [{id: a, call: f, with: {x: '${ input }'}}]}";
        let steps = format!("[{{id: s, switch: [{case}]}}]");
        assert_eq!(edges(&steps), "input>s input~a s>a s>/s a>/s /s>output");
    }

    #[test]
    fn a_finally_follows_the_steps_and_the_catch() {
        let tidy = "[{id: t, try: [{id: a, call: f}], catch: [{id: b, call: f}], finally: [{id: c, call: f}]}]";
        assert_eq!(
            edges(tidy),
            "input>t t>a t>catch a>finally catch>b b>finally finally>c c>output"
        );
    }
}
