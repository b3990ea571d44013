//! Kernels under every dataset: the sample order, ranged reads and the tar scanner.
#![forbid(unsafe_code)]

pub mod blend;
pub mod gather;
pub mod order;
pub mod pack;
pub mod ranges;
pub mod samples;
pub mod tar;
