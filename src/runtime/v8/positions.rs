//! From an offset in bytecode or machine code to a place in the source.

/// A character of a script, and the inlined call that it belongs to.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Position(pub u64);

/// In the order of their offsets.
#[derive(Debug, Default)]
pub struct Positions(Vec<(i64, Position)>);

impl Position {
    /// -1 if it is unknown.
    pub fn character(self) -> i64 {
        let is_external = self.0 & 1 == 1;
        if is_external {
            -1
        } else {
            (self.0 >> 1 & ((1 << 30) - 1)) as i64 - 1
        }
    }

    pub fn inlining(self) -> Option<usize> {
        usize::from((self.0 >> 31) as u16).checked_sub(1)
    }
}

impl Positions {
    /// Pairs of changes, of the offset and of the position. The first's sign marks a statement.
    pub fn decode(table: &[u8]) -> Self {
        let mut numbers = numbers(table).map(|it| (it >> 1) as i64 ^ -((it & 1) as i64));
        let (mut offset, mut position) = (-1i64, 0i64);
        let entry = || {
            let change = numbers.next()?;
            offset = offset.saturating_add(if change < 0 { !change } else { change });
            position = position.wrapping_add(numbers.next()?);
            Some((offset, Position(position as u64)))
        };
        Self(std::iter::from_fn(entry).collect())
    }

    /// For baseline code, whose table has the size of its prologue and then of each bytecode's code.
    pub fn through_bytecode(&self, table: &[u8], bytecode: &[u8], sizes: &[u8]) -> Self {
        let (mut code_sizes, mut index) = (numbers(table), 0);
        let mut offset = code_sizes.next().unwrap_or(0) as i64;
        let entry = |code_size: u64| {
            let entry = (offset, self.at(index as i64));
            // The first two bytecodes, and their twins for breakpoints, widen the operands of the next.
            let (scale, prefix) = match *bytecode.get(index)? {
                first @ ..4 => (usize::from(first % 2) + 1, 1),
                _ => (0, 0),
            };
            let size =
                sizes.get(scale * sizes.len() / 3 + usize::from(*bytecode.get(index + prefix)?))?;
            (offset, index) = (
                offset.saturating_add(code_size as i64),
                index + prefix + usize::from(*size),
            );
            Some(entry)
        };
        Self(code_sizes.map_while(entry).collect())
    }

    pub fn at(&self, offset: i64) -> Position {
        let next = self.0.partition_point(|entry| entry.0 <= offset);
        self.0
            .get(next.saturating_sub(1))
            .map_or(Position::default(), |it| it.1)
    }

    pub fn size(&self) -> usize {
        size_of_val(&self.0[..])
    }
}

/// Seven bits a byte, the lowest first.
fn numbers(bytes: &[u8]) -> impl Iterator<Item = u64> {
    let number = |bytes: &[u8]| {
        bytes
            .iter()
            .rfold(0, |sum, byte| sum << 7 | u64::from(byte & 0x7f))
    };
    bytes.split_inclusive(|byte| byte & 0x80 == 0).map(number)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::for_all;

    #[test]
    fn offsets_lead_to_characters_directly_and_through_bytecode() {
        // Character 9 from offset 0 on, and 4 from 3 on.
        let positions = Positions::decode(&[2, 40, 7, 19]);
        assert_eq!(
            [0, 2, 3, 9].map(|it| positions.at(it).character()),
            [9, 9, 4, 4]
        );
        let sizes = [[1, 1, 1, 1, 3, 1], [1, 1, 1, 1, 5, 1], [1, 1, 1, 1, 9, 1]].concat();
        let baseline = positions.through_bytecode(&[10, 20, 5], &[4, 0, 0, 5], &sizes);
        assert_eq!([29, 30].map(|it| baseline.at(it).character()), [9, 4]);
    }

    #[test]
    fn any_table_gives_ordered_offsets() {
        for_all(prop::collection::vec(any::<u8>(), 0..80), |table| {
            let positions = Positions::decode(&table);
            assert!(positions.0.is_sorted_by_key(|it| it.0));
            assert!(positions.through_bytecode(&table, &table, &table).0.len() <= table.len());
        });
    }
}
