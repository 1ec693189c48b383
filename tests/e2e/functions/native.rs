use serde_json::json;

use crate::harness::{Finish, User, assert_says, built, has_modules, in_both_runtimes};

#[test]
fn a_rust_function_passes_values_keeps_bytes_and_outlives_its_errors() {
    in_both_runtimes(|user, runtime| {
        let yaml = "functions: {f: {command: [./function], protocol: native, max_instances: 1}}\nsteps: [{call: f, with: '${ input }'}]";
        user.workflow("job", yaml, "");
        user.program("job/function", std::fs::read(built("examples/native")).unwrap());
        let (_dev, api) = user.dev(&format!("job --runtime {runtime}"));
        let context = api.output("job", &json!({"how": "context"}));
        assert_eq!([&context[0], &context[1]], ["f", "node-0"]);
        let value =
            json!({"z": [u64::MAX, -1.5, "é\"", {"$blob": "0"}], "long": "x".repeat(200_000)});
        assert_eq!(api.output("job", &value).to_string(), value.to_string());
        for (how, class) in [("fail", "ParseIntError"), ("panic", "Panic"), ("keep", "Error")] {
            assert_eq!(api.error("job", &json!({"how": how}))["type"], class);
        }

        let mut expected: Vec<Vec<u8>> = Vec::new();
        for (round, length) in [500_000, 500_000, 10, 500_000].into_iter().enumerate() {
            let bytes: Vec<u8> = (0..length).map(|n| ((n + round) % 251) as u8).collect();
            user.write("data", &bytes);
            user.levada("invoke job --file data=data --save echo").ends_with(0);
            assert!(std::fs::read(user.path("echo/data")).unwrap() == bytes);
            user.levada(r#"invoke job --input {"how":"keep"} --file data=data --save out"#)
                .ends_with(0);
            expected.extend([bytes.clone(), bytes.into_iter().rev().collect()]);
            for (index, kept) in expected.iter().enumerate() {
                assert!(
                    std::fs::read(user.path(&format!("out/0/{index}"))).unwrap() == *kept,
                    "{round}, {index}"
                );
            }
            assert!(std::fs::read(user.path("out/1")).unwrap() == expected[1]);
        }
        assert_eq!(api.output("job", &json!({"how": "context"})), context);
    });
}

#[test]
fn a_rust_function_shares_its_instance_if_it_can_and_else_takes_one_call_at_a_time() {
    let yaml = "defaults: {protocol: native, calls_per_instance: 3, max_instances: 1}
functions: {shared: {command: [./function, shared]}, plain: {command: [./function]}}
steps:
  - foreach: [1, 2, 3]
    as: n
    steps: [{call: shared, with: {n: '${ n }'}}, {call: plain, with: {n: '${ shared[0] }'}}]";
    let user = User::new();
    user.workflow("job", yaml, "");
    user.program("job/function", std::fs::read(built("examples/native")).unwrap());
    let (output, log) = user.levada("run job").ends_with(0);
    assert_eq!(output.trim(), json!([{"n": 1}, {"n": 2}, {"n": 3}]).to_string());
    assert_says(&log, &["call 1", "call 2", "call 3"]);
}

#[test]
fn a_rust_functions_quick_calls_go_by_its_ring_and_each_keeps_its_own_outcome() {
    let yaml = "functions: {f: {command: [./function], protocol: native}}
steps:
  - {id: ring, call: f, with: {how: ring}}
  - id: each
    foreach: ${ lists.range(2000) }
    as: n
    steps:
      - try: [{call: f, with: {how: mixed, n: '${ n }'}}]
        catch: [{value: '${ error.kind }'}]
  - value: ${ [ring, each] }";
    in_both_runtimes(|user, runtime| {
        user.workflow("job", yaml, "");
        user.program("job/function", std::fs::read(built("examples/native")).unwrap());
        let (_dev, api) = user.dev(&format!("job --runtime {runtime}"));
        let run = api.run("job", &json!(null));
        let expected = (0..2000).map(|n| match (n % 700, n % 89, n % 83) {
            (699, ..) => json!("crashed"),
            (_, 0, _) => json!("exception"),
            (.., 0) => json!(n.to_string().repeat(3000)),
            _ => json!(n),
        });
        assert_eq!(run["output"][0], cfg!(target_arch = "x86_64"));
        assert!(run["output"][1] == json!(Vec::from_iter(expected)));
        let logs = api.get(&format!("/v1/runs/{}/logs", run["id"].as_str().unwrap())).json(200);
        let lines = logs["lines"].as_array().unwrap();
        assert_eq!(lines.len(), (0..2000).step_by(97).count());
        for line in lines {
            assert_eq!(line["text"], line["items"][0].to_string(), "{line}");
        }
    });
}

#[test]
fn a_small_array_reaches_a_rust_function_as_its_bytes() {
    let yaml = "functions:
  make: {handler: main.make}
  f: {command: [./function], protocol: native}
  read: {handler: main.read}
steps:
  - {call: make}
  - {call: f, with: {one: '${ make }', two: '${ make }'}}
  - {call: read, with: '${ f }'}";
    let python = "
import numpy
def make(): return numpy.arange(3, dtype='u1')
def read(one: bytes, two: bytes): return list(one + two)
";
    if has_modules("numpy") {
        let user = User::new();
        user.workflow("job", yaml, python);
        user.program("job/function", std::fs::read(built("examples/native")).unwrap());
        assert_eq!(user.levada("run job").json(), json!([0, 1, 2, 0, 1, 2]));
    }
}

#[test]
fn a_program_with_no_abilities_gets_each_quick_call_once_by_its_socket() {
    let yaml = "functions: {f: {command: [python3, main.py], protocol: native, max_instances: 1}}
steps: [{foreach: '${ lists.range(2000) }', as: n, steps: [{call: f, with: {n: '${ n }'}}]}]";
    let python = "
import itertools, json, os, socket, struct
agent = socket.socket(socket.AF_UNIX)
agent.connect(os.environ['LEVADA_SOCKET'])
def receive(wanted):
    length, kind = struct.unpack('<IB', agent.recv(5, socket.MSG_WAITALL))
    assert kind == wanted
    return agent.recv(length, socket.MSG_WAITALL)
def send(kind, body): agent.sendall(struct.pack('<IB', len(body), kind) + body)
receive(1)
send(16, b'')
for calls in itertools.count(1):
    call = receive(4)
    arguments = json.loads(call[28 + struct.unpack_from('<I', call)[0]:])
    text = json.dumps([arguments['n'], calls]).encode()
    send(18, struct.pack('<IIiIIQ', 0, 1, 0, 0, 0, len(text)) + text)
";
    let user = User::new();
    user.workflow("job", yaml, python);
    let pairs: Vec<(u32, u32)> = serde_json::from_value(user.levada("run job").json()).unwrap();
    let (numbers, mut counts): (Vec<_>, Vec<_>) = pairs.into_iter().unzip();
    counts.sort();
    assert!(numbers.into_iter().eq(0..2000) && counts.into_iter().eq(1..=2000));
}
