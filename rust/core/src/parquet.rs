//! Measures the values in Parquet pages, to limit the memory that decoding them takes.

/// Returns the length of the longest value in a Parquet page of PLAIN byte arrays.
pub fn longest_plain_value(mut page: &[u8]) -> usize {
    let mut longest = 0;
    while let Some((length, rest)) = page.split_first_chunk() {
        let length = rest.len().min(u32::from_le_bytes(*length) as usize);
        (longest, page) = (longest.max(length), &rest[length..]);
    }
    longest
}
