//! Record files: `frames` finds records, `parse` turns messages into columns, and `survey`
//! finds out which columns there are.
#![forbid(unsafe_code)]

pub mod column;
pub mod frames;
pub mod message;
pub mod parse;
pub mod survey;
mod table;
mod wire;
