//! Whatever fails, and whenever the process dies or the power goes, a conversion or a copy leaves the whole
//! old or the whole new destination, and one that returned is durable.

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use rustix::io::Errno;

use super::*;
use crate::store::files::simulated::{Fault, Op};
use crate::store::files::system::FileSystem;

const OLD: u16 = 1;
const NEW: u16 = 2;
const SLAB: u64 = 1 << 16;
const SIDE_FILE: &str = "config.json";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Found {
    Nothing,
    /// A folder with nothing that claims to be a checkpoint.
    NoCheckpoint,
    Whole(u16),
    Broken,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Before {
    Nothing,
    EmptyFolder,
    /// A conversion with this shard size, if it is a Hugging Face folder.
    Old(Option<u64>),
}

/// The files at the destination, with their bytes. `None` if there is nothing at its path.
type Files = Option<Vec<(String, Vec<u8>)>>;

struct Scenario {
    path: &'static str,
    options: Options,
    before: Before,
    start: Disk,
    /// If set, the destination is made as a copy of this, which is the conversion's result.
    original: Option<String>,
    /// Cached results, since most crash points of most runs leave the same files.
    verdicts: RefCell<HashMap<Files, Found>>,
}

fn scenarios() -> Vec<Scenario> {
    let (sharded, whole) = (Some(20), Some(1000));
    let mut all = Vec::new();
    for before in [Before::Nothing, Before::Old(None)] {
        all.extend(
            ["/out/dcp", "/out/a.pt", "/out/a.safetensors"].map(|path| (path, None, before)),
        );
    }
    all.push(("/out/dcp", None, Before::EmptyFolder));
    for before in [Before::Nothing, Before::EmptyFolder, Before::Old(sharded), Before::Old(whole)] {
        all.extend([sharded, whole].map(|size| ("/out/hub", size, before)));
    }
    let new = |&(path, size, before): &_| Scenario::new(path, size, before);
    let copies =
        all.iter().filter(|it| !matches!(it.2, Before::Old(_))).map(new).map(Scenario::by_copy);
    all.iter().map(new).chain(copies).collect()
}

fn source(generation: u16) -> String {
    format!("/in/{generation}")
}

impl Scenario {
    fn new(path: &'static str, max_shard_size: Option<u64>, before: Before) -> Self {
        let system = Simulated::new(Disk::default());
        for generation in [OLD, NEW] {
            let weights = model(&[vec![3, 2], vec![7]], generation);
            put(&system, &format!("{}/model.safetensors", source(generation)), &weights);
            put(&system, &format!("{}/{SIDE_FILE}", source(generation)), &[generation as u8]);
        }
        let mesh = path.ends_with("dcp").then(|| vec![2]);
        let options = Options { mesh, max_shard_size, overwrite: true, ..Options::default() };
        match before {
            Before::Nothing => {}
            Before::EmptyFolder => system.create_directory(path.as_ref()).unwrap(),
            Before::Old(max_shard_size) => {
                let options = Options { max_shard_size, ..options.clone() };
                run(&system, &source(OLD), path, &options, SLAB).unwrap();
            }
        }
        // Everything is durable from here on.
        for folder in ["/", "/out", path] {
            let _ = system.sync_directory(folder.as_ref());
        }
        Self {
            path,
            options,
            before,
            start: system.disk(),
            original: None,
            verdicts: RefCell::default(),
        }
    }

    fn by_copy(self) -> Self {
        let (system, original) = (Simulated::new(self.start), self.path.replace("/out/", "/in/"));
        run(&system, &source(NEW), &original, &self.options, SLAB).unwrap();
        Self { start: system.disk(), original: Some(original), ..self }
    }

    fn run(&self, system: &Simulated) -> Result<()> {
        match &self.original {
            Some(it) => {
                copy(&context(), &system.at(it), &system.at(self.path), &|_, _| {}).map(drop)
            }
            None => run(system, &source(NEW), self.path, &self.options, SLAB),
        }
    }

    fn ops(&self) -> Vec<Op> {
        let system = Simulated::new(self.start.clone());
        self.run(&system).unwrap();
        system.ops()
    }

    fn files(&self, system: &Simulated) -> Files {
        system.resolve(self.path.as_ref()).ok()?;
        let inside = system.list(self.path.as_ref()).unwrap_or_default();
        let paths = inside.iter().map(|name| format!("{}/{name}", self.path));
        let paths = paths.chain([self.path.to_owned()]);
        Some(paths.filter_map(|path| get(system, &path).map(|bytes| (path, bytes))).collect())
    }

    fn found(&self, system: &Simulated) -> Found {
        let Some(files) = self.files(system) else { return Found::Nothing };
        let entries = [".metadata", ".pt", "/a.safetensors", "/model.safetensors", ".index.json"];
        // Shards that are all there open with no index.
        let has_all_shards =
            files.iter().filter(|(path, _)| path.contains("-of-00002")).count() == 2;
        if !has_all_shards
            && !files.iter().any(|(path, _)| entries.iter().any(|entry| path.ends_with(entry)))
        {
            return Found::NoCheckpoint;
        }
        let is = |&generation: &u16| {
            let (source, progress) = (source(generation), &|_, _| {});
            let compared = diff(
                &context(),
                [&system.at(source), &system.at(self.path)],
                &Selection::default(),
                progress,
            );
            compared.is_ok_and(|compared| compared.identical)
        };
        let is_folder = !self.path.contains('.');
        let side_file = get(system, &format!("{}/{SIDE_FILE}", self.path));
        let has_side_file = side_file.is_some_and(|bytes| bytes.len() == 1);
        let generation = [OLD, NEW].into_iter().find(is).filter(|_| has_side_file || !is_folder);
        generation.map_or(Found::Broken, Found::Whole)
    }

    /// Runs the conversion, and returns each broken promise.
    fn violations(&self, system: &Simulated) -> Vec<String> {
        let before = match self.before {
            Before::Nothing => Found::Nothing,
            Before::EmptyFolder => Found::NoCheckpoint,
            Before::Old(_) => Found::Whole(OLD),
        };
        let mut allowed = vec![before, Found::Whole(NEW)];
        // Only when new shards take the names of old ones can a crash leave neither checkpoint.
        if self.before == Before::Old(Some(20)) && self.options.max_shard_size == Some(20) {
            allowed.push(Found::NoCheckpoint);
        }
        let returned = self.run(system).is_ok();
        let (mut broken, mut verdicts) = (Vec::new(), self.verdicts.borrow_mut());
        let mut check = |moment: &str, disk: &Disk, allowed: &[Found]| {
            for left in Disk::remains_of(std::slice::from_ref(disk)).into_iter().map(Simulated::new)
            {
                let found = *verdicts.entry(self.files(&left)).or_insert_with(|| self.found(&left));
                if !allowed.contains(&found) {
                    broken
                        .push(format!("{} over {:?}, {moment}: {found:?}", self.path, self.before));
                }
            }
        };
        for (step, disk) in system.history().iter().enumerate() {
            check(&format!("after step {step}"), disk, &allowed);
        }
        if returned {
            check("after it returned", &system.disk(), &[Found::Whole(NEW)]);
        }
        broken
    }

    fn recorder(&self) -> Simulated {
        Simulated::new(self.start.clone()).recording()
    }
}

#[test]
fn a_kill_or_a_power_cut_after_any_step_leaves_old_or_new() {
    for scenario in scenarios() {
        let system = scenario.recorder();
        assert_eq!(scenario.violations(&system), [""; 0]);
        assert_eq!(scenario.found(&system), Found::Whole(NEW));
    }
}

#[test]
fn so_does_a_failure_of_any_step_followed_by_either() {
    for scenario in scenarios() {
        for (failing, op) in scenario.ops().into_iter().enumerate() {
            let has_effect = !matches!(op, Op::Read(_) | Op::Size | Op::Stat | Op::List);
            let after = has_effect.then_some(Fault::FailAfter(Errno::IO));
            for fault in after.into_iter().chain([Fault::Fail(Errno::NOSPC)]) {
                let system =
                    scenario.recorder().with_faults(move |n, _, _| (n == failing).then_some(fault));
                assert_eq!(scenario.violations(&system), [""; 0], "{fault:?} at {failing}");
            }
        }
    }
}

/// Shows that the tests above can fail.
#[test]
fn leaving_out_the_sync_of_any_file_breaks_the_promise() {
    for scenario in scenarios() {
        for skipped in 0..scenario.ops().into_iter().filter(|&op| op == Op::SyncFile).count() {
            let seen = AtomicUsize::new(0);
            let system = scenario.recorder().with_faults(move |_, op, _| {
                (op == Op::SyncFile && seen.fetch_add(1, Relaxed) == skipped)
                    .then_some(Fault::Ignore)
            });
            assert_ne!(scenario.violations(&system), [""; 0], "{} {skipped}", scenario.path);
        }
    }
}

#[test]
fn a_full_disk_leaves_nothing_behind() {
    for scenario in scenarios() {
        let writes = |op: &Op| matches!(op, Op::Write(_) | Op::SyncFile | Op::Close);
        let list = |disk: &Disk| ["/out", scenario.path].map(|folder| disk.list(folder.as_ref()));
        // Reads and writes may interleave in any way, so only the writes are counted.
        for failing in 0..scenario.ops().into_iter().filter(writes).count() {
            let seen = AtomicUsize::new(0);
            let system = Simulated::new(scenario.start.clone()).with_faults(move |_, op, _| {
                (writes(&op) && seen.fetch_add(1, Relaxed) == failing)
                    .then_some(Fault::Fail(Errno::NOSPC))
            });
            let error = scenario.run(&system).unwrap_err();
            assert_eq!(error.os_code(), Some(Errno::NOSPC.raw_os_error()));
            assert_eq!(list(&system.disk()), list(&scenario.start), "at {failing}");
        }
    }
}
