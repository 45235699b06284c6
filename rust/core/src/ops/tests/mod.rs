//! Tests the tools on a simulated file system. A test model is a few arrays of `uint16`, all of
//! whose elements follow from its `generation`.

mod chains;
mod crashes;
mod latest;
mod objects;
mod parsers;

use super::convert::{Budget, Means, convert_with};
use super::*;
use crate::Result;
use crate::engine::Context;
use crate::format::DType;
use crate::format::checksum;
use crate::format::safetensors::{Tensor, encode_header};
use crate::store::files::simulated::{Disk, Simulated};
use crate::store::{Location, PutMode};

fn context() -> Context {
    Context::local(1).with_threads(Some(1))
}

/// Builds a test model as a safetensors file.
fn model(shapes: &[Vec<u64>], generation: u16) -> Vec<u8> {
    let dtype = DType::named("uint16").unwrap();
    let tensor = |(n, shape): (usize, &Vec<u64>)| Tensor {
        key: format!("t{n}"),
        dtype,
        shape: shape[..].into(),
    };
    let tensors: Vec<_> = shapes.iter().enumerate().map(tensor).collect();
    let count: u64 = shapes.iter().map(|shape| shape.iter().product::<u64>()).sum();
    let data =
        Vec::from_iter((0..count).flat_map(|at| (at as u16 ^ generation << 12).to_le_bytes()));
    let mut rest = &data[..];
    let own = tensors.iter().map(|tensor| rest.split_off(..tensor.byte_len().unwrap() as usize));
    let blocks = own.flat_map(|bytes| bytes.unwrap().chunks(checksum::BLOCK as usize));
    let blocks = Vec::from_iter(blocks.map(checksum::crc));
    let metadata = [("format".into(), "pt".into())].into();
    [encode_header(&tensors, &metadata, Some(&blocks)).unwrap(), data].concat()
}

fn put(system: &Simulated, path: &str, bytes: &[u8]) {
    system.at(path).put(bytes, PutMode::Replace).unwrap();
}

fn contents(location: &Location) -> Option<Vec<u8>> {
    let file = location.open().ok()?;
    file.read_vec(0, file.size().unwrap()).ok()
}

fn get(system: &Simulated, path: &str) -> Option<Vec<u8>> {
    contents(&system.at(path))
}

fn run_between(from: &Location, to: &Location, options: &Options, slab: u64) -> Result<()> {
    let means = Means {
        context: &context(),
        budget: Budget { threads: 1, slab },
        team: &Alone,
        progress: &|_, _| {},
    };
    convert_with(means, from, to, options)?.map(drop)
}

fn run(system: &Simulated, from: &str, to: &str, options: &Options, slab: u64) -> Result<()> {
    run_between(&system.at(from), &system.at(to), options, slab)
}
