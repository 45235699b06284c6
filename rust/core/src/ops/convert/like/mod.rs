//! Makes a Hugging Face folder of a model's weights. They get the keys, the dtypes and the files of
//! another folder, the *base*. If that has no weights of their kind, they get what `save_pretrained`
//! would give them.

mod configs;
mod frozen;
mod names;
mod slots;
mod ties;
mod twins;
mod weights;

use std::collections::HashMap;

use super::destination::format_by_name;
use super::items::Item;
use super::volumes::{Volume, Volumes};
use super::{Draft, LeftOut, Options};
use crate::engine::Context;
use crate::format::nesting::Step;
use crate::format::number::Cast;
use crate::format::published::Published;
use crate::format::{DType, Entry, hub};
use crate::ops::keys::Moved;
use crate::ops::source::{Format, Source};
use crate::ops::{misuse, some_of};
use crate::store::Location;
use crate::{Error, ErrorKind, Result};
use slots::Slot;
use weights::Weights;

const NO_OPTIONS: &str = "`like` takes the format, the dtypes, the files and any missing weights from \
    its folder. Leave out `base`, and any format, dtype, shard size, world size or placement";

#[derive(Clone, Copy)]
pub(super) struct Like<'a> {
    pub context: &'a Context,
    pub source: &'a Source,
    pub base: Option<&'a Source>,
    pub published: Option<&'a Published>,
    pub options: &'a Options,
    /// If not, any weight that could be a tie is taken for one, and no fingerprint is checked.
    pub reads_data: bool,
}

fn is_adapter(base: &Source) -> bool {
    base.family.as_ref().is_some_and(|family| family.stem == hub::ADAPTER)
        || base.location.name().is_some_and(|name| name.starts_with(hub::ADAPTER))
}

impl<'a> Like<'a> {
    pub fn draft(self, keys: &[Moved], destination: &Location) -> Result<Draft<'a>> {
        // The record may be that of another part of the model than the one that was selected.
        if self.published.is_some_and(|own| !self.is_live() && !names::has_any_of(keys, own)) {
            return Self { published: None, ..self }.draft(keys, destination);
        }
        let Options { to, mesh, place, dtype, max_shard_size, base, .. } = self.options;
        let has_dtypes = self.lender().is_some() && !self.is_live();
        let are_given = [to.is_some(), base.is_some(), mesh.is_some(), max_shard_size.is_some()];
        if are_given.contains(&true) || !place.is_empty() || dtype.is_some() && has_dtypes {
            return Err(misuse(NO_OPTIONS));
        }
        if format_by_name(destination.path()).is_some() {
            let problem = "a model is published as a folder, and this is named as a file";
            return Err(Error::invalid(destination.path(), problem));
        }
        match self.draft_by_map(keys, self.published) {
            // The source and the base may both have the live names, or both the published ones.
            Err(error)
                if error.kind() == ErrorKind::Invalid
                    && self.published.is_some_and(|published| !published.is_adapter)
                    && self.lender().is_some()
                    && !self.is_live() =>
            {
                Self { published: None, ..self }
                    .draft_by_map(keys, self.published)
                    .map_err(|_| error)
            }
            drafted => drafted,
        }
    }

    fn is_live(self) -> bool {
        self.source.holder.is_some()
    }

    /// The base, if it has weights of the kind that the result is to have.
    fn lender(self) -> Option<&'a Source> {
        let is_alike = |base: &Source, published: &Published| {
            published.is_adapter == is_adapter(base)
                && (!base.configs.is_quantized() || configs::is_quantized(published))
        };
        let base = self.base.filter(|base| !base.manifest().entries().is_empty())?;
        self.published.is_none_or(|published| is_alike(base, published)).then_some(base)
    }

    fn is_adapter(self) -> bool {
        self.published.map_or_else(|| self.base.is_some_and(is_adapter), |own| own.is_adapter)
    }

    fn draft_by_map(self, keys: &[Moved], recorded: Option<&Published>) -> Result<Draft<'a>> {
        let (source, lender) = (self.source, self.lender());
        let slots = slots::of(self)?;
        let (weights, values, mut notes) = Weights::find(self, keys, &slots)?;
        weights.check_none_is_lost(self, &slots)?;
        let frozen = frozen::check(self, &weights, &slots)?;
        let twins = twins::in_base(self, &weights, &slots, &frozen)?;
        let dtype = self.options.dtype.as_deref().map(super::items::target).transpose()?;

        // The run's config would not describe a part of another adapter.
        let has_own_adapter =
            self.is_adapter() && (recorded.is_some() || source.configs.adapter.is_some());
        let (mut items, mut taken) = (Vec::new(), Vec::new());
        for (number, slot) in slots.iter().enumerate() {
            let filled = twins.get(&number).map_or(slot, |&twin| &slots[twin]);
            let mut item = match (weights.item(self, filled, slot.key)?, lender.zip(slot.like)) {
                (Some(item), _) => item,
                (None, Some((base, like))) if frozen.contains(slot.key) || !has_own_adapter => {
                    taken.extend((!frozen.contains(slot.key)).then_some(slot.key));
                    Item::of(base, like, slot.key.to_owned(), path_of(slot.key))
                }
                (None, _) => return Err(weights.lacking(self, slot)),
            };
            self.fit(&mut item, slot, dtype)?;
            items.push(item);
        }
        notes.extend(lender.filter(|_| !taken.is_empty()).map(|base| {
            format!(
                "only {} has these, so they are taken from it: {}",
                base.location,
                some_of(&taken)
            )
        }));
        if self.base.is_some_and(|base| !base.is_folder) {
            let note = "the base is a file, so its config and tokenizer are not copied. For those, \
                give its folder";
            notes.push(note.to_owned());
        }
        // A live model's files follow its shards, so that all ranks write.
        let given = lender.filter(|_| !self.is_live());
        let reason = "a folder of weights holds only tensors";
        Ok(Draft {
            source,
            sources: [source].into_iter().filter(|_| !self.is_live()).chain(self.base).collect(),
            like: self.base,
            items,
            shapes: HashMap::new(),
            format: (given.map_or(Format::Safetensors, |base| base.format), false),
            volumes: given.map(volumes_of),
            stem: Some(if self.is_adapter() { hub::ADAPTER } else { hub::MODEL }),
            configs: configs::of(self, recorded, dtype, &mut notes)?,
            left_out: values.into_iter().map(|name| LeftOut { name, reason }).collect(),
            notes: [&source.doubts[..], &notes].concat(),
        })
    }

    /// Gives an item its dtype, and checks its shape.
    fn fit(self, item: &mut Item, slot: &Slot, asked: Option<&'static DType>) -> Result<()> {
        let is_float = item.dtype.is_some_and(|own| Cast::target(own.name).is_some());
        let like = slot.like.filter(|_| asked.is_none() || !is_float);
        let wide = asked.zip(self.published).and_then(|(dtype, own)| own.float32.get(dtype.name));
        let is_wide = |name: &&str| wide.is_some_and(|names| names.contains(*name));
        let asked = asked.filter(|_| !slot.names().iter().any(is_wide));
        like.and_then(Entry::dtype).or(asked).into_iter().for_each(|dtype| item.cast_to(dtype));
        let [own, theirs] = [item.entry, like.unwrap_or(item.entry)].map(|entry| {
            entry.tensor.as_ref().map_or("a value", |tensor| &tensor.properties.dtype)
        });
        let base = self.base.unwrap_or(self.source);
        let (problem, advice) = if item.shape() != slot.shape() {
            (
                format!("it is {:?}, and {:?} in {}", item.shape(), slot.shape(), base.location),
                "The base's config would not fit: use a base that has this shape",
            )
        } else if own != theirs && item.cast.is_none() {
            (
                format!("it is {own}, which cannot be cast to the {theirs} of {}", base.location),
                "Use a base that is not quantized",
            )
        } else if item.dtype.is_none() && (base.format != Format::Pt || slot.like.is_none()) {
            (
                "it is no plain tensor, which is all that safetensors holds".to_owned(),
                "Save plain weights",
            )
        } else {
            return Ok(());
        };
        Err(Error::invalid(item.source.path(), problem).for_key(&item.entry.key).advise(advice))
    }
}

fn path_of(key: &str) -> Vec<Step> {
    vec![Step::Name(key.to_owned())]
}

fn volumes_of(base: &Source) -> Volumes {
    let (manifest, mut files) = (base.manifest(), Vec::<Volume>::new());
    for (number, entry) in manifest.entries().iter().enumerate() {
        let name = &manifest.files()[manifest.record(entry.rows.start).file as usize].name;
        match files.last_mut().filter(|last| last.name == *name) {
            Some(last) => last.items.end += 1,
            None => files.push(Volume { name: name.clone(), items: number..number + 1 }),
        }
    }
    Volumes { files, index: base.index.clone(), family: base.family.clone() }
}
