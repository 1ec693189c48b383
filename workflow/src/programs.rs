//! Looks for what a function needs in the folder, without running any of the user's code.

use std::io::{BufRead, BufReader, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::LazyLock;

use regex::Regex;

use crate::Function;
use crate::mistake::Mistake;

pub(crate) fn check(folder: &Path, function: &Function) -> Result<(), Mistake> {
    if let Some(missing) = function.files.iter().find(|file| !folder.join(&file.from).exists()) {
        return Err(Mistake::new(
            missing.span.clone(),
            format!("the folder has no {}", missing.from.display()),
        ));
    }
    let mistake = |message: String| Mistake::new(function.program_span.clone(), message);
    match (&function.handler, function.program()) {
        (Some(handler), _) => check_handler(folder, handler, mistake),
        (None, program)
            if function.command.is_some() && program.contains('/') && !program.starts_with('/') =>
        {
            check_program(folder, program, mistake)
        }
        (None, _) => Ok(()),
    }
}

fn check_program(
    folder: &Path,
    program: &str,
    mistake: impl Fn(String) -> Mistake,
) -> Result<(), Mistake> {
    let mut first_line = Vec::new();
    let mut read = || {
        let file = std::fs::File::open(folder.join(program))?;
        BufReader::new(&file).take(256).read_until(b'\n', &mut first_line)?;
        file.metadata()
    };
    let metadata =
        read().map_err(|error| mistake(format!("cannot read {program} in the folder: {error}")))?;
    if metadata.permissions().mode() & 0o111 == 0 {
        Err(mistake(format!("{program} is not executable"))
            .help(format!("run `chmod +x {program}`")))
    } else if first_line.starts_with("\u{feff}#!".as_bytes()) {
        Err(mistake(format!("{program} has a byte order mark before its `#!`"))
            .help("save it without one"))
    } else if first_line.starts_with(b"#!") && first_line.ends_with(b"\r\n") {
        Err(mistake(format!("{program} has CRLF line ends, which Linux cannot run"))
            .help("save it with LF"))
    } else {
        Ok(())
    }
}

fn check_handler(
    folder: &Path,
    handler: &str,
    mistake: impl Fn(String) -> Mistake,
) -> Result<(), Mistake> {
    let (module, name) = handler.rsplit_once('.').unwrap_or_default();
    let path = module.replace('.', "/");
    let roots =
        ["", "src/"].into_iter().take(1 + usize::from(folder.join("pyproject.toml").is_file()));
    let candidates = Vec::from_iter(
        roots.flat_map(|root| [format!("{root}{path}/__init__.py"), format!("{root}{path}.py")]),
    );
    let Some(file) = candidates.iter().find(|file| folder.join(file).is_file()) else {
        let message = format!("handler `{handler}` needs {path}.py in the folder");
        let modules = modules_in(folder);
        return Err(mistake(message)
            .help("add the file; to call an installed package, import it there")
            .suggest(module, modules.iter().map(String::as_str)));
    };
    let code = std::fs::read(folder.join(file))
        .map_err(|error| mistake(format!("cannot read {file}: {error}")))?;
    let code = String::from_utf8_lossy(&code);
    let code = code.trim_start_matches('\u{feff}');
    if may_bind(code, name) {
        return Ok(());
    }
    Err(mistake(format!("{file} defines no `{name}`"))
        .help(format!("add `def {name}(…):` to it"))
        .suggest(
            name,
            DEFINITION.captures_iter(code).filter_map(|found| Some(found.get(1)?.as_str())),
        ))
}

static DEFINITION: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"(?mR)^[ \t]*(?:async +)?(?:def|class) +([^ (:\[\r\n]+)"));

/// Returns true if Python code may define `name`. It errs towards yes: what it lets through is
/// still caught when the instance loads.
fn may_bind(code: &str, name: &str) -> bool {
    static OTHER_BINDING: LazyLock<Regex> =
        LazyLock::new(|| pattern(r"(?mR)^[^=(#\r\n]*=|import *\([^)]*|import (?:\\\r?\n|.)*"));
    let mentions = |text: &str| {
        text.split(|c: char| !c.is_alphanumeric() && c != '_').any(|word| word == name)
    };
    DEFINITION.captures_iter(code).any(|found| &found[1] == name)
        || OTHER_BINDING.find_iter(code).any(|found| mentions(found.as_str()))
        || ["import *", "__getattr__", "globals()", "setattr("]
            .iter()
            .any(|sign| code.contains(sign))
}

fn pattern(source: &str) -> Regex {
    Regex::new(source).expect("the pattern is valid")
}

fn modules_in(folder: &Path) -> Vec<String> {
    let files = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let mut modules: Vec<String> = files
        .filter_map(|file| Some(file.file_name().to_str()?.strip_suffix(".py")?.into()))
        .collect();
    modules.sort();
    modules
}
