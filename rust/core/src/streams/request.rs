//! Finds the tokens of some packs, and says which documents to tokenise for those that are missing.
//!
//! A request claims the streams that lack tokens, so that no other tokenises the same documents.
//! Each function returns `None` if its arguments do not fit the request.

use std::collections::BTreeMap;

use super::{Chunk, Document, Mark, Streams};

/// A request claims streams until it needs this many tokens of them, and leaves the rest to others.
const CLAIMED_TOKENS: i64 = 1 << 18;
/// A stream is tokenised ahead by a fraction of what it has given, so that a short run wastes little.
const AHEAD_DIVISOR: i64 = 16;
/// Wanted packs that are at most this many packs apart are tokenised in one call.
const MAX_HOLE_PACKS: i64 = 8;

/// The packs that a request wants from one stream.
struct Job {
    stream: i64,
    /// Each one's number and its index in the request, last pack first.
    packs: Vec<(i64, usize)>,
    /// The tokens that have been found for the next pack.
    filled: i64,
}

/// A stream in which a request needs the token at `target`.
pub struct Claim {
    pub stream: i64,
    pub target: i64,
    /// The last known place before the target.
    pub mark: Mark,
    /// Whether the gap is more than the other open requests are likely to use.
    pub is_far: bool,
}

/// The documents that were tokenised for the claims, one claim after another.
pub struct Tokenized<'a> {
    pub rows: &'a [i64],
    /// Where each document starts in each field.
    pub starts: &'a [i64],
    pub lengths: &'a [i64],
    /// The tokens that each document adds to its stream, including any separator.
    pub sizes: &'a [i64],
    pub fields: &'a [&'a [i32]],
}

pub struct Request {
    length: i64,
    stride: i64,
    /// Whether tokens that have gone into a pack are dropped.
    uses_up: bool,
    count: usize,
    jobs: Vec<Job>,
    /// Each claimed job, and the first and the number of the documents to tokenise for it.
    claims: Vec<(usize, Mark, i64)>,
    /// For each run of tokens from one document: the pack's index, where the document would start
    /// in the output, its row, the run's start in it, the run's size and the document's length.
    pieces: Vec<[i64; 6]>,
    /// The first bad row of each bad pack, by the pack's index.
    pub bad_rows: BTreeMap<usize, i64>,
}

impl Request {
    /// Asks for pack `packs[i]` of stream `numbers[i]`. The request must be closed.
    pub fn open(
        streams: &mut Streams,
        [numbers, packs]: [&[i64]; 2],
        [length, stride]: [i64; 2],
        uses_up: bool,
    ) -> Self {
        let mut wanted: Vec<_> = numbers.iter().zip(packs).zip(0..).collect();
        wanted.sort_unstable();
        let job = |group: &[((&i64, &i64), usize)]| Job {
            stream: *group[0].0.0,
            packs: group
                .iter()
                .rev()
                .map(|&((_, &pack), index)| (pack, index))
                .collect(),
            filled: 0,
        };
        streams.open_requests += 1;
        Self {
            length,
            stride,
            uses_up,
            count: wanted.len(),
            jobs: wanted.chunk_by(|a, b| a.0.0 == b.0.0).map(job).collect(),
            claims: Vec::new(),
            pieces: Vec::new(),
            bad_rows: BTreeMap::new(),
        }
    }

    pub fn close(&mut self, streams: &mut Streams) {
        for (job, ..) in self.claims.drain(..) {
            streams.stream(self.jobs[job].stream).claimed = false;
        }
        streams.open_requests -= 1;
    }

    pub fn is_complete(&self) -> bool {
        self.jobs.is_empty()
    }

    /// Copies the tokens that are at hand to `out`, which holds all the packs for each field in
    /// turn. Then claims some of the free streams that lack tokens.
    pub fn claim(&mut self, streams: &mut Streams, out: &mut [i32]) -> Option<Vec<Claim>> {
        self.claims.is_empty().then_some(())?;
        for job in 0..self.jobs.len() {
            self.collect(job, streams, out)?;
        }
        self.jobs.retain(|job| !job.packs.is_empty());
        let (mut claims, mut tokens, others) = (Vec::new(), 0, streams.open_requests - 1);
        for (index, job) in self.jobs.iter().enumerate() {
            let stream = streams.stream(job.stream);
            if tokens < CLAIMED_TOKENS && !stream.claimed {
                let wanted = job.packs.len() as i64 * self.length;
                let target = job.packs.last()?.0 * self.stride + job.filled;
                let mark = stream.mark_before(target);
                (stream.claimed, tokens) = (true, tokens + wanted);
                self.claims.push((index, mark, 0));
                claims.push(Claim {
                    stream: job.stream,
                    target,
                    mark,
                    is_far: target - mark.offset > self.length + 2 * others * wanted,
                });
            }
        }
        Some(claims)
    }

    /// Chooses the documents that will probably fill each claim's next packs, from these marks on.
    /// Returns how many they are.
    pub fn plan(
        &mut self,
        streams: &mut Streams,
        marks: impl Iterator<Item = Mark>,
        [max_ahead, max_tokens, max_rows]: [i64; 3],
    ) -> Option<Vec<i64>> {
        let plan = |((job, start, count), mark): (&mut (usize, Mark, i64), Mark)| {
            let job = &self.jobs[*job];
            let (stream, mut last) = (streams.stream(job.stream), job.packs.last()?.0);
            for &(pack, _) in job.packs.iter().rev() {
                last = if pack - last > MAX_HOLE_PACKS {
                    break;
                } else {
                    pack
                };
            }
            let mut tokens = (last * self.stride + self.length - mark.offset).min(max_tokens);
            // Where documents have been skipped, those ahead may be skipped too.
            match mark == *start {
                true => tokens += (stream.tokens_given / AHEAD_DIVISOR).min(max_ahead),
                false => stream.add_mark(mark),
            }
            let gaps = stream
                .chunks
                .iter()
                .map(|chunk| chunk.start.number - mark.number);
            let limit = gaps.filter(|&gap| gap > 0).fold(max_rows, i64::min);
            (*start, *count) = (mark, stream.rows_for(tokens).min(limit));
            Some(*count)
        };
        self.claims.iter_mut().zip(marks).map(plan).collect()
    }

    /// Returns the rows of the planned documents, or the claims whose `known_rows` lack them.
    pub fn rows(&self, streams: &mut Streams) -> Result<Vec<i64>, Vec<usize>> {
        let (mut rows, mut missing) = (Vec::new(), Vec::new());
        for (claim, &(job, mark, count)) in self.claims.iter().enumerate() {
            match streams
                .stream(self.jobs[job].stream)
                .rows(mark.number, count)
            {
                Some(known) => rows.extend(known),
                None => missing.push(claim),
            }
        }
        if missing.is_empty() {
            Ok(rows)
        } else {
            Err(missing)
        }
    }

    /// Adds a chunk to each claimed stream, takes its tokens, and releases the stream.
    pub fn add(&mut self, streams: &mut Streams, new: &Tokenized, out: &mut [i32]) -> Option<()> {
        let mut end = new.rows.len();
        while let Some(&(job, mark, count)) = self.claims.last() {
            let range = end.checked_sub(count as usize)?..end;
            (end, streams.clock) = (range.start, streams.clock + 1);
            let chunk = new.chunk(range, mark, streams.clock)?;
            if !chunk.documents.is_empty() {
                streams.size = (streams.size.0 + chunk.nbytes(), streams.size.1 + 1);
            }
            let stream = streams.stream(self.jobs[job].stream);
            stream.add_mark(Mark {
                offset: chunk.stop,
                number: mark.number + count,
            });
            stream.observe(count as usize, chunk.stop - mark.offset);
            if !chunk.documents.is_empty() {
                let place = stream.chunks.partition_point(|other| other.start <= mark);
                stream.chunks.insert(place, chunk);
            }
            stream.claimed = false;
            self.claims.pop();
            // The tokens are taken at once, so that they cannot be evicted unused.
            self.collect(job, streams, out)?;
        }
        Some(())
    }

    /// Copies the tokens of a job's packs from the stream's chunks, until one is missing.
    fn collect(&mut self, job: usize, streams: &mut Streams, out: &mut [i32]) -> Option<()> {
        let (job, length, stride) = (&mut self.jobs[job], self.length, self.stride);
        let stream = streams.streams.entry(job.stream).or_default();
        while let Some(&(pack, index)) = job.packs.last() {
            if let Some(&row) = stream.bad_rows.get(&pack) {
                self.bad_rows.insert(index, row);
                job.filled = length;
            }
            if job.filled == length {
                (stream.tokens_given, job.filled) = (stream.tokens_given + stride, 0);
                job.packs.pop();
                continue;
            }
            let first = pack * stride;
            let offset = first + job.filled;
            let holds = |chunk: &Chunk| (chunk.start.offset..chunk.stop).contains(&offset);
            let Some(place) = stream.chunks.iter().rposition(holds) else {
                break;
            };
            let chunk = &mut stream.chunks[place];
            let (stop, shift) = (
                chunk.stop.min(first + length),
                index as i64 * length - first,
            );
            let skipped = chunk
                .documents
                .partition_point(|other| other.offsets[1] <= offset);
            for document in chunk.documents[skipped..]
                .iter()
                .take_while(|d| d.offsets[0] < stop)
            {
                let [begin, end] = document.offsets;
                let (start, size) = (offset.max(begin) - begin, stop.min(end) - offset.max(begin));
                let copied = size.min(document.length - start) as usize;
                for (number, field) in chunk.fields.iter().enumerate() {
                    let target = (number * self.count) as i64 * length + shift + begin + start;
                    let tokens = field
                        .get(document.start + start as usize..)?
                        .get(..copied)?;
                    out.get_mut(target as usize..)?
                        .get_mut(..copied)?
                        .copy_from_slice(tokens);
                }
                let (row, length) = (document.row, document.length);
                self.pieces
                    .push([index as i64, shift + begin, row, start, size, length]);
            }
            // A pack shares at most one token with each of its neighbours.
            let edges = i64::from(job.filled == 0) + i64::from(stop == first + length);
            chunk.unused -=
                i64::from(self.uses_up) * (2 * (stop - offset) - edges * (length - stride));
            (job.filled, streams.clock) = (stop - first, streams.clock + 1);
            chunk.used_at = streams.clock;
            if chunk.unused <= 0 {
                streams.size = (streams.size.0 - chunk.nbytes(), streams.size.1 - 1);
                stream.chunks.remove(place);
            }
        }
        Some(())
    }

    /// Returns the columns of `pieces` for the good packs, pack after pack.
    pub fn pieces(&mut self) -> [Vec<i64>; 6] {
        self.pieces
            .retain(|piece| !self.bad_rows.contains_key(&(piece[0] as usize)));
        self.pieces.sort_by_key(|piece| piece[0]);
        std::array::from_fn(|column| self.pieces.iter().map(|piece| piece[column]).collect())
    }
}

impl Tokenized<'_> {
    /// Copies some of the documents, so that one stream does not keep those of others in memory.
    fn chunk(&self, range: std::ops::Range<usize>, start: Mark, used_at: u64) -> Option<Chunk> {
        let (mut documents, mut spans) = (Vec::new(), Vec::new());
        let (mut stop, mut tokens) = (start.offset, 0);
        for index in range {
            let (size, length) = (*self.sizes.get(index)?, *self.lengths.get(index)?);
            if size > 0 {
                let (row, offsets) = (*self.rows.get(index)?, [stop, stop + size]);
                let span =
                    *self.starts.get(index)? as usize..(self.starts[index] + length) as usize;
                documents.push(Document {
                    row,
                    offsets,
                    start: tokens,
                    length,
                });
                (stop, tokens) = (stop + size, tokens + span.len());
                spans.push(span);
            }
        }
        let copy = |field: &&[i32]| {
            let parts: Option<Vec<_>> = spans.iter().map(|span| field.get(span.clone())).collect();
            Some(parts?.concat())
        };
        let fields = self.fields.iter().map(copy).collect::<Option<_>>()?;
        let unused = 2 * (stop - start.offset);
        Some(Chunk {
            start,
            stop,
            documents,
            fields,
            unused,
            used_at,
        })
    }
}
