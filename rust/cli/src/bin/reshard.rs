use std::process::ExitCode;

use dcpfast_cli::{Program, run};

fn main() -> ExitCode {
    run(Program::Reshard, std::env::args_os()).into()
}
