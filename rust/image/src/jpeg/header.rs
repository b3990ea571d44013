//! Parses the marker segments that precede a JPEG's scan.

use super::exif;

/// The natural (row-major) index of each coefficient, in zigzag order.
pub const ZIGZAG: [u8; 64] = [
    0, 1, 8, 16, 9, 2, 3, 10, 17, 24, 32, 25, 18, 11, 4, 5, 12, 19, 26, 33, 40, 48, 41, 34, 27, 20,
    13, 6, 7, 14, 21, 28, 35, 42, 49, 56, 57, 50, 43, 36, 29, 22, 15, 23, 30, 37, 44, 51, 58, 59,
    52, 45, 38, 31, 39, 46, 53, 60, 61, 54, 47, 55, 62, 63,
];

/// The standard's limit on the blocks in an MCU.
pub const MAX_BLOCKS_IN_MCU: usize = 10;

#[derive(Clone, Copy, Default)]
pub(super) struct Component<'a> {
    /// The sampling factors: the number of blocks across and down in an MCU.
    pub across: usize,
    pub down: usize,
    /// The quantisation table: 64 values of one or two bytes each.
    quantiser: &'a [u8],
    /// The DC and the AC Huffman table: 16 counts, then the symbols.
    pub tables: [&'a [u8]; 2],
}

impl Component<'_> {
    /// Returns the quantisation value of the coefficient at zigzag position `index`.
    pub fn quant_value(&self, index: usize) -> i16 {
        match self.quantiser.len() {
            64 => self.quantiser[index].into(),
            _ => i16::from_be_bytes(self.quantiser.as_chunks().0[index]),
        }
    }
}

/// The header of a JPEG that this decoder supports. Such a file is 8-bit, sequential and
/// Huffman-coded, with a single scan. It has one component, or three with sampling factors of 1 or
/// 2.
pub struct Header<'a> {
    pub width: usize,
    pub height: usize,
    /// The EXIF orientation, from 1 to 8.
    pub orientation: u8,
    pub(super) components: Vec<Component<'a>>,
    /// Whether three components are YCbCr, not RGB.
    pub(super) ycc: bool,
    /// The number of MCUs in a restart interval. Without restart markers, it is the total number.
    pub(super) interval: usize,
    /// The rest of the file, from the first entropy-coded byte.
    pub(super) scan: &'a [u8],
}

/// The contents of the segments that have been read so far.
#[derive(Default)]
struct Segments<'a> {
    frame: Option<&'a [u8]>,
    quantisers: [Option<&'a [u8]>; 4],
    huffman: [[Option<&'a [u8]>; 4]; 2],
    interval: usize,
    jfif: bool,
    adobe_transform: Option<u8>,
    exif: Option<u16>,
    exif_continues: bool,
    xmp: Option<u16>,
}

impl<'a> Header<'a> {
    /// Returns `None` if the file is unsupported or its header is malformed.
    pub fn parse(file: &'a [u8]) -> Option<Self> {
        let mut rest = file.strip_prefix(&[0xFF, 0xD8])?;
        let mut segments = Segments::default();
        loop {
            while let [0xFF, 0xFF, ..] = rest {
                rest = &rest[1..];
            }
            let (&[0xFF, marker, high, low], after) = rest.split_first_chunk()? else {
                return None;
            };
            let (body, after) = after.split_at_checked(be_u16(high, low).checked_sub(2)?)?;
            if marker == 0xDA {
                return segments.finish(body, after);
            }
            segments.read_segment(marker, body)?;
            rest = after;
        }
    }

    pub fn channels(&self) -> usize {
        self.components.len()
    }

    /// Returns an MCU's width and height, in blocks of 8 by 8 pixels.
    pub(super) fn mcu_blocks(&self) -> (usize, usize) {
        let max = |(across, down), c: &Component| (c.across.max(across), c.down.max(down));
        self.components.iter().fold((1, 1), max)
    }

    /// Returns the number of MCUs across and down the image.
    pub(super) fn mcu_counts(&self) -> (usize, usize) {
        let (across, down) = self.mcu_blocks();
        (
            self.width.div_ceil(8 * across),
            self.height.div_ceil(8 * down),
        )
    }

    /// Returns the component of each block of an MCU.
    pub(super) fn blocks(&self) -> impl Iterator<Item = usize> + Clone {
        let repeat =
            |(index, c): (usize, &Component)| std::iter::repeat_n(index, c.across * c.down);
        self.components.iter().enumerate().flat_map(repeat)
    }
}

impl<'a> Segments<'a> {
    fn read_segment(&mut self, marker: u8, mut body: &'a [u8]) -> Option<()> {
        match (marker, body) {
            // SOF0 or SOF1: the header of a sequential frame.
            (0xC0 | 0xC1, _) if self.frame.is_none() => self.frame = Some(body),
            // DHT: Huffman tables.
            (0xC4, _) => {
                while let Some(&kind) = body.split_off_first() {
                    let symbols: usize = body.get(..16)?.iter().map(|&n| usize::from(n)).sum();
                    let class = self.huffman.get_mut(usize::from(kind >> 4))?;
                    *class.get_mut(usize::from(kind & 15))? = Some(body.split_off(..16 + symbols)?);
                }
            }
            // DQT: quantisation tables.
            (0xDB, _) => {
                while let Some(&kind) = body.split_off_first() {
                    let table = body.split_off(..if kind < 16 { 64 } else { 128 })?;
                    *self.quantisers.get_mut(usize::from(kind & 15))? = Some(table);
                }
            }
            // DRI: the restart interval.
            (0xDD, &[high, low]) => self.interval = be_u16(high, low),
            (0xE0, _) => self.jfif |= body.len() >= 14 && body.starts_with(b"JFIF\0"),
            // EXIF that spans several segments is left to Pillow, which joins them.
            (0xE1, _) if self.exif_continues && body.starts_with(b"Exif") => return None,
            (0xE1, _) => {
                self.exif_continues |= exif::continues(body);
                self.exif = self.exif.or_else(|| exif::orientation(body));
                self.xmp = self.xmp.or_else(|| exif::xmp_orientation(body));
            }
            (0xEE, _) if body.len() >= 12 && body.starts_with(b"Adobe") => {
                self.adobe_transform = Some(body[11]);
            }
            // Other application segments and comments are ignored.
            (0xE0..=0xEF | 0xFE, _) => {}
            _ => return None,
        }
        Some(())
    }

    /// Builds the header from the SOS segment and the data that follows it.
    fn finish(self, scan_header: &'a [u8], scan: &'a [u8]) -> Option<Header<'a>> {
        let (&[8, h1, h0, w1, w0, count @ (1 | 3)], frame_spec) =
            self.frame?.split_first_chunk()?
        else {
            return None;
        };
        let size = usize::from(count);
        if frame_spec.len() != 3 * size
            || scan_header.len() != 4 + 2 * size
            || scan_header[0] != count
        {
            return None;
        }
        let frame_spec = frame_spec.as_chunks().0;
        let pairs = frame_spec.iter().zip(scan_header[1..].as_chunks().0);
        let components =
            pairs.map(|(&frame_spec, &scan_spec)| self.component(frame_spec, scan_spec, count));
        let named_rgb = frame_spec.iter().map(|[id, ..]| id).eq(b"RGB");
        let mut header = Header {
            width: be_u16(w1, w0),
            height: be_u16(h1, h0),
            orientation: match self.exif.or(self.xmp) {
                Some(orientation @ 1..=8) => orientation as u8,
                _ => 1,
            },
            components: components.collect::<Option<_>>()?,
            ycc: self.jfif || self.adobe_transform.map_or(!named_rgb, |kind| kind != 0),
            interval: self.interval,
            scan,
        };
        let (across, down) = header.mcu_counts();
        if header.interval == 0 {
            header.interval = across * down;
        }
        (across * down > 0 && header.blocks().count() <= MAX_BLOCKS_IN_MCU).then_some(header)
    }

    fn component(
        &self,
        frame_spec: [u8; 3],
        scan_spec: [u8; 2],
        count: u8,
    ) -> Option<Component<'a>> {
        let ([id, sampling, quantiser], [scan_id, tables]) = (frame_spec, scan_spec);
        let (across, down) = match (count, sampling >> 4, sampling & 15) {
            // A single component is never interleaved, so its sampling factors are ignored.
            (1, 1..=4, 1..=4) => (1, 1),
            (_, across @ 1..=2, down @ 1..=2) => (across.into(), down.into()),
            _ => return None,
        };
        let table = |class: usize, slot: u8| *self.huffman[class].get(usize::from(slot))?;
        (id == scan_id).then_some(Component {
            across,
            down,
            quantiser: (*self.quantisers.get(usize::from(quantiser))?)?,
            tables: [table(0, tables >> 4)?, table(1, tables & 15)?],
        })
    }
}

fn be_u16(high: u8, low: u8) -> usize {
    u16::from_be_bytes([high, low]).into()
}
