//! Renders each operation's report as text.

use std::collections::BTreeMap;
use std::time::Duration;

use dcpfast_core::catalog::{Account, Folder, Overview, PassedOver, PastStart, State};
use dcpfast_core::ops::{
    Cleaning, Comparison, Contents, Conversion, Copying, Damage, Difference, Format, Inspection,
    Latest, LeftOut, NonFinite, Reason, RunKind, RunListing, TensorSummary, Verification,
};
use indicatif::HumanDuration;
use serde::Serialize;
use serde_json::Value;

use crate::text::{columns, counted, escaped, shortened, size};
use crate::tree::tree;

/// In characters. The JSON report has all of a value.
const MAX_SHOWN_VALUE: usize = 100;
const SKIPPED_TITLE: &str = "Left out by skip_frozen, so a load needs its base";

pub trait Report: Serialize {
    fn lines(&self) -> Vec<String>;

    fn is_fine(&self) -> bool {
        true
    }

    /// The warnings to print to standard error, with or without `--json`.
    fn warnings(&self) -> Vec<String> {
        Vec::new()
    }
}

fn format_name(format: Format) -> &'static str {
    match format {
        Format::Dcp => "DCP",
        Format::Safetensors => "safetensors",
        Format::Pt => "torch.save",
    }
}

fn describe(TensorSummary { dtype, shape, grid, .. }: &TensorSummary) -> String {
    let cuts = grid.iter().enumerate().filter(|&(_, &pieces)| pieces > 1);
    let cuts: Vec<_> = cuts.map(|(dim, pieces)| format!("dim {dim} in {pieces}")).collect();
    format!("{dtype} {shape:?}  {}", cuts.join(", "))
}

/// Shows the contents of the keys that are among `small_values`.
fn listing(
    Contents { tensors, values }: &Contents,
    small_values: Option<&BTreeMap<String, Value>>,
) -> Vec<String> {
    let tensors = tensors.iter().map(|(key, tensor)| (&**key, describe(tensor)));
    let all = tensors.chain(values.iter().map(|key| (&**key, "value".to_owned())));
    tree(all.map(|(key, kind)| match small_values.and_then(|it| it.get(key)) {
        Some(value) => (
            key,
            format!("{} = {}", kind.trim_end(), shortened(&value.to_string(), MAX_SHOWN_VALUE)),
        ),
        None => (key, kind),
    }))
}

fn totals(Contents { tensors, values }: &Contents) -> String {
    format!("{} and {}", counted(tensors.len(), "tensor"), counted(values.len(), "value"))
}

/// Renders a titled list of keys, or nothing if there are no keys.
fn section<'a>(title: &str, keys: impl IntoIterator<Item = &'a String>) -> Vec<String> {
    let keys: Vec<_> = keys.into_iter().map(|key| (&**key, " ".to_owned())).collect();
    let title = (!keys.is_empty()).then(|| format!("{title} ({}):", keys.len()));
    title.into_iter().chain(tree(keys)).collect()
}

fn flat_section(title: &str, names: &[String]) -> Vec<String> {
    let title = (!names.is_empty()).then(|| format!("{title} ({}):", names.len()));
    title.into_iter().chain(names.iter().map(|name| format!("  {name}"))).collect()
}

impl Report for Inspection {
    fn lines(&self) -> Vec<String> {
        let mut facts = vec![format_name(self.format).to_owned()];
        facts.extend(self.writer.iter().map(|writer| format!("written by {writer}")));
        facts.extend(self.world_size.map(|ranks| counted(ranks as usize, "rank")));
        facts.extend(self.rank_local.then(|| "rank-local".to_owned()));
        let files = counted(self.files, "file");
        let mut lines = vec![
            format!("{}: {}", self.path, facts.join(", ")),
            format!("{}, {} in {files}", totals(&self.contents), size(self.bytes)),
        ];
        if !self.missing_files.is_empty() {
            lines.push(format!("Missing here: {} of the {files}", self.missing_files.len()));
        }
        if !self.attributes.is_empty() {
            lines.push(format!("Other metadata: {}", self.attributes.join(", ")));
        }
        lines.push(String::new());
        lines.extend(listing(&self.contents, self.small_values.as_ref()));
        lines.push(String::new());
        match &self.skipped {
            Some(skipped) => lines.extend(section(SKIPPED_TITLE, skipped.keys())),
            None => {
                lines.push("skip_frozen left weights out, and their list cannot be read.".into())
            }
        }
        lines.extend(section("Not made up by their chunks", &self.incomplete));
        match &self.without_optimizer_state {
            None => lines.push("No optimizer state is stored under a parameter's name.".to_owned()),
            Some(keys) if keys.is_empty() => {
                lines.push("Every parameter has optimizer state.".into())
            }
            Some(keys) => {
                lines.extend(section("Parameters or buffers with no optimizer state", keys))
            }
        }
        lines
    }
}

/// The problem names the bytes that failed. The range of their whole record is left to `--json`.
fn damage_line(Damage { key, file, problem, .. }: &Damage) -> String {
    let parts: Vec<_> = key.iter().chain(file).chain([problem]).map(String::as_str).collect();
    parts.join(": ")
}

fn lines_of_run(run: &Verification) -> Vec<String> {
    let mut lines: Vec<_> = run.checkpoints.iter().flat_map(Report::lines).collect();
    // What is left is damage to the run's own files.
    let shown = run.checkpoints.iter().map(|report| report.damaged.len()).sum();
    let others: Vec<_> = run.damaged.iter().skip(shown).map(damage_line).collect();
    lines.extend(flat_section("Damaged", &others));
    let verdict = match run.ok {
        true => "OK",
        false if run.damaged.is_empty() => "NOT FINITE",
        false => "DAMAGED",
    };
    let passed = run.checkpoints.iter().filter(|report| report.ok).count();
    let all = counted(run.checkpoints.len(), "checkpoint");
    lines.push(format!("{}: {verdict}. {passed} of {all} passed", run.path));
    lines
}

impl Report for Verification {
    fn lines(&self) -> Vec<String> {
        if !self.checkpoints.is_empty() {
            return lines_of_run(self);
        }
        let mut lines =
            flat_section("Damaged", &Vec::from_iter(self.damaged.iter().map(damage_line)));
        lines.extend(section("No checksum to check", &self.unverifiable));
        lines.extend(section(SKIPPED_TITLE, &self.skipped));
        lines.extend(flat_section(
            "Newer than .metadata, as after an interrupted overwrite or a copy that kept no times",
            &self.newer_than_metadata,
        ));
        lines.extend(flat_section("Longer than .metadata says", &self.longer_than_metadata));
        if let Some(found) = &self.finiteness {
            let non_finite = found.non_finite.iter().map(|(key, NonFinite { nan, infinite })| {
                format!("{key}: {nan} NaN, {infinite} infinite")
            });
            lines.extend(section(
                "Not searched for NaNs, since only torch can decode them",
                &found.not_scanned,
            ));
            lines.extend(flat_section("Not finite", &Vec::from_iter(non_finite)));
        }
        let read = format!("{}, {}", counted(self.records, "record"), size(self.bytes));
        let verdict = match (self.ok, self.unverifiable.len(), self.one_save) {
            (false, ..) if self.damaged.is_empty() => {
                format!("NOT FINITE, with no damage found in {read}")
            }
            (false, ..) => "DAMAGED".to_owned(),
            (_, 0, true) => format!("OK. {read}, all intact and from one save"),
            (_, 0, false) => {
                format!("OK. {read}, each intact; nothing shows that all are from one save")
            }
            (_, keys, _) => {
                format!("no damage found in {read}; {} with no checksum", counted(keys, "key"))
            }
        };
        lines.push(format!("{}: {verdict}", self.path));
        lines
    }

    fn is_fine(&self) -> bool {
        self.ok
    }
}

fn difference_line((key, difference): (&String, &Difference)) -> String {
    let Difference { reason, dtypes, shapes, differing, non_finite, max_abs_diff } = difference;
    let [a, b] = [0, 1].map(|side| match (&dtypes[side], &shapes[side]) {
        (Some(dtype), Some(shape)) => format!("{dtype} {shape:?}"),
        _ => "a value".to_owned(),
    });
    let mut facts = Vec::from_iter(match reason {
        Reason::Kind | Reason::Shape | Reason::Dtype => Some(format!("{a} against {b}")),
        Reason::Value => Some("the values differ".to_owned()),
        Reason::Records => Some("only torch can decode it, and its records differ".to_owned()),
        Reason::Fingerprint => {
            Some("skip_frozen left it out, and the fingerprints differ".to_owned())
        }
        Reason::Elements => None,
    });
    let all: u64 = shapes[0].iter().flatten().product();
    facts.extend(differing.map(|count| format!("{count} of {all} elements differ")));
    facts.extend(max_abs_diff.map(|largest| format!("largest difference {largest:.3e}")));
    facts.extend(non_finite.filter(|&n| n > 0).map(|n| format!("{n} NaN or infinite on one side")));
    format!("{key}: {}", facts.join(", "))
}

impl Report for Comparison {
    fn lines(&self) -> Vec<String> {
        let mut lines = flat_section(&format!("Only in {}", self.a), &self.only_in_a);
        lines.extend(flat_section(&format!("Only in {}", self.b), &self.only_in_b));
        let different: Vec<_> = self.different.iter().map(difference_line).collect();
        lines.extend(flat_section("Different", &different));
        let common = counted(self.compared, "key");
        lines.push(match self.identical {
            true => format!("Identical: {common}"),
            false => {
                format!("Not identical. Of {common} on both sides, {} differ", different.len())
            }
        });
        lines
    }

    fn is_fine(&self) -> bool {
        self.identical
    }
}

impl Report for Conversion {
    fn lines(&self) -> Vec<String> {
        let mut lines = if self.dry_run { listing(&self.contents, None) } else { Vec::new() };
        let (verb, other) =
            if self.dry_run { ("Would write", "to copy") } else { ("Wrote", "copied") };
        let ranks =
            self.world_size.map(|ranks| format!(" for {}", counted(ranks as usize, "rank")));
        let mut facts = vec![
            format_name(self.format).to_owned() + &ranks.unwrap_or_default(),
            totals(&self.contents),
            size(self.bytes),
        ];
        if !self.copied_files.is_empty() {
            facts.push(format!("{} {other}", counted(self.copied_files.len(), "other file")));
        }
        lines.push(format!("{verb} {}: {}", self.destination, facts.join(", ")));
        lines
    }

    fn warnings(&self) -> Vec<String> {
        warnings(&self.left_out, &self.notes, self.unverifiable.unwrap_or(0))
    }
}

fn warnings(left_out: &[LeftOut], notes: &[String], unverifiable: usize) -> Vec<String> {
    let by_reason = left_out.chunk_by(|a, b| a.reason == b.reason).map(|group| {
        let names: String = group.iter().map(|it| format!("\n  {}", escaped(&it.name))).collect();
        format!("left out, since {}:{names}", group[0].reason)
    });
    let unchecked = (unverifiable > 0).then(|| {
        format!("{} of the source had no checksum to check", counted(unverifiable, "record"))
    });
    by_reason.chain(notes.iter().cloned()).chain(unchecked).collect()
}

impl Report for Copying {
    fn lines(&self) -> Vec<String> {
        let (format, files) = (format_name(self.format), counted(self.files.len(), "file"));
        vec![format!("Copied to {}: {format}, {} in {files}", self.destination, size(self.bytes))]
    }

    fn warnings(&self) -> Vec<String> {
        warnings(&self.left_out, &[], self.unverifiable)
    }
}

fn folder_row(folder: &Folder) -> [String; 5] {
    let state = match folder.state {
        State::Complete => "complete",
        State::Unfinished => "unfinished",
        State::Damaged => "DAMAGED",
        State::Unreadable => "UNREADABLE",
        State::Foreign => "only other files",
    };
    let mut remarks: Vec<_> = folder.tags.iter().map(|tag| format!("tag {tag}")).collect();
    remarks.extend(
        folder.set_aside.then(|| "set aside".to_owned()).into_iter().chain(folder.problem.clone()),
    );
    let age = folder.age_seconds.map(|it| HumanDuration(Duration::from_secs(it)).to_string());
    [
        folder.name.clone(),
        size(folder.bytes),
        age.unwrap_or_default(),
        state.to_owned(),
        remarks.join(", "),
    ]
}

fn start_lines(PastStart { number, account }: &PastStart) -> Vec<String> {
    let Some(Account { time, ranks, step, resumed_from, passed_over }) = account else {
        return vec![format!("Start {number}: no details were recorded")];
    };
    let source = resumed_from.as_ref().map(|name| format!(" ({name})")).unwrap_or_default();
    let ranks = counted(*ranks as usize, "rank");
    let passed_over = passed_over
        .iter()
        .map(|PassedOver { name, reason }| format!("  passed over {name}: {reason}"));
    let head = format!("Start {number}: {time}, {ranks}, from step {step}{source}");
    [head].into_iter().chain(passed_over).collect()
}

impl Report for RunListing {
    fn lines(&self) -> Vec<String> {
        let Overview { checkpoints, resume, notes, starts } = &self.overview;
        let head = (!checkpoints.is_empty())
            .then(|| ["NAME", "SIZE", "AGE", "STATE", ""].map(str::to_owned));
        let rows: Vec<_> = head.into_iter().chain(checkpoints.iter().map(folder_row)).collect();
        let mut lines = columns(&rows);
        lines.extend(starts.iter().flat_map(start_lines));
        lines.extend(match (self.kind, resume) {
            (RunKind::Local, _) => None,
            (RunKind::Framework, Some(name)) => Some(format!("The newest complete step is {name}")),
            (RunKind::Root, Some(name)) => Some(format!("resume() would take {name}")),
            (_, None) => Some(format!("{}: no checkpoint to resume from", self.path)),
        });
        lines.extend(notes.iter().map(|note| format!("Note: {note}")));
        lines
    }
}

impl Report for Latest {
    fn lines(&self) -> Vec<String> {
        Vec::from_iter(self.path.clone())
    }

    fn is_fine(&self) -> bool {
        self.path.is_some()
    }

    fn warnings(&self) -> Vec<String> {
        let line =
            |PassedOver { name, reason }: &PassedOver| format!("passed over {name}: {reason}");
        self.passed_over.iter().map(line).chain(self.notes.iter().cloned()).collect()
    }
}

impl Report for Cleaning {
    fn lines(&self) -> Vec<String> {
        let mut lines = flat_section("In no metadata, but not dcpfast's to remove", &self.strays);
        lines.extend(self.leftovers.iter().map(|leftover| {
            let age = HumanDuration(Duration::from_secs(leftover.age_seconds));
            format!("{}  {}, last written {age} ago", leftover.name, size(leftover.bytes))
        }));
        let bytes = size(self.leftovers.iter().map(|leftover| leftover.bytes).sum());
        let found = format!("{}, {bytes}", counted(self.leftovers.len(), "leftover"));
        lines.push(match (self.leftovers.is_empty(), self.removed) {
            (true, _) => format!("{}: nothing to clean", self.path),
            (_, true) => format!("Removed {found}"),
            _ if self.too_recent => format!("{found}, kept: the newest may be a running save's. If none is running here, remove with --yes --older-than 0s"),
            _ => format!("{found}. Remove with --yes"),
        });
        lines
    }
}
