//! Writes rows of 8-bit planes to the batch, in its channel layout and data type.

use bytemuck::{Pod, cast_slice_mut};

use crate::Simd;

/// How an 8-bit sample is converted for output.
#[derive(Clone, Copy)]
pub enum SampleType<'a> {
    /// Unchanged.
    Bytes,
    /// To a 16-bit value, through one look-up table for each channel.
    Table(&'a [[u16; 256]]),
    /// To the float `(sample - offset) / divisor`, with one `[offset, divisor]` for each channel.
    Float(&'a [[f32; 2]]),
}

#[derive(Clone, Copy)]
pub struct Format<'a> {
    pub samples: SampleType<'a>,
    /// Whether the layout is channels-first instead of channels-last.
    pub planar: bool,
}

impl Format<'_> {
    pub fn sample_size(&self) -> usize {
        match self.samples {
            SampleType::Bytes => 1,
            SampleType::Table(_) => 2,
            SampleType::Float(_) => 4,
        }
    }
}

/// The output memory for one image: `channels` samples per pixel, aligned for their type.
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
                SampleType::Bytes => write(bytes, planar, y, row, |_| |sample| sample),
                SampleType::Table(tables) => write(bytes, planar, y, row, |channel| {
                    let table = &tables[channel];
                    move |sample| table[usize::from(sample)]
                }),
                SampleType::Float(pairs) => write(bytes, planar, y, row, |channel| {
                    let [offset, divisor] = pairs[channel];
                    move |sample| (f32::from(sample) - offset) / divisor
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
        let plane_len = out.len() / channels;
        for (channel, samples) in row.iter().enumerate() {
            let convert = converter(channel);
            let out = &mut out[channel * plane_len + y * width..][..width];
            for (output, &sample) in out.iter_mut().zip(*samples) {
                *output = convert(sample);
            }
        }
        return;
    }
    let out = &mut out[y * width * channels..][..width * channels];
    if let [red, green, blue] = *row {
        let convert = [converter(0), converter(1), converter(2)];
        let samples = red.iter().zip(green).zip(blue);
        for (pixel, ((&red, &green), &blue)) in out.as_chunks_mut().0.iter_mut().zip(samples) {
            *pixel = [convert[0](red), convert[1](green), convert[2](blue)];
        }
        return;
    }
    for (channel, samples) in row.iter().enumerate() {
        let convert = converter(channel);
        for (pixel, &sample) in out.chunks_exact_mut(channels).zip(*samples) {
            pixel[channel] = convert(sample);
        }
    }
}
