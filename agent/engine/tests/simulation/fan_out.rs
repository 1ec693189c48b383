use levada_proto::{Group, NodeId};
use levada_sim::json;
use serde_json::json;

use crate::cluster::{Cluster, after_ms};

const HEAD: &str = "name: test\nfunctions: {f: {handler: m.f}}\nsteps:\n";

#[test]
fn concurrency_bounds_the_items_under_way() {
    let yaml =
        format!("{HEAD}- {{foreach: '${{ input }}', as: x, concurrency: 3, steps: [{{call: f}}]}}");
    let mut cluster = Cluster::new(&yaml, 1, 0);
    cluster
        .run((0..20).collect(), |call| after_ms(5 + u64::from(call.scope[0]), json!(0)))
        .unwrap();
    let at_once = |at| cluster.calls.iter().filter(|c| c.started <= at && at < c.ended).count();
    assert_eq!(cluster.calls.iter().map(|call| at_once(call.started)).max(), Some(3));
}

#[test]
fn nested_windows_do_not_multiply() {
    let yaml = format!(
        "{HEAD}- foreach: ${{ input }}\n  as: x\n  steps:\n  - foreach: ${{ input }}\n    as: y\n    \
         steps: [{{call: f, with: {{n: '${{ x * 1000 + y }}'}}}}]"
    );
    let mut cluster = Cluster::new(&yaml, 1, 0);
    let output = cluster.run((0..200).collect(), |call| after_ms(1, call.arguments["n"].clone()));
    let rows = (0..200).map(|x| (0..200).map(|y| x * 1000 + y).collect::<serde_json::Value>());
    assert_eq!(json(&output.unwrap()), rows.collect::<serde_json::Value>());
    // A count, a frame, a call and a timer for each of some 4,096 open items; not for each of 40,000.
    assert!((4096..20_000).contains(&cluster.most_entries), "{}", cluster.most_entries);
}

#[test]
fn only_hops_between_nodes_send_messages() {
    let yaml = format!("{HEAD}- {{id: a, call: f}}\n- {{id: b, call: f}}\n- {{id: c, call: f}}");
    for (nodes, messages) in [([0, 0, 0], 0), ([1, 1, 1], 2), ([0, 1, 2], 3)] {
        let place = |step: &str| nodes[usize::from(step.as_bytes()[0] - b'a')];
        let mut cluster = Cluster::placed(&yaml, 3, 0, place);
        cluster.run(json!({}), |_| after_ms(1, json!(0))).unwrap();
        assert_eq!(cluster.messages, messages, "{nodes:?}");
    }
}

#[test]
fn runs_take_turns_over_a_groups_nodes_and_spread_items_go_round_them() {
    let yaml = format!("{HEAD}- {{foreach: [1, 2, 3, 4], as: x, steps: [{{call: f}}]}}");
    for (spread, expected) in
        [(None, [2, 2, 2, 2, 1, 1, 1, 1]), (Some(0), [2, 1, 2, 1, 1, 2, 1, 2])]
    {
        let group = Group { steps: vec!["f".into()], nodes: vec![NodeId(1), NodeId(2)], spread };
        let mut cluster = Cluster::planned(&yaml, 3, 0, |_| vec![group]);
        for _ in 0..2 {
            cluster.run(json!({}), |_| after_ms(1, json!(0))).unwrap();
        }
        cluster.calls.sort_by_key(|call| (call.run, call.scope.clone()));
        assert!(cluster.calls.iter().map(|call| call.node).eq(expected), "{spread:?}");
    }
}

#[test]
fn a_large_result_is_parsed_on_another_thread_once_and_only_if_it_is_looked_into() {
    for (argument, evaluations) in [("big", 0), ("size(big) > x || true", 1)] {
        let inner = format!("{{call: f, with: {{x: '${{ {argument} }}'}}}}");
        let yaml =
            format!("{HEAD}- {{id: big, call: f}}\n- {{foreach: [1, 2], as: x, steps: [{inner}]}}");
        let mut cluster = Cluster::new(&yaml, 1, 0);
        let output = cluster.run(json!({}), |call| match &*call.step {
            "big" => after_ms(1, json!(["x".repeat(2 << 20)])),
            _ => after_ms(1, json!(1)),
        });
        assert_eq!((json(&output.unwrap()), cluster.evaluations), (json!([1, 1]), evaluations));
    }
}
