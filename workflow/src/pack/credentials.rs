//! Finds the files that look like credentials, and that nobody has chosen to deploy.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use ignore::gitignore::Gitignore;
use levada_system::stored::at;
use regex::bytes::Regex;

use super::limits::IGNORE_FILE;
use super::listing::Listing;

/// The largest file that is searched for a key.
const MAX_SEARCHED_BYTES: u64 = 1 << 20;
/// What ends the name of a `.env` file that only shows its form.
const EXAMPLES: [&str; 4] = [".example", ".sample", ".template", ".dist"];
/// What ends the name of a binary store of private keys.
const KEY_STORES: [&str; 2] = [".p12", ".pfx"];

/// A key in PEM, also inside a JSON string, or one of PuTTY's. A mere mention of the header is none.
static PRIVATE_KEY: LazyLock<Regex> = LazyLock::new(|| {
    let pem = r"-----BEGIN [A-Z0-9 ]*PRIVATE KEY( BLOCK)?-----(\s|\\[rn])+([A-Za-z0-9+/]{40}|Proc-Type:|Version:|Comment:)";
    Regex::new(&format!(r"(?-u){pem}|\APuTTY-User-Key-File-")).expect("it is valid")
});

/// Returns the `.env` files and private keys in a listing, but for those that an ignore file takes
/// in with `!`.
pub fn credentials(folder: &Path, listing: &Listing) -> io::Result<Vec<PathBuf>> {
    let links = listing.links.keys().filter(|name| is_named_as_credentials(name));
    let mut found: Vec<_> = links.filter(|name| !is_taken_in(folder, name)).cloned().collect();
    for (name, metadata) in &listing.files {
        let path = folder.join(name);
        let has_key = || std::fs::read(&path).map(|bytes| PRIVATE_KEY.is_match(&bytes));
        let is_suspect = is_named_as_credentials(name)
            || metadata.len() <= MAX_SEARCHED_BYTES && has_key().map_err(at("read", &path))?;
        if is_suspect && !is_taken_in(folder, name) {
            found.push(name.clone());
        }
    }
    Ok(found)
}

fn is_named_as_credentials(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    let ends_in = |ends: &[&str]| ends.iter().any(|end| name.ends_with(end));
    ends_in(&[".env", ".envrc"])
        || ends_in(&KEY_STORES)
        || name.starts_with(".env.") && !ends_in(&EXAMPLES)
}

fn is_taken_in(folder: &Path, name: &Path) -> bool {
    name.ancestors().skip(1).any(|above| {
        let (rules, _) = Gitignore::new(folder.join(above).join(IGNORE_FILE));
        rules.matched(name.strip_prefix(above).unwrap_or(name), false).is_whitelist()
    })
}
