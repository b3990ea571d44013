//! Decodes, crops, resizes and normalises images directly into a batch's memory.
//!
//! A [`View`] gives the part of an image to read and the output size, a [`RowSource`] supplies that
//! part's pixels on demand, and a [`Resizer`] writes the result into a [`Target`].

pub mod jpeg;
mod resize;
mod simd;
mod target;
mod view;
pub mod yuv;

pub use resize::{Interleaved, Resizer, RowSource};
pub use simd::Simd;
pub use target::{Format, SampleType, Target};
pub use view::{Axis, View};
