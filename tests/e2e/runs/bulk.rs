//! Selecting runs by time, and cancelling or redriving many at once.

use serde_json::{Value, json};

use super::{PYTHON, chain, ended, names_called, remove, start};
use crate::harness::{Api, Cluster, Finish, assert_says, eventually};

fn column(page: &Value, field: &str) -> Value {
    page["runs"].as_array().unwrap().iter().map(|run| run[field].clone()).collect()
}

fn statuses(api: &Api, query: &str) -> Value {
    column(&api.get(&format!("/v1/runs?{query}")).json(200), "status")
}

/// Runs a test on two agents without a database, and then with one.
fn with_and_without_database(test: impl Fn(Cluster)) {
    test(Cluster::start(2, "", ""));
    if let Some((_postgres, cluster)) = Cluster::with_database(2, "") {
        test(cluster);
    }
}

#[test]
fn runs_are_listed_by_time_and_redriven_by_filters() {
    with_and_without_database(|cluster| {
        cluster.deploy("app", &chain(""), PYTHON);
        cluster.deploy("volatile", &chain("durability: none"), PYTHON);
        cluster.user.write("fail-b", "");
        let runs = Vec::from_iter((0..6).map(|n| cluster.agent(n % 2).run("app", &json!(n))));
        let (api, ids) = (cluster.agent(1), |of: &[usize]| {
            Value::from_iter(of.iter().map(|n| runs[*n]["id"].clone()))
        });
        let [since, until] = [1, 5].map(|n| runs[n]["created_at"].as_str().unwrap());
        let range = format!("--since {since} --until {until}");
        let page = cluster.levada(&format!("runs --json --limit 2 {range}")).json();
        let next = page["next"].as_str().unwrap();
        let rest = cluster.levada(&format!("runs --json --limit 2 {range} --cursor {next}")).json();
        assert_eq!([column(&page, "id"), column(&rest, "id")], [ids(&[4, 3]), ids(&[2, 1])]);
        assert_eq!(rest["next"], Value::Null);
        assert_eq!(
            [statuses(&api, "since=1h"), statuses(&api, "until=1h")],
            [json!(vec!["failed"; 6]), json!([])]
        );
        for query in ["since=12", "until=noon", "since=1h&until=2h"] {
            api.get(&format!("/v1/runs?{query}")).json(400);
        }

        // The guard lets one of two equal requests through, although the run has failed again.
        let guarded =
            format!("/v1/runs/{}/redrive?redrives=0&wait=true", runs[0]["id"].as_str().unwrap());
        assert_eq!(api.post(&guarded, &json!({})).json(200)["status"], "failed");
        assert_says(&api.post(&guarded, &json!({})).json(409).to_string(), &["redriven 1 time"]);
        let shown = cluster.levada(&format!("redrive --dry-run --json {range}")).json();
        assert_eq!(
            [column(&shown, "id"), column(&shown, "outcome")],
            [ids(&[4, 3, 2, 1]), json!(vec!["selected"; 4])]
        );
        assert_eq!(
            column(&api.post("/v1/runs/redrive", &shown).json(200), "outcome"),
            json!(vec!["redriven"; 4])
        );
        runs.iter().for_each(|run| _ = ended(&api, run["id"].as_str().unwrap()));
        assert_eq!(
            column(&api.post("/v1/runs/redrive", &shown).json(200), "outcome"),
            json!(vec!["refused"; 4])
        );

        api.run("volatile", &json!(0));
        remove(&cluster.user, "fail-b");
        let (table, error) = cluster.levada(&format!("redrive --since {since} --yes")).ends_with(1);
        assert_says(
            &(table + &error),
            &["refused", "its durability is `none`", "1 of 6 run(s) are not"],
        );
        let outputs = Value::from_iter(
            runs.iter().map(|run| ended(&api, run["id"].as_str().unwrap())["output"].take()),
        );
        assert_eq!(outputs, json!([null, 1, 2, 3, 4, 5]));
        assert_eq!(names_called(&cluster.user).matches('a').count(), 7);
        eventually("the audit log", || {
            (cluster.levada("audit").ends_with(0).0.matches("redrive").count() == 10).then_some(())
        });
    });
}

#[test]
fn children_are_left_to_their_parents_unless_the_filters_name_them() {
    with_and_without_database(|cluster| {
        cluster.deploy("child", "steps: [{wait: go}]", "");
        cluster.deploy(
            "parent",
            "steps: [{foreach: [1, 2], as: x, steps: [{workflow: child}]}]",
            "",
        );
        let api = cluster.agent(0);
        let wait_for_children = || {
            eventually("the children", || {
                (statuses(&api, "workflow=child&status=running") == json!(vec!["running"; 4]))
                    .then_some(())
            })
        };
        let parents = [0, 1].map(|agent| start(&cluster.agent(agent), "parent", &json!({})));
        wait_for_children();
        let report = cluster.levada("cancel --status running --yes --json").json();
        assert_eq!(
            (column(&report, "id"), &report["children"]),
            (json!([parents[1], parents[0]]), &json!(4))
        );
        assert_eq!(statuses(&api, ""), json!(vec!["cancelled"; 6]));

        assert_says(
            &cluster.levada("redrive --since 1h --yes").ends_with(0).1,
            &["No run to redrive"],
        );
        assert_says(
            &cluster.levada("redrive --status cancelled --yes").ends_with(0).1,
            &["4 child run(s)"],
        );
        wait_for_children();
        cluster.levada(&format!("cancel --parent {} --yes", parents[0])).ends_with(0);
        assert_eq!(ended(&api, &parents[0])["status"], "failed");
        assert_eq!(api.get(&format!("/v1/runs/{}", parents[1])).json(200)["status"], "running");
    });
}

#[test]
fn a_bulk_cancel_needs_a_filter_and_consent_and_names_a_node_that_does_not_answer() {
    let mut cluster = Cluster::start(2, "", "");
    for name in ["app", "other"] {
        cluster.deploy(name, "steps: [{wait: go}]", "");
    }
    let api = cluster.agent(0);
    let (first, other) = (start(&api, "app", &json!({})), start(&api, "other", &json!({})));
    for (command, cause) in [
        ("cancel --yes", "say what to cancel"),
        ("redrive --limit 5 --yes", "say what to redrive"),
        ("cancel --workflow app", "add --yes"),
        ("cancel --status failed --yes", "queued or running"),
        ("redrive --status running --yes", "failed or was cancelled"),
        ("cancel 0-1-1 --workflow app", "cannot be used with"),
        ("redrive --workflow app --save out --yes", "cannot be used with"),
    ] {
        assert_says(&cluster.levada(command).fails(2), &[cause]);
    }
    for query in ["", "limit=5", "flow=app", "workflow=app&limit=1001"] {
        api.post(&format!("/v1/runs/cancel?{query}"), &json!({})).json(400);
    }
    api.post("/v1/runs/cancel", &json!({"runs": [{"id": "../x"}]})).json(400);
    let (token, _) = cluster.levada("token create --role deploy --workflow app").ends_with(0);
    let team = Api::new(&api.url, token.trim());
    assert_eq!(
        column(&team.post("/v1/runs/cancel?since=1h&dry_run=true", &json!({})).json(200), "id"),
        json!([first])
    );
    let foreign = team.post("/v1/runs/cancel", &json!({"runs": [{"id": other}]})).json(200);
    assert_eq!(column(&foreign, "outcome"), json!(["refused"]));

    // On a terminal it asks, and then spares a run that began after the question.
    for (reply, status) in [("n", 1), ("y", 0)] {
        let script = "
import os, pty, subprocess, sys
levada, reply = sys.argv[1:]
ours, theirs = pty.openpty()
asking = subprocess.Popen([levada, 'cancel', '--workflow', 'app'], stdin=theirs, stderr=subprocess.PIPE)
said = b''
while not said.endswith(b'cancel 1 run(s)? [y/N] '):
    said += asking.stderr.read(1) or sys.exit(said)
if reply == 'y':
    subprocess.run([levada, 'invoke', 'app', '--detach'], check=True)
os.write(ours, reply.encode() + b'\\n')
print(asking.wait())";
        let mut python = cluster.user.command("python3");
        python.envs(cluster.levada("").get_envs().filter_map(|(name, value)| Some((name, value?))));
        let (printed, _) =
            python.args(["-c", script, env!("CARGO_BIN_EXE_levada"), reply]).ends_with(0);
        assert_eq!(printed.lines().last().unwrap(), status.to_string());
    }
    let is_cancelled = |query| {
        Vec::from_iter(statuses(&api, query).as_array().unwrap().iter().map(|it| it == "cancelled"))
    };
    assert_eq!(is_cancelled(""), [false, false, true]);

    let away = start(&cluster.agent(1), "other", &json!({}));
    cluster.agents[1] = None;
    cluster.wait_for_status(1, "down");
    let (table, errors) = cluster.levada("cancel --workflow other --yes").ends_with(1);
    assert_says(&(table + &errors), &[&other, "cancelled", "node n1 did not answer"]);
    let lost = api.post("/v1/runs/cancel", &json!({"runs": [{"id": away}]})).json(200);
    assert_says(&lost["runs"].to_string(), &["unknown", "node n1"]);
}

#[test]
fn a_bulk_cancel_takes_queued_runs_too_and_a_limit_takes_the_newest() {
    let cluster = Cluster::start(1, "", "");
    cluster.deploy("app", "concurrency: {limit: 1}\nsteps: [{wait: go}]", "");
    let api = cluster.agent(0);
    let runs = Vec::from_iter((0..40).map(|n| start(&api, "app", &json!(n))));
    let newest = cluster.levada("cancel --workflow app --limit 2 --yes --json").json();
    assert_eq!(
        (column(&newest, "id"), &newest["more"]),
        (json!([runs[39], runs[38]]), &json!(true))
    );
    let rest = cluster.levada("cancel --workflow app --yes --json").json();
    assert_eq!(
        (column(&rest, "outcome"), &rest["more"]),
        (json!(vec!["cancelled"; 38]), &json!(false))
    );
    assert_eq!(statuses(&api, ""), json!(vec!["cancelled"; 40]));
}
