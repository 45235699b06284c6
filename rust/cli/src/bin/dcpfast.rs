use std::process::ExitCode;

use dcpfast_cli::{Program, run};

fn main() -> ExitCode {
    run(Program::Dcpfast, std::env::args_os()).into()
}
