use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use crate::harness::{Finish, User, assert_says, corpus};

const SIZE_SCALE: f64 = 0.0005;

/// Notes each call's times, and the sizes of what it was given.
const WITNESS: &str = r#"

import json
unwatched = run

def run(seconds, after: Sequence[Written] = (), reads=(), makes_up={}, writes={}):
    began, given = time.time(), dict(written_by(after))
    value = unwatched(seconds, after, reads, makes_up, writes)
    note = [levada.context().step, began, time.time(), {**makes_up, **{key: len(given[key]) for key in reads}}]
    with open("NOTES", "ab", buffering=0) as notes:
        notes.write(json.dumps(note).encode() + b"\n")
    return value
"#;

struct Task {
    parents: Vec<String>,
    inputs: BTreeMap<String, f64>,
}

fn id(name: &Value) -> String {
    let pieces = name.as_str().unwrap().split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    pieces
        .filter(|piece| !piece.is_empty())
        .collect::<Vec<_>>()
        .join("_")
        .chars()
        .take(90)
        .collect()
}

fn tasks_of(trace: &Value) -> BTreeMap<String, Task> {
    let list = |value: &Value| value.as_array().cloned().unwrap_or_default();
    let (old, new) = (list(&trace["workflow"]["jobs"]), &trace["workflow"]["specification"]);
    let sized = |file: &Value, name, size| {
        (file[name as &str].as_str().unwrap().to_owned(), file[size as &str].as_f64().unwrap())
    };
    let sizes: BTreeMap<_, _> =
        list(&new["files"]).iter().map(|file| sized(file, "id", "sizeInBytes")).collect();
    let task = |(task, key): (&Value, &str)| {
        let (own, named) = (list(&task["files"]), list(&task["inputFiles"]));
        let own = own
            .iter()
            .filter(|file| file["link"] == "input")
            .map(|file| sized(file, "name", "size"));
        let named = named
            .iter()
            .map(|file| file.as_str().unwrap())
            .map(|file| (file.to_owned(), sizes[file]));
        (
            id(&task[key]),
            Task {
                parents: list(&task["parents"]).iter().map(id).collect(),
                inputs: own.chain(named).collect(),
            },
        )
    };
    old.iter()
        .map(|job| (job, "name"))
        .chain(list(&new["tasks"]).iter().map(|task| (task, "id")))
        .map(task)
        .collect()
}

fn check(user: &User, file: &str) {
    let tasks = tasks_of(
        &serde_json::from_str(
            std::fs::read_to_string(user.path(file)).unwrap().trim_start_matches('\u{feff}'),
        )
        .unwrap(),
    );
    user.levada(&format!("import --out trace --time-scale 0.00001 --size-scale {SIZE_SCALE}"))
        .arg(file)
        .ends_with(0);
    let stand_in = std::fs::read_to_string(user.path("trace/stand_in.py")).unwrap();
    user.write(
        "trace/stand_in.py",
        stand_in + &WITNESS.replace("NOTES", user.path("notes").to_str().unwrap()),
    );
    assert_eq!(user.levada("run trace --nodes 3").json(), json!({"tasks": tasks.len()}));

    let notes = std::fs::read_to_string(user.path("notes")).unwrap();
    let notes: Vec<(String, f64, f64, BTreeMap<String, f64>)> =
        notes.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let ends: BTreeMap<_, _> = notes.iter().map(|note| (&note.0, note.2)).collect();
    assert_eq!(
        (notes.len(), BTreeSet::from_iter(ends.keys().copied())),
        (tasks.len(), tasks.keys().collect()),
        "{file}"
    );
    for (step, began, _, inputs) in &notes {
        assert!(
            tasks[step].parents.iter().all(|parent| ends[parent] <= *began),
            "{step} overtook a parent"
        );
        let expected = tasks[step]
            .inputs
            .iter()
            .map(|(name, size)| (name.clone(), (size * SIZE_SCALE).round()));
        assert_eq!(*inputs, expected.collect(), "{step}");
    }
}

#[test]
fn each_task_of_a_real_trace_runs_once_after_its_parents_with_inputs_of_the_right_size() {
    let Some(traces) = corpus("wfformat") else { return };
    let files: Vec<_> =
        std::fs::read_dir(traces).unwrap().map(|entry| entry.unwrap().path()).collect();
    assert!(files.len() >= 4);
    files.iter().for_each(|file| check(&User::new(), file.to_str().unwrap()));
}

fn small_trace() -> Value {
    let task = |id, parents: &[&str], inputs: &[&str], outputs: &[&str]| json!({"id": id, "name": "the same", "parents": parents, "inputFiles": inputs, "outputFiles": outputs});
    let files = ["raw ${ é }", "a: b", "#", "true", "unread"]
        .map(|id| json!({"id": id, "sizeInBytes": 4e10 / id.len() as f64}));
    let tasks = [
        task("last one", &["mid.dle"], &["a: b", "#"], &["true"]),
        task("first", &[], &["raw ${ é }"], &["a: b", "unread"]),
        task("mid.dle", &["first"], &[], &["#"]),
    ];
    json!({"name": "é trace", "schemaVersion": "1.5", "workflow": {"specification": {"tasks": tasks, "files": files}}})
}

#[test]
fn a_trace_may_have_any_names_and_is_refused_where_it_is_wrong() {
    let user = User::new();
    user.write("my tráce.json", format!("\u{feff}{:#}", small_trace()).replace('\n', "\r\n"));
    check(&user, "my tráce.json");
    assert_says(
        &std::fs::read_to_string(user.path("trace/levada.yaml")).unwrap(),
        &["id: from_first"],
    );
    assert_says(
        &user.levada("import --out trace").arg("my tráce.json").fails(1),
        &["3 tasks have no run time", "not empty"],
    );
    let mistakes = [
        ("/tasks/1/parents", json!(["last one"]), "in a cycle"),
        ("/tasks/1/parents", json!(["nobody"]), "`first` names `nobody`"),
        ("/tasks/1/parents", json!(["the same"]), "as 3 tasks are called"),
        ("/tasks/1/inputFiles", json!(["lost"]), "lacks `lost`"),
        ("/files/0/sizeInBytes", json!(-1), "negative"),
        ("/files/0/sizeInBytes", json!("big"), "line 1 column"),
    ];
    for (place, value, said) in mistakes {
        let mut trace = small_trace();
        *trace["workflow"]["specification"].pointer_mut(place).unwrap() = value;
        user.write("bad.json", trace.to_string());
        assert_says(&user.levada("import bad.json --out bad").fails(2), &["bad.json", said]);
        assert!(!user.path("bad").exists());
    }
}
