//! Infers, for each path in the rows, one type that can hold every value seen there.

use super::columns::Type;
use super::cursor::{self, Cursor, Error, Keys, MAX_DEPTH, Token};
use crate::survey::{integer_flags, seen};

/// A nested object with more distinct keys than this is treated as a map and kept as JSON text.
const MAX_NESTED_FIELDS: usize = 256;
pub const MAX_FIELDS: usize = 16_384;
/// Limits the total memory of the inference, since the number of keys can multiply with depth.
const MAX_NODES: usize = 1 << 18;

const BOOLEAN: u8 = 1;
const INTEGER: u8 = 1 << 1;
const FLOAT: u8 = 1 << 2;
const TEXT: u8 = 1 << 3;
const LIST: u8 = 1 << 4;
const OBJECT: u8 = 1 << 5;
const NUMBER: u8 = INTEGER | FLOAT;

/// What has been seen at one path in the rows.
#[derive(Default)]
struct Node {
    /// The kinds of value, as the bits above.
    kinds: u8,
    /// The `seen` flags of the integers.
    seen_flags: u32,
    item: Option<Box<Node>>,
    keys: Keys,
    fields: Vec<Node>,
    /// Whether there were too many distinct keys.
    overflowed: bool,
}

#[derive(Default)]
pub struct TypeInference {
    /// The rows that are objects are tracked separately from the other rows.
    records: Node,
    others: Node,
    node_count: usize,
    pub record_count: usize,
    pub other_count: usize,
}

impl TypeInference {
    /// Updates the inferred type with a row. A row that is not valid JSON changes nothing.
    pub fn add(&mut self, row: &[u8]) -> Result<(), Error> {
        // Nearly every row is valid and brings nothing new, which one pass shows.
        let is_record = row.trim_ascii_start().starts_with(b"{");
        let (node, count) = match is_record {
            true => (&mut self.records, &mut self.record_count),
            false => (&mut self.others, &mut self.other_count),
        };
        if Cursor::parse_document(row, |cursor| node.check_known(cursor)).is_ok() {
            *count += 1;
            return Ok(());
        }
        Cursor::parse_document(row, |cursor| cursor.skip().map(drop))?;
        Cursor::parse_document(row, |cursor| {
            if cursor.peek() == Some(b'{') {
                self.record_count += 1;
                self.records.add(cursor, MAX_FIELDS, &mut self.node_count)
            } else {
                self.other_count += 1;
                self.others.add(cursor, 0, &mut self.node_count)
            }
        })
    }

    /// Returns what has been seen, as bytes for `merge`. Indexes store them.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut out = Vec::new();
        for count in [self.record_count, self.other_count] {
            out.extend((count as u64).to_le_bytes());
        }
        self.records.write(&mut out);
        self.others.write(&mut out);
        out
    }

    /// Adds the `to_bytes` of later rows. Returns `None` if the bytes are malformed.
    pub fn merge(&mut self, mut bytes: &[u8]) -> Option<()> {
        for count in [&mut self.record_count, &mut self.other_count] {
            *count = count.checked_add(u64::from_le_bytes(take(&mut bytes)?) as usize)?;
        }
        for (node, max_fields) in [(&mut self.records, MAX_FIELDS), (&mut self.others, 0)] {
            node.merge(&mut bytes, max_fields, &mut self.node_count, 0)?;
        }
        bytes.is_empty().then_some(())
    }

    /// Returns the type of the rows that are objects or, if there are none, of the other rows.
    /// Objects with more than `MAX_FIELDS` keys give `Type::Json`.
    pub fn row_type(&self) -> Type {
        match self.records.kinds {
            0 => self.others.resolve(),
            _ => self.records.resolve(),
        }
    }
}

fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    bytes.split_off(..N)?.try_into().ok()
}

impl Node {
    /// Consumes a value. Fails if it is not valid, or if `add` would change this node.
    fn check_known(&mut self, cursor: &mut Cursor) -> cursor::Result<()> {
        const NEW: &str = "it changes the type";
        let kind = match cursor.token()? {
            Token::Null => 0,
            Token::Boolean(_) => BOOLEAN,
            Token::Float(_) => FLOAT,
            Token::Text(..) => TEXT,
            Token::Integer(text) => {
                if integer_flags(cursor::integer(text)) & !self.seen_flags != 0 {
                    return cursor.fail(NEW);
                }
                INTEGER
            }
            Token::List => {
                let Some(item) = &mut self.item else {
                    return cursor.fail(NEW);
                };
                cursor.items(|cursor| item.check_known(cursor))?;
                LIST
            }
            Token::Object => {
                cursor.entries(|cursor, key| match self.keys.find(key) {
                    Some(index) => self.fields[index].check_known(cursor),
                    None if self.overflowed => cursor.skip().map(drop),
                    None => cursor.fail(NEW),
                })?;
                OBJECT
            }
        };
        match kind & !self.kinds {
            0 => Ok(()),
            _ => cursor.fail(NEW),
        }
    }

    fn write(&self, out: &mut Vec<u8>) {
        let has_item = self.item.is_some();
        out.extend([self.kinds, self.overflowed.into(), has_item.into()]);
        out.extend(self.seen_flags.to_le_bytes());
        if let Some(item) = &self.item {
            item.write(out);
        }
        out.extend((self.fields.len() as u32).to_le_bytes());
        for (key, field) in self.keys.names.iter().zip(&self.fields) {
            out.extend((key.len() as u32).to_le_bytes());
            out.extend(key);
            field.write(out);
        }
    }

    /// Consumes what `write` wrote for another node, and adds it to this one.
    fn merge(
        &mut self,
        bytes: &mut &[u8],
        max_fields: usize,
        node_count: &mut usize,
        depth: usize,
    ) -> Option<()> {
        let [kinds, overflowed, has_item] = take(bytes).filter(|_| depth <= MAX_DEPTH)?;
        self.kinds |= kinds;
        self.seen_flags |= u32::from_le_bytes(take(bytes)?);
        if has_item != 0 {
            *node_count += usize::from(self.item.is_none());
            let item = self.item.get_or_insert_default();
            item.merge(bytes, MAX_NESTED_FIELDS, node_count, depth + 1)?;
        }
        for _ in 0..u32::from_le_bytes(take(bytes)?) {
            let length = u32::from_le_bytes(take(bytes)?) as usize;
            let key = bytes.split_off(..length)?;
            match self.field(key, max_fields, node_count) {
                Some(field) => field.merge(bytes, MAX_NESTED_FIELDS, node_count, depth + 1)?,
                None => Node::default().merge(bytes, 0, &mut 0, depth + 1)?,
            }
        }
        self.overflowed |= overflowed != 0;
        Some(())
    }

    fn add(
        &mut self,
        cursor: &mut Cursor,
        max_fields: usize,
        node_count: &mut usize,
    ) -> cursor::Result<()> {
        self.kinds |= match cursor.token()? {
            Token::Null => 0,
            Token::Boolean(_) => BOOLEAN,
            Token::Float(_) => FLOAT,
            Token::Text(..) => TEXT,
            Token::Integer(text) => {
                self.seen_flags |= integer_flags(cursor::integer(text));
                INTEGER
            }
            Token::List => {
                *node_count += usize::from(self.item.is_none());
                let item = self.item.get_or_insert_default();
                cursor.items(|cursor| item.add(cursor, MAX_NESTED_FIELDS, node_count))?;
                LIST
            }
            Token::Object => {
                cursor.entries(
                    |cursor, key| match self.field(key, max_fields, node_count) {
                        Some(field) => field.add(cursor, MAX_NESTED_FIELDS, node_count),
                        None => cursor.skip().map(drop),
                    },
                )?;
                OBJECT
            }
        };
        Ok(())
    }

    fn field(
        &mut self,
        key: &[u8],
        max_fields: usize,
        node_count: &mut usize,
    ) -> Option<&mut Node> {
        let index = self.keys.find(key).or_else(|| {
            self.overflowed |= self.fields.len() >= max_fields || *node_count >= MAX_NODES;
            (!self.overflowed).then(|| {
                *node_count += 1;
                self.fields.push(Node::default());
                self.keys.add(key)
            })
        })?;
        Some(&mut self.fields[index])
    }

    fn resolve(&self) -> Type {
        let saw = |bits| self.seen_flags & bits != 0;
        match self.kinds {
            BOOLEAN => Type::Boolean,
            INTEGER if !saw(seen::UNSIGNED | seen::HUGE) => Type::Int64,
            INTEGER if !saw(seen::NEGATIVE | seen::HUGE) => Type::UInt64,
            FLOAT | NUMBER if !saw(seen::WIDE) => Type::Float64,
            TEXT => Type::Text,
            LIST => Type::List(Box::new(
                self.item.as_ref().map_or(Type::Json, |item| item.resolve()),
            )),
            OBJECT if !self.overflowed && !self.fields.is_empty() => {
                let types = self.fields.iter().map(Node::resolve);
                Type::Record(self.keys.names.iter().cloned().zip(types).collect())
            }
            0 | INTEGER | OBJECT => Type::Json,
            _ => Type::Mixed,
        }
    }
}
