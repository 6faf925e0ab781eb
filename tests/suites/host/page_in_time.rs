//! The page's chart, its windows and its live view, in a real browser and on real services.

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};

use profiler_tests::services::Service;
use profiler_tests::time::{now, report};
use profiler_tests::{Agent, Cgroup, Run, http_get, profiler, wait_until, workload};
use serde_json::json;

use crate::browser::Browser;

/// The cells of the first rows of a table.
fn rows(page: &mut Browser, table: &str) -> Vec<Vec<String>> {
    let script = format!(
        "[...document.querySelectorAll('{table} tbody tr')].map((row) => [...row.cells].map((it) => it.innerText))"
    );
    serde_json::from_value(page.eval(&script)).unwrap()
}

fn field(page: &mut Browser, name: &str) -> String {
    let value = page.eval(&format!("new URLSearchParams(location.hash.slice(1)).get('{name}')"));
    value.as_str().unwrap_or_default().into()
}

/// Drags over the bars of the seconds from `since` to before `until`. The axis is read as a reader would, from its marks.
fn drag(page: &mut Browser, since: u64, until: u64) {
    let marks = page.eval(
        "[...document.querySelectorAll('#ticks span')].map((it) => [it.innerText, parseFloat(it.style.left) / 100])",
    );
    let [first, second] = [0, 1].map(|index| {
        let clock = marks[index][0].as_str().unwrap().split(':').map(|part| part.parse::<f64>().unwrap());
        (clock.fold(0.0, |seconds, part| 60.0 * seconds + part), marks[index][1].as_f64().unwrap())
    });
    // Time zones differ by quarters of an hour.
    let after_first = |seconds: f64| (seconds - first.0 + 450.0).rem_euclid(900.0) - 450.0;
    let place = |seconds: f64| first.1 + after_first(seconds) * (second.1 - first.1) / after_first(second.0);
    page.drag("#plots", [place(since as f64 + 0.5), place(until as f64 - 0.5)]);
}

/// Checks the header, the containers, the histograms and the functions against `report` with the page's window and container.
#[track_caller]
fn assert_like_report(page: &mut Browser, folder: &Path) {
    let flags = ["since", "until", "container"].map(|name| (name, field(page, name)));
    let table = |flags: &[(&str, String)]| {
        let given =
            flags.iter().filter(|(_, value)| !value.is_empty()).map(|(name, value)| format!("--{name}={value}"));
        let text = Run::ok(report(folder).args(given).arg("-n9999")).stdout;
        Vec::from_iter(text.lines().map(|line| Vec::from_iter(line.split_whitespace()).join(" "))).join("\n") + "\n"
    };
    let (all, chosen) = (table(&flags[..2]), table(&flags));
    let has = |table: &str, text: String| assert!(table.contains(&text), "`{text}` is not in\n{table}");
    has(&all, page.text("#title") + "\n");
    has(&all.replace([':', ','], ""), page.text("#trust").replace(',', "") + "\n");
    has(&all, format!("covers {}\n", page.text("#when").trim_start_matches("· ")));
    let compares = usize::from(!field(page, "base-since").is_empty());
    for row in rows(page, "#containers") {
        has(&all, format!("\n{} {}", row[1 + 2 * compares..][..2].join(" "), row[0].lines().next().unwrap()));
    }
    let figures = page.eval("[...document.querySelectorAll('.card dl')].map((it) => [...it.querySelectorAll('dd')].map((it) => it.innerText).join(' '))");
    assert_eq!(figures.as_array().unwrap().len(), 2);
    figures.as_array().unwrap().iter().for_each(|card| has(&all, format!("\n{} ", card.as_str().unwrap())));
    let functions = rows(page, "#functions");
    assert!(functions.len() >= 10);
    for row in functions.iter().filter(|row| row[1 + 2 * compares] != "0%") {
        has(&chosen, format!("\n{} {}\n", row[1 + 2 * compares..][..3].join(" "), row[0]));
    }
}

#[test]
fn a_reader_gets_from_the_chart_to_the_code_behind_a_change() {
    let (django, express, work) = (Service::django(), Service::express(), tempfile::tempdir().unwrap());
    let (folder, token) = (work.path().join("profiles"), work.path().join("token"));
    fs::write(&token, "secret").unwrap();
    let (_steady, _) = (django.load(), express.load());
    let mut serve = profiler();
    serve.args(["serve", "-F499", "--latency=runq", "--interval=3s", "--max-overhead=100", "--token-file"]).arg(&token);
    serve.args(["--container", &format!("{},{}", django.container.name, express.container.name), "--output-dir"]);
    let mut agent = Agent::start(serve.arg(&folder));
    // Express serves few requests at first, and then long ones back to back.
    let request = |query: &str, until: u64| {
        while now() < until {
            assert_eq!(http_get(express.port, &format!("/cart{query}"), "").status, 200);
            std::thread::sleep(std::time::Duration::from_millis(if query.is_empty() { 100 } else { 0 }));
        }
    };
    let calm = now() + 1;
    let spike = calm + 4;
    [("", spike), ("?drafts=50", spike + 3), ("", spike + 4)]
        .into_iter()
        .for_each(|(query, until)| request(query, until));
    wait_until("it is all saved", || Run::of(report(&folder).arg(format!("--since=@{}", spike + 3))).code == Some(0));
    let file = work.path().join("page.html");
    Run::ok(report(&folder).arg("-o").arg(&file));

    let mut links = Vec::new();
    for url in [format!("http://reader:secret@127.0.0.1:{}/", agent.port), format!("file://{}", file.display())] {
        let page = &mut Browser::visit(url);
        assert!(page.text("#tracks").contains(&express.container.name));
        drag(page, spike, spike + 3);
        assert!(page.text("#title").ends_with("over 3.00 s"), "{}", page.text("#when"));
        assert_like_report(page, &folder);
        let alone = page.text("#figures");

        page.click("#compare");
        drag(page, calm, calm + 3);
        let grown =
            &rows(page, "#containers").into_iter().find(|row| row[0].contains(&express.container.name)).unwrap();
        assert!(grown[1].starts_with('▲'), "{grown:?}");
        page.click(&format!("#tracks [title='{}']", express.container.cgroup));
        page.settle();
        assert_like_report(page, &folder);
        page.press(&["/", "p", "r", "i", "c", "e", "O", "f"]);
        page.click("#functions tbody tr");
        assert!(rows(page, "#functions")[0][1].starts_with('▲') && page.text("#detail").contains("site.js:8 "));

        let (link, seen) = (page.eval("location.hash").as_str().unwrap().to_owned(), page.text("#figures"));
        while !field(page, "base-since").is_empty() {
            page.eval("addEventListener('popstate', () => (window.arrived = true), { once: true }); arrived = false; history.back()");
            page.wait_for("arrived");
        }
        page.settle();
        assert_eq!(page.text("#figures"), alone);
        // The agent's link shows the same in the file.
        links.push(link);
        for link in &links {
            page.follow(link);
            assert_eq!((page.text("#figures"), page.text("#missing")), (seen.clone(), String::new()));
        }
        page.assert_quiet();
    }
    agent.stop();

    let [base_since, base_until, since, until] = [calm, calm + 3, spike, spike + 3].map(|second| format!("@{second}"));
    let mut diff = profiler();
    diff.arg("diff").args([&folder; 2]).args(["--base-since", &base_since, "--base-until", &base_until]);
    Run::ok(diff.args(["--since", &since, "--until", &until, "--container", &express.container.name, "-o"]).arg(&file));
    let mut page = Browser::open(&file);
    assert!(
        page.text("#comparison").starts_with("Increase in cpu-clock")
            && page.text("#legend").contains("more than in the base")
    );
    let mut same = report(&folder);
    same.args(["--since", &since, "--until", &until, "--container", &express.container.name]);
    assert!(Run::ok(&mut same).stdout.replace([':', ','], "").contains(&page.text("#trust").replace(',', "")));
    assert!(rows(&mut page, "#functions").iter().any(|row| row[0].starts_with("priceOf ") && row[1].starts_with('▲')));
    page.assert_quiet();
}

#[test]
fn the_live_page_follows_the_present_but_not_while_it_is_read() {
    let top = Cgroup::new("live");
    let first = top.child("first");
    let mut program = first.spawn(Command::new(workload("spike")).stdout(Stdio::piped()));
    program.read_line();
    let mut agent = Agent::on(&top, &[]);
    let alone = now() + 1;
    agent.metrics_when("it has sampled", |metrics| metrics.cpu_ns(None) > 1_000_000_000 && now() > alone);
    let page = &mut Browser::visit(format!("http://127.0.0.1:{}/", agent.port));

    page.click("#functions [title=calm]");
    let read = "[document.querySelector('#figures').innerText, document.querySelector('#figures').getBoundingClientRect().top]";
    let before = page.eval(read);
    let hostile = top.child("<img onerror=alert(1) src=x>");
    let _busy = hostile.spawn(&mut Command::new(workload("busy")));
    page.wait_for("document.querySelector('#live').className === 'held'");
    assert_eq!(page.eval(read), before);
    page.call("Input.dispatchMouseEvent", json!({"type": "mouseMoved", "x": 0, "y": 0}));
    page.wait_for("document.querySelector('#functions').innerText.includes('busy_loop')");
    assert_eq!((page.text("#detail h3"), page.text("#live")), ("calm".into(), "Live".into()));
    assert!(page.text("#tracks").contains("<img onerror") && page.eval("document.images.length") == 0);

    page.click("#zoom-in");
    page.settle();
    assert!(field(page, "range").ends_with('s') && page.text("#follow") == "Pause");
    page.follow(&format!(
        "#since=@{alone}&until=@{}&range=5m&container={}",
        alone + 1,
        hostile.path().replace('=', "%3D")
    ));
    assert!(page.text("#missing").contains("has nothing in this window"), "{}", page.text("#missing"));
    assert_eq!(page.eval("document.querySelector('#flame-section').hidden"), true);
    page.follow("#");

    page.eval("document.querySelector('#plots').focus()");
    page.press(&["ArrowLeft", "ArrowLeft", "Enter"]);
    page.settle();
    assert!(page.text("#title").ends_with("over 1.00 s") && page.text("#live") == "Not live");
    assert_eq!(page.eval("document.activeElement.id"), "plots");
    for (link, reason) in
        [("#since=<img src=x>&until=1", "“<img src=x>”"), ("#since=@0&until=@99999&range=5m", "at most 60 minutes")]
    {
        page.follow(link);
        assert!(page.text("#failure").contains(reason), "{}", page.text("#failure"));
        assert_eq!(page.eval("[document.querySelector('#figures').hidden, document.images.length]"), json!([true, 0]));
    }
    page.assert_quiet();
    page.follow("#");
    agent.stop();
    let mut is_told = || page.text("#live") == "Not live: the agent does not answer";
    wait_until("the page says that the agent is gone", &mut is_told);
}
