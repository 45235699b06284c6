//! The folders of a training run: its checkpoints and rescues, its lines, its tags and its writer.
//!
//! `docs/run-folder.md` describes the files. A save takes the steps below in `step-N/`, and
//! retention takes the last three in each older folder. `tests/crashes.rs` fails each system call of
//! them in turn, and checks every state that a kill or a power cut could leave.
//!
//! | Step | A crash in it leaves | A resume takes |
//! |---|---|---|
//! | Add the start to the journal | A start that saved nothing | The previous step |
//! | Record a new line | A line with no checkpoint | The previous step |
//! | Make the folder and the marker; sync | An empty folder, or the marker | The previous step |
//! | Write or share the data files; sync | The marker and some data | The previous step |
//! | Commit `.metadata`; sync | The same, or a whole checkpoint | Either |
//! | Record the line and the tag | The tag at its old checkpoint or the new | The new step |
//! | Remove the marker | A whole checkpoint, perhaps with the marker | The new step |
//! | Rename the old `.metadata` to the marker; sync | The old one, whole or marked | The new step |
//! | Remove its data files; sync | The marker and some data | The new step |
//! | Remove the marker and the folder | The marker, an empty folder, or nothing | The new step |
//!
//! A rescue needs no marker. Each rank syncs its data and then commits its own `__RANK.metadata`,
//! and retention removes those files first.

mod folders;
mod journal;
mod local;
mod names;
mod node;
mod overview;
mod record;
mod retention;
mod search;
mod sharing;
mod takeover;
#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::collections::HashSet;
use std::sync::Mutex;

pub use journal::{Account, PassedOver, PastStart};
pub use local::LocalStep;
pub use names::{Entry, FIRST_LINE};
pub use node::{Holding, NodeFolder};
pub use overview::{Folder, Overview, State};
pub use record::{Fork, Line, why_no_tag};
pub use retention::{Retention, Spared};
pub use search::{Found, Search, Wanted};
pub use takeover::Start;

use crate::engine::Context;
use crate::engine::names::{is_data_file, is_metadata, local_ranks};
use crate::format::frameworks;
use crate::store::{Deletion, Location, PutMode};
use crate::{Error, ErrorKind, Result};
use folders::Status;
use names::MARKER;
use record::Record;
use takeover::Tenure;

pub struct Catalog {
    context: Context,
    root: Location,
    /// Held while the record is updated, or the root is taken over.
    updating: Mutex<()>,
    tenure: Mutex<Option<Tenure>>,
}

/// The root at one moment. Only names are read, so that an unreachable folder causes an error later
/// instead of being treated as absent.
struct Listing {
    record: Record,
    /// Newest first. Within a step, the later line comes first, and then the ordinary checkpoint.
    entries: Vec<Entry>,
    other_names: Vec<String>,
}

impl Catalog {
    pub fn new(context: Context, root: Location) -> Self {
        Self { context, root, updating: Mutex::default(), tenure: Mutex::default() }
    }

    pub fn location(&self, entry: &Entry) -> Location {
        self.root.join(&entry.name)
    }

    fn listing(&self) -> Result<Listing> {
        let (entries, other_names) = self.names()?;
        // It is read last, since a line is recorded before its first checkpoint is committed.
        Ok(Listing { record: self.record()?, entries, other_names })
    }

    /// The run's folders, newest first, whatever they hold.
    pub(crate) fn entries(&self) -> Result<Vec<Entry>> {
        self.names().map(|(entries, _)| entries)
    }

    /// Whether the root has steps under other names than a Checkpointer's, and none of its files.
    pub fn is_a_frameworks(&self) -> Result<bool> {
        let (entries, others) = self.names()?;
        let is_ours = entries.iter().any(|entry| entry.rescue.is_some() || entry.line > FIRST_LINE)
            || others.iter().any(|name| [names::RECORD, names::JOURNAL].contains(&&**name));
        let is_a_step = |name: &String| {
            frameworks::step_in(name).is_some()
                || entries.is_empty() && frameworks::is_lightnings(name)
        };
        Ok(!is_ours && others.iter().any(is_a_step))
    }

    fn names(&self) -> Result<(Vec<Entry>, Vec<String>)> {
        let (mut entries, mut other_names) = (Vec::new(), Vec::new());
        for name in self.root.list_if_present()? {
            match Entry::parse(&name) {
                Some(entry) => entries.push(entry),
                None => other_names.push(name),
            }
        }
        entries.sort_unstable_by(|a, b| {
            let order = |it: &Entry| (Reverse((it.step, it.line)), it.rescue.is_some());
            order(a).cmp(&order(b)).then_with(|| a.name.cmp(&b.name))
        });
        other_names.sort_unstable();
        Ok((entries, other_names))
    }

    /// The line that a plain resume follows: the recorded one, or a later one with a checkpoint.
    fn current_line(&self, listing: &Listing) -> Result<u32> {
        let mut line = listing.record.line;
        for entry in &listing.entries {
            if entry.line <= line || self.status(entry)? != Status::Finished {
                continue;
            }
            // A save that goes on after a takeover leaves data or metadata, but never both.
            let present = self.location(entry).list_if_present()?;
            let has = |is_wanted: fn(&str) -> bool| present.iter().any(|name| is_wanted(name));
            if has(is_data_file) && has(is_metadata) {
                line = entry.line;
            }
        }
        Ok(line)
    }

    fn new_line(&self, listing: &Listing, start: &Entry) -> Result<Line> {
        // The parts of a failed rescue may bear a number that was never recorded.
        let used = listing.entries.iter().map(|it| it.line);
        let last = used.chain(listing.record.forks.keys().copied()).fold(start.line, u32::max);
        let too_many = || Error::invalid(self.root.path(), "it has too many lines");
        let fork = Fork { line: start.line, step: start.step };
        Ok(Line { number: last.checked_add(1).ok_or_else(too_many)?, fork: Some(fork) })
    }

    /// The ordinary checkpoint of `step` that a run on `line` has already, if any. It may be the
    /// one that the line starts from.
    pub fn saved_as(&self, line: Line, step: u64) -> Result<Option<Entry>> {
        let parent = line.fork.filter(|fork| fork.step == step).map(|fork| fork.line);
        for entry in [line.number].into_iter().chain(parent).map(|it| Entry::of_step(it, step)) {
            if self.status(&entry)? == Status::Finished {
                return Ok(Some(entry));
            }
        }
        Ok(None)
    }

    /// The line for a save that would replace the checkpoint of `step`. It is a new one if that
    /// checkpoint must stay as it is: it was found damaged, or a tag other than `tag` names it.
    pub fn branch_if_kept(&self, line: Line, step: u64, tag: Option<&str>) -> Result<Line> {
        let (listing, entry) = (self.listing()?, Entry::of_step(line.number, step));
        let mut other_tags =
            listing.record.tags.iter().filter(|(own, _)| Some(own.as_str()) != tag);
        if self.journal()?.damaged.contains(&entry.name) {
            // Leaving the line before this step sets it aside.
            self.new_line(&listing, &Entry::of_step(line.number, step.saturating_sub(1)))
        } else if other_tags.any(|(_, name)| *name == entry.name) {
            self.new_line(&listing, &entry)
        } else {
            Ok(line)
        }
    }

    /// Marks a step's folder as unfinished, and clears away what dead saves left in it. This must
    /// come after [`Self::take_over`], and before any rank writes to it.
    pub fn begin_save(&self, line: Line, step: u64, tag: Option<&str>) -> Result<()> {
        let entry = Entry::of_step(line.number, step);
        self.check_can_confirm(line, &entry, tag)?;
        // The folder of a tag may have been removed by hand, and this save is not that checkpoint.
        let is_new = self.status(&entry)? != Status::Finished;
        self.update_record(line, |it| it.tags.retain(|_, name| !is_new || *name != entry.name))?;
        self.location(&entry).join(MARKER).put(&[], PutMode::Replace)?;
        self.clear_leftovers(&entry)
    }

    fn check_can_confirm(&self, line: Line, entry: &Entry, tag: Option<&str>) -> Result<()> {
        let (record, bytes) = self.read_record()?;
        let is_tagged = tag.is_none_or(|tag| record.tags.get(tag) == Some(&entry.name));
        let replaces = record.line != line.number || bytes.is_some() && !is_tagged;
        if !replaces || self.root.can_replace() {
            return Ok(());
        }
        let problem = "this file system has no rename, so it cannot record a second tag, move one, \
            set a damaged step aside, or save after resume(at=). Nothing was saved";
        Err(Error::new(ErrorKind::Unsupported, self.root.path(), problem)
            .advise("Use the bucket's URL, or another root"))
    }

    /// Records a committed checkpoint or rescue: `line` is the current one, and `tag` names `entry`.
    /// If it succeeds, any later writer will have seen `entry`.
    pub fn confirm(&self, line: Line, entry: &Entry, tag: Option<&str>) -> Result<()> {
        // A note that stays costs only space.
        let _ = self.forget_damage(&self.journal_as_writer()?, entry);
        self.update_record(line, |record| {
            record.line = line.number;
            record.tags.extend(tag.map(|tag| (tag.to_owned(), entry.name.clone())));
        })
    }

    /// Removes the marker, once the step is committed.
    pub fn end_save(&self, entry: &Entry) -> Result<()> {
        self.location(entry).delete(&[MARKER], Deletion::Lazy)
    }

    /// The first rank calls this before it commits its part of a rescue.
    pub fn begin_rescue(&self, line: Line) -> Result<()> {
        self.update_record(line, |_| {})
    }

    /// Records why a rank refuses a rescue, which then does not count.
    pub fn record_refusal(&self, rescue: &Entry, rank: u32, reason: &str) -> Result<()> {
        let folder = self.location(rescue);
        // A job that has lost the root leaves nothing there. A rescue that it has begun is refused.
        let has_lost_it =
            self.check_writer().is_err_and(|error| error.kind() == ErrorKind::Invalid);
        if has_lost_it && folder.list_if_present()?.is_empty() {
            return Ok(());
        }
        folder.join(names::refusal(rank)).put(reason.as_bytes(), PutMode::Replace)
    }

    /// How many ranks have committed their part of a rescue.
    pub fn committed_parts(&self, rescue: &Entry) -> Result<usize> {
        Ok(local_ranks(&self.location(rescue).list_if_present()?).len())
    }
}

/// The names of folders.
pub type Names = HashSet<String>;
