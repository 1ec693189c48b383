//! Clients that have no token, and take up room.

use std::io::{Read, Write};
use std::net::TcpStream;

use serde_json::json;

use super::pid_of;
use crate::harness::{Api, TOKEN, User, eventually};

const OPEN_FILES: usize = 200;

fn connect(api: &Api) -> TcpStream {
    TcpStream::connect(api.url.trim_start_matches("http://")).unwrap()
}

fn status(mut stream: &TcpStream) -> String {
    let mut line = [0; 12];
    stream.read_exact(&mut line).unwrap();
    String::from_utf8_lossy(&line[9..]).into_owned()
}

#[test]
fn connections_cannot_take_the_descriptors_that_runs_need() {
    let user = User::new();
    let python = "import os\ndef f(die): return os._exit(1) if die else 'fine'";
    let yaml = "functions: {f: {handler: main.f}}\nsteps: [{call: f, with: {die: '${ input }'}}]";
    user.workflow("app", yaml, python);
    let script = format!("ulimit -n {OPEN_FILES} && exec \"$0\" dev --listen 127.0.0.1:0 app");
    let mut shell = user.command("sh");
    shell.args(["-c", &script, env!("CARGO_BIN_EXE_levada")]).env("LEVADA_TOKEN", TOKEN);
    let mut dev = user.spawn(&mut shell);
    let api = Api::new(dev.wait_for("Ready at ").split(';').next().unwrap(), TOKEN);
    // This connection is kept, and the next run needs a new instance.
    assert_eq!(api.error("app", &json!(true))["kind"], "crashed");

    // Fewer than the kernel queues, so that no `connect` waits.
    let mut crowd: Vec<_> = (0..OPEN_FILES / 4 + 100).map(|_| connect(&api)).collect();
    for mut stream in &crowd {
        stream.write_all(b"GET /healthz HTTP/1.1\r\n\r\n").unwrap();
    }
    let (admitted, waiting) = crowd.split_at(OPEN_FILES / 4 - 1);
    assert!(admitted.iter().all(|stream| status(stream) == "200"));
    assert_eq!(api.output("app", &json!(false)), "fine");
    let descriptors = format!("/proc/{}/fd", pid_of(&user, "local-agent"));
    assert!(std::fs::read_dir(descriptors).unwrap().count() < OPEN_FILES);
    let last = waiting.last().unwrap();
    last.set_nonblocking(true).unwrap();
    assert_eq!(last.peek(&mut [0]).unwrap_err().kind(), std::io::ErrorKind::WouldBlock);

    let last = crowd.pop().unwrap();
    drop(crowd);
    eventually("its turn", || last.peek(&mut [0]).ok());
    assert_eq!(status(&last), "200");
}

#[test]
fn a_large_head_is_refused() {
    let user = User::new();
    user.workflow("app", "steps: []", "");
    let (_dev, api) = user.dev("app");
    for (kib, expected) in [(31, "200"), (33, "431")] {
        let mut stream = connect(&api);
        let head = format!("GET /healthz HTTP/1.1\r\nfiller: {}\r\n\r\n", "x".repeat(kib << 10));
        stream.write_all(head.as_bytes()).unwrap();
        assert_eq!(status(&stream), expected);
    }
}
