//! The direction in which data moves through this crate, as a test: no module imports one of a later stage.

use std::path::{Path, PathBuf};

use regex::Regex;

/// Every module of the crate, earliest first. The modules of one stage may import each other.
const STAGES: [&[&str]; 15] = [
    &[
        "clock_time",
        "denial",
        "descriptors",
        "event_loop",
        "heap",
        "http",
        "proportion",
        "sync",
        "text",
        "units",
        "usage",
    ],
    // The model is plain data and questions about it. Capture fills in its figures, and naming its stacks.
    &["profile"],
    &["scope"],
    &["event"],
    &["perf"],
    &["bpf"],
    &["binaries"],
    &["runtimes"],
    &["sources"],
    &["capture"],
    &["naming"],
    &["formats", "views"],
    &["history"],
    &["agent"],
    &["cli"],
];

fn stage_of(module: &str) -> usize {
    let stage = STAGES.iter().position(|modules| modules.contains(&module));
    stage.unwrap_or_else(|| panic!("add the module `{module}` to STAGES"))
}

/// The Rust files at or below `path`, without those that hold only tests.
fn source_files(path: &Path) -> Vec<PathBuf> {
    match path.read_dir() {
        _ if path.file_stem().is_some_and(|stem| stem == "tests") => Vec::new(),
        Ok(entries) => entries.flat_map(|entry| source_files(&entry.unwrap().path())).collect(),
        Err(_) => Vec::from_iter(path.extension().is_some_and(|extension| extension == "rs").then(|| path.into())),
    }
}

/// The crate's modules that `source` refers to. `depth` is how many times `super` leads from it to the crate's root.
fn imports(source: &str, depth: usize) -> Vec<String> {
    let from_root = Regex::new(&format!(r"\b(?:crate::|(?:super::){{{depth}}})(\w+|\{{[^;]*\}})")).unwrap();
    let (nested, name) = (Regex::new(r"::(\{[^}]*\}|\w+)").unwrap(), Regex::new(r"\w+").unwrap());
    let code = source.split("#[cfg(test)]\nmod tests {").next().unwrap_or_default();
    let lists = from_root.captures_iter(code).map(|found| nested.replace_all(&found[1], "").into_owned());
    lists.flat_map(|list| name.find_iter(&list).map(|name| name.as_str().to_owned()).collect::<Vec<_>>()).collect()
}

#[test]
fn every_way_to_write_an_import_is_seen() {
    let source = "use crate::{cli::{a, b}, agent::c}; use super::own; super::super::views::d(); crate::naming::e();";
    assert_eq!(imports(source, 2), ["cli", "agent", "views", "naming"]);
}

#[test]
fn no_stage_imports_a_later_one() {
    let (root, mut checked) = (Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), 0);
    for file in source_files(&root) {
        let path = file.strip_prefix(&root).unwrap().with_extension("");
        let modules: Vec<_> = path.iter().map(|name| name.to_str().unwrap()).filter(|&name| name != "mod").collect();
        if ["lib", "main", "stages"].contains(&modules[0]) {
            continue;
        }
        // Only tests use `seeded`.
        let imports = imports(&std::fs::read_to_string(&file).unwrap(), modules.len());
        for import in imports.iter().filter(|&import| import != "seeded") {
            assert!(stage_of(import) <= stage_of(modules[0]), "{} imports `{import}`, a later stage", path.display());
            checked += 1;
        }
    }
    assert!(checked > 100);
}
