//! Baseline and optimised code: from a pc to its function, and to those that are inlined there.

use std::cell::OnceCell;
use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use super::functions::{Function, Functions};
use super::objects::{ELEMENTS, Objects, untagged};
use super::positions::{Position, Positions};
use crate::binary::bytes::{u32_at, u64_at};
use crate::model::runtime::Code as _;
use crate::runtime::segments;
use crate::sys::clock::MILLISECOND;

const HEADER_ALIGNMENT: u64 = 32;
const LARGEST_CODE: u64 = 512 << 10;
/// A search goes only this far for a while after one has failed there, as it does in WebAssembly.
const USUAL_CODE: u64 = 32 << 10;
// The fields of an `InstructionStream`, and of its `Code`.
const STREAM_CODE: u64 = 8;
const CODE_START: u64 = 40;
const KIND_BITS: u64 = 15;
const INLINING_SIZE: usize = 16;
const DEEPEST_INLINING: usize = 64;
const MOST_CACHED_BYTES: usize = 16 << 20;
/// New code for the same function at the same address takes a collection and a compilation. Young
/// code is the likeliest to be replaced, so it is trusted for only a part of the age that it has shown.
const TRUSTED_FOR: u64 = 250 * MILLISECOND;
const TRUSTED_PART_OF_AGE: u64 = 16;

pub struct Compiled {
    pub start: u64,
    end: u64,
    header: u64,
    /// The addresses of its `Code`, and of that one's two tables.
    identity: [u64; 3],
    /// After a collection, new code may get all of those addresses again.
    optimisation_id: Option<i64>,
    first_seen_at: u64,
    kind: Kind,
}

enum Kind {
    /// With the function that it was first seen to run, and the positions that go with that.
    Baseline(OnceCell<(Arc<Function>, Positions)>),
    /// With its function, and each inlined one with the position of its call.
    Optimised(Arc<Function>, Positions, Vec<(Arc<Function>, Position)>),
    Other,
}

#[derive(Default)]
pub struct CodeCache {
    /// By start, with the time at which it was last checked.
    known: BTreeMap<u64, (Rc<Compiled>, u64)>,
    bytes: usize,
    /// When a search beyond `USUAL_CODE` last failed.
    missed_at: u64,
}

fn identity(objects: &mut Objects, header: u64) -> Option<[u64; 3]> {
    let code = objects.typed(header, STREAM_CODE, objects.at.types.code)?;
    let (at, memory) = (objects.at.own.code_data, &mut objects.memory);
    Some([code, memory.word(code, at)?, memory.word(code, at + 8)?])
}

fn optimisation_id(objects: &mut Objects, [_, data, _]: [u64; 3]) -> Option<i64> {
    objects.small_integer(
        untagged(data)?,
        ELEMENTS + 8 * objects.at.deopt_optimisation_id,
    )
}

impl CodeCache {
    /// `expected` is the function of a frame that has called from there.
    pub fn get(
        &mut self,
        objects: &mut Objects,
        functions: &mut Functions,
        (pc, now): (u64, u64),
        expected: Option<&Function>,
    ) -> Option<Rc<Compiled>> {
        let known = self.known.range_mut(..=pc).next_back();
        if let Some((&start, (code, checked_at))) = known.filter(|it| pc < it.1.0.end) {
            let age = *checked_at - code.first_seen_at;
            if expected.is_some_and(|it| code.function_id() == Some(it.id()))
                && now <= *checked_at + (age / TRUSTED_PART_OF_AGE).min(TRUSTED_FOR)
            {
                return Some(code.clone());
            }
            let agrees = expected
                .zip(code.function_id())
                .is_none_or(|(it, id)| it.id() == id);
            if agrees
                && identity(objects, code.header) == Some(code.identity)
                && objects.memory.word(code.identity[0], CODE_START) == Some(start)
                && (code.optimisation_id)
                    .is_none_or(|it| optimisation_id(objects, code.identity) == Some(it))
            {
                *checked_at = now;
                return Some(code.clone());
            }
            self.known.remove(&start);
        }
        let header = find_header(objects, pc, 0..USUAL_CODE).or_else(|| {
            (now >= self.missed_at + TRUSTED_FOR).then_some(())?;
            let header = find_header(objects, pc, USUAL_CODE..LARGEST_CODE);
            self.missed_at = header.map_or(now, |_| self.missed_at);
            header
        })?;
        let code = Rc::new(Compiled::read(objects, functions, (header, pc), now)?);
        self.bytes += 1024
            + if let Kind::Optimised(_, positions, _) = &code.kind {
                positions.size()
            } else {
                0
            };
        if self.bytes > MOST_CACHED_BYTES {
            *self = Self::default();
        }
        self.known
            .extract_if(code.start..code.end, |_, _| true)
            .for_each(drop);
        self.known.insert(code.start, (code.clone(), now));
        Some(code)
    }
}

/// Searches back by these distances. A function doesn't always point to the code that runs it.
fn find_header(objects: &mut Objects, pc: u64, distances: Range<u64>) -> Option<u64> {
    let is_pointer = |word: u64| word & 7 == 1 && (1 << 16..1 << 48).contains(&word);
    for distance in distances.step_by(8) {
        let header = (pc - pc % HEADER_ALIGNMENT).checked_sub(distance)?;
        if is_pointer(objects.memory.word(header, 0)?)
            && is_pointer(objects.memory.word(header, STREAM_CODE)?)
            && objects.resolve(header + 1) == Some((header, objects.at.types.instructions))
        {
            return Some(header);
        }
    }
    None
}

impl Compiled {
    fn read(
        objects: &mut Objects,
        functions: &mut Functions,
        (header, pc): (u64, u64),
        now: u64,
    ) -> Option<Self> {
        let at = objects.at;
        let identity = identity(objects, header)?;
        let (code, memory) = (identity[0], &mut objects.memory);
        let start = memory.word(code, CODE_START)?;
        let end = start.checked_add((memory.int(code, at.own.code_size)? as u32).into())?;
        (header < start && (start..end).contains(&pc)).then_some(())?;
        let kind = memory.int(code, at.own.code_flags)? as u64 & KIND_BITS;
        let kind = match kind.cmp(&at.baseline_kind) {
            Ordering::Less => Kind::Other,
            Ordering::Equal => Kind::Baseline(OnceCell::new()),
            Ordering::Greater => optimised(objects, functions, code).unwrap_or(Kind::Other),
        };
        Some(Self {
            start,
            end,
            header,
            identity,
            optimisation_id: matches!(kind, Kind::Optimised(..))
                .then(|| optimisation_id(objects, identity))
                .flatten(),
            first_seen_at: now,
            kind,
        })
    }

    /// Only a frame tells that of baseline code.
    pub fn function(&self) -> Option<&Arc<Function>> {
        match &self.kind {
            Kind::Baseline(seen) => seen.get().map(|it| &it.0),
            Kind::Optimised(function, ..) => Some(function),
            Kind::Other => None,
        }
    }

    fn function_id(&self) -> Option<u64> {
        self.function().map(|it| it.id())
    }

    pub fn runs_functions(&self) -> bool {
        !matches!(self.kind, Kind::Other)
    }

    /// Whether it is the code of a frame that has this function and, if it has any, this bytecode.
    pub fn runs(&self, objects: &mut Objects, function: &Function, bytecode: Option<u64>) -> bool {
        match (self.function_id(), &self.kind) {
            (Some(id), _) => id == function.id(),
            (None, Kind::Baseline(_)) => {
                bytecode.is_some() && bytecode == objects.resolve(self.identity[1]).map(|it| it.0)
            }
            _ => false,
        }
    }

    /// Innermost first, in a frame that it [runs](Self::runs).
    pub fn functions(
        &self,
        objects: &mut Objects,
        function: &Arc<Function>,
        pc: u64,
    ) -> Vec<segments::Function> {
        let (offset, mut found) = (
            pc.wrapping_sub(self.start) as i64,
            Vec::<segments::Function>::new(),
        );
        let mut position = match &self.kind {
            Kind::Optimised(_, positions, _) => positions.at(offset),
            Kind::Baseline(seen) => {
                let read = || {
                    (
                        function.clone(),
                        self.baseline_positions(objects, function)
                            .unwrap_or_default(),
                    )
                };
                seen.get_or_init(read).1.at(offset)
            }
            Kind::Other => Position::default(),
        };
        while let (Some(index), Kind::Optimised(.., inlinings)) = (position.inlining(), &self.kind)
        {
            let Some((inlined, call)) = inlinings
                .get(index)
                .filter(|_| found.len() < DEEPEST_INLINING)
            else {
                return vec![(function.clone(), -1)];
            };
            if !inlined.is_nameless_builtin() {
                found.push((inlined.clone(), position.character()));
            }
            position = *call;
        }
        found.push((function.clone(), position.character()));
        found
    }

    fn baseline_positions(&self, objects: &mut Objects, function: &Function) -> Option<Positions> {
        let (at, code) = (objects.at, self.identity[0]);
        let bytecode = objects.typed(code, at.own.code_data, at.types.bytecode)?;
        let length = objects.length(bytecode)?.clamp(0, LARGEST_CODE as i64);
        let bytes = objects
            .memory
            .bytes(bytecode, at.bytecode_data, length as usize)?;
        let table = objects.byte_array(code, at.own.code_data + 8)?;
        Some(function.positions(objects, bytecode)?.through_bytecode(
            &table,
            &bytes,
            &at.bytecode_sizes,
        ))
    }
}

fn optimised(objects: &mut Objects, functions: &mut Functions, code: u64) -> Option<Kind> {
    let (at, element) = (objects.at, |index: u64| ELEMENTS + 8 * index);
    let data = objects.field(code, at.own.code_data)?.0;
    (objects.length(data)? as u64 > at.deopt_inlinings).then_some(())?;
    let shared = match objects.field(data, element(at.deopt_shared))? {
        (wrapper, kind) if kind == at.types.shared_wrapper => {
            objects.typed(wrapper, 8, at.types.shared)?
        }
        (shared, kind) => (kind == at.types.shared).then_some(shared)?,
    };
    let function = functions.of_shared(objects, shared)?;
    let literals = untagged(objects.memory.word(data, element(at.deopt_literals))?)?;
    let table = objects.byte_array(data, element(at.deopt_inlinings))?;
    let inlining = |entry: &[u8]| {
        let inlined = match u32_at(entry, 8)? {
            u32::MAX => function.clone(),
            index => {
                let shared = objects.typed(literals, element(index.into()), at.types.shared)?;
                functions.of_shared(objects, shared)?
            }
        };
        Some((inlined, Position(u64_at(entry, 0)?)))
    };
    let inlinings = table
        .chunks(INLINING_SIZE)
        .take(1 << 10)
        .map_while(inlining)
        .collect();
    let positions = Positions::decode(&objects.byte_array(code, at.own.code_data + 8)?);
    Some(Kind::Optimised(function, positions, inlinings))
}
