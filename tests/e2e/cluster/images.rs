//! Which image a version runs, and how it gets to a node.

use std::collections::BTreeMap;
use std::sync::Mutex;

use levada_rig::Containerd;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::harness::{
    Api, Cluster, Finish, FlakyProxy, Front, User, assert_says, eventually, under_load,
};

const YAML: &str = "functions: {f: {handler: main.f}, g: {handler: main.f, avoid: f}}
steps: [{call: f}, {call: g}]\noutput: '${ [f, g] }'";
const ONE_STEP: &str = "functions: {f: {handler: main.f}}\nsteps: [{call: f}]";
const PYTHON: &str = "import os\ndef f(): return os.environ.get('BUILD', 'first')";
const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";

fn host_of(containerd: &Containerd) -> &str {
    containerd.image().split('/').next().unwrap()
}

/// Pushes the tag anew, with the same layers and another `BUILD`.
fn push(containerd: &Containerd, build: &str) {
    let registry = Api::new(&format!("http://{}", host_of(containerd)), "");
    let http: ureq::Agent = ureq::Agent::config_builder().proxy(None).build().into();
    let get = |kind: &str, name: &Value| -> Value {
        let request =
            http.get(format!("{}/v2/python/{kind}/{}", registry.url, name.as_str().unwrap()));
        let request = request
            .header("accept", MANIFEST)
            .header("accept", "application/vnd.oci.image.index.v1+json");
        serde_json::from_reader(request.call().unwrap().into_body().into_reader()).unwrap()
    };
    let mut manifest = get("manifests", &json!("test"));
    if manifest["manifests"].is_array() {
        manifest = get("manifests", &manifest["manifests"][1]["digest"]);
    }
    let mut config = get("blobs", &manifest["config"]["digest"]);
    config["config"]["Env"] = json!(["PATH=/usr/bin:/bin", format!("BUILD={build}")]);
    let config = config.to_string();
    let digest = format!("sha256:{}", hex::encode(Sha256::digest(&config)));
    let upload = registry.send("POST", "/v2/python/blobs/uploads/", "", b"");
    let place = upload.headers["location"].to_str().unwrap().trim_start_matches(&registry.url);
    let put = |path: &str, kind, body: &str| {
        assert_eq!(registry.send("PUT", path, kind, body.as_bytes()).status, 201)
    };
    put(&format!("{place}&digest={digest}"), "application/octet-stream", &config);
    (manifest["config"]["digest"], manifest["config"]["size"]) =
        (digest.into(), config.len().into());
    put("/v2/python/manifests/test", MANIFEST, &manifest.to_string());
}

fn images(containerd: &Containerd) -> usize {
    containerd.ctr(&["images", "list", "--quiet"]).lines().count()
}

#[test]
fn a_version_runs_one_image_on_every_node_whatever_becomes_of_its_tag() {
    let Some(second) = Containerd::start() else { return };
    let Some(mut first) = Containerd::start() else { return };
    first.make_image_writable();
    let mut cluster = Cluster::of(User::with(&first), "containerd", 1, "", "");
    let version_of = |said: String| said.split_whitespace().nth(1).unwrap().to_owned();
    let old = version_of(cluster.deploy("app", YAML, PYTHON));
    let deploy = |cluster: &Cluster| cluster.levada("deploy app").ends_with(0).0;
    assert_says(&deploy(&cluster), &["unchanged"]);

    let (api, seen) = (cluster.agent(0), Mutex::new(BTreeMap::new()));
    let run = |_| {
        let run = api.run("app", &json!({}));
        let (version, output) = (run["version"].as_str().unwrap().to_owned(), &run["output"]);
        assert!(output[0].is_string() && output[0] == output[1], "{run}");
        assert_eq!(*seen.lock().unwrap().entry(version).or_insert(output[0].clone()), output[0]);
        std::thread::sleep(std::time::Duration::from_millis(20));
    };
    let new = under_load(2, run, || {
        push(&first, "second");
        // This node first pulls after the tag has moved.
        let (join, _) = cluster.levada("token create --role join").ends_with(0);
        let mut agent = cluster.agent_command(1, &format!("--join {join}"));
        cluster
            .agents
            .push(Some(cluster.user.spawn(agent.env("CONTAINERD_ADDRESS", second.address()))));
        eventually("both nodes", || (cluster.agents_at_work("app").len() == 2).then_some(()));
        assert_eq!(api.output("app", &json!({})), json!(["first", "first"]));
        let new = version_of(deploy(&cluster));
        run(0);
        new
    });
    assert_eq!(*seen.lock().unwrap(), [(old, json!("first")), (new, json!("second"))].into());
    let kept = cluster.levada("versions app --json").json();
    let [now, before] = [0, 1].map(|age| &kept["versions"][age]["images"][0]);
    assert_eq!([&now["image"], &before["image"]], [first.image(); 2]);
    assert!(
        now["digest"].as_str().unwrap().starts_with("sha256:") && now["digest"] != before["digest"]
    );
    let requests = first.registry_requests().len();
    cluster.levada("rollback app").ends_with(0);
    assert_eq!(api.output("app", &json!({})), json!(["first", "first"]));
    assert_eq!(first.registry_requests().len(), requests, "a rollback needs no registry");

    eventually("one image a node", || ([images(&first), images(&second)] == [1, 1]).then_some(()));
    cluster.levada("delete app").ends_with(0);
    eventually("no image", || (images(&first) + images(&second) == 0).then_some(()));
    assert_eq!(first.ctr(&["content", "list", "--quiet"]), "");
}

#[test]
fn an_imported_image_needs_no_registry_and_is_never_removed() {
    let Some(containerd) = Containerd::start() else { return };
    containerd.ctr(&["images", "pull", "--plain-http", containerd.image()]);
    containerd.ctr(&["images", "tag", containerd.image(), "127.0.0.1:1/own:1"]);
    let cluster = Cluster::of(User::with(&containerd), "containerd", 1, "", "");
    cluster.user.workflow(
        "app",
        &format!("defaults: {{image: '127.0.0.1:1/own:1'}}\n{ONE_STEP}"),
        PYTHON,
    );
    assert_says(&cluster.levada("deploy app").ends_with(0).1, &["the node's own copy"]);
    assert_eq!(cluster.agent(0).output("app", &json!({})), "first");
    assert_eq!(images(&containerd), 3);
    cluster.levada("delete app").ends_with(0);
    eventually("its own images alone", || (images(&containerd) == 2).then_some(()));
}

/// Runs a workflow whose image is at `images.test`, for which `hosts.toml` has these settings.
fn run_through(user: &User, settings: &str) -> std::process::Command {
    user.write("hosts/images.test/hosts.toml", settings);
    user.workflow(
        "job",
        &format!("defaults: {{image: 'images.test/python:test'}}\n{ONE_STEP}"),
        PYTHON,
    );
    let mut run = user.levada("run job --runtime containerd");
    run.env("LEVADA_HOSTS_DIR", user.path("hosts")).env("DOCKER_CONFIG", user.path("docker"));
    run
}

#[test]
fn a_pull_from_a_mirror_that_is_slow_refuses_and_cuts_goes_on_where_it_stopped() {
    let Some(containerd) = Containerd::start() else { return };
    let (user, proxy) = (User::with(&containerd), FlakyProxy::start(host_of(&containerd)));
    let settings = format!("server = 'http://127.0.0.1:1'\n[host.'http://{}']", proxy.address);
    assert_eq!(run_through(&user, &settings).json(), "first");
    assert_eq!(proxy.faults(), ["a refusal", "a cut download"]);
    assert!(containerd.registry_requests().iter().all(|path| path.ends_with("?ns=images.test")));
    assert_eq!(containerd.partial_answers(), 1);
}

#[test]
fn a_registry_may_have_a_private_authority_and_take_an_identity_token() {
    let Some(containerd) = Containerd::start() else { return };
    let user = User::with(&containerd);
    let front = Front::start(&user, &format!("http://{}", host_of(&containerd)));
    let log_in = |token| {
        user.write(
            "docker/config.json",
            json!({"auths": {&front.address: {"identitytoken": token}}}).to_string(),
        );
    };
    let server = format!("server = 'https://{}'", front.address);
    assert_says(&run_through(&user, &server).fails(1), &["cannot pull", "certificate"]);
    let trusted = format!("{server}\nca = '../../front.crt'");
    log_in("stale");
    assert_says(
        &run_through(&user, &trusted).fails(1),
        &["token service", "that login has expired"],
    );
    log_in("identity");
    assert_eq!(run_through(&user, &trusted).json(), "first");
}
