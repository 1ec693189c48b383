//! A FaaSFlow folder's `function_info.yaml`, and the code of its functions.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use levada_workflow::pack;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::dockerfile::{Dockerfile, HOME};
use crate::draft::{Draft, is_empty};
use crate::{read_text, read_yaml};

const MAX_CODE_BYTES: u64 = 256 << 20;

#[derive(Default, Deserialize)]
struct Info {
    workflow: Option<String>,
    max_containers: Option<u32>,
    #[serde(default)]
    functions: Vec<FunctionInfo>,
}

#[derive(Deserialize)]
struct FunctionInfo {
    name: String,
    image: Option<String>,
    max_containers: Option<u32>,
}

pub(crate) struct Folders {
    info: Info,
    /// The folders that have a `main.py`, by name.
    found: BTreeMap<String, PathBuf>,
    /// The lines of `create_image.sh`, as words.
    builds: Vec<Vec<String>>,
    /// What `faasflow.json` says of each function.
    declared: Map<String, Value>,
    packages: BTreeSet<String>,
    bytes: u64,
}

impl Folders {
    pub fn find(source: &Path, draft: &mut Draft) -> Result<Self> {
        let places = [source.join("functions"), source.to_owned()];
        let files = |name: &'static str| {
            places.iter().map(move |dir| dir.join(name)).filter(|path| path.is_file())
        };
        let info: Info = files("function_info.yaml")
            .next_back()
            .map(|path| read_yaml(&path))
            .transpose()?
            .unwrap_or_default();
        info.workflow.iter().for_each(|name| draft.name.clone_from(name));
        let scripts =
            files("create_image.sh").map(|path| read_text(&path)).collect::<Result<Vec<_>>>()?;
        let builds =
            scripts.iter().flat_map(|script| script.lines()).filter_map(shlex::split).collect();
        let entries = places.iter().rev().flat_map(std::fs::read_dir).flatten().flatten();
        let with_code = entries.filter(|entry| entry.path().join("main.py").is_file());
        let found = with_code
            .map(|entry| (entry.file_name().to_string_lossy().into(), entry.path()))
            .collect();
        Ok(Self { info, found, builds, declared: Map::new(), packages: BTreeSet::new(), bytes: 0 })
    }

    pub fn has_code(&self) -> bool {
        !self.found.is_empty()
    }

    /// Adds the function that runs this node's `main.py`, and returns its name. `declared` is what
    /// its `store` says.
    pub fn add(
        &mut self,
        id: &str,
        source: &str,
        mut declared: Value,
        draft: &mut Draft,
    ) -> Result<String> {
        let info = self
            .info
            .functions
            .iter()
            .find(|info| declared["name"] == info.name || info.name == source);
        let folder = self.folder_of(source, info).ok_or_else(|| {
            anyhow!("no folder with a main.py is found for the function `{source}`; those here are {:?}", Vec::from_iter(self.found.keys()))
        })?;
        let most = info.and_then(|info| info.max_containers).or(self.info.max_containers);
        let copy = Path::new("functions").join(folder.file_name().unwrap_or_default());
        let is_new = !draft.files.contains_key(&copy.join("main.py"));
        for (name, metadata) in pack::list(&folder)?.into_iter().filter(|_| is_new) {
            self.bytes += metadata.len();
            ensure!(
                self.bytes <= MAX_CODE_BYTES,
                "its functions' folders hold more than {} MiB",
                MAX_CODE_BYTES >> 20
            );
            let contents = std::fs::read(folder.join(&name))
                .with_context(|| format!("cannot read {}", name.display()))?;
            draft
                .files
                .insert(copy.join(name), (metadata.permissions().mode() & 0o111 != 0, contents));
        }
        let text = Some(folder.join("Dockerfile"))
            .filter(|path| path.is_file())
            .map(|path| read_text(&path));
        let Dockerfile { copies, env, packages, mut left_out } =
            Dockerfile::read(&text.transpose()?.unwrap_or_default(), &folder);
        self.packages.extend(packages);
        let mut files = Map::new();
        for (from, at) in copies {
            let from: PathBuf = copy.join(from).components().collect();
            let overlaps = files
                .keys()
                .any(|other| at.starts_with(other) || Path::new(other).starts_with(&at));
            let is_copied = draft.files.keys().any(|file| file.starts_with(&from));
            if overlaps || !is_copied || !levada_workflow::can_place_at(&at) {
                left_out.push(format!("COPY {} {}", from.display(), at.display()));
            } else {
                files.insert(at.to_string_lossy().into(), json!(from));
            }
        }
        let in_home = |at: &String| Some(at.strip_prefix(HOME)?.strip_prefix('/')?.to_owned());
        declared["copies"] =
            files.iter().filter_map(|(at, from)| Some((in_home(at)?, from.clone()))).collect();
        let left_out = left_out.into_iter().filter(|_| is_new);
        draft
            .warnings
            .extend(left_out.map(|line| format!("`{line}` in {}/Dockerfile", copy.display())));

        let mut settings = json!({"handler": format!("faasflow.run_{id}")});
        let optional = [
            ("max_instances", json!(most)),
            ("env", env.into_iter().collect()),
            ("files", files.into()),
        ];
        optional
            .into_iter()
            .filter(|(_, value)| !value.is_null() && !is_empty(value))
            .for_each(|(key, value)| settings[key] = value);
        declared["folder"] = json!(copy);
        self.declared.insert(id.into(), declared);
        draft.functions.insert(id.into(), settings);
        Ok(id.into())
    }

    /// Adds the files that run the functions' code. `exposed` are the keys that expressions read.
    pub fn finish(&self, exposed: &BTreeSet<String>, draft: &mut Draft) {
        if !self.has_code() {
            return;
        }
        let declared =
            json!({"workflow": draft.name, "exposed": exposed, "functions": self.declared});
        let requirements: String =
            self.packages.iter().map(|package| format!("{package}\n")).collect();
        let files = [
            ("faasflow.py", include_str!("../python/faasflow.py").to_owned()),
            ("faasflow.json", format!("{declared:#}\n")),
            ("requirements.txt", requirements),
        ];
        let files = files.into_iter().filter(|(_, text)| !text.is_empty());
        draft.files.extend(files.map(|(name, text)| (name.into(), (false, text.into_bytes()))));
    }

    fn folder_of(&self, source: &str, info: Option<&FunctionInfo>) -> Option<PathBuf> {
        let is_its_tag =
            |word: &String| word.split(':').next() == info.and_then(|info| info.image.as_deref());
        let built = self.builds.iter().filter(|words| words.iter().any(is_its_tag)).flatten();
        let mut linked =
            built.filter_map(|word| self.found.get(Path::new(word).file_name()?.to_str()?));
        let longer: Vec<_> = self
            .found
            .iter()
            .filter(|(name, _)| name.starts_with(source))
            .map(|found| found.1)
            .collect();
        linked
            .next_back()
            .or(self.found.get(source))
            .or(longer.first().copied().filter(|_| longer.len() == 1))
            .cloned()
    }
}
