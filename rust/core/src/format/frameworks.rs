//! The names that training frameworks give to a run's steps, and the files that they write last.

use super::hub::{ADAPTER, TORCH_MODEL};

/// The Hugging Face Trainer writes it last in a step.
pub const TRAINER_STATE: &str = "trainer_state.json";
/// The folders of sharded weights and of their optimizer, in a step of the Trainer or of accelerate.
pub const TRAINER_SHARDS: &str = "pytorch_model_fsdp_0";
pub const TRAINER_OPTIMIZER: &str = "optimizer_0";
/// accelerate's `save_state` writes it after those.
pub const ACCELERATE_STATE: &str = "random_states_0.pkl";
/// Lightning writes it last, with all that is neither a model nor an optimizer.
pub const LIGHTNING_STATE: &str = "meta.pt";
pub const LIGHTNING_SUFFIX: &str = ".ckpt";
/// Megatron and verl keep the number of their newest finished step in it, beside the steps.
pub const TRACKER: &str = "latest_checkpointed_iteration.txt";

/// How the `.bin` files begin that transformers, peft and accelerate write with `torch.save`.
const TORCH_BINS: [&str; 7] =
    ["training_args", TORCH_MODEL, ADAPTER, "optimizer", "scheduler", "sampler", "dl_state_dict"];

const WORDS: [&str; 4] = ["step", "checkpoint", "iter", "global_step"];

/// The step in a name such as `step-7`, `checkpoint-7`, `iter_0000007`, `global_step_7` or
/// `epoch=0-step=7.ckpt`.
pub fn step_in(name: &str) -> Option<u64> {
    let name = name.to_ascii_lowercase();
    let stem = name.strip_suffix(LIGHTNING_SUFFIX);
    let field = stem.and_then(|stem| stem.split('-').find_map(|field| field.strip_prefix("step=")));
    let digits = field.or_else(|| {
        let rest = WORDS.iter().find_map(|word| stem.unwrap_or(&name).strip_prefix(word))?;
        Some(rest.trim_start_matches(['-', '_', '=']))
    })?;
    digits.parse().ok().filter(|_| digits.bytes().all(|byte| byte.is_ascii_digit()))
}

/// Whether it is a user's own `.bin`, in which zeros are no sign of damage.
pub fn may_hold_raw_numbers(name: &str) -> bool {
    name.ends_with(".bin") && !TORCH_BINS.iter().any(|start| name.starts_with(start))
}

pub fn is_lightnings(name: &str) -> bool {
    name.ends_with(LIGHTNING_SUFFIX) && !name.starts_with('.')
}

/// Each rank of the Trainer writes this file after its shards, and no other rank waits for it.
pub fn trainer_generators(rank: u32) -> String {
    format!("rng_state_{rank}.pth")
}

/// Whether the frameworks that use this name write a step as several checkpoints, one after another.
pub fn is_written_in_parts(step_name: &str) -> bool {
    ["checkpoint", "global_step"].iter().any(|word| step_name.starts_with(word))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_usual_name_gives_its_step() {
        let names = ["step-7", "STEP7", "checkpoint_7", "iter_0000007", "global_step_7"];
        for name in names.into_iter().chain(["epoch=1-step=7-v1.ckpt", "step-7.ckpt"]) {
            assert_eq!(step_in(name), Some(7), "{name}");
        }
        let too_large = format!("step-{}", "9".repeat(30));
        for name in ["step", "step-+7", "step-7-old", "tmp-checkpoint-7", "last.ckpt", &too_large] {
            assert_eq!(step_in(name), None, "{name}");
        }
    }
}
