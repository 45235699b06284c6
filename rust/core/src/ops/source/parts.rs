//! A framework's step, which may be several checkpoints and loose files.

use std::collections::HashSet;

use super::identify::{self, StepContents, unless_foreign};
use super::{Archive, Format, Source};
use crate::engine::{Checkpoint, Context};
use crate::format::frameworks::{LIGHTNING_STATE, may_hold_raw_numbers};
use crate::format::{FileInfo, Manifest, Parsed, hub, nesting, schema};
use crate::store::{Location, Object};
use crate::{Error, Result};

const ZIP_END_LEN: u64 = 22;

/// A checkpoint within a folder.
pub struct Part {
    /// What goes before the names of its files: nothing, or its path and a slash.
    pub prefix: String,
    pub source: Source,
}

/// `None` for a file that is no zip of torch's, and so has nothing that could be checked. An empty
/// file is what a `torch.save` that was killed at once leaves, and zeros are what a power cut can.
pub fn archive_at(context: &Context, location: &Location) -> Result<Option<Archive>> {
    let file = match location.open() {
        Err(error) if error.is_not_an_object() || error.is_not_found() => return Ok(None),
        opened => opened?,
    };
    let head = file.read_vec(0, file.size()?.min(4))?;
    let may_be_raw = location.name().is_some_and(may_hold_raw_numbers);
    let is_blank = head == [0; 4] && (!may_be_raw || ends_as_a_zip(&*file)?);
    match is_blank || b"PK\x03\x04".starts_with(&head) {
        true => unless_foreign(Archive::open(context, location)),
        false => Ok(None),
    }
}

fn ends_as_a_zip(file: &dyn Object) -> Result<bool> {
    let size = file.size()?;
    Ok(size >= ZIP_END_LEN && file.read_vec(size - ZIP_END_LEN, 4)? == b"PK\x05\x06")
}

pub fn holds_nothing(step: &Location) -> Error {
    Error::incomplete(step.path(), "it holds no checkpoint")
}

impl Part {
    /// Opens the checkpoints at a location, and a step's loose `torch.save` files. Each of those is a
    /// part with no keys, since it may hold any object.
    pub fn all_of(context: &Context, location: &Location) -> Result<Vec<Self>> {
        let folder = identify::folder_of(location);
        let at_top = |source| Self { prefix: String::new(), source };
        let Some(StepContents { checkpoints, torch_files }) =
            identify::step_contents(context, &folder)?
        else {
            return Ok(vec![at_top(Source::open(context, location)?)]);
        };
        // A link that leads elsewhere is left to the rules for other files.
        let real = folder.limits().has_folders.then(|| folder.resolve()).transpose()?;
        let is_inside = |name: &String| {
            real.as_ref()
                .is_none_or(|real| folder.join(name).resolve().is_ok_and(|own| own.is_within(real)))
        };
        let top = identify::look_at_top(context, &folder)?;
        let mut parts =
            Vec::from_iter(top.map(|top| Source::at(context, top).map(at_top)).transpose()?);
        for name in checkpoints.iter().filter(|name| is_inside(name)) {
            parts.extend(unless_foreign(Self::open(context, &folder, name))?);
        }

        let own: HashSet<_> = parts.iter().flat_map(Self::files).collect();
        let mut loose = Manifest::default();
        for name in torch_files.into_iter().filter(|name| !own.contains(name)) {
            if is_inside(&name) && archive_at(context, &folder.join(&name))?.is_some() {
                let added = loose.add_file(FileInfo { name, size: None });
                added.map_err(|cause| Error::format(folder.path(), cause))?;
            }
        }
        let loose = Source::of(Format::Pt, folder.clone(), Checkpoint::of(folder, loose));
        parts.extend((!loose.manifest().files().is_empty()).then(|| at_top(loose)));
        if parts.is_empty() { Err(holds_nothing(location)) } else { Ok(parts) }
    }

    fn open(context: &Context, folder: &Location, name: &str) -> Result<Self> {
        Ok(Self { prefix: format!("{name}/"), source: Source::open(context, &folder.join(name))? })
    }

    pub fn files(&self) -> impl Iterator<Item = String> {
        self.source.manifest().files().iter().map(|file| format!("{}{}", self.prefix, file.name))
    }

    pub fn indexes(&self) -> impl Iterator<Item = String> {
        self.source.indexes().into_iter().map(|name| format!("{}{name}", self.prefix))
    }
}

impl Source {
    /// Opens a step as one checkpoint, which has the keys of all those in its folders.
    pub(super) fn of_step(
        context: &Context,
        folder: &Location,
        contents: &StepContents,
    ) -> Result<Self> {
        let names = &contents.checkpoints;
        let is_within = |name: &String, outer: &String| name.starts_with(&format!("{outer}/"));
        let outermost = names.iter().filter(|name| !names.iter().any(|own| is_within(name, own)));
        let parts = outermost.map(|name| Part::open(context, folder, name));
        let parts = parts.collect::<Result<Vec<_>>>()?;
        let is_a_model = |name: &&String| !name.contains('/') && name.contains(hub::MODEL);
        let rivals = Vec::from_iter(contents.torch_files.iter().filter(is_a_model));
        let paths = parts.iter().map(|part| part.source.location.clone());
        let paths = paths.chain(rivals.iter().map(|name| folder.join(name)));
        let lines: String = paths.map(|path| format!("\n  {path}")).collect();
        let refusal =
            Error::invalid(folder.path(), format!("it is not one checkpoint. Name one:{lines}"));
        // Each rank opens a rank-local save in its own way.
        if !rivals.is_empty() || parts.iter().any(|part| part.source.checkpoint.parts.is_some()) {
            return Err(refusal);
        }
        match <[_; 1]>::try_from(parts) {
            Ok([only]) => Ok(only.source),
            Err(parts) if parts.iter().all(|part| part.source.is_from_a_run()) => {
                Self::joined(folder, &parts)?.ok_or(refusal)
            }
            Err(_) => Err(refusal),
        }
    }

    /// Adds the keys of Lightning's `meta.pt` to those of its DCP folder, if it has that file.
    pub(in crate::ops) fn with_lightning_state(self, context: &Context) -> Result<Self> {
        let (folder, file) = (self.location.clone(), self.location.join(LIGHTNING_STATE));
        if self.format != Format::Dcp || !file.exists()? {
            return Ok(self);
        }
        let parts = [self, Self::open(context, &file)?]
            .map(|source| Part { prefix: String::new(), source });
        Self::joined(&folder, &parts)?
            .ok_or_else(|| Error::invalid(file.path(), "it has a key that the checkpoint has too"))
    }

    /// `None` if two parts have a key in common.
    fn joined(folder: &Location, parts: &[Part]) -> Result<Option<Self>> {
        let checkpoint =
            union(folder, parts).map_err(|cause| Error::format(folder.path(), cause))?;
        if !checkpoint.manifest.has_unique_keys() {
            return Ok(None);
        }
        let mut whole = Self::of(Format::Dcp, folder.clone(), checkpoint);
        for part @ Part { source, .. } in parts {
            let keys = source.shards.iter().map(|&entry| &source.manifest().entries()[entry].key);
            let shards = Vec::from_iter(keys.filter_map(|key| whole.manifest().position(key)));
            whole.shards.extend(shards);
            whole.inner_indexes.extend(part.indexes());
            whole.notes.extend_from_slice(&source.notes);
            whole.doubts.extend_from_slice(&source.doubts);
        }
        Ok(Some(whole))
    }
}

fn union(folder: &Location, parts: &[Part]) -> Parsed<Checkpoint> {
    let mut whole = Checkpoint::of(folder.clone(), Manifest::default());
    let (mut paths, mut marks) = (Vec::new(), HashSet::new());
    for part @ Part { source: Source { checkpoint, .. }, .. } in parts {
        let (own, first_file) = (&checkpoint.manifest, whole.manifest.files().len() as u32);
        for (name, file) in part.files().zip(own.files()) {
            whole.manifest.add_file(FileInfo { name, size: file.size })?;
        }
        let mut nesting = nesting::paths(&own.attributes)?;
        for entry in own.entries() {
            if entry.key.starts_with(schema::KEPT_BY_RANKS) && !marks.insert(&entry.key) {
                continue;
            }
            paths.extend(nesting.remove(&entry.key));
            whole.manifest.add_entry(entry.key.clone(), entry.tensor.clone())?;
            for (row, region) in own.regions(entry) {
                let new = whole.manifest.add_row(region)?;
                whole.manifest.place_like(new, (own, row), first_file)?;
                whole.layouts.extend(checkpoint.layouts.get(&row).map(|own| (new, own.clone())));
                whole.embedded.extend(checkpoint.embedded.get(&row).map(|own| (new, own.clone())));
            }
        }
        whole.fingerprint += &checkpoint.fingerprint;
    }
    let paths = paths.iter().map(Vec::as_slice);
    whole.manifest.attributes = nesting::new_attributes(paths, &Default::default(), None);
    Ok(whole)
}
