//! A decoder for progressive JPEG that decodes only what a crop needs. Without DCT scaling, its
//! output matches libjpeg-turbo's.
//!
//! A progressive file has several scans, each of which holds some bits of some coefficients for the
//! whole image. `script` finds them all first. They are then decoded side by side, a row of blocks
//! at a time, so that only one row of coefficients is ever in memory, and nothing below the region
//! is decoded. The inverse DCT and all later steps are those of the baseline decoder.

mod ac;
mod coefficients;
mod dc;
mod rows;
mod script;
mod symbols;

use super::DecodeError;
use super::header::Segments;
use super::idct::{BLOCK_LEN, Block};
use super::region::Region;
use super::scan::Scan;
use crate::file::Need;
use crate::{RowSource, Simd};
use coefficients::Storage;
use rows::{BlockRow, ScanDecoder, dc_row};
use script::Script;
use symbols::Table;

/// The header of an 8-bit, progressive and Huffman-coded JPEG. It has one component, or three with
/// sampling factors of 1 or 2.
pub struct Header<'a> {
    pub width: usize,
    pub height: usize,
    /// The EXIF orientation, from 1 to 8.
    pub orientation: u8,
    frame: super::Header<'a>,
    segments: Segments<'a>,
    first_scan: &'a [u8],
}

impl<'a> Header<'a> {
    /// Reads a file up to its first scan. Returns `None` if it is unsupported or malformed.
    pub fn parse(file: &'a [u8]) -> Option<Self> {
        let (segments, frame, first_scan) = Segments::read_start(file)?;
        segments.is_progressive.then_some(Self {
            width: frame.width,
            height: frame.height,
            orientation: frame.orientation,
            frame,
            segments,
            first_scan,
        })
    }

    pub fn channels(&self) -> usize {
        self.frame.channels()
    }
}

/// Holds the working memory, which is reused from image to image.
#[derive(Default)]
pub struct Decoder {
    data: Scan,
    tables: Vec<Table>,
    /// The DC values of one row of MCUs.
    dc_values: Vec<i16>,
    /// The masks of one row of blocks, and the coefficients of those in the region.
    masks: Vec<u64>,
    blocks: Vec<Block>,
    region: Region,
}

impl Decoder {
    /// Decodes the pixels of `need`, and returns them with the factor by which they are reduced.
    ///
    /// The markers are always read to the end of the file, so a truncated file is rejected whatever
    /// the crop.
    pub fn decode(
        &mut self,
        simd: Simd,
        header: &Header,
        need: &Need,
    ) -> Result<(&mut dyn RowSource, usize), DecodeError> {
        let mut script = Script::read(header, &mut self.data)?;
        let scale_denom = self.region.prepare(&script.frame, need);
        let storages: Vec<_> = self.region.plane_idct_sizes().map(Storage::new).collect();
        if scale_denom > 1 {
            script.reduce(scale_denom, &storages);
        }
        self.decode_region(simd, &script, &storages)
            .ok_or(DecodeError::Unsupported)?;
        Ok((&mut self.region, scale_denom))
    }

    /// Returns the size of the working memory in bytes.
    pub fn memory_usage(&self) -> usize {
        self.data.memory_usage()
            + self.region.memory_usage()
            + self.tables.capacity() * size_of::<Table>()
            + self.blocks.capacity() * size_of::<Block>()
    }

    /// Returns `None` if the data is damaged.
    fn decode_region(&mut self, simd: Simd, script: &Script, storages: &[Storage]) -> Option<()> {
        let (frame, region) = (&script.frame, &mut self.region);
        self.tables.clear();
        let start = |header| ScanDecoder::new(frame, header, &self.data, &mut self.tables);
        let mut scans: Vec<_> = script.scans.iter().map(start).collect::<Option<_>>()?;
        self.dc_values.clear();
        self.dc_values.resize(dc_row(frame, frame.channels(), 0), 0);
        self.masks.resize(2 * region.across, 0);
        self.blocks.clear();
        self.blocks.resize(2 * region.columns.len(), [0; BLOCK_LEN]);
        for row in 0..region.rows.end {
            for scan in scans.iter_mut().filter(|scan| scan.header.band.first == 0) {
                let down = match scan.header.components[..] {
                    [(index, _)] => frame.components[index].down,
                    _ => 1,
                };
                for y in 0..down {
                    let values = &mut self.dc_values[dc_row(frame, 0, y)..];
                    scan.decode_dc(simd, &self.tables, row * down + y, values)?;
                }
            }
            let columns = match row < region.rows.start {
                true => 0..0,
                false => region.columns.clone(),
            };
            let mut in_mcu = 0..0;
            for (index, component) in frame.components.iter().enumerate() {
                let kept = columns.start * component.across..columns.end * component.across;
                for y in 0..component.down {
                    self.masks.fill(0);
                    let mut blocks = BlockRow {
                        storage: &storages[index],
                        masks: &mut self.masks,
                        kept: kept.clone(),
                        coefficients: &mut self.blocks[..kept.len()],
                    };
                    for scan in &mut scans {
                        if scan.header.band.first > 0 && scan.header.components[0].0 == index {
                            let y = row * component.down + y;
                            scan.decode_ac(simd, &self.tables, y, &mut blocks)?;
                        }
                    }
                    in_mcu = in_mcu.end..in_mcu.end + component.across;
                    if !kept.is_empty() {
                        let values = &self.dc_values[dc_row(frame, index, y) + kept.start..];
                        for (block, &value) in blocks.coefficients.iter_mut().zip(values) {
                            block[0] = value;
                        }
                        simd.run(
                            #[inline(always)]
                            || region.write_row(simd, row, in_mcu.clone(), blocks.coefficients),
                        );
                    }
                }
            }
        }
        Some(())
    }
}
