//! The three formats in which a code object keeps the line of each instruction.

/// `instruction` counts bytes. `None` for one that belongs to no line.
pub fn line(minor: u8, table: &[u8], first_line: i32, instruction: i64) -> Option<u32> {
    let distance = match minor {
        _ if instruction < 0 => 0,
        ..=9 => in_lnotab(table, instruction),
        10 => in_line_table(table, instruction)?,
        _ => in_location_table(table, instruction)?,
    };
    u32::try_from(i64::from(first_line) + distance).ok()
}

/// Pairs: after so many more bytes, the line changes by so much.
fn in_lnotab(table: &[u8], instruction: i64) -> i64 {
    let mut start = 0;
    let passed = table.as_chunks().0.iter().take_while(|[bytes, _]| {
        start += i64::from(*bytes);
        start <= instruction
    });
    passed.map(|[_, lines]| i64::from(*lines as i8)).sum()
}

/// Pairs: the next so many bytes have a line that differs by so much, or none if that is -128.
fn in_line_table(table: &[u8], instruction: i64) -> Option<i64> {
    let (mut end, mut line) = (0, 0);
    for &[bytes, lines] in table.as_chunks().0 {
        let change = Some(lines as i8).filter(|&change| change != i8::MIN);
        (end, line) = (
            end + i64::from(bytes),
            line + i64::from(change.unwrap_or(0)),
        );
        if instruction < end {
            return change.map(|_| line);
        }
    }
    None
}

/// Entries of varying length, of which only the first byte has its top bit set. That byte holds a
/// form and how many units of two bytes the entry covers.
fn in_location_table(table: &[u8], instruction: i64) -> Option<i64> {
    let (mut end, mut line) = (0, 0);
    for entry in table.chunk_by(|_, next| next & 0x80 == 0) {
        let change = match entry[0] >> 3 & 15 {
            15 => None,
            13 | 14 => Some(signed_number(&entry[1..])),
            form @ 10..=12 => Some(i64::from(form - 10)),
            _ => Some(0),
        };
        (end, line) = (
            end + 2 * i64::from((entry[0] & 7) + 1),
            line + change.unwrap_or(0),
        );
        if instruction < end {
            return change.map(|_| line);
        }
    }
    None
}

/// Six bits a byte, the lowest first, with the sign in the lowest bit of all.
fn signed_number(bytes: &[u8]) -> i64 {
    let length = bytes
        .iter()
        .take(5)
        .take_while(|&byte| byte & 0x40 != 0)
        .count()
        + 1;
    let digits = bytes.iter().take(length).rev();
    let number = digits.fold(0, |number, byte| number << 6 | i64::from(byte & 0x3f));
    if number & 1 == 1 {
        -(number >> 1)
    } else {
        number >> 1
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::for_all;

    #[test]
    fn each_format_goes_forward_and_back() {
        let lines = |minor, table: &[u8]| {
            [-2, 0, 2, 4, 6].map(|at| line(minor, table, 10, at).unwrap_or(0))
        };
        assert_eq!(lines(9, &[0, 1, 4, 100, 2, 0xfe]), [10, 11, 11, 111, 109]);
        assert_eq!(
            lines(10, &[2, 1, 2, 0x80, 0, 127, 2, 0xfe]),
            [10, 11, 0, 136, 0]
        );
        assert_eq!(
            lines(11, &[0xd8, 1, 2, 0xf8, 0xe8, 0x48, 3, 0xf0, 5, 0, 1, 1]),
            [10, 11, 0, 111, 109]
        );
    }

    #[test]
    fn no_table_covers_more_than_it_can() {
        for_all(prop::collection::vec(any::<u8>(), 0..50), |table| {
            assert_eq!(line(10, &table, i32::MAX, 1 << 20), None);
            assert_eq!(line(11, &table, i32::MAX, 1 << 20), None);
            assert!(line(9, &table, 1 << 20, 1 << 20).is_some());
        });
    }
}
