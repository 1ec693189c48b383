//! What a function's Dockerfile places, sets and installs.

use std::path::{Component, Path, PathBuf};

/// Where FaaSFlow's base image keeps the function.
pub(crate) const HOME: &str = "/proxy";

#[derive(Default)]
pub(crate) struct Dockerfile {
    /// The `COPY` instructions: a path in the function's folder, and where it goes.
    pub copies: Vec<(PathBuf, PathBuf)>,
    pub env: Vec<(String, String)>,
    pub packages: Vec<String>,
    pub left_out: Vec<String>,
}

impl Dockerfile {
    pub fn read(text: &str, folder: &Path) -> Self {
        let lines =
            text.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#'));
        let (mut file, joined) =
            (Self::default(), lines.collect::<Vec<_>>().join("\n").replace("\\\n", " "));
        for line in joined.lines() {
            let (instruction, rest) = line.split_once(char::is_whitespace).unwrap_or((line, ""));
            let words = |text: &str| {
                serde_json::from_str(text).ok().or_else(|| shlex::split(text)).unwrap_or_default()
            };
            let is_carried = match &*instruction.to_uppercase() {
                "FROM" => rest.trim().split(':').next() == Some("workflow_base"),
                "COPY" => file.copy(words(rest), folder).is_some(),
                "ENV" => file.set(words(rest)).is_some(),
                "RUN" => {
                    let commands = rest
                        .split("&&")
                        .filter(|command| file.install(words(command), folder).is_none());
                    let left: Vec<String> =
                        commands.map(|command| format!("RUN {}", command.trim())).collect();
                    file.left_out.extend(left);
                    true
                }
                "LABEL" | "MAINTAINER" | "EXPOSE" => true,
                _ => false,
            };
            file.left_out.extend((!is_carried).then(|| line.to_owned()));
        }
        file
    }

    fn copy(&mut self, mut words: Vec<String>, folder: &Path) -> Option<()> {
        words.retain(|word| !word.starts_with("--chown"));
        let (target, sources) = words.split_last().filter(|(_, sources)| !sources.is_empty())?;
        for source in sources.iter().map(|source| Path::new(source.trim_start_matches('/'))) {
            let is_inside = source.components().all(|part| part != Component::ParentDir);
            let metadata = folder.join(source).metadata().ok().filter(|_| is_inside)?;
            let mut at = Path::new(HOME).join(target);
            if metadata.is_file()
                && (target.ends_with(['/', '.']) || sources.len() > 1 || at == Path::new(HOME))
            {
                at.push(source.file_name()?);
            }
            // Python files need no copy, since they are imported from the function's own folder.
            if !(at == Path::new(HOME).join(source)
                && source.extension().is_some_and(|kind| kind == "py"))
            {
                self.copies.push((source.into(), at.components().collect()));
            }
        }
        Some(())
    }

    fn set(&mut self, words: Vec<String>) -> Option<()> {
        let pairs: Vec<(String, String)> = match words.split_first()? {
            _ if words.iter().any(|word| word.contains('$')) => return None,
            (name, value) if !name.contains('=') => vec![(name.clone(), value.join(" "))],
            _ => words
                .iter()
                .map(|word| word.split_once('=').map(|(a, b)| (a.into(), b.into())))
                .collect::<Option<_>>()?,
        };
        self.env.extend(pairs);
        Some(())
    }

    fn install(&mut self, words: Vec<String>, folder: &Path) -> Option<()> {
        let (before, after) = words.split_at(words.iter().position(|word| word == "install")?);
        before.iter().find(|word| ["pip", "pip3"].contains(&word.as_str()))?;
        let (mut words, mut packages) = (after[1..].iter(), Vec::new());
        while let Some(word) = words.next() {
            match word.as_str() {
                "-r" | "--requirement" => {
                    let text =
                        crate::read_text(&folder.join(Path::new(words.next()?).file_name()?))
                            .ok()?;
                    packages.extend(text.lines().map(str::to_owned));
                }
                "-i" | "--index-url" => {
                    self.left_out.push(format!("RUN pip install {word} {}", words.next()?))
                }
                "--no-cache-dir" | "-U" | "--upgrade" | "-q" | "--user" | "pip" => {}
                other if other.starts_with('-') => return None,
                package => packages.push(package.to_owned()),
            }
        }
        self.packages.extend(packages);
        Some(())
    }
}
