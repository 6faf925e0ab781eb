//! Headless Chromium, driven over its DevTools pipe. It listens on no port and can resolve no name.

use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{ChildStdout, Command, Stdio};

use profiler_tests::{Guard, wait_until};
use serde_json::{Value, json};

/// Chromium reads commands from descriptor 3 and answers on 4.
const START: &str = "exec chromium --headless --no-sandbox --disable-gpu --disable-dev-shm-usage --window-size=1280,2000 \
    --disable-background-networking --disable-component-update --no-proxy-server --host-resolver-rules='MAP * ~NOTFOUND, EXCLUDE 127.0.0.1' \
    --remote-debugging-pipe --user-data-dir=\"$0\" 3<&0 4>&1 </dev/null >/dev/null 2>&1";

const IS_DRAWN: &str = "document.documentElement?.dataset.readyMs > 0 && document.body.ariaBusy === 'false'";

pub struct Browser {
    process: Guard,
    answers: BufReader<ChildStdout>,
    session: Option<Value>,
    events: Vec<Value>,
    url: String,
    _folder: tempfile::TempDir,
}

impl Browser {
    /// Opens `page`, and waits until its script has drawn it.
    pub fn open(page: &Path) -> Self {
        Self::open_until(page, IS_DRAWN)
    }

    /// Opens `page`, and waits until the expression `is_ready` is true.
    pub fn open_until(page: &Path, is_ready: &str) -> Self {
        Self::visit_until(format!("file://{}", page.display()), is_ready)
    }

    /// Opens a page of another program, which may load files and write to its console.
    pub fn open_foreign(page: &Path, is_ready: &str) -> Self {
        let mut browser = Self::start(format!("file://{}", page.display()));
        wait_until(is_ready, || browser.eval(is_ready) == true);
        browser
    }

    /// Opens the page at `url`, which is a file's or on loopback.
    pub fn visit(url: String) -> Self {
        Self::visit_until(url, IS_DRAWN)
    }

    fn visit_until(url: String, is_ready: &str) -> Self {
        let mut browser = Self::start(url);
        browser.wait_for(is_ready);
        browser
    }

    fn start(url: String) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let mut command = Command::new("sh");
        let mut process =
            Guard::spawn(command.args(["-c", START]).arg(folder.path()).stdin(Stdio::piped()).stdout(Stdio::piped()));
        let answers = BufReader::new(process.stdout.take().unwrap());
        let mut browser = Self { process, answers, session: None, events: Vec::new(), url, _folder: folder };
        let target = browser.call("Target.createTarget", json!({"url": "about:blank"}))["targetId"].take();
        let mut attached = browser.call("Target.attachToTarget", json!({"targetId": target, "flatten": true}));
        browser.session = Some(attached["sessionId"].take());
        for domain in ["Runtime", "Log", "Network"] {
            browser.call(&format!("{domain}.enable"), json!({}));
        }
        browser.call("Emulation.setFocusEmulationEnabled", json!({"enabled": true}));
        browser.call("Page.navigate", json!({"url": browser.url}));
        browser
    }

    #[track_caller]
    pub fn wait_for(&mut self, expression: &str) {
        wait_until(expression, || {
            self.assert_quiet();
            self.eval(expression) == true
        });
    }

    /// Waits until the page shows what its address asks for.
    #[track_caller]
    pub fn settle(&mut self) {
        self.wait_for(IS_DRAWN);
    }

    /// Loads the page afresh, with this end to its address.
    pub fn follow(&mut self, fragment: &str) {
        self.eval(&format!(
            "history.replaceState(null, '', {}); delete document.documentElement.dataset.readyMs",
            json!(fragment)
        ));
        self.call("Page.reload", json!({}));
        self.wait_for(IS_DRAWN);
    }

    pub fn call(&mut self, method: &str, params: Value) -> Value {
        let mut message = json!({"id": 1, "method": method, "params": params});
        if let Some(session) = &self.session {
            message["sessionId"] = session.clone();
        }
        self.process.stdin.as_mut().unwrap().write_all(format!("{message}\0").as_bytes()).unwrap();
        loop {
            let mut bytes = Vec::new();
            self.answers.read_until(0, &mut bytes).unwrap();
            let mut answer: Value = serde_json::from_slice(bytes.strip_suffix(&[0]).expect("chromium runs")).unwrap();
            if answer.get("id").is_some() {
                assert_eq!(answer.get("error"), None, "{method}");
                return answer["result"].take();
            }
            self.events.push(answer);
        }
    }

    #[track_caller]
    pub fn eval(&mut self, script: &str) -> Value {
        let mut answer = self.call("Runtime.evaluate", json!({"expression": script, "returnByValue": true}));
        assert_eq!(answer.get("exceptionDetails"), None, "{script}");
        answer["result"]["value"].take()
    }

    /// What the reader sees in the first element that `selector` finds, with single spaces between words.
    #[track_caller]
    pub fn text(&mut self, selector: &str) -> String {
        let text = self.eval(&format!("document.querySelector({}).innerText", json!(selector)));
        text.as_str().unwrap().split_whitespace().collect::<Vec<_>>().join(" ")
    }

    /// Clicks an element with the mouse, at the share `across` of its width and `down` pixels from its top.
    #[track_caller]
    pub fn click_at(&mut self, selector: &str, across: f64, down: u32) {
        let mut event = self.eval(&format!(
            "{{ const found = document.querySelector({}); found.scrollIntoView({{block: 'nearest'}});
                const box = found.getBoundingClientRect(); ({{x: box.x + box.width * {across}, y: box.y + {down}}}) }}",
            json!(selector)
        ));
        (event["button"], event["clickCount"]) = (json!("left"), json!(1));
        for kind in ["mousePressed", "mouseReleased"] {
            event["type"] = json!(kind);
            self.call("Input.dispatchMouseEvent", event.clone());
        }
    }

    #[track_caller]
    pub fn click(&mut self, selector: &str) {
        self.click_at(selector, 0.5, 8);
    }

    /// Drags across an element, from one share of its width to another.
    pub fn drag(&mut self, selector: &str, [from, to]: [f64; 2]) {
        let place = self.eval(&format!(
            "{{ const found = document.querySelector({}); found.scrollIntoView({{block: 'nearest'}});
                const box = found.getBoundingClientRect(); [box.x, box.width, box.y + 40] }}",
            json!(selector)
        ));
        let [left, width, y] = [0, 1, 2].map(|index| place[index].as_f64().unwrap());
        for (kind, share) in [("mousePressed", from), ("mouseMoved", to), ("mouseReleased", to)] {
            let event = json!({"type": kind, "x": left + width * share, "y": y, "button": "left", "clickCount": 1});
            self.call("Input.dispatchMouseEvent", event);
        }
        self.settle();
    }

    /// Presses each key: a character, or a name such as `Enter`.
    pub fn press(&mut self, keys: &[&str]) {
        for &key in keys {
            let (code, text) = match key {
                "Tab" => (9, ""),
                "Enter" => (13, "\r"),
                "Escape" => (27, ""),
                "ArrowLeft" => (37, ""),
                "ArrowUp" => (38, ""),
                "ArrowRight" => (39, ""),
                "ArrowDown" => (40, ""),
                character => (0, character),
            };
            let event = |kind| json!({"type": kind, "key": key, "windowsVirtualKeyCode": code, "text": text});
            self.call("Input.dispatchKeyEvent", event("keyDown"));
            self.call("Input.dispatchKeyEvent", event("keyUp"));
        }
    }

    /// Checks that the page logged nothing, threw nothing, and asked for nothing but itself and its agent.
    #[track_caller]
    pub fn assert_quiet(&self) {
        let is_noise = |event: &&Value| match event["method"].as_str().unwrap_or_default() {
            "Runtime.exceptionThrown" | "Runtime.consoleAPICalled" | "Log.entryAdded" => true,
            "Network.requestWillBeSent" => {
                let (asked, own) =
                    (event["params"]["request"]["url"].as_str().unwrap(), self.url.split('#').next().unwrap());
                let agent = own.split_once("127.0.0.1:").map(|(_, port)| format!("127.0.0.1:{port}"));
                ![own, "data:,"].contains(&asked) && !agent.is_some_and(|agent| asked.contains(&agent))
            }
            _ => false,
        };
        assert_eq!(self.events.iter().find(is_noise), None);
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        // With its pipe closed, Chromium ends its other processes too, and stops writing to its folder.
        drop(self.process.stdin.take());
        let _ = self.process.wait();
    }
}
