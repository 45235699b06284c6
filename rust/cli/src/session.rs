//! What every command shares: signal handling, the progress bar, the output and the exit status.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use dcpfast_core::engine::Context;
use dcpfast_core::{Error, ErrorKind, Result};
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use serde_json::json;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

use crate::args::Common;
use crate::reports::Report;
use crate::text::escaped;

pub const FINE: u8 = 0;
const DAMAGED_OR_DIFFERENT: u8 = 1;
pub const COULD_NOT_RUN: u8 = 2;
/// After a signal, the status is this plus the signal's number, as in a shell.
const SIGNALLED: u8 = 128;

const BAR: &str = "{wide_bar} {bytes} of {total_bytes}, {bytes_per_sec}, {eta} left";

pub struct Session {
    pub context: Context,
    json: bool,
    /// The bar is drawn only if standard error is a terminal.
    bar: ProgressBar,
    signal: Arc<AtomicUsize>,
}

impl Session {
    pub fn start(common: &Common) -> Self {
        let (signal, stopping) = (Arc::<AtomicUsize>::default(), Arc::<AtomicBool>::default());
        // The first signal lets the operation remove what it wrote, and a second ends the process
        // at once. If a handler cannot be installed, the first signal ends it, which is also safe.
        for number in [SIGINT, SIGTERM] {
            let _ = flag::register_conditional_default(number, stopping.clone())
                .and_then(|_| flag::register_usize(number, signal.clone(), number as usize))
                .and_then(|_| flag::register(number, stopping.clone()));
        }
        let context = Context {
            should_stop: Arc::new(move || stopping.load(Relaxed)),
            ..Context::local(1).with_threads(common.threads.map(usize::from))
        };
        let style =
            ProgressStyle::with_template(BAR).unwrap_or_else(|_| ProgressStyle::default_bar());
        let bar =
            ProgressBar::with_draw_target(None, ProgressDrawTarget::stderr()).with_style(style);
        Self { context, json: common.json, bar, signal }
    }

    pub fn advance(&self, done: u64, total: u64) {
        self.bar.update(|state| {
            state.set_len(total);
            state.set_pos(done);
        });
    }

    /// Prints the outcome, and returns the exit status.
    pub fn finish(&self, outcome: Result<impl Report>) -> u8 {
        if self.bar.length().is_some() {
            self.bar.finish_and_clear();
        }
        let report = match outcome {
            Ok(report) => report,
            Err(error) => return self.fail(&error),
        };
        report.warnings().iter().for_each(|warning| complain("warning", warning));
        let text = match self.json {
            true => serde_json::to_string(&report).unwrap_or_default(),
            false => report.lines().iter().map(|line| escaped(line)).collect::<Vec<_>>().join("\n"),
        };
        emit((text + "\n").as_bytes(), if report.is_fine() { FINE } else { DAMAGED_OR_DIFFERENT })
    }

    fn fail(&self, error: &Error) -> u8 {
        let (kind, status) = match error.kind() {
            ErrorKind::Corrupt => ("corrupt", DAMAGED_OR_DIFFERENT),
            ErrorKind::Incomplete => ("incomplete", DAMAGED_OR_DIFFERENT),
            ErrorKind::Io => ("io", COULD_NOT_RUN),
            ErrorKind::Exists => ("exists", COULD_NOT_RUN),
            ErrorKind::Unsupported => ("unsupported", COULD_NOT_RUN),
            ErrorKind::Invalid => ("invalid", COULD_NOT_RUN),
            ErrorKind::Interrupted => ("interrupted", SIGNALLED + self.signal.load(Relaxed) as u8),
        };
        let message = error.to_string();
        complain("error", &message);
        if !self.json {
            return status;
        }
        let path = Some(error.path().display().to_string()).filter(|path| !path.is_empty());
        let error = json!({"kind": kind, "message": message, "path": path, "key": error.key()});
        emit(format!("{}\n", json!({"error": error})).as_bytes(), status)
    }
}

/// Prints to standard error. A failure is ignored, since there is nowhere left to report it.
fn complain(level: &str, message: &str) {
    let lines: Vec<_> = message.split('\n').map(escaped).collect();
    let _ = writeln!(io::stderr(), "{level}: {}", lines.join("\n"));
}

/// Prints to standard output, and returns `status` unless that fails. A closed pipe, as after
/// `head`, is not a failure.
pub fn emit(output: &[u8], status: u8) -> u8 {
    match io::stdout().write_all(output).and_then(|()| io::stdout().flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            complain("error", &format!("cannot write the report: {error}"));
            COULD_NOT_RUN
        }
        _ => status,
    }
}
