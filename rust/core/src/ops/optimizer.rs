//! Pairs a checkpoint's weights with its optimizer state, by their keys alone.
//!
//! State lies at `<optimizer>.state.<parameter>.<field>`, and a weight at `<model>.<parameter>`.

use std::collections::{BTreeMap, HashMap, HashSet};

use crate::format::{Entry, Manifest};

/// Yields each split of a key into a prefix, which is empty or ends in a dot, and the rest.
fn splits(key: &str) -> impl Iterator<Item = (&str, &str)> {
    [0].into_iter().chain(key.match_indices('.').map(|(at, _)| at + 1)).map(|at| key.split_at(at))
}

/// The optimizer's prefix and the parameter, for each way that a key may be optimizer state.
fn as_state(key: &str) -> impl Iterator<Item = (&str, &str)> {
    splits(key).filter_map(|(prefix, rest)| {
        Some((prefix, rest.strip_prefix("state.")?.rsplit_once('.')?.0))
    })
}

/// Lists the model's floating tensors that no optimizer has state for. Frozen parameters and
/// buffers cannot be told apart. Returns `None` if no optimizer state is keyed by weights' names.
pub(super) fn without_state(manifest: &Manifest) -> Option<Vec<String>> {
    let tensors = || manifest.entries().iter().filter(|entry| entry.tensor.is_some());
    let mut optimizers = BTreeMap::<_, HashSet<_>>::new();
    for (prefix, parameter) in tensors().flat_map(|entry| as_state(&entry.key)) {
        optimizers.entry(prefix).or_default().insert(parameter);
    }
    let mut owners = HashMap::<_, Vec<_>>::new();
    for (prefix, rest) in tensors().flat_map(|entry| splits(&entry.key)) {
        owners.entry(rest).or_default().push(prefix);
    }
    let (mut models, mut trained) = (HashSet::new(), HashSet::new());
    optimizers.retain(|_, parameters| {
        let mut votes = BTreeMap::<&str, usize>::new();
        for prefix in parameters.iter().filter_map(|parameter| owners.get(parameter)).flatten() {
            *votes.entry(prefix).or_default() += 1;
        }
        // Several prefixes can match: a moving average has the model's names, and a layer's names
        // can end in those of the top level. Break ties by `model.`, and then by the shortest.
        let rank = |&(prefix, count): &(&str, usize)| {
            (count, prefix.starts_with("model."), std::cmp::Reverse(prefix.len()))
        };
        let Some((model, _)) = votes.into_iter().max_by_key(rank) else { return false };
        trained.extend(parameters.iter().map(|parameter| format!("{model}{parameter}")));
        models.insert(model);
        true
    });
    let is_weight = |entry: &&Entry| {
        let dtype = entry.tensor.as_ref().map_or("", |tensor| &tensor.properties.dtype);
        let is_state = as_state(&entry.key).any(|(prefix, _)| optimizers.contains_key(prefix));
        (dtype.contains("float") || dtype.contains("complex"))
            && splits(&entry.key).any(|(prefix, _)| models.contains(prefix))
            && !is_state
    };
    let untrained = tensors().filter(is_weight).filter(|entry| !trained.contains(&entry.key));
    (!models.is_empty()).then(|| untrained.map(|entry| entry.key.clone()).collect())
}
