use std::io::Write;
use std::net::TcpStream;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustix::process::Signal;
use serde_json::json;

use super::{PYTHON, chain, ended, remove, start};
use crate::harness::{Cluster, TOKEN, User, assert_says, eventually, status_kib, under_load};

#[test]
fn a_full_agent_says_when_to_retry_keeps_room_for_other_workflows_and_ends_what_it_took() {
    let user = User::new();
    user.workflow("app", &chain("defaults: {max_instances: 2}"), PYTHON);
    user.workflow("other", "steps: [{value: 1}]", "");
    user.write("agent.toml", "max_runs = 20");
    let (_dev, api) = user.dev("app other --config agent.toml");
    user.write("hold-b", "");
    let first = start(&api.with_key("first"), "app", &json!(0));
    let runs: Vec<String> = (1..18).map(|n| start(&api, "app", &json!(n))).collect();
    let refusal = api.post("/v1/workflows/app/runs", &json!(18));
    assert_eq!((refusal.status, refusal.headers["retry-after"].to_str().unwrap()), (429, "1"));
    assert_eq!(start(&api.with_key("first"), "app", &json!(0)), first, "a repeat needs no room");
    assert_eq!(api.output("other", &json!({})), 1);

    remove(&user, "hold-b");
    runs.iter().zip(1..).for_each(|(run, n)| assert_eq!(ended(&api, run)["output"], n));
    assert_eq!(api.output("app", &json!(18)), 18);
}

#[test]
fn large_inputs_are_refused_while_others_fill_their_share_of_memory() {
    let user = User::new();
    user.workflow("app", &chain(""), PYTHON);
    user.write("agent.toml", "memory = '1Gi'");
    let (_dev, api) = user.dev("app --config agent.toml");
    let (path, large) = ("/v1/workflows/app/runs", json!("x".repeat(5 << 20)));
    user.write("hold-b", "");
    let first = start(&api, "app", &large);
    assert_eq!(api.post(path, &large).status, 429);
    start(&api, "app", &json!("small"));
    remove(&user, "hold-b");
    assert!(ended(&api, &first)["output"] == large);
    eventually("room", || (api.post(path, &large).status == 202).then_some(()));
}

#[test]
fn a_value_too_large_to_keep_fails_its_run_and_not_the_agent() {
    let user = User::new();
    let yaml = "functions: {make: {handler: main.make}}\nsteps: [{call: make}]";
    for (name, more) in
        [("output", ""), ("recorded", "durability: step\noutput: 1"), ("passed", "output: 1")]
    {
        user.workflow(name, &format!("{yaml}\n{more}"), "def make(): return bytes(70 << 20)");
    }
    user.write("agent.toml", "memory = '512Mi'");
    let (_dev, api) = user.dev("output recorded passed --config agent.toml");
    for (name, what) in [("output", "result has 70 MiB"), ("recorded", "its value has 70 MiB")] {
        let error = api.error(name, &json!({}));
        assert_eq!(error["kind"], "out_of_memory");
        assert_says(error["message"].as_str().unwrap(), &[what, "at most 64 MiB"]);
    }
    assert_eq!(api.output("passed", &json!({})), 1);
}

#[test]
fn a_slow_upload_takes_no_room_from_other_inputs() {
    let user = User::new();
    user.workflow("app", "steps: [{value: 1}]", "");
    user.write("agent.toml", "memory = '2Gi'");
    let (_dev, api) = user.dev("app --config agent.toml");
    let mut slow = TcpStream::connect(&api.url["http://".len()..]).unwrap();
    let headers =
        format!("authorization: Bearer {TOKEN}\r\ncontent-type: application/octet-stream");
    let head = format!(
        "POST /v1/workflows/app/runs HTTP/1.1\r\n{headers}\r\ncontent-length: {}",
        200 << 20
    );
    write!(slow, "{head}\r\n\r\n").unwrap();
    slow.write_all(&vec![0; 150 << 20]).unwrap();
    assert_eq!(api.output("app", &json!("x".repeat(1 << 20))), 1);
}

#[test]
fn a_stopping_agent_takes_runs_until_a_balancer_has_seen_it_fail() {
    let mut cluster = Cluster::start(1, "", "");
    cluster.deploy("app", "steps: [{value: 1}]", "");
    let api = cluster.agent(0);
    for _ in 0..3 {
        std::thread::sleep(Duration::from_millis(600));
        assert_eq!(api.get("/readyz").status, 200);
    }
    let mut agent = cluster.agents[0].take().unwrap();
    agent.signal(Signal::TERM);
    agent.wait_for("until balancers have seen");
    assert_eq!((api.get("/readyz").status, api.output("app", &json!({}))), (503, json!(1)));
    assert!(agent.wait().success());
}

/// Runs `work`, and returns the most of its own memory that the agent had meanwhile, in MiB.
fn peak_heap_mib(user: &User, work: impl FnOnce()) -> usize {
    let (agent, peak) = (user.pids_of("local-agent")[0], AtomicUsize::new(0));
    let look = |_| {
        peak.fetch_max(status_kib(agent, "RssAnon") >> 10, Relaxed);
        std::thread::sleep(Duration::from_millis(5));
    };
    under_load(1, look, work);
    peak.into_inner()
}

#[test]
fn many_small_values_spill_and_arrive_whole() {
    let yaml = "
functions: {make: {handler: main.make, memory: 64Mi}, check: {handler: main.check, memory: 64Mi}}
steps:
  - {id: made, foreach: '${ lists.range(4000) }', as: n, steps: [{call: make, with: {n: '${ n }'}}]}
  - {id: right, foreach: '${ made }', as: it, index: n, steps: [{call: check, with: {n: '${ n }', it: '${ it }'}}]}
output: ${ right.all(it, it) }";
    let python =
        "def make(n): return (str(n) * 60000)[:60000] if n % 2 else {'data': n.to_bytes(2, 'big') * 30000}
def check(n, it): return it == make(n)";
    let user = User::new();
    user.workflow("app", yaml, python);
    user.write("agent.toml", "memory = '512Mi'");
    let (_dev, api) = user.dev("app --config agent.toml");
    let peak = peak_heap_mib(&user, || assert_eq!(api.output("app", &json!({})), true));
    assert!(peak < 110, "229 MiB of values took {peak} MiB");
    eventually("an empty store", || (api.total("store_bytes", &[]) == 0.0).then_some(()));
}

#[test]
fn large_inputs_and_outputs_and_slow_downloads_take_little_of_the_agents_memory() {
    let yaml = "
functions: {part: {handler: main.part, memory: 128Mi}}
steps: [{call: part, with: {data: '${ input }'}}]";
    let user = User::new();
    user.workflow("app", yaml, "def part(data: memoryview): return data[-(30 << 20):]");
    user.write("agent.toml", "memory = '512Mi'");
    let (_dev, api) = user.dev("app --config agent.toml --data-dir data");
    let (mut input, mut downloads) = (vec![0; 150 << 20], Vec::new());
    let peak = peak_heap_mib(&user, || {
        for number in 1..=6 {
            *input.last_mut().unwrap() = number;
            let run =
                api.send("POST", "/v1/workflows/app/runs", "application/octet-stream", &input);
            let id = run.json(202)["id"].as_str().unwrap().to_owned();
            assert_eq!(ended(&api, &id)["status"], "succeeded");
            let path = format!("/v1/runs/{id}/blobs/0");
            assert!(api.get(&path).body == input[120 << 20..]);
            let mut unread = TcpStream::connect(&api.url["http://".len()..]).unwrap();
            write!(unread, "GET {path} HTTP/1.1\r\nauthorization: Bearer {TOKEN}\r\n\r\n").unwrap();
            downloads.push(unread);
        }
    });
    assert!(peak < 100, "{peak} MiB");
}

#[test]
fn items_that_only_wait_leave_other_runs_their_window() {
    let user = User::new();
    let waits = "durability: none\nsteps: [{foreach: '${ lists.range(1024) }', as: n, steps: [{sleep: 1h}]}]";
    user.workflow("waits", waits, "");
    let meets = "functions: {f: {handler: main.f, calls_per_instance: 4}}
steps: [{foreach: [1, 2, 3, 4], as: n, steps: [{call: f}]}]";
    user.workflow(
        "meets",
        meets,
        "import threading\nall = threading.Barrier(4)\ndef f(): all.wait(30)",
    );
    let (_dev, api) = user.dev("waits meets");
    (0..64).for_each(|_| _ = start(&api, "waits", &json!({})));
    eventually("every item to wait", || {
        (api.metric("engine_entries", &[]) > 3.0 * 65_536.0).then_some(())
    });
    std::thread::sleep(Duration::from_millis(200));
    api.output("meets", &json!({}));
}

fn unread_json_outputs_take_little_memory(cluster: &Cluster) {
    let yaml =
        "functions: {make: {handler: main.make}}\nsteps: [{call: make, with: {n: '${ input }'}}]";
    cluster.deploy("app", yaml, "def make(n): return str(n) * (20 << 20)");
    let (api, mut downloads) = (cluster.agent(0), Vec::new());
    let mut leave_unread = |request: String| {
        let mut stream = TcpStream::connect(&api.url["http://".len()..]).unwrap();
        write!(stream, "{}", request.replace("TOKEN", TOKEN)).unwrap();
        stream.peek(&mut [0]).unwrap();
        downloads.push(stream);
    };
    let head = "HTTP/1.1\r\nauthorization: Bearer TOKEN\r\ncontent-length";
    for n in 0..6 {
        leave_unread(format!("POST /v1/workflows/app/invoke {head}: 1\r\n\r\n{n}"));
        let run = api.get("/v1/runs?limit=1").json(200)["runs"][0]["id"].take();
        let path = format!("/v1/runs/{}", run.as_str().unwrap());
        leave_unread(format!("GET {path} {head}: 0\r\n\r\n"));
        assert!(n > 0 || api.get(&path).json(200)["output"] == "0".repeat(20 << 20));
    }
    let agent = cluster.user.pids_of("--name n0")[0];
    eventually("240 MiB of downloads to take under 100", || {
        (status_kib(agent, "RssAnon") < 100 << 10).then_some(())
    });
}

#[test]
fn json_outputs_that_clients_do_not_read_take_little_of_the_agents_memory() {
    unread_json_outputs_take_little_memory(&Cluster::start(1, "", "--memory 512Mi"));
    let Some((_postgres, cluster)) = Cluster::with_database(1, "--memory 512Mi") else { return };
    unread_json_outputs_take_little_memory(&cluster);
}
