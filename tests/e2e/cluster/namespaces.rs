use levada_rig::Containerd;

use crate::harness::{
    Books, Finish, Machine, User, documented, eventually, has_program, repository,
};

#[test]
fn the_documented_commands_make_a_cluster_that_counts_words_in_containers() {
    let Some(containerd) = Containerd::start().filter(|_| has_program("ip")) else { return };
    // The registry is on the host's loopback, which the machines cannot reach.
    containerd.ctr(&["images", "pull", "--plain-http", containerd.image()]);
    let user = User::with(&containerd);
    user.copy_in(&repository().join("examples"), "examples");
    let books = Books::write(&user);
    let (desk, machines) = (Machine::new(), [(); 4].map(|()| Machine::new()));
    desk.shell(&user, "ip link add hub up type bridge; ip addr add 10.0.0.100/24 dev hub")
        .ends_with(0);
    for (machine, number) in machines.iter().zip(1..) {
        let wire = format!(
            "ip link add v{number} up master hub type veth peer name eth0 netns {}",
            machine.pid()
        );
        desk.shell(&user, &wire).ends_with(0);
        let plug = format!(
            "ip link set lo up; ip link set eth0 up; ip addr add 10.0.0.{number}/24 dev eth0"
        );
        machine.shell(&user, &plug).ends_with(0);
    }

    let script = documented("cluster.md", "Setting up", "sh");
    let lines: Vec<&str> = script.lines().filter(|line| !line.starts_with('#')).collect();
    let [controller, login, token, agent, ref rest @ ..] = lines[..] else { panic!("{lines:?}") };
    let mut daemons =
        vec![user.spawn(&mut machines[0].shell(&user, &format!("exec {controller}")))];
    daemons[0].wait_for("the controller is at");
    let (join, _) = desk.shell(&user, &format!("{login}; {token}; printf $JOIN")).ends_with(0);
    for (machine, number) in machines[1..].iter().zip(2..) {
        let agent = agent
            .replace("10.0.0.2", &format!("10.0.0.{number}"))
            .replace("dir agent", &format!("dir agent{number}"));
        daemons.push(user.spawn(machine.shell(&user, &format!("exec {agent}")).env("JOIN", &join)));
    }
    let up = || desk.shell(&user, "levada nodes").ends_with(0).0.matches(" up ").count();
    eventually("three nodes", || (up() == 3).then_some(()));
    desk.shell(&user, &rest.join("; ")).ends_with(0);

    for url in ["", "--url https://10.0.0.4:7400"] {
        let mut invoke = desk.shell(&user, &format!("LEVADA_TOKEN=$(cat controller/admin-token) levada invoke wordcount --file books=books {url}"));
        books.assert_counted(&invoke.json());
    }
    assert!(containerd.leftovers().iter().filter(|thing| thing.starts_with("task")).count() >= 2);

    // Any client can check the certificate against the root, and none is served without TLS.
    let fetch = |url: &str| {
        let opener = "u.build_opener(u.ProxyHandler({}), u.HTTPSHandler(context=ssl.create_default_context(cafile='controller/ca.pem')))";
        desk.shell(
            &user,
            &format!("python3 -c \"import ssl, urllib.request as u; {opener}.open('{url}')\""),
        )
    };
    fetch("https://10.0.0.3:7400/readyz").ends_with(0);
    fetch("http://10.0.0.3:7400/readyz").fails(1);
    let (token, _) = desk
        .shell(&user, "sed 's/[.][^.]*$/.00000000000000000000000000000000/' controller/admin-token")
        .ends_with(0);
    let refusal = desk.shell(&user, "levada nodes").env("LEVADA_TOKEN", token).fails(1);
    assert!(refusal.contains("another cluster"), "{refusal}");

    for agent in &mut daemons[1..] {
        agent.signal(rustix::process::Signal::TERM);
        assert!(agent.wait().success());
    }
    assert_eq!(containerd.leftovers(), [""; 0]);
}
