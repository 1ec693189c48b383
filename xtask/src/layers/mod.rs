//! `cargo xtask layers`: checks that imports run one way, and that the pure crates stay pure.

mod modules;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use modules::Modules;
use petgraph::algo::tarjan_scc;
use petgraph::graphmap::DiGraphMap;

use crate::workspace::Workspace;

/// The folders in and below which no crate may have a cycle of modules. Cargo forbids one of
/// crates.
const DAEMONS: [&str; 2] = ["agent", "controller"];

/// The crates that do no I/O, and so may not depend on `NETWORKING`.
const PURE: [&str; 2] = ["levada-proto", "levada-engine"];
const NETWORKING: [&str; 4] = ["quinn", "mio", "socket2", "rustls"];

pub fn check(workspace: &Workspace) -> Result<()> {
    let mut faults = Vec::new();
    for folder in crates(workspace.root())? {
        let source = workspace.root().join(&folder).join("src");
        let modules = Modules::read(&source, &|file| std::fs::read_to_string(file))?;
        let describe = |cycle| format!("{} has a cycle: {cycle}", folder.display());
        faults.extend(cycles(&modules).into_iter().map(describe));
    }
    for name in PURE {
        let mut tree = workspace.cargo();
        let tree = tree.args(["tree", "--edges=normal", "--prefix=none", "-p", name]).output()?;
        ensure!(tree.status.success(), "cargo tree: {}", String::from_utf8_lossy(&tree.stderr));
        let tree = String::from_utf8(tree.stdout)?;
        let used: BTreeSet<&str> = tree.lines().filter_map(|line| line.split(' ').next()).collect();
        let forbidden = NETWORKING.iter().filter(|other| used.contains(*other));
        faults.extend(forbidden.map(|other| format!("{name} depends on {other}")));
    }
    ensure!(faults.is_empty(), "the layers are broken:\n{}", faults.join("\n"));
    Ok(())
}

fn crates(root: &Path) -> Result<Vec<PathBuf>> {
    let mut folders = Vec::from(DAEMONS.map(PathBuf::from));
    for daemon in DAEMONS {
        for entry in std::fs::read_dir(root.join(daemon))? {
            folders.push(Path::new(daemon).join(entry?.file_name()));
        }
    }
    folders.retain(|folder| root.join(folder).join("Cargo.toml").exists());
    folders.sort();
    Ok(folders)
}

/// Describes each set of modules that import each other. Seen from outside, a module includes those
/// inside it. To them, its own file is one more module.
fn cycles(modules: &Modules) -> Vec<String> {
    let edges: BTreeSet<(String, String)> = (modules.imports())
        .map(|(from, to)| {
            let shared = from.iter().zip(&to).take_while(|(a, b)| a == b).count();
            let name = |path: &[String]| match path.get(..=shared) {
                Some(inner) => inner.join("::"),
                None => format!("{} itself", path.last().map_or("lib.rs", String::as_str)),
            };
            (name(from), name(&to))
        })
        .collect();
    let graph: DiGraphMap<&str, ()> = edges.iter().map(|(from, to)| (&**from, &**to)).collect();
    let describe = |cycle: Vec<&str>| {
        let inside =
            edges.iter().filter(|(from, to)| cycle.contains(&&**from) && cycle.contains(&&**to));
        inside.map(|(from, to)| format!("{from} -> {to}")).collect::<Vec<_>>().join(", ")
    };
    tarjan_scc(&graph).into_iter().filter(|cycle| cycle.len() > 1).map(describe).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cycles_in(files: &[(&str, &str)]) -> Vec<String> {
        let read = |path: &Path| {
            let file = files.iter().find(|(name, _)| path == Path::new(name));
            file.map(|(_, source)| source.to_string()).ok_or(std::io::ErrorKind::NotFound.into())
        };
        cycles(&Modules::read(Path::new(""), &read).unwrap())
    }

    #[test]
    fn a_cycle_is_found_through_exports_inner_modules_and_paths_in_code() {
        let root = ("lib.rs", "mod a; mod b; pub use a::A;");
        let a = ("a.rs", "pub struct A(crate::b::B);");
        let b = ("b/mod.rs", "mod inner; pub struct B;");
        assert_eq!(cycles_in(&[root, a, b, ("b/inner.rs", "use crate::A;")]), ["a -> b, b -> a"]);
        let in_tests = "use super::B; #[cfg(test)] mod tests { use crate::A; }";
        assert_eq!(cycles_in(&[root, a, b, ("b/inner.rs", in_tests)]), [""; 0]);
    }

    #[test]
    fn a_module_and_one_inside_it_may_not_import_each_other() {
        let files = [("lib.rs", "mod a; pub struct Top(a::A);"), ("a.rs", "use super::Top;")];
        assert_eq!(cycles_in(&files), ["a -> lib.rs itself, lib.rs itself -> a"]);
    }
}
