//! What each kind of block leaves in the graph.

use std::fmt::Write;

use levada_workflow::{Link, OpKind, Workflow};

use crate::{cases, valid};

pub const FILE: &str = include_str!("graphs.txt");

/// One line an op: what it reads, and what it only waits for.
pub fn outline(workflow: &Workflow) -> String {
    let mut text = String::new();
    for (id, op) in workflow.graph.ops() {
        let kind = match op.kind {
            OpKind::Start => "start",
            OpKind::Call(_) => "call",
            OpKind::Compute(_) => "compute",
            OpKind::Fail(_) => "fail",
            OpKind::Raise(_) => "raise",
            OpKind::Loop { .. } => "loop",
            OpKind::Try(_) => "try",
            OpKind::Sleep(_) => "sleep",
            OpKind::Wait { .. } => "wait",
            OpKind::Child { .. } => "child",
            OpKind::Switch(_) => "switch",
            OpKind::Foreach { .. } => "foreach",
            OpKind::Finish(_) => "finish",
        };
        write!(text, "{} in body {}: {kind} {}", id.0, op.body.0, op.label).unwrap();
        let mut links: Vec<_> = workflow.graph.predecessors(id).collect();
        links.sort();
        for (before, link) in links {
            let verb = if link == Link::Data { "reads" } else { "after" };
            write!(text, ", {verb} {}", before.0).unwrap();
        }
        text.push('\n');
    }
    text
}

/// What the engine relies on.
pub fn assert_sound(workflow: &Workflow) {
    let graph = &workflow.graph;
    for (id, op) in graph.ops() {
        assert_eq!(graph.body(op.body).ops[op.position], id);
        assert_eq!(op.position == 0, matches!(op.kind, OpKind::Start));
        let is_last = op.position + 1 == graph.body(op.body).ops.len();
        assert_eq!(is_last, matches!(op.kind, OpKind::Finish(_)));
        let mut waits_in_its_body = false;
        for (before, link) in graph.predecessors(id) {
            assert!(before < id);
            let body = graph.op(before).body;
            assert!(body == op.body || link == Link::Data && graph.enclosing(id, body) != id);
            waits_in_its_body |= body == op.body;
        }
        assert_eq!(waits_in_its_body, op.position > 0);
    }
}

#[test]
fn blocks_become_ops_and_edges() {
    let outlines = cases(FILE).map(|(title, source)| {
        let workflow = valid(source);
        assert_sound(&workflow);
        format!("=== {title}\n{}", outline(&workflow))
    });
    insta::assert_snapshot!("outlines", outlines.collect::<String>());
}

#[test]
fn a_workflow_that_cleans_up_or_waits_is_durable_by_step_unless_it_says_otherwise() {
    use levada_proto::Durability::{Run, Step};
    for (rest, expected) in [
        ("steps: [{try: [], catch: []}, {workflow: other}]\non_failure: [{value: 1}]", Run),
        ("steps: [{try: [], finally: []}]", Step),
        ("steps: [{foreach: [], as: n, steps: [{sleep: 1s}]}]", Step),
        ("steps: [{wait: go}]", Step),
        ("steps: [{wait: go}]\ndurability: run", Run),
    ] {
        let workflow = Workflow::parse(&format!("name: t\n{rest}"), "levada.yaml".as_ref());
        assert_eq!(workflow.unwrap().durability, expected, "{rest}");
    }
}
