//! The manual is true: its examples run, and its links and names lead somewhere. In a `console`
//! block, each `$` line is a command, and what follows is its stdout.

use std::path::Path;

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
