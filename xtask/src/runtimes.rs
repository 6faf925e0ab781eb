//! The interpreters, virtual machines and services that the tests of runtimes run. All are kept in the cache.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::arch::Arch;
use crate::process::Checked;
use crate::vm::{Image, debian};
use crate::{files, tools};

/// Debian's builds. Its Python is stripped and has no shared library.
const DEBIAN_PYTHON: &str = "/usr/bin/python3.11";
const DEBIAN_RUBY: &str = "/usr/bin/ruby3.1";
const DEBIAN_PHP: &str = "/usr/bin/php8.2";
const DEBIAN_NODE: &str = "/usr/bin/node";

fn debian_java(arch: Arch) -> String {
    format!("/usr/lib/jvm/java-17-openjdk-{}/bin/java", arch.debian())
}

/// conda-forge's builds: first those for every run, and then those that `--wide` adds.
const PYTHONS: [&[&str]; 2] = [
    &["python=3.9", "python-freethreading=3.14"],
    &["python=3.10", "python=3.11", "python=3.12", "python=3.13", "python-freethreading=3.13", "python=3.14"],
];
const JAVAS: [&[&str]; 2] =
    [&["openjdk=25"], &["openjdk=11", "openjdk=20", "openjdk=21", "openjdk=22", "openjdk=23", "openjdk=24"]];
const RUBIES: [&[&str]; 2] = [&["ruby=4.0"], &["ruby=3.1", "ruby=3.2", "ruby=3.3", "ruby=3.4"]];
const PHPS: [&[&str]; 2] = [&["php=8.5"], &["php=8.1"]];
const NODES: [&[&str]; 2] = [&["nodejs=24"], &["nodejs=18", "nodejs=20", "nodejs=22"]];

const DJANGO_PACKAGES: [&str; 4] = ["django==5.2.20", "gunicorn==27.0.1", "numpy==2.4.6", "py-spy==0.4.4"];
const ASYNC_PROFILER: &str = "tools.profiler:async-profiler:4.2";

/// Installs what is missing, and gives the variables that tell the tests where it all is.
pub fn on_host(is_wide: bool) -> Result<Vec<(&'static str, OsString)>> {
    let list = |debians: String, packages: [&[&str]; 2], program| {
        let chosen = packages[..1 + usize::from(is_wide)].concat();
        let others = chosen.iter().map(|package| tools::conda_program(package, program));
        anyhow::Ok(env::join_paths([Ok(debians.into())].into_iter().chain(others).collect::<Result<Vec<_>>>()?)?)
    };
    Ok(vec![
        ("PROFILER_PYTHONS", list(DEBIAN_PYTHON.into(), PYTHONS, "python")?),
        ("PROFILER_JAVAS", list(debian_java(Arch::HOST), JAVAS, "java")?),
        ("PROFILER_RUBYS", list(DEBIAN_RUBY.into(), RUBIES, "ruby")?),
        ("PROFILER_PHPS", list(DEBIAN_PHP.into(), PHPS, "php")?),
        ("PROFILER_NODES", list(DEBIAN_NODE.into(), NODES, "node")?),
        ("PROFILER_NODE_MODULES", tools::node_modules().into()),
        ("PROFILER_UNKNOWN_NODE", tools::conda_program("nodejs=16", "node")?.into()),
        ("PROFILER_UNKNOWN_RUBY", tools::conda_program("ruby=2.7", "ruby")?.into()),
        ("PROFILER_UNKNOWN_PHP", tools::conda_program("php=8.0", "php")?.into()),
        ("PROFILER_UNKNOWN_PYTHON", tools::conda_program("python=3.8", "python")?.into()),
        ("PROFILER_UNKNOWN_JAVA", tools::conda_program("openjdk=8", "java")?.into()),
        ("PROFILER_DJANGO", django()?.into()),
        ("PROFILER_SPRING", spring()?.into()),
    ])
}

/// The virtual environment of the Django site.
fn django() -> Result<PathBuf> {
    Ok(tools::python_programs("django", &DJANGO_PACKAGES)?.join(".."))
}

/// The folder with the Spring Boot service, built as `service.jar`, and with async-profiler's library.
fn spring() -> Result<PathBuf> {
    let (sources, project) = (files::checkout().join("tests/workloads/spring"), files::cache().join("spring"));
    let _lock = files::lock_cache()?;
    let (built, mut has_changed) = (project.join("target"), false);
    for file in files::below(&sources)? {
        has_changed |= files::update(&project.join(file.strip_prefix(&sources)?), files::read(&file)?)?;
    }
    if has_changed || !built.join("linux-x64").exists() {
        eprintln!("building the Spring Boot service with Maven in {}", project.display());
        files::clear_dir(&built)?;
        let mut maven = Command::new("mvn");
        maven.current_dir(&project).args(["--quiet", "--batch-mode", "package", "dependency:unpack"]);
        maven.arg(format!("-Dartifact={ASYNC_PROFILER}")).arg("-DoutputDirectory=target").run()?;
    }
    Ok(built)
}

/// Puts Debian's builds in a guest, and gives the lines of shell that tell the tests.
pub fn add_to_guest(image: &Image, arch: Arch) -> Result<String> {
    let python_and_java = "libc6 libexpat1 libffi8 libgcc-s1 libpython3.11-minimal libpython3.11-stdlib libssl3 libstdc++6 \
                           openjdk-17-jre-headless python3.11-minimal zlib1g";
    let ruby_and_php = "libargon2-1 libcrypt1 libgmp10 libicu72 liblzma5 libpcre2-8-0 libruby3.1 libsodium23 libxml2 \
                        php8.2-cli php8.2-opcache ruby3.1 tzdata";
    let node =
        "libbrotli1 libc-ares2 libnghttp2-14 libnode108 libuv1 node-acorn node-cjs-module-lexer node-undici nodejs";
    for (name, packages) in [("runtimes", python_and_java), ("ruby-and-php", ruby_and_php), ("node", node)] {
        let packages = Vec::from_iter(packages.split(' ').map(String::from));
        image.add_tree(&debian::unpacked(&format!("{name}-{}", arch.name()), arch, &packages)?, "/")?;
    }
    let java = debian_java(arch);
    Ok(format!(
        "export PROFILER_PYTHONS={DEBIAN_PYTHON} PROFILER_JAVAS={java} PROFILER_RUBYS={DEBIAN_RUBY} PROFILER_PHPS={DEBIAN_PHP} \
         PROFILER_NODES={DEBIAN_NODE}\n"
    ))
}

/// The same, with what the benchmark's host of real services needs.
pub fn add_services_to_guest(image: &Image, arch: Arch) -> Result<String> {
    let packages = "libatomic1 libcap2 libgcrypt20 libgpg-error0 libjemalloc2 libluajit-5.1-2 libluajit-5.1-common liblz4-1 liblzf1 \
                    libseccomp2 libsqlite3-0 libsystemd0 libzstd1 python3-minimal redis-server redis-tools runc wrk";
    let packages = Vec::from_iter(packages.split(' ').map(String::from));
    image.add_tree(&debian::unpacked(&format!("services-{}", arch.name()), arch, &packages)?, "/")?;
    image.add_tree(&django()?, "/opt/django")?;
    image.add_tree(&tools::node_modules(), "/opt/node_modules")?;
    image.add_as(&spring()?.join("service.jar"), Path::new("/opt/spring/service.jar"))?;
    Ok(add_to_guest(image, arch)?
        + "export PATH=$PATH:/usr/sbin PROFILER_DJANGO=/opt/django PROFILER_NODE_MODULES=/opt/node_modules PROFILER_SPRING=/opt/spring\n")
}
