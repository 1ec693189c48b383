//! What NVIDIA's GPUs need beyond their own files, and what CUDA calls them.

use std::fs;

/// The files that every user of a GPU needs, where the host has them.
pub(super) const SHARED_FILES: [&str; 3] =
    ["/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools"];
pub(super) const CDI_KIND: &str = "nvidia.com/gpu";

/// Returns the number in the name of a GPU's file.
pub(super) fn minor_of(file_name: &str) -> Option<u32> {
    file_name.strip_prefix("nvidia")?.parse().ok()
}

/// Returns CUDA's name for the GPU with that file. The file's number need not be CUDA's, so this is
/// the GPU's UUID if the driver tells it.
pub(super) fn cuda_name_of_file(minor: u32) -> String {
    let gpus = fs::read_dir("/proc/driver/nvidia/gpus").into_iter().flatten().flatten();
    let mut texts = gpus.filter_map(|gpu| fs::read_to_string(gpu.path().join("information")).ok());
    texts.find_map(|text| uuid_if_minor(&text, minor)).unwrap_or(minor.to_string())
}

fn uuid_if_minor(information: &str, minor: u32) -> Option<String> {
    let field = |name| information.lines().find_map(|line| line.strip_prefix(name)).map(str::trim);
    let uuid = field("GPU UUID:").filter(|uuid| !uuid.contains('?'))?;
    (field("Device Minor:")?.parse() == Ok(minor)).then(|| uuid.to_owned())
}

/// Returns CUDA's name for the GPU with that CDI name. An error is a sentence.
pub(super) fn cuda_name_of_cdi(name: &str) -> Result<String, String> {
    let index = name.strip_prefix("gpu").unwrap_or(name);
    if index.parse::<u32>().is_ok() || name.starts_with("GPU-") || name.starts_with("MIG-") {
        return Ok(index.to_owned());
    }
    Err(format!("under `process`, name `{CDI_KIND}={name}` by its UUID, which CUDA knows"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gpu_is_known_by_its_uuid_or_index_and_never_by_a_name_that_cuda_would_misread() {
        let information = "Model: \t\t A100\nGPU UUID: \t GPU-12ab\nDevice Minor: \t 3\n";
        assert_eq!(
            [3, 0].map(|minor| uuid_if_minor(information, minor)),
            [Some("GPU-12ab".into()), None]
        );
        let names = ["1", "gpu2", "MIG-9f", "0:1"].map(|name| cuda_name_of_cdi(name).ok());
        assert_eq!(names, [Some("1".into()), Some("2".into()), Some("MIG-9f".into()), None]);
    }
}
