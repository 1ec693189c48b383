//! The manual is true: its examples run, and its links and names lead somewhere. In a `console`
//! block, each `$` line is a command, and what follows is its stdout.

use std::path::{Path, PathBuf};

use regex::Regex;

use crate::harness::{Finish, User, documented, repository};

pub fn path_with_levada() -> String {
    let binaries = Path::new(env!("CARGO_BIN_EXE_levada")).parent().unwrap();
    format!("{}:{}", binaries.display(), std::env::var("PATH").unwrap())
}

#[test]
fn the_examples_in_the_docs_print_what_they_show() {
    let mut commands = 0;
    let docs =
        std::fs::read_dir(repository().join("docs")).unwrap().map(|entry| entry.unwrap().path());
    let pages = docs.filter(|path| path.extension().is_some_and(|kind| kind == "md"));
    for doc in pages.chain([repository().join("README.md")]) {
        let user = User::new();
        user.copy_in(&repository().join("examples"), "examples");
        for (file, language) in [("orders/shop.py", "python"), ("orders/levada.yaml", "yaml")] {
            user.write(file, documented("first-workflow.md", "Write it", language));
        }
        let path = path_with_levada();
        let text = std::fs::read_to_string(&doc).unwrap();
        let blocks = text.split("```console").skip(1).map(|rest| rest.split_once("```").unwrap().0);
        for example in blocks.flat_map(|block| block.split("\n$ ").skip(1)) {
            let (command, shown) = example.split_once('\n').unwrap_or((example, ""));
            let (stdout, _) =
                user.command("sh").args(["-c", command]).env("PATH", &path).ends_with(0);
            assert_eq!(stdout.trim(), shown.trim(), "`{command}` in {}", doc.display());
            commands += 1;
        }
    }
    assert!(commands >= 3, "only {commands} examples were found");
}

#[test]
fn every_test_that_the_guarantees_name_exists() {
    let entries = walkdir::WalkDir::new(repository())
        .into_iter()
        .filter_entry(|entry| entry.file_name() != "target");
    let sources =
        entries.flatten().filter(|entry| entry.path().extension().is_some_and(|kind| kind == "rs"));
    let code: String =
        sources.map(|entry| std::fs::read_to_string(entry.path()).unwrap()).collect();
    let page = std::fs::read_to_string(repository().join("docs/guarantees.md")).unwrap();
    let (page, _) = page.split_once("## Threat model").unwrap();
    let cells = page.lines().filter_map(|row| row.strip_suffix(" |")?.rsplit_once(" | "));
    let tests: Vec<&str> = cells.flat_map(|(_, last)| last.split('`').skip(1).step_by(2)).collect();
    assert!(tests.len() > 40, "only {} were found", tests.len());
    tests.iter().for_each(|test| assert!(code.contains(&format!("fn {test}()")), "{test}"));
}

#[test]
fn the_files_and_functions_that_the_architecture_names_exist() {
    let page = std::fs::read_to_string(repository().join("docs/architecture.md")).unwrap();
    let (page, _) = page.split_once("\n| data folder of").unwrap();
    let quoted = page.split('`').skip(1).step_by(2);
    for path in quoted.filter(|text| text.ends_with('/') || text.ends_with(".rs")) {
        assert!(repository().join(path).exists(), "{path}");
    }
    let places = Regex::new(r"(?:`(\w+)` and )?`(\w+)` in `([\w/]+\.rs)`").unwrap();
    assert!(places.find_iter(page).count() > 12);
    for place in places.captures_iter(page) {
        let source = std::fs::read_to_string(repository().join(&place[3])).unwrap();
        for function in [place.get(1), place.get(2)].into_iter().flatten() {
            assert!(source.contains(&format!("fn {}(", function.as_str())), "{}", &place[0]);
        }
    }
}

/// The README, the changelog, and every page under `docs`.
fn pages() -> Vec<PathBuf> {
    let docs = walkdir::WalkDir::new(repository().join("docs")).into_iter().map(Result::unwrap);
    let docs = docs.map(walkdir::DirEntry::into_path).filter(|path| is_page(path));
    docs.chain(["README.md", "CHANGELOG.md"].map(|name| repository().join(name))).collect()
}

fn is_page(path: &Path) -> bool {
    path.extension().is_some_and(|kind| kind == "md")
}

/// A page without its blocks of code.
fn prose(page: &Path) -> String {
    std::fs::read_to_string(page).unwrap().split("```").step_by(2).collect()
}

/// The targets of a page's links within the repository, each with its anchor if it has one.
fn links(page: &Path) -> Vec<(PathBuf, Option<String>)> {
    let text = Regex::new("`[^`\n]*`").unwrap().replace_all(&prose(page), "code").into_owned();
    let link = Regex::new(r"\]\(([^)#:]*)(?:#([^)]*))?\)").unwrap();
    let target = |file: &str| if file.is_empty() { page.into() } else { page.with_file_name(file) };
    let found = link.captures_iter(&text);
    found.map(|link| (target(&link[1]), link.get(2).map(|it| it.as_str().into()))).collect()
}

/// The anchors that GitHub makes of a page's headings.
fn anchors(page: &Path) -> Vec<String> {
    let text = prose(page).to_lowercase();
    let headings = text.lines().filter(|line| line.starts_with('#'));
    let anchor = |heading: &str| {
        let kept = heading.matches(|c: char| c.is_alphanumeric() || " -_".contains(c));
        kept.collect::<String>().trim_start().replace(' ', "-")
    };
    headings.map(anchor).collect()
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    let (mut count, mut broken) = (0, Vec::new());
    for page in pages() {
        for (file, anchor) in links(&page) {
            count += 1;
            if !file.exists() || anchor.as_ref().is_some_and(|it| !anchors(&file).contains(it)) {
                broken.push(format!("{page:?} links to {file:?} {anchor:?}"));
            }
        }
    }
    assert!(count > 200, "only {count} links were found");
    assert!(broken.is_empty(), "{}", broken.join("\n"));
}

#[test]
fn the_readme_leads_to_every_page() {
    let readme = repository().join("README.md");
    let linked = Vec::from_iter(links(&readme).into_iter().map(|link| link.0));
    pages().iter().for_each(|page| assert!(*page == readme || linked.contains(page), "{page:?}"));
}
