//! Parses JSON rows of a known type into columns.

use super::cursor::{self, Cursor, Error, Keys, Token};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Type {
    Boolean,
    Int64,
    UInt64,
    Float64,
    Text,
    /// Any value, as its JSON text.
    Json,
    /// Like `Json`, for values that have several different types.
    Mixed,
    List(Box<Type>),
    /// An object with these fields. Other keys are skipped.
    Record(Vec<(Vec<u8>, Type)>),
}

/// `valid` has a flag for each entry, and `values` holds only the entries that are not null.
pub struct Column {
    pub valid: Vec<bool>,
    pub values: Values,
    valid_count: usize,
}

/// Offsets start with 0 and have one more entry than there are values.
pub enum Values {
    Booleans(Vec<bool>),
    Int64(Vec<i64>),
    UInt64(Vec<u64>),
    Float64(Vec<f64>),
    Text(Vec<u8>, Vec<i64>),
    Json(Vec<u8>, Vec<i64>),
    Lists(Box<Column>, Vec<i64>),
    Records(Vec<Column>, Keys),
}

/// Returns a column with one entry for each row, and the errors of the bad rows, which are null in
/// the column.
pub fn parse(rows: &[&[u8]], kind: &Type) -> (Column, Vec<(usize, Error)>) {
    let mut column = Column::new(kind);
    let mut errors = Vec::new();
    for (row, text) in rows.iter().enumerate() {
        if let Err(error) = Cursor::parse_document(text, |cursor| column.push(cursor)) {
            column.truncate(row);
            column.valid.push(false);
            // A malformed row was ignored by type inference, so its syntax error is reported in
            // preference to a type mismatch.
            let syntax_error = Cursor::parse_document(text, |cursor| cursor.skip().map(drop)).err();
            errors.push((row, syntax_error.unwrap_or(error)));
        }
    }
    (column, errors)
}

const TYPE_MISMATCH: &str = "a value is not of the type that the other rows have there";

impl Column {
    fn new(kind: &Type) -> Self {
        let values = match kind {
            Type::Boolean => Values::Booleans(Vec::new()),
            Type::Int64 => Values::Int64(Vec::new()),
            Type::UInt64 => Values::UInt64(Vec::new()),
            Type::Float64 => Values::Float64(Vec::new()),
            Type::Text => Values::Text(Vec::new(), vec![0]),
            Type::Json | Type::Mixed => Values::Json(Vec::new(), vec![0]),
            Type::List(item) => Values::Lists(Box::new(Column::new(item)), vec![0]),
            Type::Record(fields) => {
                let mut keys = Keys::default();
                let add = |(name, kind): &(Vec<u8>, Type)| {
                    keys.add(name);
                    Column::new(kind)
                };
                Values::Records(fields.iter().map(add).collect(), keys)
            }
        };
        Column {
            valid: Vec::new(),
            values,
            valid_count: 0,
        }
    }

    /// After an error, the column must be truncated.
    fn push(&mut self, cursor: &mut Cursor) -> cursor::Result<()> {
        let is_value = cursor.peek() != Some(b'n');
        if is_value {
            self.push_value(cursor)?;
        } else {
            cursor.token()?;
        }
        self.valid.push(is_value);
        self.valid_count += usize::from(is_value);
        Ok(())
    }

    fn push_value(&mut self, cursor: &mut Cursor) -> cursor::Result<()> {
        if let Values::Json(text, offsets) = &mut self.values {
            text.extend_from_slice(cursor.skip()?);
            offsets.push(text.len() as i64);
            return Ok(());
        }
        match (&mut self.values, cursor.token()?) {
            (Values::Booleans(values), Token::Boolean(value)) => values.push(value),
            (Values::Int64(values), Token::Integer(text)) => values.push(
                cursor::integer(text)
                    .try_into()
                    .or_else(|_| cursor.fail(TYPE_MISMATCH))?,
            ),
            (Values::UInt64(values), Token::Integer(text)) => values.push(
                cursor::integer(text)
                    .try_into()
                    .or_else(|_| cursor.fail(TYPE_MISMATCH))?,
            ),
            (Values::Float64(values), Token::Integer(text) | Token::Float(text)) => {
                let text = str::from_utf8(text).unwrap_or_default();
                values.push(text.parse().or_else(|_| cursor.fail(TYPE_MISMATCH))?)
            }
            (Values::Text(text, offsets), Token::Text(inner, escaped)) => {
                match escaped {
                    true => cursor.unescape(inner, text)?,
                    false => text.extend_from_slice(inner),
                }
                offsets.push(text.len() as i64);
            }
            (Values::Lists(items, offsets), Token::List) => {
                cursor.items(|cursor| items.push(cursor))?;
                offsets.push(items.valid.len() as i64);
            }
            (Values::Records(fields, keys), Token::Object) => {
                let before = self.valid_count;
                cursor.entries(|cursor, key| {
                    let Some(index) = keys.find(key) else {
                        return cursor.skip().map(drop);
                    };
                    // If a key occurs twice, its last value is used.
                    if fields[index].valid.len() > before {
                        fields[index].truncate(before);
                    }
                    fields[index].push(cursor)
                })?;
                fields
                    .iter_mut()
                    .for_each(|field| field.valid.resize(before + 1, false));
            }
            _ => return cursor.fail(TYPE_MISMATCH),
        }
        Ok(())
    }

    /// Keeps the first `length` entries and drops the rest, including any partly written entry.
    fn truncate(&mut self, length: usize) {
        self.valid_count -= self.valid.drain(length..).filter(|&valid| valid).count();
        let valid_count = self.valid_count;
        match &mut self.values {
            Values::Booleans(values) => values.truncate(valid_count),
            Values::Int64(values) => values.truncate(valid_count),
            Values::UInt64(values) => values.truncate(valid_count),
            Values::Float64(values) => values.truncate(valid_count),
            Values::Text(text, offsets) | Values::Json(text, offsets) => {
                offsets.truncate(valid_count + 1);
                text.truncate(offsets[valid_count] as usize);
            }
            Values::Lists(items, offsets) => {
                offsets.truncate(valid_count + 1);
                items.truncate(offsets[valid_count] as usize);
            }
            Values::Records(fields, _) => fields
                .iter_mut()
                .for_each(|field| field.truncate(valid_count)),
        }
    }
}
