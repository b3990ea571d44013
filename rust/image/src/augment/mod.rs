//! Changes a picture's colours and geometry, and writes the result to the batch.

mod step;

pub use step::{Eraser, MAX_BLUR_RADIUS, STEP_COLUMNS, Step};
