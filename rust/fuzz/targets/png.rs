//! Decodes any bytes as a PNG. A crop from a reused decoder with the SIMD kernels must equal
//! that part of the whole picture from a new decoder with the portable ones.

#![no_main]

mod web_case;

use std::cell::RefCell;

use libdeflater::{CompressionLvl, Compressor, crc32};
use libfuzzer_sys::fuzz_target;
use stoker_image::Simd;
use stoker_image::png::{Decoder, Header};
use web_case::{MAX_PIXELS, needs, pixels};

thread_local!(static REUSED_DECODER: RefCell<Decoder> = RefCell::default());

fuzz_target!(|file: &[u8]| {
    let repaired = repair(file).unwrap_or_else(|| file.to_vec());
    let Some(header) = Header::parse(&repaired).filter(|h| h.width * h.height <= MAX_PIXELS) else {
        return;
    };
    let [whole, crop] = needs(file, header.width, header.height);
    let decode = |decoder: &mut Decoder, simd, need| {
        pixels(simd, decoder.decode(simd, &header, need), &crop)
    };
    let expected = decode(&mut Decoder::default(), Simd::PORTABLE, &whole);
    REUSED_DECODER.with_borrow_mut(|decoder| {
        assert_eq!(decode(decoder, Simd::detect(), &crop), expected);
    });
});

/// Returns the file with correct checksums, without which few mutations would get past the header.
/// If the last byte is 128 or more, the IDAT chunks are also replaced with valid ones.
fn repair(file: &[u8]) -> Option<Vec<u8>> {
    let (signature, mut rest) = file.split_at_checked(8)?;
    let mut repaired = signature.to_vec();
    while let Some((length, after)) = rest.split_first_chunk()
        && let Some(chunk) = after.get(..8 + u32::from_be_bytes(*length) as usize)
    {
        rest = &after[chunk.len()..];
        let mut chunk = chunk[..chunk.len() - 4].to_vec();
        if chunk.starts_with(b"IDAT") && *file.last()? >= 128 {
            chunk = [&b"IDAT"[..], &compressed_rows(file, &chunk)?].concat();
        }
        repaired.extend((chunk.len() as u32 - 4).to_be_bytes());
        repaired.extend(&chunk);
        repaired.extend(crc32(&chunk).to_be_bytes());
    }
    Some(repaired)
}

/// Returns rows of the size that the file states, which repeat `bytes`.
fn compressed_rows(file: &[u8], bytes: &[u8]) -> Option<Vec<u8>> {
    let &[0, 0, 0, width, 0, 0, 0, height, bits, colour_type] = file.get(16..26)? else {
        return None;
    };
    let samples = [1, 0, 3, 1, 2, 0, 4].get(usize::from(colour_type))?;
    let stride = 1 + (usize::from(width) * usize::from(bits) * samples).div_ceil(8);
    let length = stride * usize::from(height);
    let mut rows: Vec<_> = bytes.iter().copied().cycle().take(length).collect();
    rows.chunks_mut(stride).for_each(|row| row[0] %= 5);
    let mut compressor = Compressor::new(CompressionLvl::new(0).ok()?);
    let mut compressed = vec![0; compressor.zlib_compress_bound(length)];
    let size = compressor.zlib_compress(&rows, &mut compressed).ok()?;
    Some(compressed[..size].to_vec())
}
