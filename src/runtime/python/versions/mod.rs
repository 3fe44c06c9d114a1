//! Where each version of CPython keeps what is read. An offset that a version lacks is 0.

mod v3_10;
mod v3_11;
mod v3_12;
mod v3_13;
mod v3_14;
mod v3_9;

/// Is given a way to read the word at an offset of the interpreter's own table, if it has one.
type Version = fn(&dyn Fn(usize) -> u64) -> Offsets;

pub const VERSIONS: &[Version] = &[
    v3_9::offsets,
    v3_10::offsets,
    v3_11::offsets,
    v3_12::offsets,
    v3_13::offsets,
    v3_14::offsets,
];

/// scripts/python_offsets.py says which member each is.
#[derive(Clone, Copy, Debug, Default)]
pub struct Offsets {
    pub minor: u8,
    pub is_free_threaded: bool,
    pub object_size: u64,
    pub object_type: u64,
    pub interpreters: u64,
    pub runtime_gil: u64,
    pub interpreter_next: u64,
    pub interpreter_threads: u64,
    pub interpreter_modules: u64,
    pub interpreter_gil: u64,
    pub thread_next: u64,
    pub thread_id: u64,
    pub thread_frame: u64,
    pub thread_cframe: u64,
    pub thread_tasks: u64,
    pub cframe_frame: u64,
    pub cframe_previous: u64,
    pub frame_previous: u64,
    pub frame_code: u64,
    pub frame_instruction: u64,
    pub frame_is_entry: u64,
    pub frame_owner: u64,
    pub frame_values: u64,
    pub frame_top: u64,
    pub frame_state: u64,
    pub frame_locals: u64,
    pub function_code: u64,
    pub function_name: u64,
    pub function_closure: u64,
    pub type_bases_in_order: u64,
    pub type_dict: u64,
    pub code_first_line: u64,
    pub code_file: u64,
    pub code_name: u64,
    pub code_lines: u64,
    pub code_bytecode: u64,
    pub string_data: u64,
    pub wide_string_data: u64,
    pub string_state: u64,
    pub bytes_data: u64,
    pub type_name: u64,
    pub type_flags: u64,
    pub type_dict_offset: u64,
    pub type_cached_keys: u64,
    pub dict_keys: u64,
    pub dict_values: u64,
    pub set_mask: u64,
    pub set_table: u64,
    pub coroutine_frame: u64,
    pub coroutine_state: u64,
}
