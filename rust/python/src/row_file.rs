//! Writes and reads files of decoded rows.

use std::path::PathBuf;

use numpy::{IntoPyArray, PyArray1, PyReadonlyArray1, PyReadwriteArray1};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use stoker_core::matches::MatchIndex;
use stoker_core::row_file::{self, Buffer, Original, Piece, Records, RowFile};

use crate::support::without_gil;

type Bytes<'py> = PyReadonlyArray1<'py, u8>;
type Ints<'py> = PyReadonlyArray1<'py, i64>;
type Array<'py, T> = Bound<'py, PyArray1<T>>;

fn invalid() -> PyErr {
    PyValueError::new_err("the rows do not match their buffers")
}

/// Encodes the records of the named file. They may refer to `original`, which is the bytes at
/// `offset` in the file that the rows were decoded from.
#[pyclass]
struct RowEncoder {
    seed: u64,
    original: Py<PyArray1<u8>>,
    offset: usize,
    index: MatchIndex,
    rows: usize,
}

#[pymethods]
impl RowEncoder {
    #[new]
    fn new(py: Python<'_>, name: &str, original: Bytes<'_>, offset: usize) -> PyResult<Self> {
        let data = original.as_slice()?;
        Ok(Self {
            seed: row_file::seed_of(name),
            index: without_gil(py, || MatchIndex::new(data))?,
            original: Bound::clone(&original).unbind(),
            offset,
            rows: 0,
        })
    }

    /// Returns the records of the next `count` rows, and the end of each record.
    fn encode<'py>(
        &mut self,
        py: Python<'py>,
        buffers: Vec<(Option<Bytes<'_>>, Ints<'_>, usize)>,
        count: usize,
    ) -> PyResult<(Array<'py, u8>, Array<'py, i64>)> {
        let mut views = Vec::new();
        for (data, bounds, width) in &buffers {
            views.push(Buffer {
                data: data.as_ref().map(|data| data.as_slice()).transpose()?,
                bounds: bounds.as_slice()?,
                width: *width,
            });
        }
        let original: Bytes<'_> = self.original.bind(py).extract()?;
        let original = Original {
            data: original.as_slice()?,
            offset: self.offset,
            index: &self.index,
        };
        let stored: usize = views
            .iter()
            .filter_map(|view| view.data)
            .map(<[u8]>::len)
            .sum();
        let mut out = Vec::with_capacity(stored + count * (3 * views.len() + 8));
        let (rows, seed) = (self.rows..self.rows + count, self.seed);
        let ends = without_gil(py, || {
            row_file::encode(&views, rows, seed, &original, &mut out)
        })?;
        self.rows += count;
        Ok((
            out.into_pyarray(py),
            ends.ok_or_else(invalid)?.into_pyarray(py),
        ))
    }
}

/// Reads and verifies row `rows[i]` of file `files[which[i]]`, which is a name and a row count.
#[pyclass(frozen)]
struct RowRecords {
    records: Option<Records>,
    /// The places in `files` of those that are missing or damaged.
    #[pyo3(get)]
    failed: Vec<usize>,
    /// The bytes of each buffer. It is 0 for a mask that has no nulls.
    #[pyo3(get)]
    sizes: Vec<usize>,
    /// For each range that must be read from an original: the request, the offset and the length.
    references: Vec<i64>,
}

#[pymethods]
impl RowRecords {
    #[new]
    fn new(
        py: Python<'_>,
        folder: PathBuf,
        files: Vec<(String, usize)>,
        which: Ints<'_>,
        rows: Ints<'_>,
        buffers: usize,
    ) -> PyResult<Self> {
        let files: Vec<_> = (files.iter())
            .map(|(name, rows)| RowFile { name, rows: *rows })
            .collect();
        let pairs = which.as_slice()?.iter().zip(rows.as_slice()?);
        let requests: Option<Vec<_>> = pairs
            .map(|(&file, &row)| (file as usize, row as usize))
            .map(|(file, row)| (row < files.get(file)?.rows).then_some((file, row)))
            .collect();
        let requests = requests.ok_or_else(invalid)?;
        let read = || {
            let (mut sizes, mut references) = (vec![(0usize, false); buffers], Vec::new());
            let (records, failed) = match Records::read(&folder, &files, &requests) {
                Ok(records) => (Some(records), Vec::new()),
                Err(failed) => (None, failed),
            };
            if let Some(records) = &records {
                records.for_each_piece(buffers, |request, buffer, piece| {
                    let (size, is_needed) = &mut sizes[buffer];
                    *is_needed |= !matches!(piece, Piece::Ones(_));
                    *size = size.checked_add(match piece {
                        Piece::Stored(data) => data.len(),
                        Piece::Ones(length) => length,
                        Piece::Reference { offset, length } => {
                            references.extend([request, offset, length].map(|n| n as i64));
                            length
                        }
                    })?;
                    Some(())
                })?;
            }
            let sizes = sizes
                .iter()
                .map(|&(size, is_needed)| size * usize::from(is_needed));
            Some(Self {
                records,
                failed,
                sizes: sizes.collect(),
                references,
            })
        };
        without_gil(py, read)?.ok_or_else(invalid)
    }

    fn references<'py>(&self, py: Python<'py>) -> Array<'py, i64> {
        PyArray1::from_slice(py, &self.references)
    }

    /// Fills the buffers, which have `sizes` bytes. `referenced` holds the bytes of `references`.
    fn unpack(
        &self,
        py: Python<'_>,
        referenced: Bytes<'_>,
        mut buffers: Vec<PyReadwriteArray1<'_, u8>>,
    ) -> PyResult<()> {
        let mut referenced = referenced.as_slice()?;
        let buffers = buffers.iter_mut().map(|buffer| buffer.as_slice_mut());
        let mut buffers = buffers.collect::<Result<Vec<_>, _>>()?;
        let unpack = || {
            let records = self.records.as_ref()?;
            records.for_each_piece(self.sizes.len(), |_, buffer, piece| {
                let out = buffers.get_mut(buffer)?;
                let data = match piece {
                    Piece::Ones(_) if out.is_empty() => return Some(()),
                    Piece::Ones(length) => {
                        return out.split_off_mut(..length).map(|out| out.fill(1));
                    }
                    Piece::Stored(data) => data,
                    Piece::Reference { length, .. } => referenced.split_off(..length)?,
                };
                out.split_off_mut(..data.len())?.copy_from_slice(data);
                Some(())
            })?;
            buffers.iter().all(|rest| rest.is_empty()).then_some(())
        };
        without_gil(py, unpack)?.ok_or_else(invalid)
    }
}

/// Returns the length of the longest value in a Parquet page of PLAIN byte arrays.
#[pyfunction]
fn longest_plain_value(page: Bytes<'_>) -> PyResult<usize> {
    Ok(stoker_core::parquet::longest_plain_value(page.as_slice()?))
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<RowEncoder>()?;
    module.add_class::<RowRecords>()?;
    module.add_function(wrap_pyfunction!(longest_plain_value, module)?)
}
