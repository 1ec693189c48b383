//! Secrets: kept sealed, and opened only for an agent that asks for one.

use std::collections::BTreeSet;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures_util::future::join_all;
use levada_proto::Pattern;
use levada_proto::cluster::{Cluster, Deployment, Member, Secret, Stage};
use levada_proto::control::{KeptRuns, Question};
use levada_system::{Sealer, stored};
use levada_workflow::Workflow;

use crate::error::Error;
use crate::handle::ClusterHandle;
use crate::packs::Packs;
use crate::sessions::ask;
use crate::state::State;
use crate::tables::history;

const MAX_SECRETS: usize = 1000;
const MAX_SECRET_BYTES: usize = 64 << 10;
/// How long a node may take to say which of its runs need a secret. It must unpack their versions.
const ANSWER_WAIT: Duration = Duration::from_secs(30);

pub(crate) const KEY_FILE: &str = "secrets-key.json";

/// Loads or makes the key that seals secrets. It has a file of its own, so that a copy of the state
/// gives no secret away.
pub(crate) fn key(data_dir: Option<&Path>) -> io::Result<String> {
    let new_key = levada_system::random_hex(32);
    let Some(path) = data_dir.map(|dir| dir.join(KEY_FILE)) else { return Ok(new_key) };
    match stored::load(&path)? {
        Some(key) => Ok(key),
        None => stored::save(&path, &new_key).map(|()| new_key),
    }
}

/// Makes the sealer, and logs each secret that it does not open.
pub(crate) fn sealer(key: &str, state: &State) -> Sealer {
    let sealer = Sealer::new(key.as_bytes());
    for (name, _) in
        state.sealed.iter().filter(|(name, sealed)| sealer.open(name, sealed).is_none())
    {
        tracing::error!(
            "{KEY_FILE} does not open the secret {name}; restore that file, or set it again"
        );
    }
    sealer
}

pub(crate) struct Secrets {
    pub cluster: ClusterHandle,
    pub packs: Arc<Packs>,
    pub sealer: Arc<Sealer>,
}

impl Secrets {
    /// Sets a secret. Without `workflows` it keeps those that it had, and a new one gets those of the
    /// token's `limit`.
    pub async fn set(
        &self,
        name: &str,
        value: &[u8],
        workflows: Option<Pattern>,
        limit: Option<&Pattern>,
    ) -> Result<(), Error> {
        levada_workflow::check_secret(name).map_err(Error::Invalid)?;
        let fits =
            |text: &&str| (1..=MAX_SECRET_BYTES).contains(&text.len()) && !text.contains('\0');
        let rule = format!(
            "a secret is 1 byte to {} KiB of UTF-8 with no zero byte",
            MAX_SECRET_BYTES >> 10
        );
        let sealed = self
            .sealer
            .seal(name, str::from_utf8(value).ok().filter(fits).ok_or(Error::Invalid(rule))?);
        let set = |state: &mut State| {
            let was_a_teams =
                state.cluster.secrets.get(name).is_some_and(|secret| secret.is_a_teams);
            let before = state.cluster.secrets.get(name).map(|secret| secret.workflow.clone());
            // A team could take a name in advance, to be given what an admin later sets under it.
            if let (true, None, None, Some(Some(them))) = (was_a_teams, limit, &workflows, &before)
            {
                return Err(Error::Conflict(format!(
                    "a team has set {name} for `{them}`; say with --workflow who gets the new value"
                )));
            }
            let workflow = workflows.or(before.clone().unwrap_or(limit.cloned()));
            if let Some(limit) = limit {
                let is_own =
                    |them: &Option<Pattern>| them.as_ref().is_some_and(|them| limit.covers(them));
                if !(is_own(&workflow) && before.as_ref().is_none_or(is_own)) {
                    return Err(Error::Forbidden(format!(
                        "this token may set only secrets that are for `{limit}` alone; choose another name, or another --workflow"
                    )));
                }
            }
            let secret = Secret {
                revision: state.cluster.revision,
                set_at: SystemTime::now(),
                workflow,
                is_a_teams: limit.is_some(),
            };
            state.cluster.secrets.insert(name.to_owned(), secret);
            state.sealed.insert(name.to_owned(), sealed);
            let too_many = || Error::Conflict(format!("a cluster may have {MAX_SECRETS} secrets"));
            (state.sealed.len() <= MAX_SECRETS).then_some(()).ok_or_else(too_many)
        };
        self.cluster.publish(set).await
    }

    /// Deletes a secret. Without `force`, refuses if a workflow or a run needs it, or may need it.
    pub async fn delete(&self, name: &str, force: bool) -> Result<(), Error> {
        let unknown = || Error::UnknownSecret(name.to_owned());
        let checked = self.cluster.current();
        checked.secrets.get(name).ok_or_else(unknown)?;
        if !force {
            let mut needs = workflows_with_secret(&self.packs, &checked, name).await;
            needs.extend(self.runs_with_secret(&checked, name).await);
            for need in self.shared_runs_with_secret(name).await? {
                needs.extend(Some(need).filter(|need| !needs.contains(need)));
            }
            if !needs.is_empty() {
                return Err(Error::Conflict(format!(
                    "the secret {name} is not deleted: {}. `levada secret delete {name} --force` (over HTTP, `?force=true`) deletes it anyway",
                    needs.join("; ")
                )));
            }
        }
        let delete = |state: &mut State| {
            let was_checked = |new: &Arc<Deployment>| {
                unretired(&checked).any(|old| old.version.id == new.version.id)
            };
            if !force && !unretired(&state.cluster).all(was_checked) {
                return Err(Error::Conflict("a workflow was deployed meanwhile; try again".into()));
            }
            state.cluster.secrets.remove(name);
            state.sealed.remove(name).map(drop).ok_or_else(unknown)
        };
        self.cluster.publish(delete).await
    }

    /// Asks every node for runs that need the secret. Returns a clause for each finding.
    async fn runs_with_secret(&self, cluster: &Cluster, secret: &str) -> Vec<String> {
        let drained = self.cluster.ledger.read(|state| state.drained.clone()).await;
        let question = Question::RunsWithSecret(secret.to_owned());
        let ask_member = async |Member { id, name, up, .. }: &Member| {
            let is_empty = drained.get(id).is_some_and(|runs| *runs == KeptRuns::default());
            if is_empty || !up && cluster.has_moved_in(*id) {
                return Vec::new();
            }
            let connection =
                self.cluster.sessions.borrow().get(id).and_then(|it| it.connection.clone());
            let answer = match connection {
                Some(connection) => ask(&connection, &question, ANSWER_WAIT).await.ok(),
                None => None,
            };
            answer.map_or_else(
                || vec![format!("node {name} does not answer, and may have runs that need it")],
                clauses,
            )
        };
        join_all(cluster.members.iter().map(ask_member)).await.concat()
    }

    /// Looks in the database for runs that need the secret. Returns a clause for each finding.
    async fn shared_runs_with_secret(&self, secret: &str) -> io::Result<Vec<String>> {
        let Some(client) = self.cluster.ledger.database() else { return Ok(Vec::new()) };
        let mut listing = Vec::new();
        for version in history::needed_versions(client).await? {
            match self.packs.workflow(&version).await {
                Ok(workflow) if lists(&workflow, secret) => listing.push(version),
                Err(Error::Io(error)) if error.kind() == io::ErrorKind::NotConnected => {
                    return Err(error);
                }
                // A version that will never load cannot use the secret either.
                _ => {}
            }
        }
        history::kept_runs(client, &listing).await.map(clauses)
    }

    /// Returns a secret's revision and value.
    pub async fn open(&self, name: &str) -> Option<(u64, String)> {
        let open = |State { cluster, sealed, .. }: &State| {
            Some((cluster.secrets.get(name)?.revision, self.sealer.open(name, sealed.get(name)?)?))
        };
        self.cluster.ledger.read(open).await
    }
}

/// Returns a clause for each workflow whose active or next version lists the secret.
async fn workflows_with_secret(packs: &Packs, cluster: &Cluster, secret: &str) -> Vec<String> {
    let mut listing = BTreeSet::new();
    for deployment in unretired(cluster) {
        let name = &deployment.workflow;
        listing.extend(match packs.workflow(&deployment.version.id).await {
            Ok(workflow) => lists(&workflow, secret).then(|| format!("workflow `{name}` lists it")),
            Err(error) => Some(format!("workflow `{name}` may list it ({error})")),
        });
    }
    listing.into_iter().collect()
}

fn lists(workflow: &Workflow, secret: &str) -> bool {
    workflow.functions.iter().flat_map(|function| &function.secrets).any(|it| it == secret)
}

fn clauses(KeptRuns { unfinished, redrivable }: KeptRuns) -> Vec<String> {
    let needs = [(unfinished, "the unfinished"), (redrivable, "a redrive of")];
    let needs = needs.into_iter().filter(|(runs, _)| !runs.is_empty());
    needs.map(|(runs, kind)| format!("it is needed by {kind} {runs}")).collect()
}

fn unretired(cluster: &Cluster) -> impl Iterator<Item = &Arc<Deployment>> {
    cluster.deployments.iter().filter(|deployment| deployment.stage != Stage::Retired)
}
