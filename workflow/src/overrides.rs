//! What `deploy --name` and `--env` change in a workflow. They lie in its pack, beside `levada.yaml`.

use std::collections::BTreeMap;
use std::path::Path;
use std::{fs, io};

use serde::{Deserialize, Serialize};

use crate::function::MAX_ENV_BYTES;
use crate::{Workflow, names};

#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Overrides {
    pub name: Option<String>,
    /// Variables for every function, which win over its own.
    pub env: BTreeMap<String, String>,
}

impl Overrides {
    pub const FILE: &str = ".levada-overrides.json";

    pub fn read(folder: &Path) -> io::Result<Self> {
        match fs::read(folder.join(Self::FILE)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Self::default()),
            json => Self::parse(&json?),
        }
    }

    pub fn parse(json: &[u8]) -> io::Result<Self> {
        let overrides: Self = serde_json::from_slice(json)?;
        overrides.check().map(|()| overrides).map_err(io::Error::other)
    }

    /// Refuses what `levada.yaml` could not hold either. An error is a sentence.
    pub fn check(&self) -> Result<(), String> {
        if let Some(name) = &self.name {
            names::check_label(name, "a workflow's name", 0..0)
                .map_err(|why| why.into_message())?;
        }
        let is_fit = |(name, value): (&String, &String)| {
            !name.is_empty() && !name.contains(['=', '\0']) && !value.contains('\0')
        };
        let bytes: usize = self.env.iter().map(|(name, value)| name.len() + value.len()).sum();
        if !self.env.iter().all(is_fit) || bytes > MAX_ENV_BYTES {
            let kib = MAX_ENV_BYTES >> 10;
            return Err(format!(
                "each variable needs a name, and all may hold {kib} KiB, with no zero byte"
            ));
        }
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.name.is_none() && self.env.is_empty()
    }

    pub fn apply_to(&self, workflow: &mut Workflow) {
        self.name.iter().for_each(|name| workflow.name.clone_from(name));
        for function in &mut workflow.functions {
            function.env.retain(|(name, _)| !self.env.contains_key(name));
            function.env.extend(self.env.clone());
        }
    }
}
