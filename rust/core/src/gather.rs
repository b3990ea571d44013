//! Copies items from many buffers into one.

pub mod distinct;
pub mod lists;

/// Run `i` is `counts[i]` items of part number `which[i]`, starting at item `starts[i]`.
#[derive(Clone, Copy)]
pub struct Runs<'a> {
    pub which: &'a [i64],
    pub starts: &'a [i64],
    /// `None` if every run is one item.
    pub counts: Option<&'a [i64]>,
}

/// Copies the runs into `out`, back to back. Each item is `size` bytes long.
///
/// Returns `None` if a run lies outside its part, or if the runs do not fill `out` exactly.
pub fn gather(parts: &[&[u8]], runs: Runs<'_>, size: usize, out: &mut [u8]) -> Option<()> {
    // With a constant size, copying an item is one move instead of a call.
    match (runs.counts, size) {
        (None, 1) => copy(parts, runs, |_| Some(1), 1, out),
        (None, 2) => copy(parts, runs, |_| Some(1), 2, out),
        (None, 4) => copy(parts, runs, |_| Some(1), 4, out),
        (None, 8) => copy(parts, runs, |_| Some(1), 8, out),
        (None, _) => copy(parts, runs, |_| Some(1), size, out),
        (Some(counts), _) => copy(parts, runs, |run| index(*counts.get(run)?), size, out),
    }
}

#[inline(always)]
fn copy(
    parts: &[&[u8]],
    runs: Runs<'_>,
    count: impl Fn(usize) -> Option<usize>,
    size: usize,
    mut out: &mut [u8],
) -> Option<()> {
    for (run, (&part, &start)) in runs.which.iter().zip(runs.starts).enumerate() {
        let length = count(run)?.checked_mul(size)?;
        let source = parts.get(index(part)?)?;
        let source = source.get(index(start)?.checked_mul(size)?..)?;
        let (target, rest) = out.split_at_mut_checked(length)?;
        target.copy_from_slice(source.get(..length)?);
        out = rest;
    }
    out.is_empty().then_some(())
}

fn index(number: i64) -> Option<usize> {
    number.try_into().ok()
}
