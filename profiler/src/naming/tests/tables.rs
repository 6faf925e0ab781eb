//! Names from the binary itself, checked against `objdump`.

use super::*;

#[test]
fn every_linker_and_layout() {
    for flags in ["", "-no-pie", "-static", "-shared -fPIC", "-fuse-ld=lld", "-fuse-ld=lld -no-pie", "-fuse-ld=gold"] {
        assert_eq!(Folder::with_app(flags).hidden(), ("hidden".into(), vec![]), "{flags}");
        assert_eq!(Folder::with_app(&format!("-g {flags}")).hidden(), with_lines(), "{flags}");
    }
}

#[test]
fn a_function_with_a_cold_part_is_one_function() {
    let folder = Folder::new();
    folder.write("app.c", "void abort(void);\nint main(int count, char **) { if (count > 5) abort(); return 0; }");
    folder.sh("gcc -O2 -g -freorder-blocks-and-partition app.c -o full");
    let (mut symbolizer, binary) = (Symbolizer::default(), folder.binary("full"));
    for part in ["main", "main.cold"] {
        assert_eq!(name(&mut symbolizer, &binary, folder.offset(part)), "main:2");
    }
}

#[test]
fn a_stripped_function_does_not_get_its_neighbours_name() {
    // The second keeps the start-up code's symbols, which have no size.
    for strip in ["strip app", "strip -N hidden -N shown app"] {
        let folder = Folder::with_app("-shared -fPIC");
        folder.sh(strip);
        let (mut symbolizer, binary) = (Symbolizer::default(), folder.binary("app"));
        assert_eq!(name(&mut symbolizer, &binary, folder.offset("hidden") - 1), "shown");
        assert_eq!(name(&mut symbolizer, &binary, folder.offset("hidden")), "");
        assert_eq!(name(&mut symbolizer, &binary, folder.offset("main")), "main");
    }
}

#[test]
fn assembly_without_sizes_and_odd_names() {
    let folder = Folder::new();
    folder.write("odd.s", b".text\nbare: nop; nop\n\"a;<\xff\x1b\": nop\n.section .note.GNU-stack,\"\"\n");
    folder.sh("gcc app.c odd.s -o full");
    let (mut symbolizer, binary, bare) = (Symbolizer::default(), folder.binary("full"), folder.offset("bare"));
    assert_eq!(name(&mut symbolizer, &binary, bare + 1), "bare");
    assert_eq!(name(&mut symbolizer, &binary, bare + 2), "a;<\u{fffd}\x1b");
}

#[test]
fn plt_entries() {
    let arm = "aarch64-linux-gnu-";
    for (prefix, flags) in [
        ("", ""),
        ("", "-Wl,-z,now -fuse-ld=lld"),
        ("", "-fcf-protection -Wl,-z,ibtplt"),
        (arm, ""),
        (arm, "-no-pie -mbranch-protection=standard -Wl,-z,force-bti,-z,pac-plt"),
    ] {
        let folder = Folder::new();
        folder.sh(&format!("{prefix}gcc app.c -o app -s {flags}"));
        let (mut symbolizer, binary) = (Symbolizer::default(), folder.binary("app"));
        let mut stubs = folder.labels(&format!("{prefix}objdump"), "app");
        stubs.retain(|(label, _)| label.ends_with("@plt"));
        assert!(stubs.iter().any(|(label, _)| label == "puts@plt"), "{flags}: {stubs:?}");
        for (label, offset) in stubs {
            assert_eq!(
                [0, 5].map(|inside| name(&mut symbolizer, &binary, offset + inside)),
                [label.as_str(); 2],
                "{flags}"
            );
        }
    }
}

#[test]
fn all_of_the_vdso_has_names() {
    let vdso = Arc::new(Binary::vdso().unwrap());
    let headers = headers::Headers::read(vdso.file()).unwrap();
    let offsets: Vec<u64> = headers.section(".text").unwrap().offsets.clone().collect();
    let names = Symbolizer::default().name_file(&vdso, &offsets);
    let names = Vec::from_iter(names.into_iter().map(|names| names.symbols));
    assert!(names.iter().all(|symbols| symbols.len() == 1));
    // More than the jump that is all the exported symbol covers on some kernels.
    assert!(names.iter().filter(|symbols| symbols[0].name.ends_with("_clock_gettime")).count() > 16);
}

#[test]
fn go_without_symbols() {
    let folder = go_program();
    let (binary, start) = (folder.binary("app"), folder.offset("main.outer"));
    let names = Symbolizer::default().name_file(&binary, &(start..start + 32).collect::<Vec<_>>());
    let inlined = names.iter().map(|names| &names.symbols).find(|symbols| symbols.len() == 2).expect("an inlined call");
    assert_eq!(spell(inlined), "main.outer:5 main.inner:3");
    assert!(inlined[1].file.as_ref().unwrap().ends_with("/app.go"));
    assert_eq!(find_function(&binary, "main.outer").unwrap()[0].0, start);
}

#[test]
fn one_file_is_read_once_and_forgotten_with_its_last_holder() {
    let folder = Folder::with_app("");
    let (mut symbolizer, offset) = (Symbolizer::default(), folder.offset("hidden"));
    let holders = [folder.binary("app"), folder.binary("app")];
    assert_eq!(name(&mut symbolizer, &holders[0], offset), "hidden");
    fs::write(folder.path("app"), "gone").unwrap();
    assert_eq!(name(&mut symbolizer, &holders[1], offset + 1), "hidden");
    assert_eq!((symbolizer.take_notes(), symbolizer.files.count()), (vec![], 1));
    drop(holders);
    assert_eq!((symbolizer.take_notes(), symbolizer.files.count()), (vec![], 0));
}
