//! Keeps parsed files from one recording to the next, within a budget.

use crate::model::record::Module;

const BUDGET: usize = 256 << 20;
/// Each entry holds up to two files open.
const MOST_ENTRIES: usize = 64;

/// Values by the identity of a module's file, least recently used first.
pub struct Cache<T>(Vec<Cached<T>>);

struct Cached<T> {
    file: Module,
    weight: usize,
    value: T,
}

impl<T> Default for Cache<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> Cache<T> {
    pub fn take(&mut self, module: &Module) -> Option<T> {
        let file = identity(module);
        let place = self.0.iter().position(|entry| entry.file == file)?;
        Some(self.0.remove(place).value)
    }

    /// The heaviest entry is outside the budget, or a huge program would be parsed every time.
    pub fn put(&mut self, module: &Module, weight: usize, value: T) {
        self.0.push(Cached {
            file: identity(module),
            weight,
            value,
        });
        while let Some(heaviest) = (0..self.0.len()).max_by_key(|&at| self.0[at].weight) {
            let total: usize = self.0.iter().map(|entry| entry.weight).sum();
            if total - self.0[heaviest].weight <= BUDGET && self.0.len() <= MOST_ENTRIES {
                break;
            }
            self.0.remove(usize::from(heaviest == 0));
        }
    }
}

/// A module's id means nothing outside its recording.
fn identity(module: &Module) -> Module {
    Module {
        id: 0,
        ..module.clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn module(id: u32, size: u64) -> Module {
        Module {
            id,
            size,
            ..Module::default()
        }
    }

    #[test]
    fn the_oldest_entries_make_room_but_the_heaviest_stays() {
        let mut cache = Cache::default();
        cache.put(&module(1, 0), 4 * BUDGET, "huge");
        for size in 1..=3 {
            cache.put(&module(1, size), BUDGET / 2, "small");
        }
        let kept = [0, 1, 2, 3].map(|size| cache.take(&module(7, size)));
        assert_eq!(kept, [Some("huge"), None, Some("small"), Some("small")]);
    }
}
