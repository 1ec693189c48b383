//! A node's membership: asked for once, with a token, and then kept on disk.

use std::io;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use levada_net::tls::Pin;
use levada_net::{leader, token};
use levada_proto::cluster::{Capacity, Cluster};
use levada_proto::control::{Claim, Greeting, Identity, Membership, Welcome};
use levada_proto::{Role, Token};
use levada_system::{blocking, plans, stored};
use rcgen::KeyPair;
use serde::{Deserialize, Serialize};

use crate::database::AddressFile;
use crate::error::Error;

/// How a daemon becomes a member, if it is not one yet.
#[derive(Serialize, Deserialize)]
pub struct Joining {
    pub token: Option<String>,
    /// The node's name, by default the host's.
    pub name: Option<String>,
}

/// The files in a daemon's data folder.
#[derive(Clone)]
pub(crate) struct Saved(pub PathBuf);

impl Saved {
    pub fn membership(&self) -> io::Result<Option<Membership>> {
        stored::load(&self.0.join("node.json"))
    }

    pub async fn save_membership(&self, membership: Membership) -> io::Result<()> {
        let path = self.0.join("node.json");
        blocking(move || stored::save(&path, &membership)).await
    }

    /// Reads what the controller last said, less any deployment whose plan's file is lost.
    pub fn cluster(&self) -> io::Result<Option<Cluster>> {
        let Some(mut cluster) = stored::load(&self.0.join("cluster.json"))? else {
            return Ok(None);
        };
        plans::load(&self.0.join("plans"), &mut cluster);
        cluster.deployments.retain(|deployment| !deployment.plan.is_missing());
        Ok(Some(cluster))
    }

    pub async fn save_cluster(&self, cluster: std::sync::Arc<Cluster>) -> io::Result<()> {
        let (path, dir) = (self.0.join("cluster.json"), self.0.join("plans"));
        blocking(move || plans::save(&dir, &cluster, || stored::save(&path, &cluster))).await
    }

    /// Returns the node's key. It is saved before it is used, so that a join whose answer was lost
    /// can be made again.
    fn key(&self) -> io::Result<KeyPair> {
        let path = self.0.join("key.json");
        if let Some(pem) = stored::load::<String>(&path)? {
            return KeyPair::from_pem(&pem).map_err(io::Error::other);
        }
        let key =
            KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).map_err(io::Error::other)?;
        stored::save(&path, &key.serialize_pem()).map(|()| key)
    }
}

/// Returns a boot number that is higher than at any earlier start, even if the clock has gone back.
pub(crate) fn next_boot(dir: Option<&Path>) -> io::Result<u64> {
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as u64;
    let Some(path) = dir.map(|dir| dir.join("boot.json")) else { return Ok(now) };
    let boot = now.max(stored::load::<u64>(&path)?.unwrap_or(0) + 1);
    stored::save(&path, &boot).map(|()| boot)
}

impl Joining {
    /// Returns the saved membership, or joins. `address` gives this node's address as a controller
    /// there would reach it.
    pub(crate) async fn membership(
        self,
        saved: &Saved,
        address: impl Fn(SocketAddr) -> io::Result<SocketAddr>,
        capacity: Capacity,
    ) -> Result<Membership, Error> {
        let token = self.token.as_deref().map(str::trim).filter(|token| !token.is_empty());
        let target = token.and_then(|token| token::pin_of(token).zip(token::controllers_of(token)));
        let joined_with = token.map(|token| Token::new(token, Role::Join).id());
        if let Some(mut membership) = saved.membership()? {
            match target {
                Some((pin, _)) if pin != Pin::of(&membership.identity.root) => {
                    return Err(Error::OtherCluster);
                }
                // A token that this node has not seen before may say that the controller has moved.
                Some((_, mut controllers)) if joined_with != membership.joined_with => {
                    (membership.controller, membership.joined_with) =
                        (controllers.remove(0), joined_with);
                    membership.standbys = controllers;
                    saved.save_membership(membership.clone()).await?;
                }
                _ => {}
            }
            return Ok(membership);
        }
        let (token, (pin, controllers)) =
            (token.ok_or(Error::NotAMember)?, target.ok_or(Error::NotAJoinToken)?);
        let (key, address) = (saved.key()?, address(controllers[0])?);
        let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let claim = Claim::Newcomer {
            token: token.to_owned(),
            exact: self.name.is_some(),
            name: self.name.clone().unwrap_or(host),
            public_key: key.public_key_raw().to_vec(),
        };
        let answer =
            leader::ask_to_join(&controllers, pin, &Greeting { claim, address, capacity }).await;
        let answer = answer
            .map_err(|cause| Error::Join { controller: leader::list(&controllers), cause })?;
        let Welcome { node, name, root, certificate, database } = answer.map_err(Error::Refused)?;
        tracing::info!("joined the cluster as {name}");
        let identity = Identity { root, certificate, key: key.serialize_der() };
        database
            .iter()
            .try_for_each(|address| AddressFile::new(&saved.0, &identity.key).save(address))?;
        let (controller, standbys) = (controllers[0], controllers[1..].to_vec());
        let membership = Membership { node, name, identity, controller, standbys, joined_with };
        saved.save_membership(membership.clone()).await?;
        Ok(membership)
    }
}
