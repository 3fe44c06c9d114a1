//! Cuts the rings' bytes into records and merges them by time.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

const HEADER: usize = 8;

/// Holds records back until no ring can still yield an earlier one.
pub struct Merger<T> {
    heap: BinaryHeap<Reverse<Timed<T>>>,
    pushed: u64,
}

/// Ordered by time, then by arrival.
struct Timed<T>((u64, u64), T);

impl<T> Merger<T> {
    pub fn new() -> Self {
        Self {
            heap: BinaryHeap::new(),
            pushed: 0,
        }
    }

    pub fn push(&mut self, time: u64, record: T) {
        self.pushed += 1;
        self.heap.push(Reverse(Timed((time, self.pushed), record)));
    }

    /// The earliest record, if it is no later than `watermark`.
    pub fn pop(&mut self, watermark: u64) -> Option<T> {
        (self.heap.peek()?.0.0.0 <= watermark).then(|| Some(self.heap.pop()?.0.1))?
    }
}

impl<T> PartialEq for Timed<T> {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}

impl<T> Eq for Timed<T> {}

impl<T> PartialOrd for Timed<T> {
    fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
        Some(self.cmp(other))
    }
}

impl<T> Ord for Timed<T> {
    fn cmp(&self, other: &Self) -> std::cmp::Ordering {
        self.0.cmp(&other.0)
    }
}

/// Calls `each` with every record, header included, in bytes that wrap from `first` to `second`.
/// Records are multiples of 8 bytes, so a header never wraps.
pub fn split<'a>(mut first: &'a [u8], mut second: &'a [u8], mut each: impl FnMut(&[u8])) {
    loop {
        if first.is_empty() {
            first = std::mem::take(&mut second);
        }
        let size = match first.first_chunk::<HEADER>() {
            Some(&[.., low, high]) => usize::from(u16::from_le_bytes([low, high])),
            None => return,
        };
        if size < HEADER || size > first.len() + second.len() {
            return;
        }
        if let Some((record, rest)) = first.split_at_checked(size) {
            each(record);
            first = rest;
        } else {
            let (end, rest) = second.split_at(size - first.len());
            each(&[first, end].concat());
            (first, second) = (rest, &[]);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::for_all;

    const RING: usize = 256;

    /// Written as the kernel would: a record that doesn't fit is lost.
    #[derive(Clone)]
    struct Ring {
        bytes: [u8; RING],
        head: usize,
        tail: usize,
    }

    impl Ring {
        fn write(&mut self, time: u64, padding: usize) -> bool {
            let size = 16 + 8 * padding;
            let mut record = [((size as u64) << 48).to_le_bytes(), time.to_le_bytes()].concat();
            record.resize(size, time as u8);
            let fits = self.head - self.tail + size <= RING;
            for byte in record.into_iter().filter(|_| fits) {
                self.bytes[self.head % RING] = byte;
                self.head += 1;
            }
            fits
        }

        fn drain(&mut self, merger: &mut Merger<u64>) {
            let (start, length) = (self.tail % RING, self.head - self.tail);
            let first = &self.bytes[start..RING.min(start + length)];
            split(first, &self.bytes[..length - first.len()], |record| {
                let time = u64::from_le_bytes(record[8..16].try_into().unwrap());
                assert!(record[16..].iter().all(|&byte| byte == time as u8));
                merger.push(time, time);
            });
            self.tail = self.head;
        }
    }

    #[test]
    fn whatever_was_not_lost_comes_out_once_and_in_order() {
        // Records, each for a ring and with a length; some are followed by a step of the reader.
        let steps = prop::collection::vec((0..3usize, 0..12usize, any::<bool>()), 0..300);
        for_all(steps, |steps| {
            let empty = Ring {
                bytes: [0; RING],
                head: 0,
                tail: 0,
            };
            let (mut rings, mut merger) = (vec![empty; 3], Merger::new());
            let (mut kept, mut merged, mut next, mut watermark) = (vec![], vec![], 0, 0);
            for (time, (ring, padding, reads)) in (1..).zip(steps) {
                kept.extend(rings[ring].write(time, padding).then_some(time));
                if reads {
                    watermark = if next == 0 { time } else { watermark };
                    rings[next].drain(&mut merger);
                    next = (next + 1) % rings.len();
                    merged.extend(std::iter::from_fn(|| {
                        merger.pop(watermark * u64::from(next == 0))
                    }));
                }
            }
            rings.iter_mut().for_each(|ring| ring.drain(&mut merger));
            merged.extend(std::iter::from_fn(|| merger.pop(u64::MAX)));
            assert_eq!(merged, kept);
        });
    }
}
