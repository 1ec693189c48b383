//! Devices, named by a path or by CDI, and what an instance needs to use them.

mod cdi;
mod nvidia;

use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

pub use cdi::DeviceEdits;
pub(crate) use cdi::DeviceNode;

use crate::Kind;

/// One of a node's devices.
#[derive(Clone, Copy)]
pub enum Device<'a> {
    File(&'a Path),
    /// A CDI name, `KIND=NAME`.
    Cdi {
        kind: &'a str,
        name: &'a str,
    },
}

impl<'a> Device<'a> {
    /// Reads a device's name. An error is a sentence.
    pub fn parse(text: &'a str) -> Result<Self, String> {
        match text.split_once('=') {
            _ if text.starts_with('/') => Ok(Self::File(text.as_ref())),
            Some((nvidia::CDI_KIND, "all")) => {
                Err(format!("`{text}` is not one device; list each GPU"))
            }
            Some((kind, name)) if kind.contains('/') => Ok(Self::Cdi { kind, name }),
            _ => Err(format!(
                "`{text}` is neither an absolute path nor a CDI name such as `nvidia.com/gpu=0`"
            )),
        }
    }

    /// Returns the name by which an instance knows it. In a container, a file is always in `/dev`.
    pub fn name_inside(self, runtime: Kind) -> String {
        match self {
            Self::File(path) if runtime == Kind::Process || path.starts_with("/dev") => {
                path.display().to_string()
            }
            Self::File(path) => format!("/dev/{}", path.file_name().unwrap_or_default().display()),
            Self::Cdi { kind, name } => format!("{kind}={name}"),
        }
    }

    pub fn is_nvidia_gpu(self) -> bool {
        matches!(self, Self::Cdi { kind: nvidia::CDI_KIND, .. }) || self.nvidia_minor().is_some()
    }

    fn nvidia_minor(self) -> Option<u32> {
        let Self::File(path) = self else { return None };
        nvidia::minor_of(path.file_name()?.to_str()?)
    }

    /// Returns what the host's CUDA calls an NVIDIA GPU. Blocks.
    fn cuda_name(self) -> Result<String, String> {
        match self {
            Self::File(_) => {
                Ok(self.nvidia_minor().map(nvidia::cuda_name_of_file).unwrap_or_default())
            }
            Self::Cdi { name, .. } => nvidia::cuda_name_of_cdi(name),
        }
    }
}

impl DeviceEdits {
    /// Looks devices up, those of CDI in the specifications in `cdi_dirs`. An error is a sentence.
    /// Blocks.
    pub fn of(devices: &[Device], cdi_dirs: &[PathBuf], runtime: Kind) -> Result<Self, String> {
        let named = devices.iter().filter_map(|device| match *device {
            Device::Cdi { kind, name } => Some((kind, name)),
            Device::File(_) => None,
        });
        let mut edits = cdi::look_up(&Vec::from_iter(named), cdi_dirs)?;
        for &device in devices {
            let Device::File(path) = device else { continue };
            edits.device_nodes.push(DeviceNode::new(device.name_inside(runtime), path));
            let shared = nvidia::SHARED_FILES.iter().filter(|_| device.is_nvidia_gpu());
            let shared = shared.filter(|file| Path::new(file).exists());
            edits
                .device_nodes
                .extend(shared.map(|file| DeviceNode::new(file.to_string(), file.as_ref())));
        }
        edits.device_nodes.sort_by(|a, b| a.path.cmp(&b.path));
        edits.device_nodes.dedup_by(|a, b| a.path == b.path);
        edits.device_nodes.iter_mut().try_for_each(DeviceNode::complete)?;

        let gpus = devices.iter().filter(|device| device.is_nvidia_gpu()).enumerate();
        let name = |(number, gpu): (usize, &Device)| match runtime {
            Kind::Process => gpu.cuda_name(),
            // A container has only its own GPUs, which CUDA numbers from 0.
            Kind::Containerd => Ok(number.to_string()),
        };
        let visible = gpus.map(name).collect::<Result<Vec<_>, _>>()?.join(",");
        if !visible.is_empty() {
            edits.env.push(format!("CUDA_VISIBLE_DEVICES={visible}"));
            edits.env.push("CUDA_DEVICE_ORDER=PCI_BUS_ID".into());
        }
        Ok(edits)
    }

    /// Lists the variables that the devices set. A later one replaces an earlier one.
    pub fn variables(&self) -> impl Iterator<Item = (&str, &str)> {
        self.env.iter().filter_map(|entry| entry.split_once('='))
    }
}

impl DeviceNode {
    fn new(path: String, on_host: &Path) -> Self {
        Self { path, host_path: Some(on_host.into()), ..Self::default() }
    }

    /// Fills in its type and numbers from the host's file, unless it has them.
    fn complete(&mut self) -> Result<(), String> {
        if self.kind.is_some() && self.major != 0 {
            return Ok(());
        }
        let path = self.host_path.as_deref().unwrap_or(self.path.as_ref());
        let file =
            fs::metadata(path).map_err(|why| format!("cannot find {}: {why}", path.display()))?;
        self.kind = Some(match file.file_type() {
            kind if kind.is_char_device() => "c".into(),
            kind if kind.is_block_device() => "b".into(),
            _ => return Err(format!("{} is not a device file", path.display())),
        });
        (self.major, self.minor) = (rustix::fs::major(file.rdev()), rustix::fs::minor(file.rdev()));
        Ok(())
    }
}
