//! The weights of the four pixels around a position.

/// For each 256th of a pixel, four weights, each repeated for four channels. They are negated
/// fractions of 32768, because 16 bits can hold -1 and not 1.
pub type Weights = [[[i16; 4]; 4]; 256];

pub static LINEAR: Weights = table(false);
/// The cubic convolution kernel with a = -1.
pub static CUBIC: Weights = table(true);

const fn table(cubic: bool) -> Weights {
    const fn fixed(weight: f64) -> i32 {
        (weight * -32768.0) as i32
    }
    let (mut table, mut phase) = ([[[0; 4]; 4]; 256], 0);
    while phase < 256 {
        let t = phase as f64 / 256.0;
        let (first, third, fourth) = match cubic {
            true => (
                fixed(-t * (1.0 - t) * (1.0 - t)),
                fixed(t + t * t * (1.0 - t)),
                fixed(-t * t * (1.0 - t)),
            ),
            false => (0, fixed(t), 0),
        };
        let second = fixed(1.0) - first - third - fourth;
        table[phase] = [
            [first as i16; 4],
            [second as i16; 4],
            [third as i16; 4],
            [fourth as i16; 4],
        ];
        phase += 1;
    }
    table
}
