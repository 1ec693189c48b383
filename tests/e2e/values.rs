use levada_rig::Containerd;
use serde_json::json;

use crate::harness::{Finish, User, eventually};

const LARGE_YAML: &str = "
defaults: {memory: 1Gi}
functions:
  make: {handler: main.make}
  check: {handler: main.check}
steps:
  - call: make
  - {call: check, with: {value: '${ make }'}}
";

const LARGE_PYTHON: &str = r#"
import random, zlib

def make():
    text = "añ😀\n\"" * 111_112
    data = random.randbytes(1_048_573) * 256 + bytes(768)
    return {"text": text, "data": data, "sums": [zlib.crc32(text.encode()), zlib.crc32(data)]}

def check(value):
    text, data = value["text"].encode(), value["data"]
    return [len(text), len(data), value["sums"] == [zlib.crc32(text), zlib.crc32(data)]]
"#;

fn large_values_pass(user: &User, runtime: &str) {
    user.workflow("large", LARGE_YAML, LARGE_PYTHON);
    for (nodes, path) in [(1, "path=\"memory\""), (2, "path=\"peer\"")] {
        let (_dev, api) = user.dev(&format!("large --nodes {nodes} --runtime {runtime}"));
        assert_eq!(api.output("large", &json!({})), json!([1_000_008, 256 << 20, true]));
        assert!(api.total("edge_bytes_total", &["from=\"make\"", path]) > f64::from(256 << 20));
        eventually("their release", || (api.total("store_bytes", &[]) == 0.0).then_some(()));
    }
    eventually("the janitor", || user.left_nothing().then_some(()));
}

#[test]
fn large_values_pass_within_and_between_nodes_in_processes() {
    large_values_pass(&User::new(), "process");
}

#[test]
fn large_values_pass_within_and_between_nodes_in_containers() {
    let Some(containerd) = Containerd::start() else { return };
    large_values_pass(&User::with(&containerd), "containerd");
}

#[test]
fn a_value_arrives_as_it_was_returned() {
    let user = User::new();
    let yaml = "functions: {same: {handler: main.same}}
steps:
  - {id: a, call: same, with: {x: '${ input }'}}
  - {id: b, call: same, with: {x: '${ a }'}}
  - {id: c, call: same, with: {x: '${ b }'}}";
    user.workflow("relay", yaml, "def same(x): return x");
    let input = r#"{"z":18446744073709551615,"a":-9223372036854775808,"f":[0.1,1.0,1e-7,-0.0],"é😀":"\u0000${ input }","$blob":{"$blob":"0","size":1},"":[[],{},null,""]}"#;
    let (stdout, _) = user.levada("run relay --nodes 3 --input").arg(input).ends_with(0);
    assert_eq!(stdout.trim_end(), input);
}

#[test]
fn a_value_is_released_after_its_last_reader_and_not_at_the_end_of_the_run() {
    let user = User::new();
    let python = "
import os, time
def make(): return bytes(1 << 20)
def size(data: memoryview):
    return len(data)
def hold():
    print('holding')
    while not os.path.exists('../go'): time.sleep(0.01)
";
    let yaml = "functions: {make: {handler: main.make}, size: {handler: main.size}, hold: {handler: main.hold}}
steps:
  - call: make
  - {id: sizes, foreach: [1, 2], as: n, steps: [{call: size, with: {data: '${ make }'}}]}
  - call: hold
output: ${ sizes }";
    user.workflow("early", yaml, python);
    let (mut dev, api) = user.dev("early --nodes 3");
    let run = api.post("/v1/workflows/early/runs", &json!({})).json(202);
    dev.wait_for("[hold] holding");
    eventually("its release", || (api.total("store_bytes", &[]) == 0.0).then_some(()));
    user.write("go", "");
    let run = api.get(&format!("/v1/runs/{}?wait=true", run["id"].as_str().unwrap())).json(200);
    assert_eq!(run["output"], json!([1 << 20, 1 << 20]));
}

#[test]
fn a_view_that_a_function_keeps_never_changes() {
    let user = User::new();
    let python = "
import levada
kept = []
def make(byte):
    for old in kept: old[:] = bytes(len(old))
    data = levada.buffer(1 << 20)
    data[:] = bytes([byte]) * len(data)
    if byte % 2: kept.append(data[:100])
    return data
def keep(data: memoryview):
    kept.append(data[:100])
    return [view[0] for view in kept]
";
    let yaml = "functions: {make: {handler: main.make, max_instances: 1}, keep: {handler: main.keep, max_instances: 1}}
steps:
  - {call: make, with: {byte: '${ input }'}}
  - {call: keep, with: {data: '${ make }'}}";
    user.workflow("keeper", yaml, python);
    let (_dev, api) = user.dev("keeper");
    for byte in 1..=8 {
        assert_eq!(api.output("keeper", &json!(byte)), (1..=byte).collect::<serde_json::Value>());
    }
}

#[test]
fn files_go_in_and_come_out() {
    let user = User::new();
    let python = "
from pathlib import Path
def shout(path: Path): return path.read_bytes().upper()
";
    let yaml = "functions: {shout: {handler: main.shout}}
steps:
  - id: loud
    foreach: ${ input.texts }
    as: text
    steps:
      - {call: shout, with: {path: '${ text.data }'}}
      - value: {name: '${ text.name }', data: '${ shout }'}
output: {loud: '${ loud }', one: '${ input.one }', none: '${ input.none }', n: '${ input.n }'}";
    user.workflow("files", yaml, python);
    let long = "long ".repeat(100_000);
    let texts = [("a \"b\"; é%22.txt", "quoted"), ("empty", ""), ("sub/long", &long)];
    texts.iter().for_each(|(name, text)| user.write(&format!("in/{name}"), text));
    user.write("in/.hidden", "no");
    user.write("input.json", "\u{feff}{\r\n\"n\": 1\r\n}");
    std::fs::create_dir(user.path("none")).unwrap();
    let files = "--file texts=in --file one=in/sub/long --file none=none";
    let output =
        user.levada(&format!("run files --nodes 2 --input @input.json {files} --save out")).json();

    let names: Vec<_> =
        output["loud"].as_array().unwrap().iter().map(|file| &file["name"]).collect();
    assert_eq!(names, texts.map(|text| text.0));
    assert_eq!((&output["none"], &output["n"]), (&json!([]), &json!(1)));
    let saved = |name: &str| std::fs::read_to_string(user.path("out").join(name)).unwrap();
    texts
        .iter()
        .for_each(|(name, text)| assert_eq!(saved(&format!("loud/{name}")), text.to_uppercase()));
    assert_eq!(saved("one"), long);
}

#[test]
fn the_agent_works_where_io_uring_is_forbidden() {
    use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};
    const IO_URING_SETUP: i64 = 425;
    let refuse = SeccompAction::Errno(rustix::io::Errno::PERM.raw_os_error() as u32);
    let architecture = std::env::consts::ARCH.try_into().unwrap();
    let filter = SeccompFilter::new(
        [(IO_URING_SETUP, vec![])].into(),
        SeccompAction::Allow,
        refuse,
        architecture,
    );
    let filter: BpfProgram = filter.unwrap().try_into().unwrap();
    // A filter binds its thread, and the processes that the thread starts.
    let confined = std::thread::spawn(move || {
        seccompiler::apply_filter(&filter).unwrap();
        let user = User::new();
        user.workflow("large", LARGE_YAML, &LARGE_PYTHON.replace("* 256", "* 2"));
        let (_dev, api) = user.dev("large --nodes 2");
        assert_eq!(api.output("large", &json!({}))[2], true);
        assert_eq!(api.total("io_uring", &[]), 0.0);
    });
    confined.join().unwrap();
}

#[test]
fn bytes_that_stand_in_many_places_are_moved_and_kept_once() {
    let user = User::new();
    let python = "def make(): return bytes(20 << 20)\ndef size(all: list[memoryview]): return sum(map(len, all))";
    let yaml = "functions: {make: {handler: main.make}, size: {handler: main.size}}
steps:
  - call: make
  - {id: all, value: '${ input.map(n, make) }'}
  - {call: size, with: {all: '${ all }'}}
output: ['${ size }', '${ all }']";
    user.workflow("many", yaml, python);
    let (_dev, api) = user.dev("many --nodes 2");
    assert_eq!(api.output("many", &(0..100).collect())[0], 2000 << 20);
    for agent in user.pids_of("local-agent") {
        assert!(crate::harness::status_kib(agent, "VmHWM") < 500 << 10);
    }
}

#[test]
fn a_buffer_holds_nothing_of_an_earlier_run() {
    let user = User::new();
    let python = "
import levada

def f(size, keep):
    data = levada.buffer(size)
    assert bytes(data).count(0) == size
    data[:] = b'x' * size
    return data[:keep]
";
    let yaml = "functions: {f: {handler: main.f, max_instances: 1}}
steps: [{call: f, with: {size: '${ input[0] }', keep: '${ input[1] }'}}]
output: ${ size(f) }";
    user.workflow("app", yaml, python);
    let (_dev, api) = user.dev("app");
    for size in [70_000, 130_000, 100_000, 5 << 20, 8 << 20, 6 << 20] {
        for keep in [size, size, 10, size / 2, size] {
            assert_eq!(api.output("app", &json!([size, keep])), keep);
        }
    }
}
