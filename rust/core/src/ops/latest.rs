//! Finds the newest step of a run that verifies.

use serde::{Deserialize, Serialize};

use super::source::checkpoints_in;
use super::verify::{Damage, Verifier};
use super::{Progress, Team, misuse, steps};
use crate::catalog::{Catalog, Names, PassedOver};
use crate::engine::Context;
use crate::format::frameworks::{TRACKER, is_lightnings, step_in};
use crate::store::Location;
use crate::{Error, Result};

const STEP_FOR_ROOT: &str = "it is one step, and not a run's folder. Give the folder above it";

#[derive(Debug, Default, Serialize)]
pub struct Latest {
    pub path: Option<String>,
    /// The newer steps, each with what is wrong with it.
    pub passed_over: Vec<PassedOver>,
    pub notes: Vec<String>,
}

/// What the first member of a team has found to verify next.
#[derive(Default, Serialize, Deserialize)]
struct Candidate {
    name: Option<String>,
    is_a_frameworks: bool,
    /// The newer steps that never finished.
    unfinished: Vec<PassedOver>,
    notes: Vec<String>,
}

/// The members of the team share the reading, and all get the same answer.
pub fn latest(
    context: &Context,
    root: &Location,
    team: &dyn Team,
    progress: Progress,
) -> Result<Latest> {
    let share = (team.rank(), team.size());
    let verifier = Verifier { context, wants_finite: false, progress, share };
    let mut found = Latest::default();
    loop {
        let rejected = found.passed_over.iter().map(|own| own.name.clone()).collect();
        let next = || serde_json::to_vec(&candidate(context, root, rejected)?).map_err(misuse);
        let next = team.broadcast(if team.rank() == 0 { next() } else { Ok(Vec::new()) })?;
        let next: Candidate = serde_json::from_slice(&next).map_err(misuse)?;
        found.passed_over.extend(next.unfinished);
        found.notes = next.notes;
        let Some(name) = next.name else { return Ok(found) };

        let step = root.join(&name);
        let report =
            if next.is_a_frameworks { verifier.step(&step) } else { verifier.checkpoint(&step) };
        let unchecked =
            report.as_ref().ok().and_then(|report| report.unverifiable.first().cloned());
        let own = report.map(|report| report.damaged.first().map(described).unwrap_or_default());
        let first = |all: Vec<Vec<u8>>| all.into_iter().find(|own| !own.is_empty());
        let reason = team.decide(own.map(Vec::from), |all| Ok(first(all).unwrap_or_default()))?;
        if reason.is_empty() {
            found.notes.extend(
                unchecked.map(|part| {
                    format!("{name} was verified only in part: {part:?} has no checksum")
                }),
            );
            return Ok(Latest { path: Some(step.to_string()), ..found });
        }
        found
            .passed_over
            .push(PassedOver { name, reason: String::from_utf8_lossy(&reason).into() });
    }
}

fn described(Damage { file, problem, .. }: &Damage) -> String {
    format!("{}: {problem}", file.as_deref().unwrap_or("it is damaged"))
}

fn candidate(context: &Context, root: &Location, rejected: Names) -> Result<Candidate> {
    let catalog = Catalog::new(context.clone(), root.clone());
    let mut next = Candidate { is_a_frameworks: catalog.is_a_frameworks()?, ..Default::default() };
    if next.is_a_frameworks {
        let steps = steps::of(context, root)?;
        let tracked = steps.first().and_then(|step| step.tracked);
        let gone = tracked.filter(|&last| steps.iter().all(|step| step.number != last));
        next.notes
            .extend(gone.map(|last| format!("{TRACKER} names step {last}, which is not there")));
        let placed: Names = steps.iter().map(|step| step.name.clone()).collect();
        let present = root.list_if_present()?.into_iter();
        next.notes.extend(
            present.filter(|name| is_lightnings(name) && !placed.contains(name)).map(|name| {
                format!(
                    "{name} has neither a training state that can be read nor a step in its name"
                )
            }),
        );
        for step in steps.into_iter().filter(|step| !rejected.contains(&step.name)) {
            let Some(reason) = step.why_unfinished(context)? else {
                return Ok(Candidate { name: Some(step.name), ..next });
            };
            next.unfinished.push(PassedOver { name: step.name, reason });
        }
        return Ok(next);
    }
    let is_first = rejected.is_empty();
    let search = catalog.exact_search(rejected)?;
    let unfinished = search.unfinished.into_iter();
    next.unfinished
        .extend(unfinished.map(|(entry, reason)| PassedOver { name: entry.name, reason }));
    (next.name, next.notes) = (search.found.map(|found| found.entry.name), search.doubts);
    if next.name.is_some() || !is_first {
        return Ok(next);
    }
    // Whoever is told that there is none starts from step 0.
    let is_a_step = root.name().and_then(step_in).is_some() && !root.list_if_present()?.is_empty();
    if let Some(problem) = is_a_step.then(|| STEP_FOR_ROOT.to_owned()).or(search.mistake) {
        return Err(Error::invalid(root.path(), problem));
    }
    let others = checkpoints_in(root).filter(|_| next.unfinished.is_empty());
    next.notes =
        Vec::from_iter(others.map(|list| format!("none of its names is a step's. {list}")));
    Ok(next)
}
