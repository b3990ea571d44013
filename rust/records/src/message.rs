//! `tf.train.Example`, `tf.train.SequenceExample` and SageMaker's `Record`: maps from names to
//! lists of values. An `Example` is, byte for byte, a `SequenceExample` with only a context.

use crate::column::{Column, Fault, Kind};
use crate::wire::{self, Value};

#[derive(Clone, Copy, Debug)]
pub enum Message {
    Example,
    SageMaker,
}

/// The part of a message that a name stands in.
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

/// All that records hold under one name.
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
    mut visit: impl FnMut(Group, &'a [u8], &'a [u8]) -> Result<(), Fault>,
) -> Result<(), Fault> {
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

#[inline(always)]
fn entry(mut bytes: &[u8]) -> Result<(&[u8], &[u8]), Fault> {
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
            column.resize(if column.records() > 0 { records } else { 0 });
        }
    }

    /// Makes an entry's value that of record number `record`. A later entry replaces an earlier.
    #[inline(always)]
    pub(crate) fn set(
        &mut self,
        record: usize,
        group: Group,
        value: &[u8],
        origin: usize,
    ) -> Result<(), Fault> {
        if self.values.records() != record {
            self.resize(record);
        }
        // Tables consist of single packed numbers, which are worth knowing on sight.
        match (group, self.values.kind, value) {
            (Group::Context, Some(Kind::Float32), &[0x12, 6, 0x0A, 4, a, b, c, d]) => {
                self.values.floats.push(f32::from_le_bytes([a, b, c, d]))
            }
            (
                Group::Context,
                Some(Kind::Int64),
                [0x1A, outer @ 0..0x80, 0x0A, inner, list @ ..],
            ) if usize::from(*inner) == list.len() && usize::from(*outer) == list.len() + 2 => {
                self.values.add(Kind::Int64, Value::Bytes(list), origin)?
            }
            _ => self.add(record, group, value, origin)?,
        }
        self.values.close();
        Ok(())
    }

    #[inline(never)]
    fn add(
        &mut self,
        record: usize,
        group: Group,
        mut value: &[u8],
        origin: usize,
    ) -> Result<(), Fault> {
        match group {
            Group::Context => self.add_feature(value, origin)?,
            Group::Strings => self.values.add(Kind::Bytes, Value::Bytes(value), origin)?,
            Group::FeatureLists => {
                self.sizes.resize(record);
                while let Some((number, step)) = wire::nested(&mut value)? {
                    if number == 1 {
                        let before = self.values.values();
                        self.add_feature(step, origin)?;
                        self.sizes.ints.push((self.values.values() - before) as i64);
                    }
                }
                self.sizes.close();
            }
            Group::Features | Group::Labels => {
                self.sizes.resize(record);
                self.keys.resize(record);
                self.add_tensor(value, origin)?;
                self.sizes.close();
                self.keys.close();
            }
        }
        Ok(())
    }

    fn add_feature(&mut self, mut feature: &[u8], origin: usize) -> Result<(), Fault> {
        while let Some((number, mut list)) = wire::nested(&mut feature)? {
            let kind = match number {
                1 => Kind::Bytes,
                2 => Kind::Float32,
                3 => Kind::Int64,
                _ => continue,
            };
            while !list.is_empty() {
                if let (1, value) = wire::field(&mut list)? {
                    self.values.add(kind, value, origin)?;
                }
            }
            self.values.kind.get_or_insert(kind);
        }
        Ok(())
    }

    fn add_tensor(&mut self, mut value: &[u8], origin: usize) -> Result<(), Fault> {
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
                    (1, value) => self.values.add(kind, value, origin)?,
                    _ if kind == Kind::Bytes => {}
                    (2, value) => self.keys.add(Kind::Int64, value, origin)?,
                    (3, value) => self.sizes.add(Kind::Int64, value, origin)?,
                    _ => {}
                }
            }
            self.values.kind.get_or_insert(kind);
        }
        Ok(())
    }
}
