//! The shuffle of packs within a window, and the layout of packs from any number of epochs.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use numpy::PyArray1;
use pyo3::exceptions::{PyIndexError, PyValueError};
use pyo3::prelude::*;
use stoker_core::gather::distinct::Distinct;
use stoker_core::order::permute;
use stoker_core::pack::place_pieces;
use stoker_core::pack_windows::epoch::{Concatenated, Groups, parts_in};
use stoker_core::pack_windows::{self, overlapping};

use crate::gather::{Held, NewInts, sized};
use crate::support::without_gil;

type Ints = Held<i64>;

/// Cuts range `i` out of `windows[numbers[i]]`. Returns the number of entries in each range, and for
/// each of those where the range starts in it, how much it has there, and its values.
#[pyfunction]
fn cut_windows<'py>(
    py: Python<'py>,
    windows: HashMap<i64, Ints>,
    width: usize,
    numbers: Ints,
    starts: Ints,
    stops: Ints,
) -> PyResult<[NewInts<'py>; 2]> {
    let (mut counts, mut pieces) = (Vec::new(), Vec::new());
    for (number, (&start, &stop)) in numbers.iter().zip(starts.iter().zip(stops.iter())) {
        let window = windows.get(number).filter(|_| width > 0);
        let window = window.ok_or_else(|| PyValueError::new_err("a window is missing"))?;
        let entries = overlapping(window, width, start, stop).map(|(start, size, values)| {
            pieces.extend([start, size].iter().chain(values));
        });
        counts.push(entries.count() as i64);
    }
    Ok([counts, pieces].map(|values| PyArray1::from_vec(py, values)))
}

/// Returns the window, from `offset` on, whose entries are the rows and their lengths, permuted.
#[pyfunction]
fn shuffled_window(
    py: Python<'_>,
    rows: Ints,
    sizes: Ints,
    lengths: Ints,
    mut offset: i64,
    key: u64,
) -> PyResult<NewInts<'_>> {
    let window = sized(py, rows.len(), || {
        let (count, mut window) = (rows.len() as u64, Vec::with_capacity(3 * rows.len() + 3));
        for index in (0..count).map(|index| permute(index, count, key) as usize) {
            window.extend([offset, rows[index], lengths[index]]);
            offset += sizes[index];
        }
        window.extend([offset, 0, 0]);
        window
    })?;
    Ok(PyArray1::from_vec(py, window))
}

#[pyfunction]
fn remix_packs<'py>(
    py: Python<'py>,
    sizes: Ints,
    counts: Ints,
    length: i64,
    key: u64,
) -> PyResult<[NewInts<'py>; 2]> {
    let (order, counts) = without_gil(py, || pack_windows::remix(&sizes, &counts, length, key))?
        .ok_or_else(|| PyValueError::new_err("the pieces do not make up these packs"))?;
    Ok([order, counts].map(|values| PyArray1::from_vec(py, values)))
}

/// A window, and the lock that a thread holds while it makes it.
type Window = Arc<(OnceLock<Ints>, Mutex<()>)>;

/// The most recently made windows of an epoch. `make` is a Python function of a window's number.
struct Windows {
    make: Py<PyAny>,
    capacity: usize,
    kept: Mutex<(HashMap<usize, Window>, VecDeque<usize>)>,
}

impl Windows {
    fn new((make, capacity): (Py<PyAny>, usize)) -> Self {
        let kept = Mutex::default();
        Self {
            make,
            capacity,
            kept,
        }
    }

    /// Returns a window. If several threads need one that is missing, only one of them makes it.
    fn get(&self, number: usize) -> PyResult<Window> {
        let mut kept = self.kept.lock().unwrap_or_else(PoisonError::into_inner);
        let (windows, numbers) = &mut *kept;
        let window = windows.entry(number).or_insert_with(|| {
            numbers.push_back(number);
            Window::default()
        });
        let window = window.clone();
        let is_full = numbers.len() > self.capacity;
        let oldest = is_full.then(|| windows.remove(&numbers.pop_front()?));
        drop((kept, oldest));
        if window.0.get().is_none() {
            Python::attach(|py| {
                let _making = pyo3::sync::MutexExt::lock_py_attached(&window.1, py);
                if window.0.get().is_none() {
                    let _ = window.0.set(self.make.call1(py, (number,))?.extract(py)?);
                }
                PyResult::Ok(())
            })?;
        }
        Ok(window)
    }
}

enum Kind {
    /// The windows begin at `offsets`, and their entries have a row and its length.
    Concatenated(Concatenated<Ints>, Ints, Windows),
    /// The entries have a row, a start, a size and a length. The number is the packs in a window.
    Fitted(Groups<Ints>, i64, Windows),
    /// Where each file starts in the joined files, where its tokens end, and its row for pack 0.
    Files([Ints; 3]),
}

/// Finds the pieces of the pack at any position of one epoch.
#[pyclass(frozen)]
struct PackOrder {
    kind: Kind,
    packs: i64,
    length: i64,
    stride: i64,
}

#[pymethods]
impl PackOrder {
    #[staticmethod]
    fn of_samples(
        sizes: [i64; 3],
        offsets: Ints,
        first_packs: Ints,
        key: u64,
        windows: (Py<PyAny>, usize),
    ) -> Self {
        let order = Concatenated::Samples { first_packs, key };
        let kind = Kind::Concatenated(order, offsets, Windows::new(windows));
        Self::new(sizes, kind)
    }

    #[staticmethod]
    fn of_lanes(
        sizes: [i64; 3],
        offsets: Ints,
        lanes: (i64, Ints, Ints, Ints, i64),
        key: u64,
        windows: (Py<PyAny>, usize),
    ) -> Self {
        let (size, places, first_packs, long_before, span) = lanes;
        let order = Concatenated::Lanes {
            full_turns: sizes[0] / places.len().max(1) as i64,
            groups: Groups { size, places },
            first_packs,
            long_before,
            span,
            key,
        };
        let kind = Kind::Concatenated(order, offsets, Windows::new(windows));
        Self::new(sizes, kind)
    }

    #[staticmethod]
    fn of_fitted(sizes: [i64; 3], lanes: (i64, Ints, i64), windows: (Py<PyAny>, usize)) -> Self {
        let (size, places, span) = lanes;
        let kind = Kind::Fitted(Groups { size, places }, span, Windows::new(windows));
        Self::new(sizes, kind)
    }

    #[staticmethod]
    fn of_files(sizes: [i64; 3], files: [Ints; 3]) -> Self {
        Self::new(sizes, Kind::Files(files))
    }
}

/// The pieces of some packs: the rows, starts, sizes and lengths of a `Layout`.
#[derive(Default)]
struct Pieces {
    arrays: [Vec<i64>; 4],
    /// The windows that have been used, by the number of their order and their own.
    numbers: Distinct,
    windows: Vec<Window>,
}

impl Pieces {
    fn push(arrays: &mut [Vec<i64>; 4], piece: [i64; 4]) {
        (arrays.iter_mut().zip(piece)).for_each(|(array, value)| array.push(value));
    }

    /// Adds the entries of a window that overlap `start..stop`.
    fn cut(
        &mut self,
        windows: &Windows,
        key: (usize, usize),
        width: usize,
        [start, stop]: [i64; 2],
    ) -> PyResult<()> {
        let place = self.numbers.number(key);
        if place == self.windows.len() {
            self.windows.push(windows.get(key.1)?);
        }
        let window = self.windows[place].0.get().ok_or_else(outside)?;
        for (start, size, values) in overlapping(window, width, start, stop) {
            let piece = match *values {
                [row, length] => [row, start, size, length],
                _ => [values[0], values[1], values[2], values[3]],
            };
            Self::push(&mut self.arrays, piece);
        }
        Ok(())
    }
}

fn outside() -> PyErr {
    PyIndexError::new_err("a pack is out of range")
}

impl PackOrder {
    fn new([packs, length, stride]: [i64; 3], kind: Kind) -> Self {
        Self {
            kind,
            packs,
            length,
            stride,
        }
    }

    /// Adds the pieces of the pack at a position. `number` tells this order from the request's others.
    fn add(&self, position: i64, number: usize, pieces: &mut Pieces) -> PyResult<()> {
        if !(0..self.packs).contains(&position) {
            return Err(outside());
        }
        let range = |pack: i64| [pack * self.stride, pack * self.stride + self.length];
        match &self.kind {
            Kind::Concatenated(order, offsets, windows) => {
                let [start, stop] = range(order.pack(position).ok_or_else(outside)?);
                for window in parts_in(offsets, start, stop) {
                    pieces.cut(windows, (number, window), 3, [start, stop])?;
                }
            }
            Kind::Fitted(groups, span, windows) => {
                let (window, pack) = groups.fitted_pack(position, *span);
                pieces.cut(windows, (number, window as usize), 5, range(pack))?;
            }
            Kind::Files([offsets, ends, rows]) => {
                let [start, stop] = range(position);
                for file in parts_in(offsets, start, stop) {
                    let first = start.max(offsets[file]);
                    let [size, length] = [offsets[file + 1], ends[file]].map(|end| end.min(stop));
                    let piece = [rows[file] + position, 0, size - first, length - first];
                    Pieces::push(&mut pieces.arrays, piece);
                }
            }
        }
        Ok(())
    }
}

/// Returns the arrays of the `Layout` that has position `positions[i]` of `orders[which[i]]` in
/// `slots[i]`. The orders must have packs of one length.
#[pyfunction]
fn lay_out_packs<'py>(
    py: Python<'py>,
    orders: Vec<Option<Py<PackOrder>>>,
    which: Option<Ints>,
    positions: Ints,
    slots: Ints,
) -> PyResult<[NewInts<'py>; 7]> {
    let lay_out = || {
        let (mut pieces, mut counts, mut length) = (Pieces::default(), Vec::new(), 0);
        for (index, &position) in positions.iter().enumerate() {
            let number = which.as_ref().map_or(0, |which| which[index] as usize);
            let order = orders[number].as_ref().ok_or_else(outside)?.get();
            let before = pieces.arrays[0].len();
            order.add(position, number, &mut pieces)?;
            counts.push((pieces.arrays[0].len() - before) as i64);
            length = order.length;
        }
        let [rows, starts, sizes, lengths] = pieces.arrays;
        let placed = place_pieces(&slots, &counts, &sizes, length);
        let [packs, segments, targets] = placed.ok_or_else(outside)?;
        PyResult::Ok([packs, segments, targets, sizes, rows, starts, lengths])
    };
    let arrays = sized(py, 4 * positions.len(), lay_out)??;
    Ok(arrays.map(|values| PyArray1::from_vec(py, values)))
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<PackOrder>()?;
    module.add_function(wrap_pyfunction!(cut_windows, module)?)?;
    module.add_function(wrap_pyfunction!(lay_out_packs, module)?)?;
    module.add_function(wrap_pyfunction!(shuffled_window, module)?)?;
    module.add_function(wrap_pyfunction!(remix_packs, module)?)
}
