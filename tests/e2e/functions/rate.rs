use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::harness::{Cluster, eventually};

const YAML: &str = "functions: {fetch: {handler: main.fetch, rate: 10/s, timeout: 2s}}
steps:
  - foreach: ${ lists.range(input) }
    as: n
    steps:
      - try: [{call: fetch, with: {n: '${ n }'}}]
        catch: [{value: '${ error.items[0] }'}]";

const PYTHON: &str = r#"
import levada, time

def fetch(n):
    context = levada.context()
    with open("../starts", "a") as starts:
        print(context.deadline, context.node, file=starts)
    if n % 5 == 3:
        raise ValueError
    return str(n)
"#;

#[test]
fn a_foreach_keeps_the_items_that_succeed_within_the_rate_over_all_nodes() {
    let cluster = Cluster::start(3, "", "");
    cluster.deploy("crawl", YAML, PYTHON);
    // A cancelled run gives up its place in the queue, and its calls take no turns.
    let cancelled = cluster.agent(0).post("/v1/workflows/crawl/runs", &json!(10_000)).json(202);
    eventually("a call", || std::fs::metadata(cluster.user.path("starts")).ok());
    cluster
        .agent(0)
        .post(&format!("/v1/runs/{}/cancel", cancelled["id"].as_str().unwrap()), &Value::Null)
        .json(200);

    // Runs of a version that is no longer active go on beside the new one's, which are on another node.
    let crawl = |agent| cluster.agent(agent).output("crawl", &json!(20));
    let expected: Value =
        (0..20).map(|n| if n % 5 == 3 { json!(n) } else { json!(n.to_string()) }).collect();
    std::thread::scope(|scope| {
        let before = cluster.agents_at_work("crawl");
        let first = scope.spawn(|| crawl(1));
        eventually("the run", || (cluster.agent(1).metric("active_runs", &[]) > 0.0).then_some(()));
        cluster.api().post(&format!("/v1/nodes/{}/drain", before[0]), &Value::Null);
        let free = (0..3).find(|agent| format!("n{agent}") != before[0]).unwrap();
        assert_eq!([crawl(free), first.join().unwrap()], [expected.clone(), expected.clone()]);
    });
    let text = std::fs::read_to_string(cluster.user.path("starts")).unwrap();
    let starts = text.lines().map(|line| line.split_once(' ').unwrap());
    let (mut times, nodes): (Vec<f64>, BTreeSet<_>) =
        starts.map(|(at, node)| (at.parse::<f64>().unwrap(), node)).unzip();
    times.sort_by(f64::total_cmp);
    assert!(nodes.len() > 1, "all calls were on {nodes:?}");
    // A busy machine can hold one call up after its turn, which brings it nearer to the next.
    assert!(times.windows(21).all(|calls| calls[20] - calls[0] > 1.5), "{times:?}");
}
