//! What a redrive keeps, on the same version and on a new one.

use serde_json::{Value, json};

use super::{PYTHON, calls, chain, ended, names_called, remove, start, wait_for_calls};
use crate::harness::{Api, Cluster, Finish, User, assert_says};

/// In `steps`, `<a>` is a call with the id and name `a`, and `<a x>` one that is named by an expression.
fn workflow(settings: &str, steps: &str) -> String {
    let mut pieces = steps.split(['<', '>']);
    let mut yaml = format!("{settings}\nfunctions: {{f: {{handler: main.step}}}}\nsteps: ");
    yaml.extend(pieces.next());
    while let Some((call, text)) = pieces.next().zip(pieces.next()) {
        let (id, name) = call
            .split_once(' ')
            .map_or((call, call.to_owned()), |(id, name)| (id, format!("${{ {name} }}")));
        yaml +=
            &format!("{{id: {id}, call: f, with: {{name: \"{name}\", data: \"{name}\"}}}}{text}");
    }
    yaml
}

/// A run that has failed in the call with this name, which is then mended. No calls are on file.
#[track_caller]
fn failed_at(user: &User, api: &Api, name: &str) -> String {
    user.write(&format!("fail-{name}"), "");
    let run = api.run("app", &json!({}));
    assert_eq!(run["error"]["message"], name, "{run}");
    remove(user, &format!("fail-{name}"));
    remove(user, "calls");
    run["id"].as_str().unwrap().to_owned()
}

#[track_caller]
fn redrive(api: &Api, run: &str, query: &str) -> Value {
    let mut run =
        api.post(&format!("/v1/runs/{run}/redrive?wait=true{query}"), &json!({})).json(200);
    assert_eq!(run["status"], "succeeded", "{run}");
    run["output"].take()
}

#[test]
fn a_redrive_keeps_each_block_that_succeeded_and_begins_anew_one_that_was_cleaned_up() {
    let steps = "[{try: [<a>, {fail: no}], catch: [<b>], finally: [<c>]},
        {foreach: [x, y, z], as: n, concurrency: 1, steps: [{try: [<d 'd' + n>, <e n>], finally: [<g 'g' + n>]}]}]";
    for settings in ["", "durability: run"] {
        let user = User::new();
        user.workflow("app", &workflow(settings, steps), PYTHON);
        let (_dev, api) = user.dev("app --nodes 2");
        let run = failed_at(&user, &api, "y");
        assert_eq!(redrive(&api, &run, ""), json!(["x", "y", "z"]));
        assert_eq!(names_called(&user), "dyygydzzgz");
        assert!(calls(&user).iter().all(|call| call.id.ends_with("~1")), "their ids must be new");
    }
}

#[test]
fn a_block_that_caught_its_first_items_failure_is_kept_beside_a_longer_foreach() {
    let steps = "[{foreach: [x, y], as: n, steps: [<a n>]},
        {try: [{foreach: [1, 2], as: m, concurrency: 1, steps: [<b>, {fail: no}]}], catch: [<c>]}, <d>]";
    let user = User::new();
    user.workflow("app", &workflow("", steps), PYTHON);
    let (_dev, api) = user.dev("app");
    let run = failed_at(&user, &api, "d");
    assert_eq!((redrive(&api, &run, "&from=d"), names_called(&user)), (json!("d"), "d".to_owned()));
}

#[test]
fn a_redrive_after_a_failed_cleanup_does_not_repeat_the_steps_that_had_succeeded() {
    let user = User::new();
    user.workflow("app", &workflow("", "[{try: [<a>], finally: [<b>, <c>]}]"), PYTHON);
    let (_dev, api) = user.dev("app");
    let run = failed_at(&user, &api, "c");
    assert_eq!((redrive(&api, &run, ""), names_called(&user)), (json!("a"), "c".to_owned()));
}

#[test]
fn a_redrive_keeps_the_signals_of_a_block_that_succeeded_and_takes_new_ones_for_one_that_failed() {
    let steps = "[{id: first, try: [{wait: paid}], finally: [<a>]},
        {id: second, try: [{id: given, wait: approved}, <b>, {value: '${ given }'}], finally: [<c>]},
        {value: '${ [first, second] }'}]";
    for settings in ["", "durability: run"] {
        let user = User::new();
        user.workflow("app", &workflow(settings, steps), PYTHON);
        user.write("fail-b", "");
        let (_dev, api) = user.dev("app");
        let run = start(&api, "app", &json!({}));
        let send = |name, payload| {
            api.with_key("k")
                .post(&format!("/v1/runs/{run}/signals/{name}"), &json!(payload))
                .status
        };
        assert_eq!([send("paid", 1), send("approved", 2)], [202; 2]);
        assert_eq!(ended(&api, &run)["status"], "failed");
        remove(&user, "fail-b");
        api.post(&format!("/v1/runs/{run}/redrive"), &json!({})).json(202);
        assert_eq!([send("paid", 3), send("approved", 4)], [422, 202]);
        assert_eq!(ended(&api, &run)["output"], json!([1, 4]));
        assert_eq!(names_called(&user), "abcbc");
        let steps = api.get(&format!("/v1/runs/{run}/steps")).json(200)["steps"].take();
        let waits = steps
            .as_array()
            .unwrap()
            .iter()
            .filter(|step| step["step"].as_str().unwrap().starts_with("wait@"));
        assert_eq!(waits.count(), 1, "the wait that was kept has no second row");
    }
}

#[test]
fn from_does_a_step_again_with_all_that_follows_it_and_a_dry_run_only_says_so() {
    let cluster = Cluster::start(1, "", "");
    let steps = "[<a>, {parallel: [{id: both, steps: [<b>, <c>]}, <d>]}, <e>, <g>]";
    cluster.deploy("app", &workflow("", steps), PYTHON);
    let (user, api) = (&cluster.user, cluster.agent(0));
    let run = failed_at(user, &api, "g");
    let (said, _) = cluster.levada(&format!("redrive {run} --from both --dry-run")).ends_with(0);
    assert_says(&said, &["keeps     a, d\n", "drops     b, c, e"]);
    let preview = cluster.levada(&format!("redrive {run} --dry-run --json")).json();
    assert_eq!(preview["kept"], json!({"a": 1, "b": 1, "c": 1, "d": 1, "e": 1}));
    assert_says(&cluster.levada(&format!("redrive {run} --from h")).fails(2), &["no step `h`"]);
    let failed = ended(&api, &run);
    assert_eq!([&failed["status"], &failed["redrives"]], [&json!("failed"), &json!(0)]);

    std::thread::sleep(std::time::Duration::from_secs(1));
    assert_eq!(cluster.levada(&format!("redrive {run} --from both")).json(), "g");
    assert_eq!(names_called(user), "bceg");
    assert!(calls(user).iter().all(|call| call.id == format!("{run}.{}~1", call.name)));
    let after = ended(&api, &run);
    let at = |field: &str| humantime::parse_rfc3339(after[field].as_str().unwrap()).unwrap();
    let span = at("ended_at").duration_since(at("created_at")).unwrap().as_secs_f64();
    let [first, both] = [&failed, &after].map(|run| run["duration_seconds"].as_f64().unwrap());
    assert!(after["redrives"] == 1 && first < both && both <= span - 1.0, "{after}");
}

#[test]
fn latest_keeps_the_calls_whose_arguments_and_predecessors_are_the_same() {
    let each = |list| format!("{{foreach: {list}, as: n, concurrency: 1, steps: [<b n>, <c>]}}");
    let first = format!("[<a>, {{try: [<t>], finally: [<u>]}}, {}, <d>]", each("[x, y, z]"));
    for (second, expected) in [
        (first.clone(), "zcd"),
        // Lines move, and the items are known by their values. `c` follows its item.
        (
            format!(
                "\n\n [<a>, {{sleep: 1ms}}, {{try: [<t>], finally: [<u>]}}, {}, <d>]",
                each("[w, y, x]")
            ),
            "wcd",
        ),
        // What follows a call that runs again may depend on its effect.
        (first.replace("<a>", "<a 'A'>"), "Atuxcyczcd"),
        // `u` has cleaned up after `t`, so a step that is added to the block cannot build on that.
        (first.replace("<t>", "<t>, <v>"), "tvuxcyczcd"),
        (first.replace("{try: [<t>], finally: [<u>]}", "<t>"), "txcyczcd"),
        (first.replace("<b n>", "{try: [<b n>], catch: []}"), "zcd"),
    ] {
        let cluster = Cluster::start(1, "", "");
        let (user, api) = (&cluster.user, cluster.agent(0));
        cluster.deploy("app", &workflow("", &first), PYTHON);
        let run = failed_at(user, &api, "z");
        let deployed = cluster.deploy("app", &workflow("description: mended", &second), PYTHON);
        assert_eq!(redrive(&api, &run, "&version=latest"), "d");
        assert_eq!(names_called(user), expected, "{second}");
        assert_says(&deployed, &[ended(&api, &run)["version"].as_str().unwrap()]);
    }
}

#[test]
fn latest_redrives_a_failed_child_on_its_latest_version_too() {
    let cluster = Cluster::start(1, "", "");
    cluster.deploy("child", &workflow("", "[<b>, {fail: a bug}]"), PYTHON);
    cluster.deploy("app", &workflow("", "[<a>, {workflow: child}]"), PYTHON);
    let run = cluster.agent(0).run("app", &json!({}))["id"].take();
    cluster.deploy("child", &workflow("", "[<b>, <c>]"), PYTHON);
    let mut redrive = cluster.levada(&format!("redrive {}", run.as_str().unwrap()));
    assert_says(&redrive.fails(1), &["a bug"]);
    assert_eq!(redrive.arg("--latest").json(), "c");
    assert_eq!(names_called(&cluster.user), "abc");
}

#[test]
fn on_failure_follows_a_failure_or_a_timeout_and_changes_neither_the_result_nor_a_redrive() {
    let handler = "on_failure:
  - {id: told, call: a, with: {name: '${ error.kind }'}}
  - fail: the pager is down";
    let user = User::new();
    user.workflow("app", &chain(handler), PYTHON);
    user.workflow("slow", &chain(&format!("timeout: 1s\n{handler}")), PYTHON);
    let (_dev, api) = user.dev("app slow --nodes 2");
    user.write("fail-b", "");
    let failed = api.run("app", &json!(7));
    assert_eq!([&failed["error"]["step"], &failed["error"]["message"]], ["b", "b"]);
    remove(&user, "fail-b");
    assert_eq!(redrive(&api, failed["id"].as_str().unwrap(), ""), 7);
    assert_eq!(names_called(&user), "abexceptionbc");

    remove(&user, "calls");
    user.write("hold-b", "");
    let run = start(&api, "app", &json!(7));
    wait_for_calls(&user, "ab");
    assert_eq!(
        api.post(&format!("/v1/runs/{run}/cancel"), &json!({})).json(200)["status"],
        "cancelled"
    );
    assert_eq!(names_called(&user), "ab");
    assert_eq!(api.error("slow", &json!(7))["kind"], "timeout");
    assert!(names_called(&user).ends_with("timeout"));
}

#[test]
fn a_recovery_after_latest_finds_the_child_of_a_step_that_has_moved() {
    let mut cluster = Cluster::start(1, "", "");
    cluster.deploy("child", &workflow("", "[{try: [<a>, <b>], finally: [<c>]}]"), PYTHON);
    cluster.deploy("app", "steps: [{workflow: child}]", "");
    let run = failed_at(&cluster.user, &cluster.agent(0), "b");
    cluster.deploy("app", "description: a line more\nsteps: [{workflow: child}]", "");
    cluster.user.write("hold-b", "");
    cluster.levada(&format!("redrive {run} --latest --detach")).ends_with(0);
    wait_for_calls(&cluster.user, "ab");
    cluster.agents[0] = None;
    remove(&cluster.user, "hold-b");
    cluster.start_agent(0, "");
    assert_eq!(ended(&cluster.agent(0), &run)["output"], "b");
    assert_eq!(names_called(&cluster.user), "abbc");
}

#[test]
fn latest_sleeps_for_a_mended_time_and_gives_no_item_the_signal_of_another() {
    let steps = |item, pause| {
        format!(
            "[{{foreach: [{item}], as: n, steps: [{{wait: approved}}]}}, {{id: pause, parallel: [{{sleep: {pause}}}, <a>]}}]"
        )
    };
    let cluster = Cluster::start(1, "", "");
    let api = cluster.agent(0);
    cluster.deploy("app", &workflow("", &steps("x", "30d")), PYTHON);
    let run = start(&api, "app", &json!({}));
    cluster.levada(&format!("signal {run} approved")).ends_with(0);
    wait_for_calls(&cluster.user, "a");
    cluster.levada(&format!("cancel {run}")).ends_with(0);

    cluster.deploy("app", &workflow("", &steps("y", "30d")), PYTHON);
    let preview = cluster.levada(&format!("redrive {run} --latest --dry-run --json")).json();
    assert_eq!(preview["kept"], json!({}));
    cluster.deploy("app", &workflow("", &steps("x", "1ms")), PYTHON);
    assert_eq!(redrive(&api, &run, "&version=latest"), json!({"a": "a"}));
}

#[test]
fn a_redrive_finishes_a_handler_that_failed_before_its_try_begins_anew() {
    for (handlers, options, expected) in [
        ("finally: [<n>, <r>]", "", "rabnr"),
        ("catch: [<n>, <r>, {fail: '${ error }'}]", "", "rab"),
        ("catch: [<r>, {fail: undone}], finally: [<n>]", "", "rabn"),
        ("catch: [<r>]", "", "r"),
        ("finally: [<n>, <r>]", "&version=latest", "rabnr"),
        ("finally: [<n>, <r>]", "&from=a", "abnr"),
    ] {
        let cluster = Cluster::start(1, "", "");
        let (user, api) = (&cluster.user, cluster.agent(0));
        let yaml = workflow("", &format!("[{{try: [<a>, <b>], {handlers}}}]"));
        cluster.deploy("app", &yaml, PYTHON);
        user.write("fail-b", "");
        let run = failed_at(user, &api, "r");
        remove(user, "fail-b");

        user.write("fail-r", "");
        let again = api.post(&format!("/v1/runs/{run}/redrive?wait=true"), &json!({})).json(200);
        assert_eq!((&again["error"]["step"], names_called(user)), (&json!("r"), "r".to_owned()));
        let refund = calls(user).remove(0).id;
        ["fail-r", "calls"].iter().for_each(|file| remove(user, file));

        cluster.deploy("app", &yaml.replace("data: \"b\"", "data: mended"), PYTHON);
        redrive(&api, &run, options);
        assert_eq!(names_called(user), expected, "{handlers} {options}");
        assert_eq!(calls(user)[0].id == refund, expected.starts_with('r'));
    }
}

#[test]
fn a_handler_that_fails_on_purpose_inside_a_try_of_its_own_is_not_repeated() {
    let steps = "[{try: [<a>], catch: [{try: [<r>, {fail: '${ error }'}], finally: [<u>]}]}]";
    let user = User::new();
    user.workflow("app", &workflow("", steps), PYTHON);
    let (_dev, api) = user.dev("app");
    let run = failed_at(&user, &api, "a");
    assert_eq!((redrive(&api, &run, ""), names_called(&user)), (json!("a"), "a".to_owned()));
}

#[test]
fn a_dry_run_names_the_calls_that_were_cancelled_under_way() {
    let cluster = Cluster::start(1, "", "");
    cluster.user.write("hold-b", "");
    cluster.deploy("app", &chain(""), PYTHON);
    let run = start(&cluster.agent(0), "app", &json!({}));
    wait_for_calls(&cluster.user, "ab");
    cluster.levada(&format!("cancel {run}")).ends_with(0);
    let (_, said) = cluster.levada(&format!("redrive {run} --dry-run")).ends_with(0);
    assert_says(&said, &["may have had their effect: b"]);
}
