use std::io::{Read, Write};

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

        // No other process may take its calls.
        let mut stranger = std::net::TcpStream::connect(
            api.output("python", &json!({"how": "address"})).as_str().unwrap(),
        )
        .unwrap();
        _ = stranger
            .write_all(b"GET /2018-06-01/runtime/invocation/next HTTP/1.1\r\nHost: x\r\n\r\n");
        assert_eq!(stranger.read(&mut [0]).unwrap_or(0), 0);
    });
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
