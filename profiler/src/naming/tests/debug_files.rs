//! Names from files beside the binary, from servers, and after the fact.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::mpsc;

use super::*;
use crate::binaries::debug_files::by_build_id;
use crate::binaries::debuginfod::Debuginfod;
use crate::profile::{Frame, Place, Profile, Stack};

/// With a stripped `app`, and its debug file in `split`.
fn split(flags: &str) -> Folder {
    let folder = Folder::with_app(&format!("-g {flags}"));
    folder.sh("objcopy --only-keep-debug app split && strip app");
    folder
}

fn build_id(folder: &Folder) -> String {
    folder.binary("app").module.build_id.clone().unwrap()
}

#[test]
fn a_debug_link_by_build_id_or_checksum() {
    for flags in ["-Wl,--build-id", "-Wl,--build-id=none"] {
        let folder = split(flags);
        folder.sh("objcopy --add-gnu-debuglink=split app; mkdir -p .debug usr/lib/debug");
        for step in ["true", "mv split .debug", "mv .debug/split usr/lib/debug"] {
            folder.sh(step);
            assert_eq!(folder.hidden(), with_lines(), "{flags}: {step}");
        }
        folder.sh(&format!("gcc -g -O0 {flags} app.c -o usr/lib/debug/split"));
        assert_eq!(folder.hidden().0, "", "the debug file of another build was used");
    }
}

#[test]
fn a_build_id_folder_inside_comes_before_one_outside() {
    let (folder, host) = (split("-Wl,--build-id"), Folder::new());
    let indexed = by_build_id(Path::new(""), &build_id(&folder)).display().to_string();
    folder.sh("objcopy --strip-debug --redefine-sym hidden=outside split renamed");
    host.write(&indexed, fs::read(folder.path("renamed")).unwrap());
    let look = || {
        let mut symbolizer = Symbolizer::default();
        symbolizer.files.finder.directories = vec![host.path("")];
        name(&mut symbolizer, &folder.binary("app"), folder.offset("hidden"))
    };
    assert_eq!(look(), "outside");
    for packing in ["zlib", "zstd"] {
        folder.sh(&format!("objcopy --compress-debug-sections={packing} split packed"));
        folder.write(&format!("usr/lib/debug/{indexed}"), fs::read(folder.path("packed")).unwrap());
        assert_eq!(look(), with_lines().0);
    }
}

#[test]
fn mini_debug_info() {
    let folder = split("");
    folder.sh("objcopy -S -K hidden split mini; xz mini; objcopy --add-section .gnu_debugdata=mini.xz app");
    assert_eq!(folder.hidden(), ("hidden".into(), vec![]));
}

#[test]
fn what_dwz_moved_to_a_shared_file() {
    for link in ["/shared", "shared"] {
        assert_eq!(Folder::with_dwz("shared", link).hidden(), with_lines(), "{link}");
    }
}

#[test]
fn an_inlined_function_that_dwz_moved_whole() {
    for standard in ["", "-5"] {
        let folder = Folder::new();
        folder.write("inner.h", PROGRAM.lines().take(2).collect::<Vec<_>>().join("\n"));
        folder.sh(&format!(
            r#"sed -i '1s/.*/#include "inner.h"/; 2s/.*//' app.c; sed s/shown/other/g app.c > twin.c
               for name in app twin; do gcc -O1 -g -fcf-protection=none $name.c -o $name; done
               cp app full; dwz {standard} -m shared -M /shared app twin"#
        ));
        assert_eq!(folder.hidden(), with_lines(), "{standard}");
    }
}

#[test]
fn split_dwarf_where_the_compiler_left_it_or_beside_the_binary() {
    for version in [4, 5] {
        let folder = Folder::with_app(&format!("-gdwarf-{version} -gsplit-dwarf -fdebug-prefix-map=$PWD=/build"));
        assert_eq!(folder.hidden(), with_lines(), "{version}");
        folder.sh("mkdir build; mv *.dwo build");
        assert_eq!(folder.hidden(), with_lines(), "{version}");
        folder.sh(&format!(
            "sed s/inner/stale/g app.c > build/app.c; cd build; gcc -O1 -gdwarf-{version} -gsplit-dwarf app.c -o app"
        ));
        assert_eq!(folder.hidden().0, "hidden:2", "the file of another build was used");
    }
}

#[test]
fn a_dwarf_package() {
    let folder = Folder::with_app("-gdwarf-4 -gsplit-dwarf");
    folder.sh("dwp -o app.dwp *.dwo; rm *.dwo");
    assert_eq!(folder.hidden(), with_lines());
}

#[test]
fn names_a_saved_profile_from_a_debug_file_alone() {
    let separate = "-fuse-ld=lld -Wl,-z,separate-code";
    for flags in ["", "-no-pie", "-static", "-fuse-ld=lld", "-fuse-ld=lld -no-pie", separate, "-fuse-ld=gold"] {
        let folder = split(&format!("-Wl,--build-id {flags}"));
        folder.sh("mkdir -p store/deep; cp app store/stripped; mv split store/deep/any-name");
        let place = Place::File { module: folder.binary("app").module.clone(), offset: folder.offset("hidden") };
        let unnamed = Frame::new(place, vec![]);
        let named = Frame {
            symbols: Symbolizer::default()
                .name_file(&folder.binary("full"), &[folder.offset("hidden")])
                .remove(0)
                .symbols,
            ..unnamed.clone()
        };
        let mut profile = Profile::default();
        for frame in [unnamed, named] {
            let frames = [profile.intern(frame)].into();
            profile
                .sums_mut(Stack { cgroup: "/".into(), pid: 1, tid: 0, comm: "app".into(), frames, weight_page: None })
                .samples = 2;
        }
        name_later(&mut profile, &[folder.path("store")], Detail::Name);
        assert_eq!((spell(&profile.frames[0].symbols), profile.notes), with_lines(), "{flags}");
        assert_eq!(profile.stacks.values().map(|sums| sums.samples).collect::<Vec<_>>(), [4], "equal rows must merge");
    }
}

/// The URL of a server that gives every request one answer, and the request lines that it has seen.
fn server(status: u16, body: Vec<u8>) -> (String, mpsc::Receiver<String>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (url, (seen, requests)) = (format!("http://{}/", listener.local_addr().unwrap()), mpsc::channel());
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let head: Vec<_> =
                BufReader::new(&stream).lines().map_while(Result::ok).take_while(|it| !it.is_empty()).collect();
            seen.send(head[0].clone()).unwrap();
            let head = format!("HTTP/1.1 {status} X\r\nContent-Length: {}\r\nConnection: close\r\n\r\n", body.len());
            stream.write_all(&[head.as_bytes(), &body].concat()).unwrap();
        }
    });
    (url, requests)
}

#[test]
fn debuginfod_tries_each_server_and_keeps_the_file() {
    let folder = split("-Wl,--build-id");
    let other = fs::read(Folder::with_app("-g -O0").path("app")).unwrap();
    let servers = [
        server(404, vec![]),
        server(500, vec![]),
        server(200, other),
        server(200, fs::read(folder.path("split")).unwrap()),
    ];
    let urls = servers.each_ref().map(|(url, _)| url.as_str()).join("  ");
    for expected_notes in [&["answered 500", "another build id"][..], &[]] {
        let mut symbolizer = Symbolizer::default();
        symbolizer.files.finder.servers = Debuginfod::new(&urls, folder.path("cache"));
        assert_eq!(name(&mut symbolizer, &folder.binary("app"), folder.offset("hidden")), with_lines().0);
        let notes = symbolizer.take_notes();
        assert!(
            notes.len() == expected_notes.len() && notes.iter().zip(expected_notes).all(|(a, b)| a.contains(b)),
            "{notes:?}"
        );
    }
    for (_, requests) in servers {
        assert_eq!(
            requests.try_iter().collect::<Vec<_>>(),
            [format!("GET /buildid/{}/debuginfo HTTP/1.1", build_id(&folder))]
        );
    }
}
