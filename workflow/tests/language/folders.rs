//! Loading a folder: the file itself, and the handlers beside it.

use std::fs;

use levada_workflow::Workflow;

fn load(files: &[(&str, &[u8])], target: &str) -> Result<Workflow, String> {
    let folder = tempfile::tempdir().unwrap();
    for (name, contents) in files {
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, contents).unwrap();
    }
    Workflow::load(&folder.path().join(target))
        .map_err(|invalid| invalid.to_string().replace(folder.path().to_str().unwrap(), "demo"))
}

const YAML: (&str, &[u8]) =
    ("levada.yaml", b"name: t\nfunctions:\n  count: {handler: words.count}\nsteps: []\n");

#[test]
fn what_a_folder_lacks_is_named() {
    let told = |title: &str, files: &[(&str, &[u8])], target: &str| {
        format!("=== {title}\n{}\n", load(files, target).unwrap_err())
    };
    let messages = [
        told("no file", &[], ""),
        told("the file for its folder", &[YAML], "levada.yaml"),
        told("Latin-1", &[("levada.yaml", b"name: t\ndescription: caf\xe9\n")], ""),
        told("no module", &[YAML], ""),
        told("a misspelt module", &[YAML, ("word.py", b"")], ""),
        told("a misspelt function", &[YAML, ("words.py", b"def counts(text): pass")], ""),
        told("only a mention", &[YAML, ("words.py", b"def main():\n    count(1)  # count")], ""),
    ];
    insta::assert_snapshot!("folders", messages.concat());
}

#[test]
fn any_way_to_bind_a_handler_is_accepted() {
    for (file, code) in [
        ("words.py", "\u{feff}def count(text):\r\n    pass\r\n"),
        ("words.py", "@cache\nasync def count (text): pass"),
        ("words.py", "class count: pass"),
        ("words.py", "count = partial(tally, 1)"),
        ("words.py", "from other import (\n    tally as count,\n)"),
        ("words.py", "from other import *"),
        ("words/__init__.py", "from .inner import count"),
    ] {
        assert_eq!(load(&[YAML, (file, code.as_bytes())], "").err(), None, "{code}");
    }
}

#[test]
fn a_file_in_utf_16_is_refused_by_that_name() {
    for mark in ["\u{feff}", ""] {
        let text = format!("{mark}name: t\r\nsteps: []\r\n");
        let bytes = Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes));
        let said = load(&[("levada.yaml", &bytes)], "").unwrap_err();
        assert!(said.contains("levada.yaml: it is UTF-16 text"), "{said}");
    }
}
