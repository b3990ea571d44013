//! The tokens of endless streams of documents, and requests for packs of them.

use std::collections::BTreeMap;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use numpy::ndarray::Array2;
use numpy::{IntoPyArray, PyArray1, PyArray2, PyReadonlyArray1, PyReadwriteArray1};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use stoker_core::streams::request::{Claim, Request, Tokenized};
use stoker_core::streams::{self, Mark};

use crate::support::without_gil;

type Ints<'py> = PyReadonlyArray1<'py, i64>;
type NewInts<'py> = Bound<'py, PyArray1<i64>>;

fn mismatch() -> PyErr {
    PyValueError::new_err("the arrays do not match the request")
}

/// The streams of one dataset under one shuffle. No holder of the lock ever waits for the GIL.
#[pyclass(frozen)]
#[derive(Default)]
struct Streams {
    state: Mutex<streams::Streams>,
    released: Condvar,
}

impl Streams {
    fn lock(&self) -> MutexGuard<'_, streams::Streams> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[pymethods]
impl Streams {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    /// Returns the bytes of the chunks in memory, and their number.
    fn size(&self) -> (usize, usize) {
        self.lock().size
    }

    /// Drops the least recently used chunks until at most `nbytes` or `count` chunks are left.
    fn shrink(&self, nbytes: usize, count: usize) {
        self.lock().shrink(nbytes, count);
    }

    /// Returns the tokens and the documents before the last known place that is not after `offset`,
    /// or `None` if the stream has never been read.
    fn mark_before(&self, stream: i64, offset: i64) -> Option<(i64, i64)> {
        let mut streams = self.lock();
        let stream = streams.stream(stream);
        let Mark { offset, number } = stream.mark_before(offset);
        stream.is_started().then_some((offset, number))
    }

    /// Remembers the rows of a stream's documents from the number `first` on.
    fn set_rows(&self, stream: i64, first: i64, rows: Ints<'_>) -> PyResult<()> {
        let rows = rows.as_slice()?.to_vec();
        self.lock().stream(stream).known_rows = (first, rows);
        Ok(())
    }

    /// Notes a bad row in a pack, unless the pack has one already.
    fn add_bad_row(&self, stream: i64, pack: i64, row: i64) {
        self.lock()
            .stream(stream)
            .bad_rows
            .entry(pack)
            .or_insert(row);
    }
}

/// A request for packs. Its methods are documented in `stoker_core::streams::request`.
#[pyclass]
struct StreamRequest {
    streams: Py<Streams>,
    request: Request,
}

#[pymethods]
impl StreamRequest {
    #[new]
    fn new(
        streams: Py<Streams>,
        numbers: Ints<'_>,
        packs: Ints<'_>,
        cuts: [i64; 2],
        uses_up: bool,
    ) -> PyResult<Self> {
        let wanted = [numbers.as_slice()?, packs.as_slice()?];
        let request = Request::open(&mut streams.get().lock(), wanted, cuts, uses_up);
        Ok(Self { streams, request })
    }

    /// Returns the claims' streams, targets, marks (two rows) and whether they are far, or `None` if
    /// the request is complete. If no stream is free, it waits up to `seconds` and returns no claim.
    fn claim<'py>(
        &mut self,
        mut out: PyReadwriteArray1<'py, i32>,
        seconds: f64,
    ) -> PyResult<Option<Bound<'py, PyArray2<i64>>>> {
        let (py, out, shared) = (out.py(), out.as_slice_mut()?, self.streams.get());
        let claims = without_gil(py, || {
            let mut streams = shared.lock();
            let claims = self.request.claim(&mut streams, out)?;
            if claims.is_empty() && !self.request.is_complete() {
                drop(
                    shared
                        .released
                        .wait_timeout(streams, Duration::from_secs_f64(seconds)),
                );
            }
            Some(claims)
        })?;
        let row =
            |Claim {
                 stream,
                 target,
                 mark,
                 is_far,
             }| { [stream, target, mark.offset, mark.number, i64::from(is_far)] };
        let rows: Vec<_> = claims.ok_or_else(mismatch)?.into_iter().map(row).collect();
        let columns = Array2::from(rows).t().as_standard_layout().into_owned();
        Ok((!self.request.is_complete()).then(|| columns.into_pyarray(py)))
    }

    fn plan(
        &mut self,
        offsets: Ints<'_>,
        numbers: Ints<'_>,
        limits: [i64; 3],
    ) -> PyResult<Vec<i64>> {
        let marks = offsets.as_slice()?.iter().zip(numbers.as_slice()?);
        let marks = marks.map(|(&offset, &number)| Mark { offset, number });
        let counts = self
            .request
            .plan(&mut self.streams.get().lock(), marks, limits);
        counts.ok_or_else(mismatch)
    }

    /// Returns the rows to tokenise, which are empty if any claim needs `set_rows`, and those claims.
    fn rows<'py>(&self, py: Python<'py>) -> (NewInts<'py>, Vec<usize>) {
        let rows = self.request.rows(&mut self.streams.get().lock());
        match rows {
            Ok(rows) => (rows.into_pyarray(py), Vec::new()),
            Err(missing) => (Vec::new().into_pyarray(py), missing),
        }
    }

    fn add(
        &mut self,
        documents: [Ints<'_>; 4],
        fields: Vec<PyReadonlyArray1<'_, i32>>,
        mut out: PyReadwriteArray1<'_, i32>,
    ) -> PyResult<()> {
        let [rows, starts, lengths, sizes] = documents.each_ref().map(|array| array.as_slice());
        let fields: Result<Vec<_>, _> = fields.iter().map(|field| field.as_slice()).collect();
        let (rows, starts, lengths, sizes, fields) = (rows?, starts?, lengths?, sizes?, &fields?);
        let new = Tokenized {
            rows,
            starts,
            lengths,
            sizes,
            fields,
        };
        let (py, out, shared) = (out.py(), out.as_slice_mut()?, self.streams.get());
        let add = || {
            let result = self.request.add(&mut shared.lock(), &new, out);
            shared.released.notify_all();
            result
        };
        without_gil(py, add)?.ok_or_else(mismatch)
    }

    /// Releases the claims. Returns the pieces, and the bad packs' rows by index.
    fn close<'py>(&mut self, py: Python<'py>) -> ([NewInts<'py>; 6], BTreeMap<usize, i64>) {
        let shared = self.streams.get();
        self.request.close(&mut shared.lock());
        shared.released.notify_all();
        let pieces = self.request.pieces().map(|column| column.into_pyarray(py));
        (pieces, self.request.bad_rows.clone())
    }
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Streams>()?;
    module.add_class::<StreamRequest>()
}
