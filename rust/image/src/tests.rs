//! Renders random jobs with every instruction set, of which Python can select only two.

use std::array::from_fn;

use twox_hash::XxHash3_64;

use crate::augment::{Eraser, MAX_BLUR_RADIUS, Step};
use crate::render::{Job, Renderer};
use crate::{Axis, Canvas, Filter, Format, Interleaved, Resizer, SampleType, Simd, Target, View};

struct Random(u64);

impl Random {
    fn below(&mut self, limit: usize) -> usize {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1);
        (self.0 >> 33) as usize % limit
    }

    /// Returns a multiple of 1/1000 between `-limit` and `limit`.
    fn within(&mut self, limit: usize) -> f64 {
        self.below(2000 * limit) as f64 / 1000.0 - limit as f64
    }

    /// Returns a length of up to `most`, which is often very short.
    fn length(&mut self, most: usize) -> usize {
        let most = [3, most][self.below(4).min(1)];
        1 + self.below(most)
    }

    /// Returns a factor that is usually 1, and otherwise tiny or huge.
    fn extreme(&mut self) -> f64 {
        [1e-9, 40.0, 1e5, 1e30, 1.0][self.below(32).min(4)]
    }

    fn filter(&mut self) -> Filter {
        Filter::from_code(self.below(4) as u8).unwrap()
    }

    /// Returns the whole axis, a crop of whole pixels or a fractional crop, resized to `size`.
    fn axis(&mut self, length: usize, size: usize, filter: Filter) -> Axis {
        let low = self.below(2) * self.below(length);
        let mut axis = Axis::unscaled(low..length - self.below(2) * self.below(length - low));
        if self.below(3) == 0 {
            let before = axis.extent * self.below(100) as f64 / 100.0;
            let share = (1 + self.below(100)) as f64 / 100.0;
            (axis.start, axis.extent) = (axis.start + before, (axis.extent - before) * share);
        }
        Axis {
            size: if self.below(6) == 0 { axis.size } else { size },
            reversed: self.below(2) == 0,
            filter,
            ..axis
        }
    }

    fn job(&mut self, width: usize, height: usize) -> Job {
        let (filter, orientation) = (self.filter(), 1 + self.below(8) as u8);
        let upright = if orientation < 5 {
            [width, height]
        } else {
            [height, width]
        };
        let size = [self.length(100), self.length(20)];
        let [x, y] = [0, 1].map(|at| self.axis(upright[at], size[at], filter));
        let transposed = false;
        let view = View { x, y, transposed }.to_stored_orientation(orientation, width, height);
        let [left, top, right, bottom] = [0; 4].map(|_| self.below(8).saturating_sub(5));
        Job {
            view: view.unwrap(),
            canvas: Canvas {
                width: left + x.size + right,
                height: top + y.size + bottom,
                left,
                top,
                fill: [5, 6, 7, 8],
            },
            steps: (0..self.below(4)).map(|_| self.step()).collect(),
        }
    }

    fn step(&mut self) -> Step {
        let factor = ((self.within(2) + 1.0) * self.extreme()) as f32;
        match self.below(20) {
            0 => Step::Invert,
            1 => Step::Posterize {
                bits: self.below(9) as u8,
            },
            2 => Step::Solarize {
                threshold: self.below(257) as u16,
            },
            3 => Step::SolarizeAdd {
                add: self.below(256) as u8,
                threshold: 128,
            },
            4 => Step::AutoContrast,
            5 => Step::Equalize,
            6 => Step::Brightness(factor),
            7 => Step::Contrast(factor),
            8 => Step::Saturation(factor),
            9 => Step::Sharpness(factor),
            10 => Step::Hue(factor),
            11 => Step::Grayscale,
            12 => Step::Blur {
                sigma: factor.abs(),
                radius: MAX_BLUR_RADIUS.min((self.below(12) as f64 * self.extreme()) as usize),
            },
            13 => Step::Erase {
                area: [0; 4].map(|_| self.below(30)),
                with: Eraser::Noise(self.0),
            },
            _ => Step::Warp {
                // Some entries stay those of the identity, which gives shears and translations.
                matrix: [(1, 1), (0, 1), (0, 9), (0, 1), (1, 1), (0, 9)].map(
                    |(identity, limit)| {
                        f64::from(identity)
                            + self.below(2) as f64 * self.within(limit) * self.extreme()
                    },
                ),
                filter: self.filter(),
                fill: [1, 2, 3, 4],
            },
        }
    }
}

#[test]
fn the_bytes_depend_on_neither_the_instruction_set_nor_earlier_pictures() {
    let (mut random, best, mut used) = (Random(0), Simd::detect(), Renderer::default());
    let tables = from_fn::<_, 4, _>(|_| from_fn(|_| random.below(0x7c00) as u16));
    let pairs = [[120.0, 60.0], [0.0, 255.0], [9.5, -3.0], [1.0, 7.0]];
    let mut digest = 0;
    for _ in 0..600 {
        let (width, height) = match random.below(16) {
            0 => (random.length(1000), random.length(3)),
            1 => (random.length(3), random.length(1000)),
            _ => (random.length(150), random.length(30)),
        };
        let planes = 1 + random.below(4);
        let channels = if planes == 1 {
            [1, 3, 4][random.below(3)]
        } else {
            planes
        };
        // Half of the samples are black or white, so that the filters overshoot.
        let pixels: Vec<_> = (0..width * height * planes)
            .map(|_| random.below(512).saturating_sub(128).min(255) as u8)
            .collect();
        let samples = [
            SampleType::Bytes,
            SampleType::Table(&tables),
            SampleType::Float(&pairs),
        ];
        let format = Format {
            samples: samples[random.below(3)],
            planar: random.below(2) == 0,
        };
        let job = random.job(width, height);
        let render = |renderer: &mut Renderer, simd, stale: u32| {
            let length = job.canvas.width * job.canvas.height * channels * format.sample_size();
            let mut words = vec![stale; length.div_ceil(4)];
            let bytes = &mut bytemuck::cast_slice_mut(&mut words)[..length];
            let mut source = Interleaved {
                pixels: &pixels,
                width,
                channels: planes,
            };
            let mut target = Target {
                bytes,
                channels,
                format,
            };
            renderer.render(simd, &mut source, &job, &mut target);
            target.bytes.to_vec()
        };
        let expected = render(&mut Renderer::default(), best, 0);
        for simd in [Simd::PORTABLE, best.without_avx512(), best] {
            assert!(
                render(&mut used, simd, u32::MAX) == expected,
                "{simd:?}, {width} x {height} x {planes}: {job:?}"
            );
        }
        digest = XxHash3_64::oneshot_with_seed(digest, &expected);
    }
    // Other processors, such as Arm's, must give these bytes too.
    assert_eq!(digest, 17001122719405241880);
}

#[test]
fn a_very_wide_row_needs_little_memory() {
    let (width, mut resizer, mut level) = (1 << 16, Resizer::default(), [0]);
    let view = View {
        x: Axis {
            size: 1,
            ..Axis::unscaled(0..width)
        },
        y: Axis::unscaled(0..1),
        transposed: false,
    };
    let mut source = Interleaved {
        pixels: &vec![77; width],
        width,
        channels: 1,
    };
    let format = Format {
        samples: SampleType::Bytes,
        planar: true,
    };
    let mut target = Target {
        bytes: &mut level,
        channels: 1,
        format,
    };
    resizer.resize(Simd::detect(), &mut source, &view, &mut target);
    assert_eq!(level, [77]);
    assert!(resizer.memory_usage() < 8 * width);
}

#[test]
fn a_step_survives_its_row() {
    let mut random = Random(1);
    for step in (0..200).map(|_| random.step()).chain([Step::User(3)]) {
        assert_eq!(Step::from_row(&step.to_row()), Some(step));
    }
}
