//! The tools on simulated storage. A test model is a few arrays of `uint16`, all of whose elements
//! follow from its `generation`.

mod chains;
mod crashes;
mod parsers;

use std::io::IoSlice;
use std::path::Path;
use std::sync::Arc;

use super::convert::{Budget, convert_within};
use super::*;
use crate::Result;
use crate::engine::{Context, sync_ancestors};
use crate::format::DType;
use crate::format::safetensors::{Tensor, encode_header};
use crate::storage::simulated::{Disk, Simulated};
use crate::storage::{Access, DataFile};

fn context(storage: &Simulated) -> Context {
    Context { storage: Arc::new(storage.clone()), ..Context::local(1).with_threads(Some(1)) }
}

/// As a safetensors file.
fn model(shapes: &[Vec<u64>], generation: u16) -> Vec<u8> {
    let dtype = DType::named("uint16").unwrap();
    let tensor = |(n, shape): (usize, &Vec<u64>)| Tensor {
        key: format!("t{n}"),
        dtype,
        shape: shape[..].into(),
    };
    let tensors: Vec<_> = shapes.iter().enumerate().map(tensor).collect();
    let count: u64 = shapes.iter().map(|shape| shape.iter().product::<u64>()).sum();
    let mut bytes = encode_header(&tensors, &[("format".into(), "pt".into())].into()).unwrap();
    bytes.extend((0..count).flat_map(|at| (at as u16 ^ generation << 12).to_le_bytes()));
    bytes
}

fn put(storage: &Simulated, path: &str, bytes: &[u8]) {
    let (context, path) = (context(storage), Path::new(path));
    context.storage.create_directory(path.parent().unwrap()).unwrap();
    let file = DataFile::buffered(storage, path, Access::Create).unwrap();
    file.write_all(&mut [IoSlice::new(bytes)], 0).unwrap();
    file.sync().unwrap();
    sync_ancestors(&context, path).unwrap();
}

fn get(storage: &Simulated, path: &str) -> Option<Vec<u8>> {
    let file = DataFile::buffered(storage, Path::new(path), Access::Read).ok()?;
    file.read_vec(0, file.size().unwrap()).ok()
}

fn run(storage: &Simulated, from: &str, to: &str, options: &Options, slab: u64) -> Result<()> {
    let budget = Budget { threads: 1, slab };
    convert_within(&context(storage), budget, from.as_ref(), to.as_ref(), options, &|_, _| {})
        .map(drop)
}
