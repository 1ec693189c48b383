//! What an operator has given a node for its functions: labels, volumes, devices and its network.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use levada_dispatch::DeviceId;
use levada_proto::{Offer, OfferedDevices, Pattern};
use levada_runtime::{Device, DeviceEdits, Kind, Launch, Volume};
use levada_workflow::{Function, PlacedVolume, check_offered_name};
use serde::{Deserialize, Serialize};

/// The most labels, volumes, kinds of device, devices of a kind, or patterns in a list.
const MAX_ENTRIES: usize = 100;
const CDI_DIRS: [&str; 2] = ["/etc/cdi", "/var/run/cdi"];

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Equipment {
    pub labels: BTreeMap<String, String>,
    pub volumes: BTreeMap<String, VolumeSettings>,
    /// The devices by kind.
    pub devices: BTreeMap<String, DeviceSettings>,
    /// The folders of CDI specifications, if not the usual ones.
    pub cdi_dirs: Option<Vec<PathBuf>>,
    /// The workflows whose containers may share the host's network.
    pub host_network: Vec<Pattern>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = r#"a table such as {path = "/srv/data"}"#)]
pub struct VolumeSettings {
    path: PathBuf,
    #[serde(default)]
    writable: bool,
    #[serde(default = "all_workflows")]
    workflows: Vec<Pattern>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = r#"a table such as {each = ["/dev/nvidia0"]}"#)]
pub struct DeviceSettings {
    /// Each device's path or CDI name.
    each: Vec<String>,
    #[serde(default = "all_workflows")]
    workflows: Vec<Pattern>,
}

fn all_workflows() -> Vec<Pattern> {
    vec![Pattern::any()]
}

impl Equipment {
    /// Checks the names, and that each volume and device is there. An error names its setting.
    pub fn check(&self) -> Result<(), String> {
        check_each("labels", &self.labels, |value| check_offered_name(value))?;
        check_each("volumes", &self.volumes, |VolumeSettings { path, workflows, .. }| {
            check_patterns(workflows)?;
            if !path.is_absolute() {
                return Err(format!("{} must be an absolute path", path.display()));
            }
            path.metadata()
                .map(drop)
                .map_err(|why| format!("cannot find {}: {why}", path.display()))
        })?;
        let mut seen = BTreeSet::new();
        check_each("devices", &self.devices, |DeviceSettings { each, workflows }| {
            check_patterns(workflows)?;
            if !(1..=MAX_ENTRIES).contains(&each.len()) {
                return Err(format!("`each` must list 1 to {MAX_ENTRIES} devices"));
            } else if let Some(twice) = each.iter().find(|name| !seen.insert(name.to_string())) {
                return Err(format!("`{twice}` is listed twice"));
            }
            self.edits(each.iter(), Kind::Containerd).map(drop)
        })
    }

    pub fn offer(&self, runtime: Kind) -> Offer {
        let devices = self.devices.iter().map(|(kind, DeviceSettings { each, workflows })| {
            (
                kind.clone(),
                OfferedDevices { count: each.len() as u32, workflows: workflows.clone() },
            )
        });
        let volumes = self.volumes.iter().map(|(name, it)| (name.clone(), it.workflows.clone()));
        Offer {
            labels: self.labels.clone(),
            devices: devices.collect(),
            volumes: volumes.collect(),
            // A process has the host's network anyway.
            host_network: match runtime {
                Kind::Process => all_workflows(),
                Kind::Containerd => self.host_network.clone(),
            },
        }
    }

    /// Gives an instance its function's volumes, which this node must have.
    pub(crate) fn add_volumes(&self, function: &Function, launch: &mut Launch) {
        launch.volumes.extend(function.volumes.iter().map(|PlacedVolume { name, at, .. }| {
            let VolumeSettings { path, writable, .. } = &self.volumes[name];
            Volume { from: path.clone(), at: at.clone(), is_writable: *writable }
        }));
    }

    /// Gives an instance these devices, and keeps its CUDA off other GPUs. Blocks if it has any.
    pub(crate) fn add_devices(
        &self,
        ids: &[DeviceId],
        runtime: Kind,
        launch: &mut Launch,
    ) -> Result<(), String> {
        let name_of = |id: &DeviceId| &self.devices[&id.kind].each[id.number as usize];
        let all = self.devices.values().flat_map(|devices| &devices.each);
        if all.filter_map(|name| Device::parse(name).ok()).any(Device::is_nvidia_gpu) {
            launch.default_env.push(("CUDA_VISIBLE_DEVICES".into(), String::new()));
        }
        launch.devices = self.edits(ids.iter().map(name_of), runtime)?;
        let mut variables = BTreeMap::from_iter(
            launch.devices.variables().map(|(name, value)| (name.to_owned(), value.to_owned())),
        );
        for id in ids {
            let kind = id.kind.to_uppercase().replace(['-', '.', '/'], "_");
            let name = Device::parse(name_of(id))?.name_inside(runtime);
            let list = variables.entry(format!("LEVADA_DEVICES_{kind}")).or_default();
            *list += &if list.is_empty() { name } else { format!(",{name}") };
        }
        launch.env.retain(|(name, _)| !variables.contains_key(name));
        launch.env.extend(variables);
        Ok(())
    }

    fn edits<'a>(
        &self,
        names: impl Iterator<Item = &'a String>,
        runtime: Kind,
    ) -> Result<DeviceEdits, String> {
        let devices = names.map(|name| Device::parse(name)).collect::<Result<Vec<_>, _>>()?;
        let dirs = self.cdi_dirs.clone().unwrap_or_else(|| CDI_DIRS.map(PathBuf::from).into());
        DeviceEdits::of(&devices, &dirs, runtime)
    }
}

fn check_each<T>(
    table: &str,
    entries: &BTreeMap<String, T>,
    mut check: impl FnMut(&T) -> Result<(), String>,
) -> Result<(), String> {
    if entries.len() > MAX_ENTRIES {
        return Err(format!("`{table}` may have at most {MAX_ENTRIES} entries"));
    }
    entries.iter().try_for_each(|(name, entry)| {
        let checked = check_offered_name(name).and_then(|()| check(entry));
        checked.map_err(|why| format!("`{table}.{name}`: {why}"))
    })
}

fn check_patterns(patterns: &[Pattern]) -> Result<(), String> {
    if patterns.len() > MAX_ENTRIES {
        return Err(format!("`workflows` may have at most {MAX_ENTRIES} patterns"));
    }
    patterns.iter().try_for_each(|pattern| Pattern::new(&pattern.to_string()).map(drop))
}
