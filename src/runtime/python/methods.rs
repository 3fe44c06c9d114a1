//! Before 3.11 only a function object has a qualified name, and a frame doesn't point to its function.
//! A method's can be found through the class of its first argument.

use super::objects::{Objects, Text};

const IS_CLASS: u64 = 1 << 31;
const MOST_BASES: u64 = 32;
const MOST_CELLS: u64 = 8;

/// `name` is the address of the code's own name. A function counts only if it has this very code.
pub fn qualified_name(objects: &mut Objects, frame: u64, code: u64, name: u64) -> Option<Text> {
    let at = objects.at;
    let first = objects.memory.pointer(frame, at.frame_locals)?;
    let class = match objects.type_flags(first)? & IS_CLASS {
        0 => objects.type_of(first)?,
        _ => first,
    };
    let order = objects.memory.pointer(class, at.type_bases_in_order)?;
    items(objects, order, MOST_BASES)
        .into_iter()
        .find_map(|base| {
            let dict = objects.memory.pointer(base, at.type_dict)?;
            // Names are interned.
            let entry = objects
                .dict_entries(dict)?
                .into_iter()
                .find(|it| it.key == name)?;
            let mut candidates = wrapped(objects, entry.value).into_iter();
            let function = candidates.find(|&it| {
                objects.memory.word(it, at.function_code) == Some(code)
                    && objects.type_name(it).is_some_and(|kind| kind == "function")
            })?;
            let name = objects.memory.pointer(function, at.function_name)?;
            objects.text(name)
        })
}

/// A class's attribute, and what may be the function in a `property`, a `classmethod` or a decorator.
fn wrapped(objects: &mut Objects, attribute: u64) -> Vec<u64> {
    let at = objects.at;
    let mut all = vec![attribute];
    all.extend(
        [0, 8]
            .iter()
            .filter_map(|it| objects.memory.pointer(attribute, at.object_size + it)),
    );
    let closure = objects.memory.pointer(attribute, at.function_closure);
    for cell in closure.map_or(Vec::new(), |it| items(objects, it, MOST_CELLS)) {
        all.extend(objects.memory.pointer(cell, at.object_size));
    }
    all
}

fn items(objects: &mut Objects, tuple: u64, most: u64) -> Vec<u64> {
    let (size, memory) = (objects.at.object_size, &mut objects.memory);
    let count = memory.word(tuple, size).unwrap_or(0).min(most);
    (1..=count)
        .map_while(|at| memory.pointer(tuple, size + 8 * at))
        .collect()
}
