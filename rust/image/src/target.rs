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
        match self.format.samples {
            SampleType::Bytes if planar || row.len() == 1 => {
                let (plane_len, width) = (bytes.len() / row.len(), row[0].len());
                for (channel, samples) in row.iter().enumerate() {
                    bytes[channel * plane_len + y * width..][..width].copy_from_slice(samples);
                }
                return;
            }
            #[cfg(target_arch = "x86_64")]
            SampleType::Table(tables) if simd.avx512() => {
                // SAFETY: `Simd` enables AVX-512 only after detecting it.
                return unsafe {
                    avx512::write_words(cast_slice_mut(bytes), planar, y, row, tables)
                };
            }
            _ => {}
        }
        simd.run_widest(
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
    interleave(
        &mut out[y * width * channels..][..width * channels],
        row,
        converter,
    );
}

#[inline(always)]
fn interleave<S: Copy, T, F: Fn(S) -> T>(
    out: &mut [T],
    row: &[&[S]],
    converter: impl Fn(usize) -> F,
) {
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
        for (pixel, &sample) in out.chunks_exact_mut(row.len()).zip(*samples) {
            pixel[channel] = convert(sample);
        }
    }
}

/// A table of 256 words fits in eight vectors, so 32 samples are looked up at once.
#[cfg(target_arch = "x86_64")]
mod avx512 {
    use std::arch::x86_64::*;

    use bytemuck::cast;

    const LANES: usize = 32;

    #[target_feature(enable = "avx512bw")]
    pub fn write_words(
        out: &mut [u16],
        planar: bool,
        y: usize,
        row: &[&[u8]],
        tables: &[[u16; 256]],
    ) {
        let (channels, width) = (row.len(), row[0].len());
        if planar || channels == 1 {
            let plane_len = out.len() / channels;
            for (channel, samples) in row.iter().enumerate() {
                let out = &mut out[channel * plane_len + y * width..][..width];
                look_up(&tables[channel], samples, out);
            }
            return;
        }
        let out = &mut out[y * width * channels..][..width * channels];
        let mut words = [[0; 8 * LANES]; 4];
        for (part, out) in out.chunks_mut(8 * LANES * channels).enumerate() {
            let length = out.len() / channels;
            for ((words, table), samples) in words.iter_mut().zip(tables).zip(row) {
                look_up(
                    table,
                    &samples[part * 8 * LANES..][..length],
                    &mut words[..length],
                );
            }
            let planes = words.each_ref().map(|plane| &plane[..length]);
            super::interleave(out, &planes[..channels], |_| |word| word);
        }
    }

    #[inline]
    #[target_feature(enable = "avx512bw")]
    fn look_up(table: &[u16; 256], samples: &[u8], out: &mut [u16]) {
        let parts: [__m512i; 8] = cast(*table);
        let ((vectors, tail), (out, out_tail)) =
            (samples.as_chunks::<LANES>(), out.as_chunks_mut::<LANES>());
        for (&samples, out) in vectors.iter().zip(out) {
            let indices = _mm512_cvtepu8_epi16(cast(samples));
            let quarter =
                |at: usize| _mm512_permutex2var_epi16(parts[2 * at], indices, parts[2 * at + 1]);
            let choose = |bit, low, high| {
                let mask = _mm512_test_epi16_mask(indices, _mm512_set1_epi16(bit));
                _mm512_mask_blend_epi16(mask, low, high)
            };
            let (low, high) = (
                choose(64, quarter(0), quarter(1)),
                choose(64, quarter(2), quarter(3)),
            );
            *out = cast(choose(128, low, high));
        }
        for (&sample, out) in tail.iter().zip(out_tail) {
            *out = table[usize::from(sample)];
        }
    }
}
