use levada_rig::Containerd;
use serde_json::json;

use crate::harness::{Finish, User, books, repository};

fn count_words(user: &User, runtime: &str) {
    let Some(books) = books() else { return };
    user.copy_in(&books, "books");
    user.copy_in(&repository().join("examples/wordcount"), "wordcount");
    for nodes in [1, 3] {
        let command =
            format!("run wordcount --file books=books --nodes {nodes} --runtime {runtime}");
        let counts = user.levada(&command).json();
        let found = [&counts["distinct"], &counts["words"], &counts["top"]["the"]];
        assert_eq!(found, [22_719, 625_073, 29_743], "on {nodes} agents");
        assert!(user.left_nothing());
    }
}

#[test]
fn word_count_in_processes_needs_no_root() {
    count_words(&User::not_root(), "process");
}

#[test]
fn word_count_in_containers() {
    let Some(containerd) = Containerd::start() else { return };
    count_words(&User::with(&containerd), "containerd");
    assert_eq!([containerd.leftovers(), containerd.traces()].concat(), [""; 0]);
}

#[test]
fn the_traffic_report_is_the_same_however_it_is_cut_up() {
    let user = User::new();
    user.copy_in(&repository().join("examples/traffic"), "traffic");
    let report =
        |options| user.levada(&format!("run traffic --file logs=traffic/logs {options}")).json();
    let whole = report("");
    assert_eq!((&whole["requests"], &whole["skipped_files"]), (&json!(124), &json!(["notes.txt"])));
    assert_eq!(report(r#"--nodes 3 --input {"chunk_rows":7}"#), whole);
}

#[test]
fn random_workflows_agree_with_the_interpreter_on_real_agents() {
    let user = User::new();
    let seeds = 0..40;
    let mut met = std::collections::BTreeSet::new();
    for seed in seeds.clone() {
        user.write(&format!("seed{seed}/levada.yaml"), levada_model::case(seed).yaml);
        user.write(&format!("seed{seed}/model.py"), levada_model::PYTHON);
    }
    let folders: String = seeds.clone().map(|seed| format!(" seed{seed}")).collect();
    let (_dev, api) = user.dev(&format!("--nodes 3{folders}"));
    let agents = api.agents();
    for seed in seeds {
        let case = levada_model::case(seed);
        let run = agents[seed as usize % 3].run(&format!("seed{seed}"), &case.input);
        match case.output {
            Some(output) => {
                assert_eq!(run["status"], "succeeded", "seed {seed}: {run}");
                assert_eq!(run["output"].to_string(), output.to_string(), "seed {seed}");
            }
            None => assert_eq!(run["error"]["kind"], "failed", "seed {seed}: {run}"),
        }
        met.extend(case.met);
    }
    assert_eq!(met.len(), 6, "the sample met only {met:?}");
    crate::harness::eventually("no state", || {
        (api.total("engine_entries", &[]) == 0.0).then_some(())
    });
}
