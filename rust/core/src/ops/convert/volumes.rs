//! The files of a destination that is not DCP: one file, or the shards and the index of a folder.

use std::cmp::Reverse;
use std::ops::Range;

use super::items::Item;
use super::shares::members_for;
use crate::format::hub::{Family, Role};
use crate::format::safetensors;

const DEFAULT_MAX_SHARD_SIZE: u64 = 5_000_000_000;

/// A file, and the items in it.
pub(super) struct Volume {
    pub name: String,
    pub items: Range<usize>,
}

#[derive(Default)]
pub(super) struct Volumes {
    pub files: Vec<Volume>,
    pub index: Option<String>,
    /// What a folder calls its weights.
    pub family: Option<Family>,
}

impl Volumes {
    pub fn one(name: &str, items: &[Item]) -> Self {
        Self {
            files: vec![Volume { name: name.to_owned(), items: 0..items.len() }],
            ..Self::default()
        }
    }

    /// Splits the items among files, in order, so that each of `members` has files of its own.
    pub fn split(items: &[Item], family: Family, max_size: Option<u64>, members: usize) -> Self {
        let max_size = max_size.unwrap_or(DEFAULT_MAX_SHARD_SIZE);
        let lens: Vec<_> = items.iter().map(Item::byte_len).collect();
        let (mut ranges, mut size, owners) =
            (Vec::<Range<usize>>::new(), 0u64, members_for(&lens, members));
        for (index, len) in lens.into_iter().enumerate() {
            size = size.saturating_add(len);
            match ranges.last_mut() {
                Some(last) if size <= max_size && owners[last.start] == owners[index] => {
                    last.end += 1
                }
                _ => {
                    size = len;
                    ranges.push(index..index + 1);
                }
            }
        }
        let count = ranges.len() as u32;
        let role = |number| if count == 1 { Role::Whole } else { Role::Shard { number, count } };
        let volume = |(items, number)| Volume { name: family.name(role(number)), items };
        let files = ranges.into_iter().zip(1..).map(volume).collect();
        Self { files, index: (count > 1).then(|| family.name(Role::Index)), family: Some(family) }
    }

    /// Puts wider dtypes first within each file, so that every tensor is aligned.
    pub fn align(&self, items: &mut [Item]) {
        for volume in &self.files {
            items[volume.items.clone()]
                .sort_by_key(|item| Reverse(item.dtype.map(|dtype| dtype.size)));
        }
    }

    /// The files that one member of a team writes.
    pub fn of_member(&self, items: &[Item], member: usize, members: usize) -> Vec<&Volume> {
        let len = |volume: &Volume| {
            items[volume.items.clone()].iter().map(Item::byte_len).fold(0, u64::saturating_add)
        };
        let owners = members_for(&Vec::from_iter(self.files.iter().map(len)), members);
        self.files.iter().zip(owners).filter(|it| it.1 == member).map(|it| it.0).collect()
    }

    pub fn encode_index(&self, items: &[Item]) -> Vec<u8> {
        let places = self.files.iter().flat_map(|volume| {
            items[volume.items.clone()].iter().map(|item| (&*item.key, &*volume.name))
        });
        safetensors::encode_index(
            &places.collect(),
            items.iter().map(Item::byte_len).fold(0, u64::saturating_add),
        )
    }

    /// Whether a file of this name would pass for some of the weights, or be loaded in their place.
    pub fn displace(&self, name: &str) -> bool {
        let is_own =
            self.files.iter().any(|it| it.name == name) || self.index.as_deref() == Some(name);
        is_own
            || self.family.as_ref().is_some_and(|it| it.has(name) || it.as_safetensors().has(name))
    }
}
