use serde_json::{Value, json};

use super::{Api, Daemon, User, eventually, has_program};

const ELEMENT: &str = "element-6066-11e4-a52e-4f735466cecf";

/// Headless Chromium, through WebDriver.
pub struct Browser {
    session: Api,
    _driver: Daemon,
}

impl Browser {
    pub const TAB: &str = "\u{e004}";
    pub const ENTER: &str = "\u{e007}";
    pub const ESCAPE: &str = "\u{e00c}";

    pub fn start(user: &User) -> Option<Self> {
        has_program("chromedriver").then_some(())?;
        let mut driver = user.spawn(user.command("chromedriver").arg("--port=0"));
        let port = driver.wait_for("successfully on port ");
        let url = format!("http://127.0.0.1:{}/session", port.trim_end_matches('.'));
        let mut args = vec![
            "--headless=new",
            "--window-size=1360,900",
            "--disable-dev-shm-usage",
            "--no-proxy-server",
            // It resolves no name, and so reaches nothing but the agent.
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.*",
        ];
        // Chromium's sandbox does not work for root.
        args.extend(rustix::process::geteuid().is_root().then_some("--no-sandbox"));
        let wanted = json!({"goog:chromeOptions": {"args": args}, "goog:loggingPrefs": {"browser": "SEVERE"}});
        let made = Api::new(&url, "").post("", &json!({"capabilities": {"alwaysMatch": wanted}}));
        let id = made.json(200)["value"]["sessionId"].take();
        let session = Api::new(&format!("{url}/{}", id.as_str().unwrap()), "");
        Some(Self { session, _driver: driver })
    }

    #[track_caller]
    fn ask(&self, path: &str, body: Value) -> Value {
        self.session.post(path, &body).json(200)["value"].take()
    }

    pub fn go(&self, url: &str) {
        self.ask("/url", json!({"url": url}));
    }

    #[track_caller]
    pub fn evaluate(&self, expression: &str) -> Value {
        self.ask("/execute/sync", json!({"script": format!("return {expression}"), "args": []}))
    }

    /// Tries until it works, since a live view replaces its elements.
    #[track_caller]
    fn act(&self, xpath: &str, action: &str, body: Value) {
        eventually(xpath, || {
            let found = self.session.post("/element", &json!({"using": "xpath", "value": xpath}));
            let found = found.json(found.status);
            let path = format!("/element/{}/{action}", found["value"][ELEMENT].as_str()?);
            (self.session.post(&path, &body).status == 200).then_some(())
        });
    }

    /// The last link or button with this text, which is that of a dialog if one is open.
    #[track_caller]
    pub fn click(&self, text: &str) {
        self.act(
            &format!("(//*[self::a or self::button][.='{text}'])[last()]"),
            "click",
            json!({}),
        );
    }

    #[track_caller]
    pub fn fill_in(&self, id: &str, text: &str) {
        self.act(&format!("//*[@id='{id}']"), "clear", json!({}));
        self.act(&format!("//*[@id='{id}']"), "value", json!({"text": text}));
    }

    pub fn press(&self, key: &str) {
        let actions = ["keyDown", "keyUp"].map(|kind| json!({"type": kind, "value": key}));
        self.ask(
            "/actions",
            json!({"actions": [{"type": "key", "id": "keys", "actions": actions}]}),
        );
    }

    /// Waits until the first element that matches shows all of these.
    #[track_caller]
    pub fn sees(&self, selector: &str, pieces: &[&str]) {
        let text =
            format!("(e => e?.innerText ?? e?.textContent)(document.querySelector({selector:?}))");
        eventually(&format!("{pieces:?} in {selector}"), || {
            let text = self.evaluate(&text);
            pieces
                .iter()
                .all(|piece| text.as_str().is_some_and(|text| text.contains(piece)))
                .then_some(())
        });
    }

    pub fn count(&self, selector: &str) -> Value {
        self.evaluate(&format!("document.querySelectorAll({selector:?}).length"))
    }

    /// Exceptions and breaches of the page's policy, but not requests that were refused.
    pub fn faults(&self) -> Vec<Value> {
        let log = self.ask("/se/log", json!({"type": "browser"}));
        log.as_array()
            .unwrap()
            .iter()
            .filter(|entry| entry["source"] != "network")
            .cloned()
            .collect()
    }

    /// Saves `NAME.png` in the folder that `SCREENSHOTS` names, if it is set.
    pub fn photograph(&self, name: &str) {
        use base64::prelude::{BASE64_STANDARD, Engine};
        if let Some(folder) = std::env::var_os("SCREENSHOTS").map(std::path::PathBuf::from) {
            let picture = self.session.get("/screenshot").json(200)["value"].take();
            let picture = BASE64_STANDARD.decode(picture.as_str().unwrap()).unwrap();
            std::fs::write(folder.join(name).with_extension("png"), picture).unwrap();
        }
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("the page shows {}", self.evaluate("document.body.innerText.slice(0, 3000)"));
            eprintln!("and has logged {:?}", self.faults());
        }
        _ = self.session.try_send("DELETE", "", "text/plain", b"");
    }
}
