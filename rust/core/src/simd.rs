//! Uses wider vectors than the build may assume, and the processor's prefetching.

#![allow(unsafe_code)]

/// Only what is inlined into `work` is compiled for those vectors.
#[inline(always)]
pub(crate) fn vectorized<T>(work: impl FnOnce() -> T) -> T {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        fn with_avx2<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        // SAFETY: the processor has AVX2, as just checked.
        return unsafe { with_avx2(work) };
    }
    work()
}

/// Asks for a line of memory ahead of its use. It is only a hint, so any address will do.
#[inline(always)]
pub(crate) fn prefetch<T>(_address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has it, and it cannot fault.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(_address.cast());
    }
}

/// The sum, modulo 2^64, of each little-endian word times `low + 2^32 * high`. All are signed.
pub(crate) fn dot_product(words: &[[u8; 4]], low: &[i32], high: &[i32]) -> u64 {
    let (done, sum) = match () {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: the processor has AVX2, as just checked.
        () if is_x86_feature_detected!("avx2") => unsafe { dot_product_of_lines(words, low, high) },
        () => (0, 0),
    };
    let (mut by_low, mut by_high) = (0i64, 0i32);
    for (&word, (&low, &high)) in words[done..].iter().zip(low[done..].iter().zip(&high[done..])) {
        let word = i32::from_le_bytes(word);
        by_low = by_low.wrapping_add(i64::from(word) * i64::from(low));
        by_high = by_high.wrapping_add(word.wrapping_mul(high));
    }
    sum.wrapping_add(by_low as u64).wrapping_add((by_high as u64) << 32)
}

/// Also returns how many words it took. It is nearly twice as fast as the compiler's own vectors.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn dot_product_of_lines(words: &[[u8; 4]], low: &[i32], high: &[i32]) -> (usize, u64) {
    use std::arch::x86_64::*;
    use std::mem::transmute;

    // The processor's own prefetching stops at the end of each page. One line of a page far ahead
    // has its address translated in time. All are in words.
    const NEAR: usize = 256;
    const FAR: usize = 8 * PAGE;
    const PAGE: usize = 1024;
    words.chunks(PAGE).for_each(|page| prefetch(page.as_ptr().wrapping_add(FAR)));
    let lines =
        words.as_chunks::<16>().0.iter().zip(low.as_chunks().0.iter().zip(high.as_chunks().0));
    let (done, mut by_low, mut by_high) =
        (16 * lines.len(), _mm256_setzero_si256(), _mm256_setzero_si256());
    for (line, (&low, &high)) in lines {
        prefetch(line.as_ptr().wrapping_add(NEAR));
        let numbers = [line.map(i32::from_le_bytes), low, high];
        // SAFETY: any 64 bytes are two valid vectors.
        let [words, low, high] = unsafe { transmute::<[[i32; 16]; 3], [[__m256i; 2]; 3]>(numbers) };
        for ((words, low), high) in words.into_iter().zip(low).zip(high) {
            let odd = _mm256_mul_epi32(_mm256_srli_epi64(words, 32), _mm256_srli_epi64(low, 32));
            by_low = _mm256_add_epi64(by_low, _mm256_add_epi64(_mm256_mul_epi32(words, low), odd));
            by_high = _mm256_add_epi32(by_high, _mm256_mullo_epi32(words, high));
        }
    }
    // SAFETY: any bytes are valid integers.
    let (by_low, by_high) = unsafe {
        (transmute::<__m256i, [u64; 4]>(by_low), transmute::<__m256i, [u32; 8]>(by_high))
    };
    let by_high = by_high.map(|sum| u64::from(sum) << 32);
    (done, by_low.into_iter().chain(by_high).fold(0, u64::wrapping_add))
}
