//! The builds of Python and Java that `cargo xtask test` has installed, and playing a scene of the workloads on each.

use std::env;
use std::path::PathBuf;
use std::process::Command;

use crate::{Gated, Live, Profile, Stack, in_guest, workload, workload_folder};

/// A variable that `cargo xtask test` sets.
#[track_caller]
pub fn installed(variable: &str) -> PathBuf {
    env::var_os(variable).unwrap_or_else(|| panic!("{variable} is not set; use `cargo xtask test`")).into()
}

#[derive(Clone, Debug)]
pub struct Runtime {
    /// `python` or `java`.
    pub kind: &'static str,
    pub program: PathBuf,
    pub flags: Vec<&'static str>,
}

/// Each build of `kind`, beginning with Debian's. It is printed when its turn comes, for the log of a failure.
pub fn each(kind: &'static str) -> impl Iterator<Item = Runtime> {
    let programs: Vec<_> = env::split_paths(&installed(&format!("PROFILER_{}S", kind.to_uppercase()))).collect();
    let builds = programs.into_iter().map(move |program| Runtime { kind, program, flags: Vec::new() });
    builds.inspect(|runtime| eprintln!("with {}", runtime.program.display()))
}

pub fn each_of_both() -> impl Iterator<Item = Runtime> {
    each("python").chain(each("java"))
}

pub fn debians(kind: &'static str) -> Runtime {
    each(kind).next().expect("Debian's build")
}

impl Runtime {
    pub fn is_python(&self) -> bool {
        self.kind == "python"
    }

    pub fn with(&self, flags: &[&'static str]) -> Self {
        eprintln!("with {flags:?}");
        Self { flags: flags.into(), ..self.clone() }
    }

    /// The words of a command that plays `scene`.
    pub fn words(&self, scene: &str, seconds: f64) -> Vec<String> {
        let (start, library) = match self.is_python() {
            true => (vec!["-B".into(), workload("python/scenes.py")], "spoil"),
            false => (vec!["-cp".into(), workload_folder("java"), "com.shop.Scenes".into()], "java_native"),
        };
        let program =
            [self.program.display().to_string()].into_iter().chain(self.flags.iter().map(|&flag| flag.into()));
        program.chain(start).chain([scene.into(), seconds.to_string(), workload(library)]).collect()
    }

    /// Starts `scene`, which waits at its first gate. On an emulated CPU it is given more time.
    #[track_caller]
    pub fn start(&self, scene: &str, seconds: f64) -> Gated {
        let words = self.words(scene, if in_guest() { 5.0 * seconds } else { seconds });
        Gated::start(Command::new(&words[0]).args(&words[1..]))
    }

    /// Captures `scene` with these arguments, from when the runtime has started until the scene ends.
    #[track_caller]
    pub fn capture(&self, scene: &str, seconds: f64, args: &[&str]) -> Profile {
        let mut process = self.start(scene, seconds);
        let live = Live::start([args, &["-p", &process.pid()]].concat());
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
        match (self.is_python(), function) {
            (true, "Cart.spin") => "spin (shop/cart.py)".into(),
            (true, _) if function.starts_with("Cart.") => format!("{function} (shop/cart.py)"),
            (true, _) => format!("{function} (python/scenes.py)"),
            (false, _) if function.starts_with("Cart.") => format!("com.shop.{function}"),
            (false, _) => format!("com.shop.Scenes.{function}"),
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

    /// Its Python and Java frames.
    pub fn managed(&self) -> Vec<&'a str> {
        self.with_kinds().filter(|(_, kind)| ["python", "java"].contains(kind)).map(|(name, _)| name).collect()
    }

    /// Whether it reaches its root, has Python or Java frames, and has a name for each frame that is not in a file.
    pub fn is_whole_and_named(&self) -> bool {
        !self.has("[truncated]") && !self.has("[unknown]") && !self.managed().is_empty()
    }

    /// Whether it is of the thread that plays a scene. A JVM's other threads have names of their own.
    pub fn is_main_thread(&self) -> bool {
        self.comm == "java" || self.comm.starts_with("python")
    }
}

impl Profile {
    /// The samples in the stacks that `chosen` accepts.
    pub fn count(&self, chosen: impl Fn(&Stack) -> bool) -> u64 {
        self.stacks().filter(chosen).map(|stack| stack.samples).sum()
    }
}
