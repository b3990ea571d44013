//! Decodes the DC scans, which may interleave several components.

use std::ops::Range;

use super::symbols::{Reader, Table};

/// One block of each MCU of a DC scan.
#[derive(Clone, Copy)]
pub struct Slot {
    pub component: usize,
    /// The index of the block's Huffman table.
    pub table: usize,
    /// The index of the block's value for the first MCU of a row, and the change for each next one.
    pub start: usize,
    pub step: usize,
}

/// Consecutive MCUs of a DC scan within one row and one restart interval.
pub struct Mcus<'a> {
    pub slots: &'a [Slot],
    pub columns: Range<usize>,
    /// The position of the lowest bit that the scan holds.
    pub shift: u8,
    pub values: &'a mut [i16],
}

impl Mcus<'_> {
    /// Decodes a first scan. Returns `None` if the data is damaged.
    #[inline(always)]
    pub fn first(
        self,
        tables: &[Table],
        from: &mut Reader,
        predictors: &mut [i16; 3],
    ) -> Option<()> {
        let mut reader = *from;
        for column in self.columns {
            for slot in self.slots {
                reader.refill();
                let predictor = &mut predictors[slot.component];
                *predictor = predictor.wrapping_add(reader.symbol(&tables[slot.table])?.1);
                self.values[slot.start + column * slot.step] = *predictor << self.shift;
            }
        }
        *from = reader;
        Some(())
    }

    /// Decodes a refinement scan, which holds one plain bit for each block.
    #[inline(always)]
    pub fn refine(self, from: &mut Reader) {
        let mut reader = *from;
        for column in self.columns {
            let mut bits = 0;
            reader.refill();
            reader.append_bits(0, self.slots.len() as u32, &mut bits);
            for slot in self.slots.iter().rev() {
                self.values[slot.start + column * slot.step] |= (bits as i16 & 1) << self.shift;
                bits >>= 1;
            }
        }
        *from = reader;
    }
}
