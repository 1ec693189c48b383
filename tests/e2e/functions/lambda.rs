use std::io::{Read, Write};

use base64::prelude::{BASE64_STANDARD, Engine};
use levada_rig::Containerd;
use serde_json::json;

use crate::harness::{Api, Finish, User, assert_says, built, in_both_runtimes};

const HANDLER: &str = r#"
import os, time

def handler(event, context):
    if event.get("how") == "fail":
        raise KeyError("é")
    if event.get("how") == "exit":
        os._exit(3)
    if event.get("how") == "hang":
        time.sleep(600)
    if event.get("how") == "address":
        return os.environ["AWS_LAMBDA_RUNTIME_API"]
    if event.get("how") == "nan":
        return {"mean": float("nan")}
    if event.get("how") == "bytes":
        return b"{not json"
    left = context.get_remaining_time_in_millis()
    return {"event": event, "id": context.aws_request_id, "name": context.function_name, "left": left}
"#;

fn workflow(settings: &str) -> String {
    format!(
        "functions: {{f: {{protocol: lambda, timeout: 5s, {settings}}}}}\nsteps: [{{call: f, with: '${{ input }}'}}]"
    )
}

fn check(user: &User, api: &Api, workflow: &str) {
    let run = api.run(workflow, &json!({"é": [1.5, null]}));
    let (output, id) = (&run["output"], format!("{}.f", run["id"].as_str().unwrap()));
    assert_eq!(
        [&output["event"], &output["id"], &output["name"]],
        [&json!({"é": [1.5, null]}), &json!(id), &json!("f")],
        "{run}"
    );
    assert!((1..=5000).contains(&output["left"].as_u64().unwrap()), "{run}");
    let error = api.error(workflow, &json!({"how": "fail"}));
    assert_eq!(
        ["kind", "type", "message"].map(|key| &error[key]),
        ["exception", "KeyError", "'é'"]
    );
    assert_says(
        api.error(workflow, &json!({"how": "exit"}))["message"].as_str().unwrap(),
        &["exited with status 3"],
    );
    assert_eq!(api.error(workflow, &json!({"how": "hang"}))["kind"], "timeout");
    user.write("bytes", [0xff, 0, 1]);
    assert_eq!(
        user.levada(&format!("invoke {workflow} --file data=bytes")).json()["event"],
        json!({"data": "/wAB"})
    );
}

#[test]
fn handlers_on_the_runtimes_of_aws_run_unchanged() {
    in_both_runtimes(|user, runtime| {
        user.workflow(
            "python",
            &workflow("command: [python3, -m, awslambdaric, main.handler]"),
            HANDLER,
        );
        user.workflow(
            "broken",
            &workflow("command: [python3, -m, awslambdaric, main.handler]"),
            "import nothing_here",
        );
        ["python", "broken"].iter().for_each(|name| {
            user.write(&format!("{name}/requirements.txt"), "awslambdaric==4.2.3\n")
        });
        user.workflow("rust", &workflow("command: [./bootstrap]"), "");
        user.program("rust/bootstrap", std::fs::read(built("examples/lambda")).unwrap());
        let (_dev, api) = user.dev(&format!("python broken rust --runtime {runtime}"));
        check(user, &api, "python");
        check(user, &api, "rust");
        assert_says(
            api.error("python", &json!({"how": "fail"}))["trace"].as_str().unwrap(),
            &["raise KeyError"],
        );
        assert_says(
            api.error("broken", &json!({}))["message"].as_str().unwrap(),
            &["cannot load", "nothing_here"],
        );
        assert_says(
            api.error("python", &json!({"how": "nan"}))["message"].as_str().unwrap(),
            &["not valid JSON", "column 10"],
        );
        assert_eq!(api.output("python", &json!({"how": "bytes"}))["size"], 9);
        assert!(api.output("rust", &json!({"how": "stream"}))["size"].is_u64());
        let error = api.error("rust", &json!({"how": "break"}));
        assert_eq!([&error["type"], &error["message"]], ["Runtime.StreamError", "no more rows"]);

        // No other process may take its calls.
        let address = api.output("python", &json!({"how": "address"}));
        let stranger = std::net::TcpStream::connect(address.as_str().unwrap());
        assert_eq!(stranger.is_ok(), runtime == "process", "a container's port is its own");
        if let Ok(mut stranger) = stranger {
            _ = stranger
                .write_all(b"GET /2018-06-01/runtime/invocation/next HTTP/1.1\r\nHost: x\r\n\r\n");
            assert_eq!(stranger.read(&mut [0]).unwrap_or(0), 0);
        }
    });
}

/// A runtime that streams the event's `body`, with its `type` and its `trailers`.
const STREAMER: &str = r#"
import http.client, json, os

while True:
    api = http.client.HTTPConnection(os.environ["AWS_LAMBDA_RUNTIME_API"])
    api.request("GET", "/2018-06-01/runtime/invocation/next")
    call = api.getresponse()
    event, id = json.load(call), call.getheader("Lambda-Runtime-Aws-Request-Id")
    body = event["body"]
    api.putrequest("POST", f"/2018-06-01/runtime/invocation/{id}/response")
    api.putheader("Content-Type", event["type"])
    api.putheader("Transfer-Encoding", "chunked")
    api.endheaders(f"{len(body):x}\r\n{body}\r\n".encode() if body else None)
    if event["trailers"] is not None:
        api.send(f"0\r\n{event['trailers']}\r\n".encode())
        api.getresponse().read()
    api.close()
"#;

#[test]
fn a_response_that_fails_midway_or_is_not_the_json_it_claims_fails_the_call() {
    let user = User::new();
    user.workflow("stream", &workflow("command: [python3, main.py]"), STREAMER);
    let (_dev, api) = user.dev("stream");
    let (json, text) = ("application/json", "text/plain");
    let event =
        |kind, body, trailers: &str| json!({"type": kind, "body": body, "trailers": trailers});
    assert_eq!(api.output("stream", &event(json, "[1]", "Checksum: 1\r\n")), json!([1]));
    assert_eq!(api.output("stream", &event(json, "", "")), json!(null));
    assert_eq!(api.output("stream", &event(text, "[1", ""))["size"], 2);
    for kind in [json, "Application/JSON; charset=utf-8", "application/geo+json"] {
        let error = api.error("stream", &event(kind, "[1", ""));
        assert_says(error["message"].as_str().unwrap(), &["not valid JSON", "column 2"]);
    }

    let report =
        json!({"errorType": "Lost", "errorMessage": "no more rows", "stackTrace": ["at f"]});
    let class = "Lambda-Runtime-Function-Error-Type: Cut\r\n";
    let encoded = BASE64_STANDARD.encode(report.to_string());
    let both = format!("{class}Lambda-Runtime-Function-Error-Body: {encoded}\r\n");
    let error = api.error("stream", &event(json, "12", &both));
    assert_eq!(
        ["kind", "type", "message", "trace"].map(|key| &error[key]),
        ["exception", "Lost", "no more rows", "at f\n"]
    );
    let of_node = BASE64_STANDARD.encode(json!({"errorType": "E", "trace": ["at g"]}).to_string());
    let trailers = format!("{class}Lambda-Runtime-Function-Error-Body: {of_node}\r\n");
    assert_eq!(api.error("stream", &event(json, "12", &trailers))["trace"], "at g\n");
    assert_eq!(api.error("stream", &event(text, "half", class))["type"], "Cut");
    let error = api.error("stream", &json!({"type": text, "body": "half", "trailers": null}));
    assert_says(error["message"].as_str().unwrap(), &["cannot be read"]);
}

#[test]
fn an_image_runs_its_own_entrypoint() {
    let Some(containerd) = Containerd::start() else { return };
    let user = User::with(&containerd);
    user.workflow(
        "image",
        &workflow(&format!("image: '{}', files: {{/var/task: task}}", containerd.image())),
        "",
    );
    user.program("image/task/bootstrap", std::fs::read(built("examples/lambda")).unwrap());
    let (_dev, api) = user.dev("image --runtime containerd");
    check(&user, &api, "image");
    assert_says(&user.levada("run image").fails(1), &["needs `--runtime containerd`"]);
}
