//! Builds the Python SDK's native core, and lists the SDK's files for `src/sdk.rs` to embed.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

const SCRIPTS: [&str; 5] = ["boot.py", "call.py", "install.py", "mounts.py", "levada_template.py"];

fn main() -> io::Result<()> {
    let sdk = Path::new("../../sdk/python").canonicalize()?;
    let out = PathBuf::from(variable("OUT_DIR")?);
    let mut names = Vec::from(SCRIPTS.map(PathBuf::from));
    for entry in fs::read_dir(sdk.join("levada"))? {
        names.push(Path::new("levada").join(entry?.file_name()));
    }
    names.retain(|name| name.extension().is_some_and(|extension| extension == "py"));
    names.sort();
    let mut files = Vec::from_iter(names.into_iter().map(|name| (sdk.join(&name), name)));
    // The core's declarations of the C library are those of 64-bit Linux on these two.
    if matches!(&*variable("CARGO_CFG_TARGET_ARCH")?, "x86_64" | "aarch64") {
        let module = out.join("_native.abi3.so");
        build_core(&sdk.join("core"), &module)?;
        files.push((module, "levada/_native.abi3.so".into()));
    }
    let entries = files.iter().map(|(path, name)| format!("({name:?}, include_bytes!({path:?})),"));
    println!("cargo::rerun-if-changed=../../sdk/python/levada");
    println!("cargo::rerun-if-changed=../../sdk/python/core");
    fs::write(out.join("sdk_files.rs"), format!("&[{}]", entries.collect::<String>()))
}

/// Calls `rustc` itself, since stable Cargo cannot make one crate's shared library a dependency of
/// another.
fn build_core(core: &Path, module: &Path) -> io::Result<()> {
    let mut rustc = Command::new(variable("RUSTC")?);
    rustc.current_dir(core).args(["@rustc-flags", "src/lib.rs", "--target", &variable("TARGET")?]);
    rustc.args(variable("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")));
    match rustc.arg("-o").arg(module).status()?.success() {
        true => Ok(()),
        false => Err(io::Error::other("the Python SDK's native core does not build")),
    }
}

fn variable(name: &str) -> io::Result<String> {
    env::var(name).map_err(io::Error::other)
}
