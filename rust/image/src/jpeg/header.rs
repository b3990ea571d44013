//! Parses the marker segments that precede a JPEG's scans.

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
    /// The header of a progressive frame.
    pub const SOF2: u8 = 0xC2;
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
    /// The number by which scan headers name the component.
    pub id: u8,
    /// The sampling factors: the number of blocks across and down in an MCU.
    pub across: usize,
    pub down: usize,
    quant_id: u8,
    /// The quantisation table: 64 values of one or two bytes each.
    pub quant_table: &'a [u8],
    /// The DC and the AC Huffman table of a sequential file: 16 counts, then the symbols.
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
#[derive(Clone)]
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

/// What follows a series of segments.
pub(super) enum Next<'a> {
    /// A scan with this header.
    Scan(&'a [u8]),
    End,
}

/// The contents of the segments that have been read so far.
#[derive(Clone, Default)]
pub(super) struct Segments<'a> {
    frame: Option<&'a [u8]>,
    pub is_progressive: bool,
    quant_tables: [Option<&'a [u8]>; 4],
    huffman_by_class: [[Option<&'a [u8]>; 4]; 2],
    /// The restart interval, or 0.
    pub interval: usize,
    has_jfif: bool,
    adobe_transform: Option<u8>,
    exif_orientation: Option<u16>,
    exif_continues: bool,
    xmp_orientation: Option<u16>,
}

impl<'a> Header<'a> {
    /// Whether the three components are red, green and blue instead of YCbCr.
    pub fn stores_rgb(&self) -> bool {
        self.channels() == 3 && !self.is_ycbcr
    }

    /// Returns `None` if the file is unsupported or its header is malformed.
    pub fn parse(file: &'a [u8]) -> Option<Self> {
        let (segments, mut header, scan_header) = Segments::read_start(file)?;
        // A scan header holds the number of components, two bytes for each, and three more bytes.
        let (&count, specs) = scan_header.split_first()?;
        let count = usize::from(count);
        if segments.is_progressive || count != header.channels() || specs.len() != 2 * count + 3 {
            return None;
        }
        for (component, &[id, tables]) in header.components.iter_mut().zip(specs.as_chunks().0) {
            if id != component.id {
                return None;
            }
            component.quant_table = segments.quant_table(component)?;
            component.huffman_tables = [
                segments.huffman_table(0, tables >> 4)?,
                segments.huffman_table(1, tables & 15)?,
            ];
        }
        Some(header)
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
    /// Reads a file up to its first scan. Returns the segments, a header whose components have no
    /// tables yet, and the scan's own header.
    pub fn read_start(file: &'a [u8]) -> Option<(Self, Header<'a>, &'a [u8])> {
        let mut rest = file.strip_prefix(&[0xFF, marker::SOI])?;
        let mut segments = Self::default();
        let Next::Scan(scan_header) = segments.read_until_scan(&mut rest)? else {
            return None;
        };
        let header = segments.header(rest)?;
        Some((segments, header, scan_header))
    }

    /// Reads segments off the start of `rest`, until a scan's data starts or the image ends.
    pub fn read_until_scan(&mut self, rest: &mut &'a [u8]) -> Option<Next<'a>> {
        loop {
            // Any number of 0xFF fill bytes may precede a marker.
            while let [0xFF, 0xFF, ..] = rest {
                *rest = &rest[1..];
            }
            let (marker, length) = match **rest {
                [0xFF, marker::EOI, ..] => return Some(Next::End),
                [0xFF, marker, high, low, ..] => (marker, be_u16(high, low)),
                _ => return None,
            };
            // A segment's length includes the two bytes that store it.
            let body = rest.split_off(..2 + length)?.get(4..)?;
            if marker == marker::SOS {
                return Some(Next::Scan(body));
            }
            self.read_segment(marker, body)?;
        }
    }

    pub fn quant_table(&self, component: &Component) -> Option<&'a [u8]> {
        *self.quant_tables.get(usize::from(component.quant_id))?
    }

    /// Returns a DC table for class 0, and an AC table for class 1.
    pub fn huffman_table(&self, class: usize, number: u8) -> Option<&'a [u8]> {
        *self.huffman_by_class[class].get(usize::from(number))?
    }

    /// Stores the contents of one segment. Returns `None` if it is malformed or unsupported.
    fn read_segment(&mut self, marker: u8, mut body: &'a [u8]) -> Option<()> {
        match (marker, body) {
            (marker::SOF0 | marker::SOF1 | marker::SOF2, _) if self.frame.is_none() => {
                (self.frame, self.is_progressive) = (Some(body), marker == marker::SOF2);
            }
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

    /// Builds the header from the frame header and the data of the first scan.
    fn header(&self, scan: &'a [u8]) -> Option<Header<'a>> {
        // A frame header holds the bit depth, the height, the width, the number of components, and
        // then three bytes for each component.
        let (&[8, h1, h0, w1, w0, count @ (1 | 3)], frame_specs) =
            self.frame?.split_first_chunk()?
        else {
            return None;
        };
        if frame_specs.len() != 3 * usize::from(count) {
            return None;
        }
        let frame_specs = frame_specs.as_chunks().0;
        let components = frame_specs.iter().map(|&spec| component(spec, count));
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
}

/// Builds one of `count` components from its entry in the frame header.
fn component<'a>([id, sampling, quant_id]: [u8; 3], count: u8) -> Option<Component<'a>> {
    let (across, down) = match (count, sampling >> 4, sampling & 15) {
        // A single component is never interleaved, so its sampling factors are ignored.
        (1, 1..=4, 1..=4) => (1, 1),
        (_, across @ 1..=2, down @ 1..=2) => (across.into(), down.into()),
        _ => return None,
    };
    Some(Component {
        id,
        across,
        down,
        quant_id,
        ..Component::default()
    })
}

fn be_u16(high: u8, low: u8) -> usize {
    u16::from_be_bytes([high, low]).into()
}
