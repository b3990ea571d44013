//! Finds rows in the blocks of any number of sources. Python is called only to load a block.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use numpy::PyArray1;
use pyo3::exceptions::PyIndexError;
use pyo3::prelude::*;
use stoker_core::gather::distinct::Distinct;
use stoker_core::pack_windows::epoch::part_of;

use super::blocks::{Block, BlockTable, LOOKUPS, Loaded, Part};
use super::{Held, NewInts, sized};

/// Touching the map of a truncated file kills the process, so a request checks its files for
/// changes. That costs more than reading a row, so if there are more than this, they take turns.
const MAX_CHECKS: usize = 32;
static CHECK_TURN: AtomicUsize = AtomicUsize::new(0);

/// The rows that a request takes from one table.
#[derive(Clone, Default)]
struct Share {
    count: i64,
    first_row: i64,
    last_row: i64,
    descends: bool,
    /// The number of its blocks in the request, the first of them, and the last.
    blocks: [usize; 3],
}

impl Share {
    /// Whether the rows look like part of a sequential pass.
    fn is_sequential(&self) -> bool {
        let [count, first, last] = self.blocks;
        !self.descends && self.first_row < self.last_row && last - first < count
    }
}

/// The blocks of a request's rows.
struct Request<'a> {
    tables: Vec<&'a BlockTable>,
    shares: Vec<Share>,
    /// The table and the number of each distinct block.
    keys: Vec<(usize, usize)>,
    blocks: Vec<Option<Arc<Loaded>>>,
    counts: Vec<i64>,
    /// For each row: the place of its block in `keys`, and its number in that block.
    rows: Vec<(usize, i64)>,
}

impl<'a> Request<'a> {
    fn new(tables: Vec<&'a BlockTable>, sources: Option<&[i64]>, rows: &[i64]) -> Option<Self> {
        let (mut shares, mut counts) = (vec![Share::default(); tables.len()], Vec::new());
        let (mut distinct, mut located) = (Distinct::default(), Vec::with_capacity(rows.len()));
        for (index, &row) in rows.iter().enumerate() {
            let source = sources.map_or(Some(&0), |sources| sources.get(index));
            let source = *source? as usize;
            let (table, share) = (tables.get(source)?, &mut shares[source]);
            let number = part_of(&table.starts, row).filter(|&n| n < table.slots.len())?;
            if share.count == 0 {
                (share.first_row, share.last_row, share.blocks[1]) = (row, row, number);
            }
            share.descends |= row < share.last_row;
            (share.count, share.last_row, share.blocks[2]) = (share.count + 1, row, number);
            let place = distinct.number((source, number));
            if place == counts.len() {
                counts.push(0);
                share.blocks[0] += 1;
            }
            counts[place] += 1;
            located.push((place, row - table.starts[number]));
        }
        let block = |&(table, number): &(usize, usize)| {
            tables[table].slots[number].block.lock().ok()?.upgrade()
        };
        Some(Self {
            blocks: distinct.keys.iter().map(block).collect(),
            keys: distinct.keys,
            rows: located,
            tables,
            shares,
            counts,
        })
    }

    /// Returns the mapped blocks whose files may have changed, with the files' signatures.
    fn suspects(&self) -> HashMap<usize, Option<i64>> {
        let blocks = self.blocks.iter().enumerate();
        let blocks = blocks.filter_map(|(place, block)| Some((place, block.as_deref()?)));
        let mut by_file: HashMap<_, Vec<_>> = HashMap::new();
        for (place, block) in blocks.filter(|(_, block)| block.is_mapped()) {
            let file = by_file.entry(block.first_path()).or_default();
            file.push((place, block));
        }
        let (step, turn) = (
            by_file.len() / MAX_CHECKS + 1,
            CHECK_TURN.fetch_add(1, Relaxed),
        );
        let mut suspects = HashMap::new();
        for blocks in by_file.values().skip(turn % step).step_by(step) {
            let current = blocks[0].1.current_signature();
            let differs = |block: &Loaded| current != Some(block.signature.load(Relaxed));
            let changed = blocks.iter().filter(|(_, block)| differs(block));
            suspects.extend(changed.map(|&(place, _)| (place, current)));
        }
        suspects
    }

    /// Has Python load or check the blocks that need it. Returns false if Python declines.
    fn load(&mut self, load: &Py<PyAny>) -> PyResult<bool> {
        let suspects = self.suspects();
        let needs_load = |place: &usize| {
            self.blocks[*place].is_none() || (!suspects.is_empty() && suspects.contains_key(place))
        };
        let places: Vec<_> = (0..self.keys.len()).filter(needs_load).collect();
        if places.is_empty() {
            return Ok(true);
        }
        self.mark_used();
        let missing = places.iter().map(|&place| {
            let (table, number) = self.keys[place];
            let share = &self.shares[table];
            (table, number, share.is_sequential(), share.count)
        });
        let missing: Vec<_> = missing.collect();
        Python::attach(|py| {
            let loaded: Option<Vec<Py<Block>>> = load.call1(py, (missing,))?.extract(py)?;
            for (&place, block) in places.iter().zip(loaded.iter().flatten()) {
                let (block, (table, number)) = (block.get().0.clone(), self.keys[place]);
                if let Some(&Some(signature)) = suspects.get(&place) {
                    block.signature.store(signature, Relaxed);
                }
                if let Ok(mut slot) = self.tables[table].slots[number].block.lock() {
                    *slot = Arc::downgrade(&block);
                }
                self.blocks[place] = Some(block);
            }
            Ok(loaded.is_some())
        })
    }

    fn mark_used(&self) {
        let now = LOOKUPS.load(Relaxed);
        for (block, &(table, _)) in self.blocks.iter().zip(&self.keys) {
            if let Some(block) = block {
                block.last_use.store(now, Relaxed);
                (block.sequential).store(self.shares[table].is_sequential(), Relaxed);
            }
        }
    }

    fn count_rows(&self) {
        LOOKUPS.fetch_add(self.keys.len() as u64, Relaxed);
        for (table, share) in self.tables.iter().zip(&self.shares) {
            if share.count > 0 {
                table.rows_read.fetch_add(share.count, Relaxed);
            }
        }
        for (&(table, number), &count) in self.keys.iter().zip(&self.counts) {
            let (table, slot) = (self.tables[table], &self.tables[table].slots[number]);
            slot.served.fetch_add(count, Relaxed);
            slot.last_used.store(table.rows_read.load(Relaxed), Relaxed);
        }
    }
}

/// Row `i` is row `rows[i]` of part `which[i]`. If its block has no parts, `which[i]` is -1.
#[derive(Default)]
struct Found {
    blocks: Vec<Arc<Loaded>>,
    /// The block and the number of each distinct part.
    parts: Distinct,
    which: Vec<i64>,
    rows: Vec<i64>,
    /// The rows in blocks without parts, and those in damaged blocks with the reason.
    absent: Vec<i64>,
    errors: Vec<(usize, String)>,
}

impl Found {
    fn new(
        tables: &[Py<BlockTable>],
        sources: Option<&[i64]>,
        rows: &[i64],
        load: &Py<PyAny>,
    ) -> PyResult<Option<Self>> {
        let request = Request::new(tables.iter().map(Py::get).collect(), sources, rows);
        let mut request = request.ok_or_else(|| PyIndexError::new_err("a row is out of range"))?;
        if !request.load(load)? {
            return Ok(None);
        }
        request.mark_used();
        request.count_rows();
        let mut found = Self {
            blocks: request.blocks.into_iter().flatten().collect(),
            ..Self::default()
        };
        for (index, (place, mut row)) in request.rows.into_iter().enumerate() {
            let block = &found.blocks[place];
            if let Some(reason) = &block.error {
                found.errors.push((index, reason.clone()));
                row = 0;
            }
            let (which, row) = match block.parts.partition_point(|part| part.0 <= row) {
                0 => {
                    found.absent.push(index as i64);
                    (-1, 0)
                }
                after => (
                    found.parts.number((place, after - 1)) as i64,
                    row - block.parts[after - 1].0,
                ),
            };
            found.which.push(which);
            found.rows.push(row);
        }
        Ok(Some(found))
    }

    fn part(&self, number: usize) -> &Part {
        let (block, part) = self.parts.keys[number];
        &self.blocks[block].parts[part]
    }

    fn each_part(&self) -> impl ExactSizeIterator<Item = &Part> {
        (0..self.parts.keys.len()).map(|number| self.part(number))
    }

    /// Returns the first item and the length of each row's list in a field.
    fn spans(&self, field: usize) -> Option<(Vec<i64>, Vec<i64>)> {
        let span = |(&which, &row): (&i64, &i64)| match which {
            -1 => Some((0, 0)),
            _ => self.part(which as usize).2.get(field)?.span(row),
        };
        self.which.iter().zip(&self.rows).map(span).collect()
    }
}

type FoundRows<'py> = (Vec<Py<PyAny>>, [NewInts<'py>; 3], Vec<(usize, String)>);

/// Finds row `rows[i]` of `tables[sources[i]]`. Returns the parts' chunks, the arrays `which`, `rows`
/// and `absent` of `Found`, and its errors. The result is `None` if `load` returns that.
#[pyfunction]
pub fn find_rows<'py>(
    py: Python<'py>,
    tables: Vec<Py<BlockTable>>,
    sources: Option<Held<i64>>,
    rows: Held<i64>,
    load: Py<PyAny>,
) -> PyResult<Option<FoundRows<'py>>> {
    let find = || Found::new(&tables, sources.as_deref(), &rows, &load);
    Ok(sized(py, rows.len(), find)??.map(|found| {
        let chunks = found.each_part().map(|part| part.1.clone_ref(py)).collect();
        let arrays = [found.which, found.rows, found.absent];
        let arrays = arrays.map(|values| PyArray1::from_vec(py, values));
        (chunks, arrays, found.errors)
    }))
}

type FoundLists<'py> = (Vec<Py<PyArray1<u8>>>, NewInts<'py>, NewInts<'py>);

/// Like `find_rows`, but returns each field's buffers, starts and lengths, then `which` and
/// `absent`. The result is also `None` unless all the rows in memory are sound lists of numbers.
#[pyfunction]
pub fn find_lists<'py>(
    py: Python<'py>,
    tables: Vec<Py<BlockTable>>,
    sources: Option<Held<i64>>,
    rows: Held<i64>,
    load: Py<PyAny>,
    fields: usize,
) -> PyResult<Option<(Vec<FoundLists<'py>>, NewInts<'py>, NewInts<'py>)>> {
    let find = || {
        let found = Found::new(&tables, sources.as_deref(), &rows, &load)?;
        PyResult::Ok(found.and_then(|found| {
            let spans: Option<Vec<_>> = (0..fields).map(|field| found.spans(field)).collect();
            Some((spans?, found))
        }))
    };
    let array = |values| PyArray1::from_vec(py, values);
    Ok(sized(py, rows.len(), find)??.map(|(spans, found)| {
        let lists = spans.into_iter().enumerate().map(|(field, spans)| {
            let buffer = |part: &Part| part.2[field].items().array.clone_ref(py);
            let buffers = found.each_part().map(buffer).collect();
            (buffers, array(spans.0), array(spans.1))
        });
        (lists.collect(), array(found.which), array(found.absent))
    }))
}
