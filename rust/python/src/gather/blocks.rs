//! Blocks of rows in memory, and the table in which a source finds them without the GIL.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64};
use std::sync::{Arc, Mutex, Weak};

use numpy::PyArray1;
use pyo3::exceptions::PyIndexError;
use pyo3::prelude::*;
use stoker_core::checks::signature;
use stoker_core::gather::lists;

use super::Held;

/// The number of blocks that this process has looked up. It orders their uses.
pub static LOOKUPS: AtomicU64 = AtomicU64::new(0);

/// Where one field's lists of numbers lie. `stoker.formats.resident` documents the forms.
#[derive(FromPyObject)]
pub enum Lists {
    Offsets(Held<u8>, Held<u8>, usize),
    Megatron(Held<u8>, Held<u8>, [i64; 5]),
    Stream(Held<u8>, [i64; 5]),
}

impl Lists {
    pub fn items(&self) -> &Held<u8> {
        let (Self::Offsets(items, ..) | Self::Megatron(items, ..) | Self::Stream(items, _)) = self;
        items
    }

    /// Returns a row's first item and its number of items.
    pub fn span(&self, row: i64) -> Option<(i64, i64)> {
        match self {
            Self::Offsets(_, offsets, width) => lists::in_offsets(offsets, *width, row),
            Self::Megatron(_, index, sizes) => lists::in_megatron(index, *sizes, row),
            Self::Stream(_, sizes) => lists::in_stream(*sizes, row),
        }
    }
}

/// Consecutive rows: the first one's number in the block, their chunks, and each field's lists.
#[derive(FromPyObject)]
pub struct Part(pub i64, pub Py<PyAny>, pub Vec<Lists>);

pub struct Loaded {
    pub parts: Vec<Part>,
    pub error: Option<String>,
    /// The files that the parts are maps of.
    paths: Vec<Vec<u8>>,
    /// The `current_signature` at which Python last found the files unchanged.
    pub signature: AtomicI64,
    /// `LOOKUPS` at the last use, and whether that was part of a sequential pass.
    pub last_use: AtomicU64,
    pub sequential: AtomicBool,
}

impl Loaded {
    pub fn is_mapped(&self) -> bool {
        !self.paths.is_empty()
    }

    /// Returns a hash of the files' signatures, or `None` if one is missing.
    pub fn current_signature(&self) -> Option<i64> {
        self.paths.iter().try_fold(0_i64, |hash, path| {
            let metadata = std::fs::metadata(OsStr::from_bytes(path)).ok()?;
            Some(hash.rotate_left(1) ^ signature(&metadata))
        })
    }

    /// Identifies the files. Blocks of the same files are checked only once in a request.
    pub fn first_path(&self) -> Option<&[u8]> {
        self.paths.first().map(Vec::as_slice)
    }
}

#[pyclass(frozen)]
pub struct Block(pub Arc<Loaded>);

#[pymethods]
impl Block {
    #[new]
    #[pyo3(signature = (parts, paths=Vec::new(), error=None))]
    fn new(parts: Vec<Part>, paths: Vec<Vec<u8>>, error: Option<String>) -> Self {
        let loaded = Loaded {
            parts,
            error,
            paths,
            signature: AtomicI64::new(0),
            last_use: AtomicU64::new(0),
            sequential: AtomicBool::new(false),
        };
        let signature = loaded.current_signature();
        loaded.signature.store(signature.unwrap_or(0), Relaxed);
        Self(Arc::new(loaded))
    }

    #[getter]
    fn last_use(&self) -> (u64, bool) {
        let block = &self.0;
        (block.last_use.load(Relaxed), block.sequential.load(Relaxed))
    }
}

#[derive(Default)]
pub struct Slot {
    /// The table does not keep a block alive, so evicting it from its cache also removes it here.
    pub block: Mutex<Weak<Loaded>>,
    /// The rows that have been read from the block, and the table's `rows_read` at its last use.
    pub served: AtomicI64,
    pub last_used: AtomicI64,
}

/// The blocks of some fields of a source. `starts` has each one's first row, and then the end.
#[pyclass(frozen)]
pub struct BlockTable {
    pub starts: Held<i64>,
    pub slots: Vec<Slot>,
    pub rows_read: AtomicI64,
}

impl BlockTable {
    fn slot(&self, number: usize) -> PyResult<&Slot> {
        let slot = self.slots.get(number);
        slot.ok_or_else(|| PyIndexError::new_err("there is no such block"))
    }
}

#[pymethods]
impl BlockTable {
    #[new]
    fn new(starts: Held<i64>) -> Self {
        Self {
            slots: (1..starts.len()).map(|_| Slot::default()).collect(),
            starts,
            rows_read: AtomicI64::new(0),
        }
    }

    /// Returns how many rows each block has served, and how many the others have served since.
    fn uses<'py>(
        &self,
        py: Python<'py>,
        numbers: Held<i64>,
    ) -> PyResult<[Bound<'py, PyArray1<i64>>; 2]> {
        let (mut served, mut idle, now) = (Vec::new(), Vec::new(), self.rows_read.load(Relaxed));
        for &number in numbers.iter() {
            let slot = self.slot(number as usize)?;
            served.push(slot.served.load(Relaxed));
            idle.push(now - slot.last_used.load(Relaxed));
        }
        Ok([served, idle].map(|values| PyArray1::from_vec(py, values)))
    }

    /// Marks a block as used now, and sets the number of rows that it has served.
    fn set_use(&self, number: usize, served: i64) -> PyResult<()> {
        let slot = self.slot(number)?;
        slot.served.store(served, Relaxed);
        slot.last_used.store(self.rows_read.load(Relaxed), Relaxed);
        Ok(())
    }
}

/// Counts one more lookup, and returns the count.
#[pyfunction]
pub fn count_lookup() -> u64 {
    LOOKUPS.fetch_add(1, Relaxed) + 1
}
