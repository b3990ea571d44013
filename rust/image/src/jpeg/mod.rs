//! A decoder for baseline JPEG that reads only what a crop needs. Its pixels are libjpeg-turbo's.
//!
//! First a point is found from which each row of the crop can be decoded: in the seek index, at a
//! restart marker, or by walking the stream (`walk`). The rows are then independent, and several
//! are decoded at a time (`blocks`) onto a `canvas`, from which the resizer pulls its pixels.

/// Repeats `$body` with `$index` counting up to the constant `$count`, which is at most 6. Unlike
/// a loop this is always unrolled, so that arrays indexed by `$index` can live in registers.
macro_rules! each {
    ($index:tt in $count:expr, $body:expr) => {
        each!($index, $count, $body, 0 1 2 3 4 5)
    };
    ($index:tt, $count:expr, $body:expr, $($value:literal)*) => {{
        $(if let Some($index) = (0..$count).nth($value) {
            $body;
        })*
    }};
}

mod blocks;
mod canvas;
mod color;
mod exif;
mod header;
mod huffman;
mod idct;
mod scan;
pub mod seek;
mod states;
mod walk;

use crate::{Resizer, Simd, Target, View};
use blocks::{Point, Reader, Run};
use canvas::Canvas;
pub use header::Header;
use huffman::Codes;
use idct::Shape;
use scan::Scan;
use walk::Walker;

/// DCT scaling leaves at least this many pixels for each output pixel, each way.
const OVERSAMPLING: f64 = 2.0;

/// Why a file with a sound header was not decoded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// It is unusual, and a general decoder should judge it.
    Unsupported = 1,
    /// It ends without the marker that ends a picture.
    Unterminated = 2,
    /// Its data runs out before its last block.
    Short = 3,
}

/// What is wanted of a file.
#[derive(Clone, Copy)]
pub struct Request<'a> {
    /// A view of the stored picture, which it must fit.
    pub view: View,
    pub dct_scaling: bool,
    /// The file's points from the seek index, if it has any.
    pub points: &'a [u64],
}

/// Holds the working memory and the tables, which are reused from picture to picture.
#[derive(Default)]
pub struct Decoder {
    pub resizer: Resizer,
    scan: Scan,
    codes: Codes,
    walker: Walker,
    reader: Reader,
    canvas: Canvas,
}

impl Decoder {
    /// Decodes to grey if `target` has one channel.
    pub fn decode(
        &mut self,
        simd: Simd,
        header: &Header,
        request: Request,
        target: &mut Target,
    ) -> Result<(), Refusal> {
        let spare = request.view.x.scale().min(request.view.y.scale()) / OVERSAMPLING;
        let allowed = |shrink: &usize| request.dct_scaling && *shrink as f64 <= spare;
        let shrink = [8, 4, 2].into_iter().find(allowed).unwrap_or(1);
        let view = request.view.shrunk(shrink);
        self.load(header)?;
        self.canvas
            .prepare(header, &view, shrink, target.channels == 1);
        self.prepare(simd, &self.canvas.shapes());
        let starts = self.starts(simd, header, request.points)?;
        let runs = self.runs(header, starts);
        let (canvas, bits) = (&mut self.canvas, self.scan.bits());
        simd.run(
            #[inline(always)]
            || {
                self.reader.read(
                    simd,
                    &self.codes,
                    bits,
                    &runs,
                    #[inline(always)]
                    |first, predictors, blocks| canvas.draw(simd, first, predictors, blocks),
                )
            },
        )?;
        self.resizer.resize(simd, canvas, &view, target);
        Ok(())
    }

    /// The points for the seek index of a file of `size` bytes. `None` if it is damaged or would
    /// not gain from any.
    pub fn points(&mut self, simd: Simd, header: &Header, size: usize) -> Option<Vec<u64>> {
        let ((across, down), count) = (header.grid(), seek::per_row(header, size));
        if count == 0 {
            return None;
        }
        self.load(header).ok()?;
        self.prepare(simd, &vec![Shape(8); self.codes.of_block.len()]);
        let mcu = |point| point / count * across + seek::column(point % count, count, across);
        let mcus: Vec<_> = (0..down * count).map(mcu).collect();
        let points = self.locate(simd, header, 0, &mcus).ok()?;
        points.into_iter().map(seek::pack).collect()
    }

    /// The bytes of working memory held.
    pub fn memory(&self) -> usize {
        self.resizer.memory() + self.scan.memory() + self.walker.memory() + self.canvas.memory()
    }

    fn load(&mut self, header: &Header) -> Result<(), Refusal> {
        self.codes.load(header).ok_or(Refusal::Unsupported)?;
        self.scan.load(header)?;
        // No block is shorter than two bits. This spares the memory for a size that cannot be true.
        let (across, down) = header.grid();
        match across * down * self.codes.of_block.len() <= 4 * header.scan.len() {
            true => Ok(()),
            false => Err(Refusal::Short),
        }
    }

    fn prepare(&mut self, simd: Simd, shapes: &[Shape]) {
        simd.run(
            #[inline(always)]
            || self.reader.prepare(&self.codes, shapes),
        )
    }

    /// For each row of the canvas, an MCU at or before its first one, and that MCU's point.
    ///
    /// The end of the data is always checked, here or when the index was made, so a file that is
    /// cut short is refused whatever the crop.
    fn starts(
        &mut self,
        simd: Simd,
        header: &Header,
        indexed: &[u64],
    ) -> Result<Vec<(usize, Point)>, Refusal> {
        let ((across, down), left) = (header.grid(), self.canvas.columns.start);
        let (rows, count) = (self.canvas.rows.clone(), indexed.len() / down);
        let mut columns = (0..count).map(|index| (index, seek::column(index, count, across)));
        if let Some((index, column)) = columns.rfind(|&(_, column)| column <= left) {
            let point = |row: usize| seek::unpack(indexed[row * count + index]);
            return Ok(rows
                .map(|row| (row * across + column, point(row)))
                .collect());
        }
        let mcus: Vec<_> = rows.map(|row| row * across + left).collect();
        if header.interval > 2 * across {
            let points = self.locate(simd, header, 0, &mcus)?;
            return Ok(mcus.into_iter().zip(points).collect());
        }
        self.locate(simd, header, (across * down - 1) / header.interval, &[])?;
        Ok(mcus.iter().map(|mcu| self.restart(header, *mcu)).collect())
    }

    /// The first MCU and the point of the restart interval that holds `mcu`.
    fn restart(&self, header: &Header, mcu: usize) -> (usize, Point) {
        let index = mcu / header.interval;
        let point = Point {
            position: self.scan.interval(index).start,
            predictors: [0; 3],
        };
        (index * header.interval, point)
    }

    /// Walks the restart intervals from `first` on, and returns the points of `mcus`, which rise.
    fn locate(
        &mut self,
        simd: Simd,
        header: &Header,
        first: usize,
        mcus: &[usize],
    ) -> Result<Vec<Point>, Refusal> {
        let (across, down) = header.grid();
        let components: Vec<_> = header.blocks().collect();
        let (codes, bits, size) = (&self.codes, self.scan.bits(), components.len());
        let mut points = Vec::with_capacity(mcus.len());
        simd.run(
            #[inline(always)]
            || {
                self.walker.prepare(codes);
                for index in first..(across * down).div_ceil(header.interval) {
                    let base = index * header.interval;
                    let count = header.interval.min(across * down - base);
                    let starts = self.walker.walk(
                        simd,
                        codes,
                        bits,
                        self.scan.interval(index),
                        count * size,
                    )?;
                    let (mut predictors, mut done) = ([0i16; 3], 0);
                    while let Some(&mcu) = mcus.get(points.len()).filter(|&&mcu| mcu < base + count)
                    {
                        let passed = &starts[done..(mcu - base) * size];
                        for (block, &component) in components.iter().enumerate() {
                            let starts = passed.chunks_exact(size).map(|mcu| mcu[block]);
                            let sum =
                                self.reader
                                    .differences(codes, codes.of_block[block], bits, starts);
                            predictors[component] = predictors[component].wrapping_add(sum);
                        }
                        done += passed.len();
                        let position = starts[done] as usize;
                        points.push(Point {
                            position,
                            predictors,
                        });
                    }
                }
                Ok(points)
            },
        )
    }

    /// The runs that cover the canvas, given the result of `starts`.
    fn runs(&self, header: &Header, starts: Vec<(usize, Point)>) -> Vec<Run> {
        let (across, columns) = (header.grid().0, &self.canvas.columns);
        let mut runs: Vec<Run> = Vec::with_capacity(starts.len());
        for (row, known) in self.canvas.rows.clone().zip(starts) {
            let mut wanted = row * across + columns.start..row * across + columns.end;
            while !wanted.is_empty() {
                let restart = self.restart(header, wanted.start);
                let (start, from) = if known.0 > restart.0 { known } else { restart };
                wanted.start = wanted.end.min(restart.0 + header.interval);
                match runs.last_mut() {
                    Some(last) if last.mcus.end > start => last.mcus.end = wanted.start,
                    _ => runs.push(Run {
                        from,
                        mcus: start..wanted.start,
                        limit: self.scan.interval(start / header.interval).end,
                    }),
                }
            }
        }
        runs
    }
}

/// Marks the branch that calls it as rare.
#[cold]
#[inline(always)]
fn cold() {}
