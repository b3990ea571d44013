//! JSON with one value per row: `infer` infers the type of the rows, and `columns` parses them.

pub mod array;
pub mod columns;
mod cursor;
pub mod infer;

pub use cursor::{Error, MAX_DEPTH};
