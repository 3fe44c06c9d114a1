//! HotSpot's compressed numbers, and the line tables that are made of them.

/// From version 20 on no byte is 0, so each holds one more.
const FIRST_WITHOUT_ZEROS: u32 = 20;

pub struct Stream<I> {
    bytes: I,
    excess: u32,
}

impl<I: Iterator<Item = u8>> Stream<I> {
    pub fn new(version: u32, bytes: I) -> Self {
        let excess = u32::from(version >= FIRST_WITHOUT_ZEROS);
        Self { bytes, excess }
    }

    /// Up to five bytes, each worth 64 times the one before. One below 192 is the last.
    pub fn number(&mut self) -> Option<u32> {
        let mut sum = 0u32;
        for shift in (0..30).step_by(6) {
            let byte = u32::from(self.bytes.next()?);
            sum = sum.wrapping_add(byte.checked_sub(self.excess)? << shift);
            if byte < 192 {
                break;
            }
        }
        Some(sum)
    }

    fn signed(&mut self) -> Option<i64> {
        let number = i64::from(self.number()?);
        Some(number >> 1 ^ -(number & 1))
    }

    /// Of a table of changes of the bytecode's index and the line, which need not be in order: the
    /// line that begins closest before `index`.
    pub fn line(&mut self, index: i64) -> Option<u32> {
        const WIDE: u8 = 0xff;
        let mut at = (0, 0);
        let entries = std::iter::from_fn(|| {
            let change = match self.bytes.next().filter(|&it| it != 0)? {
                WIDE => (self.signed()?, self.signed()?),
                both => (i64::from(both >> 3), i64::from(both & 7)),
            };
            at = (at.0 + change.0, at.1 + change.1);
            Some(at)
        });
        let before = entries.filter(|entry| entry.0 <= index.max(0));
        before.min_by_key(|entry| -entry.0)?.1.try_into().ok()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::for_all;

    fn stream(version: u32, bytes: &[u8]) -> Stream<impl Iterator<Item = u8>> {
        Stream::new(version, bytes.iter().copied())
    }

    #[test]
    fn both_encodings_are_read() {
        assert_eq!(stream(17, &[191]).number(), Some(191));
        assert_eq!(stream(17, &[200, 3]).number(), Some(200 + 3 * 64));
        assert_eq!(stream(21, &[200, 3]).number(), Some(199 + 2 * 64));
        assert_eq!(stream(21, &[0]).number(), None);
    }

    #[test]
    fn lines_may_go_back() {
        let table = [0xff, 0, 60, 4 << 3 | 1, 0xff, 8, 9, 0];
        let lines = [-1, 3, 4, 8].map(|index| stream(17, &table).line(index));
        assert_eq!(lines, [30, 30, 31, 26].map(Some));
    }

    #[test]
    fn a_table_ends_at_its_first_zero() {
        for_all(prop::collection::vec(any::<u8>(), 0..50), |rest| {
            assert_eq!(
                stream(21, &[&[5, 0], &rest[..]].concat()).line(1000),
                Some(5)
            );
            assert!(stream(21, &rest).line(0).is_none() || !rest.is_empty());
        });
    }
}
