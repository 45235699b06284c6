//! Asks for huge pages, which spare an array of many megabytes thousands of page faults.

#![allow(unsafe_code)]

const LEAST_BYTES: usize = 4 << 20;

/// Concerns all of the vector's capacity. It is only a hint, so it cannot fail.
pub(crate) fn prefer_huge<T>(items: &mut Vec<T>) {
    let len = items.capacity() * size_of::<T>();
    if len >= LEAST_BYTES {
        advise(items.as_mut_ptr().cast(), len);
    }
}

/// For another's memory that is about to be filled. Pages that it has already are left as they are.
pub(crate) fn prefer_huge_if_new(start: *mut u8, len: usize) {
    // An allocator writes its own records at either end.
    if len >= LEAST_BYTES && !is_resident(start.wrapping_add(len / 2)) {
        advise(start, len);
    }
}

fn is_resident(byte: *mut u8) -> bool {
    let (page, mut found) = (byte.wrapping_sub(byte.addr() % rustix::param::page_size()), 1);
    // SAFETY: it reads no byte of the page, and writes one for it into `found`.
    unsafe { nix::libc::mincore(page.cast(), 1, &raw mut found) };
    found & 1 == 1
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
