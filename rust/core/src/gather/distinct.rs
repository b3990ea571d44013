//! Numbers the distinct keys of a request.

use std::collections::HashMap;
use std::hash::{BuildHasherDefault, Hasher};

/// The distinct pairs of numbers that have been seen, in the order of their first use.
#[derive(Default)]
pub struct Distinct {
    numbers: HashMap<(usize, usize), usize, BuildHasherDefault<Multiplier>>,
    pub keys: Vec<(usize, usize)>,
}

impl Distinct {
    /// Returns the key's place in `keys`, and adds it if it is new.
    #[inline]
    pub fn number(&mut self, key: (usize, usize)) -> usize {
        if self.keys.last() == Some(&key) {
            return self.keys.len() - 1;
        }
        *self.numbers.entry(key).or_insert_with(|| {
            self.keys.push(key);
            self.keys.len() - 1
        })
    }
}

/// The keys are small numbers, for which the default hash would cost more than the rest of a lookup.
#[derive(Default)]
struct Multiplier(u64);

impl Hasher for Multiplier {
    fn write(&mut self, bytes: &[u8]) {
        bytes.iter().for_each(|&byte| self.write_usize(byte.into()));
    }

    fn write_usize(&mut self, value: usize) {
        self.0 = (self.0 ^ value as u64).wrapping_mul(0x9E37_79B9_7F4A_7C15);
        self.0 ^= self.0 >> 32;
    }

    fn finish(&self) -> u64 {
        self.0
    }
}
