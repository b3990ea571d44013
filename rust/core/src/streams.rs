//! What a process remembers of endless streams of documents, and how packs are cut from that.
//!
//! A stream is its documents' tokens and separators, one after another. Nothing here decides what a
//! pack holds: the caller supplies the documents, and this keeps their tokens until they are used.

use std::collections::HashMap;

pub mod request;

/// A stream first reads this many documents, and then judges their size by its recent ones.
const FIRST_ROWS: i64 = 2;
const MAX_GROWTH: f64 = 8.0;
const DECAY: f64 = 0.75;
const MAX_MARKS: usize = 16;

/// A known place in a stream.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Mark {
    /// The number of tokens before it.
    pub offset: i64,
    /// The number of documents before it.
    pub number: i64,
}

/// A document that has tokens.
struct Document {
    row: i64,
    /// Where it starts in the stream, and where it stops after any separator.
    offsets: [i64; 2],
    /// Where its tokens start in each of the chunk's fields.
    start: usize,
    length: i64,
}

/// Consecutive documents of a stream that were tokenised together.
struct Chunk {
    start: Mark,
    stop: i64,
    documents: Vec<Document>,
    fields: Vec<Vec<i32>>,
    /// Twice the tokens that no pack has taken, so that two packs can each take half of a token.
    unused: i64,
    /// The value of `Streams::clock` when it was last used.
    used_at: u64,
}

impl Chunk {
    fn nbytes(&self) -> usize {
        let tokens: usize = self.fields.iter().map(Vec::len).sum();
        4 * tokens + size_of_val(&self.documents[..]) + 256
    }
}

#[derive(Default)]
pub struct Stream {
    /// In ascending order. The start of the stream is left out.
    marks: Vec<Mark>,
    /// In ascending order.
    chunks: Vec<Chunk>,
    /// The first bad row of each bad pack.
    pub bad_rows: HashMap<i64, i64>,
    /// The number of a document, and the rows of the documents from that one on.
    pub known_rows: (i64, Vec<i64>),
    tokens_given: i64,
    /// The documents that were tokenised lately and their tokens, with less weight on older ones.
    recent: [f64; 2],
    /// Whether a request is tokenising documents of this stream.
    claimed: bool,
}

impl Stream {
    pub fn mark_before(&self, offset: i64) -> Mark {
        let count = self.marks.partition_point(|mark| mark.offset <= offset);
        self.marks[..count].last().copied().unwrap_or_default()
    }

    pub fn is_started(&self) -> bool {
        !self.marks.is_empty()
    }

    /// Adds a mark, and forgets the one that is furthest from it.
    fn add_mark(&mut self, mark: Mark) {
        let marks = &mut self.marks;
        if let Err(index) = marks.binary_search(&mark) {
            marks.insert(index, mark);
        }
        if marks.len() > MAX_MARKS {
            let (first, last) = (marks[0].number, marks[MAX_MARKS].number);
            let is_first_further = mark.number - first >= last - mark.number;
            marks.remove(if is_first_further { 0 } else { MAX_MARKS });
        }
    }

    /// Improves `rows_for` with the size of some documents.
    fn observe(&mut self, rows: usize, tokens: i64) {
        let [recent_rows, recent_tokens] = self.recent.map(|amount| DECAY * amount);
        self.recent = [recent_rows + rows as f64, recent_tokens + tokens as f64];
    }

    /// Returns how many documents to read for this many tokens. It is cautious at first.
    fn rows_for(&self, tokens: i64) -> i64 {
        match self.recent {
            [0.0, _] => FIRST_ROWS,
            [rows, seen] => (rows * (tokens as f64 / (seen + 1.0)).min(MAX_GROWTH)) as i64 + 1,
        }
    }

    fn rows(&self, first: i64, count: i64) -> Option<&[i64]> {
        let (start, rows) = &self.known_rows;
        let skipped = usize::try_from(first - start).ok()?;
        rows.get(skipped..)?.get(..usize::try_from(count).ok()?)
    }
}

/// The streams of one dataset under one shuffle.
#[derive(Default)]
pub struct Streams {
    streams: HashMap<i64, Stream>,
    /// The bytes of all the chunks, and their number.
    pub size: (usize, usize),
    clock: u64,
    open_requests: i64,
}

impl Streams {
    pub fn stream(&mut self, number: i64) -> &mut Stream {
        self.streams.entry(number).or_default()
    }

    /// Drops the least recently used chunks until at most `nbytes` or `count` chunks are left.
    pub fn shrink(&mut self, nbytes: usize, count: usize) {
        let chunks = self.streams.values().flat_map(|stream| &stream.chunks);
        let mut uses: Vec<_> = chunks
            .map(|chunk| (chunk.used_at, chunk.nbytes()))
            .collect();
        uses.sort_unstable();
        let mut newest_dropped = 0;
        for (used_at, size) in uses {
            if self.size.0 <= nbytes || self.size.1 <= count {
                break;
            }
            (self.size, newest_dropped) = ((self.size.0 - size, self.size.1 - 1), used_at);
        }
        for stream in self.streams.values_mut() {
            stream.chunks.retain(|chunk| chunk.used_at > newest_dropped);
        }
    }
}
