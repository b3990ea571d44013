//! The outlines of objects in COCO and YOLO annotations, and the lines of YOLO's label files.
//!
//! A mask is a list of runs. Its pixels are numbered down each column in turn, as in COCO.

use std::ops::Range;

type Run = Range<usize>;
pub type Result<T> = std::result::Result<T, &'static str>;

/// COCO traces a polygon on a grid with this many points for each pixel.
const GRID: i64 = 5;
const MAX_COORDINATE: f64 = 1e8;
const MAX_CROSSINGS: usize = 1 << 24;
const BAD_POLYGON: &str = "is not made of lists of x and y";
const BAD_COUNTS: &str = "has counts that do not add up to its size";

/// The size of the picture that a mask covers.
#[derive(Clone, Copy, Debug)]
pub struct Size {
    pub width: usize,
    pub height: usize,
}

fn words(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.split(|&byte| byte.is_ascii_whitespace() || matches!(byte, b',' | b'[' | b'"'))
        .filter(|word| !word.is_empty())
}

fn number(word: &[u8]) -> Option<f64> {
    str::from_utf8(word).ok()?.parse().ok()
}

/// Draws up to eight masks on a canvas of zeros, each in one bit of the pixels.
///
/// An outline is the JSON text of COCO's `segmentation`, or the numbers of one polygon. With
/// `normalized`, coordinates are fractions of the size. An error has the number of its outline.
pub fn draw(
    outlines: &[&[u8]],
    size: Size,
    normalized: bool,
    canvas: &mut [u8],
) -> std::result::Result<(), (usize, &'static str)> {
    let Size { width, height } = size;
    if canvas.is_empty() {
        return Ok(());
    }
    // The first step marks where a mask starts and stops in each column.
    for (bit, text) in outlines.iter().enumerate() {
        let runs = match text.first() {
            Some(b'{') => encoded_runs(text, size),
            _ => polygon_runs(text, size, normalized),
        };
        for run in runs.map_err(|reason| (bit, reason))? {
            for x in run.start / height..run.end.div_ceil(height) {
                canvas[run.start.saturating_sub(x * height) * width + x] ^= 1 << bit;
                if run.end < (x + 1) * height {
                    canvas[(run.end - x * height) * width + x] ^= 1 << bit;
                }
            }
        }
    }
    for y in 1..height {
        let (above, row) = canvas[(y - 1) * width..][..2 * width].split_at_mut(width);
        row.iter_mut()
            .zip(above)
            .for_each(|(to, from)| *to ^= *from);
    }
    Ok(())
}

/// Fills each plane of `out` with one bit of `packed`, from the lowest.
pub fn unpack(packed: &[u8], out: &mut [u8]) {
    for (bit, plane) in (0..8).zip(out.chunks_mut(packed.len().max(1))) {
        for (to, from) in plane.iter_mut().zip(packed) {
            *to = u8::from(from & (1 << bit) != 0);
        }
    }
}

/// Returns the union of the polygons, as runs that do not overlap.
fn polygon_runs(text: &[u8], size: Size, normalized: bool) -> Result<Vec<Run>> {
    let scales = [size.width, size.height].map(|side| if normalized { side as f64 } else { 1.0 });
    let (mut runs, mut crossings) = (Vec::new(), Vec::new());
    for polygon in text.split(|&byte| byte == b']') {
        let on_grid = |(word, scale)| {
            let value: f64 = number(word)? * scale;
            (value.abs() <= MAX_COORDINATE).then_some((GRID as f64 * value + 0.5) as i64)
        };
        let numbers = words(polygon).zip(scales.into_iter().cycle()).map(on_grid);
        let numbers: Vec<i64> = numbers.collect::<Option<_>>().ok_or(BAD_POLYGON)?;
        let points = numbers.as_chunks::<2>().0;
        for (&from, &to) in points.iter().zip(points.iter().cycle().skip(1)) {
            cross_columns(from, to, size, &mut crossings);
            if crossings.len() + runs.len() > MAX_CROSSINGS {
                return Err("crosses columns of pixels more than the limit of 2^24 times");
            }
        }
        crossings.sort_unstable();
        runs.extend(crossings.as_chunks().0.iter().map(|&[from, to]| from..to));
        crossings.clear();
    }
    runs.sort_unstable_by_key(|run| run.start);
    runs.dedup_by(|next, run| {
        let overlaps = next.start <= run.end;
        if overlaps {
            run.end = run.end.max(next.end);
        }
        overlaps
    });
    Ok(runs)
}

/// Adds the first pixel below an edge, for each column whose centre the edge crosses.
///
/// The edge is stepped along its longer axis from the lower end, and the other coordinate is
/// rounded. That decides the pixels on the border in the way that pycocotools does.
fn cross_columns(a: [i64; 2], b: [i64; 2], size: Size, crossings: &mut Vec<usize>) {
    let long = usize::from((a[0] - b[0]).abs() < (a[1] - b[1]).abs());
    let (from, to) = if a[long] <= b[long] { (a, b) } else { (b, a) };
    let steps = to[long] - from[long];
    let slope = (to[1 - long] - from[1 - long]) as f64 / steps as f64;
    let other = |step: i64| (from[1 - long] as f64 + slope * step as f64 + 0.5) as i64;
    // A pixel's centre lies between the grid points 2 and 3.
    let first_from = |point: i64, limit: usize| ((point + 2) / GRID).clamp(0, limit as i64);
    for x in first_from(a[0].min(b[0]), size.width)..first_from(a[0].max(b[0]), size.width) {
        let left = GRID * x + 2;
        let y = if long == 0 {
            other(left - from[0]).min(other(left + 1 - from[0]))
        } else {
            let (mut before, mut after) = (0, steps);
            while after - before > 1 {
                let middle = (before + after) / 2;
                match (other(middle) <= left) == (slope > 0.0) {
                    true => before = middle,
                    false => after = middle,
                }
            }
            from[1] + before
        };
        crossings.push(x as usize * size.height + first_from(y, size.height) as usize);
    }
}

/// Returns the text that follows a key of a JSON object.
fn after_key<'a>(text: &'a [u8], key: &[u8]) -> Option<&'a [u8]> {
    let at = text.windows(key.len()).position(|window| window == key)?;
    let rest = text[at + key.len()..].trim_ascii_start();
    Some(rest.strip_prefix(b":")?.trim_ascii_start())
}

/// Parses the list of whole numbers that `text` starts with.
fn integers(text: &[u8]) -> Option<Vec<i64>> {
    let list = text
        .strip_prefix(b"[")?
        .split(|&byte| byte == b']')
        .next()?;
    let whole = |word| number(word).filter(|value| value.fract() == 0.0);
    words(list).map(|word| Some(whole(word)? as i64)).collect()
}

/// Reads a run-length encoding, whose counts are a list or a compressed string.
fn encoded_runs(text: &[u8], size: Size) -> Result<Vec<Run>> {
    let (Some(stated), Some(counts)) = (
        after_key(text, b"\"size\"").and_then(integers),
        after_key(text, b"\"counts\""),
    ) else {
        return Err("is a dict without size and counts");
    };
    if stated != [size.height as i64, size.width as i64] {
        return Err("has a size that is not the picture's");
    }
    let counts = match counts.strip_prefix(b"\"") {
        Some(string) => expand_counts(string),
        None => integers(counts),
    };
    let (mut runs, mut end) = (Vec::new(), 0usize);
    for (place, count) in counts.ok_or("has damaged counts")?.into_iter().enumerate() {
        let start = end;
        end = start.saturating_add(count.try_into().or(Err(BAD_COUNTS))?);
        if place % 2 == 1 && start < end {
            runs.push(start..end);
        }
    }
    match end == size.width * size.height {
        true => Ok(runs),
        false => Err(BAD_COUNTS),
    }
}

/// Reads compressed counts from a JSON string, after its opening quote.
///
/// Each character is 48 plus five bits of a signed number, plus 32 if more bits follow. From the
/// fourth on, a number is the difference from the count two places earlier.
fn expand_counts(mut text: &[u8]) -> Option<Vec<i64>> {
    let (mut counts, mut value, mut bits) = (Vec::<i64>::new(), 0i64, 0);
    loop {
        let (character, length) = match text {
            [b'"', ..] => return (bits == 0).then_some(counts),
            [b'\\', b'\\', ..] => (b'\\', 2),
            [b'\\', b'u', rest @ ..] => {
                let digits = str::from_utf8(rest.get(..4)?).ok()?;
                (u8::from_str_radix(digits, 16).ok()?, 6)
            }
            _ => (*text.first()?, 1),
        };
        text = &text[length..];
        let code = character.checked_sub(48).filter(|&c| c < 64 && bits < 60)?;
        value |= i64::from(code & 31) << bits;
        bits += 5;
        if code < 32 {
            let signed = value << (64 - bits) >> (64 - bits);
            let earlier = counts.len().checked_sub(2).filter(|&place| place > 0);
            counts.push(signed.checked_add(earlier.map_or(0, |place| counts[place]))?);
            (value, bits) = (0, 0);
        }
    }
}

/// The lines of label files that are not blank.
#[derive(Debug, Default)]
pub struct Labels {
    /// The number of such lines in each file.
    pub counts: Vec<i64>,
    /// The number of each line in its file, from 1.
    pub lines: Vec<i64>,
    /// The number of words in each line.
    pub lengths: Vec<i64>,
    /// The value of each word, or NaN if it is not a number.
    pub numbers: Vec<f64>,
    /// Where each line's text after its first word starts in the file.
    pub rest_starts: Vec<i64>,
    pub rest_lengths: Vec<i64>,
}

impl Labels {
    pub fn add_file(&mut self, file: &[u8]) {
        let (before, mut line) = (self.lines.len(), 1);
        let mut end = if file.starts_with(b"\xef\xbb\xbf") {
            3
        } else {
            0
        };
        for text in file[end..].split_inclusive(|byte| matches!(byte, b'\n' | b'\r')) {
            end += text.len();
            let (text, count) = (text.trim_ascii_start(), self.numbers.len());
            if !text.starts_with(b"#") {
                let words = text
                    .split(u8::is_ascii_whitespace)
                    .filter(|w| !w.is_empty());
                let values = words.map(|word| number(word).unwrap_or(f64::NAN));
                self.numbers.extend(values);
            }
            if self.numbers.len() > count {
                let rest =
                    text.len() - text.iter().take_while(|b| !b.is_ascii_whitespace()).count();
                self.lines.push(line);
                self.lengths.push((self.numbers.len() - count) as i64);
                self.rest_starts.push((end - rest) as i64);
                self.rest_lengths.push(rest as i64);
            }
            line += i64::from(!file[end - 1..].starts_with(b"\r\n"));
        }
        self.counts.push((self.lines.len() - before) as i64);
    }
}
