//! What Levada says of its own formats is held against independent validators.

use std::fs;

use serde_json::{Value, json};

use super::{SHOP, id_of, shop};
use crate::harness::{Finish, User, assert_says, repository};

fn python(user: &User, script: &str, input: &Value) {
    user.write("input.json", input.to_string());
    let script = format!("import json\ngiven = json.load(open('input.json'))\n{script}");
    user.command("python3").args(["-c", &script]).ends_with(0);
}

fn has_validators(user: &User) -> bool {
    let status = user.command("python3").args(["-c", "import openapi_spec_validator"]).output();
    let found = status.unwrap().status.success();
    if !found {
        levada_rig::skip("Python lacks openapi-spec-validator");
    }
    found
}

#[test]
fn the_openapi_document_is_valid_and_every_get_answers_as_it_says() {
    let cluster = shop("");
    if !has_validators(&cluster.user) {
        return;
    }
    let api = cluster.agent(0);
    let document = api.get("/openapi.json").json(200);
    let mut answers = Vec::new();
    for run in [json!({}), json!({"fail": "no"})].map(|wish| api.run("shop", &wish)) {
        let step = api.get(&format!("/v1/runs/{}/steps/quick", id_of(&run))).json(200);
        let arguments = step["attempts"][0]["arguments"]["url"].as_str().unwrap();
        for (route, methods) in document["paths"].as_object().unwrap() {
            if methods["get"]["responses"]["200"]["content"]["application/json"].is_object() {
                let path = route.replace("{id}", id_of(&run)).replace("{name}", "shop");
                let path = match path.ends_with("{value}") {
                    true => arguments.to_owned(),
                    false => path.replace("{step}", "quick"),
                };
                answers.push(json!([route, api.get(&path).json(200)]));
            }
        }
    }
    assert!(answers.len() >= 28, "{}", answers.len());
    let script = "
import jsonschema, openapi_spec_validator
document, answers = given
openapi_spec_validator.validate(document)
for route, answer in answers:
    schema = document['paths'][route]['get']['responses']['200']['content']['application/json']['schema']
    if schema is not True:
        jsonschema.validate(answer, {**schema, 'components': document['components']})";
    python(&cluster.user, script, &json!([document, answers]));

    let manual = fs::read_to_string(repository().join("docs/http.md")).unwrap();
    let routes = document["paths"].as_object().unwrap().keys();
    routes.for_each(|route| assert_says(&manual, &[&format!(" {route}`")]));
}

#[test]
fn the_schema_takes_the_examples_and_refuses_mistakes() {
    let user = User::new();
    if !has_validators(&user) {
        return;
    }
    let files = ["examples", "bench/workflows", "docs"].map(|folder| repository().join(folder));
    let files = files.into_iter().flat_map(walkdir::WalkDir::new).flatten();
    let mut good = vec![format!("name: shop{SHOP}")];
    for (file, text) in files.filter_map(|file| {
        Some((file.file_name().to_owned(), fs::read_to_string(file.path()).ok()?))
    }) {
        let blocks = text.split("```yaml\n").skip(1).map(|rest| rest.split_once("```").unwrap().0);
        good.extend(blocks.filter(|block| block.starts_with("name:")).map(str::to_owned));
        good.extend((file == "levada.yaml").then_some(text));
    }
    assert!(good.len() > 15);
    let bad = [
        "{steps: []}",
        "{name: w, step: []}",
        "{name: w, steps: [{call: f, whith: {}}]}",
        "{name: w, steps: [{steps: [{call: f, sleep: 1s}]}]}",
        "{name: w, durability: always, steps: [{value: 1}]}",
        "{name: w, functions: {f: {handler: m.f, memry: 1Gi}}, steps: [{call: f}]}",
    ];
    let script = "
import jsonschema, yaml
schema, good, bad = given
for text in good:
    jsonschema.validate(yaml.safe_load(text), schema)
for text in bad:
    assert not jsonschema.validators.validator_for(schema)(schema).is_valid(yaml.safe_load(text)), text";
    python(&user, script, &json!([user.levada("schema").json(), good, bad]));
}

#[test]
fn the_packaged_configurations_and_the_manual_have_every_option() {
    let user = User::new();
    let manual = fs::read_to_string(repository().join("docs/configuration.md")).unwrap();
    for daemon in ["agent", "controller"] {
        let file = repository().join(format!("packaging/config/{daemon}.toml"));
        let is_setting = |line: &&str| !line.starts_with("# ");
        let config = fs::read_to_string(file).unwrap();
        let settings = config.lines().filter(is_setting).map(|line| line.trim_start_matches('#'));
        let config = Vec::from_iter(settings).join("\n");
        let (help, _) = user.levada(daemon).arg("--help").ends_with(0);
        let flags =
            help.lines().filter_map(|line| line.trim().strip_prefix("--")?.split(' ').next());
        for flag in flags.filter(|flag| *flag != "config") {
            assert_says(&config, &[&format!("\n{} = ", flag.replace('-', "_"))]);
            assert_says(&manual, &[&format!("`--{flag}")]);
        }
        // The file is read whole before the address is looked at.
        let gpus = r#""nvidia.com/gpu=0", "nvidia.com/gpu=1""#;
        user.write("all.toml", config.replace("/srv/genomes", "/").replace(gpus, "'/dev/zero'"));
        let said = user.levada(daemon).args(["--config", "all.toml", "--listen", "-"]).fails(2);
        assert_says(&said, &["--listen must be"]);
    }
}

#[test]
fn the_manual_and_the_completions_have_every_command() {
    let user = User::new();
    let manual = fs::read_to_string(repository().join("docs/cli.md")).unwrap();
    let [help, bash] = ["--help", "completions bash"].map(|line| user.levada(line).ends_with(0).0);
    let commands = help.split_once("Commands:\n").unwrap().1.split_once("\n\n").unwrap().0;
    let names = commands.lines().filter_map(|line| line.split_whitespace().next());
    for name in names.filter(|name| *name != "help") {
        assert_says(&manual, &[&format!("`{name}")]);
        assert_says(&bash, &[&format!("levada,{name})")]);
    }
}
