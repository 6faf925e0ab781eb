//! Stacks of programs that are built, packed and loaded in unusual ways.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

use profiler_tests::waits::check_convoy;
use profiler_tests::{
    Cgroup, Live, Run, Stack, capture, check_go_switches, check_no_tables, record_command, wait_until, workload,
};

use crate::names::build;

#[test]
fn musl_static_or_not() {
    for flags in ["-static", ""] {
        let (_folder, app) =
            build(&format!("musl-gcc -O2 -fno-optimize-sibling-calls {flags} $WORKLOADS/no_tables.c -o app"));
        check_no_tables(&app);
    }
}

#[test]
fn a_32_bit_program_with_tables_or_frame_pointers() {
    for (flags, unwind) in [("", "auto"), ("-static", "auto"), ("-fno-omit-frame-pointer", "fp")] {
        let (_folder, app) =
            build(&format!("{GCC_32} -O2 -fno-optimize-sibling-calls {flags} $WORKLOADS/no_tables.c -o app"));
        if unwind == "auto" {
            check_no_tables(&app);
            continue;
        }
        let profile = capture(["record", "-F", "999", "--unwind", unwind, "--", &app]);
        profile.assert_share_of_work(0.7, |stack| stack.passes(&["main", "by_pointer", "by_case", "varying_frame"]));
    }
}

/// Debian cannot have `gcc-multilib` beside a cross compiler. All that it adds is a link to these headers.
const GCC_32: &str = "gcc -m32 -idirafter /usr/include/x86_64-linux-gnu";

#[test]
fn a_32_bit_program_has_callers_for_its_system_calls() {
    let (_folder, app) = build(&format!(
        r#"printf '#include <unistd.h>\n#include "spin.h"\nint main(void) {{ FOR_MS(400) getppid(); }}' > app.c
           {GCC_32} -O2 -I $WORKLOADS app.c -o app"#
    ));
    let in_call = |stack: &Stack| stack.is_after_start() && stack.leaf().ends_with("_[k]");
    let is_whole = |stack: &Stack| stack.has("main") && !stack.is_truncated();
    record_command(&[&app]).assert_among(in_call, 0.97, is_whole);
}

/// Nothing but the table can tell where this function's caller is: it scrambles its stack pointer, and keeps a copy elsewhere.
const SCRAMBLED: &str = r#"
    #include "spin.h"
    SPINNER(leaf)
    void scrambled(void);
    __asm__(".cfi_sections .debug_frame\n.globl scrambled\n.type scrambled, @function\nscrambled:\n.cfi_startproc\n"
            "push %rbx\n.cfi_def_cfa_offset 16\n.cfi_offset %rbx, -16\nmov %rsp, %rbx\nnot %rbx\nnot %rbx\n"
            ".cfi_def_cfa_register %rbx\nand $-64, %rsp\ncall leaf\nmov %rbx, %rsp\npop %rbx\n.cfi_def_cfa %rsp, 8\nret\n"
            ".cfi_endproc\n.size scrambled, . - scrambled\n");
    int main(void) { FOR_MS(300) scrambled(); }"#;

#[test]
fn debug_frame_in_the_program_or_in_its_debug_file() {
    let split = "objcopy --only-keep-debug --compress-debug-sections app split; objcopy --strip-debug app";
    for (step, is_whole) in
        [("", true), (&format!("{split}; objcopy --add-gnu-debuglink=split app"), true), (split, false)]
    {
        let compile = "gcc -O2 -g -fno-asynchronous-unwind-tables -I $WORKLOADS app.c -o app";
        let (_folder, app) = build(&format!("cat > app.c <<'END'\n{SCRAMBLED}\nEND\n{compile}; {step}"));
        let is_right =
            |stack: &Stack| stack.has_run(&[if is_whole { "main" } else { "[truncated]" }, "scrambled", "leaf"]);
        record_command(&[&app]).assert_among(|stack| stack.has("leaf"), 1.0, is_right);
    }
}

#[test]
fn go_as_debian_has_it_and_stripped_and_position_independent() {
    for go in ["/usr/bin/go build", "go build -buildmode=pie -ldflags=-w"] {
        let (_folder, app) =
            build(&format!("env -u GOROOT GOTOOLCHAIN=local {go} -o app $WORKLOADS/stack_switches.go"));
        check_go_switches(&app);
    }
}

#[test]
fn a_librarys_code_on_huge_pages() {
    for linker in ["bfd", "lld"] {
        let (_folder, app) = build(&format!(
            "gcc -O2 -fno-optimize-sibling-calls -fno-toplevel-reorder -fno-reorder-functions -DMOVED_BYTES=0x200000 -shared -fPIC -fuse-ld={linker} \
                 -Wl,-z,max-page-size=0x200000 $WORKLOADS/moved_code.c -o libmoved.so
             gcc $PWD/libmoved.so -o app"
        ));
        record_command(&[&app]).assert_share_of_work(0.8, |stack| stack.has_run(&["main", "moved", "leaf"]));
    }
}

#[test]
fn libraries_that_are_mapped_from_inside_an_archive() {
    let (folder, app) = build(
        r#"cat > lib.c <<'END'
           __attribute__((noipa)) static int INNER(int count) { while (count--) __asm__ volatile(""); return count; }
           int entry(void) { return INNER(3000000) + 1; }
END
           cat > app.c <<'END'
           #include <fcntl.h>
           #include <stdlib.h>
           #include <sys/mman.h>
           #include "spin.h"
           int main(int argc, char **argv) {
               for (int at = 2; at < argc; at++) {
                   char *code = mmap(0, 8192, PROT_READ | PROT_EXEC, MAP_PRIVATE, open(argv[1], O_RDONLY), atol(argv[at]));
                   FOR_MS(200) ((int (*)(void))(code + ENTRY))();
               }
           }
END
           for name in first second; do gcc -O2 -g -shared -fPIC -DINNER=$name lib.c -o $name; done
           gcc -O2 -I $WORKLOADS -DENTRY=0x$(nm first | awk '/ entry/ { print $1 }') app.c -o app
           echo PK > archive; truncate -s 4096 archive; cat first >> archive; truncate -s 65536 archive; cat second >> archive"#,
    );
    let profile = record_command(&[&app, folder.path().join("archive").to_str().unwrap(), "4096", "65536"]);
    for inner in ["first", "second"] {
        profile.assert_share_of_work(0.35, |stack| stack.has_run(&["main", "entry", inner]));
    }
}

#[test]
fn generated_code_in_a_memfd_is_named_by_its_perf_map() {
    for sharing in ["MAP_SHARED", "MAP_PRIVATE"] {
        let (folder, app) =
            build(&format!("gcc -O1 -fno-omit-frame-pointer -DIN_MEMFD={sharing} $WORKLOADS/jit.c -o app; mkdir tmp"));
        let profile = record_command(&[&app, folder.path().to_str().unwrap(), "generated"]);
        profile.assert_share_of_work(0.7, |stack| stack.has_run(&["main", "generated"]));
    }
}

#[test]
fn luajits_helpers_are_whole_or_marked() {
    let script =
        "local sum = 0 while os.clock() < 0.7 do for i = 1, 1e5 do sum = (sum + i) % 997 + math.floor(i / 3) end end";
    let profile = record_command(&["luajit", "-joff", "-e", script]);
    profile.assert_share(0.99, |stack| {
        stack.is_truncated() || stack.frames.iter().any(|it| it.starts_with("__libc_start"))
    });
}

#[test]
fn a_stripped_function_is_one_frame() {
    for flags in ["", "-fno-asynchronous-unwind-tables"] {
        let (folder, app) = build(&format!(
            "gcc -O2 -fno-optimize-sibling-calls {flags} -no-pie $WORKLOADS/no_tables.c -o full; strip full -o app
             nm -n full | awk '/ [tT] / {{ sub(/^0*40/, \"\", $1); print \"[app+0x\" $1 \"]\" }}' > starts"
        ));
        let (starts, profile) = (fs::read_to_string(folder.path().join("starts")).unwrap(), record_command(&[&app]));
        let worked = profile
            .stacks()
            .filter(|stack| stack.is_after_start() && stack.frames.len() > 8 && stack.user_leaf().starts_with("[app"));
        let frames: BTreeSet<_> =
            worked.flat_map(|stack| stack.frames).filter(|frame| frame.starts_with("[app+")).collect();
        assert!(frames.len() >= 7 && frames.iter().all(|frame| starts.contains(frame)), "{frames:?}\n{starts}");
    }
}

#[test]
fn samples_that_come_before_their_table_are_finished_later() {
    let (cgroup, folder) = (Cgroup::new("cold"), tempfile::tempdir().unwrap());
    let live = Live::start(["record", "-F", "999", "-G", cgroup.path()]);
    let run_copy = |name: &str, time: &str| {
        fs::copy(workload(name), folder.path().join(name)).unwrap();
        Run::ok(cgroup.command(folder.path().join(name)).arg(time));
    };
    run_copy("busy", "50");
    wait_until("it has a table", || live.stderr().contains("/busy: "));
    let builder = Run::ok(Command::new("pgrep").args(["-P", &live.process.id().to_string(), "profiler-unwind"])).stdout;
    Run::ok(Command::new("kill").args(["-STOP", builder.trim()]));
    run_copy("frameless", "300");
    assert!(!live.stderr().contains("/frameless: "), "its table was not held up");
    Run::ok(Command::new("kill").args(["-CONT", builder.trim()]));
    let profile = live.stop();
    profile.assert_adds_up();
    let is_whole =
        |stack: &Stack| stack.passes(&["_start", "main", "large_frame", "varying_frame", "compare", "bottom"]);
    profile.assert_among(|stack| stack.has("bottom"), 0.99, is_whole);
}

#[test]
fn convoys_on_the_locks_of_musl_and_rust() {
    let (_folder, app) = build("musl-gcc -O1 -static $WORKLOADS/locks.c -o app");
    let functions = ["slow_holder", "quick_waiter", "bystander", "take_work"];
    check_convoy(Command::new(app).args(["convoy", "50"]), functions);
    check_convoy(&mut Command::new(env!("CARGO_BIN_EXE_convoy")), functions);
}
