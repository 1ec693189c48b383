use serde_json::json;

use super::{CHAIN, CHAIN_PYTHON};
use crate::harness::{Api, Cluster, Finish, TOKEN, assert_says};

#[test]
fn each_role_reaches_its_routes_and_no_others() {
    let cluster = Cluster::start(1, "", "");
    cluster.deploy("chain", CHAIN, CHAIN_PYTHON);
    cluster.deploy("other", CHAIN, CHAIN_PYTHON);
    let run = format!(
        "/v1/runs/{}",
        cluster.agent(0).run("chain", &json!([1, 1]))["id"].as_str().unwrap()
    );
    let routes = [
        ("POST", "/v1/workflows/chain/invoke"),
        ("GET", &*run),
        ("GET", "/metrics"),
        ("GET", "/v1/prometheus/targets"),
        ("DELETE", "/v1/workflows/none"),
        ("POST", "/v1/tokens"),
        ("POST", "/v1/nodes/none/drain"),
    ];
    for (options, expected) in [
        ("admin", [200, 200, 200, 200, 404, 400, 404]),
        ("read", [403, 200, 200, 200, 403, 403, 403]),
        ("invoke", [200, 200, 403, 403, 403, 403, 403]),
        ("invoke --workflow chain", [200, 200, 403, 403, 403, 403, 403]),
        ("invoke --workflow other", [403; 7]),
        ("join", [403; 7]),
        ("admin --ttl 1ms", [401; 7]),
    ] {
        let (token, _) = cluster.levada(&format!("token create --role {options}")).ends_with(0);
        let api = Api::new(&cluster.agent(0).url, token.trim());
        let statuses = routes.map(|(method, path)| {
            api.send(method, path, "", if method == "POST" { b"[1, 1]" } else { b"" }).status
        });
        assert_eq!(statuses, expected, "{options}");
    }
}

#[test]
fn a_token_is_saved_by_login_kept_as_a_hash_and_ended_by_revoke() {
    let cluster = Cluster::start(1, "", "");
    let (user, url) = (&cluster.user, cluster.agent(0).url);
    let (token, _) = cluster.levada("token create --role read").ends_with(0);
    let login = |token: &str| {
        user.write("token", token);
        let mut command = user.levada(&format!("login {url}"));
        command.stdin(std::fs::File::open(user.path("token")).unwrap());
        command
    };
    assert_says(&login("wrong").fails(1), &["valid token"]);
    login(&format!("\u{feff}{}\r\n", token.trim())).ends_with(0);
    assert_says(&user.levada("nodes").ends_with(0).0, &["n0", " up "]);
    for file in ["controller/controller.json", "n0/cluster.json"] {
        let state = std::fs::read_to_string(user.path(file)).unwrap();
        assert!(!state.contains(token.split('.').nth(1).unwrap()) && !state.contains(TOKEN));
    }

    cluster.levada(&format!("token revoke {token}")).ends_with(0);
    assert_says(&user.levada("nodes").fails(1), &["valid token"]);
    let admin = &cluster.levada("token list --json").json()["tokens"][0]["id"];
    assert_says(
        &cluster.levada("token revoke").arg(admin.as_str().unwrap()).fails(1),
        &["last admin token"],
    );
}
