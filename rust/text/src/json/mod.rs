//! JSON values, one to a row: `shape` learns their types, and `columns` parses them into arrays.

pub mod array;
pub mod columns;
mod cursor;
pub mod shape;

pub use cursor::{Error, MAX_DEPTH};
