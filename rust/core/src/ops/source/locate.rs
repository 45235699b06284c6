//! From the path that a user typed to the checkpoint that they mean.

use std::io;
use std::path::{Path, PathBuf};

use super::Format;
use crate::engine::{Context, names};
use crate::error::IoContext;
use crate::storage::{Access, DataFile};
use crate::{Error, ErrorKind, Result};

pub const HUB_WEIGHTS: &str = "model.safetensors";
pub const HUB_INDEX: &str = "model.safetensors.index.json";

/// How many folders are looked into, and how far down, for the checkpoints of a run.
const MAX_SEARCHED: usize = 2000;
const SEARCH_DEPTH: usize = 2;

pub struct Location {
    pub format: Format,
    pub path: PathBuf,
    pub directory: PathBuf,
    /// The file to start from. A DCP folder has none.
    pub name: Option<String>,
}

pub(super) fn is_index(name: &str) -> bool {
    name.ends_with(".json")
}

pub fn parent_of(path: &Path) -> PathBuf {
    path.parent().filter(|parent| *parent != Path::new("")).unwrap_or(Path::new(".")).to_owned()
}

/// Without a trailing slash; and for a metadata file, its folder.
pub fn folder_of(path: &Path) -> Result<PathBuf> {
    let text = path.to_string_lossy();
    let is_scheme = |scheme: &str| scheme.bytes().all(|byte| byte.is_ascii_alphanumeric());
    if text.split_once("://").is_some_and(|(scheme, _)| is_scheme(scheme)) {
        let problem = "URLs are not supported. Use a local or mounted path";
        return Err(Error::new(ErrorKind::Unsupported, path, problem));
    }
    if text.is_empty() {
        return Err(Error::invalid(path, "a path is empty"));
    }
    let path: PathBuf = path.components().collect();
    let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
    Ok(if has_metadata(&[name]) { parent_of(&path) } else { path })
}

fn has_metadata(present: &[String]) -> bool {
    present.iter().any(|name| name == names::METADATA) || !names::local_ranks(present).is_empty()
}

pub fn locate(context: &Context, path: &Path) -> Result<Location> {
    let path = folder_of(path)?;
    let present = match context.storage.list(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotADirectory => return file(context, path),
        outcome => outcome.during("open it", &path)?,
    };
    // Data files alone are a save that never finished, which opening it says.
    let (format, name) = match weights(&present) {
        _ if has_metadata(&present) => (Format::Dcp, None),
        Some(name) => (Format::Safetensors, Some(name.to_owned())),
        None if present.iter().any(|name| names::is_data_file(name)) => (Format::Dcp, None),
        None => return Err(no_checkpoint(context, &path)),
    };
    Ok(Location { format, directory: path.clone(), path, name })
}

/// The file that stands for the safetensors in a folder, in the order that transformers looks.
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

fn file(context: &Context, path: PathBuf) -> Result<Location> {
    let refuse = |problem| Err(Error::new(ErrorKind::Unsupported, &path, problem));
    let Some(name) = path.file_name().and_then(|name| name.to_str()) else {
        return refuse("its name is not UTF-8");
    };
    let file = DataFile::buffered(&*context.storage, &path, Access::Read)?;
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
    Ok(Location { format, name: Some(name.to_owned()), directory: parent_of(&path), path })
}

fn no_checkpoint(context: &Context, path: &Path) -> Error {
    let is_file = |name: &str| [".safetensors", ".pt", ".pth"].iter().any(|e| name.ends_with(e));
    let (mut found, mut level, mut searched) = (Vec::new(), vec![PathBuf::new()], 0);
    for depth in 0..=SEARCH_DEPTH {
        for folder in std::mem::take(&mut level).into_iter().take(MAX_SEARCHED - searched) {
            searched += 1;
            let Ok(present) = context.storage.list(&path.join(&folder)) else { continue };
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
