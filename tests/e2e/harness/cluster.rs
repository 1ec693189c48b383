use std::collections::BTreeSet;
use std::fs;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::Value;

use super::{Api, Daemon, Finish, TOKEN, User, eventually, repository};

/// Daemons on loopback addresses of their own, so that each can restart where it was.
pub struct Cluster {
    pub controller: Option<Daemon>,
    /// Agent `n` is named `n0`, `n1` and so on.
    pub agents: Vec<Option<Daemon>>,
    pub user: User,
    /// Such as `127.4.5`.
    pub network: String,
    pub controller_options: String,
    agent_options: String,
}

impl Cluster {
    /// In the controller's options, `NETWORK` stands for the first three bytes of the addresses.
    pub fn start(agents: usize, controller_options: &str, agent_options: &str) -> Self {
        Self::of(User::new(), "process", agents, controller_options, agent_options)
    }

    pub fn of(
        user: User,
        runtime: &str,
        agents: usize,
        controller_options: &str,
        agent_options: &str,
    ) -> Self {
        let network = format!("127.{}.{}", fastrand::u8(1..), fastrand::u8(..));
        let mut cluster = Self {
            controller: None,
            agents: Vec::new(),
            user,
            controller_options: controller_options.replace("NETWORK", &network),
            agent_options: format!("--runtime {runtime} {agent_options}"),
            network,
        };
        cluster.start_controller();
        (0..agents).for_each(|_| cluster.add_agent());
        cluster
    }

    pub fn start_controller(&mut self) {
        let (network, options) = (&self.network, &self.controller_options);
        let mut command = self.levada(&format!(
            "controller --data-dir controller --listen {network}.1:7400 {options}"
        ));
        self.controller.insert(self.user.spawn(&mut command)).wait_for("the controller is at");
    }

    pub fn add_agent(&mut self) {
        let (join, _) = self.levada("token create --role join").ends_with(0);
        self.agents.push(None);
        self.start_agent(self.agents.len() - 1, &format!("--join {join}"));
        self.wait_for_status(self.agents.len() - 1, "up");
    }

    pub fn agent_command(&self, number: usize, more: &str) -> Command {
        let own = format!(
            "--name n{number} --data-dir n{number} --listen {}.{}:7400",
            self.network,
            number + 10
        );
        self.levada(&format!("agent {own} {} {more}", self.agent_options))
    }

    /// Returns when it is ready.
    pub fn start_agent(&mut self, number: usize, more: &str) {
        let agent = self.user.spawn(&mut self.agent_command(number, more));
        self.agents[number].insert(agent).wait_for("is at http");
        eventually("the agent", || (self.agent(number).get("/readyz").status == 200).then_some(()));
    }

    /// With the configuration of `deploy/`, in the folder `prometheus`, at `NETWORK.2:9090`.
    pub fn start_prometheus(&self) -> Daemon {
        let user = &self.user;
        user.copy_in(&repository().join("deploy/prometheus"), "prometheus");
        let config = fs::read_to_string(user.path("prometheus/prometheus.yml")).unwrap();
        user.write(
            "prometheus/prometheus.yml",
            config.replace("https://10.0.0.1:7401", &self.api().url),
        );
        user.write(
            "prometheus/levada-token",
            self.levada("token create --role metrics").ends_with(0).0,
        );
        user.write("prometheus/levada-ca.pem", fs::read(user.path("controller/ca.pem")).unwrap());
        user.spawn(&mut self.prometheus("prometheus/prometheus.yml"))
    }

    pub fn prometheus(&self, config: &str) -> Command {
        let mut command = self.user.command("prometheus");
        command.args(["--config.file", config, "--storage.tsdb.path=series"]);
        command.arg(format!("--web.listen-address={}.2:9090", self.network));
        command
    }

    /// A command that talks to the controller as its admin.
    pub fn levada(&self, arguments: &str) -> Command {
        let mut command = self.user.levada(arguments);
        command.env("LEVADA_URL", self.api().url).env("LEVADA_TOKEN", TOKEN);
        command
    }

    /// The controller's.
    pub fn api(&self) -> Api {
        Api::new(&format!("http://{}.1:7400", self.network), TOKEN)
    }

    pub fn agent(&self, number: usize) -> Api {
        Api::new(&format!("http://{}.{}:7400", self.network, number + 10), TOKEN)
    }

    pub fn deploy(&self, name: &str, yaml: &str, python: &str) -> String {
        self.user.workflow(name, yaml, python);
        self.levada("deploy").arg(name).ends_with(0).0
    }

    pub fn wait_for_status(&self, number: usize, status: &str) {
        let nodes = || self.api().get("/v1/nodes").json(200);
        eventually(status, || (nodes()["nodes"][number]["status"] == status).then_some(()));
    }

    /// Waits until every agent that is running has a plan of this kind.
    #[track_caller]
    pub fn wait_for_plan(&self, workflow: &str, wanted: impl Fn(&Value) -> bool) -> Value {
        let running = (0..self.agents.len()).filter(|number| self.agents[*number].is_some());
        let apis: Vec<Api> = running.map(|number| self.agent(number)).collect();
        let plan = |api: &Api| {
            Some(api.get(&format!("/v1/workflows/{workflow}/plan")).json(200)).filter(&wanted)
        };
        eventually("the plan", || apis.iter().map(plan).collect::<Option<Vec<_>>>()?.pop())
    }

    /// The names of the nodes in its plan.
    pub fn agents_at_work(&self, workflow: &str) -> Vec<String> {
        let plan = self.api().get(&format!("/v1/workflows/{workflow}/plan")).json(200);
        Self::nodes_of(&plan).into_iter().map(str::to_owned).collect()
    }

    pub fn nodes_of(plan: &Value) -> BTreeSet<&str> {
        let groups = plan["groups"].as_array().unwrap().iter();
        groups
            .flat_map(|group| group["nodes"].as_array().unwrap())
            .map(|node| node.as_str().unwrap())
            .collect()
    }
}

/// Does the work while each of several threads calls `client`, with its number, over and over.
pub fn under_load<T>(threads: usize, client: impl Fn(usize) + Sync, work: impl FnOnce() -> T) -> T {
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }
    let (stopped, client) = (&AtomicBool::new(false), &client);
    std::thread::scope(|scope| {
        let _stop = Stop(stopped);
        for number in 0..threads {
            scope.spawn(move || {
                while !stopped.load(Ordering::Relaxed) {
                    client(number);
                }
            });
        }
        work()
    })
}
