//! The segments before a JPEG's scan.

use super::exif;

/// The natural (row-major) place of each coefficient, in the order that files list them.
pub const ZIGZAG: [u8; 64] = [
    0, 1, 8, 16, 9, 2, 3, 10, 17, 24, 32, 25, 18, 11, 4, 5, 12, 19, 26, 33, 40, 48, 41, 34, 27, 20,
    13, 6, 7, 14, 21, 28, 35, 42, 49, 56, 57, 50, 43, 36, 29, 22, 15, 23, 30, 37, 44, 51, 58, 59,
    52, 45, 38, 31, 39, 46, 53, 60, 61, 54, 47, 55, 62, 63,
];

/// The standard's limit on the blocks in an MCU.
pub const MOST_BLOCKS: usize = 10;

#[derive(Clone, Copy, Default)]
pub(super) struct Component<'a> {
    /// Blocks across and down in an MCU.
    pub across: usize,
    pub down: usize,
    /// 64 values of one or two bytes.
    quantiser: &'a [u8],
    /// The DC and the AC Huffman table: 16 counts, then the symbols.
    pub tables: [&'a [u8]; 2],
}

impl Component<'_> {
    /// The factor of the `index`-th coefficient in zigzag order.
    pub fn factor(&self, index: usize) -> i16 {
        match self.quantiser.len() {
            64 => self.quantiser[index].into(),
            _ => i16::from_be_bytes(self.quantiser.as_chunks().0[index]),
        }
    }
}

/// A JPEG that this decoder takes: 8-bit, sequential, Huffman-coded, in one scan, and grey or of
/// three components that are subsampled by at most two.
pub struct Header<'a> {
    pub width: usize,
    pub height: usize,
    /// The EXIF orientation, from 1 to 8.
    pub orientation: u8,
    pub(super) components: Vec<Component<'a>>,
    /// Whether three components are YCbCr, not RGB.
    pub(super) ycc: bool,
    /// MCUs between restart markers; all of them, if there are no markers.
    pub(super) interval: usize,
    /// The rest of the file, from the first entropy-coded byte.
    pub(super) scan: &'a [u8],
}

/// What the segments so far have said.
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
    /// `None` for any other file, sound or not.
    pub fn parse(file: &'a [u8]) -> Option<Self> {
        let mut rest = file.strip_prefix(&[0xFF, 0xD8])?;
        let mut seen = Segments::default();
        loop {
            while let [0xFF, 0xFF, ..] = rest {
                rest = &rest[1..];
            }
            let (&[0xFF, marker, high, low], after) = rest.split_first_chunk()? else {
                return None;
            };
            let (body, after) = after.split_at_checked(number(high, low).checked_sub(2)?)?;
            if marker == 0xDA {
                return seen.finish(body, after);
            }
            seen.note(marker, body)?;
            rest = after;
        }
    }

    pub fn channels(&self) -> usize {
        self.components.len()
    }

    /// An MCU's width and height, in blocks of full resolution.
    pub(super) fn mcu(&self) -> (usize, usize) {
        let most = |(across, down), c: &Component| (c.across.max(across), c.down.max(down));
        self.components.iter().fold((1, 1), most)
    }

    /// MCUs across and down.
    pub(super) fn grid(&self) -> (usize, usize) {
        let (across, down) = self.mcu();
        (
            self.width.div_ceil(8 * across),
            self.height.div_ceil(8 * down),
        )
    }

    /// The component of each block of an MCU.
    pub(super) fn blocks(&self) -> impl Iterator<Item = usize> + Clone {
        let repeat =
            |(index, c): (usize, &Component)| std::iter::repeat_n(index, c.across * c.down);
        self.components.iter().enumerate().flat_map(repeat)
    }
}

impl<'a> Segments<'a> {
    fn note(&mut self, marker: u8, mut body: &'a [u8]) -> Option<()> {
        match (marker, body) {
            (0xC0 | 0xC1, _) if self.frame.is_none() => self.frame = Some(body),
            (0xC4, _) => {
                while let Some(&kind) = body.split_off_first() {
                    let symbols: usize = body.get(..16)?.iter().map(|&n| usize::from(n)).sum();
                    let class = self.huffman.get_mut(usize::from(kind >> 4))?;
                    *class.get_mut(usize::from(kind & 15))? = Some(body.split_off(..16 + symbols)?);
                }
            }
            (0xDB, _) => {
                while let Some(&kind) = body.split_off_first() {
                    let table = body.split_off(..if kind < 16 { 64 } else { 128 })?;
                    *self.quantisers.get_mut(usize::from(kind & 15))? = Some(table);
                }
            }
            (0xDD, &[high, low]) => self.interval = number(high, low),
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
            (0xE0..=0xEF | 0xFE, _) => {}
            _ => return None,
        }
        Some(())
    }

    fn finish(self, selection: &'a [u8], scan: &'a [u8]) -> Option<Header<'a>> {
        let (&[8, h1, h0, w1, w0, count @ (1 | 3)], listed) = self.frame?.split_first_chunk()?
        else {
            return None;
        };
        let size = usize::from(count);
        if listed.len() != 3 * size || selection.len() != 4 + 2 * size || selection[0] != count {
            return None;
        }
        let listed = listed.as_chunks().0;
        let pairs = listed.iter().zip(selection[1..].as_chunks().0);
        let components = pairs.map(|(&listed, &selected)| self.component(listed, selected, count));
        let named_rgb = listed.iter().map(|[id, ..]| id).eq(b"RGB");
        let mut header = Header {
            width: number(w1, w0),
            height: number(h1, h0),
            orientation: match self.exif.or(self.xmp) {
                Some(orientation @ 1..=8) => orientation as u8,
                _ => 1,
            },
            components: components.collect::<Option<_>>()?,
            ycc: self.jfif || self.adobe_transform.map_or(!named_rgb, |kind| kind != 0),
            interval: self.interval,
            scan,
        };
        let (across, down) = header.grid();
        if header.interval == 0 {
            header.interval = across * down;
        }
        (across * down > 0 && header.blocks().count() <= MOST_BLOCKS).then_some(header)
    }

    fn component(&self, listed: [u8; 3], selected: [u8; 2], count: u8) -> Option<Component<'a>> {
        let ([id, sampling, quantiser], [selected_id, tables]) = (listed, selected);
        let (across, down) = match (count, sampling >> 4, sampling & 15) {
            // A lone component is never interleaved, whatever its factors say.
            (1, 1..=4, 1..=4) => (1, 1),
            (_, across @ 1..=2, down @ 1..=2) => (across.into(), down.into()),
            _ => return None,
        };
        let table = |class: usize, number: u8| *self.huffman[class].get(usize::from(number))?;
        (id == selected_id).then_some(Component {
            across,
            down,
            quantiser: (*self.quantisers.get(usize::from(quantiser))?)?,
            tables: [table(0, tables >> 4)?, table(1, tables & 15)?],
        })
    }
}

fn number(high: u8, low: u8) -> usize {
    u16::from_be_bytes([high, low]).into()
}
