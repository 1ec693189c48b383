use serde_json::{Value, json};

use super::{id_of, shop};
use crate::harness::{Finish, User, assert_says, eventually};

#[test]
fn logs_are_followed_on_all_nodes_until_the_run_ends() {
    let cluster = shop("--log-format json");
    let other = cluster.agent(0).run("shop", &json!({"say": "of another run"}));
    let wish = json!({"say": "waiting", "wait": true});
    let run = cluster.agent(1).post("/v1/workflows/shop/runs", &wish).json(202);
    let mut follower = cluster.user.spawn(cluster.levada("logs -f").arg(id_of(&run)));
    follower.wait_for("last | waiting");
    cluster.user.write("go", "");
    assert!(follower.wait().success());
    let log = follower.log();
    let mut lines = Vec::from_iter(log.lines().map(|line| line.splitn(3, ' ').nth(2).unwrap()));
    lines[1..4].sort_unstable();
    let expected = [
        "load | loaded",
        "aside | loaded",
        "quick #2 | attempt 2",
        "quick | attempt 1",
        "last | waiting",
        "last | no line end, é",
    ];
    assert_eq!(lines, expected);

    let one = cluster.levada("logs --step aside --json").arg(id_of(&other)).json();
    assert_eq!((&one["text"], &one["attempt"]), (&json!("loaded"), &json!(1)));
    assert_says(&cluster.levada("logs nonsense").fails(1), &["nonsense"]);

    let is_echo = |line: &Value| line["run"] == other["id"] && line["step"] == "last";
    eventually("the line in an agent's log", || {
        let logs = String::from_iter(cluster.agents.iter().flatten().map(|agent| agent.log()));
        let lines =
            Vec::from_iter(logs.lines().map(|line| serde_json::from_str(line).expect(line)));
        lines.into_iter().find(is_echo).filter(|line| line["message"] == "of another run")
    });
}

#[test]
fn a_run_that_prints_without_end_keeps_a_bounded_log() {
    let user = User::new();
    let python = "def f():\n    for n in range(12_000): print(n, 'x' * 1000)";
    user.workflow("loud", "functions: {f: {handler: main.f}}\nsteps: [{call: f}]", python);
    let (_dev, api) = user.dev("loud");
    let (log, warnings) = user.levada("logs").arg(id_of(&api.run("loud", &json!({})))).ends_with(0);
    let texts = Vec::from_iter(log.lines().map(|line| line.split_once(" | ").unwrap().1));
    let (last, kept) = texts.split_last().unwrap();
    assert!((7000..8400).contains(&kept.len()), "{}", kept.len());
    assert!(kept.iter().enumerate().all(|(n, text)| text.starts_with(&format!("{n} x"))));
    assert_says(last, &["8 MiB"]);
    assert_says(&warnings, &["dropped lines", "8 MiB"]);
}

#[test]
fn a_terminal_is_given_nothing_to_obey() {
    let user = User::new();
    let python = "def f(text):\n    print(text)\n    raise ValueError(text)";
    let yaml = "functions: {f: {handler: main.f}}\nsteps: [{call: f, with: {text: '${ input }'}}]";
    user.workflow("echo", yaml, python);
    let (_dev, api) = user.dev("echo");
    let run = api.run("echo", &json!("b\ra\u{1b}[2J\u{8}b"));
    for command in ["logs", "show"] {
        let (shown, _) = user.levada(command).arg(id_of(&run)).ends_with(0);
        assert_says(&shown, &[r"a\u{1b}[2J\u{8}b"]);
        assert!(!shown.contains(['\u{1b}', '\r']), "{shown:?}");
    }
}

#[test]
fn one_item_is_chosen_by_the_name_that_it_is_shown_with() {
    let user = User::new();
    let yaml = "functions: {f: {handler: main.f}}
steps: [{foreach: '${ input }', as: n, steps: [{call: f, with: {n: '${ n }'}}]}]";
    user.workflow("each", yaml, "def f(n): print('got', n)");
    let (_dev, api) = user.dev("each");
    let run = api.run("each", &json!([5, 6, 7]));
    let logs = |step| user.levada("logs --json --step").args([step, id_of(&run)]).ends_with(0);
    assert_eq!(serde_json::from_str::<Value>(&logs("f[1]").0).unwrap()["text"], "got 6");
    assert_says(&logs("typo").1, &["Nothing that", "typo"]);
}

#[test]
fn a_tail_has_the_last_lines_of_all_nodes_and_goes_on_from_there() {
    let cluster = shop("");
    let lines = Vec::from_iter((0..3000).map(|number| number.to_string())).join("\n");
    let api = cluster.agent(1);
    let run = api.post("/v1/workflows/shop/runs", &json!({"say": lines, "wait": true})).json(202);
    let page = |query: &str| api.get(&format!("/v1/runs/{}/logs?{query}", id_of(&run)));
    let texts = |page: &Value| {
        Vec::from_iter(page["lines"].as_array().unwrap().iter().map(|line| line["text"].clone()))
    };
    let tail = eventually("the lines", || {
        Some(page("tail=2").json(200)).filter(|tail| texts(tail) == ["2998", "2999"])
    });
    assert_eq!(json!([tail["earlier"], tail["omitted"], tail["more"]]), json!([true, 3002, false]));
    assert_eq!(page("tail=0").json(200)["next"], tail["next"]);
    let retry = page("tail=9&step=quick&attempt=2").json(200);
    assert_eq!((texts(&retry), &retry["earlier"]), (vec![json!("attempt 2")], &json!(false)));
    for query in ["tail=10001", "tail=1&limit=1", "tail=-1"] {
        page(query).json(400);
    }

    let mut follower = cluster.user.spawn(cluster.levada("logs -f --tail 1").arg(id_of(&run)));
    follower.wait_for("last | 2999");
    cluster.user.write("go", "");
    assert!(follower.wait().success());
    assert_eq!(follower.log().lines().count(), 2, "{}", follower.log());
    let rest = page(&format!("cursor={}", tail["next"].as_str().unwrap())).json(200);
    assert_eq!(texts(&rest), ["no line end, é"]);
}
