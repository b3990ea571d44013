//! A decoder for baseline JPEG that decodes only what a crop needs. Its output matches
//! libjpeg-turbo's.
//!
//! An MCU (minimum coded unit) is the group of 8x8 blocks, from all components, that cover one tile
//! of the image. Decoding has three steps:
//!
//! 1. For each row of MCUs in the crop, a position is found from which decoding can start. It comes
//!    from the seek index (`seek`), from a restart marker, or from a fast pass over the Huffman
//!    stream (`locator`).
//! 2. The rows are then independent, and several are decoded at once (`runs`).
//! 3. The inverse DCT writes their samples to a `region`, from which the resizer reads.
//!
//! The fast pass finds the start of every block. With DCT scaling, only the first coefficients of a
//! block are needed, so `reduced` uses those positions to skip the others.

/// Repeats `$body` with `$index` counting up to the constant `$count`, which is at most 6. Unlike
/// a loop this is always unrolled, so that arrays indexed by `$index` can live in registers.
macro_rules! unroll {
    ($index:tt in $count:expr, $body:expr) => {
        unroll!($index, $count, $body, 0 1 2 3 4 5)
    };
    ($index:tt, $count:expr, $body:expr, $($value:literal)*) => {{
        $(if let Some($index) = (0..$count).nth($value) {
            $body;
        })*
    }};
}

mod color;
mod cursor;
mod exif;
mod header;
mod huffman;
mod idct;
mod locator;
pub mod progressive;
mod reduced;
mod region;
mod runs;
mod scan;
pub mod seek;
mod states;
mod tables;

use bytemuck::zeroed_box;

pub use crate::file::DecodeError;
use crate::file::Need;
use crate::{RowSource, Simd};
use cursor::Stream;
pub use header::Header;
use huffman::HuffmanTables;
use idct::IdctSize;
use locator::BlockLocator;
use reduced::ReducedDecoder;
use region::Region;
use runs::{Run, RunDecoder, SeekPoint};
use scan::Scan;
use tables::DecodeTables;

/// Holds the working memory and the tables, which are reused from image to image.
pub struct Decoder {
    scan: Scan,
    codes: HuffmanTables,
    tables: Box<DecodeTables>,
    locator: BlockLocator,
    run_decoder: Box<RunDecoder>,
    reduced_decoder: Box<ReducedDecoder>,
    region: Region,
}

impl Default for Decoder {
    fn default() -> Self {
        Self {
            scan: Scan::default(),
            codes: HuffmanTables::default(),
            tables: zeroed_box(),
            locator: BlockLocator::default(),
            run_decoder: zeroed_box(),
            reduced_decoder: zeroed_box(),
            region: Region::default(),
        }
    }
}

impl Decoder {
    /// Decodes what is needed of an image. Returns its pixels, and the factor by which they are
    /// reduced. `points` are the file's packed points from the seek index, or an empty slice.
    pub fn decode(
        &mut self,
        simd: Simd,
        header: &Header,
        need: &Need,
        points: &[u64],
    ) -> Result<(&mut dyn RowSource, usize), DecodeError> {
        self.load(header)?;
        let scale_denom = self.region.prepare(header, need);
        self.prepare(simd, &self.region.idct_sizes());
        self.decode_region(simd, header, points, scale_denom > 1)?;
        Ok((&mut self.region, scale_denom))
    }

    /// Computes the packed seek points for a file of `file_size` bytes. Returns `None` if the file
    /// is corrupt or would not benefit from them.
    pub fn points(&mut self, simd: Simd, header: &Header, file_size: usize) -> Option<Vec<u64>> {
        let ((across, down), points_in_row) =
            (header.mcu_counts(), seek::points_per_row(header, file_size));
        if points_in_row == 0 {
            return None;
        }
        self.load(header).ok()?;
        self.prepare(simd, &vec![IdctSize(8); self.codes.pair_of_block.len()]);
        let mcu = |point| {
            point / points_in_row * across
                + seek::column(point % points_in_row, points_in_row, across)
        };
        let mcus: Vec<_> = (0..down * points_in_row).map(mcu).collect();
        let stream = Stream {
            header,
            scan: &self.scan,
            codes: &self.codes,
            tables: &self.tables,
        };
        let points = stream.seek_points(simd, &mut self.locator, 0, &mcus).ok()?;
        points.into_iter().map(seek::pack).collect()
    }

    /// Returns the size of the working memory in bytes.
    pub fn memory_usage(&self) -> usize {
        self.scan.memory_usage() + self.locator.memory_usage() + self.region.memory_usage()
    }

    fn load(&mut self, header: &Header) -> Result<(), DecodeError> {
        self.codes.load(header).ok_or(DecodeError::Unsupported)?;
        self.scan.load(header)?;
        // A block takes at least two bits. Rejecting impossible dimensions here avoids allocating
        // memory for them.
        let (across, down) = header.mcu_counts();
        match across * down * self.codes.pair_of_block.len() <= 4 * header.scan.len() {
            true => Ok(()),
            false => Err(DecodeError::Truncated),
        }
    }

    fn prepare(&mut self, simd: Simd, idct_sizes: &[IdctSize]) {
        simd.run(
            #[inline(always)]
            || self.tables.prepare(&self.codes, idct_sizes),
        )
    }

    /// Decodes the MCUs of the region. The end of the data is always checked, either here or when
    /// the index was built, so a truncated file is rejected whatever the crop.
    fn decode_region(
        &mut self,
        simd: Simd,
        header: &Header,
        index_points: &[u64],
        is_downscaled: bool,
    ) -> Result<(), DecodeError> {
        let stream = Stream {
            header,
            scan: &self.scan,
            codes: &self.codes,
            tables: &self.tables,
        };
        let (locator, region, (across, down)) =
            (&mut self.locator, &mut self.region, header.mcu_counts());
        let first_mcus = region
            .rows
            .clone()
            .map(|row| row * across + region.columns.start);
        let starts = if let Some(starts) = starts_from_index(header, region, index_points) {
            starts
        } else if header.interval <= 2 * across {
            // Restart markers are frequent enough to start from. Only the last interval is checked.
            stream.for_each_interval(
                simd,
                locator,
                (across * down - 1) / header.interval,
                |_| {},
            )?;
            first_mcus.map(|mcu| restart_point(stream, mcu)).collect()
        } else if is_downscaled {
            return stream.for_each_interval(simd, locator, 0, |cursor| {
                self.reduced_decoder.decode_region(simd, cursor, region)
            });
        } else {
            let mcus: Vec<_> = first_mcus.collect();
            let points = stream.seek_points(simd, locator, 0, &mcus)?;
            mcus.into_iter().zip(points).collect()
        };
        let runs = plan_runs(stream, region, starts);
        simd.run(
            #[inline(always)]
            || {
                self.run_decoder.decode(
                    simd,
                    stream,
                    &runs,
                    #[inline(always)]
                    |first, predictors, blocks| {
                        region.write_blocks(simd, first, predictors, blocks)
                    },
                )
            },
        )
    }
}

/// For each row of the region, an MCU at or before the row's first MCU, and its seek point.
type RowStarts = Vec<(usize, SeekPoint)>;

/// Returns the nearest indexed point at or before the region in each of its rows, or `None` if
/// there are no points.
fn starts_from_index(header: &Header, region: &Region, index_points: &[u64]) -> Option<RowStarts> {
    let (across, down) = header.mcu_counts();
    let count = index_points.len() / down;
    let mut columns = (0..count).map(|index| (index, seek::column(index, count, across)));
    let (index, column) = columns.rfind(|&(_, column)| column <= region.columns.start)?;
    let point = |row: usize| seek::unpack(index_points[row * count + index]);
    let start = |row| (row * across + column, point(row));
    Some(region.rows.clone().map(start).collect())
}

/// Returns the first MCU and the seek point of the restart interval that holds `mcu`.
fn restart_point(stream: Stream, mcu: usize) -> (usize, SeekPoint) {
    let index = mcu / stream.header.interval;
    let point = SeekPoint {
        position: stream.scan.interval(index).start,
        predictors: [0; 3],
    };
    (index * stream.header.interval, point)
}

/// Returns the runs of MCUs that must be decoded to cover the region.
fn plan_runs(stream: Stream, region: &Region, starts: RowStarts) -> Vec<Run> {
    let (across, columns, interval) = (region.across, &region.columns, stream.header.interval);
    let mut runs: Vec<Run> = Vec::with_capacity(starts.len());
    for (row, row_start) in region.rows.clone().zip(starts) {
        let mut needed = row * across + columns.start..row * across + columns.end;
        while !needed.is_empty() {
            let restart_point = restart_point(stream, needed.start);
            let (start, from) = if row_start.0 > restart_point.0 {
                row_start
            } else {
                restart_point
            };
            needed.start = needed.end.min(restart_point.0 + interval);
            match runs.last_mut() {
                Some(last) if last.mcus.end > start => last.mcus.end = needed.start,
                _ => runs.push(Run {
                    from,
                    mcus: start..needed.start,
                    end_bit: stream.scan.interval(start / interval).end,
                }),
            }
        }
    }
    runs
}

/// Marks the branch that calls it as rare.
#[cold]
#[inline(always)]
fn cold() {}
