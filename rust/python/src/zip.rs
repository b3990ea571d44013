//! Lists, finds and extracts the members of zip archives.

use numpy::{PyArray1, PyReadonlyArray1, PyReadwriteArray1};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use stoker_core::zip::{self, Extractor, Member, path_order};

use crate::support::{PyBlobs, without_gil};

/// Lists the files of an archive of `size` bytes as a dict of arrays, with one item for each file.
///
/// `read(offset, length)` returns bytes of the archive. Each name gets the given `prefix`.
#[pyfunction]
fn list_zip<'py>(
    py: Python<'py>,
    read: &Bound<'py, PyAny>,
    size: u64,
    prefix: &[u8],
) -> PyResult<Bound<'py, PyDict>> {
    let read = |start: u64, length: u64| -> PyResult<PyReadonlyArray1<'py, u8>> {
        read.call1((start, length))?.extract()
    };
    let tail_bytes = size.min(zip::TAIL_BYTES as u64);
    let tail = read(size - tail_bytes, tail_bytes)?;
    let directory = zip::find_directory(tail.as_slice()?, size).map_err(PyValueError::new_err)?;
    let data = read(directory.start, directory.length)?;
    let data = data.as_slice()?;
    let members = without_gil(py, || zip::parse_directory(&directory, data))?
        .map_err(PyValueError::new_err)?;

    let arrays = PyDict::new(py);
    let set = |name: &str, value: &dyn Fn(&Member) -> u64| {
        let values = members.iter().map(|member| value(member) as i64);
        arrays.set_item(name, PyArray1::from_iter(py, values))
    };
    set("name_length", &|m| (prefix.len() + m.name.len()) as u64)?;
    set("header", &|m| m.header)?;
    set("limit", &|m| m.limit)?;
    set("stored_size", &|m| m.stored_size)?;
    set("size", &|m| m.size)?;
    set("crc", &|m| m.crc.into())?;
    let is_deflated = members.iter().map(|member| member.is_deflated);
    arrays.set_item("is_deflated", PyArray1::from_iter(py, is_deflated))?;
    let names: Vec<_> = members
        .iter()
        .flat_map(|member| [prefix, member.name.as_bytes()])
        .collect();
    arrays.set_item("names", PyArray1::from_vec(py, names.concat()))?;
    Ok(arrays)
}

/// Returns the indices that put paths in the order in which a folder is listed.
#[pyfunction]
fn order_paths<'py>(py: Python<'py>, paths: PyBlobs<'py>) -> PyResult<Bound<'py, PyArray1<i64>>> {
    let paths = paths.slices()?;
    let mut order: Vec<_> = (0..paths.len() as i64).collect();
    without_gil(py, || {
        order.sort_by(|&a, &b| path_order(paths[a as usize], paths[b as usize]));
    })?;
    Ok(PyArray1::from_vec(py, order))
}

/// Returns the index of each path among `names`, which lie under `root`, or -1 if it is absent.
///
/// `order` is the result of `order_paths` for the names.
#[pyfunction]
fn search_paths<'py>(
    py: Python<'py>,
    root: &[u8],
    names: PyBlobs<'py>,
    order: PyReadonlyArray1<'py, i64>,
    paths: PyBlobs<'py>,
) -> PyResult<Bound<'py, PyArray1<i64>>> {
    let (names, order, paths) = (names.view()?, order.as_slice()?, paths.slices()?);
    let search = |path: &&[u8]| {
        let path = path.strip_prefix(root)?;
        let compare = |&at: &i64| path_order(names.get(at as usize).unwrap_or_default(), path);
        Some(order[order.binary_search_by(compare).ok()?])
    };
    let found = without_gil(py, || {
        let found = paths.iter().map(|path| search(path).unwrap_or(-1));
        found.collect()
    })?;
    Ok(PyArray1::from_vec(py, found))
}

/// Checks the `stored` bytes of members, and returns the indices of the damaged ones.
///
/// A negative CRC is not checked. Unless `out` is empty, it receives the members' content back to
/// back, in pieces of the given `lengths`.
#[pyfunction]
fn extract_members(
    py: Python<'_>,
    stored: PyBlobs<'_>,
    is_deflated: PyReadonlyArray1<'_, bool>,
    crcs: PyReadonlyArray1<'_, i64>,
    lengths: PyReadonlyArray1<'_, i64>,
    mut out: PyReadwriteArray1<'_, u8>,
) -> PyResult<Vec<usize>> {
    let (stored, is_deflated) = (stored.slices()?, is_deflated.as_slice()?);
    let (crcs, lengths, mut out) = (crcs.as_slice()?, lengths.as_slice()?, out.as_slice_mut()?);
    without_gil(py, move || {
        let mut extractor = Extractor::default();
        let mut extract = |index: usize| {
            let (stored, crc) = (stored[index], crcs[index]);
            match out.split_off_mut(..lengths[index] as usize) {
                Some(out) if is_deflated[index] => {
                    return extractor.inflate(stored, crc as u32, out);
                }
                Some(out) => out.copy_from_slice(stored),
                None => {}
            }
            crc < 0 || zip::is_intact(stored, crc as u32)
        };
        (0..stored.len()).filter(|&index| !extract(index)).collect()
    })
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(list_zip, module)?)?;
    module.add_function(wrap_pyfunction!(order_paths, module)?)?;
    module.add_function(wrap_pyfunction!(search_paths, module)?)?;
    module.add_function(wrap_pyfunction!(extract_members, module)?)
}
