//! For `run` and `dev`, which start their agents themselves.

use std::net::SocketAddr;
use std::sync::atomic::Ordering;
use std::time::Duration;

use levada_proto::cluster::{Capacity, Member, Stage};
use levada_proto::control::Identity;
use levada_proto::control::Membership;
use levada_proto::{NodeId, Role, Token};
use rcgen::KeyPair;

use crate::ledger::State;
use crate::members::add_member;
use crate::{Controller, Error};

impl Controller {
    /// Makes `node-0` and so on the only members, and `token` an admin token. They take no runs
    /// until `open`.
    pub async fn enrol(&self, count: u16, token: &str) -> Result<Vec<Membership>, Error> {
        let keys = (0..count)
            .map(|_| KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256))
            .collect::<Result<Vec<_>, _>>()?;
        let address = self.cluster().controller.expect("it is set at the start");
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
                    up: false,
                    draining: false,
                };
                add_member(state, member, true, hex::encode(key.public_key_raw()))
            };
            keys.iter().enumerate().map(add).collect::<Result<Vec<_>, _>>()
        };
        self.is_local.store(true, Ordering::Relaxed);
        self.sessions.send_modify(|sessions| sessions.clear());
        let mut memberships = Vec::new();
        for (node, key) in self.ledger.change(enrol).await?.into_iter().zip(keys) {
            let welcome = self.certify(node).await?;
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
                joined_with: None,
            });
        }
        Ok(memberships)
    }

    /// Returns once every member is up, and has loaded what is deployed.
    pub async fn gather(&self) {
        self.wait_for(|cluster, sessions| {
            let has_booted = |node| sessions.get(node).is_some_and(|session| session.report.booted);
            cluster.members.iter().all(|member| member.up && has_booted(&member.id)).then_some(())
        })
        .await;
    }

    /// Has the agents take runs, once no plan needs a node that an earlier start had.
    pub async fn open(&self) -> Result<(), Error> {
        let fit = self.wait_for(|cluster, _| {
            let mut nodes = cluster.in_stage(Stage::Active).flat_map(|active| active.plan.nodes());
            nodes.all(|node| cluster.member(node).is_some()).then_some(())
        });
        // A workflow that can no longer start must not keep the others from running.
        _ = tokio::time::timeout(Duration::from_secs(10), fit).await;
        let open = |state: &mut State| {
            state.cluster.closed = false;
            Ok(())
        };
        self.publish(open).await
    }
}
