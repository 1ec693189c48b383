//! What the partitioner makes of particular workflows.

use levada_partition::{Measurements, Node, Partitioner, StepMeasurements};
use levada_proto::cluster::Capacity;
use levada_proto::{NodeId, Offer, Plan, Strategy};
use levada_workflow::Workflow;

const MIB: u64 = 1 << 20;

const CHAIN: &str = "
- {call: a}
- {call: b, with: {x: '${ a }'}}
- {call: c, with: {x: '${ b }'}}";

fn workflow(settings_of_a: &str, steps: &str) -> Workflow {
    let functions = format!("{{a: {{{settings_of_a}}}, b: {{}}, c: {{}}}}");
    let yaml =
        format!("name: w\ndefaults: {{handler: m.f}}\nfunctions: {functions}\nsteps:{steps}");
    Workflow::parse(&yaml, "levada.yaml".as_ref()).unwrap()
}

fn nodes(slots: u32, quota_mib: u64) -> Vec<Node> {
    let capacity = Capacity {
        slots,
        cores: 2,
        memory_bytes: 1 << 36,
        quota_bytes: quota_mib * MIB,
        gained_bytes: 0,
    };
    (0..3).map(|id| Node { id: NodeId(id), capacity, ..Node::default() }).collect()
}

/// Returns measurements of steps of 5 ms, in runs that go one at a time through node 1.
fn measured(a_to_b: u64, b_to_c: u64) -> Measurements {
    let step = StepMeasurements { seconds: 0.005, queue_seconds: 0.0, calls: 1.0 };
    let edges = [("a", "b", a_to_b), ("b", "c", b_to_c)];
    Measurements {
        peak_bytes: Default::default(),
        runs_per_second: 10.0,
        run_seconds: 0.05,
        steps: ["a", "b", "c"].map(|name| (name.to_owned(), step)).into(),
        edges: edges.map(|(from, to, bytes)| ((from.into(), to.into()), bytes as f64)).into(),
        homes: [(NodeId(1), 1.0)].into(),
        bytes_per_second: None,
    }
}

/// Returns a short form of a plan, such as `ab@1 c@0`.
fn sketch(plan: &Plan) -> String {
    let groups = plan.groups.iter().map(|group| {
        let nodes: String = group.nodes.iter().map(|node| node.0.to_string()).collect();
        format!("{}{}{nodes}", group.steps.concat(), if group.spread.is_some() { '*' } else { '@' })
    });
    groups.collect::<Vec<_>>().join(" ")
}

fn node_count(plan: &Plan) -> usize {
    plan.nodes().collect::<std::collections::BTreeSet<_>>().len()
}

#[test]
fn a_chain_starts_hashed_and_ends_on_the_node_that_takes_its_runs() {
    let (workflow, nodes) = (workflow("", CHAIN), nodes(64, 256));
    let partitioner = Partitioner::new(&workflow, &measured(8 * MIB, 8 * MIB), &nodes);
    let first = partitioner.by_hash();
    assert_eq!(node_count(&first), 3);
    let plan = partitioner.best(Some(&first));
    assert_eq!((plan.strategy, sketch(&plan)), (Strategy::Grouped, "abc@1".into()));
    assert_eq!(plan.explanation.critical_path, ["a", "b", "c"]);
    assert!(plan.explanation.edges.iter().all(|edge| edge.merged && edge.bytes == 8 * MIB));
}

#[test]
fn each_check_keeps_steps_apart_and_says_so() {
    for (settings, nodes, apart, why) in [
        ("", nodes(1, 256), 3, "need 2 slots"),
        ("", nodes(64, 4), 3, "quota"),
        ("memory: 64Gi", nodes(64, 256), 2, "memory for their"),
        ("avoid: [b]", nodes(64, 256), 2, "`avoid`"),
    ] {
        let workflow = workflow(settings, CHAIN);
        let plan = Partitioner::new(&workflow, &measured(8 * MIB, 8 * MIB), &nodes).best(None);
        let edge = &plan.explanation.edges[0];
        assert!(!edge.merged && edge.why.contains(why), "{edge:?}");
        assert_ne!(plan.groups[0].nodes, plan.groups[1].nodes, "{why}");
        assert!(plan.groups.len() == apart && plan.explanation.warnings.is_empty(), "{plan:?}");
    }
}

#[test]
fn the_heaviest_edge_merges_and_small_changes_move_nothing() {
    let (workflow, nodes) = (workflow("", CHAIN), nodes(2, 256));
    let best = |measured, current| Partitioner::new(&workflow, &measured, &nodes).best(current);
    let first = best(measured(8 * MIB, 100), None);
    assert_eq!(first.groups[0].steps, ["a", "b"]);
    assert_eq!(best(measured(8 * MIB, 8 * MIB + 100_000), Some(&first)).groups, first.groups);
    assert_eq!(best(measured(100, 8 * MIB), Some(&first)).groups[1].steps, ["b", "c"]);
}

#[test]
fn a_group_under_load_gets_more_nodes() {
    let (workflow, nodes) = (workflow("", CHAIN), nodes(64, 256));
    for (runs_per_second, count) in [(150.0, 1), (350.0, 2), (2000.0, 3)] {
        let measured = Measurements { runs_per_second, ..measured(MIB, MIB) };
        let plan = Partitioner::new(&workflow, &measured, &nodes).best(None);
        assert_eq!((plan.groups.len(), node_count(&plan)), (1, count), "{}", sketch(&plan));
    }
}

#[test]
fn a_foreach_is_one_group_and_is_spread_only_if_that_pays() {
    let nodes = nodes(64, 4096);
    for (options, seconds, item_bytes, expected) in [
        ("", 0.000_01, 0, "abc@1"),
        ("", 0.1, 0, "ab*012 c@1"),
        ("concurrency: 2,", 0.1, 0, "abc@1"),
        ("", 0.1, 2000 * MIB, "abc@1"),
    ] {
        let steps = format!(
            "\n- {{id: all, foreach: '${{ input }}', as: x, {options} steps: \
             [{{call: a, with: {{x: '${{ x }}'}}}}, {{call: b}}]}}\n- {{call: c}}"
        );
        let mut measured =
            Measurements { runs_per_second: 0.01, run_seconds: 3.0, ..measured(0, 0) };
        let step = StepMeasurements { seconds, queue_seconds: 0.0, calls: 30.0 };
        measured.steps.extend([("a".into(), step), ("b".into(), step)]);
        measured.edges.insert(("all".into(), "a".into()), item_bytes as f64);
        let workflow = workflow("", &steps);
        assert_eq!(sketch(&Partitioner::new(&workflow, &measured, &nodes).best(None)), expected);
    }
}

#[test]
fn too_few_nodes_for_avoid_is_a_warning() {
    let (workflow, nodes) = (workflow("avoid: c", CHAIN), nodes(64, 256));
    let plan = Partitioner::new(&workflow, &Measurements::default(), &nodes[..1]).by_hash();
    assert!(plan.explanation.warnings[0].starts_with("`a` and `c` share a node"), "{plan:?}");
}

#[test]
fn steps_go_only_where_their_needs_are_met_and_others_join_them() {
    let (workflow, mut nodes) = (workflow("node_labels: {gpu: a100}", CHAIN), nodes(64, 256));
    let plans = |nodes: &[Node]| {
        let partitioner = Partitioner::new(&workflow, &measured(8 * MIB, 8 * MIB), nodes);
        [partitioner.by_hash(), partitioner.best(None)]
    };
    let [_, stranded] = plans(&nodes);
    assert!(stranded.explanation.warnings[0].contains("can run `a`"), "{stranded:?}");
    let labels = [("gpu".into(), "a100".into())].into();
    nodes[2].offer = Offer { labels, ..Offer::default() }.into();
    let [hashed, best] = plans(&nodes);
    assert!(sketch(&hashed).starts_with("a@2") && best.explanation.warnings.is_empty());
    assert_eq!(sketch(&best), "abc@2");
    assert_eq!(Partitioner::new(&workflow, &measured(0, 0), &nodes).rate(&stranded), None);
}

#[test]
fn a_measured_peak_makes_room_for_a_group_that_would_not_fit() {
    let (workflow, nodes) = (workflow("memory: 64Gi", CHAIN), nodes(64, 256));
    let peak_bytes = [("a".into(), 35 * MIB)].into();
    let measured = Measurements { peak_bytes, ..measured(8 * MIB, 8 * MIB) };
    assert_eq!(sketch(&Partitioner::new(&workflow, &measured, &nodes).best(None)), "abc@1");
}
