//! An agent with several threads. Which one has a run must not show.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use serde_json::json;

use crate::harness::{Api, Finish, User, assert_says, eventually};

/// It keeps a shard busy, and then has it do a little of everything.
const MIXED: &str = "
functions:
  double: {handler: main.double, max_instances: 2}
  fill: {handler: main.fill}
  size: {handler: main.size}
  hang: {handler: main.hang, timeout: 50ms, grace: 0s}
steps:
  - {id: count, loop: 0, as: n, while: '${ n < 300 }', steps: [{value: '${ n + 1 }'}]}
  - id: doubled
    foreach: ${ lists.range(count / 15) }
    as: n
    steps: [{call: double, with: {n: '${ n + input }'}}]
  - {call: fill, with: {n: '${ doubled[0] }'}}
  - {id: nap, sleep: 1ms}
  - {call: size, with: {data: '${ fill }'}}
  - id: late
    switch:
      - when: ${ input % 40 == 7 }
        steps: [{try: [{call: hang}], catch: [{value: '${ error.kind }'}]}]
  - value: ${ [doubled[19], size, late] }
";

const PYTHON: &str = "
import time
def double(n): return 2 * n
def fill(n): return bytes(100_000 + n)
def size(data: memoryview): return len(data)
def hang(): time.sleep(60)
";

fn runs_on(api: &Api, shard: u32) -> f64 {
    api.metric("shard_runs_total", &[&format!("shard=\"{shard}\"")])
}

#[test]
fn busy_shards_share_a_nodes_limits_and_give_the_same_results_as_one() {
    for nodes in [1, 2] {
        let user = User::new();
        user.workflow("mixed", MIXED, PYTHON);
        user.write("agent.toml", "threads = 3");
        let (_dev, api) = user.dev(&format!("mixed --config agent.toml --nodes {nodes}"));
        let check = |n: u64| {
            let late = (n % 40 == 7).then_some("timeout");
            assert_eq!(
                api.output("mixed", &json!(n)),
                json!([2 * (n + 19), 100_000 + 2 * n, late])
            );
        };
        check(0);
        assert_eq!((runs_on(&api, 0), runs_on(&api, 1)), (1.0, 0.0));

        let (is_spread, gives_up_at) =
            (AtomicBool::new(false), Instant::now() + Duration::from_secs(90));
        let goes_on = || !is_spread.load(Ordering::Relaxed) && Instant::now() < gives_up_at;
        let mut most_instances = 0.0f64;
        std::thread::scope(|scope| {
            for client in 0..12 {
                scope.spawn(move || {
                    (client..).step_by(12).take_while(|_| goes_on()).for_each(check)
                });
            }
            while goes_on() {
                std::thread::sleep(Duration::from_millis(100));
                most_instances = most_instances.max(api.metric("instances", &["\"double\""]));
                is_spread
                    .store(runs_on(&api, 1) >= 20.0 && runs_on(&api, 2) >= 5.0, Ordering::Relaxed);
            }
        });
        assert!(is_spread.into_inner(), "the third thread was given no runs");
        assert!(most_instances <= 2.0);
        let left =
            || ["engine_entries", "active_calls", "store_bytes"].map(|it| api.total(it, &[]));
        eventually("no state", || (left() == [0.0; 3]).then_some(()));
    }
}

#[test]
fn a_number_of_threads_past_the_limit_is_refused() {
    for count in [0, 65, 1000] {
        let (_, error) = User::new().levada(&format!("agent --threads {count}")).ends_with(2);
        assert_says(&error, &["--threads must be from 1 to 64"]);
    }
}
