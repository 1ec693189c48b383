//! What decides the packages that a workflow's folder asks for.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};

use sha2::{Digest, Sha256};
use toml::Value;

pub(super) const FILE: &str = "requirements.txt";
const PROJECT: &str = "pyproject.toml";
const LOCK: &str = "uv.lock";
const INCLUDES: [&str; 4] = ["--requirement", "--constraint", "-r", "-c"];
const LOCAL_STARTS: [&str; 5] = ["-e", "-f", "--editable", "--find-links", "."];

/// `requirements.txt` and the files that it includes, or a project's own files, by their paths in the folder.
pub(super) struct Requirements {
    files: BTreeMap<PathBuf, Vec<u8>>,
    /// True if they may name other files of the folder, such as a wheel. It errs towards yes.
    pub need_the_folder: bool,
}

impl Requirements {
    /// Returns true if the folder may have any.
    pub fn may_be_in(folder: &Path) -> bool {
        [FILE, PROJECT].iter().any(|name| folder.join(name).is_file())
    }

    /// Reads them from a workflow's folder. Returns None if it asks for nothing. Blocks.
    pub fn read(folder: &Path) -> io::Result<Option<Self>> {
        match folder.join(FILE).is_file() {
            true => Self::read_list(folder).map(Some),
            false => Self::read_project(folder),
        }
    }

    /// Returns the name of the file that they come from.
    pub fn source(&self) -> &'static str {
        [LOCK, PROJECT]
            .into_iter()
            .find(|name| self.files.contains_key(Path::new(name)))
            .unwrap_or(FILE)
    }

    /// A project's plain dependencies become a `requirements.txt`, so that its other settings do
    /// not count. The installer reads any other project itself.
    fn read_project(folder: &Path) -> io::Result<Option<Self>> {
        let unreadable = |why| io::Error::other(format!("{PROJECT}: {why}"));
        let text = fs::read_to_string(folder.join(PROJECT))?;
        let all: Value = toml::from_str(&text).map_err(unreadable)?;
        let at = |path: &str| path.split('.').try_fold(&all, |value, key| value.get(key));
        let texts = |path| {
            Vec::from_iter(
                at(path).and_then(Value::as_array).into_iter().flatten().filter_map(Value::as_str),
            )
        };
        let (listed, lock) = (texts("project.dependencies"), fs::read(folder.join(LOCK)).ok());
        let is_dynamic = texts("project.dynamic").contains(&"dependencies")
            || at("tool.poetry.dependencies").is_some();
        if listed.is_empty() && !is_dynamic {
            return Ok(None);
        }
        let sources = at("tool.uv.sources").map(Value::to_string).unwrap_or_default();
        let need_the_folder = is_dynamic
            || listed.iter().any(|it| it.contains("file:"))
            || ["path", "workspace"].iter().any(|local| sources.contains(local));
        let mut files = BTreeMap::from_iter(lock.map(|lock| (LOCK.into(), lock)));
        match files.is_empty() && !need_the_folder && at("tool.uv").is_none() {
            true => files.insert(FILE.into(), (listed.join("\n") + "\n").into()),
            false => files.insert(PROJECT.into(), text.into()),
        };
        Ok(Some(Self { files, need_the_folder }))
    }

    fn read_list(folder: &Path) -> io::Result<Self> {
        let mut found = Self { files: BTreeMap::new(), need_the_folder: false };
        let mut pending = vec![PathBuf::from(FILE)];
        while let Some(name) = pending.pop() {
            if found.files.contains_key(&name) {
                continue;
            }
            match fs::read(folder.join(&name)) {
                Ok(text) => {
                    pending.extend(found.scan(&name, &String::from_utf8_lossy(&text)));
                    found.files.insert(name, text);
                }
                Err(error) if found.files.is_empty() => return Err(error),
                // The installer says what is wrong with it.
                Err(_) => found.need_the_folder = true,
            }
        }
        Ok(found)
    }

    /// Names the install for an interpreter. The version counts only if its other files may.
    pub fn key(&self, interpreter: &str, version: &str) -> String {
        let own = self.need_the_folder.then_some(version);
        let mut hash = Sha256::new_with_prefix(format!("{interpreter}\n{own:?}\n"));
        self.files.get(Path::new(FILE)).inspect(|text| hash.update(text));
        for (name, text) in self.files.iter().filter(|(name, _)| *name != Path::new(FILE)) {
            hash.update(format!("\0{name:?} {}\n", text.len()));
            hash.update(text);
        }
        hex::encode(&hash.finalize()[..16])
    }

    /// Writes them to a new folder that any user can read. Blocks.
    pub fn write_to(&self, folder: &Path) -> io::Result<()> {
        for (name, text) in &self.files {
            let path = folder.join(name);
            fs::create_dir_all(path.parent().unwrap_or(folder))?;
            fs::write(&path, text)?;
            fs::set_permissions(path, Permissions::from_mode(0o644))?;
            for above in name.ancestors().skip(1) {
                fs::set_permissions(folder.join(above), Permissions::from_mode(0o755))?;
            }
        }
        Ok(())
    }

    /// Returns the files that one of them includes, and notes whether it names others.
    fn scan(&mut self, name: &Path, text: &str) -> Vec<PathBuf> {
        let lines = text.lines().map(|line| line.split('#').next().unwrap_or_default());
        let words = lines.flat_map(str::split_whitespace);
        let (mut words, mut included) =
            (words.map(|it| it.trim_start_matches('\u{feff}')), Vec::new());
        while let Some(word) = words.next() {
            let Some(rest) = INCLUDES.iter().find_map(|option| word.strip_prefix(option)) else {
                self.need_the_folder |= may_be_local(word);
                continue;
            };
            let target =
                if rest.is_empty() { words.next() } else { Some(rest.trim_start_matches('=')) };
            match target.and_then(|target| inside(&name.with_file_name(target))) {
                Some(path) => included.push(path),
                None => self.need_the_folder = true,
            }
        }
        included
    }
}

fn may_be_local(word: &str) -> bool {
    let is_file =
        word.contains(['/', '\0']) || [".whl", ".zip", ".gz"].iter().any(|end| word.ends_with(end));
    LOCAL_STARTS.iter().any(|start| word.starts_with(start))
        || word.contains("file:")
        || is_file && !word.contains("://")
}

/// Returns a path without its `.` and `..`, or `None` if it leaves the folder.
fn inside(path: &Path) -> Option<PathBuf> {
    let mut plain = PathBuf::new();
    for part in path.components() {
        match part {
            Component::Normal(name) => plain.push(name),
            Component::CurDir => {}
            Component::ParentDir if plain.pop() => {}
            _ => return None,
        }
    }
    Some(plain)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key_of(version: &str, files: &[(&str, &str)]) -> String {
        let folder = tempfile::tempdir().unwrap();
        fs::create_dir(folder.path().join("more")).unwrap();
        files.iter().for_each(|(name, text)| fs::write(folder.path().join(name), text).unwrap());
        Requirements::read(folder.path()).unwrap().unwrap().key("python", version)
    }

    #[test]
    fn an_install_is_shared_only_if_every_file_that_shapes_it_is_the_same() {
        let with = |version, pins| {
            let first = (FILE, "\u{feff}-r more/base.txt # é\r\n");
            key_of(
                version,
                &[first, ("more/base.txt", "six\n--constraint=../pins.txt"), ("pins.txt", pins)],
            )
        };
        assert_eq!(with("1", "six==1.15.0"), with("2", "six==1.15.0"));
        assert_ne!(with("1", "six==1.15.0"), with("1", "six==1.16.0"));
        for local in ["./wheels/six.whl", "-e .", "-r ../outside.txt", "-r missing.txt", "-r"] {
            assert_ne!(with("1", local), with("2", local), "{local}");
        }
        assert_eq!(with("1", "-r requirements.txt"), with("2", "-r requirements.txt"));
    }
}
