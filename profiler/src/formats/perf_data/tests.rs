//! Files that are put together here, field by field. The end-to-end tests read perf's own.

use proptest::prelude::*;

use super::*;

const KERNEL: u16 = 1;
const USER: u16 = 2;

fn read(bytes: &[u8]) -> Result<Profile> {
    super::read(bytes, bytes.len())
}

fn words(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

fn record(kind: u32, misc: u16, body: &[u8]) -> Vec<u8> {
    [&kind.to_le_bytes()[..], &misc.to_le_bytes(), &(body.len() as u16 + 8).to_le_bytes(), body].concat()
}

/// `cpu-clock` leads `faults`, which are read with it. Each sample is a time, the two counts, and a weight.
fn recording(samples: &[[u64; 4]]) -> Vec<u8> {
    use abi::*;
    let sample_type = PERF_SAMPLE_IP | PERF_SAMPLE_TID | PERF_SAMPLE_TIME | PERF_SAMPLE_ID | PERF_SAMPLE_READ;
    let sample_type = u64::from(sample_type | PERF_SAMPLE_CALLCHAIN | PERF_SAMPLE_WEIGHT_STRUCT);
    let read_format = u64::from(PERF_FORMAT_GROUP | PERF_FORMAT_ID);
    let attr = |config| words(&[1 | 64 << 32, config, 1, sample_type, read_format, 1 << 18, 0, 0]);
    let (ids, time_and_id) = (7 | 7 << 32, words(&[7 | 7 << 32, 0, 0]));
    let mut data = record(PERF_RECORD_COMM, 0, &[&words(&[ids])[..], b"app\0\0\0\0\0", &time_and_id].concat());
    for &[time, clock, faults, weight] in samples {
        let chain = [5, PERF_CONTEXT_KERNEL, 0xff10, PERF_CONTEXT_USER, 0x1010, 0x1021];
        let fields = [&[0xff10, ids, time + 1, 100, 2, clock, 100, faults, 101][..], &chain, &[weight | 9 << 32]];
        data.extend(record(PERF_RECORD_SAMPLE, KERNEL, &words(&fields.concat())));
    }
    // It comes after the samples, but its time is before theirs.
    data.extend(record(
        PERF_RECORD_MMAP,
        USER,
        &[&words(&[ids, 0x1000, 0x1000, 0x4000])[..], b"/absent\0", &time_and_id].concat(),
    ));
    let name = |config, name: &[u8]| [&attr(config)[..], &words(&[16 << 32]), name].concat();
    let names =
        [words(&[2 | 64 << 32]), name(0, b"cpu-clock:Su\0\0\0\0"), name(2, b"faults\0\0\0\0\0\0\0\0\0\0")].concat();
    let (data_at, names_at) = (104 + 16 + 160, 104 + 16 + 160 + data.len() as u64 + 32);
    let header = words(&[104, 80, 120, 160, data_at, data.len() as u64, 0, 0, 1 << 12 | 1 << 29, 0, 0, 0]);
    let entries = [attr(0), words(&[104, 8]), attr(2), words(&[112, 8])].concat();
    let features = words(&[names_at, names.len() as u64, names_at + names.len() as u64, 24]);
    [file::MAGIC, &header, &words(&[100, 101]), &entries, &data, &features, &names, &words(&[1, 5_000_000_000, 0])]
        .concat()
}

#[test]
fn a_stack_is_in_the_mapping_of_its_time() {
    let profile = read(&recording(&[[0, 10, 1, 30]])).unwrap();
    let (stack, sums) = profile.stacks.first().unwrap();
    let names = Vec::from_iter(stack.frames.iter().flat_map(|&id| profile.frame(id).names()));
    assert_eq!(names, ["[absent+0x4020]", "[absent+0x4010]", "[unknown]_[k]"]);
    assert_eq!((&*stack.comm, stack.pid, &sums.values[..]), ("app", 7, &[10, 1, 30][..]));
    let columns = Vec::from_iter(profile.columns.iter().map(|it| (&*it.key, &*it.unit, it.estimate)));
    assert_eq!(columns, [("cpu-clock", "ns", false), ("faults", "count", true), ("weight", "cycles", false)]);
    assert!(profile.notes.iter().any(|note| note.contains("/absent")), "{:?}", profile.notes);
}

#[test]
fn the_made_up_time_of_off_cpu_samples_is_not_in_the_duration() {
    let profile = read(&recording(&[[0, 10, 1, 0], [99, 20, 1, 0], [OFF_CPU_TIME, 30, 1, 0]])).unwrap();
    assert_eq!((profile.duration_ns, profile.samples.seen), (100, 3));
}

#[test]
fn a_file_that_is_cut_anywhere_is_refused() {
    let whole = recording(&[[0, 10, 1, 30], [5, 20, 1, 40]]);
    for length in 8..whole.len() {
        assert!(read(&whole[..length]).unwrap_err().to_string().contains("damaged or cut short"), "{length}");
    }
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn counts_and_weights_add_up_also_by_slice(steps in prop::collection::vec([1..3_000_000_000u64, 1..9u64, 0..9u64, 1..900u64], 1..20)) {
        let rising = steps.iter().scan([0; 3], |sums, step| {
            (0..3).for_each(|index| sums[index] += step[index]);
            Some([sums[0], sums[1], sums[2], step[3]])
        });
        let mut samples = Vec::from_iter(rising);
        samples.reverse();
        let profile = read(&recording(&samples)).unwrap();
        for column in 0..3 {
            let (measure, expected) = (crate::profile::Measure::Column(column), steps.iter().map(|step| step[1 + column]).sum::<u64>());
            let in_slices = profile.stacks.values().flat_map(|sums| sums.by_slice.of(measure.part())).map(|(_, value)| value);
            prop_assert_eq!([measure.total(&profile), in_slices.sum()], [expected; 2]);
        }
        prop_assert_eq!(profile.cgroups[crate::formats::load::NO_CGROUP].histograms["weight"].count, steps.len() as u64);
    }

    #[test]
    fn a_damaged_file_is_read_or_refused(changes in prop::collection::vec((8..2000usize, any::<u8>()), 1..6)) {
        let mut bytes = recording(&[[0, 10, 1, 30], [5, 20, 1, 40]]);
        let length = bytes.len();
        changes.into_iter().for_each(|(at, byte)| bytes[at % length] = byte);
        if let Ok(profile) = read(&bytes) {
            prop_assert!(profile.samples.seen <= 4 && profile.stacks.values().all(|sums| sums.values.len() == profile.columns.len()));
        }
    }
}
