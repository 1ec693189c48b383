//! Runs the manual's `console` blocks: each `$` line is a command, and what follows is its stdout.

use std::path::Path;

use crate::harness::{Finish, User, repository};

#[test]
fn the_examples_in_the_docs_print_what_they_show() {
    let mut commands = 0;
    let docs =
        std::fs::read_dir(repository().join("docs")).unwrap().map(|entry| entry.unwrap().path());
    for doc in docs.chain([repository().join("README.md")]).filter(|path| path.is_file()) {
        let user = User::new();
        user.copy_in(&repository().join("examples"), "examples");
        let binaries = Path::new(env!("CARGO_BIN_EXE_levada")).parent().unwrap();
        let path = format!("{}:{}", binaries.display(), std::env::var("PATH").unwrap());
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
