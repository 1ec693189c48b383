//! Lists the Python SDK's files for `src/sdk.rs` to embed.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

fn main() -> io::Result<()> {
    let sdk = Path::new("../../sdk/python").canonicalize()?;
    let mut names = Vec::from(
        ["boot.py", "call.py", "install.py", "mounts.py", "levada_template.py"].map(PathBuf::from),
    );
    for entry in fs::read_dir(sdk.join("levada"))? {
        names.push(Path::new("levada").join(entry?.file_name()));
    }
    names.retain(|name| name.extension().is_some_and(|extension| extension == "py"));
    names.sort();
    let entries =
        names.iter().map(|name| format!("({name:?}, include_bytes!({:?})),", sdk.join(name)));
    let out = PathBuf::from(env::var_os("OUT_DIR").ok_or(io::ErrorKind::NotFound)?);
    println!("cargo::rerun-if-changed=../../sdk/python/levada");
    fs::write(out.join("sdk_files.rs"), format!("&[{}]", entries.collect::<String>()))
}
