//! Workers that the kernel kills, and instances that leak.

use levada_rig::Containerd;
use serde_json::json;

use super::one_call;
use crate::harness::{Finish, User};

#[test]
fn a_killed_worker_fails_its_containers_call_at_once_and_a_leak_fails_none() {
    let pool = "
import multiprocessing
def grow(mib): return len(b'x' * (mib << 20))
def f(mib):
    with multiprocessing.get_context('fork').Pool(1) as pool: return pool.map(grow, [mib])";
    let command = "functions: {f: {command: [sh, job.sh], memory: 64Mi, timeout: 1h}}
steps: [{call: f}]";
    let leak = "functions: {f: {handler: main.f, memory: 64Mi}}
steps: [{loop: 0, as: n, while: '${ n < 200 }', steps: [{call: f, with: {n: '${ n }'}}]}]";
    let Some(containerd) = Containerd::start() else { return };
    let user = User::with(&containerd);
    user.workflow("pool", &one_call("memory: 64Mi, timeout: 1h"), pool);
    user.workflow("command", command, "");
    user.write(
        "command/job.sh",
        "python3 -c 'b\"x\" * (200 << 20)'\npython3 -c 'import time; time.sleep(999)'",
    );
    user.workflow(
        "leak",
        leak,
        "kept = []\ndef f(n): return kept.append(b'x' * (1 << 20)) or n + 1",
    );
    let (dev, api) = user.dev("pool command --runtime containerd");
    assert_eq!(api.error("pool", &json!({"mib": 200}))["kind"], "out_of_memory");
    assert_eq!(api.output("pool", &json!({"mib": 1})), json!([1 << 20]));
    assert_eq!(api.error("command", &json!({}))["kind"], "out_of_memory");
    drop(dev);
    assert_eq!(user.levada("run leak --runtime containerd").json(), 200);
}
