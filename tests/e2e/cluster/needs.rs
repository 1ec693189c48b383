//! `node_labels`, `volumes` and `devices`.

use std::collections::BTreeSet;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::{
    Api, Cluster, Finish, User, assert_says, documented, eventually, in_both_runtimes,
};

const PYTHON: &str = "
import levada, os, time
def where(): return levada.context().node
def use(name):
    try:
        with open(f'/data/{name}', 'a') as file: file.write('!')
    except OSError as error:
        return [open('/data/genome').read(), error.strerror]
    return open(f'/data/{name}').read()
def devices(seconds):
    time.sleep(seconds)
    names = ['CUDA_VISIBLE_DEVICES', 'LEVADA_DEVICES_GPU', 'DRIVER']
    files = sorted(name for name in os.listdir('/dev') if name.startswith('nvidia'))
    zeros = [open(f'/dev/{name}', 'rb').read(2).hex() for name in files]
    library = os.path.exists('/opt/driver/libcuda.so')
    return [os.getpid(), [os.environ.get(name) for name in names], files, zeros, library]
";

const PINNED: &str = "
functions:
  anywhere: {handler: main.where}
  pinned: {handler: main.where, node_labels: {gpu: a100}}
steps: [{call: anywhere}, {call: pinned}]";

/// Starts a cluster with an agent for each of these files.
fn cluster_with(user: User, runtime: &str, configs: &[&str]) -> Cluster {
    let mut cluster = Cluster::of(user, runtime, 0, "", "");
    for (number, config) in configs.iter().enumerate() {
        let config = config.replace("HOME", &cluster.user.path("").to_string_lossy());
        cluster.user.write(&format!("n{number}.toml"), config);
        let (join, _) = cluster.levada("token create --role join").ends_with(0);
        cluster.agents.push(None);
        cluster.start_agent(number, &format!("--config n{number}.toml --join {join}"));
        cluster.wait_for_status(number, "up");
    }
    cluster
}

fn start(api: &Api, workflow: &str) -> String {
    let run = api.post(&format!("/v1/workflows/{workflow}/runs"), &json!({})).json(202);
    format!("/v1/runs/{}", run["id"].as_str().unwrap())
}

fn wait_until_queued(api: &Api, run: &str, step: &str) {
    eventually("the step to wait", || {
        let steps = api.get(&format!("{run}/steps")).json(200);
        let mut steps = steps["steps"].as_array().unwrap().iter();
        steps.any(|it| it["step"] == step && it["status"] == "queued").then_some(())
    });
}

fn stop_agent(cluster: &mut Cluster, number: usize) {
    let mut agent = cluster.agents[number].take().unwrap();
    agent.signal(Signal::KILL);
    agent.wait();
}

#[test]
fn a_pinned_step_waits_for_its_node_and_runs_on_no_other() {
    let labelled = "labels = {gpu = 'a100'}";
    let mut cluster =
        cluster_with(User::new(), "process", &["labels = {gpu = 't4'}", "", labelled]);
    cluster.deploy("app", PINNED, PYTHON);
    let api = cluster.agent(0);
    (0..25).for_each(|_| assert_eq!(api.output("app", &json!({})), "n2"));
    cluster.wait_for_plan("app", |plan| plan["strategy"] == "grouped" || plan["revision"] == 2);
    assert_eq!(api.output("app", &json!({})), "n2");
    assert_says(&cluster.levada("nodes").ends_with(0).0, &["LABELS", "gpu=a100"]);

    stop_agent(&mut cluster, 2);
    let [waiting, cancelled] = [(); 2].map(|()| start(&api, "app"));
    wait_until_queued(&api, &waiting, "pinned");
    wait_until_queued(&api, &cancelled, "pinned");
    assert_eq!(
        api.post(&format!("{cancelled}/cancel"), &Value::Null).json(200)["status"],
        "cancelled"
    );
    cluster.wait_for_plan("app", |plan| plan["warnings"].to_string().contains("can run `pinned`"));
    cluster.user.workflow("app", PINNED, &format!("import no_such_module{PYTHON}"));
    assert_says(&cluster.levada("deploy app").fails(1), &["`pinned` cannot be loaded", "n2"]);
    cluster.start_agent(2, "--config n2.toml");
    assert_eq!(api.get(&format!("{waiting}?wait=true")).json(200)["output"], "n2");
    cluster.wait_for_plan("app", |plan| plan["warnings"] == json!([]));
}

#[test]
fn a_run_of_a_version_that_only_its_home_still_has_reaches_its_node() {
    let mut cluster = cluster_with(User::new(), "process", &["", "labels = {gpu = 'a100'}"]);
    cluster.deploy("app", &PINNED.replace("{call: anywhere}", "{wait: go}"), PYTHON);
    let run = start(&cluster.agent(0), "app");
    stop_agent(&mut cluster, 0);
    cluster.levada("delete app").ends_with(0);
    cluster.start_agent(0, "--config n0.toml");
    let packs = |dir: &str| std::fs::read_dir(cluster.user.path(dir)).unwrap().count();
    // The version comes back while the run needs it, and goes with the run.
    let api = cluster.agent(0);
    api.post(&format!("{run}/signals/go"), &json!({})).json(202);
    assert_eq!(api.get(&format!("{run}?wait=true")).json(200)["output"], "n1");
    eventually("the version to go", || {
        (packs("n1/packs") + packs("controller/packs") == 0).then_some(())
    });

    let failing = PINNED.replace("main.where, node", "main.once, node");
    let once = "def once():\n    os.stat('../mended')\n    return where()";
    cluster.deploy("app", &failing, &format!("{PYTHON}{once}"));
    let failed = api.run("app", &json!({}));
    assert_eq!(failed["status"], "failed");
    cluster.levada("delete app").ends_with(0);
    eventually("the version to go", || {
        (packs("n1/packs") + packs("controller/packs") == 0).then_some(())
    });
    cluster.user.write("mended", "");
    let redrive = format!("/v1/runs/{}/redrive?wait=true", failed["id"].as_str().unwrap());
    assert_eq!(api.post(&redrive, &Value::Null).json(200)["output"], "n1");
}

#[test]
fn a_deploy_that_fits_no_node_is_refused_with_each_nodes_cause() {
    let rich = "memory = '1Gi'
labels = {gpu = 'a100'}
volumes.genomes = {path = 'HOME', workflows = ['bio-*']}
devices.gpu = {each = ['/dev/zero']}";
    let cluster = cluster_with(User::new(), "process", &["memory = '8Gi'", rich]);
    for (settings, cause) in [
        ("node_labels: {gpu: h100}", "n0 has no label `gpu`; n1 has `gpu: a100`, not `h100`"),
        ("devices: {gpu: 2}", "n0 has no `gpu` devices; n1 has 1 `gpu` device(s), not 2"),
        ("devices: {gpus: 1}", "n1 has no `gpus` devices, only `gpu`"),
        ("volumes: {/data: genomes}", "n1 does not let `app` use its volume `genomes`"),
        ("memory: 9Gi", "n0 has 8192 MiB, less than its `memory` of 9216 MiB"),
        ("memory: 2Gi, devices: {gpu: 1}", "n0 has no `gpu` devices; n1 has 1024 MiB"),
    ] {
        let yaml =
            format!("functions: {{f: {{handler: main.where, {settings}}}}}\nsteps: [{{call: f}}]");
        cluster.user.workflow("app", &yaml, PYTHON);
        assert_says(&cluster.levada("deploy app").fails(1), &["no node can run `f`", cause]);
    }
    assert_says(&cluster.user.levada("run app").fails(1), &["no node can run `f`", "--config"]);
    let (token, _) = cluster.levada("token create --role deploy --workflow web-*").ends_with(0);
    let volumes = |api: Api| api.get("/v1/nodes").json(200)["nodes"][1]["volumes"].take();
    assert_eq!(volumes(cluster.api()), json!(["genomes"]));
    assert_eq!(volumes(Api::new(&cluster.api().url, token.trim())), json!([]));
}

#[test]
fn a_mistake_in_what_an_agent_offers_names_its_setting() {
    let user = User::new();
    user.write("cdi/broken.yaml", "kind: [");
    for (config, pieces) in [
        ("labels = {gpu = 'a 100'}", &["`labels.gpu`", "`a 100` must be"][..]),
        ("volumes.v = {path = 'data'}", &["`volumes.v`", "absolute"]),
        ("volumes.v = {path = '/no/such'}", &["`volumes.v`", "cannot find /no/such"]),
        ("volumes.v = {path = '/', writeable = true}", &["line 1", "`writable`"]),
        ("volumes.v = {path = '/', workflows = ['a b']}", &["`volumes.v`", "pattern"]),
        ("devices.gpu = {each = ['/etc/passwd']}", &["`devices.gpu`", "not a device file"]),
        ("devices.gpu = {each = ['/dev/zero', '/dev/zero']}", &["listed twice"]),
        ("devices.gpu = 2", &["line 1", "a table such as {each"]),
        ("devices.gpu = {each = ['gpu0']}", &["`gpu0` is neither"]),
        (
            "cdi_dirs = ['cdi']\ndevices.gpu = {each = ['a.com/b=0']}",
            &["has `a.com/b=0`", "broken.yaml"],
        ),
    ] {
        user.write("agent.toml", config);
        assert_says(&user.levada("agent --config agent.toml").fails(2), pieces);
    }
}

#[test]
fn a_volume_is_at_its_path_and_is_written_only_if_the_node_allows() {
    let yaml = "
functions:
  reads: {handler: main.use, volumes: {/data: genomes}}
  writes: {handler: main.use, volumes: {/data: results}}
steps: [{call: reads, with: {name: genome}}, {call: writes, with: {name: out}}]
output: ${ [reads, writes] }";
    in_both_runtimes(|user, runtime| {
        let config = "volumes.genomes = {path = 'HOMEgenomes'}
volumes.results = {path = 'HOMEresults', writable = true}";
        let user = user.another();
        user.write("genomes/genome", "GATTACA");
        user.write("results/out", "done");
        user.command("chmod").args(["-R", "a+rwX", "genomes", "results"]).ends_with(0);
        let cluster = cluster_with(user, runtime, &["", config]);
        cluster.deploy("app", yaml, PYTHON);
        let output = cluster.agent(0).output("app", &json!({}));
        assert_eq!(output, json!([["GATTACA", "Read-only file system"], "done!"]));
        assert_eq!(std::fs::read_to_string(cluster.user.path("results/out")).unwrap(), "done!");
    });
}

#[test]
fn each_instance_has_a_device_to_itself_named_by_a_path_or_by_cdi() {
    if !rustix::process::geteuid().is_root() {
        return levada_rig::skip("making device files needs root");
    }
    let yaml = "
functions:
  model: {handler: main.devices, devices: {gpu: 1}}
  other: {handler: main.devices, devices: {gpu: 2}}
  plain: {handler: main.devices}
steps:
  - {id: all, foreach: [2, 2, 2, 2], as: s, steps: [{call: model, with: {seconds: '${ s }'}}]}
  - {call: other, with: {seconds: 0}}
  - {call: plain, with: {seconds: 0}}
output: ${ [all, other, plain] }";
    let specification = "
cdiVersion: 0.6.0
kind: nvidia.com/gpu
devices:
  - name: '1'
    containerEdits:
      deviceNodes: [{path: /dev/nvidia1, hostPath: 'HOMEnvidia1'}]
containerEdits:
  env: [DRIVER=loaded]
  mounts: [{hostPath: 'HOMEdriver', containerPath: /opt/driver, options: [ro, bind]}]
  hooks: [{hookName: createContainer, path: /bin/sh, args: [sh, -c, 'touch \"HOMEhooked\"']}]";
    in_both_runtimes(|user, runtime| {
        let user = user.another();
        let home = user.path("").to_string_lossy().into_owned();
        // Both stand-ins read as /dev/zero does.
        for name in ["nvidia0", "nvidia1"] {
            user.command("mknod").args([name, "c", "1", "5"]).ends_with(0);
        }
        user.write("driver/libcuda.so", "");
        user.write("cdi/nvidia.yaml", specification.replace("HOME", &home));
        let config =
            "cdi_dirs = ['HOMEcdi']\ndevices.gpu = {each = ['HOMEnvidia0', 'nvidia.com/gpu=1']}";
        let cluster = cluster_with(user, runtime, &[config]);
        cluster.deploy("app", yaml, PYTHON);
        let output = cluster.agent(0).output("app", &json!({}));
        let seen = |call: &Value| json!(call.as_array().unwrap()[1..]).to_string();
        let models = BTreeSet::from_iter(output[0].as_array().unwrap().iter().map(seen));
        let wanted = match runtime {
            "process" => [
                json!([["0", format!("{home}nvidia0"), null], [], [], false]),
                json!([["1", "nvidia.com/gpu=1", "loaded"], [], [], false]),
                json!([
                    ["0,1", format!("{home}nvidia0,nvidia.com/gpu=1"), "loaded"],
                    [],
                    [],
                    false
                ]),
            ],
            _ => [
                json!([["0", "/dev/nvidia0", null], ["nvidia0"], ["0000"], false]),
                json!([["0", "nvidia.com/gpu=1", "loaded"], ["nvidia1"], ["0000"], true]),
                json!([
                    ["0,1", "/dev/nvidia0,nvidia.com/gpu=1", "loaded"],
                    ["nvidia0", "nvidia1"],
                    ["0000", "0000"],
                    true
                ]),
            ],
        };
        let [first, second, both] = wanted.map(|call| call.to_string());
        assert_eq!((models, seen(&output[1])), (BTreeSet::from([first, second]), both));
        assert_eq!(seen(&output[2]), json!([["", null, null], [], [], false]).to_string());
        assert_eq!(cluster.user.path("hooked").exists(), runtime == "containerd");
    });
}

#[test]
fn the_manuals_example_runs_on_its_node() {
    let config = documented("placement.md", "Run a step where the GPU or the data is", "toml")
        .replace("/srv/", "HOME")
        .replace(r#""nvidia.com/gpu=0", "nvidia.com/gpu=1""#, "'/dev/zero'");
    let user = User::new();
    user.write("genomes/genome", "");
    user.write(
        "app/levada.yaml",
        documented("placement.md", "Run a step where the GPU or the data is", "yaml"),
    );
    user.write(
        "app/main.py",
        "import levada, os\ndef align(): return [levada.context().node, os.listdir('/data')]",
    );
    let cluster = cluster_with(user, "process", &["", &config]);
    cluster.levada("deploy app").ends_with(0);
    assert_eq!(cluster.agent(0).output("bio-align", &json!({})), json!(["n1", ["genome"]]));
}
