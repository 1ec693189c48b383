//! This node's copies of packs, and where it gets those that it lacks.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use axum::Router;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::routing::get;
use levada_database::packs;
use levada_system::{blocking, stored};
use levada_workflow::pack;
use prometheus::IntCounter;

use crate::controller::ControllerHandle;
use crate::database::DatabaseHandle;
use crate::peers::Peers;

pub(crate) struct Packs {
    /// The folder of packs, which outlives this process.
    pub dir: PathBuf,
    pub controller: ControllerHandle,
    pub database: DatabaseHandle,
    pub peers: Peers,
    pub fetched: IntCounter,
}

impl Packs {
    /// Reads a pack from the disk, or fetches it if it is missing or damaged there.
    pub async fn get(&self, id: &str) -> io::Result<Vec<u8>> {
        if let Some(pack) = self.read(id).await {
            return Ok(pack);
        }
        let (pack, path) = (self.fetch(id).await?, self.path(id));
        self.fetched.inc();
        blocking(move || stored::replace(&path, &pack).map(|()| pack)).await
    }

    /// Returns the route by which peers get packs.
    pub fn routes(self: Arc<Self>) -> Router {
        let send = async |State(packs): State<Arc<Self>>, Path(id): Path<String>| {
            let is_an_id = id.bytes().all(|byte| byte.is_ascii_hexdigit());
            let pack = if is_an_id { packs.read(&id).await } else { None };
            pack.ok_or(StatusCode::NOT_FOUND)
        };
        Router::new().route("/peer/packs/{id}", get(send)).with_state(self)
    }

    async fn read(&self, id: &str) -> Option<Vec<u8>> {
        let path = self.path(id);
        if_whole(blocking(move || std::fs::read(path)).await.ok()?, id).await
    }

    /// Fetches a pack from the database or the controller. The pack of an old version may be left
    /// only on the homes of its runs.
    async fn fetch(&self, id: &str) -> io::Result<Vec<u8>> {
        let shared = match self.database.get() {
            Some(database) => packs::get(database, id).await?,
            None => None,
        };
        let pack = match shared {
            Some(pack) => pack,
            None => self.controller.fetch_pack(id).await?,
        };
        if let Some(pack) = if_whole(pack, id).await {
            return Ok(pack);
        }
        for node in self.peers.connected() {
            if let Ok(pack) = self.peers.fetch(node, format!("/peer/packs/{id}")).await
                && let Some(pack) = if_whole(pack.into(), id).await
            {
                return Ok(pack);
            }
        }
        let lost = "the controller's copy of its code is missing or damaged";
        Err(io::Error::new(io::ErrorKind::InvalidData, lost))
    }

    fn path(&self, id: &str) -> PathBuf {
        self.dir.join(format!("{id}.tar"))
    }
}

/// Returns a pack if it has the hash of that version.
async fn if_whole(pack: Vec<u8>, id: &str) -> Option<Vec<u8>> {
    let id = id.to_owned();
    blocking(move || (pack::version_of(&pack) == id).then_some(pack)).await
}
