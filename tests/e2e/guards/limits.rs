//! Each limit refuses before the daemon has spent much memory on it.

use std::io::{Read, Write};

use serde_json::json;

use super::{MemoryCap, Tar, pid_of};
use crate::harness::{Cluster, Finish, TOKEN, User, assert_says};

fn nest(open: &str, core: &str, close: &str, depth: usize) -> String {
    format!("{}{core}{}", open.repeat(depth), close.repeat(depth))
}

fn assert_uploads_refused(mib: usize, tars: impl IntoIterator<Item = (Vec<u8>, &'static str)>) {
    let cluster = Cluster::start(0, "", "");
    let cap = MemoryCap::above_peak(pid_of(&cluster.user, "controller --data-dir"), mib);
    for (tar, why) in tars {
        let refusal = cluster.api().send("PUT", "/v1/workflows/app", "application/x-tar", &tar);
        assert_says(refusal.json(400)["detail"].as_str().unwrap(), &[why]);
        cap.assert_held(why);
    }
}

#[test]
fn yaml_is_limited_in_size_depth_and_aliases() {
    let aliases = |first: &str, each: &str| {
        let item = |n: usize| format!("\n- &a{} {}", n + 1, each.replace('*', &format!("*a{n}")));
        format!("\n- &a0 {first}{}", (0..60).map(item).collect::<String>())
    };
    let outputs = [
        ("x".repeat(9 << 20), "limit of 8 MiB"),
        (nest("[", "", "]", 1_000_000), "at most 90 deep"),
        (aliases("1", "[[[*]]]"), "at most 90 deep"),
        (aliases("1", "[*, *, *]"), "500000 values"),
        (aliases("{a: 1}", "{<<: [*, *, *]}"), "500000 values"),
        (aliases(&"x".repeat(1 << 20), "[*]"), "16 MiB of text"),
        (format!("${{ {} }}", nest("(", "1", ")", 5000)), "at most 100 deep"),
        (format!("${{ [{}] }}", "1,".repeat(100_000)), "at most 16 KiB"),
    ];
    let tar = |output| Tar::with(&format!("steps: []\noutput: {output}")).bytes();
    assert_uploads_refused(384, outputs.map(|(output, why)| (tar(output), why)));
}

#[test]
fn an_upload_is_limited_in_bytes_files_and_folders() {
    let app = || Tar::with("steps: []");
    let files = (0..50_000).fold(app(), |tar, n| tar.file(&n.to_string(), ""));
    let folders = (0..1000).fold(app(), |tar, n| tar.file(&format!("{n}{}", "/d".repeat(99)), ""));
    let mut claims_a_tebibyte = tar::Header::new_gnu();
    claims_a_tebibyte.set_path("large").unwrap();
    claims_a_tebibyte.set_mode(0o644);
    claims_a_tebibyte.set_size(1 << 40);
    claims_a_tebibyte.set_cksum();
    let tars = [claims_a_tebibyte.as_bytes().to_vec(), folders.bytes(), files.bytes()];
    assert_uploads_refused(192, tars.map(|tar| (tar, "50000 files, as many folders, and 256 MiB")));

    let user = User::new();
    user.workflow("app", "steps: []", "");
    std::fs::File::create(user.path("app/sparse")).unwrap().set_len(1 << 36).unwrap();
    let mut deploy = user.levada("deploy app --url http://127.0.0.1:0");
    assert_says(&deploy.env("LEVADA_TOKEN", TOKEN).fails(2), &["sparse", "256 MiB"]);
}

#[test]
fn input_is_limited_in_size_depth_and_items() {
    let user = User::new();
    user.workflow("app", "steps: []", "");
    let (_dev, api) = user.dev("app");
    let cap = MemoryCap::above_peak(pid_of(&user, "local-agent"), 160);
    let path = "/v1/workflows/app/runs";
    for (media_type, length) in [("json", (64 << 20) + 1), ("octet-stream", (1 << 30) + 1)] {
        let mut stream = std::net::TcpStream::connect(&api.url["http://".len()..]).unwrap();
        let headers = format!("content-type: application/{media_type}\r\ncontent-length: {length}");
        let head = format!("POST {path} HTTP/1.1\r\nauthorization: Bearer {TOKEN}\r\n{headers}");
        write!(stream, "{head}\r\n\r\n").unwrap();
        let mut answer = [0; 12];
        stream.read_exact(&mut answer).unwrap();
        assert_eq!(&answer, b"HTTP/1.1 413");
    }
    let file = "--b\r\ncontent-disposition: form-data; name=\"f[]\"\r\n\r\n\r\n";
    for (media_type, body, status, why) in [
        ("application/json", "[".repeat(1 << 20), 400, "at most 100 deep"),
        ("application/json", format!("[{}0]", "[],".repeat(10_000_000)), 400, "10000000 items"),
        ("multipart/form-data; boundary=b", file.repeat(100_002) + "--b--", 413, "100000 files"),
    ] {
        let refusal = api.send("POST", path, media_type, body.as_bytes()).json(status);
        assert_says(refusal["detail"].as_str().unwrap(), &[why]);
        cap.assert_held(why);
    }
}

#[test]
fn expressions_are_limited_in_cost_and_in_what_they_make() {
    let doubled = format!("[1]{}", ".map(x, [x, x])".repeat(40));
    let costly = [
        ("lists.range(1000000000)", "too many operations"),
        ("lists.range(10000).map(x, lists.range(10000))", "too many operations"),
        ("input.replace('', input).replace('', input)", "too many operations"),
        ("input.matches('(x{1000}){1000}' + string(size(input)))", "pattern"),
        (&doubled, "1024 MiB of JSON"),
    ];
    let user = User::new();
    let names = (0..costly.len()).map(|n| format!("w{n}")).collect::<Vec<_>>();
    for (name, (code, _)) in names.iter().zip(costly) {
        user.workflow(name, &format!("steps: []\noutput: |-\n  ${{ {code} }}"), "");
    }
    let (_dev, api) = user.dev(&names.join(" "));
    let cap = MemoryCap::above_peak(pid_of(&user, "local-agent"), 512);
    for (name, (code, why)) in names.iter().zip(costly) {
        let error = api.error(name, &json!("x".repeat(5000)));
        assert_says(error["message"].as_str().unwrap(), &[why]);
        cap.assert_held(code);
    }
}

#[test]
fn a_result_is_limited_in_depth_items_and_pieces() {
    let python = "
import functools
def f(what):
    if what == 'deep': return functools.reduce(lambda inner, _: [inner], range(200), 0)
    if what == 'items': return [[]] * 10_000_001
    if what == 'paths': return {'k' * 100_000: [b''] * 10_000}
    if what == 'pieces': return [b''] * ((1 << 20) + 1)
";
    let user = User::new();
    let yaml = "functions: {f: {handler: main.f, memory: 2Gi}}
steps: [{call: f, with: {what: '${ input }'}}]";
    user.workflow("app", yaml, python);
    let (_dev, api) = user.dev("app");
    let cap = MemoryCap::above_peak(pid_of(&user, "local-agent"), 192);
    for (what, why) in [
        ("deep", "100"),
        ("paths", "64 MiB in all"),
        ("items", "10000000 items"),
        ("pieces", "1048576 pieces"),
    ] {
        assert_says(api.error("app", &json!(what))["message"].as_str().unwrap(), &[why]);
        cap.assert_held(what);
    }
}

#[test]
fn a_long_foreach_keeps_few_items_under_way() {
    let user = User::new();
    let yaml = "
functions: {f: {handler: main.f, max_instances: 1}}
steps:
  - foreach: ${ lists.range(1000) }
    as: outer
    steps:
      - foreach: ${ lists.range(1000) }
        as: inner
        steps: [{call: f}]
";
    user.workflow("app", yaml, "def f(): raise ValueError('enough')");
    let (_dev, api) = user.dev("app");
    let cap = MemoryCap::above_peak(pid_of(&user, "local-agent"), 128);
    assert_eq!(api.error("app", &json!({}))["type"], "ValueError");
    cap.assert_held("a million items");
}

#[test]
fn a_flood_of_printing_is_dropped_and_fails_nothing() {
    let user = User::new();
    let python = "
import os
def f():
    for _ in range(512): os.write(1, b'x' * (1 << 20))
    return 'done'
";
    user.workflow("app", "functions: {f: {handler: main.f}}\nsteps: [{call: f}]", python);
    let began = std::time::Instant::now();
    let (dev, api) = user.dev("app");
    let cap = MemoryCap::above_peak(pid_of(&user, "local-agent"), 64);
    assert_eq!(api.output("app", &json!({})), "done");
    cap.assert_held("the flood");
    let log = dev.log();
    assert!(log.contains("[f] (it prints too much, so lines are dropped)"));
    assert!(log.len() as u64 >> 20 <= 33 + began.elapsed().as_secs(), "{} bytes", log.len());
}
