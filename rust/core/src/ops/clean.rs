//! Finds, and removes, what saves and conversions that never committed have left in a folder.

use std::collections::HashSet;
use std::path::Path;
use std::time::SystemTime;

use serde::Serialize;

use super::shown;
use super::source::{folder_of, locate};
use super::stage::{files_under, remove_tree};
use crate::Result;
use crate::engine::{Context, names, read_part};
use crate::error::IoContext;

#[derive(Debug, Serialize)]
pub struct Cleaning {
    pub path: String,
    pub leftovers: Vec<Leftover>,
    pub removed: bool,
    /// Data files that no metadata names, but which dcpfast did not write. They are left alone.
    pub strays: Vec<String>,
}

#[derive(Debug, Serialize)]
pub struct Leftover {
    pub name: String,
    pub bytes: u64,
    /// Since it was last written to. A save that is still running looks like one that died.
    pub age_seconds: u64,
}

/// Metadata that cannot be read is an error: there is no telling which files it needs.
pub fn clean(context: &Context, path: &Path, remove: bool) -> Result<Cleaning> {
    let path = &folder_of(path)?;
    // Listed first, so that a save which commits meanwhile is seen to need its files.
    let mut present = context.storage.list(path).during("list it", path)?;
    present.sort_unstable();
    let mut needed = HashSet::new();
    let listed_again = context.storage.list(path).during("list it", path)?;
    for rank in names::local_ranks(&listed_again).into_iter().map(Some).chain([None]) {
        if let Some((part, _)) = read_part(context, path, rank)? {
            needed.extend(part.files().iter().map(|file| file.name.clone()));
        }
    }
    let unneeded = present.iter().filter(|name| !needed.contains(*name)).cloned();
    let (ours, mut strays): (Vec<_>, Vec<_>) = unneeded.partition(|name| names::is_ours(name));
    strays.retain(|name| names::is_data_file(name));
    if ours.is_empty() && !present.is_empty() {
        locate(context, path)?;
    }
    let leftovers = ours.into_iter().map(|name| measure(context, path, name));
    let leftovers = leftovers.collect::<Result<Vec<_>>>()?;
    if remove {
        context
            .for_each(&leftovers, |leftover| remove_tree(context, &path.join(&leftover.name)))?;
    }
    Ok(Cleaning { path: shown(path), leftovers, removed: remove, strays })
}

fn measure(context: &Context, folder: &Path, name: String) -> Result<Leftover> {
    let stat = |name: &String| context.storage.stat(&folder.join(name)).ok();
    let files: Vec<_> = files_under(context, folder, name.clone())?.iter().flat_map(stat).collect();
    let modified = files.iter().copied().chain(stat(&name)).map(|file| file.modified).max();
    let age = modified.and_then(|at| SystemTime::now().duration_since(at).ok()).unwrap_or_default();
    Ok(Leftover {
        name,
        bytes: files.iter().map(|file| file.len).sum(),
        age_seconds: age.as_secs(),
    })
}
