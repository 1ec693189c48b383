//! What `deploy` takes from a folder.

use std::os::unix::fs::symlink;

use serde_json::json;

use crate::harness::{Cluster, Finish, User, assert_says};

#[test]
fn deploy_refuses_credentials_until_each_is_left_out_or_taken_in() {
    let user = User::new();
    let key = rcgen::KeyPair::generate().unwrap().serialize_pem();
    user.workflow("app", "steps: []", "HEADER = '-----BEGIN PRIVATE KEY-----\\n'");
    user.write("app/.env.example", "KEY=");
    let credentials = [".env", ".env.local", "cloud.json", "clé/id_rsa", "deep/prod.env"];
    for (name, contents) in credentials.iter().zip([
        "A=1",
        "A=1",
        &json!({"key": key}).to_string(),
        &key.replace('\n', "\r\n"),
        "",
    ]) {
        user.write(&format!("app/{name}"), contents);
    }
    let named = || {
        let refusal = user.levada("deploy app").fails(2);
        Vec::from_iter(refusal.lines().filter_map(|line| line.strip_prefix("  ")).map(String::from))
    };
    assert_eq!(named(), credentials);

    symlink("main.py", user.path("app/linked.env")).unwrap();
    assert!(named().contains(&"linked.env".into()));
    std::fs::remove_file(user.path("app/linked.env")).unwrap();

    // Taking in a folder says nothing of the key in it.
    user.write("app/.levadaignore", "\u{feff}/.env\r\n!/.env.local\r\n!clé/\r\ncloud.json");
    user.write("app/deep/.levadaignore", "!prod.env");
    assert_eq!(named(), ["clé/id_rsa"]);
    user.write("app/clé/.levadaignore", "*");
    let (files, _) = user.levada("deploy app --dry-run").ends_with(0);
    let expected = ".env.example .env.local .levadaignore deep/.levadaignore deep/prod.env levada.yaml main.py";
    assert_eq!(Vec::from_iter(files.lines()).join(" "), expected);
}

#[test]
fn links_inside_the_folder_stay_links_and_those_from_outside_are_named() {
    let cluster = Cluster::start(1, "", "");
    let user = &cluster.user;
    let python = "
import os
def f():
    names = ['modules/.bin/tool', 'alias/lib.txt', 'absolute', 'hidden', 'shared/data.txt']
    real = lambda name: os.path.relpath(os.path.realpath(name))
    return [f'{real(name)}: {open(name).read()}' for name in names]
";
    user.workflow("app", "functions: {f: {handler: main.f}}\nsteps: [{call: f}]", python);
    for name in [
        "app/modules/tool/cli",
        "app/modules/tool/lib.txt",
        "app/left-out/text",
        "elsewhere/data.txt",
    ] {
        user.write(name, name.rsplit('/').next().unwrap());
    }
    user.write("app/.levadaignore", "left-out/");
    std::fs::create_dir(user.path("app/modules/.bin")).unwrap();
    for (link, target) in [
        ("modules/.bin/tool", "../tool/cli".into()),
        ("alias", "modules/tool".into()),
        ("absolute", user.path("app/modules/tool/cli")),
        ("hidden", "left-out/text".into()),
        ("shared", "../elsewhere".into()),
    ] {
        symlink::<std::path::PathBuf, _>(target, user.path("app").join(link)).unwrap();
    }
    let (_, said) = cluster.levada("deploy app").ends_with(0);
    assert_says(&said, &["the link shared brings in", "elsewhere, from outside"]);
    assert_eq!(said.matches("the link").count(), 1, "{said}");
    let seen = [
        "modules/tool/cli: cli",
        "modules/tool/lib.txt: lib.txt",
        "modules/tool/cli: cli",
        "hidden: text",
        "shared/data.txt: data.txt",
    ];
    assert_eq!(cluster.agent(0).output("app", &json!({})), json!(seen));
}

#[test]
fn a_link_in_a_placed_folder_works_at_any_path() {
    let user = User::new();
    let yaml = "functions: {f: {handler: main.f, files: {/opt/vendor: ./lib}}}\nsteps: [{call: f}]";
    user.workflow("app", yaml, "def f(): pass");
    user.write("app/lib/x.so.1", "");
    symlink("../lib/x.so.1", user.path("app/lib/x.so")).unwrap();
    symlink("../main.py", user.path("app/lib/main.py")).unwrap();
    let (files, _) = user.levada("deploy app --dry-run").ends_with(0);
    assert_eq!(files, "levada.yaml\nlib/main.py\nlib/x.so -> x.so.1\nlib/x.so.1\nmain.py\n");
}
