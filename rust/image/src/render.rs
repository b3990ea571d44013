//! Turns decoded pixels into one output image: the geometry, the augmentation steps and then the
//! normalisation.

use std::ops::Range;

use crate::augment::{Augmenter, Step};
use crate::file::Need;
use crate::resize::PAD;
use crate::simd::scratch;
use crate::{Canvas, Resizer, RowSource, Simd, Target, View};

/// A larger copy of an image would leave the cache, and be no faster to read than its source.
const MAX_SHARED_BYTES: usize = 8 << 20;

/// Everything that is done to an image to make one output.
#[derive(Clone)]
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
    shared: Vec<u8>,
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
        let (resizer, augmenter) = (&mut self.resizer, &mut self.augmenter);
        let (view, canvas) = (&job.view, &job.canvas);
        if job.steps.is_empty() {
            return resizer.resize_padded(simd, source, view, canvas, target);
        }
        let mut picture = augmenter.picture(canvas.width, canvas.height, target.channels);
        resizer.resize_padded(simd, source, view, canvas, &mut picture);
        augmenter.run(simd, &job.steps, target);
    }

    /// Renders each job from a source that covers `need`, and is reduced by `denom`. The jobs'
    /// views refer to the image at its full size.
    pub fn render_all(
        &mut self,
        simd: Simd,
        (source, denom): (&mut dyn RowSource, usize),
        need: &Need,
        jobs: &mut [(Job, Target)],
    ) {
        let mut pixels_read = 0;
        for (Job { view, .. }, _) in jobs.iter_mut() {
            *view = view.downscaled(denom);
            pixels_read += view.x.span().len() * view.y.span().len();
        }
        let (columns, rows) = need.reduced(denom);
        let row_size = source.planes() * columns.len().next_multiple_of(PAD);
        // A source converts its colours on every read, so a copy pays where the views overlap.
        let overlap = 2 * pixels_read >= 3 * columns.len() * rows.len();
        let (mut buffer, mut shared) = (std::mem::take(&mut self.shared), None);
        if overlap && row_size * rows.len() <= MAX_SHARED_BYTES {
            let samples = scratch(&mut buffer, row_size * rows.len());
            for (y, row) in rows.clone().zip(samples.chunks_mut(row_size)) {
                source.read(simd, y, columns.clone(), row);
            }
            shared = Some(SharedRows {
                samples,
                planes: source.planes(),
                row_size,
                origin: (columns.start, rows.start),
            });
        }
        let source: &mut dyn RowSource = match &mut shared {
            Some(shared) => shared,
            None => source,
        };
        for (job, target) in jobs {
            self.render(simd, source, job, target);
        }
        self.shared = buffer;
    }

    /// Returns the size of the working memory in bytes.
    pub fn memory_usage(&self) -> usize {
        self.resizer.memory_usage() + self.augmenter.memory_usage() + self.shared.len()
    }
}

/// A copy of a part of an image. Each row holds its planes one after another.
struct SharedRows<'a> {
    samples: &'a [u8],
    planes: usize,
    row_size: usize,
    /// The coordinates of the first pixel.
    origin: (usize, usize),
}

impl RowSource for SharedRows<'_> {
    fn planes(&self) -> usize {
        self.planes
    }

    fn read(&mut self, _: Simd, y: usize, columns: Range<usize>, out: &mut [u8]) {
        let row = &self.samples[(y - self.origin.1) * self.row_size..][..self.row_size];
        let (first, length) = (columns.start - self.origin.0, columns.len());
        let planes = row.chunks(self.row_size / self.planes);
        for (out, plane) in out.chunks_mut(out.len() / self.planes).zip(planes) {
            out[..length].copy_from_slice(&plane[first..][..length]);
        }
    }
}
