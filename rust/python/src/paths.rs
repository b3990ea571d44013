//! The paths that tables hold.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs;
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use numpy::PyArray1;
use pyo3::prelude::*;
use stoker_core::paths::{self, Rules};

use crate::support::{PyBlobs, without_gil};

type Ints<'py> = Bound<'py, PyArray1<i64>>;
type Bytes<'py> = Bound<'py, PyArray1<u8>>;
type Moves = Vec<(Vec<u8>, Vec<u8>)>;
type Folders = Vec<Vec<u8>>;

/// Returns the full paths that each path may stand for: their bytes, their offsets, and the number
/// of them for each path, or minus the reason why it has none. `own` holds each path's own folder.
#[pyfunction]
fn path_candidates<'py>(
    py: Python<'py>,
    paths: PyBlobs<'py>,
    own: PyBlobs<'py>,
    rules: (Folders, Folders, Folders, Moves),
) -> PyResult<(Bytes<'py>, Ints<'py>, Ints<'py>)> {
    let (first, last, allowed, moved) = rules;
    let rules = Rules {
        first,
        last,
        allowed,
        moved,
    };
    let (paths, own) = (paths.slices()?, own.view()?);
    let (mut data, mut offsets, mut counts) = (Vec::new(), vec![0], Vec::new());
    without_gil(py, || {
        for (index, path) in paths.iter().enumerate() {
            match rules.candidates(path, own.get(index).unwrap_or_default()) {
                Ok(candidates) => {
                    counts.push(candidates.len() as i64);
                    for full in candidates {
                        data.extend(full);
                        offsets.push(data.len() as i64);
                    }
                }
                Err(refusal) => counts.push(-(refusal as i64)),
            }
        }
    })?;
    Ok((
        PyArray1::from_vec(py, data),
        PyArray1::from_vec(py, offsets),
        PyArray1::from_vec(py, counts),
    ))
}

/// Returns each local file's size and modification time. After a failure, the size is minus the
/// `errno`. Anything but a regular file counts as missing.
#[pyfunction]
fn stat_files<'py>(py: Python<'py>, paths: PyBlobs<'py>) -> PyResult<(Ints<'py>, Ints<'py>)> {
    const ENOENT: i32 = 2;
    const EIO: i32 = 5;
    let paths = paths.slices()?;
    let stat = |path: &&[u8]| {
        paths::stat(path).unwrap_or_else(|error| match error.kind() {
            ErrorKind::NotFound => (-i64::from(ENOENT), 0),
            _ => (-i64::from(error.raw_os_error().unwrap_or(EIO)), 0),
        })
    };
    let (sizes, stamps) = without_gil(py, || paths.iter().map(stat).unzip())?;
    Ok((
        PyArray1::from_vec(py, sizes),
        PyArray1::from_vec(py, stamps),
    ))
}

/// Returns the bytes and offsets of each local path with its symbolic links resolved. A path that
/// cannot be resolved gives an empty one.
#[pyfunction]
fn real_paths<'py>(py: Python<'py>, paths: PyBlobs<'py>) -> PyResult<(Bytes<'py>, Ints<'py>)> {
    let paths = paths.slices()?;
    let (mut data, mut offsets) = (Vec::new(), vec![0]);
    without_gil(py, || {
        // Resolving a folder takes a system call for each of its parts, so it is done once.
        let mut folders = HashMap::new();
        let mut resolve = |path: &Path| {
            if path.is_symlink() {
                return fs::canonicalize(path).ok();
            }
            let folder = (folders.entry(path.parent()?.to_owned()))
                .or_insert_with_key(|folder| fs::canonicalize(folder).ok());
            Some(folder.as_ref()?.join(path.file_name()?))
        };
        for path in &paths {
            let real = resolve(Path::new(OsStr::from_bytes(path))).unwrap_or_default();
            data.extend(real.as_os_str().as_bytes());
            offsets.push(data.len() as i64);
        }
    })?;
    Ok((
        PyArray1::from_vec(py, data),
        PyArray1::from_vec(py, offsets),
    ))
}

/// Returns a 64-bit hash of each path.
#[pyfunction]
fn hash_paths<'py>(py: Python<'py>, paths: PyBlobs<'py>, seed: i64) -> PyResult<Ints<'py>> {
    let paths = paths.slices()?;
    let hash = |path: &&[u8]| paths::hash(path, seed as u64) as i64;
    let hashes = without_gil(py, || paths.iter().map(hash).collect())?;
    Ok(PyArray1::from_vec(py, hashes))
}

/// Splits each line into `count` fields, and returns the offset in its line and the length of
/// each. All the fields of a line with too few words have the length -1.
#[pyfunction]
fn split_words<'py>(
    py: Python<'py>,
    lines: PyBlobs<'py>,
    count: usize,
) -> PyResult<(Ints<'py>, Ints<'py>)> {
    let (mut starts, mut lengths, mut words) = (Vec::new(), Vec::new(), vec![0..0; count]);
    for line in lines.slices()? {
        let is_complete = paths::split_words(line, &mut words);
        for word in &words {
            starts.push(if is_complete { word.start as i64 } else { 0 });
            lengths.push(if is_complete { word.len() as i64 } else { -1 });
        }
    }
    Ok((
        PyArray1::from_vec(py, starts),
        PyArray1::from_vec(py, lengths),
    ))
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(path_candidates, module)?)?;
    module.add_function(wrap_pyfunction!(stat_files, module)?)?;
    module.add_function(wrap_pyfunction!(real_paths, module)?)?;
    module.add_function(wrap_pyfunction!(hash_paths, module)?)?;
    module.add_function(wrap_pyfunction!(split_words, module)?)
}
