//! Tokens, and TLS.

use std::process::Command;

use rcgen::PublicKeyData;
use serde_json::json;

use super::{assert_no_faults, logged_in, open_run, start, visit};
use crate::harness::{Browser, Finish, User, eventually, isolated};

#[test]
fn a_token_is_offered_what_it_may_do_and_its_user_leaves_nothing_behind() {
    let user = User::new();
    user.workflow("held", "schedules: [{cron: 0 0 1 1 *}]\nsteps: [{wait: approval}]", "");
    let (_dev, api) = user.dev("held");
    let run = start(&api, "held", &json!({}));
    let Some(browser) = logged_in(&user, &api.url) else { return };
    let log_in = |role: &str| {
        let made = api.post("/v1/tokens", &json!({"role": role})).json(201);
        let (own, text) = (made["id"].clone(), made["token"].as_str().unwrap());
        let is_known = || api.get("/v1/tokens").json(200).to_string().contains(&own.to_string());
        eventually("the token", || is_known().then_some(()));
        browser.fill_in("token", &format!("{text}{}", Browser::ENTER));
        own
    };
    browser.click("Start a run");
    browser.fill_in("input", r#"{"card": "4111"}"#);
    browser.click("Start");
    browser.sees("#input-value", &["4111"]);
    browser.click("Log out");
    browser.sees("h1", &["Log in"]);
    let traces =
        "JSON.stringify([sessionStorage, localStorage, document.body.innerHTML]).includes('4111')";
    assert_eq!(browser.evaluate(traces), false);

    log_in("signal");
    browser.sees("form", &["“signal” cannot read"]);
    let reader = log_in("read");
    let buttons = "[...document.querySelectorAll('main button:not(.plain), main [type=checkbox]')].map(it => it.textContent)";
    for (place, loaded, allowed) in [
        ("workflows", "Deployed", json!([])),
        ("workflows/held", "0 0 1 1 *", json!(["−", "+", "Fit"])),
        ("schedules", "0 0 1 1 *", json!([])),
        ("runs", "waiting for approval", json!([])),
    ] {
        visit(&browser, place);
        browser.sees(
            &format!("nav [aria-current=page][href='#/{}']", place.trim_end_matches("/held")),
            &[],
        );
        browser.sees("main", &[loaded]);
        browser.counts(".loading", 0);
        assert_eq!(browser.evaluate(buttons), allowed, "in {place}");
    }
    open_run(&browser, &run);
    browser.sees(".waiting", &["approval"]);
    assert_eq!(browser.evaluate(buttons), json!([]));

    api.send("DELETE", &format!("/v1/tokens/{}", reader.as_str().unwrap()), "text/plain", b"");
    browser.sees("form", &["no longer accepts your token"]);
    browser.photograph("revoked");
    // The next login comes back to the same view.
    log_in("deploy");
    browser.click("Send the signal");
    browser.click("Send");
    browser.sees("h1", &["succeeded"]);
    assert_no_faults(&browser);
}

#[test]
fn the_page_works_over_tls() {
    isolated(|| {
        let user = User::new();
        Command::new("ip").args("addr add 10.0.0.1/32 dev lo".split(' ')).ends_with(0);
        let made = rcgen::generate_simple_self_signed(["10.0.0.1".to_owned()]).unwrap();
        user.write("own.pem", made.cert.pem());
        user.write("own.key", made.signing_key.serialize_pem());
        let daemon = |arguments: &str, ready: &str| {
            let command = format!("{arguments} --tls-cert own.pem --tls-key own.key");
            let mut daemon = user.spawn(&mut user.levada(&command));
            daemon.wait_for(ready);
            daemon
        };
        let _controller = daemon("controller --data-dir c --listen 10.0.0.1:7400", "is at");
        let token = std::fs::read_to_string(user.path("c/admin-token")).unwrap();
        let levada = |arguments: &str| {
            let mut command = user.levada(arguments);
            command
                .env("LEVADA_URL", "https://10.0.0.1:7400")
                .env("LEVADA_TOKEN", &token)
                .ends_with(0)
                .0
        };
        let join = levada("token create --role join");
        let agent =
            format!("agent --runtime process --data-dir a --listen 10.0.0.1:7401 --join {join}");
        let _agent = daemon(&agent, "is at https");
        eventually("the agent", || levada("nodes --json").contains("\"up\"").then_some(()));
        user.workflow(
            "note",
            "functions: {f: {handler: main.f}}\nsteps: [{call: f}]",
            "def f(): return b'sealed'",
        );
        levada("deploy note");

        let key = made.signing_key.subject_public_key_info();
        let Some(browser) = Browser::trusting(&user, &key) else { return };
        browser.go("https://10.0.0.1:7400");
        browser.fill_in("token", &format!("{}{}", token.trim(), Browser::ENTER));
        browser.click("Start a run");
        browser.click("Start");
        browser.click("output");
        let saved =
            || std::fs::read(user.path("downloads/output")).ok().filter(|it| !it.is_empty());
        assert_eq!(eventually("the file", saved), b"sealed");
        assert_eq!(browser.evaluate("location.origin"), "https://10.0.0.1:7401");
        assert_no_faults(&browser);
    });
}
