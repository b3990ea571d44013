//! Turns decoded pixels into one output image: the geometry, the augmentation steps and then the
//! normalisation.

use crate::augment::{Augmenter, Step};
use crate::{Canvas, Resizer, RowSource, Simd, Target, View};

/// Everything that is done to an image to make one output.
#[derive(Clone, Debug)]
pub struct Job {
    pub view: View,
    /// The size of the output, and where the view lies in it.
    pub canvas: Canvas,
    pub steps: Vec<Step>,
}

/// Holds the working memory, which is reused from image to image.
#[derive(Default)]
pub struct Renderer {
    pub resizer: Resizer,
    pub augmenter: Augmenter,
}

impl Renderer {
    /// Writes a job's output to `target`, which must have the size of the canvas. The view must lie
    /// inside `source`.
    pub fn render(
        &mut self,
        simd: Simd,
        source: &mut dyn RowSource,
        job: &Job,
        target: &mut Target,
    ) {
        let Self { resizer, augmenter } = self;
        let (view, canvas) = (&job.view, &job.canvas);
        if job.steps.is_empty() {
            return resizer.resize_padded(simd, source, view, canvas, target);
        }
        let mut picture = augmenter.picture(canvas.width, canvas.height, target.channels);
        resizer.resize_padded(simd, source, view, canvas, &mut picture);
        augmenter.run(simd, &job.steps, target);
    }

    /// Returns the size of the working memory in bytes.
    pub fn memory_usage(&self) -> usize {
        self.resizer.memory_usage() + self.augmenter.memory_usage()
    }
}
