//! One operation with fixed parameters, and its form as a row of numbers.

use crate::Filter;

/// The number of columns in a row. The first holds the step's code, and unused ones hold 0.
pub const STEP_COLUMNS: usize = 12;
/// The largest radius of a blur. Beyond it, 16-bit weights and sums would be too coarse.
pub const MAX_BLUR_RADIUS: usize = 96;

/// One operation. Each variant's comment starts with its code and the columns that follow the code.
///
/// Only `Warp` changes an alpha channel. `Saturation`, `Hue` and `Grayscale` leave grey pictures as
/// they are.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    /// 0.
    Invert,
    /// 1, bits. Keeps the highest 0 to 8 bits.
    Posterize { bits: u8 },
    /// 2, threshold. Inverts the levels from `threshold` up. 256 changes nothing.
    Solarize { threshold: u16 },
    /// 3, add, threshold. Adds to the levels below `threshold`.
    SolarizeAdd { add: u8, threshold: u16 },
    /// 4. Stretches each channel to the full range.
    AutoContrast,
    /// 5. Flattens each channel's histogram.
    Equalize,
    /// 6, factor. 0 gives black. For this and the next three, 1 changes nothing.
    Brightness(f32),
    /// 7, factor. 0 gives the picture's mean grey.
    Contrast(f32),
    /// 8, factor. 0 gives a grey picture.
    Saturation(f32),
    /// 9, factor. 0 gives a smoothed picture.
    Sharpness(f32),
    /// 10, turns. Rotates the hue. A third of a turn makes red green.
    Hue(f32),
    /// 11. Writes the luma to all three channels.
    Grayscale,
    /// 12, sigma, radius. A Gaussian blur over `2 * radius + 1` pixels, with reflected edges.
    Blur { sigma: f32, radius: usize },
    /// 13, matrix (6), filter, fill (4). The output at `(x, y)` shows the input at
    /// `(m[0] x + m[1] y + m[2], m[3] x + m[4] y + m[5])`, where pixel centres lie at halves.
    /// Lanczos is taken as bicubic.
    Warp {
        matrix: [f64; 6],
        filter: Filter,
        fill: [u8; 4],
    },
    /// 14, left, top, width, height, then 0 and a value for each of three channels, or 1 and the
    /// low and high 32 bits of a key. The box is clipped to the picture.
    Erase { area: [usize; 4], with: Eraser },
    /// 15, index. A user's function, which the caller must run. The kernels skip it.
    User(usize),
}

/// What replaces an erased box, in the output's units: after normalisation for floats.
///
/// If any step but another `Erase` follows, the nearest 8-bit level is written instead.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Eraser {
    /// One value for each colour channel.
    Constant([f32; 3]),
    /// Standard normal noise from a key. Integer outputs get a mean of half their range, and a
    /// standard deviation of a quarter of it.
    Noise(u64),
}

impl Step {
    /// Reads a row. Returns `None` for an unknown code or a parameter that is out of range.
    pub fn from_row(row: &[f64; STEP_COLUMNS]) -> Option<Self> {
        if !row.iter().all(|&number| (number as f32).is_finite()) {
            return None;
        }
        let whole = |at: usize, most: u32| {
            let number = row[at] as u32;
            (f64::from(number) == row[at] && number <= most).then_some(number)
        };
        let size = |at| whole(at, u32::MAX).map(|number| number as usize);
        let level = |at| whole(at, 255).map(|number| number as u8);
        let threshold = |at| whole(at, 256).map(|number| number as u16);
        let factor = row[1] as f32;
        Some(match size(0)? {
            0 => Self::Invert,
            1 => Self::Posterize {
                bits: whole(1, 8)? as u8,
            },
            2 => Self::Solarize {
                threshold: threshold(1)?,
            },
            3 => Self::SolarizeAdd {
                add: level(1)?,
                threshold: threshold(2)?,
            },
            4 => Self::AutoContrast,
            5 => Self::Equalize,
            6 => Self::Brightness(factor),
            7 => Self::Contrast(factor),
            8 => Self::Saturation(factor),
            9 => Self::Sharpness(factor),
            10 => Self::Hue(factor),
            11 => Self::Grayscale,
            12 if factor >= 0.0 => Self::Blur {
                sigma: factor,
                radius: whole(2, MAX_BLUR_RADIUS as u32)? as usize,
            },
            13 => Self::Warp {
                matrix: std::array::from_fn(|at| row[1 + at]),
                filter: Filter::from_code(level(7)?)?,
                fill: [level(8)?, level(9)?, level(10)?, level(11)?],
            },
            14 => Self::Erase {
                area: [size(1)?, size(2)?, size(3)?, size(4)?],
                with: match whole(5, 1)? {
                    0 => Eraser::Constant([6, 7, 8].map(|at| row[at] as f32)),
                    _ => Eraser::Noise(size(6)? as u64 | (size(7)? as u64) << 32),
                },
            },
            15 => Self::User(size(1)?),
            _ => return None,
        })
    }

    pub fn to_row(self) -> [f64; STEP_COLUMNS] {
        match self {
            Self::Invert => row(0, &[]),
            Self::Posterize { bits } => row(1, &[&[bits.into()]]),
            Self::Solarize { threshold } => row(2, &[&[threshold.into()]]),
            Self::SolarizeAdd { add, threshold } => row(3, &[&[add.into(), threshold.into()]]),
            Self::AutoContrast => row(4, &[]),
            Self::Equalize => row(5, &[]),
            Self::Brightness(factor) => row(6, &[&[factor.into()]]),
            Self::Contrast(factor) => row(7, &[&[factor.into()]]),
            Self::Saturation(factor) => row(8, &[&[factor.into()]]),
            Self::Sharpness(factor) => row(9, &[&[factor.into()]]),
            Self::Hue(turns) => row(10, &[&[turns.into()]]),
            Self::Grayscale => row(11, &[]),
            Self::Blur { sigma, radius } => row(12, &[&[sigma.into(), radius as f64]]),
            Self::Warp {
                matrix,
                filter,
                fill,
            } => row(
                13,
                &[&matrix, &[f64::from(filter as u8)], &fill.map(f64::from)],
            ),
            Self::Erase { area, with } => {
                let area = area.map(|number| number as f64);
                match with {
                    Eraser::Constant(values) => row(14, &[&area, &[0.0], &values.map(f64::from)]),
                    Eraser::Noise(key) => {
                        let halves = [key as u32, (key >> 32) as u32].map(f64::from);
                        row(14, &[&area, &[1.0], &halves])
                    }
                }
            }
            Self::User(index) => row(15, &[&[index as f64]]),
        }
    }
}

fn row(code: u8, parts: &[&[f64]]) -> [f64; STEP_COLUMNS] {
    let mut row = [0.0; STEP_COLUMNS];
    row[0] = code.into();
    for (column, &number) in row[1..].iter_mut().zip(parts.iter().copied().flatten()) {
        *column = number;
    }
    row
}
