//! The parts that torch's wrappers and peft add to the name of a weight.

/// What torch's wrappers add anywhere in a name.
pub const WRAPPERS: [&str; 3] = ["_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"];
/// What DDP adds. A module of the user's own may have this name too.
pub const DATA_PARALLEL: &str = "module";

/// What a peft model puts before the names of its base.
pub const PEFT_BASE: &str = "base_model.model";
/// Where peft keeps a layer that it adapts.
pub const PEFT_ADAPTED: &str = "base_layer";
/// Where peft keeps a module of which it trains copies, and where it keeps those.
pub const PEFT_ORIGINAL: &str = "original_module";
pub const PEFT_COPIES: &str = "modules_to_save";
/// DoRA's vectors.
pub const PEFT_MAGNITUDES: &str = "lora_magnitude_vector";

/// The key without any name that a wrapper may have added. Its last part names no module.
pub fn bare(key: &str) -> String {
    let Some((path, leaf)) = key.rsplit_once('.') else { return key.to_owned() };
    let modules = path.split('.').filter(|part| *part != DATA_PARALLEL && !WRAPPERS.contains(part));
    modules.chain([leaf]).collect::<Vec<_>>().join(".")
}

/// The key that an adapter's file has for a weight, whose part number `at` is the adapter's name.
pub fn without_adapter(parts: &[&str], at: usize) -> String {
    let left_out = match at.checked_sub(1).map(|holder| parts[holder]) {
        Some(PEFT_COPIES) => at - 1..at + 1,
        Some(PEFT_MAGNITUDES) => at..parts.len(),
        _ => at..at + 1,
    };
    [&parts[..left_out.start], &parts[left_out.end..]].concat().join(".")
}
