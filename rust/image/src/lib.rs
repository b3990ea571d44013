//! From image bytes to a slot in a batch.
//!
//! A [`View`] says which part of a picture is wanted and at what size, a [`Rows`] source supplies
//! that part's pixels on demand, and a [`Resizer`] writes the result into a [`Target`].

pub mod jpeg;
mod resize;
mod simd;
mod target;
mod view;
pub mod yuv;

pub use resize::{Interleaved, Resizer, Rows};
pub use simd::Simd;
pub use target::{Format, Samples, Target};
pub use view::{Axis, View};
