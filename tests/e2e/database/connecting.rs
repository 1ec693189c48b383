//! Reaching the database, and what stays hidden on the way.

use levada_rig::Postgres;
use serde_json::json;

use crate::harness::{Cluster, Finish, User, assert_says, own_address};

#[test]
fn the_password_is_in_no_log_route_or_function_and_secrets_are_sealed() {
    let Some((postgres, mut cluster)) = Cluster::with_database(0, "") else { return };
    let (join, _) = cluster.levada("token create --role join").ends_with(0);
    let mut agent = cluster.agent_command(0, &format!("--log-level debug --join {join}"));
    cluster.agents.push(Some(cluster.user.spawn(agent.env("LEVADA_DATABASE", postgres.url()))));
    cluster.wait_for_status(0, "up");
    let yaml = "functions: {f: {handler: main.f}}\nsteps: [{call: f}]";
    cluster.deploy("hush", yaml, "import os\ndef f(): return dict(os.environ)");

    let mut texts = vec![cluster.agent(0).output("hush", &json!({})).to_string()];
    for api in [cluster.api(), cluster.agent(0)] {
        for path in ["/v1/nodes", "/v1/usage", "/v1/audit", "/v1/runs", "/metrics"] {
            texts.push(String::from_utf8(api.get(path).body).unwrap());
        }
    }
    texts.push(String::from_utf8(cluster.levada("doctor").output().unwrap().stdout).unwrap());
    texts.extend([&cluster.controller, &cluster.agents[0]].map(|it| it.as_ref().unwrap().log()));
    for text in texts {
        assert!(!text.contains(Postgres::PASSWORD), "{text}");
    }
    let state = postgres.query("select encode(sealed, 'escape') from levada.leader");
    assert!(state.len() > 1000 && !state.contains("hush") && !state.contains("CERTIFICATE"));
}

#[test]
fn a_database_that_cannot_be_used_is_refused_with_the_cause() {
    let Some((postgres, _cluster)) = Cluster::with_database(0, "") else { return };
    let refusal = |url: String| {
        let options = format!("--data-dir new --listen 127.0.0.1:0 --database {url}");
        let said = User::new().levada(&format!("controller {options}")).fails(1);
        assert!(!said.contains("sesame"), "{said}");
        said
    };
    let url = postgres.url();
    assert_says(&refusal(url.replace("open-", "shut-")), &["password authentication failed"]);
    assert_says(&refusal(Postgres::url_of(&[own_address()])), &["refused"]);
    assert_says(&refusal(format!("{url}?sslmode=require")), &["TLS"]);
    assert_says(&refusal(url.clone()), &["--join"]);
    postgres.query("update levada.installation set version = 99, oldest_version = 99");
    assert_says(&refusal(url), &["a newer Levada"]);
}

#[test]
fn every_daemon_checks_the_certificate_and_finds_the_live_host() {
    let Some(mut postgres) = Postgres::start_at(own_address()) else { return };
    let made = || rcgen::generate_simple_self_signed([postgres.address.ip().to_string()]).unwrap();
    let (own, other, user) = (made(), made(), User::new());
    postgres.write("server.crt", &own.cert.pem());
    postgres.write("server.key", &own.signing_key.serialize_pem());
    postgres.write("pg_hba.conf", "local all all trust\nhostssl all all all scram-sha-256\n");
    postgres.set("ssl", "on");
    postgres.restart();
    user.write("own.pem", own.cert.pem());
    user.write("other.pem", other.cert.pem());
    let url = Postgres::url_of(&[own_address(), postgres.address]);
    let option = |root| format!("--database {url}?sslmode=verify-full&sslrootcert={root}");

    let wrong = format!("controller --data-dir new --listen 127.0.0.1:0 {}", option("other.pem"));
    assert_says(&user.levada(&wrong).fails(1), &["certificate"]);
    let cluster = Cluster::of(user, "process", 1, &option("own.pem"), "");
    cluster.deploy("one", "steps: [{value: 1}]", "");
    assert_eq!(cluster.agent(0).output("one", &json!({})), 1);
    assert_eq!(postgres.query("select count(*) from levada.runs"), "1");
}
