//! A pull parser for JSON. It accepts `NaN` and `Infinity` as numbers, since Python writes them.
//!
//! Values remain slices of the input, so integers of any size are exact, and a value with no
//! regular type can be passed on as JSON text.

use std::borrow::Cow;

use memchr::memchr2;

pub const MAX_DEPTH: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Error {
    /// The offset in the row.
    pub at: usize,
    pub reason: &'static str,
}

pub type Result<T> = std::result::Result<T, Error>;

/// A complete scalar, or the opening bracket of a list or an object.
#[derive(Clone, Copy)]
pub enum Token<'a> {
    Null,
    Boolean(bool),
    Integer(&'a [u8]),
    Float(&'a [u8]),
    /// The text between the quotes, and whether it contains a backslash.
    Text(&'a [u8], bool),
    List,
    Object,
}

pub struct Cursor<'a> {
    text: &'a [u8],
    at: usize,
    depth: usize,
}

impl<'a> Cursor<'a> {
    /// Calls `read`, which must consume one value, and checks that nothing follows the value.
    pub fn parse_document(
        text: &'a [u8],
        read: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let mut cursor = Cursor {
            text,
            at: 0,
            depth: 0,
        };
        read(&mut cursor)?;
        match cursor.peek() {
            None => Ok(()),
            Some(_) => cursor.fail("there is more after the value"),
        }
    }

    pub fn fail<T>(&self, reason: &'static str) -> Result<T> {
        Err(Error {
            at: self.at,
            reason,
        })
    }

    /// Skips white space, and returns the next byte without consuming it.
    #[inline]
    pub fn peek(&mut self) -> Option<u8> {
        while let Some(b' ' | b'\t' | b'\n' | b'\r') = self.text.get(self.at) {
            self.at += 1;
        }
        self.text.get(self.at).copied()
    }

    /// Skips white space, then consumes `byte` if it is next. Returns whether it did.
    #[inline]
    fn take(&mut self, byte: u8) -> bool {
        let is_next = self.peek() == Some(byte);
        self.at += usize::from(is_next);
        is_next
    }

    #[inline]
    pub fn token(&mut self) -> Result<Token<'a>> {
        match self.peek() {
            Some(b'"') => self.string(),
            Some(b'[') => Ok(Token::List),
            Some(b'{') => Ok(Token::Object),
            Some(b'-') if self.text.get(self.at + 1) == Some(&b'I') => self.literal(),
            Some(b'-' | b'0'..=b'9') => self.number(),
            _ => self.literal(),
        }
    }

    fn literal(&mut self) -> Result<Token<'a>> {
        let literals: [(&[u8], Token); 6] = [
            (b"null", Token::Null),
            (b"true", Token::Boolean(true)),
            (b"false", Token::Boolean(false)),
            (b"NaN", Token::Float(b"NaN")),
            (b"Infinity", Token::Float(b"inf")),
            (b"-Infinity", Token::Float(b"-inf")),
        ];
        let rest = &self.text[self.at..];
        let Some(&(literal, token)) = literals
            .iter()
            .find(|(literal, _)| rest.starts_with(literal))
        else {
            return self.fail("a value was expected");
        };
        self.at += literal.len();
        Ok(token)
    }

    #[inline]
    fn digits(&mut self) -> Result<usize> {
        let count = self.text[self.at..]
            .iter()
            .take_while(|byte| byte.is_ascii_digit())
            .count();
        self.at += count;
        if count == 0 {
            self.fail("a digit was expected")
        } else {
            Ok(count)
        }
    }

    /// Consumes the next byte if it is one of `any_of`. Returns whether it did.
    #[inline]
    fn take_any(&mut self, any_of: &[u8]) -> bool {
        let is_next = self
            .text
            .get(self.at)
            .is_some_and(|byte| any_of.contains(byte));
        self.at += usize::from(is_next);
        is_next
    }

    #[inline]
    fn number(&mut self) -> Result<Token<'a>> {
        let start = self.at;
        self.take_any(b"-");
        let count = self.digits()?;
        if count > 1 && self.text[self.at - count] == b'0' {
            return self.fail("a number has a leading zero");
        }
        let integer_end = self.at;
        if self.take_any(b".") {
            self.digits()?;
        }
        if self.take_any(b"eE") {
            self.take_any(b"+-");
            self.digits()?;
        }
        let text = &self.text[start..self.at];
        Ok(if self.at == integer_end {
            Token::Integer(text)
        } else {
            Token::Float(text)
        })
    }

    fn string(&mut self) -> Result<Token<'a>> {
        let (start, mut escaped) = (self.at + 1, false);
        let mut at = start;
        while let Some(offset) = self
            .text
            .get(at..)
            .and_then(|rest| memchr2(b'"', b'\\', rest))
        {
            at += offset;
            if self.text[at] == b'"' {
                self.at = at + 1;
                return Ok(Token::Text(&self.text[start..at], escaped));
            }
            (at, escaped) = (at + 2, true);
        }
        self.fail("a string is not closed")
    }

    /// Reads a list after `Token::List`. `item` is called for each item, and must consume it.
    #[inline]
    pub fn items(&mut self, item: impl FnMut(&mut Self) -> Result<()>) -> Result<()> {
        self.members(b']', item)
    }

    /// Reads an object after `Token::Object`. `entry` is called with each key, and must consume the
    /// value.
    #[inline]
    pub fn entries(&mut self, mut entry: impl FnMut(&mut Self, &[u8]) -> Result<()>) -> Result<()> {
        self.members(b'}', |cursor| {
            let Ok(Token::Text(key, escaped)) = cursor.token() else {
                return cursor.fail("a key in double quotes was expected");
            };
            let mut key = Cow::from(key);
            if escaped {
                let mut plain = Vec::new();
                cursor.unescape(&key, &mut plain)?;
                key = plain.into();
            }
            if !cursor.take(b':') {
                return cursor.fail("a colon was expected");
            }
            entry(cursor, &key)
        })
    }

    #[inline]
    fn members(
        &mut self,
        close: u8,
        mut member: impl FnMut(&mut Self) -> Result<()>,
    ) -> Result<()> {
        if self.depth == MAX_DEPTH {
            return self.fail("it is nested past the limit of 64 levels");
        }
        self.at += 1;
        self.depth += 1;
        if !self.take(close) {
            member(self)?;
            while self.take(b',') {
                member(self)?;
            }
            if !self.take(close) {
                return self.fail("a comma or a closing bracket was expected");
            }
        }
        self.depth -= 1;
        Ok(())
    }

    /// Consumes one value and returns its text.
    pub fn skip(&mut self) -> Result<&'a [u8]> {
        self.peek();
        let start = self.at;
        match self.token()? {
            Token::List => self.items(|cursor| cursor.skip().map(drop))?,
            Token::Object => self.entries(|cursor, _| cursor.skip().map(drop))?,
            _ => {}
        }
        Ok(&self.text[start..self.at])
    }

    /// Appends `text` to `out` with its escapes decoded.
    pub fn unescape(&self, mut text: &[u8], out: &mut Vec<u8>) -> Result<()> {
        while let Some(backslash) = memchr::memchr(b'\\', text) {
            out.extend_from_slice(&text[..backslash]);
            let Some((character, length)) = decode_escape(&text[backslash..]) else {
                return self.fail("a string has a bad escape");
            };
            out.extend_from_slice(character.encode_utf8(&mut [0; 4]).as_bytes());
            text = &text[backslash + length..];
        }
        out.extend_from_slice(text);
        Ok(())
    }
}

/// Decodes the escape at the start of `text`, and returns the character and the escape's length. An
/// unpaired surrogate becomes U+FFFD, because UTF-8 cannot represent it.
fn decode_escape(text: &[u8]) -> Option<(char, usize)> {
    let unit = |at: usize| {
        let digits = text.get(at..at + 6)?.strip_prefix(b"\\u")?;
        let add = |sum, &byte: &u8| Some(sum << 4 | char::from(byte).to_digit(16)? as u16);
        digits.iter().try_fold(0, add)
    };
    let character = match *text.get(1)? {
        byte @ (b'"' | b'\\' | b'/') => char::from(byte),
        b'b' => '\u{8}',
        b'f' => '\u{c}',
        b'n' => '\n',
        b'r' => '\r',
        b't' => '\t',
        _ => {
            let character = char::decode_utf16([0, 6].into_iter().map_while(unit))
                .next()?
                .unwrap_or(char::REPLACEMENT_CHARACTER);
            return Some((character, 6 * character.len_utf16()));
        }
    };
    Some((character, 2))
}

/// Parses a `Token::Integer`. A value with more than 38 digits saturates to `±i128::MAX`.
#[inline]
pub fn integer(text: &[u8]) -> i128 {
    let digits = text.strip_prefix(b"-").unwrap_or(text);
    let magnitude = match digits.len() {
        ..=18 => digits
            .iter()
            .fold(0i64, |sum, byte| sum * 10 + i64::from(byte - b'0'))
            .into(),
        19..=38 => digits
            .iter()
            .fold(0i128, |sum, byte| sum * 10 + i128::from(byte - b'0')),
        _ => i128::MAX,
    };
    if digits.len() < text.len() {
        -magnitude
    } else {
        magnitude
    }
}

/// An object's keys in insertion order. Rows nearly always repeat that order, so a look-up first
/// tries the key after the one last found.
#[derive(Default)]
pub struct Keys {
    pub names: Vec<Vec<u8>>,
    indices: std::collections::HashMap<Vec<u8>, usize>,
    next: usize,
}

impl Keys {
    pub fn add(&mut self, name: &[u8]) -> usize {
        self.indices.insert(name.to_vec(), self.names.len());
        self.names.push(name.to_vec());
        self.names.len() - 1
    }

    #[inline]
    pub fn find(&mut self, name: &[u8]) -> Option<usize> {
        let index = match self.names.get(self.next) {
            Some(expected) if expected == name => self.next,
            _ => *self.indices.get(name)?,
        };
        self.next = if index + 1 == self.names.len() {
            0
        } else {
            index + 1
        };
        Some(index)
    }
}
