//! What a verification finds.

use std::collections::BTreeSet;
use std::path::Path;

use serde::Serialize;

use crate::ops::finite::Finiteness;
use crate::ops::shown;
use crate::{Error, ErrorKind};

#[derive(Debug, Default, Serialize)]
pub struct Verification {
    pub path: String,
    pub ok: bool,
    pub records: usize,
    pub bytes: u64,
    pub damaged: Vec<Damage>,
    /// The keys that have bytes which no checksum covers.
    pub unverifiable: BTreeSet<String>,
    /// Stock data files that were written after the metadata that names them.
    pub newer_than_metadata: Vec<String>,
    /// Stock data files that go on after their last record, which harms no load.
    pub longer_than_metadata: Vec<String>,
    /// Whether the checksums also show that all records are from one save.
    pub one_save: bool,
    /// The weights that `skip_frozen` left out, which are not here to be checked.
    pub skipped: Vec<String>,
    /// Set if the tensors were searched for NaNs and infinities.
    #[serde(flatten)]
    pub finiteness: Option<Finiteness>,
    /// For a run's folder, each checkpoint's own report, oldest first. Only `ok`, `records`, `bytes`
    /// and `damaged` are then set above, for all of them together.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub checkpoints: Vec<Verification>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Damage {
    pub key: Option<String>,
    pub file: Option<String>,
    /// The record's range in its file: the first byte, and one past the last.
    pub range: Option<[u64; 2]>,
    pub problem: String,
}

/// Describes an error as damage. Returns `None` for an error that says nothing about the
/// checkpoint, such as a lack of permission, or the EIO of a network file system that is down.
pub(super) fn damage(error: &Error, directory: &Path) -> Option<Damage> {
    let is_damage = matches!(error.kind(), ErrorKind::Corrupt | ErrorKind::Incomplete);
    let file = error.path().strip_prefix(directory).ok().map(shown).filter(|name| !name.is_empty());
    let (key, problem) = (error.key().map(str::to_owned), error.problem().to_owned());
    is_damage.then_some(Damage { key, file, range: None, problem })
}

impl Verification {
    /// Adds the report of one of a run's checkpoints.
    pub(super) fn add(&mut self, folder: Option<&str>, report: Self) {
        self.count(folder, &report);
        self.checkpoints.push(report);
    }

    /// Takes in the report of a checkpoint that lies in the same step.
    pub(super) fn absorb(&mut self, folder: &str, part: Self) {
        self.count(Some(folder), &part);
        let within = |name: String| format!("{folder}/{name}");
        self.unverifiable.extend(part.unverifiable);
        self.newer_than_metadata.extend(part.newer_than_metadata.into_iter().map(within));
        self.longer_than_metadata.extend(part.longer_than_metadata.into_iter().map(within));
        self.skipped.extend(part.skipped);
        if let Some(theirs) = part.finiteness {
            let own = self.finiteness.get_or_insert_default();
            own.non_finite.extend(theirs.non_finite);
            own.not_scanned.extend(theirs.not_scanned);
        }
        (self.ok, self.one_save) = (self.ok && part.ok, false);
    }

    fn count(&mut self, folder: Option<&str>, report: &Self) {
        self.records += report.records;
        self.bytes += report.bytes;
        self.damaged.extend(report.damaged.iter().map(|damage| {
            let parts: Vec<_> = folder.into_iter().chain(damage.file.as_deref()).collect();
            Damage { file: (!parts.is_empty()).then(|| parts.join("/")), ..damage.clone() }
        }));
    }
}
