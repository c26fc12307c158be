//! Philox4x32-10 (Salmon and others, 2011): random bits as a pure function of a key and a counter.

use super::threads::parallel_chunks;

/// The fewest blocks worth handing to a thread.
const GRAIN: usize = 1 << 10;

/// Fills `out` from the stream `[key, draw]`. `convert` turns each block of 128 bits into `N` elements, so an element
/// depends on its position alone.
pub(crate) fn fill<T: Copy + Send, const N: usize>(
    out: &mut [T],
    [key, draw]: [u64; 2],
    convert: impl Fn([u32; 4]) -> [T; N] + Sync,
) {
    parallel_chunks(out, N, GRAIN, |first, chunk| {
        let block = |index: usize| convert(philox(key, [(first + index) as u64, draw]));
        let (whole, rest) = chunk.as_chunks_mut::<N>();
        whole.iter_mut().enumerate().for_each(|(index, elements)| *elements = block(index));
        rest.copy_from_slice(&block(whole.len())[..rest.len()]);
    });
}

#[inline(always)]
fn philox(key: u64, counter: [u64; 2]) -> [u32; 4] {
    let (mut key, [mut a, mut b], [mut c, mut d]) = (halves(key), halves(counter[0]), halves(counter[1]));
    for _ in 0..10 {
        let (left, right) = (halves(u64::from(a) * 0xD251_1F53), halves(u64::from(c) * 0xCD9E_8D57));
        [a, b, c, d] = [right[1] ^ b ^ key[0], right[0], left[1] ^ d ^ key[1], left[0]];
        key = [key[0].wrapping_add(0x9E37_79B9), key[1].wrapping_add(0xBB67_AE85)];
    }
    [a, b, c, d]
}

#[inline(always)]
fn halves(word: u64) -> [u32; 2] {
    [word as u32, (word >> 32) as u32]
}

/// A block as two 64-bit words.
#[inline(always)]
pub(crate) fn words([a, b, c, d]: [u32; 4]) -> [u64; 2] {
    [u64::from(a) | u64::from(b) << 32, u64::from(c) | u64::from(d) << 32]
}

/// One of the 64-bit words of the stream `[key, draw]`.
#[inline(always)]
pub(crate) fn word_at([key, draw]: [u64; 2], position: u64) -> u64 {
    words(philox(key, [position / 2, draw]))[position as usize % 2]
}

/// Two values in [0, 1), with all 53 bits random.
#[inline(always)]
pub(crate) fn uniform_f64(block: [u32; 4]) -> [f64; 2] {
    words(block).map(|word| (word >> 11) as f64 / (1u64 << 53) as f64)
}

/// Four values in [0, 1) with `bits` random bits, few enough that the caller's type does not round them up to 1.
#[inline(always)]
pub(crate) fn uniform_f32(block: [u32; 4], bits: u32) -> [f32; 4] {
    block.map(|word| (word >> (32 - bits)) as f32 / (1u32 << bits) as f32)
}

/// Two standard normal values, by the Box-Muller transform.
pub(crate) fn normal(block: [u32; 4]) -> [f64; 2] {
    let [u, v] = uniform_f64(block);
    let (radius, (sin, cos)) = ((-2.0 * libm::log(1.0 - u)).sqrt(), libm::sincos(std::f64::consts::TAU * v));
    [radius * cos, radius * sin]
}

#[cfg(test)]
mod tests {
    #[test]
    fn philox_gives_its_published_answers() {
        assert_eq!(super::philox(0, [0, 0]), [0x6627_e8d5, 0xe169_c58d, 0xbc57_ac4c, 0x9b00_dbd8]);
        assert_eq!(super::philox(u64::MAX, [u64::MAX; 2]), [0x408f_276d, 0x41c8_3b0e, 0xa20b_c7c6, 0x6d54_51fd]);
    }
}
