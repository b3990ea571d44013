//! Steps through one scan, a row of its MCUs at a time.

use std::ops::Range;

use super::coefficients::Storage;
use super::script::ScanHeader;
use super::symbols::{Reader, Table};
use super::{ac, dc};
use crate::Simd;
use crate::jpeg::Header;
use crate::jpeg::idct::Block;
use crate::jpeg::scan::Scan;

/// Returns the index at which a component's row of blocks starts among the DC values of a row of
/// MCUs. An MCU has at most two blocks of a component in each direction.
pub fn dc_row(frame: &Header, component: usize, y: usize) -> usize {
    (2 * component + y) * 2 * frame.mcu_counts().0
}

/// What the scans of a component have given for one row of its blocks.
pub struct BlockRow<'a> {
    pub storage: &'a Storage,
    pub masks: &'a mut [u64],
    /// The columns of the blocks that the output needs, and their coefficients.
    pub kept: Range<usize>,
    pub coefficients: &'a mut [Block],
}

pub struct ScanDecoder<'a> {
    pub header: &'a ScanHeader<'a>,
    data: &'a Scan,
    /// The index of the scan's first Huffman table.
    table: usize,
    slots: Vec<dc::Slot>,
    reader: Reader<'a>,
    /// The number of MCUs that are left in the restart interval, and the bit at which it ends.
    mcus_left: usize,
    end_bit: usize,
    predictors: [i16; 3],
    /// The number of coming blocks whose band has ended already.
    ended: usize,
}

impl<'a> ScanDecoder<'a> {
    /// Adds the scan's Huffman tables to `tables`. Returns `None` if one is invalid.
    pub fn new(
        frame: &Header,
        header: &'a ScanHeader,
        data: &'a Scan,
        tables: &mut Vec<Table>,
    ) -> Option<Self> {
        let (first_table, is_dc, mut slots) = (tables.len(), header.band.first == 0, Vec::new());
        for &(component, stored) in &header.components {
            let (across, down) = match (header.components.len(), frame.components[component]) {
                (1, _) => (1, 1),
                (_, component) => (component.across, component.down),
            };
            slots.extend((0..across * down).map(|block| dc::Slot {
                component,
                table: tables.len(),
                start: dc_row(frame, component, block / across) + block % across,
                step: across,
            }));
            if let Some(stored) = stored {
                tables.push(Table::new(stored, is_dc)?);
            }
        }
        Some(Self {
            header,
            data,
            table: first_table,
            slots,
            reader: Reader::at(data.bits(), 0),
            mcus_left: 0,
            end_bit: 0,
            predictors: [0; 3],
            ended: 0,
        })
    }

    /// Decodes row `y` of a DC scan into `values`. Returns `None` if the data is damaged.
    pub fn decode_dc(
        &mut self,
        simd: Simd,
        tables: &[Table],
        y: usize,
        values: &mut [i16],
    ) -> Option<()> {
        self.for_each_part(y, &(0..0), |scan, columns| {
            let mcus = dc::Mcus {
                slots: &scan.slots,
                columns,
                shift: scan.header.band.shift,
                values,
            };
            simd.run(
                #[inline(always)]
                || match scan.header.is_refinement {
                    false => mcus.first(tables, &mut scan.reader, &mut scan.predictors),
                    true => {
                        mcus.refine(&mut scan.reader);
                        Some(())
                    }
                },
            )
        })
    }

    /// Decodes row `y` of an AC scan into `row`. Returns `None` if the data is damaged.
    pub fn decode_ac(
        &mut self,
        simd: Simd,
        tables: &[Table],
        y: usize,
        row: &mut BlockRow,
    ) -> Option<()> {
        let kept = match self.header.band.mask() & row.storage.used {
            0 => 0..0,
            _ => row.kept.clone(),
        };
        self.for_each_part(y, &kept, |scan, columns| {
            let keep = kept.contains(&columns.start);
            let blocks = ac::Blocks {
                table: &tables[scan.table],
                band: scan.header.band,
                storage: row.storage,
                coefficients: &mut row.coefficients
                    [if keep { columns.start - kept.start } else { 0 }..],
                masks: &mut row.masks[columns],
            };
            let (reader, ended) = (&mut scan.reader, &mut scan.ended);
            // Each loop is compiled as a function of its own, so that it has all the registers.
            match (scan.header.is_refinement, keep) {
                (false, false) => simd.run(
                    #[inline(always)]
                    || blocks.first::<false>(reader, ended),
                ),
                (false, true) => simd.run(
                    #[inline(always)]
                    || blocks.first::<true>(reader, ended),
                ),
                (true, false) => simd.run(
                    #[inline(always)]
                    || blocks.refine::<false>(simd, reader, ended),
                ),
                (true, true) => simd.run(
                    #[inline(always)]
                    || blocks.refine::<true>(simd, reader, ended),
                ),
            }
        })
    }

    /// Divides row `y` at the restart markers and at the edges of `kept`, and calls `decode` with
    /// the columns of each part.
    fn for_each_part(
        &mut self,
        y: usize,
        kept: &Range<usize>,
        mut decode: impl FnMut(&mut Self, Range<usize>) -> Option<()>,
    ) -> Option<()> {
        let ((across, down), interval) = (self.header.mcu_counts, self.header.interval);
        // The last row of the frame's MCUs can have a row of blocks that this scan lacks.
        let (mut x, across) = (0, if y < down { across } else { 0 });
        while x < across {
            if self.mcus_left == 0 {
                let number = self.header.first_interval + (y * across + x) / interval;
                let bits = self.data.interval(number);
                (self.reader, self.end_bit) = (Reader::at(self.data.bits(), bits.start), bits.end);
                (self.mcus_left, self.predictors, self.ended) = (interval, [0; 3], 0);
            }
            let edges = [kept.start, kept.end, x + self.mcus_left];
            let end = edges
                .into_iter()
                .filter(|&edge| edge > x)
                .fold(across, usize::min);
            decode(self, x..end).filter(|()| self.reader.position() <= self.end_bit)?;
            (self.mcus_left, x) = (self.mcus_left - (end - x), end);
        }
        Some(())
    }
}
