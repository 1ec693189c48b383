//! What an instance finds around it: `env`, `secrets` and `files`.

use std::path::{Component, Path, PathBuf};

use indexmap::{IndexMap, IndexSet};

use crate::mistake::{Mistake, Span};
use crate::names::check_secret;
use crate::yaml::{Entry, Node};

// These limits also bound memory, since settings are copied from `defaults` to each function.
pub(crate) const MAX_ENV_BYTES: usize = 120 << 10;
const MAX_VARIABLES: usize = 1000;
const MAX_SECRETS: usize = 100;
const MAX_FILES: usize = 100;

/// The paths that the runtimes use themselves.
const TAKEN_PATHS: [&str; 5] = ["/dev", "/levada", "/proc", "/sys", "/tmp"];

/// A file or folder of the workflow's that instances see at another path.
#[derive(Clone, Debug)]
pub struct PlacedFile {
    /// Its path within the workflow's folder.
    pub from: PathBuf,
    pub at: PathBuf,
    pub(crate) span: Span,
}

pub(super) fn secrets(node: &Node) -> Result<Vec<String>, Mistake> {
    if node.one_or_more().len() > MAX_SECRETS {
        return Err(node.mistake(format!("`secrets` may list at most {MAX_SECRETS} names")));
    }
    let name = |node: &Node| {
        let name = node.text("each of `secrets`")?;
        check_secret(name).map(|()| name.to_owned()).map_err(|why| node.mistake(why))
    };
    node.one_or_more().iter().map(name).collect::<Result<IndexSet<_>, _>>().map(Vec::from_iter)
}

pub fn can_place_at(path: &Path) -> bool {
    path.strip_prefix("/").is_ok_and(|rest| is_plain(rest) && rest.file_name().is_some())
        && !TAKEN_PATHS.iter().any(|taken| path.starts_with(taken))
}

fn is_plain(path: &Path) -> bool {
    path.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
        && !path.as_os_str().as_encoded_bytes().contains(&0)
}

/// Checks that something can be placed at a path, beside the `others`. Returns its plain form.
pub(super) fn check_place<'a>(
    at: &Path,
    span: &Span,
    mut others: impl Iterator<Item = &'a Path>,
) -> Result<PathBuf, Mistake> {
    let why = if !can_place_at(at) {
        format!("it must be an absolute path with no `..`, outside {}", TAKEN_PATHS.join(", "))
    } else if let Some(other) = others.find(|other| at.starts_with(other) || other.starts_with(at))
    {
        format!("it overlaps `{}`", other.display())
    } else {
        return Ok(at.components().collect());
    };
    Err(Mistake::new(span.clone(), format!("nothing can be placed at `{}`: {why}", at.display())))
}

pub(super) fn files(node: &Node) -> Result<Vec<PlacedFile>, Mistake> {
    let (entries, mut files) = (node.entries("`files`")?, Vec::<PlacedFile>::new());
    if entries.len() > MAX_FILES {
        return Err(node
            .mistake(format!("`files` may place at most {MAX_FILES}"))
            .help("place a folder"));
    }
    for Entry { key, key_span, value } in entries {
        let from = Path::new(value.short_text("each of `files`")?);
        let at = check_place(key.as_ref(), key_span, files.iter().map(|file| &*file.at))?;
        if !is_plain(from) {
            return Err(
                value.mistake("this must be a path within the workflow's folder, with no `..`")
            );
        }
        files.push(PlacedFile { from: from.into(), at, span: value.span.clone() });
    }
    Ok(files)
}

pub(super) fn merge_env(
    env: Vec<(String, String)>,
    node: &Node,
) -> Result<Vec<(String, String)>, Mistake> {
    let mut env = IndexMap::<_, _>::from_iter(env);
    for variable in node.entries("`env`")? {
        env.insert(variable.key.clone(), env_value(variable)?);
    }
    let bytes: usize = env.iter().map(|(name, value)| name.len() + value.len()).sum();
    if bytes > MAX_ENV_BYTES || env.len() > MAX_VARIABLES {
        let kib = MAX_ENV_BYTES >> 10;
        return Err(node
            .mistake(format!("`env` may hold at most {MAX_VARIABLES} variables and {kib} KiB"))
            .help("keep large settings in a file in the workflow's folder"));
    }
    Ok(env.into_iter().collect())
}

fn env_value(variable: &Entry) -> Result<String, Mistake> {
    if variable.key.is_empty() || variable.key.contains(['=', '\0']) {
        let message = "a variable's name cannot be empty, or hold `=` or a zero byte";
        return Err(Mistake::new(variable.key_span.clone(), message));
    }
    variable.value.word("a variable's value")
}
