#!/usr/bin/env python3
"""Prints the table of offsets for one version of CPython, for src/runtime/python/versions/.

Usage: scripts/python_offsets.py INCLUDE_FOLDER

The folder is that of an ordinary build's headers, with internal/ in it. CC names another compiler.
From 3.13 on, an offset is given by its place in the interpreter's own table, or by its distance from
one that has a place there, so that the result serves the free-threaded build too.
"""

import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

HEADERS = """frameobject.h internal/pycore_runtime.h internal/pycore_interp.h internal/pycore_frame.h
internal/pycore_interpframe.h internal/pycore_dict.h internal/pycore_moduleobject.h internal/pycore_code.h
internal/pycore_tstate.h internal/pycore_genobject.h"""
INTERPRETER, THREAD, FRAME = "PyInterpreterState", "PyThreadState", "_PyInterpreterFrame"


@dataclass
class Field:
    name: str
    # By the first minor version that has it: `TYPE.MEMBER`, `TYPE` for its size, or None.
    places: dict[int, str | None]
    # The entry of the interpreter's table that gives it, or that it keeps its distance from.
    entry: str | None = None


FIELDS = [
    Field("object_size", {9: "PyObject"}, "pyobject.size"),
    Field("object_type", {9: "PyObject.ob_type"}, "pyobject.ob_type"),
    Field("interpreters", {9: "_PyRuntimeState.interpreters.head"}, "runtime_state.interpreters_head"),
    Field("runtime_gil", {9: "_PyRuntimeState.ceval.gil", 12: None}),
    Field("interpreter_next", {9: f"{INTERPRETER}.next"}, "interpreter_state.next"),
    Field(
        "interpreter_threads",
        {9: f"{INTERPRETER}.tstate_head", 11: f"{INTERPRETER}.threads.head"},
        "interpreter_state.threads_head",
    ),
    Field(
        "interpreter_modules",
        {9: f"{INTERPRETER}.modules", 12: f"{INTERPRETER}.imports.modules"},
        "interpreter_state.imports_modules",
    ),
    Field("interpreter_gil", {12: f"{INTERPRETER}.ceval.gil"}, "interpreter_state.ceval_gil"),
    Field("thread_next", {9: f"{THREAD}.next"}, "thread_state.next"),
    Field("thread_id", {9: f"{THREAD}.thread_id"}, "thread_state.thread_id"),
    Field(
        "thread_frame",
        {9: f"{THREAD}.frame", 11: None, 13: f"{THREAD}.current_frame"},
        "thread_state.current_frame",
    ),
    Field("thread_cframe", {11: f"{THREAD}.cframe", 13: None}),
    Field("thread_tasks", {14: "_PyThreadStateImpl.asyncio_tasks_head"}, "thread_state.size"),
    Field("cframe_frame", {11: "_PyCFrame.current_frame", 13: None}),
    Field("cframe_previous", {11: "_PyCFrame.previous", 13: None}),
    Field(
        "frame_previous", {9: "PyFrameObject.f_back", 11: f"{FRAME}.previous"}, "interpreter_frame.previous"
    ),
    Field(
        "frame_code",
        {9: "PyFrameObject.f_code", 11: f"{FRAME}.f_code", 13: f"{FRAME}.f_executable"},
        "interpreter_frame.executable",
    ),
    Field(
        "frame_instruction",
        {9: "PyFrameObject.f_lasti", 11: f"{FRAME}.prev_instr", 13: f"{FRAME}.instr_ptr"},
        "interpreter_frame.instr_ptr",
    ),
    Field("frame_is_entry", {11: f"{FRAME}.is_entry", 12: None}),
    Field("frame_owner", {12: f"{FRAME}.owner"}, "interpreter_frame.owner"),
    Field(
        "frame_values",
        {9: "PyFrameObject.f_valuestack", 11: f"{FRAME}.localsplus"},
        "interpreter_frame.localsplus",
    ),
    Field(
        "frame_top",
        {
            9: "PyFrameObject.f_stacktop",
            10: "PyFrameObject.f_stackdepth",
            11: f"{FRAME}.stacktop",
            14: f"{FRAME}.stackpointer",
        },
        "interpreter_frame.instr_ptr",
    ),
    Field("frame_state", {10: "PyFrameObject.f_state", 11: None}),
    Field("frame_locals", {9: "PyFrameObject.f_localsplus", 11: None}),
    Field("function_code", {9: "PyFunctionObject.func_code", 11: None}),
    Field("function_name", {9: "PyFunctionObject.func_qualname", 11: None}),
    Field("function_closure", {9: "PyFunctionObject.func_closure", 11: None}),
    Field("type_bases_in_order", {9: "PyTypeObject.tp_mro", 11: None}),
    Field("type_dict", {9: "PyTypeObject.tp_dict", 11: None}),
    Field("code_first_line", {9: "PyCodeObject.co_firstlineno"}, "code_object.firstlineno"),
    Field("code_file", {9: "PyCodeObject.co_filename"}, "code_object.filename"),
    Field("code_name", {9: "PyCodeObject.co_name", 11: "PyCodeObject.co_qualname"}, "code_object.qualname"),
    Field(
        "code_lines", {9: "PyCodeObject.co_lnotab", 10: "PyCodeObject.co_linetable"}, "code_object.linetable"
    ),
    Field("code_bytecode", {11: "PyCodeObject.co_code_adaptive"}, "code_object.co_code_adaptive"),
    Field("string_data", {9: "PyASCIIObject"}, "unicode_object.asciiobject_size"),
    Field("wide_string_data", {9: "PyCompactUnicodeObject"}, "unicode_object.asciiobject_size"),
    Field("string_state", {9: "PyASCIIObject.state"}, "unicode_object.state"),
    Field("bytes_data", {9: "PyBytesObject.ob_sval"}, "bytes_object.ob_sval"),
    Field("type_name", {9: "PyTypeObject.tp_name"}, "type_object.tp_name"),
    Field("type_flags", {9: "PyTypeObject.tp_flags"}, "type_object.tp_flags"),
    Field("type_dict_offset", {9: "PyTypeObject.tp_dictoffset"}, "type_object.tp_flags"),
    Field("type_cached_keys", {9: "PyHeapTypeObject.ht_cached_keys"}, "type_object.size"),
    Field("dict_keys", {9: "PyDictObject.ma_keys"}, "dict_object.ma_keys"),
    Field("dict_values", {9: "PyDictObject.ma_values"}, "dict_object.ma_values"),
    Field("set_mask", {9: "PySetObject.mask"}, "pyobject.size"),
    Field("set_table", {9: "PySetObject.table"}, "pyobject.size"),
    Field("coroutine_frame", {9: "PyCoroObject.cr_frame", 11: "PyCoroObject.cr_iframe"}, "pyobject.size"),
    Field("coroutine_state", {11: "PyCoroObject.cr_frame_state"}, "pyobject.size"),
]
# What each entry of the table is in the build at hand, where that is not the field itself.
ENTRIES = {
    "pyobject.size": "PyObject",
    "thread_state.size": THREAD,
    "interpreter_frame.instr_ptr": f"{FRAME}.instr_ptr",
    "unicode_object.asciiobject_size": "PyASCIIObject",
    "type_object.tp_flags": "PyTypeObject.tp_flags",
    "type_object.size": "PyTypeObject",
}


def expression(place: str) -> str:
    kind, _, member = place.partition(".")
    return f"offsetof({kind}, {member})" if member else f"sizeof({kind})"


def measure(include: Path, places: list[str]) -> dict[str, int]:
    """Compiles without running, so that a cross compiler serves too."""
    headers = [name for name in HEADERS.split() if (include / name).exists()]
    source = "".join(f"#include <{name}>\n" for name in ["Python.h", "stddef.h", *headers])
    source += "void list(void) {\n"
    source += "".join(f'asm("\\n@%c0@" :: "i"({expression(place)}));\n' for place in places) + "}"
    command = [os.environ.get("CC", "cc"), "-DPy_BUILD_CORE", f"-I{include}", f"-I{include}/internal"]
    done = subprocess.run(
        [*command, "-S", "-o-", "-xc", "-"], input=source, stdout=subprocess.PIPE, text=True, check=True
    )
    return dict(zip(places, map(int, re.findall(r"@(\d+)@", done.stdout)), strict=True))


def main() -> None:
    include = Path(sys.argv[1])
    minor = int(re.findall(r"PY_MINOR_VERSION\s+(\d+)", (include / "patchlevel.h").read_text())[0])
    has_table = minor >= 13
    chosen = [
        (field, place)
        for field in FIELDS
        for place in [place for first, place in field.places.items() if first <= minor][-1:]
        if place
    ]
    places = [place for _, place in chosen]
    if has_table:
        places += [*ENTRIES.values(), *(f"_Py_DebugOffsets.{field.entry}" for field, _ in chosen)]
    values = measure(include, places)

    print(f"//! CPython 3.{minor}. Generated by scripts/python_offsets.py.\n\nuse super::Offsets;\n")
    print(f"pub fn offsets({'table' if has_table else '_'}: &dyn Fn(usize) -> u64) -> Offsets {{")
    print(f"    Offsets {{\n        minor: {minor},")
    for field, place in chosen:
        value = str(values[place])
        if has_table:
            distance = values[place] - values[ENTRIES.get(field.entry or "", place)]
            value = f"table({values[f'_Py_DebugOffsets.{field.entry}']})" + f" + {distance}" * (distance != 0)
        print(f"        {field.name}: {value},")
    print("        ..Offsets::default()\n    }\n}")


if __name__ == "__main__":
    main()
