//! What a function in a container can reach.

use levada_rig::Containerd;
use serde_json::json;

use crate::harness::{Cluster, Daemon, Finish, TOKEN};

const SECRET: &str = "a-key-of-the-remote-store";

const YAML: &str = "
functions: {look: {handler: main.look, memory: 512Mi}}
steps: [{call: look, with: '${ input }'}]
";

const PYTHON: &str = r#"
import ctypes, errno, glob, pathlib, os, threading

def look(paths, secrets):
    status = dict(line.split(":") for line in open("/proc/self/status"))
    return {
        "user": [os.getuid(), os.getgid(), *(set(os.getgroups()) - {os.getgid()})],
        "capabilities": sum(int(status[key], 16) for key in status if key.startswith("Cap")),
        "seccomp": [int(status["Seccomp"]), int(status["NoNewPrivs"]), refusal_of_unshare()],
        "root": refusal_of_a_write(),
        "memory": memory_limit(),
        "processes": len(glob.glob("/proc/[0-9]*")),
        "paths": [path for path in paths if os.path.lexists(path)],
        "secrets": [name for name in own_files() if holds(name, secrets)],
        "descriptors": descriptors(),
        "threads": most_threads(),
    }

def memory_limit():
    files = (pathlib.Path("/sys/fs/cgroup", name) for name in ["memory.max", "memory/memory.limit_in_bytes"])
    return int(next(filter(pathlib.Path.exists, files)).read_text())

def refusal_of_unshare():
    ctypes.CDLL(None, use_errno=True).unshare(0)
    return errno.errorcode[ctypes.get_errno()]

def refusal_of_a_write():
    try:
        open("/var/tmp/new", "w")
    except OSError as error:
        return errno.errorcode[error.errno]

def own_files():
    trees = (glob.glob(top + "/**", recursive=True) for top in ["/levada", "/tmp", "/run", "/etc"])
    return ["/proc/1/environ", "/proc/1/cmdline", *filter(os.path.isfile, sum(trees, []))]

def holds(name, secrets):
    return os.access(name, os.R_OK) and any(s.encode() in open(name, "rb").read() for s in secrets)

def descriptors():
    links = [link for link in glob.glob("/proc/1/fd/*") if os.path.lexists(link)]
    links = ("pipe" if pathlib.Path(link).is_fifo() else os.readlink(link) for link in links)
    return sorted({link.split(":")[0] for link in links})

def most_threads():
    threading.stack_size(64 << 10)
    done = threading.Event()
    try:
        for _ in range(1100):
            threading.Thread(target=done.wait).start()
    except RuntimeError:
        return threading.active_count()
    finally:
        done.set()
"#;

fn join_with_secrets(cluster: &Cluster, containerd: &Containerd, token: &str) -> Daemon {
    let own = format!("--name n0 --data-dir n0 --listen {}.10:7400", cluster.network);
    let mut agent = cluster.levada(&format!("agent --runtime containerd {own} --join {token}"));
    agent.env("CONTAINERD_ADDRESS", containerd.address()).env("LEVADA_IMAGE", containerd.image());
    let mut agent = cluster.user.spawn(agent.env("AWS_SECRET_ACCESS_KEY", SECRET));
    agent.wait_for("is at http");
    cluster.wait_for_status(0, "up");
    agent
}

#[test]
fn a_container_reaches_nothing_of_the_agents() {
    let Some(containerd) = Containerd::start() else { return };
    let cluster = Cluster::start(0, "", "");
    let (join, _) = cluster.levada("token create --role join").ends_with(0);
    let _agent = join_with_secrets(&cluster, &containerd, &join);
    cluster.deploy("app", YAML, PYTHON);

    let files = ["n0/node.json", "n0/key.json", "controller/controller.json"];
    let mut paths = files.map(|name| cluster.user.path(name)).to_vec();
    paths.push(containerd.address().into());
    assert!(paths.iter().all(|path| path.exists()), "{paths:?}");
    let key = std::fs::read_to_string(cluster.user.path("n0/key.json")).unwrap();
    let secrets = [TOKEN, SECRET, join.trim(), &key];

    let input = json!({"paths": paths, "secrets": secrets});
    let expected = json!({
        "user": [65534, 65534],
        "capabilities": 0,
        "seccomp": [2, 1, "EPERM"],
        "root": "EROFS",
        "memory": 512 << 20,
        "processes": 1,
        "paths": [],
        "secrets": [],
        "descriptors": ["/dev/null", "/levada/workflow", "/memfd", "/tmp", "pipe", "socket"],
        "threads": 1024,
    });
    assert_eq!(cluster.agent(0).output("app", &input), expected);
}
