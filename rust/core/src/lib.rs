//! Kernels that need no SIMD: sample order, blending, packing, file reads, checksums, tar and FLAC.
#![forbid(unsafe_code)]

pub mod blend;
pub mod checks;
pub mod chunks;
pub mod coco;
pub mod flac;
pub mod gather;
pub mod join;
pub mod matches;
pub mod order;
pub mod pack;
pub mod pack_windows;
pub mod parquet;
pub mod paths;
pub mod ranges;
pub mod released_blend;
pub mod row_file;
pub mod samples;
pub mod streams;
pub mod tar;
pub mod zip;
