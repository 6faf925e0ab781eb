//! The builds of the runtimes that `cargo xtask test` has installed, and playing a scene of the workloads on each.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, io, ptr};

use crate::{Gated, Live, Profile, Run, Stack, in_guest, workload, workload_folder};

/// A variable that `cargo xtask test` sets.
#[track_caller]
pub fn installed(variable: &str) -> PathBuf {
    env::var_os(variable).unwrap_or_else(|| panic!("{variable} is not set; use `cargo xtask test`")).into()
}

pub const KINDS: [&str; 5] = ["python", "java", "ruby", "php", "node"];

#[derive(Clone, Debug)]
pub struct Runtime {
    /// As `--runtimes` takes it.
    pub kind: &'static str,
    pub program: PathBuf,
    pub flags: Vec<&'static str>,
}

/// Each build of `kind`, beginning with Debian's. It is printed when its turn comes, for the log of a failure.
pub fn each(kind: &'static str) -> impl Iterator<Item = Runtime> {
    let programs: Vec<_> = env::split_paths(&installed(&format!("PROFILER_{}S", kind.to_uppercase()))).collect();
    let builds = programs.into_iter().map(move |program| Runtime { kind, program, flags: Vec::new() });
    builds.inspect(|runtime| {
        eprintln!("with {}", runtime.program.display());
        if runtime.is_java() {
            lock_class_archives(&runtime.program);
        }
    })
}

/// The shared class archives of a JVM. Which of them it uses depends on its flags, such as those for its collector.
pub fn class_archives(java: &Path) -> Vec<PathBuf> {
    let files = fs::read_dir(fs::canonicalize(java).unwrap().with_file_name("../lib/server")).into_iter().flatten();
    files.map(|file| file.unwrap().path()).filter(|path| path.extension() == Some("jsa".as_ref())).collect()
}

/// Keeps a JVM's archives in memory until the suite ends. A machine that reclaims memory ahead of need drops their pages at
/// any time, and stacks are truncated until the profiler has brought those back.
fn lock_class_archives(java: &Path) {
    class_archives(java).iter().for_each(|archive| lock_in_memory(&File::open(archive).unwrap()));
}

fn lock_in_memory(file: &File) {
    let (len, flags) = (file.metadata().unwrap().len() as usize, libc::MAP_SHARED | libc::MAP_LOCKED);
    // SAFETY: the mapping is new, and nothing reads it.
    let start = unsafe { libc::mmap(ptr::null_mut(), len, libc::PROT_READ, flags, file.as_raw_fd(), 0) };
    assert_ne!(start, libc::MAP_FAILED, "{}", io::Error::last_os_error());
}

pub fn each_of_all() -> impl Iterator<Item = Runtime> {
    KINDS.into_iter().flat_map(each)
}

pub fn debians(kind: &'static str) -> Runtime {
    each(kind).next().expect("Debian's build")
}

impl Runtime {
    pub fn is_java(&self) -> bool {
        self.kind == "java"
    }

    /// The one of these that is for this runtime, in the order of [`KINDS`].
    pub fn choose<T: Copy>(&self, choices: [T; 5]) -> T {
        choices[KINDS.iter().position(|&kind| kind == self.kind).expect("a known kind")]
    }

    /// The first number that `--version` prints.
    pub fn major_version(&self) -> u32 {
        let said = Run::ok(Command::new(&self.program).arg("--version")).stdout;
        said.split(|it: char| !it.is_ascii_digit()).find_map(|it| it.parse().ok()).expect("a version")
    }

    /// Ruby or PHP with each way to compile that the build has.
    pub fn with_each_compiler(&self) -> Vec<Self> {
        if self.kind == "ruby" {
            let said = Run::of(Command::new(&self.program).args(["--disable-gems", "--yjit", "-v"])).stdout;
            let ways: &[&[_]] = if said.contains("+YJIT") { &[&["--yjit"]] } else { &[] };
            return ways.iter().map(|flags| self.with(flags)).collect();
        }
        let mut flags =
            vec!["-dopcache.enable_cli=1", "-dopcache.jit_buffer_size=8M", "-dopcache.file_update_protection=0"];
        if !Run::ok(Command::new(&self.program).args(["-n", "-m"])).stdout.contains("OPcache") {
            flags.push("-dzend_extension=opcache");
        }
        ["-dopcache.jit=tracing", "-dopcache.jit=function"].map(|way| self.with(&[&flags[..], &[way]].concat())).into()
    }

    pub fn with(&self, flags: &[&'static str]) -> Self {
        eprintln!("with {flags:?}");
        Self { flags: flags.into(), ..self.clone() }
    }

    /// The words of a command that plays `scene`.
    pub fn words(&self, scene: &str, seconds: f64) -> Vec<String> {
        let (start, library) = match self.kind {
            "python" => (vec!["-B".into(), workload("python/scenes.py")], "spoil"),
            "java" => (vec!["-cp".into(), workload_folder("java"), "com.shop.Scenes".into()], "java_native"),
            "ruby" => (vec!["--disable-gems".into(), "-Ku".into(), workload("ruby/scenes.rb")], "spoil_callers"),
            "node" => (vec![workload("node/scenes.js")], "node_addon"),
            _ => (vec!["-n".into(), workload("php/scenes.php")], "spoil_callers"),
        };
        let program =
            [self.program.display().to_string()].into_iter().chain(self.flags.iter().map(|&flag| flag.into()));
        program.chain(start).chain([scene.into(), seconds.to_string(), workload(library)]).collect()
    }

    /// Starts `scene`, which waits at its first gate. On an emulated CPU it is given more time.
    #[track_caller]
    pub fn start(&self, scene: &str, seconds: f64) -> Gated {
        let words = self.words(scene, if in_guest() { 5.0 * seconds } else { seconds });
        let mut command = Command::new(&words[0]);
        if let [.., seconds, library] = &words[..]
            && scene == "corrupt"
            && library.ends_with("spoil_callers")
        {
            command.env("LD_PRELOAD", library).env("SPOIL_SECONDS", seconds);
        }
        Gated::start(command.args(&words[1..]))
    }

    /// Captures `scene` with these arguments, from when the runtime has started until the scene ends.
    #[track_caller]
    pub fn capture(&self, scene: &str, seconds: f64, args: &[&str]) -> Profile {
        let mut process = self.start(scene, seconds);
        let live = Live::start([args, &["-p", &process.pid()]].concat());
        live.wait_for_tables();
        process.work();
        let profile = live.stop();
        profile.assert_adds_up();
        profile
    }

    /// It gives about 2,000 samples for each of the `seconds`.
    #[track_caller]
    pub fn record(&self, scene: &str, seconds: f64) -> Profile {
        self.capture(scene, seconds, &["record", "-F", if in_guest() { "397" } else { "1999" }])
    }

    /// What outputs call a function of the workloads. Those of the cart begin with `Cart.`.
    pub fn name(&self, function: &str) -> String {
        match (self.kind, function.strip_prefix("Cart.")) {
            ("python", Some("spin")) => "spin (shop/cart.py)".into(),
            ("python", Some(_)) => format!("{function} (shop/cart.py)"),
            ("python", None) => format!("{function} (python/scenes.py)"),
            ("java", Some(_)) => format!("com.shop.{function}"),
            ("java", None) => format!("com.shop.Scenes.{function}"),
            ("ruby", Some("spin")) => "Cart.spin (shop/cart.rb)".into(),
            ("ruby", Some(method)) => format!("Cart#{method} (shop/cart.rb)"),
            ("ruby", None) => format!("Object#{function} (ruby/scenes.rb)"),
            ("node", Some(method)) => format!("{method} (shop/cart.js)"),
            ("node", None) => format!("{function} (node/scenes.js)"),
            (_, Some("spin")) => "Shop\\spin".into(),
            (_, Some(method)) => format!("Shop\\Cart::{method}"),
            (_, None) => function.into(),
        }
    }

    /// Whether the stack has these functions of the workloads in this order.
    pub fn passes(&self, stack: &Stack, functions: &[&str]) -> bool {
        let names: Vec<_> = functions.iter().map(|function| self.name(function)).collect();
        stack.passes(&Vec::from_iter(names.iter().map(String::as_str)))
    }
}

impl<'a> Stack<'a> {
    /// Each frame with its kind.
    pub fn with_kinds(&self) -> impl DoubleEndedIterator<Item = (&'a str, &'a str)> {
        let kinds = self.json["kinds"].as_array().expect("kinds");
        assert_eq!(kinds.len(), self.frames.len());
        self.frames.clone().into_iter().zip(kinds.iter().map(|kind| kind.as_str().expect("a kind")))
    }

    /// Its frames of any runtime.
    pub fn managed(&self) -> Vec<&'a str> {
        self.with_kinds().filter(|(_, kind)| KINDS.contains(kind)).map(|(name, _)| name).collect()
    }

    /// Whether it reaches its root, has frames of a runtime, and has a name for each frame that is not in a file.
    pub fn is_whole_and_named(&self) -> bool {
        !self.has("[truncated]") && !self.has("[unknown]") && !self.managed().is_empty()
    }

    /// Whether it is of the thread that plays a scene. A JVM's other threads have names of their own, and Node's lack the
    /// scene's.
    pub fn is_main_thread(&self) -> bool {
        KINDS.iter().any(|kind| self.comm.starts_with(kind)) && self.comm != "node"
    }
}

impl Profile {
    /// The samples in the stacks that `chosen` accepts.
    pub fn count(&self, chosen: impl Fn(&Stack) -> bool) -> u64 {
        self.stacks().filter(chosen).map(|stack| stack.samples).sum()
    }
}
