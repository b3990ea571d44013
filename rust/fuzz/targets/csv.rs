//! Checks that any bytes, in any dialect, give the same rows however the input is chunked. Also
//! checks that the fast paths give the same fields and numbers as the standard library.
#![no_main]

use libfuzzer_sys::fuzz_target;
use stoker_text::fields::Fields;
use stoker_text::table::{self, Kind, Notation, Output, OutputBuffers};
use stoker_text::time::DateOrder;
use stoker_text::{Dialect, rows, survey};

fn dialect(bits: u32) -> Dialect {
    let flag = |bit: u32| bits >> bit & 1 == 1;
    let pick = |bit, text: &[u8]| if flag(bit) { text.to_vec() } else { Vec::new() };
    Dialect {
        delimiter: [Some(b','), Some(b';'), Some(b' '), None][(bits & 3) as usize],
        quote: (!flag(2)).then_some(b'"'),
        comment: pick(3, b"//"),
        quoted_newlines: !flag(4),
        cr_ends_lines: flag(16),
        width: (bits >> 17 & 3) as usize,
        skip_blank_lines: !flag(5),
        trim: flag(6),
        max_line_length: if flag(7) { 40 } else { 1 << 20 },
        max_field_length: if flag(8) { 5 } else { usize::MAX },
        truncate: flag(9),
        decimal: if flag(10) { b',' } else { b'.' },
        thousands: pick(11, b" "),
        base: [10, 16, 2, 36][(bits >> 12 & 3) as usize],
        missing: vec![Vec::new(), pick(14, b"-9")],
        missing_text: flag(15),
    }
}

/// Returns each row with its line number, or the line number of the row that is too long.
fn split<'a>(data: &'a [u8], dialect: &Dialect, step: usize) -> Result<Vec<(&'a [u8], i64)>, i64> {
    let (mut all_rows, mut start, mut end, mut line) = (Vec::new(), 0, 0, 0);
    while end < data.len() {
        end = data.len().min(end + step.max(end - start));
        let buffer = &data[start..end];
        let rows = rows::split(buffer, dialect, end == data.len()).map_err(|e| line + e.line)?;
        for (index, &at) in rows.starts.iter().enumerate() {
            let row = &buffer[at as usize..][..rows.lengths[index] as usize];
            all_rows.push((row, line + rows.lines[index]));
        }
        (start, line) = (start + rows.used, line + rows.line_count);
    }
    assert_eq!(start, data.len());
    Ok(all_rows)
}

/// Parses the first column of one row, and returns its bytes if it is valid and not null.
fn parse(
    row: &[u8],
    dialect: &Dialect,
    width: usize,
    kind: Kind,
    notation: Notation,
) -> Option<Vec<u8>> {
    let mut values = vec![0; kind.size()];
    let mut outputs = [Output {
        kind,
        notation,
        columns: &[0],
        values: &mut values,
        buffers: OutputBuffers::default(),
    }];
    let errors = table::parse(&[row], dialect, width, &mut outputs);
    (errors.is_empty() && outputs[0].buffers.nulls.is_empty()).then_some(values)
}

fn check_row(row: &[u8], dialect: &Dialect, fields: &mut Fields) {
    let outcome = fields.split(row, dialect);
    let width = fields.count().max(1);
    survey::survey(&[row], dialect, width);
    rows::looks_like_joined_rows(row, dialect, width);
    let signed = |size| Kind::Integer { size, signed: true };
    let kinds = [
        Kind::Float32,
        Kind::Float64,
        signed(8),
        signed(1),
        Kind::Time { nanos: 1 },
        Kind::Text,
    ];
    let [single, double, integer, ..] =
        kinds.map(|kind| parse(row, dialect, width, kind, Notation::of(dialect)));
    for (decimal, order) in [
        (b'.', DateOrder::Month),
        (b',', DateOrder::Day),
        (b'.', DateOrder::Year),
    ] {
        let notation = Notation {
            decimal,
            grouped: true,
            date_order: Some(order),
        };
        for kind in kinds {
            parse(row, dialect, width, kind, notation);
        }
    }
    if outcome.is_err() {
        return;
    }
    if !dialect.trim && !row.contains(&b'"') {
        let plain = rows::strip_line_end(row).split(|&byte| Some(byte) == dialect.delimiter);
        assert!(plain.eq((0..width).map(|index| fields.get(index))));
    }
    let is_default_notation =
        dialect.decimal == b'.' && dialect.thousands.is_empty() && dialect.base == 10;
    let cell = str::from_utf8(fields.get(0).trim_ascii()).unwrap_or_default();
    if is_default_notation && dialect.max_field_length == usize::MAX && cell != "-9" {
        match cell.parse::<f32>() {
            Ok(value) if value.is_infinite() => {}
            expected => {
                assert_eq!(
                    single,
                    expected.ok().map(|value| value.to_le_bytes().to_vec())
                );
                assert_eq!(
                    double,
                    cell.parse()
                        .ok()
                        .map(|value: f64| value.to_le_bytes().to_vec())
                );
            }
        }
        if !cell.contains('.') {
            assert_eq!(
                integer,
                cell.parse()
                    .ok()
                    .map(|value: i64| value.to_le_bytes().to_vec())
            );
        }
    }
}

fuzz_target!(|input: (u32, &[u8])| {
    let (dialect, data) = (dialect(input.0), input.1);
    let unchunked = split(data, &dialect, data.len());
    assert_eq!(unchunked, split(data, &dialect, 1));
    let mut fields = Fields::default();
    for (row, _) in unchunked.unwrap_or_default().into_iter().take(8) {
        check_row(row, &dialect, &mut fields);
    }
});
