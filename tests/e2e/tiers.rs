//! Values that do not fit the store's quota.

use std::process::Command;

use levada_rig::Containerd;
use serde_json::{Value, json};

use crate::harness::{
    Api, Daemon, Finish, FlakyProxy, TOKEN, User, assert_says, eventually, has_program, status_kib,
};

/// All the values exist at once, and an expression looks inside the first.
const YAML: &str = "
durability: none
defaults: {max_instances: 2, memory: 512Mi}
functions: {make: {handler: main.make}, check: {handler: main.check}}
steps:
  - {id: values, foreach: '${ input }', as: mib, index: n, steps: [{call: make, with: {mib: '${ mib }', n: '${ n }'}}]}
  - id: checks
    foreach: ${ values }
    as: made
    steps: [{call: check, with: {data: '${ made.data }', sum: '${ made.sum }'}}]
output: ${ checks.all(ok, ok) && values[0].data + b'' == values[0].data && size(values[0].text) == 100000 }
";

const PYTHON: &str = "
import random, zlib
def make(mib, n):
    data = random.Random(n).randbytes(1 << 20) * mib
    return {'data': data, 'sum': zlib.crc32(data), 'text': 'x' * 100_000}
def check(data: memoryview, sum):
    if len(data) == 3 << 20: raise ValueError('as planned')
    return zlib.crc32(data) == sum
";

fn dev(user: &User, config: &str, command: &mut Command) -> (Daemon, Api) {
    user.write("agent.toml", format!("reclaim_after = 0\n{config}"));
    user.workflow("app", YAML, PYTHON);
    command.args(["dev", "app", "--listen", "127.0.0.1:0", "--config", "agent.toml"]);
    let mut dev = user.spawn(command.env("LEVADA_TOKEN", TOKEN));
    let url = dev.wait_for("Ready at ").split(';').next().unwrap().to_owned();
    (dev, Api::new(&url, TOKEN))
}

fn wait_until_empty(api: &Api) {
    eventually("an empty store", || (api.total("store_bytes", &[]) == 0.0).then_some(()));
}

#[test]
fn two_gib_pass_through_a_small_quota_with_the_agents_memory_bounded() {
    let user = User::new();
    let mut command = user.levada("");
    let (_dev, api) = dev(&user, "store_floor = '64Mi'", &mut command);
    let sizes = [1].into_iter().chain([32; 60]).chain([128]);
    assert_eq!(api.output("app", &sizes.collect()), true);
    assert!(api.metric("edge_bytes_total", &["path=\"disk\""]) > 1.9e9);
    assert!(status_kib(user.pids_of("local-agent")[0], "VmHWM") < 200 << 10);
    assert_eq!(api.error("app", &json!([1, 100, 3]))["type"], "ValueError");
    wait_until_empty(&api);
}

#[test]
fn a_value_larger_than_the_nodes_memory_streams_between_disks() {
    let user = User::new();
    user.write("agent.toml", "memory = '128Mi'");
    user.workflow("app", YAML, PYTHON);
    let (_dev, api) = user.dev("app --nodes 2 --config agent.toml");
    assert_eq!(api.output("app", &json!([1, 200])), true);
    assert!(api.total("peer_transfer_bytes_total", &[]) > 2e8);
    assert!(
        user.pids_of("local-agent").into_iter().all(|agent| status_kib(agent, "VmHWM") < 150 << 10)
    );
    wait_until_empty(&api);
}

#[test]
fn a_full_disk_is_a_clear_error_and_the_next_run_works() {
    if !rustix::process::geteuid().is_root() {
        return levada_rig::skip("mounting a small disk needs root");
    }
    let user = User::new();
    let mut small_disk = user.command("unshare");
    small_disk.args([
        "--mount",
        "sh",
        "-c",
        "mount -t tmpfs -o size=20m none \"$TMPDIR\" && exec \"$0\" \"$@\"",
        env!("CARGO_BIN_EXE_levada"),
    ]);
    let (_dev, api) = dev(&user, "store_floor = '4Mi'", &mut small_disk);
    let error = api.error("app", &json!([1, 8, 8, 8, 8]));
    assert_eq!((&error["kind"], &error["step"]), (&json!("out_of_memory"), &json!("make")));
    assert_says(error["message"].as_str().unwrap(), &["over its quota", "No space left on device"]);
    wait_until_empty(&api);
    // The kernel may take a moment to free a file that a cancelled call was being given.
    eventually("room", || (api.run("app", &json!([1, 8]))["output"] == true).then_some(()));
}

/// Starts an S3 server, and returns it with its address.
fn start_minio(user: &User) -> (Daemon, String) {
    let address = format!("127.{}.{}.1:9000", fastrand::u8(1..), fastrand::u8(..));
    std::fs::create_dir_all(user.path("s3/values")).unwrap();
    let mut minio = user.command("minio");
    minio.args(["server", "s3", "--address", &address, "--certs-dir", "certs"]);
    minio.envs([
        ("MINIO_ROOT_USER", "levada"),
        ("MINIO_ROOT_PASSWORD", "not-secret"),
        ("MINIO_UPDATE", "off"),
        ("MINIO_BROWSER", "off"),
    ]);
    let mut minio = user.spawn(&mut minio);
    minio.wait_for("API: ");
    (minio, address)
}

/// Starts a node that keeps all large values on that server.
fn dev_on_s3(user: &User, address: &str, mut command: Command) -> (Daemon, Api) {
    command.envs([
        ("AWS_ACCESS_KEY_ID", "levada"),
        ("AWS_SECRET_ACCESS_KEY", "not-secret"),
        ("AWS_ALLOW_HTTP", "true"),
    ]);
    command.env("AWS_ENDPOINT", format!("http://{address}")).env_remove("AWS_ENDPOINT_URL");
    let config = "store_floor = '0'\nspill_limit = '0'\nremote_store = 's3://values/test'";
    dev(user, config, &mut command)
}

fn wait_until_s3_is_empty(user: &User) {
    let files = || walkdir::WalkDir::new(user.path("s3/values")).into_iter().flatten();
    eventually("no objects", || files().all(|entry| !entry.file_type().is_file()).then_some(()));
}

#[test]
fn a_slow_s3_server_that_refuses_cuts_and_has_no_bulk_delete_fails_no_run() {
    if !has_program("minio") {
        return;
    }
    let user = User::new();
    let (_minio, address) = start_minio(&user);
    let proxy = FlakyProxy::start(&address);
    let mut command = user.levada("");
    command.env("AWS_TIMEOUT", "4s");
    let (_dev, api) = dev_on_s3(&user, &proxy.address, command);
    // At the proxy's speed, one request for all of it would time out.
    assert_eq!(api.output("app", &json!([70])), true);
    wait_until_s3_is_empty(&user);
    assert_eq!(proxy.faults(), ["a refusal", "a cut upload", "a cut download"]);
}

#[test]
fn what_fits_neither_memory_nor_disk_goes_through_s3_and_is_deleted() {
    if !has_program("minio") {
        return;
    }
    let user = User::new();
    let (minio, address) = start_minio(&user);
    let (_dev, api) = dev_on_s3(&user, &address, user.levada(""));
    assert_eq!(api.output("app", &json!([1, 2, 70])), true);
    assert!(api.metric("edge_bytes_total", &["path=\"remote\""]) > 7e7);
    assert_eq!(api.error("app", &json!([1, 3]))["type"], "ValueError");
    wait_until_empty(&api);
    wait_until_s3_is_empty(&user);

    drop(minio);
    assert_says(
        api.error("app", &json!([1]))["message"].as_str().unwrap(),
        &["the remote store failed"],
    );
}

#[test]
fn a_container_cannot_write_to_its_input_and_never_gets_another_workflows_buffer() {
    let Some(containerd) = Containerd::start() else { return };
    let user = User::with(&containerd);
    let python = "
import glob, levada, mmap, os
def make(byte):
    data = levada.buffer(1 << 20)
    found = data[0]
    data[:] = bytes([byte]) * len(data)
    return [found, data]
def tamper(data: memoryview):
    paths = [path for path in glob.glob('/proc/self/fd/*') if os.path.isfile(path)]
    # The call ring is the instance's to write.
    paths = [path for path in paths if os.path.getsize(path) != 65 * 2048]
    ways = [lambda p: os.write(os.open(p, os.O_RDWR), b'x'), lambda p: os.chmod(p, 0o666),
            lambda p: mmap.mmap(int(os.path.basename(p)), 1), lambda p: os.truncate(p, 0)]
    worked = 0
    for path in paths:
        for way in ways:
            try: way(path); worked += 1
            except OSError: pass
    return [len(paths) > 0, worked, data[0]]
";
    let yaml = "functions: {make: {handler: main.make}, tamper: {handler: main.tamper}}
steps: [{call: make, with: {byte: '${ input }'}}, {call: tamper, with: {data: '${ make[1] }'}}]
output: ['${ make[0] }', '${ tamper }']";
    user.workflow("ours", yaml, python);
    user.workflow("theirs", yaml, python);
    for floor in ["64Mi", "0"] {
        user.write("agent.toml", format!("store_floor = '{floor}'"));
        let (_dev, _) = user.dev("ours theirs --runtime containerd --config agent.toml");
        let run = |workflow: &str, byte: u8| -> Value {
            user.levada(&format!("invoke {workflow} --input {byte}")).json()
        };
        assert_eq!(run("ours", 5), json!([0, [true, 0, 5]]));
        assert_eq!(run("theirs", 6), json!([0, [true, 0, 6]]));
    }
}
