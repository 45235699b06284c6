//! Selects the keys to convert, and gives each its new name and dtype.

use std::cell::Cell;
use std::collections::HashMap;

use super::place::Shard;
use crate::format::nesting::{self, Step};
use crate::format::number::Cast;
use crate::format::{Body, DType, Entry};
use crate::ops::source::Source;
use crate::ops::{misuse, some_of};
use crate::{Error, Result};

/// The prefix under which `dcpfast.save` keeps per-rank state, which is neither split nor cast.
const PER_RANK: &str = "dcpfast.";

#[derive(Clone, Debug, Default)]
pub struct Selection {
    /// Patterns of the source's keys. With none, every key is included.
    pub include: Vec<String>,
    pub exclude: Vec<String>,
    /// Prefixes and their replacements. The first that fits a key applies.
    pub rename: Vec<(String, String)>,
    pub dtype: Option<String>,
}

/// One key of the destination.
pub(super) struct Item<'a> {
    pub entry: &'a Entry,
    pub key: String,
    pub path: Vec<Step>,
    /// The dtype to write. `None` for an item whose records are copied as they are.
    pub dtype: Option<&'static DType>,
    pub cast: Option<Cast>,
    /// The chunks to write, if it has a `dtype`.
    pub shards: Vec<Shard>,
}

impl Item<'_> {
    pub fn is_per_rank(&self) -> bool {
        self.entry.key.starts_with(PER_RANK)
    }

    /// The size of its elements as written, or 0 for an item whose records are copied as they are.
    pub fn byte_len(&self) -> u64 {
        self.dtype.map_or(0, |dtype| self.entry.shape().iter().product::<u64>() * dtype.size)
    }
}

/// A shell pattern that remembers whether it has matched. `*` matches dots too.
pub(super) struct Pattern<'a> {
    text: &'a str,
    glob: Option<glob::Pattern>,
    used: Cell<bool>,
}

impl<'a> Pattern<'a> {
    pub fn new(text: &'a str) -> Self {
        let mut chars: Vec<_> = text.chars().collect();
        chars.dedup_by(|a, b| (*a, *b) == ('*', '*'));
        // A slash is an ordinary character in a key, and an invalid pattern matches literally.
        Self { text, glob: glob::Pattern::new(&String::from_iter(chars)).ok(), used: false.into() }
    }

    pub fn matches(&self, key: &str) -> bool {
        let matches = key == self.text || self.glob.as_ref().is_some_and(|glob| glob.matches(key));
        self.used.set(self.used.get() || matches);
        matches
    }

    /// Fails if the pattern never matched. `keys`, which it was tried on, go into the message.
    pub fn check_used<'k>(&self, role: &str, keys: impl Iterator<Item = &'k str>) -> Result<()> {
        if self.used.get() {
            return Ok(());
        }
        Err(unmatched(&format!("the {role} pattern"), self.text, keys))
    }
}

fn unmatched<'k>(what: &str, text: &str, keys: impl Iterator<Item = &'k str>) -> Error {
    let (core, keys) = (text.trim_matches(['*', '.']), keys.collect::<Vec<_>>());
    let near: Vec<_> = keys.iter().copied().filter(|key| key.contains(core)).collect();
    let examples = some_of(if near.is_empty() { &keys } else { &near });
    misuse(format!("{what} {text:?} applies to no key. Keys look like {examples}"))
}

pub(super) fn select<'a>(source: &'a Source, selection: &Selection) -> Result<Vec<Item<'a>>> {
    let manifest = source.manifest();
    let target = selection.dtype.as_deref().map(|name| {
        let problem = || misuse(format!("cannot cast to {name:?}. Give bf16, fp16, fp32 or fp64"));
        Cast::target(name).ok_or_else(problem)
    });
    let target = target.transpose()?;
    let mut paths =
        nesting::paths(&manifest.attributes).map_err(|e| Error::format(source.path(), e))?;
    let mut items = Vec::new();
    for entry in filter(manifest.entries(), selection)? {
        let path = paths.remove(&entry.key).unwrap_or_else(|| vec![Step::Name(entry.key.clone())]);
        let is_array = entry.rows.clone().all(|row| manifest.record(row).body != Body::Opaque);
        let dtype = entry.dtype().filter(|_| is_array);
        let key = entry.key.clone();
        let mut item = Item { entry, key, path, dtype, cast: None, shards: Vec::new() };
        if let Some((from, to)) = dtype.zip(target).filter(|_| !item.is_per_rank()) {
            item.cast = Cast::new(from, to);
            item.dtype = item.cast.map(|_| to).or(dtype);
        }
        items.push(item);
    }
    rename(&mut items, &selection.rename)?;
    Ok(items)
}

fn filter<'a>(entries: &'a [Entry], selection: &Selection) -> Result<Vec<&'a Entry>> {
    let [include, exclude] = [&selection.include, &selection.exclude]
        .map(|patterns| patterns.iter().map(|text| Pattern::new(text)).collect::<Vec<_>>());
    // Try every pattern on every key, so that one is not called unused when another matched first.
    let any = |patterns: &[Pattern], key| patterns.iter().filter(|p| p.matches(key)).count() > 0;
    let is_taken = |entry: &&'a Entry| {
        (any(&include, &entry.key) || include.is_empty()) & !any(&exclude, &entry.key)
    };
    let taken: Vec<_> = entries.iter().filter(is_taken).collect();
    for (role, patterns) in [("include", &include), ("exclude", &exclude)] {
        let keys = || entries.iter().map(|entry| &*entry.key);
        patterns.iter().try_for_each(|pattern| pattern.check_used(role, keys()))?;
    }
    if taken.is_empty() && !entries.is_empty() {
        return Err(misuse("the patterns leave no key"));
    }
    Ok(taken)
}

fn rename(items: &mut [Item], rules: &[(String, String)]) -> Result<()> {
    let mut used = vec![false; rules.len()];
    for item in items.iter_mut() {
        if let Some(rule) = rules.iter().position(|(old, _)| item.key.starts_with(old)) {
            item.path = nesting::renamed(&item.path, &rules[rule].0, &rules[rule].1);
            item.key = nesting::flat_key(&item.path);
            used[rule] = true;
            if item.key.is_empty() {
                return Err(misuse(format!("renaming leaves {:?} no name", item.entry.key)));
            }
        }
    }
    if let Some(rule) = used.iter().position(|used| !used) {
        let keys = items.iter().map(|item| &*item.entry.key);
        return Err(unmatched("renaming the prefix", &rules[rule].0, keys));
    }
    let mut origins = HashMap::new();
    for Item { entry, key, .. } in &*items {
        if let Some(other) = origins.insert(key, &entry.key) {
            return Err(misuse(format!("{other:?} and {:?} would both be {key:?}", entry.key)));
        }
    }
    Ok(())
}
