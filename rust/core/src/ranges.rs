//! Reads many byte ranges of local files in one call.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};

use crate::checks::{modified_ns, signature};

/// A file's path, and its metadata at the time when it was listed.
pub struct FileInfo {
    pub path: Vec<u8>,
    pub size: u64,
    pub modified_ns: i64,
    /// See [`signature`]. If it is not 0, it is compared instead of the size and the time.
    pub signature: i64,
}

/// `length` bytes from offset `start` of file number `file`.
#[derive(Clone, Copy)]
pub struct Range {
    pub file: usize,
    pub start: u64,
    pub length: usize,
}

pub enum ReadError {
    Changed { file: usize },
    Io { file: usize, error: io::Error },
}

/// Merges adjacent ranges, and pairs each run with its offset in the output.
pub(crate) fn merge_adjacent(ranges: &[Range]) -> Vec<(Range, usize)> {
    let mut runs: Vec<(Range, usize)> = Vec::with_capacity(ranges.len());
    let mut at = 0;
    for &range in ranges.iter().filter(|range| range.length > 0) {
        match runs.last_mut() {
            Some((run, _))
                if run.file == range.file && run.start + run.length as u64 == range.start =>
            {
                run.length += range.length
            }
            _ => runs.push((range, at)),
        }
        at += range.length;
    }
    runs
}

/// Reads the ranges into `out`, back to back. Their lengths must add up to the length of `out`.
///
/// Each file is opened once per call. After it is read, its metadata is compared with `info` to
/// detect changes. No descriptors are kept between calls, which limits the number of open files, is
/// safe across `fork`, and detects a file that was replaced.
pub fn read(
    ranges: &[Range],
    info: impl Fn(usize) -> FileInfo,
    out: &mut [u8],
) -> Result<(), ReadError> {
    let mut runs = merge_adjacent(ranges);
    runs.sort_by_key(|(run, _)| run.file);
    for runs in runs.chunk_by(|a, b| a.0.file == b.0.file) {
        let file = runs[0].0.file;
        let info = info(file);
        let io_error = |error| ReadError::Io { file, error };
        let handle = File::open(OsStr::from_bytes(&info.path)).map_err(io_error)?;
        let outcome = runs.iter().try_for_each(|&(run, at)| {
            handle.read_exact_at(&mut out[at..][..run.length], run.start)
        });
        let current = handle.metadata().map_err(io_error)?;
        let is_unchanged = match info.signature {
            0 => (current.size(), modified_ns(&current)) == (info.size, info.modified_ns),
            listed => signature(&current) == listed,
        };
        if !is_unchanged {
            return Err(ReadError::Changed { file });
        }
        outcome.map_err(io_error)?;
    }
    Ok(())
}
