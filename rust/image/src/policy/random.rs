//! Random numbers from a key. They use only integer hashing, basic arithmetic and `libm`, so every
//! platform gets the same ones.

use std::f64::consts::TAU;

use stoker_core::order::mix;

/// The sequence of random numbers that a key selects.
pub struct Random {
    key: u64,
    drawn: u64,
}

impl Random {
    pub fn new(key: u64) -> Self {
        Self { key, drawn: 0 }
    }

    /// Returns 64 random bits, which can be the key of another sequence.
    pub fn key(&mut self) -> u64 {
        self.drawn += 1;
        mix(self.key, self.drawn)
    }

    /// Returns a number from 0 up to, but not including, 1.
    pub fn uniform(&mut self) -> f64 {
        (self.key() >> 11) as f64 / (1u64 << 53) as f64
    }

    pub fn between(&mut self, [low, high]: [f64; 2]) -> f64 {
        low + (high - low) * self.uniform()
    }

    /// Returns a whole number in `0..count`.
    pub fn below(&mut self, count: usize) -> usize {
        ((u128::from(self.key()) * count as u128) >> 64) as usize
    }

    pub fn chance(&mut self, probability: f64) -> bool {
        self.uniform() < probability
    }

    /// Returns `value` or its negative.
    pub fn signed(&mut self, value: f64) -> f64 {
        if self.chance(0.5) { -value } else { value }
    }

    /// Returns a standard normal number, by the Box-Muller transform.
    pub fn normal(&mut self) -> f64 {
        (-2.0 * self.log_uniform()).sqrt() * libm::cos(TAU * self.uniform())
    }

    /// Returns a number from the beta distribution with both parameters equal to `alpha`.
    pub fn beta(&mut self, alpha: f64) -> f64 {
        // A gamma variate of shape a is one of shape a + 1, times a uniform number to the power of
        // 1 / a. Their ratio is taken in logarithms, since both underflow if `alpha` is small.
        let gammas = self.gamma(alpha + 1.0) / self.gamma(alpha + 1.0);
        let exponent = (self.log_uniform() - self.log_uniform()) / alpha;
        1.0 / (1.0 + gammas * libm::exp(exponent))
    }

    fn log_uniform(&mut self) -> f64 {
        libm::log(1.0 - self.uniform())
    }

    /// Returns a gamma variate for a shape of at least 1, by the method of Marsaglia and Tsang.
    fn gamma(&mut self, shape: f64) -> f64 {
        let d = shape - 1.0 / 3.0;
        loop {
            let x = self.normal();
            let root = 1.0 + x / (9.0 * d).sqrt();
            let v = root * root * root;
            if v > 0.0 && self.log_uniform() < 0.5 * x * x + d * (1.0 - v + libm::log(v)) {
                return d * v;
            }
        }
    }
}
