//! An Arrow-style builder for the values of one feature across a batch of records.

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
pub enum ParseError {
    Malformed,
    /// The feature holds values of this kind, which differs from the column's.
    WrongKind(Kind),
}

/// The count for a record that lacks the feature.
pub const MISSING: i64 = -1;

/// The number of values in each record. It is stored as a single number until two records differ.
#[derive(Debug, Default)]
pub struct Counts {
    uniform: i64,
    len: usize,
    per_record: Vec<i64>,
}

impl Counts {
    #[inline(always)]
    fn push(&mut self, count: i64) {
        if count != self.uniform || !self.per_record.is_empty() {
            self.push_different(count);
        }
        self.len += 1;
    }

    fn push_different(&mut self, count: i64) {
        if self.len == 0 {
            self.uniform = count;
        } else {
            self.per_record.resize(self.len, self.uniform);
            self.per_record.push(count);
        }
    }

    fn pop(&mut self) -> i64 {
        self.len -= 1;
        self.per_record.pop().unwrap_or(self.uniform)
    }

    /// Returns `Ok` with the count if all records have the same, and otherwise `Err` with each
    /// count.
    pub fn into_uniform(self) -> Result<i64, Vec<i64>> {
        match self.per_record.is_empty() {
            true => Ok(self.uniform),
            false => Err(self.per_record),
        }
    }
}

/// Only the vector for the column's kind is filled. Byte strings are not copied: `ints` holds the
/// offset of each in the batch's buffer, and `lengths` holds its length.
#[derive(Debug, Default)]
pub struct Column {
    /// If this is `None`, the first list of values sets it.
    pub kind: Option<Kind>,
    pub ints: Vec<i64>,
    pub lengths: Vec<i64>,
    pub floats: Vec<f32>,
    pub doubles: Vec<f64>,
    pub counts: Counts,
    /// The number of values that belong to finished records.
    finished_values: usize,
}

impl Column {
    /// Creates a column with capacity for one value per record.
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
    pub fn value_count(&self) -> usize {
        self.ints.len() + self.floats.len() + self.doubles.len()
    }

    #[inline(always)]
    pub fn record_count(&self) -> usize {
        self.counts.len
    }

    /// Finishes a record, which gets the values added since the previous record was finished.
    #[inline(always)]
    pub fn finish_record(&mut self) {
        let values = self.value_count();
        self.counts.push((values - self.finished_values) as i64);
        self.finished_values = values;
    }

    /// Finishes `records` records that have one value each.
    pub(crate) fn finish_single_value_records(&mut self, records: usize) {
        (0..records).for_each(|_| self.counts.push(1));
        self.finished_values += records;
    }

    /// Truncates the column to `records` records, or pads it with records that lack the feature.
    pub fn resize(&mut self, records: usize) {
        while self.record_count() > records {
            self.finished_values -= self.counts.pop().max(0) as usize;
        }
        while self.record_count() < records {
            self.counts.push(MISSING);
        }
        self.ints.truncate(self.finished_values);
        self.lengths.truncate(self.finished_values);
        self.floats.truncate(self.finished_values);
        self.doubles.truncate(self.finished_values);
    }

    /// Appends one occurrence of a repeated protobuf field, packed or not. The offsets of byte
    /// strings are relative to `base_address`.
    #[inline(always)]
    pub(crate) fn add(
        &mut self,
        kind: Kind,
        value: Value,
        base_address: usize,
    ) -> Result<(), ParseError> {
        if self.kind != Some(kind) {
            if kind != Kind::Bytes && matches!(value, Value::Bytes([])) {
                return Ok(());
            }
            if *self.kind.get_or_insert(kind) != kind {
                return Err(ParseError::WrongKind(kind));
            }
        }
        match (kind, value) {
            (Kind::Bytes, Value::Bytes(bytes)) => {
                self.ints
                    .push((bytes.as_ptr().addr() - base_address) as i64);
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
            _ => return Err(ParseError::Malformed),
        }
        Ok(())
    }
}

fn packed<const N: usize>(bytes: &[u8]) -> Result<impl Iterator<Item = [u8; N]>, ParseError> {
    match bytes.as_chunks() {
        (numbers, []) => Ok(numbers.iter().copied()),
        _ => Err(ParseError::Malformed),
    }
}
