//! Lists a run's checkpoints.

use std::time::SystemTime;

use serde::Serialize;

use super::source::{Part, damage_if_unknown};
use super::stage::files_under;
use super::steps::{self, Step};
use crate::Result;
use crate::catalog::{Catalog, FIRST_LINE, Folder, NodeFolder, Overview, State};
use crate::engine::Context;
use crate::store::Location;

#[derive(Debug, Serialize)]
pub struct RunListing {
    pub path: String,
    #[serde(skip)]
    pub kind: RunKind,
    #[serde(flatten)]
    pub overview: Overview,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RunKind {
    /// A Checkpointer's root.
    Root,
    /// What Checkpointers keep on one node.
    Local,
    /// Another trainer keeps the run.
    Framework,
}

pub fn ls(context: &Context, root: &Location) -> Result<RunListing> {
    // To a run that is yet to start, a root that does not exist is an empty one. Here it is a mistake.
    let mut present = root.list()?;
    present.sort_unstable();
    let catalog = Catalog::new(context.clone(), root.clone());
    let local = NodeFolder::all_at(root, &present);
    let (kind, overview) = if !local.is_empty() && catalog.entries()?.is_empty() {
        (RunKind::Local, of_node(context, root, &local)?)
    } else if catalog.is_a_frameworks()? {
        (RunKind::Framework, of_framework(context, root)?)
    } else {
        (RunKind::Root, catalog.overview()?)
    };
    Ok(RunListing { path: root.to_string(), kind, overview })
}

/// One node cannot tell what the others have now, so it names no step to resume from.
fn of_node(context: &Context, local: &Location, runs: &[NodeFolder]) -> Result<Overview> {
    let (mut checkpoints, mut notes) = (Vec::new(), Vec::new());
    for run in runs {
        let own = run.location.name().unwrap_or_default();
        let steps = match run.steps() {
            Err(error) if error.is_forbidden() => {
                notes.push(format!("{own} is another user's"));
                continue;
            }
            steps => steps?,
        };
        let prefix = if run.location == *local { String::new() } else { format!("{own}/") };
        for step in steps {
            let state = if run.was_whole(&step)? { State::Complete } else { State::Unfinished };
            let name = prefix.clone() + &step.name();
            checkpoints.push(measured(context, local, name, step.step, (state, None))?);
        }
        notes.extend(
            run.root().map(|root| format!("{own} is this node's part of the run in {root}")),
        );
    }
    Ok(Overview { checkpoints, resume: None, notes, starts: Vec::new() })
}

fn of_framework(context: &Context, root: &Location) -> Result<Overview> {
    let steps = steps::of(context, root)?.into_iter().rev();
    let checkpoints = steps.map(|step| folder(context, root, step)).collect::<Result<Vec<_>>>()?;
    let newest = checkpoints.iter().rfind(|folder| folder.state == State::Complete);
    let resume = newest.map(|folder| folder.name.clone());
    Ok(Overview { checkpoints, resume, notes: Vec::new(), starts: Vec::new() })
}

fn folder(context: &Context, root: &Location, step: Step) -> Result<Folder> {
    let examine = || {
        if let Some(reason) = step.why_unfinished(context)? {
            return Ok((State::Unfinished, Some(reason)));
        }
        let parts = Part::all_of(context, &step.location).map_err(damage_if_unknown)?;
        parts.iter().try_for_each(|part| part.source.check_complete(context))?;
        Ok((State::Complete, None))
    };
    let finding = examine().or_else(|error| {
        State::after(error, &step.location).map(|(state, problem)| (state, Some(problem)))
    })?;
    measured(context, root, step.name, step.number, finding)
}

fn measured(
    context: &Context,
    root: &Location,
    name: String,
    step: u64,
    (state, problem): (State, Option<String>),
) -> Result<Folder> {
    // A trainer may be deleting the files.
    let files = files_under(context, root, name.clone()).unwrap_or_default();
    let stats = context.map(&files, |name| Ok(root.join(name).stat().ok()))?;
    let written = stats.iter().flatten().map(|stat| stat.modified).max();
    let age = written.map(|at| SystemTime::now().duration_since(at).unwrap_or_default());
    Ok(Folder {
        name,
        step,
        line: FIRST_LINE,
        rescue: false,
        tags: Vec::new(),
        state,
        problem,
        set_aside: false,
        bytes: stats.iter().flatten().map(|stat| stat.len).sum(),
        age_seconds: age.map(|age| age.as_secs()),
    })
}
