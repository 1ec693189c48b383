//! What Levada tells of itself and of its runs.

mod doctor;
mod dropped;
mod logs;
mod page;
mod prometheus;
mod schemas;
mod steps;
mod traces;

use serde_json::Value;

use crate::harness::{Api, Cluster};

/// `quick` and `slow` side by side; then `last`, which waits for the file `go` if it is told to.
const SHOP: &str = "
functions:
  load: {handler: main.load}
  quick: {handler: main.quick, retry: {attempts: 2, backoff: 1ms}}
  slow: {handler: main.slow}
  last: {handler: main.last}
steps:
  - call: load
  - parallel:
      - {call: quick, with: {data: '${ load }'}}
      - {call: slow}
      - {id: slower, call: slow, needs: [quick, slow]}
      - {id: aside, call: load}
  - {call: last, with: {wish: '${ input }'}}
";

const SHOP_PYTHON: &str = "
import os, sys, time, levada
def load():
    print('loaded')
    return bytes(1 << 20)
def quick(data: memoryview):
    print('attempt', levada.context().attempt, file=sys.stderr)
    assert levada.context().attempt == 2
    return len(data)
def slow():
    time.sleep(0.3)
def last(wish):
    print(wish.get('say', 'done'))
    while wish.get('wait') and not os.path.exists('../go'):
        time.sleep(0.02)
    if wish.get('fail') and not os.path.exists('../mended'):
        raise ValueError(wish['fail'])
    print('no line end, é', end='')
    return wish.get('give', 'sold')
";

fn shop(agent_options: &str) -> Cluster {
    let cluster = Cluster::start(3, "", agent_options);
    cluster.deploy("shop", SHOP, SHOP_PYTHON);
    cluster
}

fn id_of(run: &Value) -> &str {
    run["id"].as_str().unwrap()
}

fn steps_of(api: &Api, run: &Value) -> Vec<Value> {
    let answer = api.get(&format!("/v1/runs/{}/steps", id_of(run))).json(200);
    answer["steps"].as_array().unwrap().clone()
}
