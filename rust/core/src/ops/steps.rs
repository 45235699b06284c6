//! The steps in the root of a run that a framework keeps, and whether each was finished.

use std::cmp::Reverse;
use std::collections::HashSet;

use super::source::Archive;
use crate::Result;
use crate::engine::{Context, names, read_metadata};
use crate::format::config::Config;
use crate::format::frameworks::{
    ACCELERATE_STATE, LIGHTNING_STATE, TRACKER, TRAINER_OPTIMIZER, TRAINER_SHARDS, TRAINER_STATE,
    is_lightnings, is_written_in_parts, step_in, trainer_generators,
};
use crate::format::pickle::{self, Pickle};
use crate::store::Location;

/// More than a number takes, and than the Trainer's log of a long run.
const MAX_TRACKER_LEN: u64 = 64;
const MAX_STATE_LEN: u64 = 1 << 30;

pub(super) struct Step {
    pub name: String,
    pub number: u64,
    pub location: Location,
    /// The step that the root's tracker names.
    pub tracked: Option<u64>,
}

/// Newest first. Of two names of one step, Lightning's later version is the longer.
pub(super) fn of(context: &Context, root: &Location) -> Result<Vec<Step>> {
    let present = root.list_if_present()?;
    let tracker = present.iter().any(|name| name == TRACKER);
    let tracker = tracker.then(|| start_of(&root.join(TRACKER), MAX_TRACKER_LEN)).transpose()?;
    let tracked = tracker.and_then(|text| str::from_utf8(&text).ok()?.trim().parse().ok());
    let steps = context.map(&present, |name| {
        let location = root.join(name);
        let saved = is_lightnings(name).then(|| step_saved_by_lightning(context, &location));
        let number = match saved.transpose() {
            Ok(saved) => saved.flatten().or_else(|| step_in(name)),
            // A step that has no number could be the newest.
            Err(error) => Some(step_in(name).ok_or(error)?),
        };
        Ok(number.map(|number| Step { name: name.clone(), number, location, tracked }))
    })?;
    let mut steps = Vec::from_iter(steps.into_iter().flatten());
    steps.sort_by_cached_key(|step| Reverse((step.number, step.name.len(), step.name.clone())));
    Ok(steps)
}

/// Lightning's user chooses the names, so the checkpoint is asked. `None` if it is damaged, or if
/// Lightning would refuse to resume from it, which it does for a lack of `lr_schedulers`.
fn step_saved_by_lightning(context: &Context, location: &Location) -> Result<Option<u64>> {
    let is_a_folder = if_intact(location.list())?.is_some();
    let file = if is_a_folder { location.join(LIGHTNING_STATE) } else { location.clone() };
    Ok(if_intact(Archive::open(context, &file))?.and_then(|archive| {
        let Pickle { graph, root, .. } = pickle::parse(&archive.pickle).ok()?;
        graph.item(root, "lr_schedulers")?;
        graph.unsigned(graph.item(root, "global_step")?)
    }))
}

fn if_intact<T>(opened: Result<T>) -> Result<Option<T>> {
    match opened {
        Err(error) if error.is_inconclusive() => Err(error),
        opened => Ok(opened.ok()),
    }
}

fn start_of(location: &Location, most: u64) -> Result<Vec<u8>> {
    let file = location.open()?;
    file.read_vec(0, file.size()?.min(most))
}

impl Step {
    /// Goes by the file that its framework writes last. Each part of a step can be intact while
    /// another is missing altogether.
    pub fn why_unfinished(&self, context: &Context) -> Result<Option<String>> {
        let is_lightnings = is_lightnings(&self.name);
        let present = match self.location.list() {
            Err(error) if error.is_not_a_folder() && is_lightnings => return Ok(None),
            Err(error) if error.is_not_a_folder() => return Ok(Some("it is no folder".to_owned())),
            Err(error) if error.is_not_found() && !error.is_dangling_link() => Vec::new(),
            listed => listed?,
        };
        let has = |wanted: &str| present.iter().any(|name| name == wanted);
        let is_committed = present.iter().any(|name| names::is_metadata(name));
        let lacks = |name: &str| Some(format!("it has no {name}, which is written last"));
        Ok(match self.tracked {
            _ if present.is_empty() => Some("it is empty".to_owned()),
            Some(last) if self.number > last => Some(format!("{TRACKER} names step {last}")),
            Some(_) => None,
            None if is_lightnings => lacks(LIGHTNING_STATE).filter(|_| !has(LIGHTNING_STATE)),
            None if has(TRAINER_STATE) => {
                let state = start_of(&self.location.join(TRAINER_STATE), MAX_STATE_LEN)?;
                match Config::parse(&state) {
                    Err(_) => Some(format!("its {TRAINER_STATE} is cut short")),
                    Ok(_) => self
                        .lacking_part(context, &present)?
                        .map(|name| format!("it has no {name}")),
                }
            }
            None if is_committed || has(ACCELERATE_STATE) => None,
            None if present.iter().any(|name| names::is_data_file(name)) => lacks(names::METADATA),
            None => (has(TRAINER_SHARDS) || is_written_in_parts(&self.name)).then(|| {
                format!("neither a {TRAINER_STATE} nor the run's {TRACKER} shows that it is whole")
            }),
        })
    }

    /// What a resume of the Trainer needs, and the step lacks although the first rank has finished.
    fn lacking_part(&self, context: &Context, present: &[String]) -> Result<Option<String>> {
        let present: HashSet<_> = present.iter().collect();
        // Without this file the step is of one rank, or of a model alone.
        if !present.contains(&trainer_generators(0)) {
            return Ok(None);
        }
        let folder = self.location.join(TRAINER_SHARDS);
        let shards = folder.list_if_present()?;
        if !shards.is_empty() && self.location.join(TRAINER_OPTIMIZER).list_if_present()?.is_empty()
        {
            return Ok(Some(TRAINER_OPTIMIZER.to_owned()));
        }
        let origin =
            if_intact(read_metadata(context, &folder, None))?.and_then(|own| own.manifest.origin);
        let last_rank = match origin {
            Some(origin) => origin.world_size.checked_sub(1),
            // Stock records no world size, but each of its ranks makes a file, if an empty one.
            None => shards.iter().filter_map(|name| names::rank_of_data_file(name)).max(),
        };
        Ok((0..=last_rank.unwrap_or(0))
            .map(trainer_generators)
            .find(|name| !present.contains(name)))
    }
}
