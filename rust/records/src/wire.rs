//! Protobuf's wire format. Nothing here recurses or allocates.

use crate::column::ParseError;

pub enum Value<'a> {
    Varint(u64),
    Fixed64([u8; 8]),
    Bytes(&'a [u8]),
    Fixed32([u8; 4]),
}

/// Reads a varint from the start of `bytes`, and advances past it.
#[inline(always)]
pub fn varint(bytes: &mut &[u8]) -> Result<u64, ParseError> {
    let mut value = 0;
    for (index, &byte) in bytes.iter().take(10).enumerate() {
        value |= u64::from(byte & 0x7F) << (7 * index);
        if byte < 0x80 {
            *bytes = &bytes[index + 1..];
            return Ok(value);
        }
    }
    Err(ParseError::Malformed)
}

/// Reads a field's number and value from the start of `bytes`, and advances past them.
#[inline(always)]
pub fn field<'a>(bytes: &mut &'a [u8]) -> Result<(u64, Value<'a>), ParseError> {
    let tag = varint(bytes)?;
    // A tag holds the field number, which is never 0, above three bits for the wire type.
    let value = match tag & 7 {
        _ if tag < 8 => return Err(ParseError::Malformed),
        0 => Value::Varint(varint(bytes)?),
        1 => Value::Fixed64(fixed_width(bytes)?),
        2 => {
            let length = usize::try_from(varint(bytes)?).map_err(|_| ParseError::Malformed)?;
            Value::Bytes(bytes.split_off(..length).ok_or(ParseError::Malformed)?)
        }
        5 => Value::Fixed32(fixed_width(bytes)?),
        _ => return Err(ParseError::Malformed), // None of these messages uses protobuf groups.
    };
    Ok((tag >> 3, value))
}

fn fixed_width<const N: usize>(bytes: &mut &[u8]) -> Result<[u8; N], ParseError> {
    let (value, rest) = bytes.split_first_chunk().ok_or(ParseError::Malformed)?;
    *bytes = rest;
    Ok(*value)
}

/// Reads the next length-delimited field (a message, string or packed list), skipping fields of
/// other types.
#[inline(always)]
pub fn nested<'a>(bytes: &mut &'a [u8]) -> Result<Option<(u64, &'a [u8])>, ParseError> {
    if let [tag @ 8..0x80, length @ 0..0x80, ref rest @ ..] = **bytes
        && tag & 7 == 2
        && let Some((inner, rest)) = rest.split_at_checked(length.into())
    {
        *bytes = rest;
        return Ok(Some((u64::from(tag >> 3), inner)));
    }
    while !bytes.is_empty() {
        if let (number, Value::Bytes(inner)) = field(bytes)? {
            return Ok(Some((number, inner)));
        }
    }
    Ok(None)
}
