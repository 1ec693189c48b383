use serde_json::json;

use crate::harness::{Cluster, Finish, documented, eventually};

#[test]
fn a_backup_in_an_empty_folder_serves_the_same_workflows_to_the_same_agents() {
    let mut cluster = Cluster::start(2, "", "");
    cluster.user.write("word", "sesame");
    let word = std::fs::File::open(cluster.user.path("word")).unwrap();
    cluster.levada("secret set WORD").stdin(word).ends_with(0);
    let yaml = "functions: {f: {handler: main.f, secrets: [WORD]}}\nsteps: [{call: f}]";
    let python = |n| format!("import os\ndef f(): return [{n}, os.environ['WORD']]");
    (1..=2).for_each(|n| _ = cluster.deploy("w", yaml, &python(n)));
    let before = cluster.api().get("/v1/workflows").json(200);

    let follow = |cluster: &Cluster, heading| {
        let commands = documented("production.md", heading, "sh");
        let script = format!("systemctl() {{ :; }}\n{commands}");
        cluster.user.command("sh").args(["-ec", &script]).ends_with(0);
    };
    follow(&cluster, "Backing up");
    cluster.controller = None;
    std::fs::remove_dir_all(cluster.user.path("controller")).unwrap();
    follow(&cluster, "Restoring");
    cluster.start_controller();

    (0..2).for_each(|number| cluster.wait_for_status(number, "up"));
    assert_eq!(cluster.api().get("/v1/workflows").json(200), before);
    assert_eq!(cluster.agent(0).output("w", &json!({})), json!([2, "sesame"]));
    // The older version and the secret can only come from the backup.
    cluster.add_agent();
    cluster.levada("rollback w").ends_with(0);
    for agent in cluster.api().agents() {
        eventually("the rollback", || {
            (agent.output("w", &json!({})) == json!([1, "sesame"])).then_some(())
        });
    }
}

#[test]
fn agents_follow_a_controller_that_was_restored_from_an_older_backup() {
    let mut cluster = Cluster::start(2, "", "");
    let deploy = |cluster: &Cluster, n: u32| {
        cluster.user.write("word", format!("word {n}"));
        let word = std::fs::File::open(cluster.user.path("word")).unwrap();
        cluster.levada("secret set WORD").stdin(word).ends_with(0);
        let yaml = "functions: {f: {handler: main.f, secrets: [WORD]}}\nsteps: [{call: f}]";
        let python = format!("import os\ndef f(): return [{n}, os.environ['WORD']]");
        cluster.deploy("w", yaml, &python)
    };
    deploy(&cluster, 1);
    cluster.user.command("cp").args(["-a", "controller", "backup"]).ends_with(0);
    (2..6).for_each(|n| _ = deploy(&cluster, n));
    cluster.controller = None;
    std::fs::remove_dir_all(cluster.user.path("controller")).unwrap();
    std::fs::rename(cluster.user.path("backup"), cluster.user.path("controller")).unwrap();
    cluster.start_controller();

    let all_give = |n: u32| {
        let gives = |number| {
            cluster.agent(number).post("/v1/workflows/w/invoke", &json!({})).body
                == json!([n, format!("word {n}")]).to_string().as_bytes()
        };
        eventually("the controller's version", || (0..2).all(gives).then_some(()));
    };
    all_give(1);
    deploy(&cluster, 7);
    all_give(7);
}
