//! The HTML page in a real browser, used with the mouse and with the keyboard.
//!
//! The profile is `data/format-1.pb.gz`, whose figures can be read in `data/format-1.json`.

use profiler_tests::{Run, profiler};
use serde_json::json;

use crate::browser::Browser;

const HOSTILE: &str = "</script><img onerror=alert(1) src=x>";
const ROW_HEIGHT: u32 = 20;

fn with_page(use_it: impl FnOnce(&mut Browser)) {
    let folder = tempfile::tempdir().unwrap();
    let (saved, page) = (folder.path().join("saved"), folder.path().join("page.html"));
    std::fs::write(&saved, include_bytes!("../../data/format-1.pb.gz")).unwrap();
    Run::ok(profiler().arg("report").arg(saved).arg("-o").arg(&page));
    let mut browser = Browser::open(&page);
    use_it(&mut browser);
    assert_eq!(browser.eval("document.images.length"), 0);
    browser.assert_quiet();
}

fn picture(page: &mut Browser) -> serde_json::Value {
    page.eval("document.querySelector('#flame').toDataURL()")
}

#[test]
fn the_mouse_zooms_sorts_and_filters() {
    with_page(|page| {
        assert_eq!(page.text("#trust"), "1,110 samples 0% dropped 4.5% truncated 4.5% unnamed");
        assert_eq!(page.text("#notes"), "precise_ip was lowered to 1");
        page.click_at("#flame", 0.9, 2 * ROW_HEIGHT + 8);
        assert_eq!(page.text("#frame"), "serve 750,000 cycles · 75.0% of all");
        // Before the zoom, the left edge of this row was in another caller.
        page.click_at("#flame", 0.05, 3 * ROW_HEIGHT + 8);
        assert_eq!(page.text("#frame b"), HOSTILE);
        assert_eq!(page.text("#detail h3"), HOSTILE);
        page.click("#reset");
        assert_eq!(page.text("#frame"), "all 1.00 M cycles · 100% of all");

        assert!(page.text("#containers tbody tr").starts_with("shop/web 80.0%"));
        page.click("#containers th:nth-child(4) button");
        page.click("#containers th:nth-child(4) button");
        page.click("#containers tbody tr");
        assert_eq!(
            (page.text("#filters"), page.text("#frame")),
            ("/batch".into(), "all 200,000 cycles · 100% of all".into())
        );
    });
}

#[test]
fn callers_and_callees_count_recursion_once() {
    with_page(|page| {
        page.click("#functions [title=render]");
        assert!(page.text("#functions tr:has([title=render])").starts_with("render 0% 20.0%"));
        assert!(page.text("#detail").ends_with("render 100% serve 100% calls share escape 100% render 100%"));
        page.click("#detail [title=escape]");
        assert!(page.text("#detail").ends_with("called by share compact 50.0% render 50.0%"));
    });
}

#[test]
fn the_keyboard_searches_zooms_and_changes_the_value() {
    with_page(|page| {
        let plain = picture(page);
        page.press(&["/", "E", "s", "c", "a"]);
        assert_eq!(page.text("#matched"), "Found in 40.0% of all");
        assert_eq!(page.eval("document.querySelectorAll('#functions tbody tr').length"), 1);
        assert_ne!(picture(page), plain);
        page.press(&["Escape", "Tab", "ArrowDown", "ArrowDown", "ArrowLeft", "Enter"]);
        assert_eq!(page.text("#frame"), "compact 200,000 cycles · 20.0% of all");
        page.press(&["ArrowDown"]);
        assert_eq!(page.text("#frame"), "escape 200,000 cycles · 20.0% of all · 100% of the zoom");

        page.eval("document.querySelector('#value').focus()");
        page.press(&["ArrowDown"]);
        let by_kind = picture(page);
        page.press(&["Tab", "ArrowDown"]);
        assert_eq!(page.text("#frame"), "escape 930,000 instructions · 46.5% of all · 100% of the zoom · ~IPC 4.65");
        assert_ne!(picture(page), by_kind);
    });
}

#[test]
fn the_tail_of_a_histogram_shows_its_stacks() {
    with_page(|page| {
        assert!(page.text(".card").contains("Waited behind /batch (100%)"));
        page.click(".card .chart [title^='From 1.05 ms']");
        assert_eq!(page.text("#filters"), "shop runq ≥ 1.05 ms");
        assert_eq!(page.text("#frame"), "all 40.0 ms runq · 100% of all");
        assert!(page.text("#functions tbody").starts_with("wait_for_lock 100%"));
        assert!(!page.text("#functions").contains("poll_clients"));
        page.press(&["ArrowLeft", "Enter"]);
        assert_eq!(page.text("#filters"), "shop runq ≥ 524 µs");
        page.click("#filters [data-key=tail]");
        assert!(page.text("#functions").contains("poll_clients"));
    });
}

#[test]
fn it_fits_a_phone_in_light_and_dark() {
    with_page(|page| {
        let phone = json!({"width": 360, "height": 740, "deviceScaleFactor": 2, "mobile": true});
        page.call("Emulation.setDeviceMetricsOverride", phone);
        let backgrounds = ["light", "dark"].map(|scheme| {
            page.call(
                "Emulation.setEmulatedMedia",
                json!({"features": [{"name": "prefers-color-scheme", "value": scheme}]}),
            );
            assert_eq!(page.eval("document.documentElement.scrollWidth"), 360);
            page.eval("getComputedStyle(document.body).backgroundColor")
        });
        assert_ne!(backgrounds[0], backgrounds[1]);
    });
}
