//! Kernels that need no SIMD: the sample order, ranged reads, gathers, tar and FLAC.
#![forbid(unsafe_code)]

pub mod checks;
pub mod blend;
pub mod chunks;
pub mod flac;
pub mod gather;
pub mod order;
pub mod pack;
pub mod ranges;
pub mod samples;
pub mod tar;
