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

/// The second byte of each marker, named as in the JPEG standard. The first byte is always 0xFF.
pub(super) mod marker {
    /// The header of a baseline frame.
    pub const SOF0: u8 = 0xC0;
    /// The header of an extended sequential frame.
    pub const SOF1: u8 = 0xC1;
    /// Huffman tables.
    pub const DHT: u8 = 0xC4;
    /// The first of the eight restart markers, which are used in rotation.
    pub const RST0: u8 = 0xD0;
    /// The start of the image.
    pub const SOI: u8 = 0xD8;
    /// The end of the image.
    pub const EOI: u8 = 0xD9;
    /// The header of a scan.
    pub const SOS: u8 = 0xDA;
    /// Quantisation tables.
    pub const DQT: u8 = 0xDB;
    /// The restart interval.
    pub const DRI: u8 = 0xDD;
    /// Application data. JFIF uses APP0, EXIF and XMP use APP1, and Adobe uses APP14.
    pub const APP0: u8 = 0xE0;
    pub const APP1: u8 = 0xE1;
    pub const APP14: u8 = 0xEE;
    pub const APP15: u8 = 0xEF;
    /// A comment.
    pub const COM: u8 = 0xFE;
}

#[derive(Clone, Copy, Default)]
pub(super) struct Component<'a> {
    /// The sampling factors: the number of blocks across and down in an MCU.
    pub across: usize,
    pub down: usize,
    /// The quantisation table: 64 values of one or two bytes each.
    quant_table: &'a [u8],
    /// The DC and the AC Huffman table: 16 counts, then the symbols.
    pub huffman_tables: [&'a [u8]; 2],
}

impl Component<'_> {
    /// Returns the quantisation value of the coefficient at zigzag position `index`.
    pub fn quant_value(&self, index: usize) -> i16 {
        match self.quant_table.len() {
            64 => self.quant_table[index].into(),
            _ => i16::from_be_bytes(self.quant_table.as_chunks().0[index]),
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
    /// Whether the colour space is YCbCr instead of RGB. It matters only with three components.
    pub(super) is_ycbcr: bool,
    /// The number of MCUs in a restart interval. Without restart markers, it is the total number.
    pub(super) interval: usize,
    /// The rest of the file, from the first entropy-coded byte.
    pub(super) scan: &'a [u8],
}

/// The contents of the segments that have been read so far.
#[derive(Default)]
struct Segments<'a> {
    frame: Option<&'a [u8]>,
    quant_tables: [Option<&'a [u8]>; 4],
    huffman_by_class: [[Option<&'a [u8]>; 4]; 2],
    interval: usize,
    has_jfif: bool,
    adobe_transform: Option<u8>,
    exif_orientation: Option<u16>,
    exif_continues: bool,
    xmp_orientation: Option<u16>,
}

impl<'a> Header<'a> {
    /// Returns `None` if the file is unsupported or its header is malformed.
    pub fn parse(file: &'a [u8]) -> Option<Self> {
        let mut rest = file.strip_prefix(&[0xFF, marker::SOI])?;
        let mut segments = Segments::default();
        loop {
            // Any number of 0xFF fill bytes may precede a marker.
            while let [0xFF, 0xFF, ..] = rest {
                rest = &rest[1..];
            }
            let (&[0xFF, marker, high, low], after) = rest.split_first_chunk()? else {
                return None;
            };
            // A segment's length includes the two bytes that store it.
            let (body, after) = after.split_at_checked(be_u16(high, low).checked_sub(2)?)?;
            if marker == marker::SOS {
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

    /// Returns the component index of each block of an MCU.
    pub(super) fn block_components(&self) -> impl Iterator<Item = usize> + Clone {
        let repeat =
            |(index, c): (usize, &Component)| std::iter::repeat_n(index, c.across * c.down);
        self.components.iter().enumerate().flat_map(repeat)
    }
}

impl<'a> Segments<'a> {
    /// Stores the contents of one segment. Returns `None` if it is malformed or unsupported.
    fn read_segment(&mut self, marker: u8, mut body: &'a [u8]) -> Option<()> {
        match (marker, body) {
            (marker::SOF0 | marker::SOF1, _) if self.frame.is_none() => self.frame = Some(body),
            (marker::DHT, _) => {
                while let Some(&table_id) = body.split_off_first() {
                    // The high four bits of `table_id` are the class (DC or AC), and the low four
                    // are the table's number.
                    let symbol_count: usize = body.get(..16)?.iter().map(|&n| usize::from(n)).sum();
                    let class = self.huffman_by_class.get_mut(usize::from(table_id >> 4))?;
                    *class.get_mut(usize::from(table_id & 15))? =
                        Some(body.split_off(..16 + symbol_count)?);
                }
            }
            (marker::DQT, _) => {
                while let Some(&table_id) = body.split_off_first() {
                    // The high four bits of `table_id` are 0 for 8-bit values and 1 for 16-bit
                    // values.
                    let table = body.split_off(..if table_id < 16 { 64 } else { 128 })?;
                    *self.quant_tables.get_mut(usize::from(table_id & 15))? = Some(table);
                }
            }
            (marker::DRI, &[high, low]) => self.interval = be_u16(high, low),
            (marker::APP0, _) => self.has_jfif |= body.len() >= 14 && body.starts_with(b"JFIF\0"),
            // EXIF that spans several segments is left to Pillow, which joins them.
            (marker::APP1, _) if self.exif_continues && body.starts_with(b"Exif") => return None,
            (marker::APP1, _) => {
                self.exif_continues |= exif::continues(body);
                self.exif_orientation = self.exif_orientation.or_else(|| exif::orientation(body));
                self.xmp_orientation = self.xmp_orientation.or_else(|| exif::xmp_orientation(body));
            }
            (marker::APP14, _) if body.len() >= 12 && body.starts_with(b"Adobe") => {
                self.adobe_transform = Some(body[11]);
            }
            // Other application segments and comments are ignored.
            (marker::APP0..=marker::APP15 | marker::COM, _) => {}
            _ => return None,
        }
        Some(())
    }

    /// Builds the header from the SOS segment and the data that follows it.
    fn finish(self, scan_header: &'a [u8], scan: &'a [u8]) -> Option<Header<'a>> {
        // A frame header holds the bit depth, the height, the width, the number of components, and
        // then three bytes for each component.
        let (&[8, h1, h0, w1, w0, count_byte @ (1 | 3)], frame_specs) =
            self.frame?.split_first_chunk()?
        else {
            return None;
        };
        let component_count = usize::from(count_byte);
        if frame_specs.len() != 3 * component_count
            || scan_header.len() != 4 + 2 * component_count
            || scan_header[0] != count_byte
        {
            return None;
        }
        let frame_specs = frame_specs.as_chunks().0;
        let pairs = frame_specs.iter().zip(scan_header[1..].as_chunks().0);
        let components =
            pairs.map(|(&in_frame, &in_scan)| self.component(in_frame, in_scan, count_byte));
        let ids_spell_rgb = frame_specs.iter().map(|[id, ..]| id).eq(b"RGB");
        let mut header = Header {
            width: be_u16(w1, w0),
            height: be_u16(h1, h0),
            orientation: match self.exif_orientation.or(self.xmp_orientation) {
                Some(orientation @ 1..=8) => orientation as u8,
                _ => 1,
            },
            components: components.collect::<Option<_>>()?,
            is_ycbcr: self.has_jfif
                || self
                    .adobe_transform
                    .map_or(!ids_spell_rgb, |transform| transform != 0),
            interval: self.interval,
            scan,
        };
        let (across, down) = header.mcu_counts();
        if header.interval == 0 {
            header.interval = across * down;
        }
        (across * down > 0 && header.block_components().count() <= MAX_BLOCKS_IN_MCU)
            .then_some(header)
    }

    /// Builds a component from its entries in the frame header and the scan header.
    fn component(
        &self,
        frame_spec: [u8; 3],
        scan_spec: [u8; 2],
        component_count: u8,
    ) -> Option<Component<'a>> {
        let ([id, sampling, quant_id], [scan_id, huffman_ids]) = (frame_spec, scan_spec);
        let (across, down) = match (component_count, sampling >> 4, sampling & 15) {
            // A single component is never interleaved, so its sampling factors are ignored.
            (1, 1..=4, 1..=4) => (1, 1),
            (_, across @ 1..=2, down @ 1..=2) => (across.into(), down.into()),
            _ => return None,
        };
        let table =
            |class: usize, number: u8| *self.huffman_by_class[class].get(usize::from(number))?;
        (id == scan_id).then_some(Component {
            across,
            down,
            quant_table: (*self.quant_tables.get(usize::from(quant_id))?)?,
            huffman_tables: [table(0, huffman_ids >> 4)?, table(1, huffman_ids & 15)?],
        })
    }
}

fn be_u16(high: u8, low: u8) -> usize {
    u16::from_be_bytes([high, low]).into()
}
