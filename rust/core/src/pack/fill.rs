//! Writes the fields of packs. Each function returns `None` if a piece lies outside its buffers.

use std::ops::Range;

use super::span;

/// The pieces of packs of `length` tokens, as `stoker.dataset.ops.pack.layout.Layout` has them.
#[derive(Clone, Copy)]
pub struct Pieces<'a> {
    pub segments: &'a [i64],
    pub targets: &'a [i64],
    pub sizes: &'a [i64],
    pub starts: &'a [i64],
    pub lengths: &'a [i64],
    pub packs: &'a [i64],
    pub length: i64,
}

/// The tokens of one field. Piece `i`'s row starts at token `starts[i]` of `buffers[which[i]]`.
pub struct Tokens<'a> {
    pub buffers: &'a [&'a [u8]],
    pub which: &'a [i64],
    pub starts: &'a [i64],
    /// The bytes of one token, as in the next two.
    pub pad: &'a [u8],
    /// It follows a row whose piece extends past its end.
    pub separator: Option<&'a [u8]>,
    /// It replaces the first token of each piece.
    pub first: Option<&'a [u8]>,
}

impl Pieces<'_> {
    /// Returns the tokens of the output that a piece takes, and the padding that follows it.
    fn places(&self, piece: usize) -> Option<(Range<usize>, Range<usize>)> {
        let own = span(*self.targets.get(piece)?, *self.sizes.get(piece)?)?;
        let pack = self.packs[piece];
        let end = match self.packs.get(piece + 1) == Some(&pack) {
            true => own.end,
            false => span(pack.checked_mul(self.length)?, self.length)?.end,
        };
        Some((own.clone(), own.end..end))
    }

    pub fn write_tokens(&self, tokens: &Tokens<'_>, out: &mut [u8]) -> Option<()> {
        let width = tokens.pad.len();
        let bytes = |items: Range<usize>| {
            Some(items.start.checked_mul(width)?..items.end.checked_mul(width)?)
        };
        for piece in 0..self.packs.len() {
            let (own, padding) = self.places(piece)?;
            let (start, mut size) = (*self.starts.get(piece)?, self.sizes[piece]);
            if tokens.separator.is_some() {
                size = size.min(self.lengths.get(piece)?.checked_sub(start)?);
            }
            let buffer = tokens.buffers.get(*tokens.which.get(piece)? as usize)?;
            let start = tokens.starts.get(piece)?.checked_add(start)?;
            let source = buffer.get(bytes(span(start, size)?)?)?;
            let target = out.get_mut(bytes(own)?)?;
            let (copied, rest) = target.split_at_mut_checked(source.len())?;
            copied.copy_from_slice(source);
            repeat(tokens.separator.unwrap_or_default(), rest)?;
            if let (Some(first), Some(target)) = (tokens.first, target.get_mut(..width)) {
                repeat(first, target)?;
            }
            repeat(tokens.pad, out.get_mut(bytes(padding)?)?)?;
        }
        Some(())
    }

    pub fn write_positions(&self, out: &mut [i32]) -> Option<()> {
        self.write_added(out, |_, out| {
            (out.iter_mut().enumerate()).for_each(|(position, item)| *item = position as i32);
            Some(())
        })
    }

    pub fn write_segments(&self, out: &mut [i32]) -> Option<()> {
        self.write_added(out, |piece, out| {
            out.fill(i32::try_from(*self.segments.get(piece)?).ok()?);
            Some(())
        })
    }

    pub fn write_mask(&self, out: &mut [bool]) -> Option<()> {
        self.write_added(out, |_, out| {
            out.fill(true);
            Some(())
        })
    }

    /// Writes a field that is 0 in the padding.
    fn write_added<T: Copy + Default>(
        &self,
        out: &mut [T],
        write: impl Fn(usize, &mut [T]) -> Option<()>,
    ) -> Option<()> {
        for piece in 0..self.packs.len() {
            let (own, padding) = self.places(piece)?;
            write(piece, out.get_mut(own)?)?;
            out.get_mut(padding)?.fill(T::default());
        }
        Some(())
    }
}

/// Fills `out` with copies of a token, doubling the filled part each time.
fn repeat(token: &[u8], out: &mut [u8]) -> Option<()> {
    if out.is_empty() {
        return Some(());
    }
    (out.len().checked_rem(token.len())? == 0).then_some(())?;
    out[..token.len()].copy_from_slice(token);
    let mut filled = token.len();
    while filled < out.len() {
        let count = filled.min(out.len() - filled);
        out.copy_within(..count, filled);
        filled += count;
    }
    Some(())
}
