//! Record files: `frames` finds records, `parse` turns their messages into columns, and `survey`
//! collects the statistics from which a schema is inferred.
#![forbid(unsafe_code)]

pub mod column;
pub mod frames;
pub mod message;
pub mod parse;
pub mod survey;
mod template;
mod wire;
