//! Operations on whole checkpoints, with no torch: each reads a DCP folder, safetensors or a
//! `torch.save` file through the engine's pipelines, and returns a report that serialises as the
//! JSON that `docs/reference.md` describes.

mod arrays;
mod bands;
mod clean;
mod contents;
mod convert;
mod copy;
mod diff;
mod fingerprints;
mod finite;
mod inspect;
mod keys;
mod latest;
mod links;
mod ls;
mod optimizer;
mod output;
mod scan;
mod side_files;
mod source;
mod stage;
mod steps;
mod team;
#[cfg(test)]
mod tests;
mod values;
mod verify;

pub use crate::size::parse_size;
pub use clean::{CleanOptions, Cleaning, Leftover, clean, parse_age};
pub use contents::{Contents, TensorSummary};
pub use convert::{Conversion, DEFAULT_MAX_MEMORY, Options, average, convert, export};
pub use copy::{Copying, copy};
pub use diff::{Comparison, Difference, Reason, diff};
pub use finite::{Finiteness, NonFinite};
pub use inspect::{Inspection, inspect};
pub use keys::{Renaming, Rules, Selection, rename};
pub use latest::{Latest, latest};
pub use ls::{RunKind, RunListing, ls};
pub use output::LeftOut;
pub use source::{Format, Holder, Source, Stored, Weight, Wrappers};
pub use team::{Alone, Team};
pub use verify::{Damage, Verification, verify};

/// A callback that receives the bytes done and the total. It runs on the caller's thread.
pub type Progress<'a> = &'a dyn Fn(u64, u64);

/// Converts a path to text, lossily, since JSON cannot hold a path that is not UTF-8.
fn shown(path: &std::path::Path) -> String {
    path.display().to_string()
}

/// Makes the error for a mistake in the options, which names no file.
fn misuse(problem: impl std::fmt::Display) -> crate::Error {
    crate::Error::invalid(std::path::Path::new(""), problem)
}

/// The first few names, for a message.
fn some_of(names: &[impl AsRef<str>]) -> String {
    const SHOWN: usize = 3;
    let first: Vec<_> =
        names.iter().take(SHOWN).map(|name| format!("{:?}", name.as_ref())).collect();
    match names.len().saturating_sub(SHOWN) {
        0 => first.join(", "),
        more => format!("{} and {more} more", first.join(", ")),
    }
}
