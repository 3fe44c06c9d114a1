//! The names of classes and modules. Up to 3.2 they are hidden instance variables, and later a field.

use super::objects::{Objects, T_CLASS, T_MODULE};
use crate::arch::PTHREAD_MUTEX_SIZE;

/// From 3.3 on.
const CLASSPATH: u64 = 152;
const ATTACHED_OBJECT: u64 = 128;
/// In 3.2, a class's shape leads back through the names of its variables.
const CLASS_VALUES: u64 = 32;
const VM_SHAPES: u64 = 296 + 2 * PTHREAD_MUTEX_SIZE;
const SHAPE_SIZE: u64 = 32;
const SHAPE_NAME: u64 = 8;
const SHAPE_COUNT: u64 = 16;
const SHAPE_PARENT: u64 = 28;
/// In 3.1, its extension has an `st_table` of them.
const CLASS_EXTENSION: u64 = 24;
const EXTENSION_TABLE: u64 = 8;
const TABLE_BOUND: u64 = 40;
const TABLE_ENTRIES: u64 = 48;
const ENTRY_SIZE: u64 = 24;
const MOST_VARIABLES: usize = 256;

/// A singleton class goes by the name of the class that it belongs to. `None` if it has no name.
pub fn name(objects: &mut Objects, mut class: u64) -> Option<Vec<u8>> {
    let singleton = if objects.at.minor >= 4 {
        1 << 13
    } else {
        1 << 12
    };
    if (objects.flags(class, T_CLASS)).is_some_and(|flags| flags & singleton != 0) {
        class = hidden(objects, class, b"__attached__", ATTACHED_OBJECT)?;
    }
    (objects.flags(class, T_CLASS)).or_else(|| objects.flags(class, T_MODULE))?;
    let path = hidden(objects, class, b"__classpath__", CLASSPATH)?;
    // Such a path, `#<Class:0x...>::Inner`, differs from run to run.
    objects.string(path).filter(|path| !path.starts_with(b"#"))
}

fn hidden(objects: &mut Objects, class: u64, name: &[u8], field: u64) -> Option<u64> {
    let variables = match objects.at.minor {
        1 => in_table(objects, class)?,
        2 => in_shapes(objects, class)?,
        _ => return objects.memory.word(class, field),
    };
    let is_it = |(id, _): &(u64, u64)| objects.name_of(*id).is_some_and(|it| it == name);
    let (_, place) = variables.into_iter().find(is_it)?;
    objects.memory.word(place, 0)
}

/// Each variable's id and the address of its value, the oldest first.
fn in_table(objects: &mut Objects, class: u64) -> Option<Vec<(u64, u64)>> {
    let memory = &mut objects.memory;
    let extension = memory.pointer(class, CLASS_EXTENSION)?;
    let table = memory.pointer(extension, EXTENSION_TABLE)?;
    let entries = memory.pointer(table, TABLE_ENTRIES)?;
    let indices = (0..memory.word(table, TABLE_BOUND)?).take(MOST_VARIABLES);
    let entries = indices.map(|index| entries.wrapping_add(index * ENTRY_SIZE));
    (entries.map(|entry| Some((memory.word(entry, 8)?, entry.wrapping_add(16))))).collect()
}

fn in_shapes(objects: &mut Objects, class: u64) -> Option<Vec<(u64, u64)>> {
    let memory = &mut objects.memory;
    let shapes = memory.pointer(objects.vm, VM_SHAPES)?;
    let values = memory.pointer(class, CLASS_VALUES)?;
    let (mut id, mut variables) = (memory.int(class, 4)?, Vec::new());
    while variables.len() < MOST_VARIABLES {
        let shape = shapes.wrapping_add(u64::from(id as u32) * SHAPE_SIZE);
        let Some(index) = (memory.int(shape, SHAPE_COUNT)? as u32).checked_sub(1) else {
            break;
        };
        let place = values.wrapping_add(8 * u64::from(index));
        variables.push((memory.word(shape, SHAPE_NAME)?, place));
        id = memory.int(shape, SHAPE_PARENT)?;
    }
    variables.reverse();
    Some(variables)
}
