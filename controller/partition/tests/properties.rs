//! What holds for any workflow, measurements and nodes.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use levada_partition::{Measurements, Node, Partitioner, StepMeasurements};
use levada_proto::cluster::Capacity;
use levada_proto::limits::INLINE_BYTES;
use levada_proto::{NodeId, Offer, OfferedDevices, Pattern, Plan};
use levada_workflow::{Function, Link, OpKind, Workflow};

#[test]
fn plans_are_whole_lawful_repeatable_and_no_worse_than_hash() {
    let seeds = levada_model::seeds(0..1000);
    let outcomes = levada_model::check_seeds(seeds, check);
    let met: BTreeSet<&str> = outcomes.into_iter().flatten().collect();
    assert!(levada_model::has_few_seeds() || met.len() == 6, "the plans met only {met:?}");
}

#[test]
fn no_plan_puts_a_step_on_a_node_that_lacks_what_it_needs() {
    levada_model::check_seeds(levada_model::seeds(0..300), |seed| {
        let rng = &mut Rng::with_seed(seed);
        let mut file: serde_json::Value =
            serde_json::from_str(&levada_model::case(seed).yaml).unwrap();
        file["functions"]["digest"]["devices"] = serde_json::json!({"gpu": rng.u32(1..3)});
        file["functions"]["wrap"]["node_labels"] = serde_json::json!({"rack": "b"});
        let workflow = Workflow::parse(&file.to_string(), "levada.yaml".as_ref()).unwrap();
        let equipped = |rng: &mut Rng, id| {
            let gpus = OfferedDevices { count: rng.u32(..4), workflows: vec![Pattern::any()] };
            let labels = [("rack".into(), if rng.bool() { "a" } else { "b" }.into())].into();
            let offer =
                Offer { labels, devices: [("gpu".into(), gpus)].into(), ..Offer::default() };
            Node { offer: offer.into(), ..node(rng, id) }
        };
        // The same nodes come back with other offers.
        let (mut earlier, count) = (None, rng.u16(1..7));
        for _ in 0..2 {
            let nodes = Vec::from_iter((0..count).map(|id| equipped(rng, id)));
            let partitioner = Partitioner::new(&workflow, &measure(rng, &workflow), &nodes);
            let best = partitioner.best(earlier.as_ref());
            for plan in [&partitioner.by_hash(), &best] {
                for (node, functions) in functions_by_node(&workflow, plan) {
                    for Function { name, needs, .. } in
                        functions.iter().map(|it| &workflow.functions[*it])
                    {
                        let is_fit = |node: &Node| node.offer.meets(&workflow.name, needs);
                        let is_reported = plan
                            .explanation
                            .warnings
                            .concat()
                            .contains(&format!("can run `{name}`"));
                        assert_eq!(nodes.iter().any(is_fit), !is_reported);
                        assert!(
                            is_fit(&nodes[usize::from(node.0)]) || is_reported,
                            "`{name}` on {node:?}"
                        );
                    }
                }
            }
            earlier = Some(best);
        }
    });
}

/// Checks one seed, and returns the notable cases that it met.
fn check(seed: u64) -> Vec<&'static str> {
    let rng = &mut Rng::with_seed(seed);
    let avoid = ["", "", r#""avoid": "wrap","#, r#""avoid": ["wrap", "spread"],"#][rng.usize(..4)];
    let handler = r#""handler": "model.digest""#;
    let yaml = levada_model::case(seed).yaml.replace(handler, &format!("{avoid} {handler}"));
    let workflow = Workflow::parse(&yaml, "levada.yaml".as_ref()).unwrap();
    let nodes: Vec<Node> = (0..rng.u16(1..7)).map(|id| node(rng, id * 3)).collect();
    let earlier = Partitioner::new(&workflow, &measure(rng, &workflow), &nodes).best(None);
    let nodes = &nodes[rng.usize(..nodes.len().min(2))..];
    let measured = measure(rng, &workflow);

    let partitioner = Partitioner::new(&workflow, &measured, nodes);
    let (hashed, plan) = (partitioner.by_hash(), partitioner.best(Some(&earlier)));
    assert_eq!(Partitioner::new(&workflow, &measured, nodes).best(Some(&earlier)), plan);
    let rate = |plan| partitioner.rate(plan).expect("the plan is not whole");
    assert!(rate(&plan) <= rate(&hashed));
    let again = partitioner.best(Some(&plan));
    assert!(rate(&again) <= rate(&plan) && partitioner.best(Some(&again)).groups == again.groups);

    for plan in [&hashed, &plan] {
        let mut steps: Vec<&String> = plan.groups.iter().flat_map(|group| &group.steps).collect();
        let mut calls: Vec<&String> = workflow.graph.calls().map(|(op, _)| &op.label).collect();
        steps.sort();
        calls.sort();
        assert_eq!(steps, calls);
        for (node, functions) in functions_by_node(&workflow, plan) {
            let rivals = functions
                .iter()
                .any(|f| workflow.functions[*f].avoid.iter().any(|r| functions.contains(r)));
            assert!(!rivals || nodes.len() < 3 && !plan.explanation.warnings.is_empty());
            let Capacity { slots, quota_bytes, .. } =
                nodes.iter().find(|n| n.id == node).unwrap().capacity;
            let fits = functions.len() <= slots as usize
                && stored(&workflow, &measured, plan, node) <= quota_bytes as f64;
            assert!(fits || rate(plan).overflow > 0, "node {node:?} overflows, unnoticed");
        }
    }
    let says = |word| plan.explanation.edges.iter().any(|edge| edge.why.contains(word));
    let met = [
        ("slots", says("slots")),
        ("quota", says("quota")),
        ("avoid", says("avoid")),
        ("merged", plan.groups.iter().any(|group| group.steps.len() > 2)),
        ("spread", plan.groups.iter().any(|group| group.spread.is_some())),
        (
            "several nodes",
            plan.groups.iter().any(|group| group.spread.is_none() && group.nodes.len() > 1),
        ),
    ];
    met.into_iter().filter_map(|(what, met)| met.then_some(what)).collect()
}

fn node(rng: &mut Rng, id: u16) -> Node {
    let (slots, quota_bytes) = (1 << rng.u32(..7), 1 << rng.u32(20..32));
    let capacity = Capacity {
        slots,
        cores: rng.u32(1..9),
        memory_bytes: 1 << 40,
        quota_bytes,
        gained_bytes: 0,
    };
    Node { id: NodeId(id), capacity, ..Node::default() }
}

fn measure(rng: &mut Rng, workflow: &Workflow) -> Measurements {
    let graph = &workflow.graph;
    let runs_per_second = 10f64.powi(rng.i32(-2..3));
    let mut measured =
        Measurements { runs_per_second, run_seconds: 1.0, ..Measurements::default() };
    for (id, op) in graph.ops() {
        let calls = f64::from(rng.u32(1..20)).powi(graph.body(op.body).depth.min(2) as i32);
        let seconds = 10f64.powf(-4.0 * rng.f64() - 0.5);
        measured
            .steps
            .insert(op.label.clone(), StepMeasurements { seconds, queue_seconds: 0.0, calls });
        for (from, _) in graph.predecessors(id) {
            let labels = (graph.op(from).label.clone(), op.label.clone());
            // A value has one size, whoever reads it.
            let known = measured
                .edges
                .iter()
                .find(|((from, _), _)| *from == labels.0)
                .map(|(_, bytes)| *bytes);
            measured.edges.insert(labels, known.unwrap_or(f64::from(1 << rng.u32(..27))));
        }
    }
    measured
}

fn functions_by_node(workflow: &Workflow, plan: &Plan) -> BTreeMap<NodeId, BTreeSet<usize>> {
    let mut functions: BTreeMap<NodeId, BTreeSet<usize>> = BTreeMap::new();
    for (op, call) in workflow.graph.calls() {
        let group = plan.groups.iter().find(|group| group.steps.contains(&op.label)).unwrap();
        group
            .nodes
            .iter()
            .for_each(|node| _ = functions.entry(*node).or_default().insert(call.function));
    }
    functions
}

/// Returns the size of the large values that pass straight between two calls on this node.
fn stored(workflow: &Workflow, measured: &Measurements, plan: &Plan, node: NodeId) -> f64 {
    let graph = &workflow.graph;
    let is_here = |op: &levada_workflow::Op| {
        let mut groups = plan
            .groups
            .iter()
            .filter(|group| group.spread.is_none() && group.nodes.contains(&node));
        matches!(op.kind, OpKind::Call(_)) && groups.any(|group| group.steps.contains(&op.label))
    };
    let mut values = BTreeMap::new();
    for (to, reader) in graph.ops().filter(|(_, op)| is_here(op)) {
        for (from, _) in graph
            .predecessors(to)
            .filter(|(from, link)| *link == Link::Data && is_here(graph.op(*from)))
        {
            values.insert(
                from,
                measured.edges[&(graph.op(from).label.clone(), reader.label.clone())],
            );
        }
    }
    values.into_values().filter(|bytes| *bytes > INLINE_BYTES as f64).sum()
}
