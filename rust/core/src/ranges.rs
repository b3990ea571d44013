//! Many byte ranges of local files in one call.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};

use crate::checks::{modified_ns, signature};

/// What a file looked like when it was listed.
pub struct Listed {
    pub path: Vec<u8>,
    pub size: u64,
    pub modified_ns: i64,
    /// Unless it is 0, this is compared in place of the size and the time.
    pub signature: i64,
}

/// `length` bytes from offset `start` of file number `file`.
#[derive(Clone, Copy)]
pub struct Range {
    pub file: usize,
    pub start: u64,
    pub length: usize,
}

pub enum Failure {
    Changed { file: usize },
    Io { file: usize, error: io::Error },
}

/// Fills `out` with the ranges, back to back. Their lengths must add up to its length.
///
/// Each file is opened once a call and checked against its listing after it was read. Keeping
/// no descriptors between calls bounds open files, survives `fork`, and notices a replaced file.
pub fn read(
    ranges: &[Range],
    listed: impl Fn(usize) -> Listed,
    out: &mut [u8],
) -> Result<(), Failure> {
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
    runs.sort_by_key(|(run, _)| run.file);
    for runs in runs.chunk_by(|a, b| a.0.file == b.0.file) {
        let file = runs[0].0.file;
        let listed = listed(file);
        let failed = |error| Failure::Io { file, error };
        let handle = File::open(OsStr::from_bytes(&listed.path)).map_err(failed)?;
        let outcome = runs.iter().try_for_each(|&(run, at)| {
            handle.read_exact_at(&mut out[at..][..run.length], run.start)
        });
        let now = handle.metadata().map_err(failed)?;
        let same = match listed.signature {
            0 => (now.size(), modified_ns(&now)) == (listed.size, listed.modified_ns),
            known => signature(&now) == known,
        };
        if !same {
            return Err(Failure::Changed { file });
        }
        outcome.map_err(failed)?;
    }
    Ok(())
}
