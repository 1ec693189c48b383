//! Gets a controller its key and its cluster in the database.
//!
//! A cluster in the data folder is moved in. The database's address is saved first, so that no later
//! start can take the folder's state for the current one. The state's own row is written last.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};
use std::{fs, io};

use levada_database::{Client, migrate, packs};
use levada_net::{leader, token};
use levada_proto::cluster::{Capacity, Cluster, Database};
use levada_proto::control::{Claim, DatabaseAddress, Enrolment, Greeting};
use levada_system::{Sealer, blocking, stored};

use crate::audit::AuditLog;
use crate::error::Error;
use crate::ledger::plans_dir;
use crate::options::Options;
use crate::secrets::{self, KEY_FILE};
use crate::start::{STATE_FILE, first_state};
use crate::state::State;
use crate::tables::{AuditTable, StateTable};

const ADDRESS_FILE: &str = "database.json";
/// What the folder's state is called once the database has it.
const MOVED_FILE: &str = "controller.moved.json";
const RETRY_DELAY: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct DatabaseOptions {
    /// The database. By default it is the one of the last start.
    pub address: Option<DatabaseAddress>,
    /// A token with which a further controller gets the key and the database from the leader.
    pub join: Option<String>,
    /// How much the ended runs may take.
    pub history_bytes: Option<u64>,
}

impl DatabaseOptions {
    /// Returns true if a controller with these options and that folder has a database.
    pub fn apply_to(&self, data_dir: &Path) -> bool {
        self.address.is_some() || self.join.is_some() || data_dir.join(ADDRESS_FILE).exists()
    }
}

pub(super) struct Opened {
    pub enrolment: Enrolment,
    pub sealer: Arc<Sealer>,
    pub table: Arc<StateTable>,
    pub state: State,
}

pub(super) async fn open(
    options: &Options,
    given: &DatabaseOptions,
    own: SocketAddr,
) -> Result<Opened, Error> {
    let (dir, file) = (&options.data_dir, options.data_dir.join(ADDRESS_FILE));
    if let Some(token) = given.join.as_deref().filter(|_| !file.exists()) {
        join(dir, token.trim(), own).await?;
    }
    let saved: Option<DatabaseAddress> = stored::load(&file)?;
    let address = given.address.clone().or(saved.clone()).expect("the options apply");
    let mut is_first_try = true;
    loop {
        match open_at(options, address.clone(), saved.is_some()).await {
            // A database that has worked before is waited for.
            Err(Error::Io(why)) if why.kind() == io::ErrorKind::NotConnected && saved.is_some() => {
                if std::mem::take(&mut is_first_try) {
                    tracing::warn!("{why}; waiting for it");
                }
                tokio::time::sleep(RETRY_DELAY).await;
            }
            outcome => return outcome,
        }
    }
}

async fn join(dir: &Path, text: &str, own: SocketAddr) -> Result<(), Error> {
    if dir.join(STATE_FILE).exists() {
        let advice = "this data folder has a cluster of its own; join with a new --data-dir";
        return Err(Error::Conflict(advice.into()));
    }
    let (pin, controllers) =
        token::pin_of(text).zip(token::controllers_of(text)).ok_or(Error::BadControllerToken)?;
    let claim = Claim::Controller { token: text.to_owned() };
    let greeting = Greeting { claim, address: own, capacity: Capacity::default() };
    let answer = leader::ask_to_join(&controllers, pin, &greeting).await.map_err(|why| {
        io::Error::other(format!(
            "cannot join the controller at {}: {why}",
            leader::list(&controllers)
        ))
    })?;
    let Enrolment { key, database } = answer.map_err(Error::Forbidden)?;
    stored::save(&dir.join(KEY_FILE), &key)?;
    Ok(stored::save(&dir.join(ADDRESS_FILE), &database)?)
}

async fn open_at(
    options: &Options,
    address: DatabaseAddress,
    had_database: bool,
) -> Result<Opened, Error> {
    let (dir, state_file) = (&options.data_dir, options.data_dir.join(STATE_FILE));
    let mut address = DatabaseAddress { cluster: None, ..address };
    let client = Client::new(&address)?;
    migrate(&client).await?;
    let has_cluster = StateTable::exists(&client).await?;
    if has_cluster && !dir.join(KEY_FILE).exists() {
        return Err(not_ours());
    } else if !has_cluster && !state_file.exists() {
        if had_database {
            let advice =
                "the database holds no cluster; check its name, or restore it from a backup";
            return Err(Error::Conflict(advice.into()));
        }
        stored::save(&state_file, &first_state(Some(dir), options.admin_token.clone())?)?;
    }
    let key = secrets::key(Some(dir))?;
    let sealer = Arc::new(Sealer::new(key.as_bytes()));
    let table = Arc::new(StateTable::new(client.clone(), sealer.clone()));
    if !has_cluster {
        stored::save(&dir.join(ADDRESS_FILE), &address)?;
        move_in(dir, &table, &sealer).await?;
    }
    let state = table.load(&Cluster::default()).await.map_err(|why| match why.kind() {
        io::ErrorKind::InvalidData => not_ours(),
        _ => why.into(),
    })?;
    address.cluster = Some(state.cluster.id.clone());
    stored::save(&dir.join(ADDRESS_FILE), &address)?;
    client.move_to(&address)?;
    stored::replace(&dir.join("ca.pem"), state.authority.root_pem.as_bytes())?;
    if state_file.exists() {
        fs::rename(&state_file, dir.join(MOVED_FILE)).map_err(stored::at("rename", &state_file))?;
    }
    Ok(Opened { enrolment: Enrolment { key, database: address }, sealer, table, state })
}

fn not_ours() -> Error {
    Error::Conflict(format!(
        "the database holds a cluster whose key this controller lacks; give it --join and a token from `levada token create --role controller`, or put that cluster's {KEY_FILE} in a new data folder"
    ))
}

/// Copies the folder's packs, audit log and state into the database.
async fn move_in(dir: &Path, table: &StateTable, sealer: &Arc<Sealer>) -> Result<(), Error> {
    let file = dir.join(STATE_FILE);
    let mut state: State = stored::load(&file)?.expect("the caller has seen it");
    state.migrate();
    state.load_plans(&plans_dir(&file));
    let journals = state.cluster.members.iter().map(|member| member.id).collect();
    state.cluster.database = Some(Database { journals, ..Database::default() });
    state.cluster.members.iter_mut().for_each(|member| member.up = true);
    for version in state.version_ids() {
        let path = dir.join("packs").join(format!("{version}.tar"));
        match blocking(move || fs::read(&path).map_err(stored::at("read", &path))).await {
            Ok(pack) => packs::put(&table.client, &version, &pack).await?,
            Err(why) if why.kind() == io::ErrorKind::NotFound => tracing::warn!("{why}"),
            Err(why) => return Err(why.into()),
        }
    }
    let entries = AuditLog::open(dir.join("audit"))?.read(UNIX_EPOCH, usize::MAX, |_| true).await?;
    AuditTable { client: table.client.clone(), sealer: sealer.clone() }.append(&entries).await?;
    table.create(&state).await?;
    tracing::info!("the cluster is now in the database; keep a copy of {KEY_FILE}, which opens it");
    Ok(())
}
