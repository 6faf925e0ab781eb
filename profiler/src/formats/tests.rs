//! What must hold of every format: round trips, hostile text, and damaged files.

use std::io::{Read, Write};

use flate2::{Compression, read::GzDecoder, write::GzEncoder};
use proptest::prelude::*;

use super::*;
use crate::profile::testing::{arbitrary, in_time};
use crate::profile::time::{Chart, Resolution, Span, Timeline, Window};
use crate::profile::{Column, Stack};

fn bytes(profile: &Profile, format: Format) -> Vec<u8> {
    let mut out = Vec::new();
    render(profile, format, &View::default(), &mut out).unwrap();
    out
}

pub fn text(profile: &Profile, format: Format) -> String {
    String::from_utf8(bytes(profile, format)).unwrap()
}

fn unpacked(profile: &Profile) -> Vec<u8> {
    let mut raw = Vec::new();
    GzDecoder::new(&*bytes(profile, Format::Pprof)).read_to_end(&mut raw).unwrap();
    raw
}

fn refusal(bytes: &[u8]) -> String {
    format!("{:#}", load::parse(bytes).unwrap_err())
}

#[test]
fn a_bomb_is_refused() {
    let mut member = GzEncoder::new(Vec::new(), Compression::default());
    member.write_all(&[0; 1 << 20]).unwrap();
    assert!(refusal(&member.finish().unwrap().repeat(64)).contains("unpacks to more than 32.0 MiB"));
}

#[test]
fn a_small_file_cannot_stand_for_a_huge_profile() {
    let mut profile = Profile::with_events(&["cycles"]);
    profile.add_row("/", &"f".repeat(1 << 20), 1, &[1]);
    // One more location with a line of function 1, again and again.
    let raw = [unpacked(&profile), b"\x22\x06\x08\x02\x22\x02\x08\x01".repeat(1000)].concat();
    assert!(refusal(&raw).contains("expand past the limit"));
}

#[test]
fn long_names_cannot_spell_out_to_any_size() {
    let mut profile = Profile::with_events(&["cycles"]);
    profile.add_row("/", &"f".repeat(1 << 20), 1, &[1]);
    let stack = profile.stacks.keys()[0].clone();
    profile.add_stack(Stack { frames: stack.frames.repeat(3000).into(), ..stack }, 1, &[1]);
    assert!(refusal(&unpacked(&profile)).contains("bytes of names in a stack"));
    let folded = render(&profile, Format::Folded, &View::default(), &mut Vec::new());
    assert!(folded.unwrap_err().to_string().contains("limit of 2.00 GiB"));
}

#[test]
fn a_small_file_cannot_stand_for_huge_work_on_its_slices() {
    let mut profile = Profile { start_ns: 1, duration_ns: 60_000, ..Profile::default() };
    profile.timeline = Timeline::of_capture(1, profile.covered()[0]);
    let mut endless = profile.clone();
    endless.timeline.slice_ns = u64::MAX;
    endless.columns.push(Column::default());
    endless
        .sums_mut(Stack { cgroup: "/".into(), pid: 0, tid: 0, comm: "".into(), frames: [].into(), weight_page: None })
        .by_slice
        .add(0, 0, 1);
    endless.coarsen_to(Resolution { most_slices: 100, most_cells: 0 });
    profile.samples.dropped.insert("why".repeat(10_000), 1);
    assert!(refusal(&unpacked(&profile)).contains("expand past the limit"));
}

#[test]
fn a_newer_format_is_refused_by_name() {
    let raw = [unpacked(&Profile::default()), vec![0xc0, 0x3e, 3]].concat();
    assert!(refusal(&raw).contains("format version 3"));
}

#[test]
fn the_time_is_in_the_head_of_a_file() {
    let raw = unpacked(&Profile { start_ns: 77, ..Profile::with_events(&["cycles"]) });
    let timeline = load::Head::read(&raw[..80], false).unwrap().timeline;
    assert_eq!(Vec::from_iter(timeline.slices()), [(77, Span::new(77, 2_000_000_000))]);
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn the_saved_file_gives_the_same_json(profile in arbitrary()) {
        let read = load::parse(&bytes(&profile, Format::Pprof)).unwrap();
        prop_assert_eq!(text(&read, Format::Json), text(&profile, Format::Json));
        prop_assert_eq!(read.frames, profile.frames);
    }

    #[test]
    fn the_saved_file_keeps_all_time_and_begins_with_its_chart((profile, _) in in_time()) {
        let raw = unpacked(&profile);
        let read = load::parse(&raw).unwrap();
        prop_assert_eq!((&read.timeline, &read.cgroups), (&profile.timeline, &profile.cgroups));
        for (start_ns, _) in profile.timeline.slices() {
            let [mut ours, mut theirs] = [profile.clone(), read.clone()];
            [&mut ours, &mut theirs].into_iter().for_each(|it| it.cut(Window { since: Some(start_ns), until: None }));
            prop_assert_eq!(text(&ours, Format::Json), text(&theirs, Format::Json));
        }
        prop_assert_eq!(load::Head::read(&*raw, true).unwrap().chart, Some(Chart::of(&profile)));
    }

    #[test]
    fn json_does_not_depend_on_the_order_of_rows(profile in arbitrary()) {
        let mut reversed = profile.clone();
        reversed.stacks.reverse();
        let json = text(&profile, Format::Json);
        prop_assert_eq!(&text(&reversed, Format::Json), &json);
        let parsed: serde_json::Value = serde_json::from_str(&json).unwrap();
        let samples = parsed["stacks"].as_array().unwrap().iter().map(|stack| stack["samples"].as_u64().unwrap());
        prop_assert_eq!(samples.sum::<u64>(), profile.samples.kept);
    }

    #[test]
    fn folded_stacks_read_back_as_written(profile in arbitrary()) {
        let folded = text(&profile, Format::Folded);
        prop_assume!(!folded.is_empty() && !folded.starts_with('{'));
        let read = load::parse(folded.as_bytes()).unwrap();
        prop_assert_eq!(text(&read, Format::Folded), folded);
        prop_assert_eq!(read.cgroups[load::NO_CGROUP].values["count"], profile.events[0].total);
    }

    #[test]
    fn names_stay_text(profile in arbitrary()) {
        for format in [Format::Table, Format::Folded, Format::Svg, Format::Html] {
            let acts = |c: char| c.is_control() && !"\n\t".contains(c) || c == '\u{202e}';
            prop_assert!(!text(&profile, format).contains(acts), "{format:?}");
        }
        let html = text(&profile, Format::Html);
        prop_assert_eq!((html.matches("</script>").count(), html.find("<!--")), (2, None));
        let svg = text(&profile, Format::Svg);
        prop_assert_eq!(svg.find('\u{ffff}'), None);
        prop_assert_eq!(svg.matches("</script>").count(), svg.matches("<script").count());
    }

    #[test]
    fn a_file_cut_short_is_refused(profile in arbitrary(), cut: prop::sample::Index) {
        let saved = bytes(&profile, Format::Pprof);
        prop_assert!(load::parse(&saved[..cut.index(saved.len())]).is_err());
    }

    #[test]
    fn what_survives_damage_can_be_shown((profile, _) in in_time(), changes: [(prop::sample::Index, u8); 2]) {
        let mut raw = unpacked(&profile);
        changes.into_iter().for_each(|(at, byte)| *at.get_mut(&mut raw) = byte);
        if let Some(chart) = load::Head::read(&*raw, true).ok().and_then(|head| head.chart) {
            Chart::default().merge(chart);
        }
        if let Ok(mut read) = load::parse(&raw) {
            read.cut(Window { since: Some(profile.start_ns + 1), until: None });
            let _ = render(&read, Format::Table, &View { by: By::Time, ..View::default() }, &mut Vec::new());
            for &format in Format::value_variants() {
                let result = render(&read, format, &View::default(), &mut Vec::new());
                let may_refuse = match format {
                    Format::Firefox | Format::Speedscope => read.measure(None).unwrap().total(&read) == 0,
                    // These made-up files have no DWARF.
                    _ => [Format::Svg, Format::LlvmSample].contains(&format),
                };
                prop_assert!(result.is_ok() || may_refuse, "{format:?}");
            }
        }
    }
}
