//! Pairs a checkpoint's weights with its optimizer state, by their keys alone.
//!
//! State lies at `<optimizer>.state.<parameter>.<field>`, and a weight at `<model>.<parameter>`.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use crate::format::{Entry, Manifest};

/// Yields each split of a key into a prefix, which is empty or ends in a dot, and the rest.
pub(super) fn splits(key: &str) -> impl Iterator<Item = (&str, &str)> {
    [0].into_iter().chain(key.match_indices('.').map(|(at, _)| at + 1)).map(|at| key.split_at(at))
}

/// The optimizer's prefix and the parameter, for each way that a key may be optimizer state.
fn as_state(key: &str) -> impl Iterator<Item = (&str, &str)> {
    splits(key).filter_map(|(prefix, rest)| {
        Some((prefix, rest.strip_prefix("state.")?.rsplit_once('.')?.0))
    })
}

/// For each name that a tensor's key ends in, the prefixes that come before it.
pub(super) struct Owners<'m>(HashMap<&'m str, Vec<&'m str>>);

impl<'m> Owners<'m> {
    pub fn of(manifest: &'m Manifest) -> Self {
        let mut owners = HashMap::<_, Vec<_>>::new();
        for (prefix, rest) in tensors(manifest).flat_map(|entry| splits(&entry.key)) {
            owners.entry(rest).or_default().push(prefix);
        }
        Self(owners)
    }

    /// The prefix of the model that has most of these parameters.
    pub fn model_of<'p>(&self, parameters: impl Iterator<Item = &'p str>) -> Option<&'m str> {
        let mut votes = BTreeMap::<&str, usize>::new();
        for prefix in parameters.filter_map(|parameter| self.0.get(parameter)).flatten() {
            *votes.entry(prefix).or_default() += 1;
        }
        // Several prefixes can match: a moving average has the model's names, and a layer's names
        // can end in those of the top level. Break ties by `model.`, and then by the shortest.
        let rank = |&(prefix, count): &(&str, usize)| {
            (count, prefix.starts_with("model."), std::cmp::Reverse(prefix.len()))
        };
        votes.into_iter().max_by_key(rank).map(|(prefix, _)| prefix)
    }
}

fn tensors(manifest: &Manifest) -> impl Iterator<Item = &Entry> {
    manifest.entries().iter().filter(|entry| entry.tensor.is_some())
}

/// The optimizers of a checkpoint.
pub(super) struct Optimizers<'m> {
    prefixes: BTreeSet<&'m str>,
    /// Those that have no groups and no telling name. They may be a module that is called `state`.
    doubtful: BTreeSet<&'m str>,
    /// The prefixes of the models whose weights' names the state is kept under.
    models: HashSet<&'m str>,
    /// The keys of the weights that have state.
    pub trained: HashSet<String>,
}

impl<'m> Optimizers<'m> {
    pub fn of(manifest: &'m Manifest) -> Self {
        let mut candidates = BTreeMap::<_, HashSet<_>>::new();
        for (prefix, parameter) in tensors(manifest).flat_map(|entry| as_state(&entry.key)) {
            candidates.entry(prefix).or_default().insert(parameter);
        }
        let with_groups = manifest.entries().iter().filter_map(|entry| as_group(&entry.key));
        let prefixes = with_groups.map(|(prefix, _)| prefix).collect();
        let (doubtful, models, trained) = Default::default();
        let mut found = Self { prefixes, doubtful, models, trained };
        let owners = (!candidates.is_empty()).then(|| Owners::of(manifest));
        for (prefix, parameters) in candidates {
            let Some(model) =
                owners.as_ref().and_then(|it| it.model_of(parameters.iter().copied()))
            else {
                continue;
            };
            found.trained.extend(parameters.iter().map(|parameter| format!("{model}{parameter}")));
            found.models.insert(model);
            match prefix.to_lowercase().contains("opt") {
                true => found.prefixes.insert(prefix),
                false => found.doubtful.insert(prefix),
            };
        }
        found
    }

    /// Whether a key is of an optimizer's state or of its groups.
    pub fn have(&self, key: &str) -> bool {
        as_state(key).chain(as_group(key)).any(|(prefix, _)| self.prefixes.contains(prefix))
    }
}

/// The optimizer's prefix, and what follows `param_groups.`, if the key is of a group.
pub(super) fn as_group(key: &str) -> Option<(&str, &str)> {
    splits(key).find_map(|(prefix, rest)| Some((prefix, rest.strip_prefix("param_groups.")?)))
}

/// Lists the model's floating tensors that no optimizer has state for. Frozen parameters and
/// buffers cannot be told apart. Returns `None` if no optimizer state is keyed by weights' names.
pub(super) fn without_state(manifest: &Manifest) -> Option<Vec<String>> {
    let optimizers @ Optimizers { doubtful, models, trained, .. } = &Optimizers::of(manifest);
    let is_weight = |entry: &&Entry| {
        let dtype = entry.tensor.as_ref().map_or("", |tensor| &tensor.properties.dtype);
        (dtype.contains("float") || dtype.contains("complex"))
            && splits(&entry.key).any(|(prefix, _)| models.contains(prefix))
            && !optimizers.have(&entry.key)
            && !as_state(&entry.key).any(|(prefix, _)| doubtful.contains(prefix))
    };
    let untrained =
        tensors(manifest).filter(is_weight).filter(|entry| !trained.contains(&entry.key));
    (!models.is_empty()).then(|| untrained.map(|entry| entry.key.clone()).collect())
}
