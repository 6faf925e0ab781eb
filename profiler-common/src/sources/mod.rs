//! The layouts that belong to one source, and the kinds of program whose run time the agent accounts for separately.

pub mod block;
pub mod lock;
pub mod memory;
pub mod wall;

/// One run in this many times itself. A prime, so that it does not fall in step with a workload.
pub const TIMED_EVERY: u64 = 31;

macro_rules! costs {
    ($($variant:ident = $name:literal,)*) => {
        #[repr(u32)]
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Cost {
            $($variant,)*
        }

        impl Cost {
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// Its name in metrics and notes.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }
        }
    };
}

costs! {
    Overflow = "sampling",
    Tracepoint = "tracepoints",
    Scheduler = "scheduler",
    Syscall = "syscall",
    Block = "block",
    Function = "fn",
    Wall = "wall",
    Lock = "lock",
    Memory = "memory",
    Pages = "pages",
}
