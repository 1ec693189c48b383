use serde_json::json;

use crate::harness::{Api, Cluster, Finish, User, assert_says, corpus, in_both_runtimes};

/// A `main.py` in the newer form.
fn function(user: &User, folder: &str, body: &str) {
    user.write(
        &format!("{folder}/main.py"),
        format!("import os, re\ndef main():\n    {}\n", body.replace("; ", "\n    ")),
    );
}

#[test]
fn every_definition_of_the_corpus_runs_with_stand_ins() {
    let Some(definitions) = corpus("faasflow") else { return };
    for name in ["cycles", "genome", "video", "wordcount"] {
        let user = User::new();
        user.levada("import --out copy --time-scale 0.001 --size-scale 0.01")
            .arg(definitions.join(name))
            .ends_with(0);
        let output = user.levada("run copy --nodes 3").json();
        assert_eq!(
            output,
            if name == "wordcount" {
                json!({"result": {"$blob": "0", "size": 3251}})
            } else {
                json!({})
            }
        );
    }
}

#[test]
fn the_trees_of_the_corpus_run_with_their_functions() {
    let Some(definitions) = corpus("faasflow") else { return };
    let user = User::new();
    user.copy_in(&definitions, "all");
    let functions = [
        (
            "foreach/rand",
            "store.put({'rand_result': list(range(store.fetch(['count'])['count']))}, {})",
        ),
        ("foreach/square", "store.put({'square_result': store.fetch(['x'])['x'] ** 2}, {})"),
        ("parallel/functions/rand", "store.put({'rand_result': 3, 'undeclared': 100}, {})"),
        (
            "parallel/functions/square",
            "store.put({'square_result': store.fetch(['x'])['x'] ** 2}, {})",
        ),
        ("parallel/functions/cube", "store.put({'cube_result': store.fetch(['x'])['x'] ** 3}, {})"),
        (
            "parallel/functions/add",
            "store.put({'add_result': sum(store.fetch(['x', 'y', 'undeclared']).values())}, {})",
        ),
        ("switch/invalid", "store.put({'sqrt_result': 'invalid'}, {})"),
        (
            "switch/sub",
            "given = store.fetch(['x', 'y']); store.put({'sub_result': given['x'] - given['y']}, {})",
        ),
        ("switch/sqrt", "store.put({'sqrt_result': store.fetch(['x'])['x'] ** 0.5}, {})"),
    ];
    functions.iter().for_each(|(folder, body)| function(&user, &format!("all/{folder}"), body));
    let (_dev, api) = user.dev("all/foreach all/parallel all/switch --nodes 3");
    assert_eq!(api.output("foreach", &json!({"count": 4})), json!({"result": [0, 1, 4, 9]}));
    assert_eq!(api.output("parallel", &json!({})), json!({"result": 136}));
    assert_eq!(api.output("switch", &json!({"input1": 7, "input2": 3})), json!({"result": 2.0}));
    assert_eq!(
        api.output("switch", &json!({"input1": 1, "input2": 3})),
        json!({"result": "invalid"})
    );
}

#[test]
fn word_count_finds_its_books_where_its_dockerfile_put_them() {
    let Some((definitions, books)) = corpus("faasflow").zip(corpus("books")) else { return };
    let count = |user: &User, runtime: &str| {
        user.copy_in(&definitions.join("wordcount"), "wc");
        user.copy_in(&books, "wc/start/text");
        user.write(
            "wc/start/Dockerfile",
            "FROM workflow_base\nCOPY main.py /proxy/main.py\nCOPY text /levada-test-text\n",
        );
        let start = "names = os.listdir('/levada-test-text'); store.put({'filename': names}, {}); \
                     store.put({name: open(f'/levada-test-text/{name}', encoding='utf-8').read() for name in names}, {})";
        function(user, "wc/start", start);
        let each = "import collections; name = store.fetch(['filename'])['filename']; \
                    store.put({name: collections.Counter(re.split(r'\\W+', store.fetch([name])[name]))}, {})";
        function(user, "wc/count", each);
        let merge = "import collections; counts = store.fetch(store.fetch(['filename'])['filename']).values(); \
                     store.put({'result': sum(map(collections.Counter, counts), collections.Counter())}, {})";
        function(user, "wc/merge", merge);
        let output = user.levada(&format!("run wc --nodes 3 --runtime {runtime}")).json();
        assert_eq!(
            (output["result"].as_object().unwrap().len(), &output["result"]["the"]),
            (22_719, &json!(29_743))
        );
        assert!(!std::fs::exists("/levada-test-text").unwrap() && user.left_nothing());
    };
    in_both_runtimes(count);
    if User::not_root()
        .command("unshare")
        .args(["--user", "--mount", "true"])
        .status()
        .is_ok_and(|status| status.success())
    {
        count(&User::not_root(), "process");
    }
}

const FLAT: &str = "functions:
- name: first-one
  source: load
  runtime: 0.5
  output:
    data: &big {type: pass, size: 50000000}
  next: {type: pass, nodes: [virtual1, right]}
- name: virtual1
  source: VIRTUAL
  next: {type: switch, conditions: [INPUT.mode == 'é' and ANY.count // 2 > 0, INPUT.mode, default], nodes: [left, right, END]}
- {name: left, source: side, output: {side: *big}, next: {type: pass, nodes: [join]}}
- {name: right, source: side, output: {side: *big}, next: {type: pass, nodes: [join]}}
- name: join
  source: join
  input:
    renamed: {type: pass, value: {function: first-one, parameter: data}}
  output: {result: {type: pass}}
- {name: END, source: END, runtime: 1}
global_output:
  answer: {type: pass, value: {function: join, parameter: result}}
";

const OLDER_FORM: &str = r#"
import os
from Store import Store
calls = 0

def main(function_name, request_id, runtime, input, output, to, keys):
    global calls
    calls += 1
    store = Store(function_name, request_id, input, output, to, keys)
    assert os.listdir("work") == [] and calls == 1 and runtime == 0.5 and output["data"]["size"] * b"x"
    open("work/left-behind", "w").close()
    store.put({"data": open("copied/seed").read(), "count": 2, "odd": [2**70]}, {"data": "text/plain"})
"#;

#[test]
fn a_folder_deploys_as_it_is_and_answers_as_the_gateway_did() {
    let cluster = Cluster::start(3, "", "");
    let user = &cluster.user;
    user.write("my flów/flat_workflow.yaml", format!("\u{feff}{}", FLAT.replace('\n', "\r\n")));
    user.write(
        "my flów/functions/function_info.yaml",
        "workflow: flow\nfunctions: [{name: first-one, image: img, max_containers: 1}]",
    );
    user.write("my flów/functions/create_image.sh", "docker build --no-cache -t img ./reader\n");
    user.write("my flów/functions/reader/main.py", OLDER_FORM);
    user.write("my flów/functions/reader/seed.txt", "seed");
    user.write(
        "my flów/functions/reader/Dockerfile",
        "FROM workflow_base\r\nCOPY seed.txt /proxy/copied/seed\r\nRUN apt-get update && \\\r\n apt-get install -y ffmpeg\r\n",
    );
    function(user, "my flów/functions/side_effects", "store.put({'side': function}, {})");
    let join = "got = store.fetch(['renamed', 'side', 'odd']); store.put({'result': [got['renamed'].decode(), got['side'], str(got['odd'])]}, {})";
    function(user, "my flów/functions/join", join);
    let (_, warnings) = cluster.levada("deploy").arg("my flów").ends_with(0);
    assert_says(
        &warnings,
        &["not carried over: `RUN apt-get install -y ffmpeg` in functions/reader/Dockerfile"],
    );

    let api = cluster.agent(0);
    let answer = |mode| api.output("flow", &json!({"mode": mode}))["answer"].take();
    assert_eq!(answer("é"), json!(["seed", "left", "[1180591620717411303424]"]));
    assert_eq!(answer("other")[1], "right");
    assert_eq!(answer(""), json!(null));
    let plan = api.get("/v1/workflows/flow/plan").json(200);
    assert_eq!(
        (&plan["reason"], Cluster::nodes_of(&plan).len()),
        (&json!("planned from the estimates of its steps"), 1),
        "{plan}"
    );

    let token = |workflow| {
        cluster.levada(&format!("token create --role invoke --workflow {workflow}")).ends_with(0).0
    };
    let request = json!({"workflow": "flow", "request_id": "r1", "input": {"mode": 1}});
    for agent in 0..3 {
        let answer = Api::new(&cluster.agent(agent).url, token("flow").trim())
            .post("/run", &request)
            .json(200);
        assert!(answer["status"] == "ok" && answer["latency"].is_f64(), "{answer}");
    }
    assert_eq!(api.get("/v1/runs?key=r1").json(200)["runs"].as_array().unwrap().len(), 1);
    Api::new(&api.url, token("other").trim()).post("/run", &request).json(403);
    assert_says(
        api.post("/run", &json!({"workflow": "flow"})).json(500)["detail"].as_str().unwrap(),
        &["mode"],
    );

    user.write("my flów/flat_workflow.yaml", FLAT.replace("INPUT.mode,", "len(INPUT.mode),"));
    assert_says(
        &user.levada("validate").arg("my flów").fails(2),
        &["flat_workflow.yaml", "`virtual1`", "`len` cannot be translated"],
    );
}
