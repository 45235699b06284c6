//! The part of the zip format that `torch.save` uses: stored entries, data descriptors and zip64.

mod read;
mod write;

pub use read::{
    Archive, Excerpt, Listed, Member, Verdict, check_distinct, check_whole, find_directory, list,
};
pub use write::{ALIGNMENT, Builder};

const LOCAL_HEADER: u32 = 0x0403_4b50;
const DESCRIPTOR: u32 = 0x0807_4b50;
const CENTRAL_HEADER: u32 = 0x0201_4b50;
const END64: u32 = 0x0606_4b50;
const END64_LOCATOR: u32 = 0x0706_4b50;
const END: u32 = 0x0605_4b50;
const ZIP64_EXTRA: u16 = 1;

const LOCAL_HEADER_LEN: u64 = 30;
const END64_LEN: u64 = 56;
const END64_LOCATOR_LEN: u64 = 20;
const END_LEN: u64 = 22;

/// In a 32-bit field: the real value is in a zip64 field.
const OVERFLOW: u32 = u32::MAX;
