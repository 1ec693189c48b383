use std::io::{Read, Write};

use serde_json::json;

use crate::harness::{Api, Daemon, Finish, TOKEN, User, assert_says, eventually};

fn serve(user: &User) -> (Daemon, Api) {
    let python = "
import os, time
def act(x):
    if x == 'raise': raise ValueError('no')
    while x == 'hold' and not os.path.exists('../go'): time.sleep(0.01)
    return {'a/b': [b'bytes'], 'fake': {'$blob': '0', 'size': 5}} if x == 'blobs' else x
";
    let yaml =
        "functions: {act: {handler: main.act}}\nsteps: [{call: act, with: {x: '${ input }'}}]";
    user.workflow("echo", yaml, python);
    user.workflow("brief", &format!("timeout: 100ms\n{yaml}"), python);
    user.dev("echo brief")
}

#[test]
fn only_the_health_routes_are_open() {
    let user = User::new();
    let (_dev, api) = serve(&user);
    for stranger in [Api::new(&api.url, ""), Api::new(&api.url, "wrong")] {
        assert_eq!(["/healthz", "/readyz"].map(|path| stranger.get(path).status), [200; 2]);
        for path in
            ["/metrics", "/v1/runs/0-0-0", "/v1/nodes", "/v1/workflows/echo/runs", "/nowhere"]
        {
            assert_eq!(stranger.get(path).json(401)["status"], 401, "{path}");
        }
        let refusal = stranger.post("/v1/workflows/unknown/invoke", &json!({}));
        assert_eq!(refusal.status, 401);
        assert_eq!(refusal.headers["content-type"], "application/problem+json");
    }
}

#[test]
fn a_run_can_be_started_and_then_waited_for() {
    let user = User::new();
    let (_dev, api) = serve(&user);
    let run = api.post("/v1/workflows/echo/runs?wait=50ms", &json!("hold")).json(202);
    assert_eq!((&run["status"], &run["ended_at"]), (&json!("running"), &json!(null)));
    let path = format!("/v1/runs/{}", run["id"].as_str().unwrap());
    assert_eq!(api.get(&path).json(200), run);
    user.write("go", "");
    let run = api.get(&format!("{path}?wait=true")).json(200);
    let keys = "id workflow version key parent status output blobs error created_at ended_at \
        redrives duration_seconds waiting_for";
    assert!(run.as_object().unwrap().keys().eq(keys.split(' ')), "{run}");
    assert_eq!((&run["status"], &run["output"]), (&json!("succeeded"), &json!("hold")));
    assert_eq!(api.metric("runs_total", &["\"echo\"", "\"succeeded\""]), 1.0);
}

#[test]
fn hanging_up_does_not_cancel() {
    let user = User::new();
    let (_dev, api) = serve(&user);
    let mut stream = raw_post(&api, "/v1/workflows/echo/invoke", 6);
    stream.write_all(b"\"hold\"").unwrap();
    eventually("the run", || (api.metric("active_runs", &[]) == 1.0).then_some(()));
    drop(stream);
    user.write("go", "");
    eventually("its end", || (api.metric("runs_total", &["succeeded"]) == 1.0).then_some(()));
}

#[test]
fn invoke_answers_with_the_bare_output() {
    let user = User::new();
    let (_dev, api) = serve(&user);
    let invoke = |media_type, body| api.send("POST", "/v1/workflows/echo/invoke", media_type, body);
    assert_eq!(invoke("application/x-www-form-urlencoded", b"[1]").json(200), json!([1]));
    assert_eq!(invoke("application/json", b"").json(200), json!({}));
    let bytes: Vec<u8> = (0..=255).cycle().take(3 << 20).collect();
    let raw = invoke("application/octet-stream", &bytes);
    assert!(raw.body == bytes && raw.headers["content-type"] == "application/octet-stream");

    let failed = invoke("application/json", b"\"raise\"");
    assert_eq!(failed.json(500)["error"]["type"], "ValueError");
    let id = failed.headers["levada-run"].to_str().unwrap();
    assert_eq!(api.get(&format!("/v1/runs/{id}")).json(200)["status"], "failed");
    assert_eq!(api.post("/v1/workflows/brief/invoke", &json!("hold")).status, 504);
}

#[test]
fn blobs_are_told_from_maps_that_look_like_them() {
    let user = User::new();
    let (_dev, api) = serve(&user);
    let run = api.run("echo", &json!("blobs"));
    assert_eq!(run["blobs"], json!(["/a~1b/0"]));
    let blob = run["output"]["a/b"][0]["$blob"].as_str().unwrap();
    let blobs = format!("/v1/runs/{}/blobs", run["id"].as_str().unwrap());
    assert_eq!(api.get(&format!("{blobs}/{blob}")).body, b"bytes");
    assert_eq!(api.get(&format!("{blobs}/1")).status, 404);
}

#[test]
fn bad_requests_get_problems_that_name_the_cause() {
    let user = User::new();
    let (_dev, api) = serve(&user);
    let (runs, deep) = ("/v1/workflows/echo/runs", "[".repeat(100_000));
    for (method, path, media_type, body, status, cause) in [
        ("POST", runs, "application/json", "{\"a\":\n}", 400, "line 2 column 1"),
        ("POST", runs, "application/json", &deep, 400, "nest at most"),
        ("POST", runs, "application/json", "18446744073709551616", 400, "64 bits"),
        ("POST", runs, "multipart/form-data", "", 400, "boundary"),
        ("POST", &format!("{runs}?wait=soon"), "application/json", "", 400, "`wait`"),
        ("POST", "/v1/workflows/other/runs", "application/json", "", 404, "`other`"),
        ("GET", "/v1/runs/0-0-0", "", "", 404, "no run"),
        ("GET", "/v1/runs/%ff", "", "", 400, "UTF-8"),
        ("GET", runs, "", "", 405, "method"),
    ] {
        let problem = api.send(method, path, media_type, body.as_bytes()).json(status);
        assert_says(problem["detail"].as_str().unwrap(), &[cause]);
    }
    let mut answer = [0; 12];
    raw_post(&api, runs, 1 << 40).read_exact(&mut answer).unwrap();
    assert_eq!(&answer, b"HTTP/1.1 413");
}

/// Sends only the head.
fn raw_post(api: &Api, path: &str, length: u64) -> std::net::TcpStream {
    let mut stream = std::net::TcpStream::connect(api.url.trim_start_matches("http://")).unwrap();
    let headers =
        format!("host: test\r\nauthorization: Bearer {TOKEN}\r\ncontent-length: {length}");
    write!(stream, "POST {path} HTTP/1.1\r\n{headers}\r\n\r\n").unwrap();
    stream
}

#[test]
fn an_input_in_utf_16_is_refused_by_that_name() {
    let user = User::new();
    let (_dev, api) = serve(&user);
    for text in ["\u{feff}{\"name\": \"Zoë\"}\r\n", "{}"] {
        for order in [u16::to_le_bytes, u16::to_be_bytes] {
            let bytes = Vec::from_iter(text.encode_utf16().flat_map(order));
            let refusal = api.send("POST", "/v1/workflows/echo/runs", "application/json", &bytes);
            assert_eq!(
                refusal.json(400)["detail"],
                "bad input: it is UTF-16 text; save it as UTF-8"
            );
            user.write("input.json", bytes);
            let said = user.levada("invoke echo --input @input.json").fails(2);
            assert_says(&said, &["input.json: it is UTF-16 text; save it as UTF-8"]);
        }
    }
}

#[test]
fn a_webhook_passes_on_its_query() {
    let user = User::new();
    user.workflow("hooked", "concurrency: {limit: 1}\nsteps: [{value: '${ input.query }'}]", "");
    let (_dev, api) = user.dev("hooked --nodes 2");
    let (token, _) = user.levada("token create --role hook --workflow hooked").ends_with(0);
    for (query, expected) in [
        ("", json!({})),
        ("?who=Zo%C3%AB+B&flag&sum=1%2B1=2", json!({"who": "Zoë B", "flag": "", "sum": "1+1=2"})),
        ("?tag=b&wait=true&tag=a", json!({"tag": "b,a", "wait": "true"})),
        (
            "?share=100%&code=%zz&latin=%E9",
            json!({"share": "100%", "code": "%zz", "latin": "\u{fffd}"}),
        ),
    ] {
        let path = format!("/v1/hooks/{}{query}", token.trim());
        // One of the two passes the request on to the other, which keeps the queue.
        for agent in api.agents() {
            let run = Api::new(&agent.url, "").post(&path, &json!({})).json(202);
            let run = api.get(&format!("/v1/runs/{}?wait=true", run["id"].as_str().unwrap()));
            assert_eq!(run.json(200)["output"], expected, "{query}");
        }
    }
}
