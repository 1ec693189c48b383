//! Chooses the manifest of an index that this machine can run.

use anyhow::Context;
use oci_client::manifest::{ImageIndexEntry, OciImageIndex};
use oci_spec::image::{Arch, Os};

/// Returns the digest of the manifest for this platform.
pub(super) fn for_this_platform(index: &OciImageIndex) -> anyhow::Result<String> {
    let architecture = Arch::default();
    choose(index, &architecture, &variants())
        .with_context(|| format!("it is not built for this machine's linux/{architecture}"))
}

fn choose(index: &OciImageIndex, architecture: &Arch, variants: &[&str]) -> Option<String> {
    let rank = |entry: &ImageIndexEntry| {
        let platform = entry.platform.as_ref()?;
        let variant = platform.variant.as_deref().unwrap_or_default();
        let fits = platform.os == Os::Linux && platform.architecture == *architecture;
        variants.iter().position(|known| fits && *known == variant)
    };
    let ranked = index.manifests.iter().filter_map(|entry| Some((rank(entry)?, entry)));
    ranked.min_by_key(|(rank, _)| *rank).map(|(_, entry)| entry.digest.clone())
}

/// Returns the variants that this processor runs. The baseline comes first, so that nodes with
/// different processors choose alike.
#[cfg(target_arch = "x86_64")]
fn variants() -> Vec<&'static str> {
    let levels = [
        ("", true),
        ("v1", true),
        ("v2", is_x86_feature_detected!("sse4.2")),
        ("v3", is_x86_feature_detected!("avx2")),
        ("v4", is_x86_feature_detected!("avx512vl")),
    ];
    levels.into_iter().filter_map(|(level, runs)| runs.then_some(level)).collect()
}

#[cfg(not(target_arch = "x86_64"))]
fn variants() -> Vec<&'static str> {
    vec!["", "v8", "v8.0"]
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_variant_that_the_processor_lacks_is_never_chosen() {
        let entry = |variant: &str| {
            let platform = json!({"os": "linux", "architecture": "amd64", "variant": variant});
            json!({"mediaType": "", "digest": variant, "size": 1, "platform": platform})
        };
        let chosen = |listed: &[&str]| {
            let manifests = Vec::from_iter(listed.iter().map(|variant| entry(variant)));
            let index = serde_json::from_value(json!({"schemaVersion": 2, "manifests": manifests}));
            choose(&index.unwrap(), &Arch::Amd64, &["", "v1", "v2"])
        };
        assert_eq!(chosen(&["v4", "v2", "v1"]).as_deref(), Some("v1"));
        assert_eq!(chosen(&["v4", "v2"]).as_deref(), Some("v2"));
        assert_eq!(chosen(&["v4"]), None);
    }
}
