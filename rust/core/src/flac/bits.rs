//! Reads integers and Rice codes from a stream of bits.

use super::table::Row;

/// The minimum number of valid bits that `BitReader::peek` returns.
const PEEK_BITS: u32 = 57;

/// A big-endian bit reader that returns zeros past the end of the data. A frame that overruns the
/// data is still rejected, because its checksum cannot be read.
pub struct BitReader<'a> {
    pub data: &'a [u8],
    pub at: usize,
}

impl BitReader<'_> {
    #[inline(always)]
    pub fn peek(&self) -> u64 {
        let rest = self.data.get(self.at / 8..).unwrap_or_default();
        let bytes = rest.first_chunk().copied().unwrap_or_else(|| {
            let mut padded = [0; 8];
            padded[..rest.len()].copy_from_slice(rest);
            padded
        });
        u64::from_be_bytes(bytes) << (self.at % 8)
    }

    pub fn take(&mut self, count: u32) -> u32 {
        let value = self.peek() >> 32 >> (32 - count);
        self.at += count as usize;
        value as u32
    }

    pub fn signed(&mut self, count: u32) -> i32 {
        (i64::from(self.take(count)) << 32 << (32 - count) >> 32 >> (32 - count)) as i32
    }

    pub fn unary(&mut self) -> Option<u32> {
        let start = self.at;
        while self.at / 8 < self.data.len() {
            let zeros = self.peek().leading_zeros().min(PEEK_BITS);
            self.at += zeros as usize;
            if zeros < PEEK_BITS {
                self.at += 1;
                return (self.at - 1 - start).try_into().ok();
            }
        }
        None
    }

    /// Fills a lane with signed integers of `depth` bits.
    pub fn integers(&mut self, depth: u32, out: &mut [Row], lane: usize) {
        out.iter_mut()
            .for_each(|row| row[lane] = self.signed(depth));
    }

    /// Fills a lane with Rice-coded values.
    #[inline(always)]
    pub fn rice(&mut self, parameter: u32, out: &mut [Row], lane: usize) -> Option<()> {
        let signed = |zigzag: u32| (zigzag >> 1) as i32 ^ -((zigzag & 1) as i32);
        let (groups, rest) = out.as_chunks_mut::<4>();
        // Local copies stay in registers.
        let (data, mut at) = (self.data, self.at);
        for group in groups {
            // Four codes usually fit in one load. A word of zeros stands for the end of the data.
            let bytes = data.get(at / 8..at / 8 + 8).and_then(<[u8]>::first_chunk);
            let mut word = bytes.map_or(0, |&bytes| u64::from_be_bytes(bytes) << (at % 8));
            let mut used = 0;
            let codes = [(); 4].map(|()| {
                let zeros = word.leading_zeros();
                let length = zeros + 1 + parameter;
                word = word.rotate_left(length);
                used += length;
                zeros << parameter | word as u32 & ((1 << parameter) - 1)
            });
            let codes = if used <= PEEK_BITS {
                at += used as usize;
                codes
            } else {
                self.at = at;
                let codes = self.long_codes(parameter)?;
                at = self.at;
                codes
            };
            for (row, code) in group.iter_mut().zip(codes) {
                row[lane] = signed(code);
            }
        }
        self.at = at;
        for row in rest {
            row[lane] = signed(self.code(parameter)?);
        }
        Some(())
    }

    #[cold]
    #[inline(never)]
    fn long_codes(&mut self, parameter: u32) -> Option<[u32; 4]> {
        let mut code = || self.code(parameter);
        Some([code()?, code()?, code()?, code()?])
    }

    #[inline(always)]
    fn code(&mut self, parameter: u32) -> Option<u32> {
        let word = self.peek();
        let zeros = (word | 1).leading_zeros();
        let length = zeros + 1 + parameter;
        if length > PEEK_BITS {
            return Some(self.unary()? << parameter | self.take(parameter));
        }
        self.at += length as usize;
        Some(zeros << parameter | word.rotate_left(length) as u32 & ((1 << parameter) - 1))
    }
}
