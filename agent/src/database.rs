//! This node's way to the cluster's database, once it has one, and the file that keeps it.

use std::io;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use levada_database::{Client, Purpose};
use levada_postgres::Postgres;
use levada_proto::control::DatabaseAddress;
use levada_system::{Sealer, stored};

const FILE: &str = "database.json";

/// Has a client from when this node has begun to move its journal in.
#[derive(Clone, Default)]
pub(crate) struct DatabaseHandle(Arc<OnceLock<Client>>);

impl DatabaseHandle {
    pub fn get(&self) -> Option<&Client> {
        self.0.get()
    }

    /// Sets the client, and returns the runs' tables as a home uses them.
    pub fn set(&self, client: Client, history_age: Duration) -> Postgres {
        Postgres { client: self.0.get_or_init(|| client).clone(), history_age }
    }

    /// Returns the addresses of the controllers that the database knows, if it answers.
    pub async fn controllers(&self) -> Vec<SocketAddr> {
        let Some(client) = self.get() else { return Vec::new() };
        let rows =
            client.query(Purpose::Lookup, "select address from levada.controllers", &[]).await;
        rows.iter().flatten().filter_map(|row| row.get::<_, &str>(0).parse().ok()).collect()
    }
}

/// The database's address in a daemon's data folder, sealed with the node's key. Once the file
/// exists, the journal takes no more runs.
pub(crate) struct AddressFile {
    path: PathBuf,
    sealer: Sealer,
}

impl AddressFile {
    pub fn new(data_dir: &Path, key: &[u8]) -> Self {
        Self { path: data_dir.join(FILE), sealer: Sealer::new(key) }
    }

    pub fn load(&self) -> io::Result<Option<DatabaseAddress>> {
        let Some(sealed) = stored::load::<String>(&self.path)? else { return Ok(None) };
        let misfit =
            || stored::at("read", &self.path)(io::Error::other("this node's key does not open it"));
        Ok(Some(serde_json::from_str(&self.sealer.open(FILE, &sealed).ok_or_else(misfit)?)?))
    }

    pub fn save(&self, address: &DatabaseAddress) -> io::Result<()> {
        stored::save(&self.path, &self.sealer.seal(FILE, &serde_json::to_string(address)?))
    }
}
