//! Puts a checkpoint aside, whole, so that a save which cannot replace it atomically can take its
//! folder. Composer overwrites in this way. At every moment, [`current`] finds a whole checkpoint.

use super::names::{self, METADATA};
use crate::store::{Deletion, Location};
use crate::{Error, Result};

/// The folder, within a checkpoint's own, of the checkpoint that a save is replacing.
const ASIDE: &str = "dcpfast-replaced";

/// The data files among `present`, and then the metadata.
fn checkpoint_files(mut present: Vec<String>) -> Vec<String> {
    present.retain(|name| names::is_data_file(name));
    present.push(METADATA.to_owned());
    present
}

/// Moves the folder's checkpoint aside, if it has one. If the store cannot keep the checkpoint
/// whole meanwhile, it stays where it is, and the reason is returned.
pub fn put_aside(folder: &Location) -> Result<Option<Error>> {
    if !folder.join(METADATA).exists()? {
        return Ok(None);
    }
    let files = checkpoint_files(folder.list()?);
    remove_aside(folder)?;
    let pairs: Vec<_> = files.iter().map(|name| (name, name)).collect();
    if let Err(reason) = folder.share(&folder.join(ASIDE), &pairs) {
        return remove_aside(folder).map(|()| Some(reason));
    }
    folder.delete(&[METADATA], Deletion::Durable)?;
    folder.delete(&files[..files.len() - 1], Deletion::Lazy).map(|()| None)
}

/// Removes the checkpoint that was put aside. The folder must have a durable one of its own.
pub fn remove_aside(folder: &Location) -> Result<()> {
    let aside = folder.join(ASIDE);
    let mut files = checkpoint_files(aside.list_if_present()?);
    files.reverse();
    aside.delete(&files, Deletion::Lazy)?;
    aside.delete_empty_folder()
}

/// Returns the checkpoint that was put aside, if the save that was replacing it never committed.
pub fn current(folder: &Location) -> Result<Option<Location>> {
    let aside = folder.join(ASIDE);
    let is_aside = !folder.join(METADATA).exists()? && aside.join(METADATA).exists()?;
    Ok(is_aside.then_some(aside))
}
