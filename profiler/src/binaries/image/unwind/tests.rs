//! The rules that are derived from machine code, beside those that the compiler wrote for the same code.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;

use profiler_common::unwind::program::{Machine, Operation};
use profiler_common::unwind::{Registers, Step, how};
use proptest::prelude::*;

use super::machine_code::{Address, FP, State};
use super::*;

const CALLER: Registers = Registers { pc: 0xca11, sp: 1 << 40, fp: 0xf4a3e, lr: 0, origin: origin::TABLE };

/// A thread that is in `state`. Whatever that does not know holds rubbish.
struct Thread {
    machine: Machine,
    memory: HashMap<u64, u64>,
}

impl Thread {
    fn new(arch: Arch, state: &State) -> Self {
        let place = |it: Address| (CALLER.sp >> u8::from(!it.is_from_cfa())).wrapping_add_signed(it.offset());
        let (mut machine, mut memory) = (Machine::default(), HashMap::new());
        for register in 0..32 {
            let is_link = state.link_registers >> register & 1 != 0;
            let is_fp = register == arch.fp() && state.intact >> FP & 1 != 0;
            let rubbish = u64::from(register + 1) << 24;
            let value = if is_link {
                CALLER.pc
            } else if is_fp {
                CALLER.fp
            } else {
                rubbish
            };
            *machine.register(register) = state.pointer(arch, register).map_or(value, place);
        }
        // GCC does not say when it has popped the frame pointer. The slot still holds it.
        if let Some(sp) = state.sp.filter(|_| state.intact >> FP & 1 != 0 && arch == Arch::X86_64) {
            memory.extend((1..8).map(|word| (place(sp) - 8 * word, CALLER.fp)));
        }
        memory.extend(state.saved[FP].map(|slot| (place(slot), CALLER.fp)));
        memory.extend(state.link_slot.map(|slot| (place(slot), CALLER.pc)));
        memory.extend(state.spill.map(|(slot, value)| (place(slot), place(value))));
        Self { machine, memory }
    }

    /// The stack pointer, the address and the frame pointer that an entry gives the caller.
    fn caller(&self, arch: Arch, entry: &[u64]) -> Option<[u64; 3]> {
        let (mut machine, read) =
            (self.machine.clone(), |address| Some(self.memory.get(&address).copied().unwrap_or(1)));
        let step = entry[1..].iter().find_map(|&word| machine.execute(arch, Operation::from_word(word), read))?;
        let Registers { sp, pc, fp, .. } = machine.tracked(arch);
        (step == Step::Caller).then_some([sp, pc, fp])
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Verdict {
    /// Both rules give the same caller.
    Same,
    NoRule,
    Wrong,
}

fn judge(arch: Arch, compilers: &[u64], finding: Finding) -> Verdict {
    let mut recipe = Recipe::new(arch);
    let is_same = match finding {
        Finding::Frame(state) if state.is_root() => Rule::from_word(compilers[0]).how == how::ROOT,
        Finding::Frame(state) if state.is_usable() => {
            let thread = Thread::new(arch, &state);
            let Some(ours) = thread.caller(arch, recipe.entry(|recipe| state.write(recipe))) else {
                return Verdict::NoRule;
            };
            thread.caller(arch, compilers) == Some(ours)
        }
        Finding::SignalReturn => compilers.len() > 16,
        _ => return Verdict::NoRule,
    };
    if is_same { Verdict::Same } else { Verdict::Wrong }
}

fn at<T>(rows: &BTreeMap<u64, T>, address: u64) -> &T {
    rows.range(..=address).next_back().unwrap().1
}

/// Derives rules for all of a file's `.text`, knowing only its exported symbols, and judges that of each instruction.
/// Says whether enough are the same, and few enough wrong.
fn compare(path: &str) -> bool {
    let binary = Part::map(&File::open(path).unwrap_or_else(|error| panic!("{path}: {error}"))).unwrap();
    let (arch, mut compilers) = (binary.headers.arch().unwrap(), BTreeMap::new());
    let mut sink = |address, entry: &[u64]| {
        compilers.insert(address, entry.to_vec());
        Ok(())
    };
    let mut rows = Rows::new(&binary, Some(&mut sink)).unwrap();
    rows.stage(call_frames::add_eh_frame).unwrap();
    let (text, functions) = (binary.headers.section(".text").unwrap(), rows.functions);

    let exported = binary.symbols(elf::SHT_DYNSYM).filter(|symbol| symbol.kind == elf::STT_FUNC);
    let (entries, ranges) =
        (Vec::from_iter(exported.map(|it| it.address)), [(text.addresses.start, text.of(binary.bytes()))]);
    let code = Code { arch, ranges: &ranges, entries: &entries, root: binary.headers.entry };
    let derived = BTreeMap::from_iter(code.findings());

    let (mut counts, mut misses) = ([0; 3], BTreeMap::<_, (u64, u32)>::new());
    for function in functions.iter().filter(|function| text.addresses.contains(&function.start)) {
        let code = &binary.at(function.start).unwrap()[..(function.end - function.start) as usize];
        let mut falls_through = true;
        for instruction in machine_code::instructions(arch, code, function.start) {
            // Padding that nothing leads to is never run.
            if instruction.flow == Flow::Filler || instruction.flow == Flow::Nop && !falls_through {
                continue;
            }
            falls_through =
                !matches!(instruction.flow, Flow::Jump(_) | Flow::IndirectJump | Flow::Return(_) | Flow::Trap);
            let verdict = judge(arch, &at(&compilers, instruction.address)[..], *at(&derived, instruction.address));
            counts[verdict as usize] += 1;
            if verdict != Verdict::Same {
                misses.entry((verdict, function.start)).or_insert((instruction.address, 0)).1 += 1;
            }
        }
    }
    let all: u32 = counts.iter().sum();
    let [same, none, wrong] = counts.map(|count| 100.0 * f64::from(count) / f64::from(all));
    println!(
        "{path}: of {all} instructions {same:.3}% have the same rule, {none:.3}% none, and {wrong:.3}% a wrong one"
    );
    let mut misses =
        Vec::from_iter(misses.into_iter().map(|((verdict, _), (address, count))| (verdict, count, address)));
    misses.sort_unstable_by(|a, b| b.cmp(a));
    for worst in misses.chunk_by(|a, b| a.0 == b.0) {
        let places = worst.iter().take(8).map(|(_, count, address)| format!("{count} from {address:x}"));
        println!("  {:?} in {} functions: {}", worst[0].0, worst.len(), Vec::from_iter(places).join(", "));
    }
    all > 50_000 && same >= 99.0 && wrong < 0.1
}

fn check(paths: &str) {
    let failed = Vec::from_iter(paths.split(':').filter(|path| !compare(path)));
    assert!(failed.is_empty(), "{failed:?}");
}

#[test]
fn rules_for_glibc_are_the_compilers() {
    check("/usr/lib/x86_64-linux-gnu/libc.so.6:/usr/aarch64-linux-gnu/lib/libc.so.6");
}

#[test]
fn rules_for_libstdcxx_are_the_compilers() {
    check("/usr/lib/x86_64-linux-gnu/libstdc++.so.6:/usr/aarch64-linux-gnu/lib/libstdc++.so.6");
}

#[test]
fn rules_for_redis_are_the_compilers() {
    check("/usr/bin/redis-server");
}

#[test]
fn rules_for_rust_are_the_compilers() {
    check("/proc/self/exe");
}

#[test]
#[ignore = "`cargo xtask test` runs it once it has built and fetched programs for arm64"]
fn rules_for_more_programs_are_the_compilers() {
    check(&std::env::var("PROFILER_COMPARED_PROGRAMS").expect("paths, with colons between them"));
}

/// Checks that findings are in order and stay near the code, and that each can be written.
fn derive_from(arch: Arch, bytes: &[u8], entry: u64) {
    const START: u64 = 0x1000;
    let (mut recipe, mut last) = (Recipe::new(arch), 0);
    let code = Code { arch, ranges: &[(START, bytes)], entries: &[START + entry], root: START };
    let mut check = |address, finding| {
        assert!((START - 1..START + bytes.len() as u64).contains(&address) && last <= address + 15);
        last = address;
        if let Finding::Frame(state) = finding {
            recipe.entry(|recipe| state.write(recipe));
        }
        Ok(())
    };
    assert!(code.derive(&mut check).unwrap().is_sorted_by(|a, b| a.end <= b.start));
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn any_bytes_can_be_taken_for_code(bytes in prop::collection::vec(any::<u8>(), 0..2000), entry in 0..2000u64) {
        [Arch::X86_64, Arch::Arm64].into_iter().for_each(|arch| derive_from(arch, &bytes, entry));
    }

    #[test]
    fn what_is_left_of_ranges_is_in_no_hole(cuts in prop::collection::btree_set(0..60u64, 0..10), holes: [(u8, u8); 4]) {
        let ranges = Vec::from_iter(Vec::from_iter(cuts).chunks_exact(2).map(|pair| pair[0]..pair[1]));
        let mut holes = holes.map(|(start, len)| u64::from(start % 60)..u64::from(start % 60 + 1 + len % 20));
        holes.sort_by_key(|hole| hole.start);
        let left = without(&ranges, &holes);
        for address in 0..80 {
            let holds = |list: &[Range<u64>]| list.iter().any(|range| range.contains(&address));
            prop_assert_eq!(holds(&left), holds(&ranges) && !holds(&holes));
        }
    }
}

/// Each jump here is a guess of its own, which runs through all the code after them before it fails. Without a budget that would
/// be billions of steps.
#[test]
fn code_that_is_made_to_waste_time_is_given_up() {
    let (guesses, slide) = (20_000, 200_000);
    let jump = |index: usize| [&[0xe9][..], &((guesses - index - 1) as u32 * 5).to_le_bytes()].concat();
    let bytes = Vec::from_iter((0..guesses).flat_map(jump).chain(vec![0xfc; slide]).chain([0x50, 0xc3]));
    let code = Code { arch: Arch::X86_64, ranges: &[(0x1000, &bytes)], entries: &[], root: 0 };
    let findings = code.findings();
    assert!(findings.len() > guesses && findings.iter().all(|&(_, finding)| finding == Finding::Unsure));
}

#[test]
fn damaged_code_can_be_followed() {
    for path in ["/usr/lib/x86_64-linux-gnu/libc.so.6", "/usr/aarch64-linux-gnu/lib/libc.so.6"] {
        let binary = Part::map(&File::open(path).unwrap()).unwrap();
        let text = binary.headers.section(".text").unwrap().of(binary.bytes());
        let damage = prop::collection::vec((0..4096usize, any::<u8>()), 0..40);
        proptest!(crate::seeded(), |(start in 0..text.len() / 4 - 1024, damage in damage)| {
            let mut bytes = text[4 * start..][..4096].to_vec();
            damage.into_iter().for_each(|(at, byte)| bytes[at] = byte);
            derive_from(binary.headers.arch().unwrap(), &bytes, 0);
        });
    }
}
