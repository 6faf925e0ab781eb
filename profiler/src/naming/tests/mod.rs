//! Tests of the whole module, worker included, on small programs that are compiled for them.

mod debug_files;
mod exits;
mod fuzz;
mod generated;
mod hostile;
mod probes;
mod tables;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use super::*;
use crate::binaries::{find_function, headers};
use crate::profile::Symbol;
use crate::scope::Root;

/// `hidden` follows an exported function, and begins with code that was inlined from line 2.
const PROGRAM: &str = r#"volatile int sink; int puts(const char *);
static inline __attribute__((always_inline)) void inner(void) { sink = 7; }
int shown(int x) { return x * sink; }
static __attribute__((noipa)) void hidden(void) { inner(); }
int main(void) { hidden(); return puts("") + shown(2); }
"#;

/// A directory that serves as a container's root.
struct Folder(TempDir);

impl Folder {
    /// With `PROGRAM` in `app.c`.
    fn new() -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        folder.write("app.c", PROGRAM);
        folder
    }

    /// With `app` built from it, and a copy of that in `full`.
    fn with_app(flags: &str) -> Self {
        let folder = Self::new();
        folder.sh(&format!("gcc -O1 -fcf-protection=none -fno-toplevel-reorder app.c -o app {flags} && cp app full"));
        folder
    }

    /// With an `app` whose DWARF has the name `inner` only in the file `shared`, which it knows as `link`.
    fn with_dwz(shared: &str, link: &str) -> Self {
        let folder = Self::with_app("-g");
        folder.write("twin.c", "int inner, hidden, shown; int main(void) { return 0; }");
        folder.sh(&format!("gcc -g twin.c -o twin; dwz -m {shared} -M {link} app twin"));
        folder
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
    }

    #[track_caller]
    fn sh(&self, script: &str) -> String {
        let output = Command::new("sh").args(["-ec", script]).current_dir(&self.0).output().unwrap();
        assert!(output.status.success(), "{script}\n{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8_lossy(&output.stdout).into_owned()
    }

    fn root(&self) -> Arc<Root> {
        Arc::new(Root::at(self.0.path()).unwrap())
    }

    fn binary(&self, name: &str) -> Arc<Binary> {
        let root = self.root();
        Arc::new(Binary::new(root.open(Path::new(name)).unwrap(), format!("/{name}"), Some(root)))
    }

    /// The labels that `objdump` puts in the code of a file, each with its file offset.
    fn labels(&self, objdump: &str, file: &str) -> Vec<(String, u64)> {
        let label = |line: &str| {
            let (name, offset) = line.split_once(" <")?.1.strip_suffix("):")?.split_once("> (File Offset: 0x")?;
            Some((name.to_owned(), u64::from_str_radix(offset, 16).ok()?))
        };
        self.sh(&format!("{objdump} -dF {file} | grep '):$'")).lines().filter_map(label).collect()
    }

    #[track_caller]
    fn offset(&self, function: &str) -> u64 {
        self.labels("objdump", "full").into_iter().find(|(name, _)| name == function).expect(function).1
    }

    /// What a new symbolizer calls the start of `hidden` in `app`, and its notes.
    fn hidden(&self) -> (String, Vec<String>) {
        let mut symbolizer = Symbolizer::default();
        (name(&mut symbolizer, &self.binary("app"), self.offset("hidden")), symbolizer.take_notes())
    }
}

/// The functions at an offset as `outer:LINE inner:LINE`.
fn name(symbolizer: &mut Symbolizer, binary: &Arc<Binary>, offset: u64) -> String {
    spell(&symbolizer.name_file(binary, &[offset])[0].symbols)
}

fn spell(symbols: &[Symbol]) -> String {
    let spell = |symbol: &Symbol| symbol.line.map_or(symbol.name.to_string(), |line| format!("{}:{line}", symbol.name));
    symbols.iter().map(spell).collect::<Vec<_>>().join(" ")
}

/// What [`Folder::hidden`] gives where there is DWARF.
fn with_lines() -> (String, Vec<String>) {
    ("hidden:4 inner:2".into(), vec![])
}

/// A stripped Go program `app`, in which `main.outer` begins with code that was inlined from line 3.
fn go_program() -> Folder {
    let folder = Folder::new();
    let source = "package main\nvar sink int\nfunc inner() { sink = sink*sink + 7 }\n//go:noinline\nfunc outer() { inner() }\n\
                  func main() { outer() }\n";
    folder.write("app.go", source);
    folder.sh("CGO_ENABLED=0 GOTOOLCHAIN=local go build -o full app.go && strip -o app full");
    folder
}
