//! The test case that the two JPEG targets share. Seed them with a folder of small JPEG files.

use stoker_image::file::{DecodeError, Need};
use stoker_image::jpeg::{Decoder, Header};
use stoker_image::{Axis, Filter, Format, Resizer, SampleType, Simd, Target, View};

/// Large enough to reach every code path, and small enough for many runs per second.
const MAX_PIXELS: usize = 1 << 17;

/// A JPEG file, with a crop, size and mode that are taken from its bytes 11 to 19. The decoder
/// ignores those bytes, which hold JFIF's version and density.
pub struct JpegCase<'a> {
    pub header: Header<'a>,
    view: View,
    channels: usize,
    dct_scaling: bool,
}

impl<'a> JpegCase<'a> {
    pub fn parse(file: &'a [u8]) -> Option<Self> {
        let header = Header::parse(file).filter(|h| h.width * h.height <= MAX_PIXELS)?;
        let choice = |at: usize| usize::from(file[11 + at]);
        let axis = |length: usize, at: usize| {
            let start = choice(at) * length / 256;
            let extent = (length - start) * (256 - choice(at + 1)) / 256;
            let exact = Axis::unscaled(start..start + extent.max(1));
            let size = [choice(at + 2) % 64, exact.size][usize::from(choice(at + 2) % 64 == 0)];
            let reversed = choice(at + 2) > 127;
            Axis {
                size,
                reversed,
                filter: Filter::from_code(file[19] % 4).expect("there are four"),
                ..exact
            }
        };
        let (mut width, mut height) = (header.width, header.height);
        if header.orientation >= 5 {
            (width, height) = (height, width);
        }
        let (x, y) = (axis(width, 0), axis(height, 3));
        let upright = View {
            x,
            y,
            transposed: false,
        };
        Some(Self {
            view: upright
                .to_stored_orientation(header.orientation, header.width, header.height)
                .expect("it fits"),
            channels: [3, 1, 4][choice(6) % 3],
            dct_scaling: choice(7) % 2 == 0,
            header,
        })
    }

    /// Returns the seek points that the index would hold if its size were not limited.
    pub fn points(&self, decoder: &mut Decoder) -> Vec<u64> {
        decoder
            .points(Simd::detect(), &self.header, 1 << 30)
            .unwrap_or_default()
    }

    pub fn decode(
        &self,
        decoder: &mut Decoder,
        simd: Simd,
        points: &[u64],
    ) -> Result<Vec<u8>, DecodeError> {
        let mut pixels = vec![0; self.view.x.size * self.view.y.size * self.channels];
        let format = Format {
            samples: SampleType::Bytes,
            planar: false,
        };
        let mut target = Target {
            bytes: &mut pixels,
            channels: self.channels,
            format,
        };
        let views = [self.view].into_iter();
        let need = Need::of(views, self.dct_scaling, self.channels == 1);
        let (source, denom) = decoder.decode(simd, &self.header, &need, points)?;
        Resizer::default().resize(simd, source, &self.view.downscaled(denom), &mut target);
        Ok(pixels)
    }
}
