//! The `sampler` command.

fn main() -> std::process::ExitCode {
    sampler::command_line()
}
