//! The values of one key over a batch of records.

use crate::wire::{self, Value};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Bytes,
    Float32,
    Float64,
    Int32,
    Int64,
}

pub const KINDS: [Kind; 5] = [
    Kind::Bytes,
    Kind::Float32,
    Kind::Float64,
    Kind::Int32,
    Kind::Int64,
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    Malformed,
    /// The key holds values of this kind, which is not the column's.
    Holds(Kind),
}

/// The count of a record that lacks the key.
pub const MISSING: i64 = -1;

/// How many values each record has. Until two records differ, that is one number.
#[derive(Debug, Default)]
pub struct Counts {
    same: i64,
    len: usize,
    each: Vec<i64>,
}

impl Counts {
    #[inline(always)]
    fn push(&mut self, count: i64) {
        if count != self.same || !self.each.is_empty() {
            self.push_other(count);
        }
        self.len += 1;
    }

    fn push_other(&mut self, count: i64) {
        if self.len == 0 {
            self.same = count;
        } else {
            self.each.resize(self.len, self.same);
            self.each.push(count);
        }
    }

    fn pop(&mut self) -> i64 {
        self.len -= 1;
        self.each.pop().unwrap_or(self.same)
    }

    /// The count that all records share, or else each one's.
    pub fn into_same(self) -> Result<i64, Vec<i64>> {
        match self.each.is_empty() {
            true => Ok(self.same),
            false => Err(self.each),
        }
    }
}

/// Only the vector of the column's kind is filled. Byte strings stay where they are: `ints` has
/// the offset of each in the batch's buffer, and `lengths` its length.
#[derive(Debug, Default)]
pub struct Column {
    /// `None` takes on the kind of the first list.
    pub kind: Option<Kind>,
    pub ints: Vec<i64>,
    pub lengths: Vec<i64>,
    pub floats: Vec<f32>,
    pub doubles: Vec<f64>,
    pub counts: Counts,
    /// The number of values that belong to closed records.
    closed: usize,
}

impl Column {
    /// A column with room for one value a record.
    pub fn new(kind: Kind, records: usize) -> Self {
        let mut column = Self::default();
        match kind {
            Kind::Float32 => column.floats.reserve_exact(records),
            Kind::Float64 => column.doubles.reserve_exact(records),
            _ => column.ints.reserve_exact(records),
        }
        column.kind = Some(kind);
        column
    }

    #[inline(always)]
    pub fn values(&self) -> usize {
        self.ints.len() + self.floats.len() + self.doubles.len()
    }

    #[inline(always)]
    pub fn records(&self) -> usize {
        self.counts.len
    }

    /// Ends a record, whose values are those added since the last one ended.
    #[inline(always)]
    pub fn close(&mut self) {
        let values = self.values();
        self.counts.push((values - self.closed) as i64);
        self.closed = values;
    }

    /// Ends this many records of one value each.
    pub(crate) fn close_singles(&mut self, records: usize) {
        (0..records).for_each(|_| self.counts.push(1));
        self.closed += records;
    }

    /// Cuts the column to this many records, or fills it up with records that lack the key.
    pub fn resize(&mut self, records: usize) {
        while self.records() > records {
            self.closed -= self.counts.pop().max(0) as usize;
        }
        while self.records() < records {
            self.counts.push(MISSING);
        }
        self.ints.truncate(self.closed);
        self.lengths.truncate(self.closed);
        self.floats.truncate(self.closed);
        self.doubles.truncate(self.closed);
    }

    /// Adds what one occurrence of a repeated field holds, packed or not. `origin` is the address
    /// that byte strings are measured from.
    #[inline(always)]
    pub(crate) fn add(&mut self, kind: Kind, value: Value, origin: usize) -> Result<(), Fault> {
        if self.kind != Some(kind) {
            if kind != Kind::Bytes && matches!(value, Value::Bytes([])) {
                return Ok(());
            }
            if *self.kind.get_or_insert(kind) != kind {
                return Err(Fault::Holds(kind));
            }
        }
        match (kind, value) {
            (Kind::Bytes, Value::Bytes(bytes)) => {
                self.ints.push((bytes.as_ptr().addr() - origin) as i64);
                self.lengths.push(bytes.len() as i64);
            }
            (Kind::Float32, Value::Fixed32(bytes)) => self.floats.push(f32::from_le_bytes(bytes)),
            (Kind::Float32, Value::Bytes(bytes)) => {
                self.floats.extend(packed(bytes)?.map(f32::from_le_bytes))
            }
            (Kind::Float64, Value::Fixed64(bytes)) => self.doubles.push(f64::from_le_bytes(bytes)),
            (Kind::Float64, Value::Bytes(bytes)) => {
                self.doubles.extend(packed(bytes)?.map(f64::from_le_bytes))
            }
            (Kind::Int32 | Kind::Int64, Value::Varint(value)) => self.ints.push(value as i64),
            (Kind::Int32 | Kind::Int64, Value::Bytes(mut bytes)) => {
                while !bytes.is_empty() {
                    self.ints.push(wire::varint(&mut bytes)? as i64);
                }
            }
            _ => return Err(Fault::Malformed),
        }
        Ok(())
    }
}

fn packed<const N: usize>(bytes: &[u8]) -> Result<impl Iterator<Item = [u8; N]>, Fault> {
    match bytes.as_chunks() {
        (numbers, []) => Ok(numbers.iter().copied()),
        _ => Err(Fault::Malformed),
    }
}
