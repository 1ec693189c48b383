//! A container's network: a namespace of its own, which reaches what another machine would.

mod firewall;
mod namespace;
mod resolver;
mod tools;

use std::io;
use std::sync::{Arc, Weak};
use std::time::Duration;

use firewall::Firewall;
use levada_system::blocking;
pub use namespace::Namespace;
use namespace::Unused;
use parking_lot::Mutex;
pub(crate) use resolver::write_settings;
pub use tools::check_network_tools;

use crate::Error;

/// What a container can reach. A process always has the host's network.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Network {
    /// What another machine could.
    Outside,
    None,
    Host,
}

/// How many connected namespaces are kept ready.
const SPARES: usize = 2;
/// How often the rules are looked after. Reloading the host's own firewall may remove them.
const REPAIR_INTERVAL: Duration = Duration::from_secs(10);

/// Makes the namespaces of an agent's containers. It changes nothing on the host until one must be
/// connected.
#[derive(Default)]
pub(crate) struct Networks {
    rules: Mutex<Rules>,
    /// Connected namespaces that no container has used. The lock is never held for long.
    spares: Mutex<Vec<Unused>>,
    refilling: Mutex<()>,
}

#[derive(Default)]
enum Rules {
    #[default]
    NotNeededYet,
    InForce(Firewall),
    Removed,
}

impl Networks {
    /// Returns a namespace for one container, or `None` if that is to share the host's.
    pub async fn take(self: &Arc<Self>, network: Network) -> Result<Option<Namespace>, Error> {
        let spare = match network {
            Network::Host => return Ok(None),
            Network::None => None,
            Network::Outside => self.spares.lock().pop(),
        };
        let unused = match spare {
            Some(spare) => Ok(spare),
            None if network == Network::None => blocking(Unused::closed).await,
            None => {
                let networks = self.clone();
                blocking(move || networks.connect()).await
            }
        };
        unused.and_then(Unused::take).map(Some).map_err(Error::network)
    }

    /// Makes spare namespaces in the background.
    pub fn refill(self: &Arc<Self>) {
        let networks = self.clone();
        tokio::task::spawn_blocking(move || {
            let Some(_alone) = networks.refilling.try_lock() else { return };
            while networks.spares.lock().len() < SPARES
                && let Ok(spare) = networks.connect()
            {
                networks.spares.lock().push(spare);
            }
        });
    }

    /// Removes the spare devices, and the rules unless another agent needs them. Blocks.
    pub fn close(&self) {
        let rules = std::mem::replace(&mut *self.rules.lock(), Rules::Removed);
        let _refill_has_ended = self.refilling.lock();
        drop(std::mem::take(&mut *self.spares.lock()));
        if let Rules::InForce(firewall) = rules
            && let Err(error) = firewall.release()
        {
            tracing::warn!("cannot remove the containers' firewall rules: {error}");
        }
    }

    /// Makes a namespace that is connected to the host's, behind the firewall. Blocks.
    fn connect(self: &Arc<Self>) -> io::Result<Unused> {
        let mut rules = self.rules.lock();
        match *rules {
            Rules::InForce(_) => {}
            Rules::Removed => return Err(io::Error::other("the agent is stopping")),
            Rules::NotNeededYet => {
                *rules = Rules::InForce(Firewall::install()?);
                tokio::spawn(keep_repaired(Arc::downgrade(self)));
            }
        }
        drop(rules);
        Unused::connected()
    }
}

async fn keep_repaired(networks: Weak<Networks>) {
    loop {
        tokio::time::sleep(REPAIR_INTERVAL).await;
        let Some(networks) = networks.upgrade() else { return };
        let repair = move || match &*networks.rules.lock() {
            Rules::InForce(firewall) => firewall.repair(),
            _ => Ok(()),
        };
        if let Err(error) = blocking(repair).await {
            tracing::warn!("cannot check the containers' firewall rules: {error}");
        }
    }
}

/// Removes the rules that dead agents have left, unless a live one needs them. Devices go with
/// their containers. Blocks.
pub(crate) fn sweep() -> io::Result<()> {
    firewall::remove_if_unused()
}
