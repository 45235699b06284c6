//! Keeps the names in an optimizer's `param_groups` in step with renamed state and weights.

use std::collections::{BTreeMap, HashMap};

use super::Moves;
use crate::format::saved;
use crate::ops::optimizer::{Owners, as_group, splits};
use crate::ops::some_of;
use crate::{Error, Result};

/// Old and new names of parameters.
pub(super) type Names = HashMap<String, String>;

#[derive(Default)]
struct Groups<'s> {
    parameters: Vec<String>,
    /// The row and the record of each list of a group's parameters.
    lists: Vec<(usize, Vec<u8>)>,
    /// A flattened optimizer has `param_groups.NAME.SETTING`: the entry, the name and the setting.
    flattened: Vec<(usize, &'s str, &'s str)>,
}

/// Returns the new names of all optimizers' parameters.
pub(super) fn follow(moves: &mut Moves, state_follows: bool) -> Result<Names> {
    let (optimizers, mut all) = (find(moves)?, Names::new());
    if optimizers.is_empty() {
        return Ok(all);
    }
    let (manifest, keys) = (moves.manifest(), moves.taken().into_iter());
    let (owners, keys): (_, BTreeMap<_, _>) =
        (Owners::of(manifest), keys.map(|(entry, key)| (key, entry)).collect());
    for (prefix, Groups { parameters, lists, flattened }) in optimizers {
        let model = owners.model_of(parameters.iter().map(|it| &**it));
        let (mut names, mut stateless, mut left_behind) = (Names::new(), Names::new(), Vec::new());
        for name in parameters {
            let start = format!("{prefix}state.{name}.");
            let state = keys
                .range(&*start..)
                .map_while(|(key, &entry)| Some((entry, key.strip_prefix(&start)?)));
            let state: Vec<_> = state.collect();
            let as_weight = model
                .and_then(|model| moves.new_key(&format!("{model}{name}"))?.strip_prefix(model));
            let as_weight = as_weight.filter(|&new| new != name).map(str::to_owned);
            let as_state =
                state.first().and_then(|&(entry, field)| name_in(&moves.all[entry].key, field));
            match (as_state.filter(|&new| new != name), as_weight) {
                (Some(new), _) => drop(names.insert(name, new.to_owned())),
                (None, Some(new)) if state.is_empty() => drop(stateless.insert(name, new)),
                (None, Some(new)) if state_follows => {
                    for (entry, field) in state {
                        let key = &moves.all[entry].key;
                        let before =
                            key.strip_suffix(&format!("{name}.{field}")).map(str::to_owned);
                        before.into_iter().for_each(|before| {
                            moves.move_to(entry, format!("{before}{new}.{field}"))
                        });
                    }
                    names.insert(name, new);
                }
                (None, Some(_)) => left_behind.push(name),
                (None, None) => {}
            }
        }
        if left_behind.is_empty() {
            names.extend(stateless);
        } else {
            moves.notes.push(format!(
                "the weights {} were renamed, and their optimizer state was not. Rename the keys under {:?} too",
                some_of(&left_behind),
                format!("{prefix}state.")
            ));
        }
        for (row, record) in lists.into_iter().filter(|_| !names.is_empty()) {
            let record = saved::with_texts(&record, &names);
            moves
                .rewritten
                .insert(row, record.map_err(|cause| Error::format(moves.source.path(), cause))?);
        }
        for (entry, name, setting) in flattened {
            let before =
                moves.all[entry].key.strip_suffix(&format!("param_groups.{name}.{setting}"));
            if let Some((before, new)) = before.zip(names.get(name)) {
                moves.move_to(entry, format!("{before}param_groups.{new}.{setting}"));
            }
        }
        all.extend(names);
    }
    Ok(all)
}

/// The parameter in the key of a field of its state.
fn name_in<'k>(key: &'k str, field: &str) -> Option<&'k str> {
    let rest = splits(key).find_map(|(_, rest)| rest.strip_prefix("state."))?;
    rest.strip_suffix(field)?.strip_suffix('.')
}

/// Whether a key below `param_groups.` is that of a group's list of parameters.
pub(super) fn is_list_of_parameters(below: &str) -> bool {
    below.split_once('.').is_some_and(|(group, field)| {
        group.parse::<u32>().is_ok() && ["params", "param_names"].contains(&field)
    })
}

/// The groups of each optimizer, by its prefix.
fn find<'s>(moves: &Moves<'s>) -> Result<BTreeMap<&'s str, Groups<'s>>> {
    let (mut optimizers, mut lists) = (BTreeMap::<_, Groups>::new(), Vec::new());
    for (number, key) in moves.taken() {
        let (Some((prefix, below)), entry) = (as_group(key), &moves.manifest().entries()[number])
        else {
            continue;
        };
        if is_list_of_parameters(below) && entry.tensor.is_none() {
            lists.push((prefix, entry));
        } else if let Some((name, setting)) = below.rsplit_once('.') {
            optimizers.entry(prefix).or_default().flattened.push((number, name, setting));
        }
    }
    for groups in optimizers.values_mut() {
        groups.parameters = groups.flattened.iter().map(|it| it.1.to_owned()).collect();
    }
    let records =
        moves.source.values(moves.context, &Vec::from_iter(lists.iter().map(|it| it.1)))?;
    for ((prefix, entry), record) in lists.into_iter().zip(records) {
        let groups = optimizers.entry(prefix).or_default();
        if groups.lists.is_empty() {
            // What looked like the names of a flattened optimizer are the numbers of its groups.
            *groups = Groups::default();
        }
        groups.parameters.extend(saved::names_in(&record).into_iter().flatten().flatten());
        groups.lists.push((entry.rows.start, record));
    }
    for groups in optimizers.values_mut() {
        groups.parameters.sort_unstable();
        groups.parameters.dedup();
    }
    Ok(optimizers)
}
