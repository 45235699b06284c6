//! The store of a bucket: S3 and servers like it, Google Cloud Storage and Azure.
//!
//! A path in it is a whole URL, such as `s3://bucket/run`, so that every message shows one.

mod client;
mod credentials;
mod libraries;
mod object;
mod pace;
mod put;
mod refusal;
mod replies;
mod requests;
mod service;
mod session;
mod settings;
mod transport;
mod upload;

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use object_store::list::PaginatedListOptions;
use object_store::path::Path as Key;
use object_store::{CopyOptions, GetOptions, ObjectMeta};

pub(super) use libraries::with_fsspec_options;
pub use libraries::{Keys, Libraries, Server, ServerQuery, StorageOptions, set_libraries};
pub(super) use service::Service;
pub(super) use settings::Settings;
pub use settings::is_credential;

use super::{
    Deletion, IoMode, Limits, NewName, Object, Options, PutMode, Stat, Store, Upload, Uploads,
};
use crate::{Error, ErrorKind, Result};
use client::{Api, Client};
use object::RemoteObject;
use pace::{Pace, READS_PER_SECOND, WRITES_PER_SECOND};
use requests::{Kind, Outcome, Request};
use upload::{MAX_PARTS, ObjectUpload, ObjectUploads};

const PART_SIZE: u64 = 16 << 20;
const MAX_PART_SIZE: u64 = 5 << 30;
/// So many ranks share the rates of a prefix well. More take larger requests, up to four times.
const RANKS_PER_PART_SIZE: u32 = 256;
/// Reading across a gap of this size takes far less than the latency of another request.
const MAX_GAP: u64 = 256 << 10;
const MAX_COPY_ON_SERVER: u64 = 5 << 30;
const KEYS_PER_DELETION: usize = 1000;

#[derive(Clone)]
pub(super) struct ObjectStore {
    settings: Arc<Settings>,
    options: Options,
    reads: Arc<Pace>,
    writes: Arc<Pace>,
}

#[derive(Default)]
struct Listing {
    objects: Vec<ObjectMeta>,
    folders: Vec<Key>,
    /// Other tools mark a folder with an empty object of its name and a slash.
    is_marked: bool,
}

/// A store lists even a prefix that has no keys. "Not found" would let a run start afresh.
fn no_store(folder: &Path) -> Error {
    let cause = io::Error::other("the endpoint or the source of credentials answers 404");
    Error::io("list it", folder, &cause)
        .advise("Check the endpoint, and that there are credentials")
}

fn stat_of(meta: &ObjectMeta) -> Stat {
    Stat { len: meta.size, modified: meta.last_modified.into() }
}

fn failure(path: &Path, meaning: io::ErrorKind, problem: &str) -> Error {
    Error::io("open it", path, &io::Error::new(meaning, problem))
}

/// Takes each key out of `keys` once it is gone, so that the next attempt asks for less.
async fn delete_in_order(api: &dyn Api, keys: &mut Vec<Key>) -> Outcome<()> {
    let mut outcomes = api.delete_stream(stream::iter(keys.clone()).map(Ok).boxed());
    let mut gone = 0;
    while let Some(outcome) = outcomes.next().await {
        match outcome {
            Ok(_) | Err(object_store::Error::NotFound { .. }) => gone += 1,
            Err(error) => {
                keys.drain(..keys.len().min(gone));
                return Err(error);
            }
        }
    }
    Ok(())
}

impl ObjectStore {
    pub fn new(settings: Arc<Settings>, options: Options) -> Self {
        let pace = |per_second| Arc::new(Pace::new(per_second, options.ranks));
        Self { settings, options, reads: pace(READS_PER_SECOND), writes: pace(WRITES_PER_SECOND) }
    }

    /// All that follows the scheme and the bucket. It is empty for the bucket itself.
    pub fn key(path: &Path) -> Result<Key> {
        let parts: Option<Vec<_>> = path.iter().skip(2).map(|part| part.to_str()).collect();
        let key = parts.and_then(|parts| Key::parse(parts.join("/")).ok());
        let problem = "a key must be UTF-8, with no control character and no part that is \"..\"";
        key.ok_or_else(|| Error::new(ErrorKind::Unsupported, path, problem))
    }

    fn object_key(&self, path: &Path) -> Result<Key> {
        let key = Some(Self::key(path)?).filter(|key| !key.as_ref().is_empty());
        key.ok_or_else(|| failure(path, io::ErrorKind::NotFound, "it is a bucket, not an object"))
    }

    /// The server's, wherever it was named, or `None` for the service's own.
    fn endpoint(&self) -> Option<String> {
        match Client::of(&self.settings) {
            Ok(client) => client.endpoint.clone(),
            Err(_) => self.settings.endpoint().map(str::to_owned),
        }
    }

    fn scale(&self) -> u64 {
        self.options.ranks.div_ceil(RANKS_PER_PART_SIZE).clamp(1, 4).into()
    }

    /// Every part of an upload has this size but its last, which some servers demand.
    fn part_size(&self) -> u64 {
        // Half of the parts are kept spare, for headers and for what was not planned.
        let needed = (self.options.planned_bytes / (MAX_PARTS / 2)).next_multiple_of(1 << 20);
        (PART_SIZE * self.scale()).max(needed).min(MAX_PART_SIZE)
    }

    fn head(&self, path: &Path) -> Result<ObjectMeta> {
        let key = self.object_key(path)?;
        let mut request = Request::new(self, Kind::Read, "open it", path);
        let reply =
            request.run(async |api| api.get_opts(&key, GetOptions::new().with_head(true)).await);
        match reply {
            // The reply to a HEAD does not say why.
            Err(_) if request.was_refused_with(&[400, 403]) => {
                let explained =
                    request.run(async |api| api.get_opts(&key, GetOptions::new()).await);
                explained.map(|reply| reply.meta)
            }
            reply => reply.map(|reply| reply.meta),
        }
    }

    /// Lists what is directly in a folder, or else every object below it.
    fn listing(&self, folder: &Path, is_shallow: bool) -> Result<Listing> {
        let key = Self::key(folder)?;
        let prefix = (!key.as_ref().is_empty()).then(|| format!("{key}/"));
        let delimiter = is_shallow.then_some("/".into());
        let mut options = PaginatedListOptions { delimiter, ..Default::default() };
        let mut all = Listing::default();
        loop {
            let mut request = Request::new(self, Kind::Read, "list it", folder);
            let page = request
                .run(async |api| api.list_paginated(prefix.as_deref(), options.clone()).await)
                .map_err(|error| if error.is_not_found() { no_store(folder) } else { error })?;
            for object in page.result.objects {
                match object.location == key {
                    true => all.is_marked = true,
                    false => all.objects.push(object),
                }
            }
            all.folders.extend(page.result.common_prefixes);
            options.page_token = page.page_token;
            if options.page_token.is_none() {
                return Ok(all);
            }
        }
    }

    fn delete_keys(&self, folder: &Path, keys: &[Key], deletion: Deletion) -> Result<()> {
        let kind = if deletion == Deletion::Lazy { Kind::Tidy } else { Kind::Write };
        keys.chunks(KEYS_PER_DELETION).try_for_each(|keys| {
            let mut request = Request::new(self, kind, "delete from it", folder);
            let mut left = keys.to_vec();
            while request.attempt(async |api| delete_in_order(api, &mut left).await)?.is_none() {
                let named = request.refusal.as_ref().map_or(&[][..], |refusal| &refusal.undeleted);
                let is_named = |key: &&Key| named.iter().any(|name| name == key.as_ref());
                let undeleted = Vec::from_iter(left.iter().filter(is_named).cloned());
                // A server may spell a key in another way. Then all are deleted again.
                if !named.is_empty() && undeleted.len() == named.len() {
                    left = undeleted;
                }
            }
            Ok(())
        })
    }

    /// Only the look at `to` beforehand keeps it from replacing, since S3 copies unconditionally.
    fn copy(&self, from: &Path, to: &Path, replace: bool) -> Result<()> {
        match self.head(to) {
            Ok(_) if !replace => return Err(put::taken(to)),
            Err(error) if !error.is_not_found() => return Err(error),
            _ => {}
        }
        let source = RemoteObject::unopened(self, from);
        let size = source.size()?;
        // Azure may answer before its copy is done, and the crate does not say whether it has.
        if size <= MAX_COPY_ON_SERVER && self.settings.service != Service::Azure {
            let keys = (self.object_key(from)?, self.object_key(to)?);
            let mut request = Request::new(self, Kind::SlowWrite, "copy to it", to);
            return request
                .run(async |api| api.copy_opts(&keys.0, &keys.1, CopyOptions::new()).await);
        }
        let options = Options { planned_bytes: size, ..self.options };
        let store = Self::new(self.settings.clone(), options);
        let upload = ObjectUpload::new(&store, to);
        let copied = super::copy_parts(&source, &upload, store.part_size());
        copied.and_then(|()| upload.finish()).inspect_err(|_| upload.cancel())
    }
}

impl Store for ObjectStore {
    fn id(&self) -> String {
        // Amazon's hosts differ by region, and have the same buckets.
        let endpoint = self.endpoint().filter(|endpoint| !endpoint.contains(".amazonaws.com"));
        format!("{:?} at {}", self.settings.service, endpoint.as_deref().unwrap_or("home"))
    }

    fn options(&self) -> Options {
        self.options
    }

    fn with_options(&self, options: Options) -> Arc<dyn Store> {
        Arc::new(Self::new(self.settings.clone(), options))
    }

    fn absolute(&self, path: &Path) -> Result<PathBuf> {
        Ok(path.to_owned())
    }

    fn limits(&self, _: &Path) -> Limits {
        Limits {
            mode: IoMode::Buffered,
            request_size: PART_SIZE / 2 * self.scale(),
            stream_sizes: (0, 0),
            max_gap: MAX_GAP,
            reads_in_flight: 0,
            bytes_in_flight: Some(self.settings.bytes_in_flight),
            part_unit: self.part_size(),
            needs_parts_in_order: false,
            shows_writes_late: false,
            has_folders: false,
        }
    }

    fn can_replace(&self, _: &Path) -> bool {
        true
    }

    fn open(&self, path: &Path, _: IoMode) -> Result<Box<dyn Object>> {
        Ok(Box::new(RemoteObject::open(self, path)?))
    }

    fn open_lazily(&self, path: &Path, _: IoMode) -> Result<Box<dyn Object>> {
        Ok(Box::new(RemoteObject::unopened(self, path)))
    }

    fn stat(&self, path: &Path) -> Result<Stat> {
        self.head(path).map(|meta| stat_of(&meta))
    }

    fn list(&self, folder: &Path) -> Result<Vec<String>> {
        let not_a_folder = || failure(folder, io::ErrorKind::NotADirectory, "it is not a folder");
        let Listing { objects, folders, is_marked } = match self.listing(folder, true) {
            // Keys may be allowed to read an object, and not to list.
            Err(error) if error.is_forbidden() && RemoteObject::open(self, folder).is_ok() => {
                return Err(not_a_folder());
            }
            listing => listing?,
        };
        let keys = objects.iter().map(|meta| &meta.location).chain(&folders);
        let names: BTreeSet<_> = keys.filter_map(|key| key.filename().map(str::to_owned)).collect();
        if names.is_empty() && !is_marked && folder.iter().count() > 2 {
            self.head(folder)?;
            return Err(not_a_folder());
        }
        Ok(names.into_iter().collect())
    }

    fn sizes_in(&self, folder: &Path) -> Option<HashMap<String, u64>> {
        let size = |meta: &ObjectMeta| Some((meta.location.filename()?.to_owned(), meta.size));
        Some(self.listing(folder, true).ok()?.objects.iter().filter_map(size).collect())
    }

    fn resolve(&self, path: &Path) -> Result<PathBuf> {
        if path.iter().count() < 2 {
            return Err(failure(path, io::ErrorKind::NotFound, "it names no bucket"));
        }
        match self.list(path) {
            Err(error) if !error.is_not_a_folder() => Err(error),
            _ => Ok(path.to_owned()),
        }
    }

    fn wait_until_visible(&self, path: &Path, len: u64, timeout: Duration) -> Result<Option<u64>> {
        super::look_until(len, timeout, |_| match self.head(path) {
            Err(error) if error.is_not_found() => Ok(None),
            meta => Ok(Some(meta?.size)),
        })
    }

    fn begin_uploads(&self, folder: &Path) -> Result<Box<dyn Uploads>> {
        Ok(Box::new(ObjectUploads { store: self.clone(), folder: folder.to_owned() }))
    }

    fn put(&self, path: &Path, bytes: &[u8], mode: PutMode) -> Result<()> {
        put::put(self, path, bytes, mode)
    }

    fn share(&self, names: &[NewName]) -> Result<()> {
        names.iter().try_for_each(|(from, to)| self.copy(from, to, false))
    }

    fn relocate(&self, names: &[NewName], replace: bool) -> Result<()> {
        names.iter().try_for_each(|(from, to)| {
            self.copy(from, to, replace)?;
            self.delete_keys(from, &[self.object_key(from)?], Deletion::Durable)
        })
    }

    fn delete(&self, folder: &Path, names: &[&str], deletion: Deletion) -> Result<()> {
        let keys = names.iter().map(|name| self.object_key(&folder.join(name)));
        self.delete_keys(folder, &keys.collect::<Result<Vec<_>>>()?, deletion)
    }

    fn delete_tree(&self, path: &Path) -> Result<()> {
        let own = self.object_key(path)?;
        // It also tidies up after an interrupt.
        let below = crate::interrupt::heeding(Arc::new(|| false), || self.listing(path, false))?;
        let keys: Vec<_> = below.objects.into_iter().map(|meta| meta.location).collect();
        self.delete_keys(path, &if keys.is_empty() { vec![own] } else { keys }, Deletion::Lazy)
    }

    fn delete_empty_folder(&self, folder: &Path) -> Result<()> {
        if self.listing(folder, false)?.objects.is_empty() {
            return Ok(());
        }
        Err(failure(folder, io::ErrorKind::DirectoryNotEmpty, "it is not empty"))
    }
}
