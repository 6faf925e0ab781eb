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

        assert!(page.text("#containers tbody tr").starts_with("shop /web 80.0%"));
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
        assert_eq!(page.text("#frame"), "escape ~930,000 instructions · 46.5% of all · 100% of the zoom · ~IPC 4.65");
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

/// All that the reader sees.
fn view(page: &mut Browser) -> (String, serde_json::Value) {
    let controls =
        "document.activeElement.blur(); [...document.querySelectorAll('select, input')].map((it) => it.value)";
    page.call("Input.dispatchMouseEvent", json!({"type": "mouseMoved", "x": 0, "y": 0}));
    let controls = page.eval(controls);
    (page.text("main"), json!([controls, picture(page)]))
}

#[test]
fn reload_back_and_links_bring_back_the_view() {
    with_page(|page| {
        let choose = |id: &'static str| {
            move |page: &mut Browser| {
                page.eval(&format!("document.querySelector('#{id}').focus()"));
                page.press(&["ArrowDown"]);
            }
        };
        let steps: [&dyn Fn(&mut Browser); 8] = [
            &|page| page.click("#containers tbody tr"),
            &choose("process"),
            &choose("value"),
            &choose("colour"),
            &|page| page.click_at("#flame", 0.1, 3 * ROW_HEIGHT + 8),
            &|page| page.click("#functions [title=render]"),
            &|page| page.press(&["/", "e", "#", "&", "%"]),
            &|page| page.click(".card .chart [title^='From 1.05 ms']"),
        ];
        let mut views = vec![(String::new(), view(page))];
        for step in steps {
            step(page);
            let address = page.eval("location.hash").as_str().unwrap().to_owned();
            assert!(views.iter().all(|(earlier, _)| *earlier != address), "{address}");
            views.push((address, view(page)));
        }
        for (address, seen) in views.iter().rev().skip(1) {
            page.eval("addEventListener('popstate', () => (window.arrived = true), { once: true }); arrived = false; history.back()");
            page.wait_for("arrived");
            assert_eq!((page.eval("location.hash"), &view(page)), (json!(address), seen));
        }
        for (address, seen) in &views[1..] {
            page.follow(address);
            assert_eq!((&view(page), page.text("#missing")), (seen, String::new()), "{address}");
        }
    });
}

#[test]
fn a_link_to_what_the_profile_lacks_says_so_in_text() {
    with_page(|page| {
        page.follow(&format!("#container={HOSTILE}&value=__proto__&from=-1&zoom=serve@0&function=%ff&search=escape"));
        let missing = page.text("#missing");
        assert!(
            [HOSTILE, "__proto__", "from “-1”", "serve@0", "function"].iter().all(|it| missing.contains(it)),
            "{missing}"
        );
        assert_eq!(
            (page.text("#frame"), page.text("#matched")),
            ("all 1.00 M cycles · 100% of all".into(), "Found in 40.0% of all".into())
        );
        page.follow("#container=shop");
        assert_eq!(
            (page.text("#frame"), page.text("#missing")),
            ("all 800,000 cycles · 100% of all".into(), String::new())
        );
    });
}

#[test]
fn the_focus_stays_in_the_page_when_its_control_goes() {
    with_page(|page| {
        page.follow("#container=/web&function=serve");
        page.click_at("#flame", 0.9, 2 * ROW_HEIGHT + 8);
        for (control, next) in
            [("#detail [title=render]", "#detail *"), ("#reset", "#filters *"), ("#filters button", "#flame")]
        {
            page.eval(&format!("document.querySelector('{control}').focus()"));
            page.press(&["Enter"]);
            assert_eq!(page.eval(&format!("document.activeElement.matches('{next}')")), true, "{control}");
        }
    });
}

#[test]
fn the_graph_says_when_it_is_an_estimate() {
    with_page(|page| {
        assert_eq!(page.text("#estimate"), "");
        page.follow("#value=instructions");
        assert_eq!(page.text("#estimate"), "~instructions is an estimate: it was read at another event's samples.");
    });
}

#[test]
fn a_chosen_function_has_the_lines_that_annotate_gives_it() {
    let folder = tempfile::tempdir().unwrap();
    let run = |args: &[&str]| Run::ok(profiler().current_dir(&folder).args(args)).stdout;
    let program = "
def branch(depth):
    if depth == 0:
        return sum(n * n for n in range(300))
    once = branch(depth - 1)
    return once + branch(depth - 1) + branch(0)
for _ in range(40):
    branch(10)
";
    std::fs::write(folder.path().join("tree.py"), program).unwrap();
    run(&["record", "-F", "999", "-o", "profile.pb.gz", "-o", "page.html", "--", "/usr/bin/python3", "tree.py"]);
    let annotation: serde_json::Value = serde_json::from_str(&run(&["annotate", "branch", "--format=json"])).unwrap();
    // Each call of itself has more in all, but the time is spent in this line.
    assert!(run(&["annotate", "branch"]).contains("tree.py:4, with"));
    let with_line = annotation["function"].as_str().unwrap().replace(')', ":5)");
    assert_eq!(run(&["annotate", &with_line]), run(&["annotate", annotation["function"].as_str().unwrap()]));
    let through = run(&["report", "--focus", &with_line, "--by=line", "--format=folded"]);
    assert!(!through.is_empty() && through.lines().all(|stack| stack.contains(&with_line)), "{through}");
    let mut page = Browser::open(&folder.path().join("page.html"));
    page.follow(&format!("#function={}", annotation["function"].as_str().unwrap()));
    let shown = page.text("#detail");
    for number in 4..=6 {
        let line = annotation["lines"].as_array().unwrap().iter().find(|it| it["line"] == number).unwrap();
        let share = shown.split_once(&format!("tree.py:{number} ")).expect(&shown).1.split_once('%').unwrap().0;
        let expected = 100.0 * line["total"].as_f64().unwrap() / annotation["total"].as_f64().unwrap();
        assert!(
            (share.trim_start_matches('>').parse::<f64>().unwrap() - expected).abs() <= 0.1,
            "{shown}\n{annotation:#}"
        );
    }
    assert!(page.text("#legend").starts_with("application library"), "{}", page.text("#legend"));
    page.assert_quiet();
}
