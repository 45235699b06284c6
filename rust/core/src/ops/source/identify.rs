//! Finds the checkpoint that a user means by a location, and tells its format.

use std::path::PathBuf;

use super::Format;
use crate::engine::names;
use crate::store::Location;
use crate::{Error, ErrorKind, Result};

pub const HUB_WEIGHTS: &str = "model.safetensors";
pub const HUB_INDEX: &str = "model.safetensors.index.json";

/// The limits on the search for a run's checkpoints: how many folders, and how deep.
const MAX_SEARCHED: usize = 2000;
const SEARCH_DEPTH: usize = 2;

pub struct Identified {
    pub format: Format,
    /// The folder or the file that was meant.
    pub location: Location,
    pub folder: Location,
    /// The file to start from. A DCP folder has none.
    pub name: Option<String>,
}

pub(super) fn is_index(name: &str) -> bool {
    name.ends_with(".json")
}

/// The location itself, or its folder if it names a metadata file.
pub fn folder_of(location: &Location) -> Location {
    let is_metadata = location.name().is_some_and(|name| has_metadata(&[name.to_owned()]));
    if is_metadata { location.parent() } else { location.clone() }
}

fn has_metadata(present: &[String]) -> bool {
    present.iter().any(|name| name == names::METADATA) || !names::local_ranks(present).is_empty()
}

pub fn identify(location: &Location) -> Result<Identified> {
    let folder = folder_of(location);
    let present = match folder.list() {
        Err(error) if error.is_not_a_folder() => return file(folder),
        outcome => outcome?,
    };
    // Data files with no metadata are an unfinished save. Opening it as DCP reports that.
    let (format, name) = match weights(&present) {
        _ if has_metadata(&present) => (Format::Dcp, None),
        Some(name) => (Format::Safetensors, Some(name.to_owned())),
        None if present.iter().any(|name| names::is_data_file(name)) => (Format::Dcp, None),
        None => return Err(no_checkpoint(&folder)),
    };
    Ok(Identified { format, location: folder.clone(), folder, name })
}

/// Picks a folder's safetensors file or index, in the order that transformers looks for them.
fn weights(present: &[String]) -> Option<&str> {
    let only = |suffix| match present.iter().filter(|n| n.ends_with(suffix)).collect::<Vec<_>>()[..]
    {
        [only] => Some(only.as_str()),
        _ => None,
    };
    // One shard is not the model, even if the others and the index have not arrived.
    let is_shard = |name: &&str| name.contains("-of-");
    let usual = [HUB_WEIGHTS, HUB_INDEX].into_iter().find(|name| present.iter().any(|n| n == name));
    usual.or(only(".safetensors.index.json")).or(only(".safetensors").filter(|n| !is_shard(n)))
}

fn file(location: Location) -> Result<Identified> {
    let refuse = |problem| Err(Error::new(ErrorKind::Unsupported, location.path(), problem));
    let Some(name) = location.name() else {
        return refuse("its name is not UTF-8");
    };
    let file = location.open()?;
    let format = match &file.read_vec(0, file.size()?.min(9))?[..] {
        _ if names::is_data_file(name) => return refuse("it is one data file. Give its folder"),
        b"version h" => return refuse("it is a Git LFS pointer. Fetch the file itself"),
        _ if name.ends_with(".safetensors") || name.ends_with(".safetensors.index.json") => {
            Format::Safetensors
        }
        [b'P', b'K', 3, 4, ..] => Format::Pt,
        [_, _, _, _, 0, 0, 0, 0, b'{'] if !is_index(name) => Format::Safetensors,
        [0x80, 2..=5, ..] => {
            return refuse(
                "it is a bare pickle, or from before torch 1.6. Save it again with torch",
            );
        }
        _ => return refuse("it is no DCP folder, safetensors file or torch.save file"),
    };
    Ok(Identified { format, name: Some(name.to_owned()), folder: location.parent(), location })
}

fn no_checkpoint(root: &Location) -> Error {
    let path = root.path();
    let is_file = |name: &str| [".safetensors", ".pt", ".pth"].iter().any(|e| name.ends_with(e));
    let (mut found, mut level, mut searched) = (Vec::new(), vec![PathBuf::new()], 0);
    for depth in 0..=SEARCH_DEPTH {
        for folder in std::mem::take(&mut level).into_iter().take(MAX_SEARCHED - searched) {
            searched += 1;
            let Ok(present) = root.join(&folder).list() else { continue };
            if has_metadata(&present) || weights(&present).is_some() {
                found.push(folder);
                continue;
            }
            for name in present.iter().filter(|name| !names::is_ours(name)) {
                if depth == 0 && is_file(name) { &mut found } else { &mut level }
                    .push(folder.join(name));
            }
        }
    }
    if found.is_empty() {
        return Error::invalid(path, "it holds no checkpoint").advise("Check the path");
    }
    // Shorter first, so that step-900 comes before step-1000.
    found.sort_by_key(|folder| (folder.as_os_str().len(), folder.clone()));
    let lines: String = found.iter().map(|it| format!("\n  {}", path.join(it).display())).collect();
    Error::invalid(path, format!("it is not one checkpoint. Name one of those in it:{lines}"))
}
