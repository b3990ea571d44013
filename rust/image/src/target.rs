//! The last step: rows of 8-bit planes into the batch's layout and number type.

use bytemuck::{Pod, cast_slice_mut};

use crate::Simd;

/// How an 8-bit level is written.
#[derive(Clone, Copy)]
pub enum Samples<'a> {
    Bytes,
    /// As the two bytes that each channel's table gives for it.
    Table(&'a [[u16; 256]]),
    /// As the float `(level - offset) / divisor`, with such a pair for each channel.
    Float(&'a [[f32; 2]]),
}

#[derive(Clone, Copy)]
pub struct Format<'a> {
    pub samples: Samples<'a>,
    /// Channels first, not last.
    pub planar: bool,
}

impl Format<'_> {
    pub fn sample_size(&self) -> usize {
        match self.samples {
            Samples::Bytes => 1,
            Samples::Table(_) => 2,
            Samples::Float(_) => 4,
        }
    }
}

/// One picture's memory: `channels` samples for each pixel, aligned for their type.
pub struct Target<'a> {
    pub bytes: &'a mut [u8],
    pub channels: usize,
    pub format: Format<'a>,
}

impl Target<'_> {
    /// Writes row `y`, given as one equally long slice for each channel.
    pub(crate) fn write(&mut self, simd: Simd, y: usize, row: &[&[u8]]) {
        let (bytes, planar) = (&mut *self.bytes, self.format.planar);
        simd.run(
            #[inline(always)]
            || match self.format.samples {
                Samples::Bytes => write(bytes, planar, y, row, |_| |level| level),
                Samples::Table(tables) => write(bytes, planar, y, row, |channel| {
                    let table = &tables[channel];
                    move |level| table[usize::from(level)]
                }),
                Samples::Float(pairs) => write(bytes, planar, y, row, |channel| {
                    let [offset, divisor] = pairs[channel];
                    move |level| (f32::from(level) - offset) / divisor
                }),
            },
        )
    }
}

#[inline(always)]
fn write<T: Pod, F: Fn(u8) -> T>(
    bytes: &mut [u8],
    planar: bool,
    y: usize,
    row: &[&[u8]],
    converter: impl Fn(usize) -> F,
) {
    let out: &mut [T] = cast_slice_mut(bytes);
    let (channels, width) = (row.len(), row[0].len());
    if planar || channels == 1 {
        let plane = out.len() / channels;
        for (channel, levels) in row.iter().enumerate() {
            let convert = converter(channel);
            let out = &mut out[channel * plane + y * width..][..width];
            for (sample, &level) in out.iter_mut().zip(*levels) {
                *sample = convert(level);
            }
        }
        return;
    }
    let out = &mut out[y * width * channels..][..width * channels];
    if let [red, green, blue] = *row {
        let convert = [converter(0), converter(1), converter(2)];
        let levels = red.iter().zip(green).zip(blue);
        for (pixel, ((&red, &green), &blue)) in out.as_chunks_mut().0.iter_mut().zip(levels) {
            *pixel = [convert[0](red), convert[1](green), convert[2](blue)];
        }
        return;
    }
    for (channel, levels) in row.iter().enumerate() {
        let convert = converter(channel);
        for (pixel, &level) in out.chunks_exact_mut(channels).zip(*levels) {
            pixel[channel] = convert(level);
        }
    }
}
