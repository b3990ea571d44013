//! A decoder for baseline JPEG that reads only what a crop needs. Its pixels are libjpeg-turbo's.
//!
//! First a point is found from which each row of the crop can be decoded: in the seek index, at a
//! restart marker, or by walking the stream (`walk`). The rows are then independent, and several
//! are decoded at a time (`blocks`) onto a `canvas`, from which the resizer pulls its pixels.
//!
//! The walk finds every block, not just every row. At a reduced size, where only a block's first
//! coefficients count, the `picker` uses that to leave the others unread.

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
mod cursor;
mod exif;
mod header;
mod huffman;
mod idct;
mod picker;
mod scan;
pub mod seek;
mod states;
mod values;
mod walk;

use bytemuck::zeroed_box;

use crate::{Resizer, Simd, Target, View};
use blocks::{Point, Reader, Run};
use canvas::Canvas;
use cursor::Stream;
pub use header::Header;
use huffman::Codes;
use idct::Shape;
use picker::Picker;
use scan::Scan;
use values::Values;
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
pub struct Decoder {
    pub resizer: Resizer,
    scan: Scan,
    codes: Codes,
    values: Box<Values>,
    walker: Walker,
    reader: Box<Reader>,
    picker: Box<Picker>,
    canvas: Canvas,
}

impl Default for Decoder {
    fn default() -> Self {
        Self {
            resizer: Resizer::default(),
            scan: Scan::default(),
            codes: Codes::default(),
            values: zeroed_box(),
            walker: Walker::default(),
            reader: zeroed_box(),
            picker: zeroed_box(),
            canvas: Canvas::default(),
        }
    }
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
        self.draw(simd, header, request.points, shrink > 1)?;
        self.resizer.resize(simd, &mut self.canvas, &view, target);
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
        let stream = Stream {
            header,
            scan: &self.scan,
            codes: &self.codes,
            values: &self.values,
        };
        let points = stream.locate(simd, &mut self.walker, 0, &mcus).ok()?;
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
            || self.values.prepare(&self.codes, shapes),
        )
    }

    /// Fills the canvas. The end of the data is always checked, here or when the index was made, so
    /// a file that is cut short is refused whatever the crop.
    fn draw(
        &mut self,
        simd: Simd,
        header: &Header,
        indexed: &[u64],
        reduced: bool,
    ) -> Result<(), Refusal> {
        let stream = Stream {
            header,
            scan: &self.scan,
            codes: &self.codes,
            values: &self.values,
        };
        let (walker, canvas, (across, down)) = (&mut self.walker, &mut self.canvas, header.grid());
        let firsts = canvas
            .rows
            .clone()
            .map(|row| row * across + canvas.columns.start);
        let starts = if let Some(starts) = from_index(header, canvas, indexed) {
            starts
        } else if header.interval <= 2 * across {
            stream.walk(simd, walker, (across * down - 1) / header.interval, |_| {})?;
            firsts.map(|mcu| restart(stream, mcu)).collect()
        } else if reduced {
            return stream.walk(simd, walker, 0, |cursor| {
                self.picker.draw(simd, cursor, canvas)
            });
        } else {
            let mcus: Vec<_> = firsts.collect();
            let points = stream.locate(simd, walker, 0, &mcus)?;
            mcus.into_iter().zip(points).collect()
        };
        let runs = runs(stream, canvas, starts);
        simd.run(
            #[inline(always)]
            || {
                self.reader.read(
                    simd,
                    stream,
                    &runs,
                    #[inline(always)]
                    |first, predictors, blocks| canvas.draw(simd, first, predictors, blocks),
                )
            },
        )
    }
}

/// For each row of the canvas, an MCU at or before its first one, and that MCU's point.
type Starts = Vec<(usize, Point)>;

fn from_index(header: &Header, canvas: &Canvas, indexed: &[u64]) -> Option<Starts> {
    let (across, down) = header.grid();
    let count = indexed.len() / down;
    let mut columns = (0..count).map(|index| (index, seek::column(index, count, across)));
    let (index, column) = columns.rfind(|&(_, column)| column <= canvas.columns.start)?;
    let point = |row: usize| seek::unpack(indexed[row * count + index]);
    let start = |row| (row * across + column, point(row));
    Some(canvas.rows.clone().map(start).collect())
}

/// The first MCU and the point of the restart interval that holds `mcu`.
fn restart(stream: Stream, mcu: usize) -> (usize, Point) {
    let index = mcu / stream.header.interval;
    let point = Point {
        position: stream.scan.interval(index).start,
        predictors: [0; 3],
    };
    (index * stream.header.interval, point)
}

/// The runs that cover the canvas.
fn runs(stream: Stream, canvas: &Canvas, starts: Starts) -> Vec<Run> {
    let (across, columns, interval) = (canvas.across, &canvas.columns, stream.header.interval);
    let mut runs: Vec<Run> = Vec::with_capacity(starts.len());
    for (row, known) in canvas.rows.clone().zip(starts) {
        let mut wanted = row * across + columns.start..row * across + columns.end;
        while !wanted.is_empty() {
            let restart = restart(stream, wanted.start);
            let (start, from) = if known.0 > restart.0 { known } else { restart };
            wanted.start = wanted.end.min(restart.0 + interval);
            match runs.last_mut() {
                Some(last) if last.mcus.end > start => last.mcus.end = wanted.start,
                _ => runs.push(Run {
                    from,
                    mcus: start..wanted.start,
                    limit: stream.scan.interval(start / interval).end,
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
