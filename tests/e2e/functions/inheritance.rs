//! What the agent sets for itself must not reach its functions.

use serde_json::json;

use crate::harness::{Cluster, User};

#[test]
fn an_agent_goes_before_its_instances_which_do_not_inherit_that() {
    let cluster = Cluster::start(1, "", "");
    let python = "import os\ndef f():\n    return [os.getpriority(os.PRIO_PROCESS, pid) for pid in (os.getppid(), 0)]";
    cluster.deploy("app", "functions: {f: {handler: main.f}}\nsteps: [{call: f}]", python);
    let own = rustix::process::getpriority_process(None).unwrap();
    let agent = if own == 0 && rustix::process::geteuid().is_root() { -15 } else { own };
    assert_eq!(cluster.agent(0).output("app", &json!({})), json!([agent, own]));
}

#[test]
fn functions_may_use_huge_pages_though_the_agent_does_not() {
    let user = User::new();
    // 42 is `PR_GET_THP_DISABLE`.
    let python = "import ctypes\ndef f():\n    return ctypes.CDLL(None).prctl(42, 0, 0, 0, 0)";
    user.workflow("app", "functions: {f: {handler: main.f}}\nsteps: [{call: f}]", python);
    let (_dev, api) = user.dev("app");
    assert_eq!(api.output("app", &json!({})), 0);
}
