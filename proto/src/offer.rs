//! What a function needs of its node, and what a node offers.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::Pattern;

/// What a node must have to run a function.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Needs {
    pub labels: BTreeMap<String, String>,
    /// How many devices of each kind an instance has to itself.
    pub devices: BTreeMap<String, u32>,
    pub volumes: BTreeSet<String>,
    pub host_network: bool,
}

/// What a node's operator lets workflows use.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Offer {
    pub labels: BTreeMap<String, String>,
    /// The devices by kind.
    pub devices: BTreeMap<String, OfferedDevices>,
    /// The workflows that may use each volume.
    pub volumes: BTreeMap<String, Vec<Pattern>>,
    /// The workflows that may use the host's network.
    pub host_network: Vec<Pattern>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct OfferedDevices {
    pub count: u32,
    /// The workflows that may use them.
    pub workflows: Vec<Pattern>,
}

impl Offer {
    pub fn meets(&self, workflow: &str, needs: &Needs) -> bool {
        self.lack(workflow, needs).is_none()
    }

    /// Returns the first need that the node does not meet, in words that can follow its name.
    pub fn lack(&self, workflow: &str, needs: &Needs) -> Option<String> {
        let lists = |patterns: &[Pattern]| patterns.iter().any(|it| it.matches(workflow));
        let label = |(name, wanted): (&String, &String)| match self.labels.get(name) {
            None => Some(format!("has no label `{name}`")),
            Some(own) => (own != wanted).then(|| format!("has `{name}: {own}`, not `{wanted}`")),
        };
        let devices = |(kind, wanted): (&String, &u32)| match self.devices.get(kind) {
            None => {
                let usable = self.devices.iter().filter(|(_, own)| lists(&own.workflows));
                Some(format!("has no `{kind}` devices{}", only(usable.map(|(kind, _)| kind))))
            }
            Some(own) if !lists(&own.workflows) => {
                Some(format!("does not let `{workflow}` use its `{kind}` devices"))
            }
            Some(OfferedDevices { count, .. }) => {
                (count < wanted).then(|| format!("has {count} `{kind}` device(s), not {wanted}"))
            }
        };
        let volume = |name: &String| match self.volumes.get(name) {
            None => Some(format!("has no volume `{name}`")),
            Some(workflows) => (!lists(workflows))
                .then(|| format!("does not let `{workflow}` use its volume `{name}`")),
        };
        let network = || {
            (needs.host_network && !lists(&self.host_network)).then(|| {
                format!("does not list `{workflow}` in its `host_network`, for `network: host`")
            })
        };
        (needs.labels.iter().find_map(label))
            .or_else(|| needs.devices.iter().find_map(devices))
            .or_else(|| needs.volumes.iter().find_map(volume))
            .or_else(network)
    }

    pub fn device_count(&self, kind: &str) -> u32 {
        self.devices.get(kind).map_or(0, |devices| devices.count)
    }
}

/// Names a node's first few kinds of devices, for a user who has mistyped one.
fn only<'a>(kinds: impl Iterator<Item = &'a String>) -> String {
    let kinds = Vec::from_iter(kinds.take(5).map(|kind| format!("`{kind}`")));
    if kinds.is_empty() { String::new() } else { format!(", only {}", kinds.join(", ")) }
}
