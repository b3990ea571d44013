//! Decodes, crops, resizes and normalises images directly into a batch's memory.
//!
//! A [`View`] gives the part of an image to read and the output size, a [`RowSource`] supplies that
//! part's pixels on demand, and a [`Resizer`] writes the result into a [`Target`].

pub mod augment;
pub mod file;
pub mod jpeg;
mod orientation;
mod packed;
pub mod png;
pub mod policy;
pub mod render;
mod resize;
mod simd;
mod target;
#[cfg(test)]
mod tests;
mod view;
pub mod webp;
pub mod yuv;

pub use packed::Padded;
pub use resize::*;
pub use simd::Simd;
pub use target::*;
pub use view::*;
