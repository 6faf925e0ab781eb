//! What must hold of windows, whatever the profile.

use std::collections::BTreeMap;

use proptest::prelude::*;

use super::*;
use crate::profile::testing::{SECOND, START_NS, figures, in_time};
use crate::profile::{BoundedSum, Frames, sum};

fn window(since: u64, until: u64) -> Window {
    Window { since: Some(START_NS + since), until: Some(START_NS + until) }
}

fn cut(whole: &Profile, window: Window) -> Profile {
    let mut part = whole.clone();
    part.cut(window);
    part
}

/// The counts that have no series.
fn counts(parts: &[&Profile]) -> BTreeMap<String, u64> {
    let mut all = BTreeMap::new();
    for profile in parts {
        let mut put = |key: String, value| *all.entry(key).or_default() += value;
        put("duration".into(), profile.duration_ns);
        put("kept".into(), profile.samples.kept);
        profile.events.iter().for_each(|event| put(format!("{} read", event.key), event.read));
        profile.columns.iter().for_each(|column| put(format!("{} samples", column.key), column.samples));
        for (path, cgroup) in &profile.cgroups {
            put(format!("{path} throttled"), cgroup.throttled_ns.unwrap_or(0));
            put(format!("{path} behind"), sum(cgroup.waited_behind.values().copied()));
        }
    }
    all
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn windows_that_tile_a_period_add_up_to_it((whole, _) in in_time(), mut edges: [u32; 3], slice_ns in 0..5 * SECOND) {
        let mut whole = whole;
        whole.coarsen(slice_ns);
        edges.sort_unstable();
        let edges = Vec::from_iter([0].into_iter().chain(edges.map(|edge| 2 * u64::from(edge))).chain([99 * SECOND]));
        let parts = Vec::from_iter(edges.windows(2).map(|pair| cut(&whole, window(pair[0], pair[1]))));
        let parts = Vec::from_iter(&parts);
        prop_assert_eq!(figures(&parts), figures(&[&whole]));
        prop_assert_eq!(counts(&parts), counts(&[&whole]));
        prop_assert_eq!(Span::union(parts.iter().flat_map(|part| part.timeline.covered.clone()).collect()), whole.covered());
    }

    #[test]
    fn a_window_is_what_was_captured_in_it((whole, seconds) in in_time()) {
        let mut bounded = BoundedSum::default();
        bounded.add(&whole, usize::MAX);
        let bounded = bounded.finish();
        for second in &seconds {
            let window = Window { since: Some(second.start_ns), until: Some(second.start_ns + SECOND) };
            let part = cut(&bounded, window);
            prop_assert_eq!(figures(&[&part]), figures(&[second]));
            prop_assert_eq!((part.covered(), part.duration_ns), (second.covered(), SECOND));
            for (path, cgroup) in &second.cgroups {
                prop_assert_eq!(&part.cgroups[path].histograms, &cgroup.histograms);
            }
            let hidden_first = cut(&whole.showing(Frames::Native), window);
            prop_assert_eq!(figures(&[&hidden_first]), figures(&[&second.showing(Frames::Native)]));
        }
    }

    #[test]
    fn the_chart_has_each_cgroups_figures((whole, seconds) in in_time(), slice_ns in 0..5 * SECOND) {
        let mut merged = Chart::default();
        for mut second in seconds {
            second.ensure_slices();
            merged.merge(Chart::of(&second));
            merged.coarsen(slice_ns);
        }
        for chart in [Chart::of(&whole), merged] {
            for (path, sums) in whole.sums_by_cgroup() {
                for (column, &total) in whole.columns.iter().zip(&sums.values) {
                    let value = chart.values.iter().position(|value| value.key == column.key).unwrap();
                    let cells = chart.tracks[path].series.get(&value).map_or(&[][..], Series::cells);
                    prop_assert_eq!(sum(cells.iter().map(|cell| cell.value)), total);
                }
            }
        }
    }

    #[test]
    fn a_sum_has_the_longer_slices_in_either_order((whole, _) in in_time()) {
        let [mut fine, mut coarse] = [whole.clone(), whole];
        fine.coarsen(SECOND);
        coarse.coarsen(5 * SECOND);
        for (mut first, second) in [(fine.clone(), &coarse), (coarse.clone(), &fine)] {
            first.merge(second);
            prop_assert_eq!(&first.timeline, &coarse.timeline);
            prop_assert_eq!(figures(&[&cut(&first, window(0, 5 * SECOND))]), figures(&[&cut(&fine, window(0, 5 * SECOND)); 2]));
        }
    }

    #[test]
    fn longer_slices_are_made_of_whole_shorter_ones(slice_ms in 1..100_000_000u64) {
        let (short, long) = (slice_ms * 1_000_000, longer_slice(slice_ms * 1_000_000));
        prop_assert!(long > short && long % short == 0 && long <= 10 * short);
    }

    #[test]
    fn a_capture_is_tiled_by_its_slices(start_ns in 1..999u64, length_ns in 0..999u64, slice_ns in 1..99u64, most in 2..9usize) {
        let whole = Span::new(start_ns, length_ns);
        let mut timeline = Timeline::of_capture(slice_ns, whole);
        for _ in 0..2 {
            prop_assert_eq!(Span::union(timeline.slices().map(|(_, span)| span).collect()), [whole]);
            prop_assert_eq!(sum(timeline.recorded_ns()), length_ns);
            timeline.coarsen(timeline.slice_for(most));
            prop_assert!(timeline.len() <= most);
        }
    }
}
