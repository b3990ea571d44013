//! Draws the steps of augmentation that a sample gets, from its key and its size alone.
//!
//! Resumed runs must repeat these draws, so the results must not change.

pub mod mixup;
mod named;
mod random;

use stoker_core::order::mix;

use crate::Filter;
use crate::augment::{Eraser, MAX_BLUR_RADIUS, Step};
use named::{Named, RandAugment};
use random::Random;

/// The number of boxes that `Erase` tries before it leaves a picture as it is.
const ERASE_ATTEMPTS: usize = 10;

/// The lowest and highest value of a uniform draw.
type Interval = [f64; 2];

/// An operation of `stoker.augment`, or a list of them.
pub struct Operation {
    probability: f64,
    kind: Kind,
}

enum Kind {
    Fixed(Step),
    List(Vec<Operation>),
    /// The choices, each with the running total of the weights, which ends at 1.
    OneOf(Vec<(Operation, f64)>),
    RandAugment(RandAugment, Warping),
    TrivialAugment(Warping),
    /// The brightness, contrast, saturation and hue.
    ColorJitter([Interval; 4]),
    /// A radius of 0 means three times the sigma.
    Blur {
        sigma: Interval,
        radius: usize,
    },
    Affine(Affine, Warping),
    /// Without a value, the box is filled with noise.
    Erase {
        area: Interval,
        aspect: Interval,
        value: Option<[f32; 3]>,
    },
}

/// How a warp reads between pixels, and what it shows outside the picture.
#[derive(Clone, Copy)]
struct Warping {
    filter: Filter,
    fill: [u8; 4],
}

struct Affine {
    degrees: Interval,
    translate: [f64; 2],
    scale: Interval,
    shear: [Interval; 2],
}

impl Operation {
    /// Makes an operation from the description that its Python class gives, which has validated
    /// the numbers. Returns `None` if the name or the count of the numbers is wrong.
    pub fn new(name: &str, probability: f64, numbers: &[f64], parts: Vec<Self>) -> Option<Self> {
        let intervals = numbers.as_chunks().0;
        let kind = match (name, numbers) {
            ("List", []) => Kind::List(parts),
            ("OneOf", totals) => {
                Kind::OneOf(parts.into_iter().zip(totals.iter().copied()).collect())
            }
            ("Function", &[index]) => Kind::Fixed(Step::User(index as usize)),
            ("Grayscale", []) => Kind::Fixed(Step::Grayscale),
            ("Solarize", &[threshold]) => Kind::Fixed(Step::Solarize {
                threshold: threshold as u16,
            }),
            ("ColorJitter", _) => Kind::ColorJitter(intervals.try_into().ok()?),
            ("GaussianBlur", &[low, high, radius]) => Kind::Blur {
                sigma: [low, high],
                radius: radius as usize,
            },
            ("Erase", [_, _, _, _, value @ ..]) => Kind::Erase {
                area: intervals[0],
                aspect: intervals[1],
                value: value
                    .first_chunk()
                    .map(|value| value.map(|number| number as f32)),
            },
            _ => Kind::with_warping(name, numbers)?,
        };
        Some(Self { probability, kind })
    }

    /// Appends the steps for a picture of this `[width, height]`.
    pub fn draw(&self, key: u64, size: [f64; 2], steps: &mut Vec<Step>) {
        let random = &mut Random::new(key);
        if !random.chance(self.probability) {
            return;
        }
        match &self.kind {
            Kind::Fixed(step) => steps.push(*step),
            Kind::List(parts) => {
                // Each part has its own key, so the options of one do not change the others' draws.
                let key = random.key();
                for (place, part) in (0..).zip(parts) {
                    part.draw(mix(key, place), size, steps);
                }
            }
            Kind::OneOf(choices) => {
                let point = random.uniform();
                if let Some((choice, _)) = choices.iter().find(|(_, total)| point < *total) {
                    choice.draw(random.key(), size, steps);
                }
            }
            Kind::RandAugment(options, warping) => options.draw(random, size, *warping, steps),
            Kind::TrivialAugment(warping) => steps.extend(named::trivial(random, size, *warping)),
            Kind::ColorJitter(intervals) => jitter(random, intervals, steps),
            Kind::Blur { sigma, radius } => {
                let sigma = random.between(*sigma);
                let radius = match radius {
                    0 => MAX_BLUR_RADIUS.min((3.0 * sigma).ceil() as usize),
                    _ => *radius,
                };
                steps.push(Step::Blur {
                    sigma: sigma as f32,
                    radius,
                });
            }
            Kind::Affine(affine, warping) => steps.push(warping.step(affine.draw(random, size))),
            Kind::Erase {
                area,
                aspect,
                value,
            } => {
                let with = value.map_or(Eraser::Noise(random.key()), Eraser::Constant);
                let area =
                    (0..ERASE_ATTEMPTS).find_map(|_| erased_box(random, *area, *aspect, size));
                steps.extend(area.map(|area| Step::Erase { area, with }));
            }
        }
    }
}

impl Kind {
    /// Reads an operation that can move pixels. Its numbers start with the filter and the fill.
    fn with_warping(name: &str, numbers: &[f64]) -> Option<Self> {
        let (&[filter, fill @ ..], numbers) = numbers.split_first_chunk::<5>()?;
        let warping = Warping {
            filter: Filter::from_code(filter as _)?,
            fill: fill.map(|level| level as u8),
        };
        Some(match (name, numbers, numbers.as_chunks().0) {
            ("TrivialAugment", [], _) => Self::TrivialAugment(warping),
            ("Affine", _, &[degrees, translate, scale, x, y]) => Self::Affine(
                Affine {
                    degrees,
                    translate,
                    scale,
                    shear: [x, y],
                },
                warping,
            ),
            ("RandAugment", &[count, magnitude, std, probability, _, ..], _) => {
                let choices = numbers[4..]
                    .iter()
                    .map(|&code| Named::ALL.get(code as usize).copied());
                let options = RandAugment {
                    count: count as usize,
                    magnitude,
                    std,
                    probability,
                    choices: choices.collect::<Option<_>>()?,
                };
                Self::RandAugment(options, warping)
            }
            _ => return None,
        })
    }
}

impl Warping {
    fn step(self, matrix: [f64; 6]) -> Step {
        let Self { filter, fill } = self;
        Step::Warp {
            matrix,
            filter,
            fill,
        }
    }
}

impl Affine {
    /// Returns the matrix from output to input. The picture is sheared along x and then along y,
    /// scaled and turned clockwise, all about its centre, and then moved by whole pixels.
    fn draw(&self, random: &mut Random, size: [f64; 2]) -> [f64; 6] {
        let (sin, cos) = libm::sincos(random.between(self.degrees).to_radians());
        let shift = [0, 1]
            .map(|axis| (random.between([-1.0, 1.0]) * self.translate[axis] * size[axis]).round());
        let scale = random.between(self.scale);
        let [x, y] = self
            .shear
            .map(|shear| libm::tan(random.between(shear).to_radians()));
        // The inverse undoes the turn first. Undoing a shear adds a multiple of one row to the other.
        let lower = [y * cos - sin, y * sin + cos];
        let upper = [cos + x * lower[0], sin + x * lower[1]];
        about_centre(
            [upper, lower].map(|row| row.map(|entry| entry / scale)),
            size,
            shift,
        )
    }
}

/// Completes a linear map from output to input, so that the centre lands `shift` from where it was.
fn about_centre([[a, b], [c, d]]: [[f64; 2]; 2], size: [f64; 2], shift: [f64; 2]) -> [f64; 6] {
    let centre = size.map(|length| length / 2.0);
    let [x, y] = [centre[0] + shift[0], centre[1] + shift[1]];
    [
        a,
        b,
        centre[0] - a * x - b * y,
        c,
        d,
        centre[1] - c * x - d * y,
    ]
}

/// Appends the four changes of colour in a random order, except those that are turned off.
fn jitter(random: &mut Random, intervals: &[Interval; 4], steps: &mut Vec<Step>) {
    let changes: [fn(f32) -> Step; 4] = [
        Step::Brightness,
        Step::Contrast,
        Step::Saturation,
        Step::Hue,
    ];
    let mut order = [0, 1, 2, 3];
    for last in (1..4).rev() {
        order.swap(last, random.below(last + 1));
    }
    for index in order {
        let (amount, neutral) = (
            random.between(intervals[index]),
            [1.0, 1.0, 1.0, 0.0][index],
        );
        if amount != neutral {
            steps.push(changes[index](amount as f32));
        }
    }
}

/// Draws a box (left, top, width, height), and returns it if it is smaller than the picture.
fn erased_box(
    random: &mut Random,
    area: Interval,
    aspect: Interval,
    size: [f64; 2],
) -> Option<[usize; 4]> {
    let area = random.between(area) * size[0] * size[1];
    let aspect = libm::exp(random.between(aspect.map(libm::log)));
    let [width, height] = [area * aspect, area / aspect].map(|square| square.sqrt().round());
    (width < size[0] && height < size[1]).then(|| {
        let [left, top] =
            [size[0] - width, size[1] - height].map(|room| random.below(room as usize + 1));
        [left, top, width as usize, height as usize]
    })
}
