use std::fs;
use std::net::SocketAddr;

use levada_rig::Postgres;

use super::{Api, Cluster, Daemon, Finish, TOKEN, eventually};

/// A loopback address that no other test has, so that a server can restart where it was.
pub fn own_address() -> SocketAddr {
    ([127, fastrand::u8(1..), fastrand::u8(..), 3], 5432).into()
}

impl Cluster {
    /// Returns None, after saying so, if there is no PostgreSQL.
    pub fn with_database(agents: usize, agent_options: &str) -> Option<(Postgres, Self)> {
        let postgres = Postgres::start_at(own_address())?;
        let cluster = Self::start(agents, &format!("--database {}", postgres.url()), agent_options);
        Some((postgres, cluster))
    }

    /// Starts a further controller at `NETWORK.host`, in a new data folder.
    pub fn add_controller(&self, host: u8) -> (Daemon, Api) {
        let (token, _) = self.levada("token create --role controller").ends_with(0);
        let address = format!("{}.{host}:7400", self.network);
        let options = format!("--data-dir controller{host} --listen {address} --join {token}");
        let mut controller =
            self.user.spawn(&mut self.user.levada(&format!("controller {options}")));
        controller.wait_for("the controller is at");
        let api = Api::new(&format!("http://{address}"), TOKEN);
        eventually("the others to know it", || {
            let nodes = self.api().get("/v1/nodes").json(200);
            nodes["controllers"].to_string().contains(&address).then_some(())
        });
        (controller, api)
    }

    /// Kills the agent, and deletes its data folder.
    pub fn lose_agent(&mut self, number: usize) {
        self.agents[number] = None;
        let folder = self.user.path(&format!("n{number}"));
        eventually("its instances to stop writing", || fs::remove_dir_all(&folder).ok());
    }
}
