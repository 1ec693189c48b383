use std::net::TcpListener;

use serde_json::Value;

use crate::harness::{Cluster, Finish, User, assert_says, eventually};

fn check(report: Value, name: &str) -> Value {
    report["checks"].as_array().unwrap().iter().find(|check| check["name"] == name).unwrap().clone()
}

#[test]
fn doctor_has_a_remedy_for_each_fault() {
    let (user, taken) = (User::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    let mut doctor =
        user.levada(&format!("doctor --json --listen {}", taken.local_addr().unwrap()));
    let report = doctor.env("CONTAINERD_ADDRESS", user.path("none.sock")).env("PATH", "").json();
    for name in ["ports", "containerd", "python"] {
        let check = check(report.clone(), name);
        assert!(check["ok"] == false && check["remedy"].is_string(), "{check}");
    }
    for name in [
        "kernel",
        "container_network",
        "cgroups",
        "btf",
        "io_uring",
        "udp_buffers",
        "clocks",
        "peers",
    ] {
        let check = check(report.clone(), name);
        assert_eq!(check["ok"], check["remedy"].is_null(), "{check}");
    }
}

#[test]
fn doctor_compares_clocks_and_names_a_node_that_is_gone() {
    let mut cluster = Cluster::start(3, "", "");
    let mut doctor = cluster.levada(&format!("doctor --json --listen {}.10:7400", cluster.network));
    doctor.env("CONTAINERD_ADDRESS", cluster.user.path("none.sock"));
    let mut finds = |name: &str, words: &str| {
        let says = |check: &Value| check["detail"].as_str().unwrap().contains(words);
        eventually(words, || Some(check(doctor.json(), name)).filter(says))
    };
    finds("peers", "3 node(s), each connected");
    finds("clocks", "the nodes agree");
    finds("ports", "node n0 listens");
    cluster.agents[2] = None;
    assert_says(finds("peers", "n2 does not answer")["remedy"].as_str().unwrap(), &["UDP"]);
}
