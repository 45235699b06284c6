//! Where a conversion goes: what may be there already, and the order in which it is replaced.

use std::io;
use std::path::{Path, PathBuf};

use super::to_safetensors::Volume;
use crate::engine::{Context, names, sync_ancestors, sync_directory};
use crate::error::IoContext;
use crate::ops::source::{Format, HUB_INDEX, HUB_WEIGHTS, Source, folder_of, parent_of};
use crate::ops::stage::{Stage, remove_tree, taken};
use crate::ops::{Options, misuse};
use crate::{Error, Result};

pub(super) type Step<'a> = &'a dyn Fn() -> Result<()>;

pub(super) struct Destination {
    pub path: PathBuf,
    pub format: Format,
    /// Its name, if it is one file.
    pub file: Option<String>,
    /// What is in it, if it is a folder that exists.
    present: Option<Vec<String>>,
}

fn choose_format(source: &Source, path: &Path, options: &Options) -> Result<(Format, bool)> {
    let by_name = match path.extension().and_then(|extension| extension.to_str()) {
        Some("safetensors") => Some(Format::Safetensors),
        Some("pt" | "pth" | "bin") => Some(Format::Pt),
        _ => None,
    };
    let wants_hub =
        options.max_shard_size.is_some() || source.format == Format::Dcp && options.mesh.is_none();
    let otherwise = if wants_hub { Format::Safetensors } else { Format::Dcp };
    let format = options.to.or(by_name).unwrap_or(otherwise);
    let is_file = format == Format::Pt || format != Format::Dcp && by_name == Some(format);
    if options.max_shard_size.is_some() && (format != Format::Safetensors || is_file) {
        return Err(misuse("a shard size needs a Hugging Face folder as the destination"));
    }
    if format != Format::Dcp && (options.mesh.is_some() || !options.place.is_empty()) {
        return Err(misuse("a world size, a mesh or a placement needs a DCP destination"));
    }
    Ok((format, is_file))
}

impl Destination {
    /// Refuses one that is taken, or that writing to would change the source.
    pub fn check(
        context: &Context,
        source: &Source,
        path: &Path,
        options: &Options,
    ) -> Result<Self> {
        let path = folder_of(path)?;
        let (format, is_file) = choose_format(source, &path, options)?;
        let name = path.file_name().and_then(|name| name.to_str()).map(str::to_owned);
        let no_name = || Error::invalid(&path, "it is no file name in UTF-8");
        let file = is_file.then(|| name.ok_or_else(no_name)).transpose()?;
        check_apart(context, source, &path, is_file)?;
        let (present, is_taken) = match context.storage.list(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => (None, false),
            Err(error) if error.kind() == io::ErrorKind::NotADirectory && is_file => (None, true),
            Ok(_) if is_file => return Err(Error::invalid(&path, "it is a folder. Name a file")),
            outcome => {
                let present = outcome.during("write in it", &path)?;
                let is_taken = !present.iter().all(|name| names::is_ours(name));
                (Some(present), is_taken)
            }
        };
        if is_taken && !options.overwrite {
            return Err(taken(&path));
        }
        let destination = Self { path, format, file, present };
        if format == Format::Safetensors && destination.holds_dcp() {
            let problem = "it holds a DCP checkpoint, which safetensors would not replace";
            return Err(Error::invalid(&destination.path, problem));
        }
        Ok(destination)
    }

    pub fn exists_as_folder(&self) -> bool {
        self.present.is_some()
    }

    fn holds_dcp(&self) -> bool {
        self.present.iter().flatten().any(|name| name.ends_with(names::METADATA))
    }

    /// Within a folder that exists, which may be a mount point; otherwise beside the destination.
    pub fn stage<'a>(&self, context: &'a Context) -> Result<Stage<'a>> {
        let parent = parent_of(&self.path);
        Stage::create(context, if self.exists_as_folder() { &self.path } else { &parent })
    }

    pub fn publish_file(&self, context: &Context, stage: &Stage, replace: bool) -> Result<()> {
        context.check_interrupt()?;
        stage.publish_files(self.file.as_slice(), &parent_of(&self.path), replace)?;
        sync_ancestors(context, &parent_of(&self.path))
    }

    /// Runs a DCP save into a folder that exists. A checkpoint that is being replaced keeps its own
    /// side files until the commit; in any other folder they are there before it.
    pub fn commit_into<T>(
        &self,
        context: &Context,
        stage: &Stage,
        side_files: &[String],
        save: impl FnOnce(Step) -> Result<T>,
    ) -> Result<T> {
        let publish = || stage.publish_files(side_files, &self.path, true);
        if self.holds_dcp() {
            return save(&|| Ok(())).and_then(|saved| publish().map(|()| saved));
        }
        save(&publish).inspect_err(|_| {
            let committed = context.storage.stat(&self.path.join(names::METADATA));
            if committed.is_err_and(|error| error.kind() == io::ErrorKind::NotFound) {
                let tops = side_files.iter().filter_map(|name| name.split('/').next());
                for name in tops.filter(|name| !self.had(name)) {
                    let _ = remove_tree(context, &self.path.join(name));
                }
            }
        })
    }

    fn had(&self, name: &str) -> bool {
        self.present.iter().flatten().any(|present| present == name)
    }

    /// Into a folder that exists. One rename makes the new weights the folder's, unless new shards
    /// take the names of old ones. Then the old index goes first, so that it never names a mix.
    pub fn publish_weights(
        &self,
        context: &Context,
        stage: &Stage,
        volumes: &[Volume],
        side_files: &[String],
    ) -> Result<()> {
        let present = self.present.as_deref().unwrap_or_default();
        let names: Vec<_> = volumes.iter().map(|volume| volume.name.clone()).collect();
        let (shards, entry) =
            if names.len() > 1 { (&names[..], HUB_INDEX) } else { (&[][..], HUB_WEIGHTS) };
        let remove = |doomed: &dyn Fn(&str) -> bool| {
            let mut doomed = present.iter().filter(|name| doomed(name));
            doomed.try_for_each(|name| remove_tree(context, &self.path.join(name)))?;
            sync_directory(context, &self.path)
        };
        context.check_interrupt()?;
        if shards.iter().any(|name| self.had(name)) {
            remove(&|name| name == HUB_INDEX)?;
        }
        let is_replacing = self.had(HUB_WEIGHTS) || self.had(HUB_INDEX);
        let (early, late) = side_files.split_at(if is_replacing { 0 } else { side_files.len() });
        stage.publish_files(&[shards, early].concat(), &self.path, true)?;
        stage.publish_files(&[entry.to_owned()], &self.path, true)?;
        remove(&|name| name != entry && [HUB_WEIGHTS, HUB_INDEX].contains(&name))?;
        stage.publish_files(late, &self.path, true)?;
        remove(&|name| is_shard(name) && !names.iter().any(|new| new == name))?;
        sync_ancestors(context, &self.path)
    }
}

fn is_shard(name: &str) -> bool {
    let numbers = name.strip_prefix("model-").and_then(|rest| rest.strip_suffix(".safetensors"));
    let numbers = numbers.and_then(|numbers| numbers.split_once("-of-"));
    numbers.is_some_and(|(number, count)| [number, count].iter().all(|n| n.parse::<u32>().is_ok()))
}

/// The names that a Hugging Face folder keeps for its weights.
pub(super) fn is_hub_name(name: &str) -> bool {
    [HUB_WEIGHTS, HUB_INDEX].contains(&name) || is_shard(name)
}

fn check_apart(context: &Context, source: &Source, path: &Path, is_file: bool) -> Result<()> {
    let resolve = |path: &Path| context.storage.resolve(path);
    let real_source = resolve(&source.path).during("open it", &source.path)?;
    let overlaps = match resolve(path) {
        // The source's files may be links into the destination, or lie there as links.
        Ok(real) => {
            let files = 0..source.manifest().files().len() as u32;
            let files = files.map(|file| source.checkpoint.file_path(file));
            let is_there = |file: PathBuf| {
                resolve(&parent_of(&file)).is_ok_and(|folder| folder == real)
                    || resolve(&file).is_ok_and(|it| it == real || it.parent() == Some(&real))
            };
            real == real_source
                || files.into_iter().any(is_there)
                || !is_file && real.starts_with(&real_source)
        }
        Err(_) => {
            let absolute = std::path::absolute(path).during("find it", path)?;
            let nearest = absolute.ancestors().find_map(|ancestor| resolve(ancestor).ok());
            !is_file && nearest.is_some_and(|nearest| nearest.starts_with(&real_source))
        }
    };
    if overlaps {
        let error = Error::invalid(path, "it is the source, lies in it, or holds its files");
        return Err(error.advise("The source is never changed: choose another destination"));
    }
    Ok(())
}
