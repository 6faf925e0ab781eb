//! The `profiler` binary.

fn main() -> std::process::ExitCode {
    profiler::main()
}
