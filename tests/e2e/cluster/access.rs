use std::net::SocketAddr;
use std::process::Command;
use std::time::Duration;

use levada_net::link;
use levada_net::tls::{Admit, Credentials, node_name};
use levada_proto::NodeId;
use levada_proto::control::Identity;
use levada_proto::control::Membership;
use levada_system::stored;
use serde_json::json;

use super::{CHAIN, CHAIN_PYTHON};
use crate::harness::{Api, Cluster, Finish, TOKEN, User, assert_says, eventually, isolated};

/// Each with the roles besides `admin` that may use it. `RUN` is one of `chain`.
const ROUTES: [(&str, &str); 49] = [
    ("POST /v1/workflows/chain/runs", "invoke deploy"),
    ("POST /v1/workflows/chain/invoke", "invoke deploy"),
    ("POST /v1/workflows/%63hain/invoke", "invoke deploy"),
    ("GET /v1/runs/RUN", "invoke read deploy"),
    ("GET /v1/runs/RUN/blobs/0", "invoke read deploy"),
    ("POST /v1/runs/RUN/cancel", "invoke deploy"),
    ("POST /v1/runs/RUN/redrive", "invoke deploy"),
    ("POST /v1/runs/RUN/signals/go", "invoke signal deploy"),
    ("GET /v1/runs/RUN/steps", "read deploy"),
    ("GET /v1/runs/RUN/logs", "read deploy"),
    ("POST /v1/runs/RUN/rerun", "invoke deploy"),
    ("GET /v1/runs/RUN/input", "read deploy"),
    ("GET /v1/runs/RUN/input/blobs/0", "read deploy"),
    ("GET /v1/runs/RUN/steps/a", "read deploy"),
    ("GET /v1/runs/RUN/values/0", "read deploy"),
    ("GET /v1/runs/RUN/values/0/blobs/0", "read deploy"),
    ("GET /v1/runs", "read deploy"),
    ("POST /v1/runs/cancel", "deploy"),
    ("POST /v1/runs/redrive", "deploy"),
    ("GET /v1/schedules", "read deploy"),
    ("POST /v1/workflows/chain/schedules/pause", "deploy"),
    ("POST /v1/workflows/chain/schedules/resume", "deploy"),
    ("POST /v1/workflows/chain/schedules/backfill", "deploy"),
    ("DELETE /v1/workflows/chain/schedules/backfill", "deploy"),
    ("GET /v1/workflows/chain/versions", "read deploy"),
    ("GET /v1/token", "deploy invoke signal read metrics hook join"),
    ("GET /v1/usage", "read deploy"),
    ("GET /v1/workflows/chain/graph", "read deploy"),
    ("GET /v1/workflows", "read deploy"),
    ("GET /v1/workflows/chain/plan", "read deploy"),
    ("GET /v1/workflows/chain/memory", "read deploy"),
    ("PUT /v1/workflows/chain", "deploy"),
    ("DELETE /v1/workflows/chain-2", ""),
    ("POST /v1/workflows/chain/rollback", "deploy"),
    ("GET /v1/nodes", "read deploy"),
    ("DELETE /v1/nodes/none", ""),
    ("POST /v1/nodes/none/drain", ""),
    ("DELETE /v1/nodes/none/drain", ""),
    ("GET /v1/secrets", "read deploy"),
    ("PUT /v1/secrets/none", "deploy"),
    ("DELETE /v1/secrets/none", ""),
    ("GET /v1/tokens", "read"),
    ("POST /v1/tokens", ""),
    ("DELETE /v1/tokens/none", ""),
    ("GET /v1/audit", "read deploy"),
    ("GET /v1/prometheus/targets", "read metrics"),
    ("GET /metrics", "read metrics"),
    ("GET /openapi.json", "read deploy"),
    ("POST /run", "invoke deploy"),
];

/// Returns true if a token of that role, for `chain` or for other workflows, may use the route.
fn is_allowed((route, roles): (&str, &str), role: &str, pattern: Option<&str>) -> bool {
    let is_about_chain = route.contains("chain") || route.contains("RUN") || route == "POST /run";
    let is_barred = match pattern {
        None => false,
        Some(_) if route.contains('%') || route.contains("tokens") => true,
        Some(pattern) => is_about_chain && !pattern.starts_with("ch"),
    };
    role == "admin" || roles.contains(role) && !is_barred
}

#[test]
fn every_route_refuses_no_token_and_the_wrong_role() {
    let cluster = Cluster::start(2, "", "");
    cluster.deploy("chain", CHAIN, CHAIN_PYTHON);
    let run = cluster.agent(0).run("chain", &json!([1, 1]));
    let create =
        |options: &str| cluster.levada(&format!("token create --role {options}")).ends_with(0).0;
    let mut tokens = vec![
        (create("admin"), "admin", None),
        (create("hook --workflow chain"), "hook", None),
        (create("join"), "join", None),
        (create("admin --ttl 1ms"), "unknown", None),
        ("wrong".into(), "unknown", None),
        (String::new(), "unknown", None),
    ];
    for role in ["deploy", "invoke", "signal", "read", "metrics"] {
        for pattern in [None, Some("chain"), Some("ch*"), Some("other"), Some("*63hain")] {
            let limit = pattern.map(|pattern| format!(" --workflow {pattern}")).unwrap_or_default();
            tokens.push((create(&format!("{role}{limit}")), role, pattern));
        }
    }
    // At the run's home, through another agent, and at the controller.
    for (daemon, is_agent) in
        [(cluster.agent(0), true), (cluster.agent(1), true), (cluster.api(), false)]
    {
        for ((token, role, pattern), row @ (route, _)) in
            tokens.iter().flat_map(|token| ROUTES.map(|route| (token, route)))
        {
            let (method, path) = route.split_once(' ').unwrap();
            let path = path.replace("RUN", run["id"].as_str().unwrap());
            let answer = Api::new(&daemon.url, token.trim()).send(
                method,
                &path,
                "",
                match (method, &*path) {
                    (_, "/run") => br#"{"workflow": "chain", "input": [1, 1]}"#,
                    ("POST", _) => b"[1, 1]",
                    _ => b"",
                },
            );
            let said = String::from_utf8_lossy(&answer.body);
            match (*role, answer.status) {
                ("unknown", status) => assert_eq!(status, 401, "{route}"),
                // It knows no run, and only says where to go.
                (_, 307) if !is_agent && is_allowed(row, role, None) && !route.contains("hain") => {
                }
                (_, status) if is_allowed(row, role, *pattern) => {
                    assert!(
                        ![401, 403, 405].contains(&status) && !said.contains("no such route"),
                        "{role}, {route}: {said}"
                    )
                }
                (_, status) => assert_eq!(status, 403, "{role} for {pattern:?}, {route}"),
            }
        }
        assert_eq!(daemon.get("/peer/keys/chain/0").status, 404);
    }
    let documented =
        std::fs::read_to_string(crate::harness::repository().join("docs/http.md")).unwrap();
    let rows = documented
        .lines()
        .filter(|line| line.starts_with("| `"))
        .map(|row| row.split('|').nth(1).unwrap());
    for route in rows
        .flat_map(|cell| cell.split('`'))
        .filter(|text| text.contains(" /v1/") && !text.contains("hooks"))
    {
        let is_example = |tested: &str| {
            let (ours, theirs) = (route.split('/'), tested.split('/'));
            ours.clone().count() == theirs.clone().count()
                && ours.zip(theirs).all(|(part, given)| part == given || part.starts_with('{'))
        };
        assert!(ROUTES.iter().any(|(tested, _)| is_example(tested)), "{route} is not tested");
    }
}

#[test]
fn a_runs_id_cannot_be_guessed() {
    let cluster = Cluster::start(1, "", "");
    cluster.deploy("app", "steps: [{value: '${ input }'}]", "");
    let api = cluster.agent(0);
    let ids = ["mine", "theirs"].map(|key| api.with_key(key).run("app", &json!(key))["id"].take());
    let [(_, my_nonce), (their_start, their_nonce)] =
        ids.each_ref().map(|id| id.as_str().unwrap().rsplit_once('-').unwrap());
    assert_eq!((my_nonce.len(), their_nonce.len()), (16, 16));
    for guess in [their_start.to_owned(), format!("{their_start}-{my_nonce}")] {
        assert_eq!(api.get(&format!("/v1/runs/{guess}")).status, 404);
    }
    let refusal = api.with_key("theirs").post("/v1/workflows/app/runs", &json!("other")).json(422);
    assert!(!refusal.to_string().contains(their_nonce), "{refusal}");
}

#[test]
fn an_agent_takes_only_members_with_the_clusters_certificate_for_peers() {
    let (mut cluster, other) = (Cluster::start(2, "", ""), Cluster::start(1, "", ""));
    let identity = |cluster: &Cluster| {
        stored::load::<Membership>(&cluster.user.path("n0/node.json")).unwrap().unwrap().identity
    };
    let (own, foreign) = (identity(&cluster), identity(&other));
    cluster.agents[0] = None;
    let target: SocketAddr = format!("{}.11:7400", cluster.network).parse().unwrap();
    let is_greeted = |identity: &Identity, claim: u16| {
        let greet = async {
            let socket = std::net::UdpSocket::bind("127.0.0.1:0")?;
            let endpoint =
                link::endpoint(socket, &Credentials::new(identity).unwrap(), Admit::Members)?;
            let (mut send, mut receive) =
                link::connect(&endpoint, target, &node_name(NodeId(1))).await?.open_bi().await?;
            link::write_frame(&mut send, &NodeId(claim)).await?;
            tokio::time::timeout(Duration::from_secs(5), link::read_frame::<NodeId>(&mut receive))
                .await?
        };
        tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .unwrap()
            .block_on(greet)
            .is_ok()
    };
    eventually("a member to be greeted", || is_greeted(&own, 0).then_some(()));
    assert!(!is_greeted(&Identity { root: own.root.clone(), ..foreign }, 0));
    assert!(!is_greeted(&own, 1));
    cluster.wait_for_status(0, "down");
    cluster.levada("drain n0 --remove --lose-runs").ends_with(0);
    assert!(!is_greeted(&own, 0));
}

#[test]
fn the_operators_certificate_is_shown_for_its_names_and_can_be_renewed() {
    isolated(|| {
        let user = User::new();
        Command::new("ip").args("addr add 10.0.0.1/32 dev lo".split(' ')).ends_with(0);
        let issue = |copy: &str| {
            let made = rcgen::generate_simple_self_signed(["levada.example".to_owned()]).unwrap();
            user.write("own.key", made.signing_key.serialize_pem());
            ["own.pem", copy].iter().for_each(|file| user.write(file, made.cert.pem()));
        };
        issue("first.pem");
        let options = "controller --data-dir c --listen 10.0.0.1:7400 --tls-cert own.pem";
        assert_says(&user.levada(options).fails(2), &["--tls-key"]);
        assert_says(
            &user.levada(&format!("{options} --tls-key own.pem")).fails(1),
            &["cannot read own.pem"],
        );
        let mut controller = user.spawn(&mut user.levada(&format!("{options} --tls-key own.key")));
        controller.wait_for("the controller is at");
        let trusts = |root: &str, name: &str| {
            let script = format!(
                "import socket, ssl; ssl.create_default_context(cafile='{root}').wrap_socket(socket.create_connection(('10.0.0.1', 7400)), server_hostname='{name}')"
            );
            user.command("python3").args(["-c", &script]).output().unwrap().status.success()
        };
        assert!(trusts("first.pem", "levada.example") && trusts("c/ca.pem", "10.0.0.1"));
        issue("second.pem");
        eventually("the renewal", || trusts("second.pem", "levada.example").then_some(()));

        // The command line goes on checking the cluster's own, by the pin in its token.
        user.write("hosts", "10.0.0.1 levada.example\n");
        Command::new("mount").arg("--bind").arg(user.path("hosts")).arg("/etc/hosts").ends_with(0);
        let token = std::fs::read_to_string(user.path("c/admin-token")).unwrap();
        user.levada("nodes --url https://levada.example:7400")
            .env("LEVADA_TOKEN", token)
            .ends_with(0);
    });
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
