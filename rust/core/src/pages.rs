//! Asks for huge pages, which spare a vector of many megabytes thousands of page faults.

#![allow(unsafe_code)]

const LEAST_BYTES: usize = 4 << 20;

/// Concerns all of the vector's capacity. It is only a hint, so it cannot fail.
pub(crate) fn prefer_huge<T>(items: &mut Vec<T>) {
    let len = items.capacity() * size_of::<T>();
    if len >= LEAST_BYTES {
        advise(items.as_mut_ptr().cast(), len);
    }
}

#[cfg(target_os = "linux")]
fn advise(start: *mut u8, len: usize) {
    use rustix::mm::{Advice, madvise};

    // In whole pages, since a mapping that is cut in two can no longer grow without a copy.
    let before = start.addr() % rustix::param::page_size();
    // SAFETY: this advice changes no byte, and no right to one.
    let _ =
        unsafe { madvise(start.wrapping_sub(before).cast(), before + len, Advice::LinuxHugepage) };
}

#[cfg(not(target_os = "linux"))]
fn advise(_: *mut u8, _: usize) {}
