//! The handle of a running controller. `run` and `dev` use it to start their agents and to deploy.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use levada_proto::cluster::{Capacity, Cluster, Member, Stage};
use levada_proto::control::{Identity, Membership};
use levada_proto::{NodeId, Role, Token};
use levada_workflow::Workflow;
use rcgen::KeyPair;

use crate::error::Error;
use crate::handle::ClusterHandle;
use crate::members::Members;
use crate::rollout::Check;
use crate::secrets::Secrets;
use crate::state::State;
use crate::versions::Versions;

#[derive(Clone)]
pub struct Controller {
    pub(crate) cluster: ClusterHandle,
    pub(crate) members: Members,
    pub(crate) versions: Arc<Versions>,
    pub(crate) secrets: Arc<Secrets>,
}

impl Controller {
    pub fn cluster(&self) -> Arc<Cluster> {
        self.cluster.current()
    }

    /// Deploys a tar of a workflow's folder. Returns false if that is the active version already.
    pub async fn deploy(&self, name: &str, tar: Vec<u8>, check: Check) -> Result<bool, Error> {
        let outcome = self.versions.deploy(name, tar, check, None).await?;
        outcome.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        Ok(outcome.changed)
    }

    /// Deploys a folder that every agent can read where it lies.
    pub async fn deploy_in_place(&self, workflow: Workflow, folder: PathBuf) -> Result<(), Error> {
        self.versions.deploy_in_place(workflow, folder).await
    }

    pub async fn delete(&self, name: &str) -> Result<(), Error> {
        self.versions.delete(name).await
    }

    pub async fn set_secret(&self, name: &str, value: &[u8]) -> Result<(), Error> {
        self.secrets.set(name, value, None, None).await
    }

    /// Makes `node-0` and so on the only members, and `token` an admin token. The nodes take no
    /// runs until `open` is called.
    pub async fn enrol(&self, count: u16, token: &str) -> Result<Vec<Membership>, Error> {
        let keys = (0..count)
            .map(|_| KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256))
            .collect::<Result<Vec<_>, _>>()?;
        let address = self.cluster.current().controller.expect("it is set at the start");
        let enrol = |state: &mut State| {
            (state.cluster.closed, state.next_node) = (true, 0);
            state.cluster.members.clear();
            state.keys.clear();
            state.drained.clear();
            state.cluster.removed.clear();
            state.cluster.awaited.clear();
            if Token::find(&state.cluster.tokens, token).is_none() {
                state.cluster.tokens.push(Token::new(token, Role::Admin));
            }
            let add = |(number, key): (usize, &KeyPair)| {
                let (name, address) = (format!("node-{number}"), SocketAddr::new(address.ip(), 0));
                let member = Member {
                    id: NodeId(0),
                    name,
                    address,
                    capacity: Capacity::default(),
                    offer: Arc::default(),
                    up: false,
                    draining: false,
                };
                state.add_member(member, true, hex::encode(key.public_key_raw()))
            };
            keys.iter().enumerate().map(add).collect::<Result<Vec<_>, _>>()
        };
        self.cluster.sessions.send_modify(|sessions| sessions.clear());
        let mut memberships = Vec::new();
        for (node, key) in self.cluster.ledger.change(enrol).await?.into_iter().zip(keys) {
            let welcome = self.members.certify(node).await?;
            let identity = Identity {
                root: welcome.root,
                certificate: welcome.certificate,
                key: key.serialize_der(),
            };
            memberships.push(Membership {
                node,
                name: welcome.name,
                identity,
                controller: address,
                standbys: Vec::new(),
                joined_with: None,
            });
        }
        Ok(memberships)
    }

    /// Returns once every member is up, and has loaded what is deployed.
    pub async fn wait_until_booted(&self) {
        self.cluster
            .wait_for(|cluster, sessions| {
                let has_booted =
                    |node| sessions.get(node).is_some_and(|session| session.report.booted);
                cluster
                    .members
                    .iter()
                    .all(|member| member.up && has_booted(&member.id))
                    .then_some(())
            })
            .await;
    }

    /// Lets the agents take runs, once no plan needs a node that only an earlier start had.
    pub async fn open(&self) -> Result<(), Error> {
        let fit = self.cluster.wait_for(|cluster, _| {
            let mut nodes = cluster.in_stage(Stage::Active).flat_map(|active| active.plan.nodes());
            nodes.all(|node| cluster.member(node).is_some()).then_some(())
        });
        // A workflow that can no longer start must not keep the others from running.
        _ = tokio::time::timeout(Duration::from_secs(10), fit).await;
        let open = |state: &mut State| {
            state.cluster.closed = false;
            Ok(())
        };
        self.cluster.publish(open).await
    }
}
