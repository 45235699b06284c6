//! Finds the checkpoint that a user means by a location, and tells its format.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path, PathBuf};

use super::configs::Configs;
use super::{Format, by_rank, signatures};
use crate::catalog::Entry;
use crate::engine::{Context, names};
use crate::format::config;
use crate::format::frameworks::{LIGHTNING_SUFFIX, TRAINER_STATE, step_in};
use crate::format::hub::{self, Family, Role};
use crate::store::Location;
use crate::{Error, ErrorKind, Result};

/// The limits on the search for a run's checkpoints: how many folders, and how deep.
const MAX_SEARCHED: usize = 2000;
const SEARCH_DEPTH: usize = 2;

pub struct Identified {
    pub format: Format,
    /// The folder or the file that was meant.
    pub location: Location,
    pub folder: Location,
    pub files: Files,
    /// What a Hugging Face folder calls its weights.
    pub family: Option<Family>,
    pub configs: Configs,
}

/// How the files of a checkpoint are found.
pub enum Files {
    /// From `.metadata`.
    Dcp,
    /// The location is the only one.
    One,
    /// From the index of this name.
    Indexed(String),
    /// Each of these has whole tensors, and keys of its own.
    Listed(Vec<String>),
    /// Each of these has one rank's shards. Its keys go under the name beside it, if there is one.
    ByRank(Vec<(Option<String>, String)>),
    /// It is a framework's step, with checkpoints in folders of their own.
    Parts(StepContents),
}

/// The location itself, or its folder if it names a metadata file.
pub fn folder_of(location: &Location) -> Location {
    let is_metadata = location.name().is_some_and(|name| has_metadata(&[name.to_owned()]));
    if is_metadata { location.parent() } else { location.clone() }
}

/// Lists a folder without macOS's files, whose names end as those of the weights do.
fn names_in(folder: &Location) -> Result<Vec<String>> {
    Ok(folder.list()?.into_iter().filter(|name| !names::is_from_finder(name)).collect())
}

fn has_metadata(present: &[String]) -> bool {
    present.iter().any(|name| name == names::METADATA) || !names::local_ranks(present).is_empty()
}

pub fn identify(context: &Context, location: &Location) -> Result<Identified> {
    look(context, location)?.ok_or_else(|| {
        let path = location.path();
        match checkpoints_in(location) {
            None => Error::invalid(path, "it holds no checkpoint").advise("Check the path"),
            Some(advice) => Error::invalid(path, format!("it is not one checkpoint. {advice}")),
        }
    })
}

/// `None` for a folder that is no checkpoint.
pub(super) fn look(context: &Context, location: &Location) -> Result<Option<Identified>> {
    if let Some(found) = look_at_top(context, location)? {
        return Ok(Some(found));
    }
    let contents = step_contents(context, location)?;
    Ok(contents.filter(|contents| !contents.checkpoints.is_empty()).map(|parts| Identified {
        format: Format::Dcp,
        location: location.clone(),
        folder: location.clone(),
        files: Files::Parts(parts),
        family: None,
        configs: Configs::default(),
    }))
}

/// What the folder of a framework's step holds, by paths within it.
#[derive(Default)]
pub struct StepContents {
    /// The folders below it that are checkpoints.
    pub checkpoints: Vec<String>,
    /// The files that are named as `torch.save`'s are, which may be a checkpoint's own.
    pub torch_files: Vec<String>,
}

/// `None` unless the folder is one step of a run.
pub fn step_contents(context: &Context, folder: &Location) -> Result<Option<StepContents>> {
    let is_step = |name: &str| step_in(name).is_some();
    let present = match names_in(folder) {
        Err(error) if error.is_inconclusive() && !error.is_forbidden() => return Err(error),
        Err(_) => return Ok(None),
        Ok(present) => present,
    };
    let real = folder.limits().has_folders.then(|| folder.resolve()).transpose()?;
    let own_names = Vec::from_iter([folder].into_iter().chain(&real).filter_map(Location::name));
    let is_named = own_names.iter().any(|own| is_step(own) || own.ends_with(LIGHTNING_SUFFIX));
    // The Trainer leaves its state in a run's root too.
    let is_a_copy = present.iter().any(|name| name == TRAINER_STATE)
        && !present.iter().any(|name| is_step(name));
    // A Checkpointer's step is one checkpoint, beside which a user may keep anything.
    let is_ours = has_metadata(&present) && own_names.iter().any(|own| Entry::parse(own).is_some());
    if is_ours || !is_named && !is_a_copy {
        return Ok(None);
    }
    let (mut contents, mut level) = (StepContents::default(), present);
    for depth in 0..=SEARCH_DEPTH {
        level.sort_unstable();
        for path in std::mem::take(&mut level) {
            context.check_interrupt()?;
            let name = path.rsplit('/').next().unwrap_or_default();
            if name.starts_with('.') || names::is_data_file(name) {
                continue;
            } else if signatures::is_named_as_torchs(name) || name.ends_with(".pkl") {
                contents.torch_files.push(path);
                continue;
            }
            let inside = match (depth < SEARCH_DEPTH).then(|| names_in(&folder.join(&path))) {
                Some(Err(error)) if error.is_not_a_folder() || error.is_not_found() => continue,
                None => continue,
                Some(inside) => inside?,
            };
            level.extend(inside.iter().map(|inner| format!("{path}/{inner}")));
            let found = unless_foreign(look_at_top(context, &folder.join(&path)))?.flatten();
            contents.checkpoints.extend(found.map(|_| path));
        }
    }
    Ok(Some(contents))
}

/// `None` for a part of a step that is not damaged, but of a kind that is not read.
pub fn unless_foreign<T>(opened: Result<T>) -> Result<Option<T>> {
    match opened {
        Err(error) if matches!(error.kind(), ErrorKind::Unsupported | ErrorKind::Invalid) => {
            Ok(None)
        }
        opened => opened.map(Some),
    }
}

/// Does not look into the folders within a folder.
pub fn look_at_top(context: &Context, location: &Location) -> Result<Option<Identified>> {
    let folder = folder_of(location);
    let present = match names_in(&folder) {
        Err(error) if error.is_not_a_folder() => return file(folder).map(Some),
        Err(error) if error.is_forbidden() => usual_files_in(&folder).ok_or(error)?,
        outcome => outcome?,
    };
    let is_dcp = has_metadata(&present);
    let configs = if is_dcp { Configs::default() } else { Configs::read(&folder, &present)? };
    if let Some(name) = configs.model.as_ref().and_then(|own| own.get::<String>(config::WEIGHTS)) {
        return named_by_config(folder, name, configs).map(Some);
    }
    let families = families(&present);
    let in_family = |(family, roles): (&Family, &Vec<Role>)| {
        Ok((format_of(family), family_files(&folder, family, roles)?, Some(family.clone())))
    };
    let (format, files, family) = match choose(&families, hub::SAFETENSORS) {
        _ if is_dcp => (Format::Dcp, Files::Dcp, None),
        Some(chosen) => in_family(chosen)?,
        None if present.iter().any(|it| Family::of(it).is_some_and(|it| it.0.rank().is_some())) => {
            (Format::Safetensors, Files::ByRank(files_of_ranks(&folder, &present)?), None)
        }
        // Data files with no metadata are an unfinished save. Opening it as DCP reports that.
        None if present.iter().any(|name| names::is_data_file(name)) => {
            (Format::Dcp, Files::Dcp, None)
        }
        None => match choose(&families, hub::BIN) {
            Some(chosen) => in_family(chosen)?,
            None => match by_rank::find(context, &folder, &present)? {
                files if files.is_empty() => return Ok(None),
                files => (Format::Pt, Files::ByRank(files), None),
            },
        },
    };
    Ok(Some(Identified { format, location: folder.clone(), folder, files, family, configs }))
}

fn named_by_config(folder: Location, name: String, configs: Configs) -> Result<Identified> {
    // transformers looks for an index's files in the model's folder, wherever the index is.
    let is_inside = Path::new(&name).components().all(|part| matches!(part, Component::Normal(_)));
    let Some((family, role)) = Family::of(&name).filter(|_| is_inside) else {
        let problem = format!(
            "its {} is {name:?}, which is no file of weights in its folder",
            config::WEIGHTS
        );
        return Err(Error::invalid(folder.join(config::MODEL).path(), problem));
    };
    let files = if role == Role::Index { Files::Indexed(name) } else { Files::Listed(vec![name]) };
    let (format, family) = (format_of(&family), Some(family));
    Ok(Identified { format, location: folder.clone(), folder, files, family, configs })
}

/// For a folder that may be read and not listed: the files that would be chosen before any other.
fn usual_files_in(folder: &Location) -> Option<Vec<String>> {
    let model = Family::new(hub::MODEL, hub::SAFETENSORS);
    let usual = [names::METADATA.to_owned(), model.name(Role::Whole), model.name(Role::Index)];
    let exists = |name: &String| folder.join(name).stat().is_ok();
    let weights = usual.into_iter().find(exists)?;
    let config =
        Some(config::MODEL.to_owned()).filter(|name| weights != names::METADATA && exists(name));
    Some([weights].into_iter().chain(config).collect())
}

/// Lists the files of torch's `HuggingFaceStorageWriter`. A rank writes only the numbers that it has
/// tensors for, so a gap shows only if all ranks lack a number, or a rank lacks all.
fn files_of_ranks(folder: &Location, present: &[String]) -> Result<Vec<(Option<String>, String)>> {
    let (mut names, mut ranks, mut numbers, mut last) =
        (BTreeSet::new(), BTreeSet::new(), BTreeSet::new(), 0);
    for name in present {
        let Some((family, role)) = Family::of(name) else { continue };
        let Some(rank) = family.rank() else { continue };
        names.insert((None, name.clone()));
        ranks.insert(rank);
        if let Role::Shard { number, count } = role {
            numbers.insert(number);
            last = last.max(count);
        }
    }
    if let Some(number) = (1..=last).find(|number| !numbers.contains(number)) {
        let problem = format!("no rank has a file model-{number:05}-of-{last:05}.safetensors");
        return Err(Error::incomplete(folder.path(), problem));
    }
    if let Some((rank, _)) = (1..).zip(&ranks).find(|(wanted, rank)| wanted < *rank) {
        return Err(Error::incomplete(folder.path(), format!("it has no file shard-{rank:05}-*")));
    }
    Ok(Vec::from_iter(names))
}

fn format_of(family: &Family) -> Format {
    if family.extension == hub::BIN { Format::Pt } else { Format::Safetensors }
}

type Families = BTreeMap<Family, Vec<Role>>;

fn families(present: &[String]) -> Families {
    let mut families = Families::new();
    for (family, role) in present.iter().filter_map(|name| Family::of(name)) {
        families.entry(family).or_default().push(role);
    }
    // Trainers keep other things in `.bin` files too, such as `training_args.bin`.
    families.retain(|family, roles| {
        let is_weights = family.stem.ends_with("model") || *roles != [Role::Whole];
        // A variant's shard, as in `model-00001-of-00003.fp16.safetensors`, is not a whole model.
        let is_part = family.rank().is_some() || family.stem.contains("-of-");
        !is_part && (is_weights || family.extension == hub::SAFETENSORS)
    });
    // Something like `value_head.safetensors` is not the model whose `.bin` lies beside it.
    if families.keys().any(|it| it.extension == hub::BIN && it.stem.ends_with("model")) {
        families.retain(|family, _| family.stem.contains("model"));
    }
    families
}

/// Picks the weights that transformers would, or else the only ones that stand out.
fn choose<'f>(families: &'f Families, extension: &str) -> Option<(&'f Family, &'f Vec<Role>)> {
    let preferences: [fn(&Family, &[Role]) -> bool; 5] = [
        |family, _| family.stem == hub::MODEL,
        |family, _| family.stem == hub::TORCH_MODEL,
        |_, roles| roles.contains(&Role::Index),
        // A variant is named as in `diffusion_pytorch_model.fp16.safetensors`.
        |family, _| family.stem.ends_with("_pytorch_model"),
        |_, _| true,
    ];
    preferences.into_iter().find_map(|is_preferred| {
        let mut found = families
            .iter()
            .filter(|(it, roles)| it.extension == extension && is_preferred(it, roles));
        found.next().filter(|_| found.next().is_none())
    })
}

fn family_files(folder: &Location, family: &Family, roles: &[Role]) -> Result<Files> {
    if roles.contains(&Role::Whole) {
        return Ok(Files::Listed(vec![family.name(Role::Whole)]));
    } else if roles.contains(&Role::Index) {
        return Ok(Files::Indexed(family.name(Role::Index)));
    }
    let mut by_count = BTreeMap::<u32, BTreeMap<u32, String>>::new();
    for name in folder.list()? {
        if let Some((_, Role::Shard { number, count })) =
            Family::of(&name).filter(|it| it.0 == *family)
        {
            by_count.entry(count).or_default().insert(number, name);
        }
    }
    let lacking = |count: u32, shards: &BTreeMap<u32, String>| {
        let number = (1..=count).find(|number| !shards.contains_key(number))?;
        Some(folder.path().join(family.name(Role::Shard { number, count })))
    };
    let mut whole = by_count.iter().filter(|&(&count, shards)| lacking(count, shards).is_none());
    match (whole.next(), whole.next()) {
        (Some((_, shards)), None) => Ok(Files::Listed(shards.values().cloned().collect())),
        (Some(_), Some(_)) => {
            let error = Error::invalid(folder.path(), "it has two sets of shards, and no index");
            Err(error.advise("Remove the set that is out of date"))
        }
        (None, _) => {
            let path = by_count.iter().find_map(|(&count, shards)| lacking(count, shards));
            Err(Error::incomplete(
                path.as_deref().unwrap_or(folder.path()),
                "this shard is missing",
            ))
        }
    }
}

fn file(location: Location) -> Result<Identified> {
    let named = location.name().and_then(|name| Some((name.to_owned(), Family::of(name)?)));
    let folder = location.parent();
    let configs = named.as_ref().map(|(_, (family, _))| Configs::beside(&folder, family));
    let configs = configs.transpose()?.unwrap_or_default();
    let (format, files, family) = match named {
        Some((name, (family, Role::Index))) => {
            (format_of(&family), Files::Indexed(name), Some(family))
        }
        _ => (signatures::format_of(&location)?, Files::One, None),
    };
    Ok(Identified { format, folder, location, files, family, configs })
}

/// Lists the checkpoints in and below a folder, as advice. `None` if there are none.
pub fn checkpoints_in(root: &Location) -> Option<String> {
    let (mut found, mut level, mut searched) = (Vec::new(), vec![PathBuf::new()], 0);
    for depth in 0..=SEARCH_DEPTH {
        for folder in std::mem::take(&mut level).into_iter().take(MAX_SEARCHED - searched) {
            searched += 1;
            let Ok(present) = names_in(&root.join(&folder)) else { continue };
            let families = families(&present);
            let has_weights =
                [hub::SAFETENSORS, hub::BIN].iter().any(|it| choose(&families, it).is_some());
            if has_metadata(&present) || has_weights {
                found.push(folder);
                continue;
            }
            for name in present.iter().filter(|name| !names::is_ours(name)) {
                let is_file = (depth == 0 || name.ends_with(LIGHTNING_SUFFIX))
                    && signatures::is_named_as_weights(name);
                if is_file { &mut found } else { &mut level }.push(folder.join(name));
            }
        }
    }
    // Shorter first, so that step-900 comes before step-1000.
    found.sort_by_key(|folder| (folder.as_os_str().len(), folder.clone()));
    let line = |it: &PathBuf| format!("\n  {}", root.path().join(it).display());
    let lines: String = found.iter().map(line).collect();
    (!found.is_empty()).then(|| format!("Name one of those in it:{lines}"))
}
