//! Fuzzes TFRecord and RecordIO framing and the protobuf parsers. Frames must lie inside the file
//! wherever it is truncated. Columns must agree with their counts and with the survey, and a
//! record's values must not depend on the other records.
#![no_main]

use std::ops::Range;

use libfuzzer_sys::fuzz_target;
use stoker_records::column::{Column, KINDS, Kind, MISSING};
use stoker_records::frames::{FrameSize, Framing, Payload, masked_crc, payload, scan};
use stoker_records::message::Message;
use stoker_records::parse::{FieldSpec, parse};
use stoker_records::survey::survey;

/// Gives each length a correct CRC, which mutation alone would rarely find.
fn fix_checksums(mut file: &mut [u8]) {
    while file.len() >= 12 {
        let crc = masked_crc(&file[..8]);
        file[8..12].copy_from_slice(&crc);
        let length = u64::from_le_bytes(file[..8].try_into().unwrap());
        let size = length.saturating_add(16).min(file.len() as u64);
        file = &mut file[size as usize..];
    }
}

/// Checks the framing, and returns the ranges of the payloads that are stored in one piece.
fn check_frames(framing: Framing, file: &[u8]) -> Vec<Range<usize>> {
    let (sizes, _) = scan(framing, file);
    let (first_half_sizes, next) = scan(framing, &file[..file.len() / 2]);
    assert!(sizes.starts_with(&first_half_sizes));
    match (next, sizes.get(first_half_sizes.len())) {
        (Ok(FrameSize::Exactly(size)), Some(&real)) => assert_eq!(size, real as u64),
        (Ok(FrameSize::AtLeast(size)), Some(&real)) => assert!(size <= real as u64),
        (Err(_), real) => assert_eq!(real, None),
        _ => {}
    }
    _ = payload(framing, file, true);
    let (mut at, mut payloads) = (0, Vec::new());
    for size in sizes {
        let frame = &file[at..][..size as usize];
        match payload(framing, frame, false).unwrap() {
            Payload::Within(range) => payloads.push(at + range.start..at + range.end),
            Payload::Joined(bytes) => assert!(bytes.len() < frame.len()),
        }
        at += frame.len();
    }
    payloads
}

/// Returns each record's values as bit patterns.
fn rows(column: Column, records: usize, buffer: &[u8]) -> Vec<Option<Vec<i64>>> {
    assert!([0, records].contains(&column.record_count()));
    for (&start, &length) in column.ints.iter().zip(&column.lengths) {
        assert!((start + length) as usize <= buffer.len());
    }
    let floats = column.floats.iter().map(|float| float.to_bits().into());
    let doubles = column.doubles.iter().map(|double| double.to_bits() as i64);
    let mut values = column.ints.iter().copied().chain(floats).chain(doubles);
    let counts = match column.record_count() {
        0 => vec![MISSING; records],
        _ => (column.counts.into_uniform()).map_or_else(|each| each, |same| vec![same; records]),
    };
    let mut row = |count| (0..count).map(|_| values.next().unwrap()).collect();
    let rows = counts.iter().map(|&n| (n != MISSING).then(|| row(n)));
    let rows = rows.collect();
    assert_eq!(values.next(), None);
    rows
}

fn check_messages(message: Message, buffer: &[u8], records: &[Range<usize>]) {
    let slices: Vec<_> = records.iter().map(|range| &buffer[range.clone()]).collect();
    let survey = survey(message, &slices).unwrap();
    let specs: Vec<_> = (survey.fields.iter().take(8))
        .map(|stats| FieldSpec {
            name: stats.name,
            groups: std::slice::from_ref(&stats.group),
            kind: (stats.kinds.iter().position(|&(filled, _)| filled > 0))
                .map_or(Kind::Int64, |index| KINDS[index]),
        })
        .collect();
    let table = |records: &[Range<usize>]| {
        let (fields, bad_records) = parse(message, buffer, records, &specs);
        let columns = fields.into_iter().flat_map(|f| [f.values, f.sizes, f.keys]);
        let columns = columns.map(|column| rows(column, records.len(), buffer));
        (columns.collect::<Vec<_>>(), bad_records)
    };
    let (columns, bad_records) = table(records);
    if bad_records.is_empty() && survey.records == records.len() {
        for (stats, column) in survey.fields.iter().zip(columns.iter().step_by(3)) {
            assert_eq!(stats.records, column.iter().flatten().count());
        }
    }
    for (index, record) in records.iter().enumerate().take(6) {
        let (alone, errors) = table(std::slice::from_ref(record));
        assert_eq!(
            errors.is_empty(),
            bad_records.iter().all(|error| error.record != index)
        );
        for (alone, together) in alone.iter().zip(&columns) {
            assert_eq!(alone[0], together[index]);
        }
    }
}

fuzz_target!(|data: &[u8]| {
    let mut with_checksums = data.to_vec();
    fix_checksums(&mut with_checksums);
    check_frames(Framing::TfRecord, data);
    let records = check_frames(Framing::TfRecord, &with_checksums);
    check_messages(Message::Example, &with_checksums, &records);
    let records = check_frames(Framing::RecordIo, data);
    check_messages(Message::SageMaker, data, &records);
    let half = data.len() / 2;
    // A record that follows a near copy of itself exercises the template fast path.
    check_messages(
        Message::Example,
        data,
        &[0..half, half..data.len(), 0..half],
    );
    for message in [Message::Example, Message::SageMaker] {
        check_messages(message, data, &[0..half, 0..data.len(), half..data.len()]);
    }
});
