//! Values, files and logs are shown as they are, and can be saved.

use serde_json::json;

use super::{assert_no_faults, logged_in, open_run};
use crate::harness::{Browser, Finish, User, eventually, repository};
use crate::watching::id_of;

fn saved(user: &User, name: &str) -> String {
    let read = || std::fs::read_to_string(user.path(&format!("downloads/{name}"))).ok();
    eventually(name, || read().filter(|text| !text.is_empty()))
}

#[test]
fn json_keeps_its_order_and_digits_every_file_can_be_saved_and_a_long_log_shows_its_end() {
    let user = User::new();
    let python = r#"
def f(kind):
    if kind == 'numbers':
        return {'b': 1.0, '10': [], '2': {'say "\\': 2 ** 63 - 1}}
    if kind == 'files':
        files = [{'name': f'café {n}.txt', 'data': b'file %d' % n} for n in range(150)]
        return {'files': files, 'raw': b'bare', 'padding': 'x' * (2 << 20), 'end': True}
    print('\n'.join(f'line {n};' for n in range(12000)))
"#;
    let yaml = "functions: {f: {handler: main.f}}\nsteps: [{call: f, with: {kind: '${ input }'}}]";
    user.workflow("give", yaml, python);
    let (_dev, api) = user.dev("give");
    let Some(browser) = logged_in(&user, &api.url) else { return };

    open_run(&browser, &api.run("give", &json!("numbers")));
    let exact = r#"{
  "b": 1.0,
  "10": [],
  "2": {
    "say \"\\": 9223372036854775807
  }
}"#;
    assert_eq!(browser.sees("#output-value pre", &[]), exact);

    open_run(&browser, &api.run("give", &json!("files")));
    browser.sees("#output-value", &["151 files", "only its beginning"]);
    browser.photograph("files");
    browser.click("Show more (141 left)");
    browser.click("café 149.txt");
    assert_eq!(saved(&user, "café 149.txt"), "file 149");
    browser.fill_in("find-output-file", "raw");
    browser.counts(".files li", 1);
    browser.click("output.raw");
    assert_eq!(saved(&user, "output.raw"), "bare");
    browser.evaluate("document.querySelector('#output-value .heading button').click()");
    assert!(saved(&user, "output.json").ends_with("xxx\",\n  \"end\": true\n}\n"));

    let run = api.run("give", &json!("lines"));
    open_run(&browser, &run);
    browser.sees(".log", &["These are the last 5,000 lines"]);
    browser.sees("[role=log] :first-child", &["line 7000;"]);
    browser.sees("[role=log] > :last-child", &["line 11999;"]);
    browser.wait_until("(it => it.scrollTop + it.clientHeight >= it.scrollHeight - 4)(document.querySelector('[role=log]'))");
    browser.fill_in("find-line", "LINE 8123;");
    browser.counts("[role=log] div", 1);
    browser.click("Save all lines");
    let all = saved(&user, &format!("{}.log", id_of(&run)));
    assert!(all.lines().enumerate().all(|(n, line)| line.ends_with(&format!(" f line {n};"))));
    assert_eq!(all.lines().count(), 12000);
    assert_no_faults(&browser);
}

#[test]
fn files_go_in_and_can_be_saved_from_the_input() {
    let user = User::new();
    user.copy_in(&repository().join("examples/wordcount"), "wordcount");
    let (_dev, api) = user.dev("wordcount --nodes 3");
    let Some(browser) = logged_in(&user, &api.url) else { return };
    let texts = std::fs::read_dir(user.path("wordcount/texts")).unwrap().flatten();
    let texts = Vec::from_iter(texts.map(|text| text.path()));
    let paths = Vec::from_iter(texts.iter().map(|text| text.display().to_string()));
    browser.click("Start a run");
    browser.fill_in("files", &paths.join("\n"));
    browser.fill_in("field", &format!("books{}", Browser::ENTER));
    let counted = user.levada("invoke wordcount --file books=wordcount/texts").json();
    browser.sees("#output-value", &[&format!("\"words\": {}", counted["words"])]);
    browser.sees(".timeline", &["count[1]", "merge"]);
    browser.photograph("wordcount");
    let name = texts[0].file_name().unwrap().to_str().unwrap();
    browser.click(name);
    assert_eq!(saved(&user, name), std::fs::read_to_string(&texts[0]).unwrap());
    assert_no_faults(&browser);
}
