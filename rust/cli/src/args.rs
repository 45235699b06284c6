//! The command lines. Doc comments here are the text of `--help`.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{ArgGroup, Args, Parser, Subcommand};
use clap_complete::Shell;
use dcpfast_core::ops::{Format, Options, Selection, parse_age, parse_size};

/// Rewrite a checkpoint for another number of ranks, with no torch and in bounded memory.
///
/// The source is verified as it is read, and never changed. The destination appears whole or not
/// at all. Values, per-rank state, other tools' files and unknown metadata are carried over.
///
/// A pattern or a rule may be repeated, and one that applies to no key is an error. Casts round to
/// nearest even, and a finite number that would become infinite is an error. In sizes, MB and GB
/// are decimal, while MiB, M, GiB and G are binary.
#[derive(Parser)]
#[command(name = "reshard", version, arg_required_else_help = true)]
#[command(override_usage = "reshard <SRC> <DST> <--world-size <N>|--mesh <AxB>> [OPTIONS]")]
#[command(group(ArgGroup::new("ranks").args(["world_size", "mesh", "completions"]).required(true)))]
#[command(after_help = "\
Examples:
  reshard SRC DST --world-size 24
  reshard SRC DST --mesh 4x2 --place '*.wo.weight=0,1' --place '*.norm.*=r,r'
  reshard SRC DST --world-size 1 --include 'model.*' --rename 'model.=' --dtype bf16

Exit status: 0 fine, 1 the source is damaged, 2 could not run.")]
pub struct Reshard {
    /// A DCP folder, safetensors, or a torch.save file
    #[arg(value_name = "SRC", required_unless_present = "completions")]
    pub source: Option<PathBuf>,
    /// The new DCP folder
    #[arg(value_name = "DST", required_unless_present = "completions")]
    pub destination: Option<PathBuf>,
    #[command(flatten)]
    pub rewrite: Rewrite,
    #[command(flatten)]
    pub common: Common,
    /// Print a completion script
    #[arg(long, value_name = "SHELL", exclusive = true, help_heading = "General")]
    pub completions: Option<Shell>,
}

/// Look into, check, compare and convert torch.distributed.checkpoint folders, with no torch.
#[derive(Parser)]
#[command(name = "dcpfast", version, arg_required_else_help = true)]
#[command(after_help = "\
Examples:
  dcpfast inspect runs/step-1000
  dcpfast verify runs/step-1000
  dcpfast diff runs/step-1000 resharded
  dcpfast convert runs/step-1000 tuned --like base-model
  dcpfast average runs/step-900 runs/step-1000 mean
  dcpfast copy runs/step-1000 s3://bucket/step-1000
  dcpfast ls runs
  dcpfast clean runs/step-1000 --yes --older-than 1h

To change the number of ranks, see `reshard --help`.
Exit status: 0 fine, 1 damaged or different, 2 could not run.")]
pub struct Dcpfast {
    #[command(subcommand)]
    pub command: Option<Command>,
    #[command(flatten)]
    pub common: Common,
    /// Print a completion script
    #[arg(long, value_name = "SHELL", exclusive = true, help_heading = "General")]
    pub completions: Option<Shell>,
}

#[derive(Subcommand)]
pub enum Command {
    /// Show who wrote a checkpoint and what it holds. Only its metadata is read
    #[command(after_help = "\
Examples:
  dcpfast inspect runs/step-1000
  dcpfast inspect runs/step-1000 --values
  dcpfast inspect runs/step-1000 --include model --exclude '*.bias'
  dcpfast inspect model.safetensors --json")]
    Inspect {
        path: PathBuf,
        /// Also read the step, the learning rate and other small values. No code is run
        #[arg(long)]
        values: bool,
        #[command(flatten)]
        patterns: Patterns,
    },

    /// List a run's starts, steps, tags and rescues, and the one that resume() would take
    #[command(after_help = "\
Examples:
  dcpfast ls runs
  dcpfast ls s3://bucket/runs --json")]
    Ls { root: PathBuf },

    /// Print the path of a run's newest step that verifies
    ///
    /// If there is none it prints an empty line, and the exit status is 1.
    ///
    /// A framework's step counts only if it has what the framework writes last. For Megatron and
    /// verl, it must be no later than the step in latest_checkpointed_iteration.txt. Lightning's
    /// needs meta.pt. The Trainer's needs a whole trainer_state.json and, with shards, optimizer_0
    /// and each rank's rng_state_N.pth. One of accelerate alone needs random_states_0.pkl.
    #[command(after_help = "\
Examples:
  dcpfast latest runs
  dcpfast latest s3://bucket/runs --json")]
    Latest { root: PathBuf },

    /// Check every checksum, every file's size, and that the chunks make up each tensor
    ///
    /// Given a run's folder, it checks each checkpoint and rescue there, and the run's record.
    /// In a framework's step, it checks each checkpoint and each loose torch.save file.
    ///
    /// A stock data file that is newer or longer than its .metadata says is listed, but is no
    /// failure. An interrupted overwrite looks like that, and so can a copy.
    #[command(after_help = "\
Examples:
  dcpfast verify runs/step-1000 && rm -r runs/step-900
  dcpfast verify runs
  dcpfast verify runs/step-1000 --finite --json")]
    Verify {
        path: PathBuf,
        /// Also fail if a tensor holds a NaN or an infinity
        #[arg(long)]
        finite: bool,
    },

    /// Compare two checkpoints by value, whatever their formats and sharding
    ///
    /// The patterns speak of A's keys, and select on both sides. Only A's keys are renamed.
    /// Within one dtype, elements differ if any bit does. Values are compared by their structure.
    #[command(after_help = "\
Examples:
  dcpfast diff runs/step-1000 resharded
  dcpfast diff runs/step-1000 model.safetensors --include 'model.*' --rename 'model.='")]
    Diff {
        a: PathBuf,
        b: PathBuf,
        #[command(flatten)]
        keys: Keys,
    },

    /// Convert between DCP, safetensors and torch.save
    ///
    /// A destination that ends in .safetensors, or in .pt, .pth, .bin or .ckpt, is one such file.
    /// Any other is a folder: see --to. What the format cannot hold is listed.
    ///
    /// From a torch.save file, dicts lose their class, a DTensor becomes a plain tensor, and tensors
    /// that shared memory become separate. A sharded Lightning checkpoint that becomes a .ckpt file
    /// opens with load_from_checkpoint, but the Trainer does not resume its optimizers.
    ///
    /// With --like, a base that has only a config, or that is quantized where the run is not, gives
    /// the keys of save_pretrained. If the run changed a setting that the base's config states, the
    /// result has the run's config. A weight that matches no key of the base is an error.
    #[command(after_help = "\
Examples:
  dcpfast convert runs/step-1000 tuned --like base-model
  dcpfast convert runs/step-1000 full.pt
  dcpfast convert runs/step-1000 hub --include 'model.*' --rename 'model.=' --max-shard-size 2GB
  dcpfast convert hub pretrained --world-size 8 --rename '=model.'")]
    Convert(Box<Convert>),

    /// Write the weighted mean of checkpoints, whatever their formats and sharding
    ///
    /// Floating tensors are summed in float64, and rounded once. Integer weights must be equal.
    /// Counters, optimizer state and all values are those of the last source.
    #[command(after_help = "\
Examples:
  dcpfast average runs/step-800 runs/step-900 runs/step-1000 mean
  dcpfast average base-model tuned blend --weights 0.3,0.7")]
    Average(Box<Average>),

    /// Copy a checkpoint byte for byte, and verify it on the way. The copy is whole or absent
    #[command(after_help = "\
Examples:
  dcpfast copy runs/step-1000 s3://bucket/step-1000
  dcpfast copy s3://bucket/model.safetensors model.safetensors")]
    Copy {
        #[arg(value_name = "SRC")]
        source: PathBuf,
        #[arg(value_name = "DST")]
        destination: PathBuf,
    },

    /// List, or remove, the files that saves which never committed have left in a folder
    ///
    /// The files of a save that is still running look the same, so those of the last day stay.
    #[command(after_help = "\
Examples:
  dcpfast clean runs/step-1000
  dcpfast clean runs/step-1000 --yes --older-than 1h
  dcpfast clean /dev/shm/run --yes --older-than 0s")]
    Clean {
        path: PathBuf,
        /// Remove them
        #[arg(long, short)]
        yes: bool,
        /// Remove nothing unless the newest of them is this old, such as 30m or 2h [default: 1d]
        #[arg(long, value_name = "AGE", value_parser = parse_age)]
        older_than: Option<Duration>,
    },
}

#[derive(Args)]
pub struct Convert {
    /// A DCP folder, a safetensors file or folder, or a torch.save file
    #[arg(value_name = "SRC")]
    pub source: PathBuf,
    /// The new file or folder
    #[arg(value_name = "DST")]
    pub destination: PathBuf,
    /// The destination's format, if its name does not say [default: safetensors from DCP with no
    /// new sharding, or with a shard size; otherwise dcp]
    #[arg(long, value_name = "FORMAT")]
    #[arg(value_parser = PossibleValuesParser::new(["dcp", "safetensors", "pt"]).try_map(|name| name.parse::<Format>()))]
    pub to: Option<Format>,
    /// The most that a file of a Hugging Face folder holds [default: 5GB]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub max_shard_size: Option<u64>,
    /// A Hugging Face folder. Only the model's weights are written, with its names, dtypes and
    /// files, beside its config and tokenizer
    #[arg(long, value_name = "BASE")]
    pub like: Option<PathBuf>,
    #[command(flatten)]
    pub rewrite: Rewrite,
}

#[derive(Args)]
pub struct Average {
    #[arg(value_name = "SRC", required = true)]
    pub sources: Vec<PathBuf>,
    /// The new file or folder. A folder is a Hugging Face one if the last source is, and otherwise DCP
    #[arg(value_name = "DST")]
    pub destination: PathBuf,
    /// One for each source, with commas between. They need not add up to 1 [default: equal]
    #[arg(long, value_name = "W,W", value_delimiter = ',', allow_hyphen_values = true, value_parser = weight)]
    pub weights: Option<Vec<f64>>,
    #[command(flatten)]
    pub rewrite: Rewrite,
}

#[derive(Args)]
pub struct Common {
    /// Print the report, or the error, as JSON
    #[arg(long, global = true, help_heading = "General")]
    pub json: bool,
    /// Threads that read, and as many that write [default: 4 to 16]
    #[arg(long, global = true, value_name = "N", help_heading = "General")]
    pub threads: Option<NonZeroUsize>,
    /// A setting for URLs, such as endpoint_url=https://host. It wins over the AWS_* variables
    #[arg(long, global = true, value_name = "NAME=VALUE", help_heading = "General")]
    pub storage_option: Vec<String>,
}

#[derive(Clone)]
struct Mesh(Vec<u32>);

#[derive(Args)]
pub struct Patterns {
    /// Take only the keys that match, or lie under this name. * matches dots too
    #[arg(long, value_name = "PATTERN", help_heading = "Selection")]
    include: Vec<String>,
    /// Leave out the keys that match
    #[arg(long, value_name = "PATTERN", help_heading = "Selection")]
    exclude: Vec<String>,
}

impl Patterns {
    pub fn selection(self) -> Selection {
        Selection { include: self.include, exclude: self.exclude, rename: Vec::new() }
    }
}

#[derive(Args)]
pub struct Keys {
    #[command(flatten)]
    patterns: Patterns,
    /// Replace a prefix of keys; either side may be empty. The first rule that fits applies
    #[arg(long, value_name = "OLD=NEW", value_parser = renaming, help_heading = "Selection")]
    rename: Vec<(String, String)>,
}

impl Keys {
    pub fn selection(self) -> Selection {
        Selection { rename: self.rename, ..self.patterns.selection() }
    }
}

#[derive(Args)]
pub struct Rewrite {
    /// The number of ranks. Dimension 0 is split as FSDP2 splits it
    #[arg(long, value_name = "N", conflicts_with = "mesh", help_heading = "Sharding")]
    world_size: Option<u32>,
    /// A device mesh, such as 4x2. By default each of its dimensions splits dimension 0
    #[arg(long, value_name = "AxB", value_parser = mesh, help_heading = "Sharding")]
    mesh: Option<Mesh>,
    /// For each mesh dimension, the tensor dimension that it splits, or r to replicate. The first
    /// rule that matches applies
    #[arg(long, value_name = "PATTERN=DIMS", value_parser = placement, help_heading = "Sharding")]
    place: Vec<(String, String)>,

    #[command(flatten)]
    keys: Keys,
    /// Cast floating tensors to bf16, fp16, fp32 or fp64, as torch rounds
    #[arg(long, help_heading = "Selection")]
    dtype: Option<String>,
    /// The model that the run began with, from which to take the weights that skip_frozen left out
    #[arg(long, value_name = "BASE", help_heading = "Selection")]
    pub base: Option<PathBuf>,

    /// Check everything but the data, show the result, and write nothing
    #[arg(long, short = 'n')]
    dry_run: bool,
    /// Replace the checkpoint at the destination
    #[arg(long)]
    overwrite: bool,
    /// The memory to stay within [default: 256MiB]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    max_memory: Option<u64>,
}

impl Rewrite {
    pub fn options(self) -> Options {
        let Self { place, keys, dtype, dry_run, overwrite, max_memory, .. } = self;
        let mesh = self.mesh.map(|Mesh(sizes)| sizes).or(self.world_size.map(|size| vec![size]));
        Options {
            mesh,
            place,
            selection: keys.selection(),
            dtype,
            max_memory,
            overwrite,
            dry_run,
            ..Options::default()
        }
    }
}

fn weight(text: &str) -> Result<f64, &'static str> {
    text.trim().parse().map_err(|_| "expected numbers such as 0.3,0.7")
}

fn mesh(text: &str) -> Result<Mesh, &'static str> {
    let sizes = text.split(['x', 'X', ',']).map(|size| size.trim().parse());
    sizes.collect::<Result<_, _>>().map(Mesh).map_err(|_| "expected sizes such as 4x2")
}

fn placement(text: &str) -> Result<(String, String), &'static str> {
    text.rsplit_once('=').map(owned).ok_or("expected a rule such as '*.wo.weight=0,1'")
}

fn renaming(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(owned).ok_or("expected two prefixes, as in 'model.=net.'")
}

fn owned((left, right): (&str, &str)) -> (String, String) {
    (left.to_owned(), right.to_owned())
}
