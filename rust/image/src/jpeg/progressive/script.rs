//! Lists the scans of a file, checks that together they give every bit of every coefficient, and
//! chooses those that a reduced image needs.

use super::Header;
use super::ac::Band;
use super::coefficients::Storage;
use crate::jpeg::header::{Next, Segments, ZIGZAG};
use crate::jpeg::scan::Scan;
use crate::jpeg::{self, DecodeError};

/// Enough for a scan of its own for each coefficient. Common encoders write at most about 20.
const MAX_SCANS: usize = 256;
/// The standard's limit on `Band::shift`.
const MAX_SHIFT: u8 = 13;

/// With DCT scaling, the low bits of a component's AC coefficients are left out if the expected
/// error in the resized samples is at most this many levels (root mean square).
const MAX_ERROR: f64 = 1.0 / 3.0;
/// The share of a frequency's power that is left after a bilinear resize to half the size, which is
/// the least that follows DCT scaling. The frequency is in eighths of the highest.
const POWER_LEFT: [f64; 8] = [1.0, 0.902, 0.657, 0.378, 0.164, 0.049, 0.008, 0.0];

pub struct ScanHeader<'a> {
    /// The index of each of the scan's components, with its Huffman table if it needs one.
    pub components: Vec<(usize, Option<&'a [u8]>)>,
    pub band: Band,
    pub is_refinement: bool,
    /// The scan's size in MCUs. In a scan of one component, an MCU is a single block.
    pub mcu_counts: (usize, usize),
    /// The number of MCUs in a restart interval. Without restart markers, it is the total number.
    pub interval: usize,
    /// The number of the scan's first restart interval in the file.
    pub first_interval: usize,
}

pub struct Script<'a> {
    /// The file's header, with the quantisation table that each component had in its first scan.
    pub frame: jpeg::Header<'a>,
    pub scans: Vec<ScanHeader<'a>>,
    /// For each coefficient of each component, the lowest bit that the scans have given.
    shifts: [[Option<u8>; 64]; 3],
}

impl<'a> Script<'a> {
    /// Reads the file to its end, and copies the data of all its scans to `data`.
    pub fn read(header: &Header<'a>, data: &mut Scan) -> Result<Self, DecodeError> {
        let mut script = Self {
            frame: header.frame.clone(),
            scans: Vec::new(),
            shifts: [[None; 64]; 3],
        };
        let (mut segments, mut rest) = (header.segments.clone(), header.frame.scan);
        let mut next = Next::Scan(header.first_scan);
        data.clear();
        while let Next::Scan(bytes) = next {
            let scan = script
                .read_scan_header(bytes, &segments, data.interval_count())
                .filter(|_| script.scans.len() < MAX_SCANS)
                .ok_or(DecodeError::Unsupported)?;
            rest = data.append(rest)?;
            next = segments
                .read_until_scan(&mut rest)
                .ok_or(DecodeError::Unsupported)?;
            if !scan.fits(data) {
                return Err(DecodeError::Truncated);
            }
            script.scans.push(scan);
        }
        // libjpeg estimates missing coefficients from the neighbouring blocks.
        match script.shifts[..header.channels()]
            .as_flattened()
            .iter()
            .all(|&shift| shift == Some(0))
        {
            true => Ok(script),
            false => Err(DecodeError::Unsupported),
        }
    }

    /// Returns `None` if the scan is malformed or does not continue the earlier ones.
    fn read_scan_header(
        &mut self,
        bytes: &[u8],
        segments: &Segments<'a>,
        first_interval: usize,
    ) -> Option<ScanHeader<'a>> {
        let &[count @ 1..=3, ref specs @ .., first, last, shifts] = bytes else {
            return None;
        };
        let (previous_shift, shift) = (Some(shifts >> 4).filter(|&high| high > 0), shifts & 15);
        let is_valid = specs.len() == 2 * usize::from(count)
            && (first <= last && last < 64)
            && if first == 0 { last == 0 } else { count == 1 }
            && shift <= MAX_SHIFT
            && previous_shift.is_none_or(|previous| previous == shift + 1);
        if !is_valid {
            return None;
        }
        let mut components = Vec::new();
        for &[id, tables] in specs.as_chunks().0 {
            let index = self.frame.components.iter().position(|c| c.id == id)?;
            let (component, shifts) = (&mut self.frame.components[index], &mut self.shifts[index]);
            if shifts[0].is_none() {
                // The first scan of a component must be a DC scan.
                component.quant_table = segments.quant_table(component).filter(|_| first == 0)?;
            }
            for known in &mut shifts[first.into()..=last.into()] {
                if known.replace(shift) != previous_shift {
                    return None;
                }
            }
            let table = match (first, previous_shift) {
                (0, Some(_)) => None,
                (0, None) => Some(segments.huffman_table(0, tables >> 4)?),
                _ => Some(segments.huffman_table(1, tables & 15)?),
            };
            components.push((index, table));
        }
        let (frame, mcu_blocks) = (&self.frame, self.frame.mcu_blocks());
        let mcu_counts = match components[..] {
            [(index, _)] => (
                (frame.width * frame.components[index].across).div_ceil(8 * mcu_blocks.0),
                (frame.height * frame.components[index].down).div_ceil(8 * mcu_blocks.1),
            ),
            _ => frame.mcu_counts(),
        };
        Some(ScanHeader {
            components,
            band: Band { first, last, shift },
            is_refinement: previous_shift.is_some(),
            mcu_counts,
            interval: match segments.interval {
                0 => mcu_counts.0 * mcu_counts.1,
                interval => interval,
            },
            first_interval,
        })
    }

    /// Removes the AC scans that an image scaled by `1 / scale_denom` can do without.
    pub fn reduce(&mut self, scale_denom: usize, storages: &[Storage]) {
        for (index, storage) in storages.iter().enumerate() {
            let lowest_bit = self.lowest_visible_bit(index, scale_denom);
            // A refinement scan cannot be read without all the earlier scans of its band.
            let mut refined = 0;
            for at in (0..self.scans.len()).rev() {
                let scan = &self.scans[at];
                if scan.band.first == 0 || scan.components[0].0 != index {
                    continue;
                }
                let is_visible = !scan.is_refinement || scan.band.shift >= lowest_bit;
                let wanted = refined | if is_visible { storage.used } else { 0 };
                if scan.band.mask() & wanted == 0 {
                    self.scans.remove(at);
                } else if scan.is_refinement {
                    refined |= scan.band.mask();
                }
            }
        }
    }

    /// Returns how many low bits of a component's AC coefficients can be left out.
    fn lowest_visible_bit(&self, index: usize, scale_denom: usize) -> u8 {
        let (component, mcu_blocks) = (&self.frame.components[index], self.frame.mcu_blocks());
        let power_left = |frequency: u8, subsampling: usize| {
            let eighths = usize::from(frequency) * scale_denom / subsampling;
            POWER_LEFT[eighths.min(7)]
        };
        // An error of e in one coefficient gives the 64 samples a mean square error of e^2 / 64.
        let power = |position: usize| {
            f64::from(component.quant_value(position)).powi(2) / 64.0
                * power_left(ZIGZAG[position] % 8, mcu_blocks.0 / component.across)
                * power_left(ZIGZAG[position] / 8, mcu_blocks.1 / component.down)
        };
        let power: f64 = (1..64).map(power).sum();
        let is_invisible = |bits: &u8| {
            // This is the mean square of the numbers below `end`.
            let end = f64::from(1 << bits);
            (end - 1.0) * (2.0 * end - 1.0) / 6.0 * power <= MAX_ERROR * MAX_ERROR
        };
        (1..=MAX_SHIFT).take_while(is_invisible).count() as u8
    }
}

impl ScanHeader<'_> {
    /// Whether the scan, which is the last in `data`, has enough data for its size.
    fn fits(&self, data: &Scan) -> bool {
        let (mcus, end) = (self.mcu_counts.0 * self.mcu_counts.1, data.interval_count());
        let bits = data.interval(end - 1).end - data.interval(self.first_interval).start;
        // A DC scan takes at least one bit for each block. So the memory that a file can claim is
        // proportional to its length.
        end - self.first_interval >= mcus.div_ceil(self.interval)
            && (self.band.first > 0 || bits >= mcus * self.components.len())
    }
}
