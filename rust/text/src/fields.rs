//! Splits one CSV row into fields.

use memchr::memchr;

use crate::Dialect;
use crate::number::Decimal;
use crate::rows::{closing_quote, is_padding, skip_padding, strip_line_end};
use crate::simd;

/// Padding before the first field, so that a 16-byte load can end at the end of any field.
const FRONT_PADDING: usize = 16;
const BLOCK: usize = 64;

/// Why a row could not be split, with the index of the offending field.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QuoteError {
    UnclosedQuote(usize),
    TextAfterQuote(usize),
}

/// The fields of the last row that was split, without their quotes. Reuse it from row to row.
#[derive(Default)]
pub struct Fields {
    text: Vec<u8>,
    /// Field i lies between the separators at `bounds[i]` and `bounds[i + 1]`.
    bounds: Vec<usize>,
    count: usize,
}

impl Fields {
    pub fn split(&mut self, row: &[u8], dialect: &Dialect) -> Result<(), QuoteError> {
        let row = strip_line_end(row);
        self.text.resize(FRONT_PADDING, 0);
        self.count = 0;
        let quoted = dialect.quote.and_then(|quote| memchr(quote, row)).is_some();
        match dialect.delimiter {
            Some(delimiter) if !quoted && !dialect.trim => {
                self.split_plain(row, delimiter);
                Ok(())
            }
            _ => self.split_quoted(row, dialect),
        }
    }

    fn split_plain(&mut self, row: &[u8], delimiter: u8) {
        self.text.extend_from_slice(row);
        self.text.push(delimiter);
        self.text.extend_from_slice(&[!delimiter; BLOCK - 1]);
        let mut count = 1;
        for (index, block) in self.text[FRONT_PADDING..].as_chunks().0.iter().enumerate() {
            if self.bounds.len() < count + BLOCK {
                self.bounds.resize(count + BLOCK, FRONT_PADDING - 1);
            }
            let mut delimiter_mask = simd::matches(block, delimiter);
            let slots = &mut self.bounds[count..][..BLOCK];
            count += delimiter_mask.count_ones() as usize;
            // Write eight at a time even if fewer are needed. A loop of the exact length would be
            // mispredicted.
            for group in slots.as_chunks_mut::<8>().0 {
                for slot in group {
                    *slot =
                        FRONT_PADDING + index * BLOCK + delimiter_mask.trailing_zeros() as usize;
                    delimiter_mask &= delimiter_mask.wrapping_sub(1);
                }
                if delimiter_mask == 0 {
                    break;
                }
            }
        }
        self.count = count - 1;
    }

    fn split_quoted(&mut self, row: &[u8], dialect: &Dialect) -> Result<(), QuoteError> {
        self.bounds.resize(1, FRONT_PADDING - 1);
        let mut at = 0;
        while at <= row.len() {
            if dialect.trim {
                at = skip_padding(row, at, dialect);
            }
            at = match dialect.quote {
                Some(quote) if row.get(at) == Some(&quote) => {
                    self.push_quoted(row, at + 1, quote, dialect)?
                }
                _ => self.push_unquoted(row, at, dialect),
            } + 1;
            self.bounds.push(self.text.len());
            self.text.push(0);
            self.count += 1;
        }
        Ok(())
    }

    /// Appends an unquoted field, and returns the offset in the row at which it ends.
    fn push_unquoted(&mut self, row: &[u8], at: usize, dialect: &Dialect) -> usize {
        let length = dialect.delimiter.and_then(|mark| memchr(mark, &row[at..]));
        let end = length.map_or(row.len(), |length| at + length);
        let field = &row[at..end];
        let is_trimmed = |&&byte: &&u8| dialect.trim && is_padding(byte, dialect);
        let trailing_spaces = field.iter().rev().take_while(is_trimmed).count();
        self.text
            .extend_from_slice(&field[..field.len() - trailing_spaces]);
        end
    }

    /// Appends the quoted field whose text starts at `at`, and returns the offset at which it ends.
    fn push_quoted(
        &mut self,
        row: &[u8],
        at: usize,
        quote: u8,
        dialect: &Dialect,
    ) -> Result<usize, QuoteError> {
        let close = closing_quote(row, at, quote).ok_or(QuoteError::UnclosedQuote(self.count))?;
        let mut inner = &row[at..close];
        while let Some(doubled) = memchr(quote, inner) {
            self.text.extend_from_slice(&inner[..=doubled]);
            inner = &inner[doubled + 2..];
        }
        self.text.extend_from_slice(inner);
        let end = skip_padding(row, close + 1, dialect);
        match row.get(end) {
            Some(&byte) if Some(byte) != dialect.delimiter => {
                Err(QuoteError::TextAfterQuote(self.count))
            }
            _ => Ok(end),
        }
    }

    pub fn count(&self) -> usize {
        self.count
    }

    /// Whether there are `width` fields, not counting empty ones after them.
    #[inline]
    pub fn has_width(&self, width: usize) -> bool {
        self.count >= width && (width..self.count).all(|index| self.get(index).is_empty())
    }

    #[inline(always)]
    pub fn get(&self, index: usize) -> &[u8] {
        &self.text[self.bounds[index] + 1..self.bounds[index + 1]]
    }

    /// Returns the 16 bytes that end with a field, the field's length without its minus sign, and
    /// whether it has that sign.
    #[inline(always)]
    pub fn unsigned_window(&self, index: usize) -> Option<(&[u8; 16], usize, bool)> {
        let &[before, end] = self.bounds.get(index..)?.first_chunk()?;
        let negative = *self.text.get(before + 1)? == b'-';
        // An empty field is followed by its delimiter, which may be a minus sign.
        let length = (end - before - 1).wrapping_sub(negative.into());
        Some((self.text.get(..end)?.last_chunk()?, length, negative))
    }

    /// Parses a field as a short, plain decimal. Also returns its text without the minus sign.
    #[inline(always)]
    pub fn decimal(&self, index: usize, point: u8) -> Option<(Decimal, &[u8])> {
        let (start, end) = (self.bounds[index] + 1, self.bounds[index + 1]);
        let negative = self.text[start] == b'-';
        let unsigned = self.text.get(start + usize::from(negative)..end)?;
        let window = self.text[..end].last_chunk()?;
        let magnitude = simd::trailing_digits(window, unsigned.len(), point)?;
        Some((
            Decimal {
                magnitude,
                negative,
            },
            unsigned,
        ))
    }
}
