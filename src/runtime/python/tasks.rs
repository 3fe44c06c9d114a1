//! The asyncio tasks that are suspended.
//!
//! No header gives the layout of a task. In every version its coroutine lies between the future that
//! it waits for and its name, so that is what is looked for.

use rustc_hash::FxHashMap;

use super::code::CodeCache;
use super::frames::{self, TAG_BITS};
use super::objects::Objects;
use super::threads;
use super::versions::Offsets;
use crate::model::runtime::{MOST_FRAMES, RuntimeFrame, SuspendedTask};
use crate::runtime::ProcessMemory;
use crate::runtime::memory::Reader;

const MOST_TASKS: usize = 20_000;
const LARGEST_TASK: u64 = 256;
/// From 3.14 on: from the coroutine, over the name and the context, to the task's place in a list.
const TO_LIST_NODE: u64 = 24;

pub fn suspended(
    at: &Offsets,
    runtime: u64,
    memory: &dyn ProcessMemory,
    warn: &mut dyn FnMut(&str),
) -> Vec<SuspendedTask> {
    let (memory, codes) = (Reader::new(memory, &[]), &mut CodeCache::default());
    let objects = &mut Objects { at, memory };
    let interpreters = threads::interpreters(objects, runtime).into_iter();
    interpreters
        .flat_map(|it| in_interpreter(objects, codes, it, warn))
        .collect()
}

fn in_interpreter(
    objects: &mut Objects,
    codes: &mut CodeCache,
    interpreter: u64,
    warn: &mut dyn FnMut(&str),
) -> Vec<SuspendedTask> {
    let mut slots = match objects.at.minor {
        ..=13 => in_weak_set(objects, interpreter).unwrap_or_default(),
        _ => in_lists(objects, interpreter),
    };
    if slots.len() > MOST_TASKS {
        slots.truncate(MOST_TASKS);
        warn(&format!(
            "has more asyncio tasks than the {MOST_TASKS} that are shown"
        ));
    }
    slots.sort_unstable();
    let names = FxHashMap::from_iter(slots.iter().map(|&slot| (slot, name(objects, slot))));
    let task = |&slot: &u64| {
        let coroutine = objects.memory.pointer(slot, 0)?;
        let frames = Some(chain(objects, codes, coroutine)).filter(|it| !it.is_empty())?;
        let future = objects.memory.pointer(slot.wrapping_sub(8), 0);
        let awaits = future.and_then(|future| {
            let next = slots.get(slots.partition_point(|&slot| slot < future));
            let kind = objects.type_name(future)?;
            let task = next.filter(|&&slot| slot - future < LARGEST_TASK && kind.contains("Task"));
            task.map_or(Some(kind), |slot| names.get(slot).cloned())
        });
        Some(SuspendedTask {
            name: names.get(&slot)?.clone(),
            awaits: awaits.unwrap_or_default(),
            frames,
            count: 1,
            ..SuspendedTask::default()
        })
    };
    let mut tasks = Vec::from_iter(slots.iter().filter_map(task));
    tasks.sort_by(|one, other| (one.name.len(), &one.name).cmp(&(other.name.len(), &other.name)));
    tasks
}

/// The address of each task's pointer to its coroutine.
fn in_weak_set(objects: &mut Objects, interpreter: u64) -> Option<Vec<u64>> {
    let name = if objects.at.minor <= 11 {
        "_all_tasks"
    } else {
        "_scheduled_tasks"
    };
    let weak_set = objects.global(interpreter, "asyncio.tasks", name)?;
    let set = objects.attribute(weak_set, "data")?;
    let (references, size) = (objects.set_members(set)?, objects.at.object_size);
    let mut known = None;
    let slot = |&reference: &u64| {
        let task = objects.memory.pointer(reference, size)?;
        let mut offsets = known.into_iter().chain((size..LARGEST_TASK).step_by(8));
        let mut holds_coroutine = |&offset: &u64| {
            let object = objects.memory.pointer(task, offset);
            object.is_some_and(|it| is_coroutine(objects, it))
        };
        Some(task.wrapping_add(*known.insert(offsets.find(&mut holds_coroutine)?)))
    };
    Some(
        references
            .iter()
            .take(MOST_TASKS + 1)
            .filter_map(slot)
            .collect(),
    )
}

/// The same, from the ring that each thread has.
fn in_lists(objects: &mut Objects, interpreter: u64) -> Vec<u64> {
    let mut slots = indexmap::IndexSet::new();
    for state in threads::states(objects, interpreter, usize::MAX) {
        let head = state.address.wrapping_add(objects.at.thread_tasks);
        let mut node = head;
        while let Some(next) = objects.memory.pointer(node, 0).filter(|&next| next != head)
            && slots.len() <= MOST_TASKS
            && slots.insert(next.wrapping_sub(TO_LIST_NODE))
        {
            node = next;
        }
    }
    slots.into_iter().collect()
}

/// From 3.12 on, a task keeps only its number until somebody asks for its name.
fn name(objects: &mut Objects, slot: u64) -> String {
    let name = objects.memory.pointer(slot, 8);
    let given = name.and_then(|name| objects.text(name));
    let mut numbered = || {
        Some(format!(
            "Task-{}",
            objects.memory.int(name?, objects.at.object_size + 8)?
        ))
    };
    (given.map(|name| name.decoded()).or_else(&mut numbered)).unwrap_or_default()
}

fn is_coroutine(objects: &mut Objects, object: u64) -> bool {
    matches!(
        objects.type_name(object).as_deref(),
        Some("coroutine" | "generator")
    )
}

/// A coroutine and those that it awaits, innermost first. Empty for one that is running.
fn chain(objects: &mut Objects, codes: &mut CodeCache, outermost: u64) -> Vec<RuntimeFrame> {
    let (mut chain, mut next) = (Vec::new(), Some(outermost));
    for _ in 0..MOST_FRAMES {
        let coroutine = next.filter(|&it| is_coroutine(objects, it));
        let Some((frame, top)) = coroutine.and_then(|it| suspended_frame(objects, it)) else {
            break;
        };
        chain.extend(frames::frame(objects, codes, frame).flatten());
        // What it awaits is on top of its values.
        next = objects
            .memory
            .pointer(top.wrapping_sub(8), 0)
            .map(|it| it & !TAG_BITS);
    }
    chain.reverse();
    chain
}

/// Its frame, and the end of that frame's stack of values.
fn suspended_frame(objects: &mut Objects, coroutine: u64) -> Option<(u64, u64)> {
    let (at, memory) = (objects.at, &mut objects.memory);
    let frame = match at.minor {
        ..=10 => memory.pointer(coroutine, at.coroutine_frame)?,
        _ => coroutine.wrapping_add(at.coroutine_frame),
    };
    let is_suspended = match at.minor {
        9 => true,
        10 => (memory.byte(frame, at.frame_state)? as i8) < 0,
        _ => (memory.byte(coroutine, at.coroutine_state)? as i8) < 0,
    };
    let depth = 8 * u64::from(memory.int(frame, at.frame_top)? as u32);
    let top = match at.minor {
        10 => memory.pointer(frame, at.frame_values)?.wrapping_add(depth),
        11..=13 => frame.wrapping_add(at.frame_values + depth),
        _ => memory.pointer(frame, at.frame_top)?,
    };
    is_suspended.then_some((frame, top))
}
