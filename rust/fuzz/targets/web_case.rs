//! The check that the PNG and WebP targets share.

use stoker_image::file::{DecodeError, Need};
use stoker_image::{RowSource, Simd};

/// Large enough to reach every code path, and small enough for many runs per second.
pub const MAX_PIXELS: usize = 1 << 16;

pub type Decoded<'a> = Result<(&'a mut dyn RowSource, usize), DecodeError>;

/// Returns the whole picture, and a crop and a mode that are taken from the file's last 5 bytes.
/// The decoders ignore what follows the picture.
pub fn needs(file: &[u8], width: usize, height: usize) -> [Need; 2] {
    let choices = file.last_chunk::<5>().expect("it has a header");
    let range = |length: usize, at: usize| {
        let start = usize::from(choices[at]) * length / 256;
        start..length - usize::from(choices[at + 1]) * (length - start) / 256
    };
    [(0..width, 0..height), (range(width, 0), range(height, 2))].map(|(columns, rows)| Need {
        columns,
        rows,
        max_denom: 1,
        grey: choices[4] % 2 == 1,
    })
}

/// Returns the pixels of `crop`, row by row and plane by plane.
pub fn pixels(simd: Simd, decoded: Decoded, crop: &Need) -> Result<Vec<u8>, DecodeError> {
    let (source, _) = decoded?;
    let stride = crop.columns.len().next_multiple_of(32);
    let (mut row, mut pixels) = (vec![0; source.planes() * stride], Vec::new());
    for y in crop.rows.clone() {
        source.read(simd, y, crop.columns.clone(), &mut row);
        for plane in row.chunks(stride) {
            pixels.extend(&plane[..crop.columns.len()]);
        }
    }
    Ok(pixels)
}
