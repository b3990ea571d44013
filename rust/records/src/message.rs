//! Parses `tf.train.Example`, `tf.train.SequenceExample` and SageMaker's `Record`, which all map
//! names to lists of values. An `Example` is encoded exactly like a `SequenceExample` that has only
//! a context.

use crate::column::{Column, Kind, ParseError};
use crate::wire::{self, Value};

#[derive(Clone, Copy, Debug)]
pub enum Message {
    Example,
    SageMaker,
}

/// The map of a message in which a name occurs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Group {
    Context,
    FeatureLists,
    Features,
    Labels,
    /// SageMaker's `uid`, `metadata` and `configuration`.
    Strings,
}

pub const GROUPS: usize = 5;

/// The data of one feature across a batch of records.
#[derive(Debug, Default)]
pub struct Field {
    pub values: Column,
    /// A feature list's number of values at each step, or a tensor's shape.
    pub sizes: Column,
    /// A sparse tensor's flat index for each value.
    pub keys: Column,
}

/// Calls `visit(group, name, value)` for each entry of a record.
#[inline(always)]
pub(crate) fn entries<'a>(
    message: Message,
    mut record: &'a [u8],
    mut visit: impl FnMut(Group, &'a [u8], &'a [u8]) -> Result<(), ParseError>,
) -> Result<(), ParseError> {
    while let Some((number, mut bytes)) = wire::nested(&mut record)? {
        match (message, number) {
            (Message::Example, 1 | 2) => {
                let group = [Group::Context, Group::FeatureLists][number as usize - 1];
                while let Some((number, bytes)) = wire::nested(&mut bytes)? {
                    if number == 1 {
                        let (name, value) = entry(bytes)?;
                        visit(group, name, value)?;
                    }
                }
            }
            (Message::SageMaker, 1..=5) => {
                let (group, (name, value)) = match number {
                    1 => (Group::Features, entry(bytes)?),
                    2 => (Group::Labels, entry(bytes)?),
                    3 => (Group::Strings, (&b"uid"[..], bytes)),
                    4 => (Group::Strings, (&b"metadata"[..], bytes)),
                    _ => (Group::Strings, (&b"configuration"[..], bytes)),
                };
                visit(group, name, value)?;
            }
            _ => {}
        }
    }
    Ok(())
}

/// Parses a map entry into its name and value. The first branch is a fast path for short entries,
/// in which 0x0A and 0x12 are the tags of the name and the value.
#[inline(always)]
fn entry(mut bytes: &[u8]) -> Result<(&[u8], &[u8]), ParseError> {
    if let [0x0A, length @ 0..0x80, ref rest @ ..] = *bytes
        && let Some((name, [0x12, length @ 0..0x80, value @ ..])) =
            rest.split_at_checked(length.into())
        && usize::from(*length) == value.len()
    {
        return Ok((name, value));
    }
    let (mut name, mut value) = (&bytes[..0], &bytes[..0]);
    while let Some((number, inner)) = wire::nested(&mut bytes)? {
        match number {
            1 => name = inner,
            2 => value = inner,
            _ => {}
        }
    }
    Ok((name, value))
}

impl Field {
    pub(crate) fn resize(&mut self, records: usize) {
        self.values.resize(records);
        for column in [&mut self.sizes, &mut self.keys] {
            // These stay empty, and so cost nothing, unless some record has them.
            column.resize(if column.record_count() > 0 {
                records
            } else {
                0
            });
        }
    }

    /// Parses an entry's value into record number `record`. If a record has the same name twice,
    /// the later entry replaces the earlier one.
    #[inline(always)]
    pub(crate) fn set(
        &mut self,
        record: usize,
        group: Group,
        value: &[u8],
        base_address: usize,
    ) -> Result<(), ParseError> {
        if self.values.record_count() != record {
            self.resize(record);
        }
        // Tabular data consists of single packed numbers, so these have a fast path. The tags are
        // 0x12 for `float_list`, 0x1A for `int64_list` and 0x0A for the list's values. A length
        // follows each tag.
        match (group, self.values.kind, value) {
            (Group::Context, Some(Kind::Float32), &[0x12, 6, 0x0A, 4, a, b, c, d]) => {
                self.values.floats.push(f32::from_le_bytes([a, b, c, d]))
            }
            (
                Group::Context,
                Some(Kind::Int64),
                [0x1A, outer @ 0..0x80, 0x0A, inner, list @ ..],
            ) if usize::from(*inner) == list.len() && usize::from(*outer) == list.len() + 2 => self
                .values
                .add(Kind::Int64, Value::Bytes(list), base_address)?,
            _ => self.add(record, group, value, base_address)?,
        }
        self.values.finish_record();
        Ok(())
    }

    #[inline(never)]
    fn add(
        &mut self,
        record: usize,
        group: Group,
        mut value: &[u8],
        base_address: usize,
    ) -> Result<(), ParseError> {
        match group {
            Group::Context => self.add_feature(value, base_address)?,
            Group::Strings => self
                .values
                .add(Kind::Bytes, Value::Bytes(value), base_address)?,
            Group::FeatureLists => {
                self.sizes.resize(record);
                while let Some((number, step)) = wire::nested(&mut value)? {
                    if number == 1 {
                        let before = self.values.value_count();
                        self.add_feature(step, base_address)?;
                        self.sizes
                            .ints
                            .push((self.values.value_count() - before) as i64);
                    }
                }
                self.sizes.finish_record();
            }
            Group::Features | Group::Labels => {
                self.sizes.resize(record);
                self.keys.resize(record);
                self.add_tensor(value, base_address)?;
                self.sizes.finish_record();
                self.keys.finish_record();
            }
        }
        Ok(())
    }

    /// Appends the values of a `tf.train.Feature`. The numbers are its protobuf field numbers.
    fn add_feature(&mut self, mut feature: &[u8], base_address: usize) -> Result<(), ParseError> {
        while let Some((number, mut list)) = wire::nested(&mut feature)? {
            let kind = match number {
                1 => Kind::Bytes,
                2 => Kind::Float32,
                3 => Kind::Int64,
                _ => continue,
            };
            while !list.is_empty() {
                if let (1, value) = wire::field(&mut list)? {
                    self.values.add(kind, value, base_address)?;
                }
            }
            self.values.kind.get_or_insert(kind);
        }
        Ok(())
    }

    /// Appends a SageMaker `Value`. Its tensor's fields 1, 2 and 3 are the values, keys and shape.
    fn add_tensor(&mut self, mut value: &[u8], base_address: usize) -> Result<(), ParseError> {
        while let Some((number, mut tensor)) = wire::nested(&mut value)? {
            let kind = match number {
                2 => Kind::Float32,
                3 => Kind::Float64,
                7 => Kind::Int32,
                9 => Kind::Bytes,
                _ => continue,
            };
            while !tensor.is_empty() {
                match wire::field(&mut tensor)? {
                    (1, value) => self.values.add(kind, value, base_address)?,
                    _ if kind == Kind::Bytes => {}
                    (2, value) => self.keys.add(Kind::Int64, value, base_address)?,
                    (3, value) => self.sizes.add(Kind::Int64, value, base_address)?,
                    _ => {}
                }
            }
            self.values.kind.get_or_insert(kind);
        }
        Ok(())
    }
}
