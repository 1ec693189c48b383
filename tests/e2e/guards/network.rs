//! A container's network. The rig's own namespace plays the node, and others play the world.

use std::process::Command;

use levada_rig::Containerd;
use rustix::process::Signal;
use rustix::thread::{UnshareFlags, unshare_unsafe};
use serde_json::{Value, json};

use crate::harness::{
    Cluster, Daemon, Finish, Machine, User, assert_says, eventually, has_program,
};

const PYTHON: &str = r#"
import socket

kept = socket.create_server(("0.0.0.0", 0))

def reaches(host, port, device=b""):
    with socket.socket() as client:
        client.settimeout(2)
        try:
            # A socket that is bound to a device ignores a route that prohibits its target.
            client.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, device)
            client.connect((host, port))
            return True
        except OSError:
            return False

def reach(targets):
    if socket.gethostname().startswith("levada-"):
        socket.create_server((socket.gethostname(), 0)).close()
    return [name for name, to in targets.items() if reaches(*to) or reaches(*to, b"eth0")]

def own_address():
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect(("10.9.1.2", 9))
        return [probe.getsockname()[0], kept.getsockname()[1]]
"#;

/// Listens on port 80, and on 127.0.0.53 says that every name is 10.9.1.2. It cuts its answer for
/// `long.test` short over UDP, so that the client asks again over TCP.
const SERVER: &str = r#"
import socket, threading

def answer(query, is_udp):
    question, is_cut = query[12 : query.index(0, 12) + 5], is_udp and b"\4long" in query
    record = b"\xc0\x0c\0\1\0\1\0\0\0\0\0\4" + socket.inet_aton("10.9.1.2")
    head = query[:2] + bytes([0x83 if is_cut else 0x81, 0x80, 0, 1, 0, not is_cut, 0, 0, 0, 0])
    return head + question + (b"" if is_cut else record)

def over_tcp(listener):
    while client := listener.accept()[0]:
        reply = answer(client.recv(512)[2:], False)
        client.sendall(len(reply).to_bytes(2, "big") + reply)

web, udp = socket.create_server(("0.0.0.0", 80), backlog=1000), socket.socket(type=socket.SOCK_DGRAM)
udp.bind(("127.0.0.53", 53))
threading.Thread(target=over_tcp, args=[socket.create_server(("127.0.0.53", 53))]).start()
print("listening", flush=True)
while True:
    query, client = udp.recvfrom(512)
    udp.sendto(answer(query, True), client)
"#;

fn shell(line: &str) -> String {
    Command::new("sh").args(["-ec", line]).ends_with(0).0
}

/// Links a machine at 10.9.N.2 to the node at 10.9.N.1.
fn plug_in(user: &User, number: u8) -> (Daemon, Machine) {
    let (machine, net) = (Machine::new(), format!("10.9.{number}"));
    shell(&format!(
        "ip link add up{number} up type veth peer name eth0 netns {}; ip addr add {net}.1/24 dev up{number}",
        machine.pid()
    ));
    let up = format!("ip link set lo up; ip link set eth0 up; ip addr add {net}.2/24 dev eth0");
    machine.shell(user, &format!("{up}; ip route add 10.9.0.0/16 via {net}.1")).ends_with(0);
    let mut server = user.spawn(&mut machine.shell(user, "exec python3 server.py"));
    server.wait_for("listening");
    (server, machine)
}

/// Everything in the node's network that an agent could change. A link may go while this is read.
fn state_of_the_node() -> String {
    shell(
        "nft list tables | grep -v 'ip filter' || true; iptables -S; ls /proc/sys/net/ipv4/conf; grep -s . /proc/sys/net/ipv4/conf/*/forwarding || test $? = 2",
    )
}

#[test]
fn a_container_reaches_what_another_machine_would_and_no_more() {
    let Some(containerd) = Containerd::start().filter(|_| has_program("iptables")) else { return };
    let user = User::with(&containerd);
    user.write("server.py", SERVER);
    user.write("resolv.conf", "nameserver 127.0.0.53\n");
    // SAFETY: only a table of descriptors that is unshared can harm other threads.
    #[allow(unsafe_code)]
    unsafe { unshare_unsafe(UnshareFlags::NEWNS) }.unwrap();
    // A new namespace may start with the host's setting.
    shell("mount --make-rprivate /; echo 0 > /proc/sys/net/ipv4/ip_forward");
    user.command("mount").args(["--bind", "resolv.conf", "/etc/resolv.conf"]).ends_with(0);
    let (world, other) = (plug_in(&user, 1), plug_in(&user, 2));
    world.1.shell(&user, "ip addr add 169.254.77.77/32 dev eth0").ends_with(0);
    shell("ip route add default via 10.9.1.2; ip addr add 169.254.78.78/32 dev lo");
    let mut own_server = user.spawn(user.command("python3").arg("server.py"));
    own_server.wait_for("listening");
    let before = state_of_the_node();

    let mut cluster = Cluster::of(user.another(), "containerd", 1, "", "--host-network legacy-*");
    let yaml = |network: &str, handler: &str| {
        format!(
            "functions: {{f: {{handler: main.{handler}, {network}}}}}\nsteps: [{{call: f, with: '${{ input }}'}}]"
        )
    };
    cluster.deploy("usual", &yaml("", "reach"), PYTHON);
    cluster.deploy("closed", &yaml("network: none", "reach"), PYTHON);
    cluster.deploy("legacy-app", &yaml("network: host", "reach"), PYTHON);
    cluster.deploy("neighbour", &yaml("", "own_address"), PYTHON);
    cluster.user.workflow("greedy", &yaml("network: host", "reach"), PYTHON);
    assert_says(
        &cluster.levada("deploy greedy").fails(1),
        &["`network: host`", "host_network", "n0"],
    );

    let api = cluster.agent(0);
    let targets = json!({"targets": {
        "world": ["10.9.1.2", 80],
        "node": ["10.9.1.1", 80],
        "loopback": ["127.0.0.1", 80],
        "link-local": ["169.254.77.77", 80],
        "own link-local": ["169.254.78.78", 80],
        "gateway": ["198.19.0.1", 80],
    }});
    let mut more = targets.clone();
    more["targets"]["name"] = json!(["world.test", 80]);
    more["targets"]["long name"] = json!(["long.test", 80]);
    more["targets"]["neighbour"] = api.output("neighbour", &json!({}));
    let reached = |workflow, targets: &Value| api.output(workflow, targets);
    assert_eq!(reached("usual", &more), json!(["world", "node", "name", "long name"]));
    assert_eq!(reached("closed", &more), json!([]));
    assert_eq!(reached("legacy-app", &targets).as_array().unwrap().len(), 6);

    // The node's ARP requests come from the gateway. With `rp_filter`, they need a route back.
    let task = containerd.ctr(&["tasks", "list"]);
    let task = task.lines().find(|line| line.contains("-usual-")).unwrap();
    let pid = task.split_whitespace().nth(1).unwrap();
    shell(&format!("nsenter --net --target {pid} ip route get 198.19.0.1"));

    // The node has not become a router between its other networks, or from them to a container.
    let neighbour = &more["targets"]["neighbour"];
    other.1.shell(&user, "ip route add default via 10.9.2.1").ends_with(0);
    for (to, status) in
        [(&json!(["10.9.2.1", 80]), 0), (&json!(["10.9.1.2", 80]), 1), (neighbour, 1)]
    {
        let mut connect = other
            .1
            .shell(&user, r#"python3 -c "import socket; socket.create_connection(tuple($TO), 1)""#);
        connect.env("TO", to.to_string()).ends_with(status);
    }

    // The host's firewall is reloaded, and now drops what is forwarded, as with Docker.
    shell("nft flush ruleset; iptables -P FORWARD DROP");
    let to_the_world = json!({"targets": {"world": ["10.9.1.2", 80]}});
    eventually("the rules", || (reached("usual", &to_the_world) == json!(["world"])).then_some(()));
    shell("iptables -P FORWARD ACCEPT");

    // A killed agent's rules go at its next start, and a stopped one's at once.
    ["usual", "closed", "legacy-app"]
        .iter()
        .for_each(|name| _ = cluster.levada("delete").arg(name).ends_with(0));
    cluster.agents[0] = None;
    assert_ne!(state_of_the_node(), before);
    cluster.start_agent(0, "");
    eventually("a clean node", || (state_of_the_node() == before).then_some(()));
    cluster.agent(0).output("neighbour", &json!({}));
    assert_ne!(state_of_the_node(), before);
    let agent = cluster.agents[0].as_mut().unwrap();
    agent.signal(Signal::TERM);
    assert!(agent.wait().success());
    eventually("a clean node", || (state_of_the_node() == before).then_some(()));
}
