//! Stateless keyed permutations. Saved loader states depend on these exact results.

pub mod lanes;

/// 2^64 divided by the golden ratio, as in SplitMix64.
const GOLDEN: u64 = 0x9E37_79B9_7F4A_7C15;
const ROUNDS: u64 = 8;
/// The minimum width of the Feistel network. Halves of under four bits do not shuffle evenly.
const MIN_BITS: u32 = 8;

/// SplitMix64's finaliser: a bijection in which each input bit affects each output bit.
fn scramble(mut x: u64) -> u64 {
    x = (x ^ (x >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    x = (x ^ (x >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    x ^ (x >> 31)
}

/// Derives a new key from a key and a number. Similar inputs give unrelated results.
pub fn mix(key: u64, value: u64) -> u64 {
    scramble(key ^ scramble(value.wrapping_add(1).wrapping_mul(GOLDEN)))
}

/// Like [`permute`], but returns `None` unless `index` is in `0..length`.
pub fn permute_signed(index: i64, length: i64, key: u64) -> Option<i64> {
    let permuted = || match length {
        1 => 0,
        _ => permute(index as u64, length as u64, key) as i64,
    };
    (0..length).contains(&index).then(permuted)
}

/// Maps `index` through the permutation of `0..length` that `key` selects. `index` must be less
/// than `length`.
///
/// A Feistel network permutes the range up to the next power of two. A result outside `0..length`
/// is permuted again until it falls inside, which is known as cycle walking.
pub fn permute(index: u64, length: u64, key: u64) -> u64 {
    let bits = (u64::BITS - (length - 1).leading_zeros()).max(MIN_BITS);
    let low_bits = bits / 2;
    let low_mask = (1 << low_bits) - 1;
    let high_mask = (1 << (bits - low_bits)) - 1;
    let round = |number: u64, half: u64| scramble(key ^ (half << 8 | number).wrapping_mul(GOLDEN));
    let mut value = index;
    loop {
        let (mut high, mut low) = (value >> low_bits, value & low_mask);
        for number in (0..ROUNDS).step_by(2) {
            high = (high + (round(number, low) >> 32)) & high_mask;
            low = (low + (round(number + 1, high) >> 32)) & low_mask;
        }
        value = high << low_bits | low;
        if value < length {
            return value;
        }
    }
}
