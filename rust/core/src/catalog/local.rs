//! Says which steps on a run's nodes belong to it.
//!
//! A local step is named after the start that wrote it. It counts only while that start is the
//! root's last, or the last start resumed from it. So any job that has since trained from another
//! point has disowned it.
//!
//! A user may also take a run back by hand. `rm ROOT/*` spares the journal, whose name is hidden, so
//! the root has a visible note too. That has the step of the root's last save, which must be there.

use super::journal::StartId;
use super::names::{LOCAL_NOTE, number};
use super::{Catalog, Line};
use crate::format::checksum::crc;
use crate::store::PutMode;
use crate::{Error, Result, lock};

const RUN: &str = "dcpfast-local-";

const LAST_SAVED: &str = "The step of the last save here: ";
const MAX_NOTE_LEN: u64 = 4096;

/// The folder of one step on a node.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct LocalStep {
    pub step: u64,
    start: StartId,
}

impl LocalStep {
    pub fn name(&self) -> String {
        format!("step-{:06}-{}", self.step, self.start.name())
    }

    pub fn is_from_a_later_start(&self, other: &Self) -> bool {
        self.start > other.start
    }

    pub fn parse(name: &str) -> Option<Self> {
        let (step, start) = name.strip_prefix("step-")?.split_once('-')?;
        let found = Self { step: number(step)?, start: StartId::parse(start)? };
        (found.name() == name).then_some(found)
    }
}

/// Whether it is the name of the folder that a run has on each node.
pub fn is_local_run(name: &str) -> bool {
    let is_hex = |digits: &str| digits.bytes().all(|byte| byte.is_ascii_hexdigit());
    name.strip_prefix(RUN).is_some_and(|digits| digits.len() == 8 && is_hex(digits))
}

impl Catalog {
    /// The name of the run's folder on each node, and the step of the root's last save, or 0.
    /// `None` if the root has no note.
    pub fn local_run(&self) -> Result<Option<(String, u64)>> {
        let file = match self.root.join(LOCAL_NOTE).open() {
            Err(error) if error.is_not_found() => return Ok(None),
            opened => opened?,
        };
        let text = file.read_vec(0, file.size()?.min(MAX_NOTE_LEN))?;
        let text = String::from_utf8_lossy(&text);
        let step = text.lines().find_map(|line| number(line.strip_prefix(LAST_SAVED)?));
        step.map(|step| Ok((self.name_on_nodes()?, step))).transpose()
    }

    /// A copy of the root has the same journal, so only its path tells it apart.
    fn name_on_nodes(&self) -> Result<String> {
        let root = if self.root.is_url() { self.root.clone() } else { self.root.resolve()? };
        Ok(format!("{RUN}{:08x}", crc(root.path().as_os_str().as_encoded_bytes())))
    }

    /// Writes the note, and returns the name of the run's folder on each node. It must come after
    /// [`Self::take_over`].
    pub fn note_local_run(&self, last_saved: u64) -> Result<String> {
        let (name, noted) = (self.name_on_nodes()?, self.local_run()?.map(|(_, step)| step));
        // With no rename, a note keeps its first step.
        if noted.is_none_or(|step| step != last_saved && self.root.can_replace()) {
            let text = format!(
                "This run also saves to its nodes, in folders named {name}.\n\
                 If you remove this file, resume() takes no step from there.\n\
                 {LAST_SAVED}{last_saved}\n"
            );
            self.root.join(LOCAL_NOTE).put(text.as_bytes(), PutMode::Replace)?;
        }
        Ok(name)
    }

    /// Whether the record has yet to make `line` the current one.
    pub fn is_new_line(&self, line: Line) -> Result<bool> {
        Ok(self.record()?.line < line.number)
    }

    /// Does so for a local save, as a commit in the root would.
    pub fn change_line(&self, line: Line) -> Result<()> {
        match self.is_new_line(line)? {
            true => self.update_record(line, |record| record.line = line.number),
            false => Ok(()),
        }
    }

    /// Names a step that this job writes.
    pub fn own_local_step(&self, step: u64) -> Result<LocalStep> {
        let start = lock(&self.tenure).as_ref().map(|tenure| tenure.id().clone());
        let start = start.ok_or_else(|| Error::invalid(self.root.path(), "no job has started"))?;
        Ok(LocalStep { step, start })
    }

    /// Those of `names` that are the run's, newest first.
    pub fn local_steps(&self, names: &[String]) -> Result<Vec<LocalStep>> {
        let Some(last) = self.journal()?.starts.pop() else { return Ok(Vec::new()) };
        let inherited = self.account_of(&last)?.and_then(|account| account.resumed_from);
        let is_own = |step: &LocalStep| step.start == last || Some(step.name()) == inherited;
        let steps = names.iter().filter_map(|name| LocalStep::parse(name));
        let mut steps: Vec<_> = steps.filter(is_own).collect();
        steps.sort_unstable_by(|a, b| b.cmp(a));
        Ok(steps)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_local_steps_own_name_parses() {
        let name = "step-000130-start-000007-0123456789abcdef";
        let step = LocalStep::parse(name).unwrap();
        assert_eq!((step.step, step.start.number), (130, 7));
        let others = [name.replace("000130", "130"), format!("{name}-old"), "step-000130".into()];
        assert_eq!(others.map(|name| LocalStep::parse(&name)), [None, None, None]);
    }
}
