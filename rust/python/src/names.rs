//! The names that the core owns: the keys of a checkpoint, and what wrappers add to a weight's.

use std::collections::HashMap;

use dcpfast_core::format::{module_names as names, schema};
use pyo3::prelude::*;

pub fn add_constants(module: &Bound<'_, PyModule>) -> PyResult<()> {
    let keys = schema::ALL.iter().map(|&(name, key)| (name, key.trim_end_matches('.')));
    module.add("SCHEMA", keys.collect::<HashMap<_, _>>())?;
    module.add("WRAPPERS", names::WRAPPERS)?;
    module.add("DATA_PARALLEL", names::DATA_PARALLEL)?;
    let peft = [
        ("base", names::PEFT_BASE),
        ("adapted", names::PEFT_ADAPTED),
        ("original", names::PEFT_ORIGINAL),
        ("copies", names::PEFT_COPIES),
        ("magnitudes", names::PEFT_MAGNITUDES),
    ];
    module.add("PEFT", HashMap::from(peft))
}

#[pyfunction]
pub fn bare(key: &str) -> String {
    names::bare(key)
}

#[pyfunction]
pub fn without_adapter(name: &str, adapter: &str) -> Option<String> {
    let parts: Vec<_> = name.split('.').collect();
    Some(names::without_adapter(&parts, parts.iter().rposition(|&part| part == adapter)?))
}
