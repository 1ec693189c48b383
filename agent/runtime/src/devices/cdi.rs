//! Reads specifications of the Container Device Interface, in which a vendor says what a container
//! needs for each device.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use serde::Deserialize;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Specification {
    kind: String,
    devices: Vec<NamedDevice>,
    /// What a container needs once, for any of the devices.
    #[serde(default)]
    container_edits: DeviceEdits,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct NamedDevice {
    name: String,
    container_edits: DeviceEdits,
}

/// What is added to a container for its devices. A process gets only the variables.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct DeviceEdits {
    /// Each is `NAME=VALUE`.
    pub(crate) env: Vec<String>,
    pub(crate) device_nodes: Vec<DeviceNode>,
    pub(crate) mounts: Vec<Mount>,
    pub(crate) hooks: Vec<Hook>,
    pub(crate) additional_gids: Vec<u32>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct DeviceNode {
    pub path: String,
    pub host_path: Option<PathBuf>,
    #[serde(rename = "type")]
    pub kind: Option<String>,
    pub major: u32,
    pub minor: u32,
    /// Some of `r`, `w` and `m`.
    pub permissions: Option<String>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Mount {
    pub host_path: String,
    pub container_path: String,
    #[serde(rename = "type")]
    pub kind: Option<String>,
    #[serde(default)]
    pub options: Vec<String>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Hook {
    /// When it runs, such as `createContainer`.
    pub hook_name: String,
    pub path: String,
    #[serde(default)]
    pub args: Vec<String>,
    #[serde(default)]
    pub env: Vec<String>,
    pub timeout: Option<u32>,
}

impl DeviceEdits {
    fn add(&mut self, other: &Self) {
        self.env.extend_from_slice(&other.env);
        self.device_nodes.extend_from_slice(&other.device_nodes);
        self.mounts.extend_from_slice(&other.mounts);
        self.hooks.extend_from_slice(&other.hooks);
        self.additional_gids.extend_from_slice(&other.additional_gids);
    }
}

/// Returns the edits for devices, each given by its kind and name. A later folder wins.
pub(super) fn look_up(devices: &[(&str, &str)], dirs: &[PathBuf]) -> Result<DeviceEdits, String> {
    let mut edits = DeviceEdits::default();
    if devices.is_empty() {
        return Ok(edits);
    }
    let files = Vec::from_iter(dirs.iter().flat_map(|dir| files_in(dir)).map(|path| read(&path)));
    let mut used = BTreeSet::new();
    for &(kind, name) in devices {
        let of_kind = files.iter().flatten().enumerate().filter(|(_, file)| file.kind == kind);
        let found = of_kind.filter_map(|(number, file)| {
            Some((number, file, file.devices.iter().find(|device| device.name == name)?))
        });
        let Some((number, file, device)) = found.last() else {
            // Another vendor's broken file matters only if the device may be in it.
            let broken =
                files.iter().filter_map(|file| Some(format!("; {}", file.as_ref().err()?)));
            let dirs =
                Vec::from_iter(dirs.iter().map(|dir| dir.display().to_string())).join(" or ");
            return Err(format!(
                "no CDI specification in {dirs} has `{kind}={name}`{}",
                String::from_iter(broken)
            ));
        };
        if used.insert(number) {
            edits.add(&file.container_edits);
        }
        edits.add(&device.container_edits);
    }
    Ok(edits)
}

fn files_in(dir: &Path) -> BTreeSet<PathBuf> {
    let paths = fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path());
    paths.filter(|path| path.extension().is_some_and(|it| it == "json" || it == "yaml")).collect()
}

/// Reads a file of YAML or JSON.
fn read(path: &Path) -> Result<Specification, String> {
    let unreadable =
        |why: &dyn ToString| format!("{} cannot be read: {}", path.display(), why.to_string());
    let text = fs::read_to_string(path).map_err(|why| unreadable(&why))?;
    serde_saphyr::from_str(&text).map_err(|why| unreadable(&why))
}
