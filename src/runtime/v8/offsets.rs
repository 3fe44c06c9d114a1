//! Where V8 keeps what is read. Most of it is exported; the rest is listed here for each version.

use std::ops::RangeInclusive;

use rustc_hash::FxHashMap;

use crate::binary::bytes::u32_at;
use crate::binary::{Binary, RawSymbols};
use crate::runtime::{defined_symbols, find_symbols};

const VERSION: &str = "_ZN2v88internal7Version";
const BYTECODE_SIZES: &str = "_ZN2v88internal11interpreter9Bytecodes14kBytecodeSizesE";

/// What a version doesn't export.
#[derive(Clone, Copy)]
pub struct Unexported {
    version: (u32, u32),
    node: u32,
    pub bytecode_positions: u64,
    /// Optimised code has its deoptimisation data here, and baseline code its bytecode. Each has its
    /// table of positions next.
    pub code_data: u64,
    pub code_flags: u64,
    pub code_size: u64,
    /// A scope has its start before its variables.
    pub has_early_start: bool,
}

#[rustfmt::skip]
const VERSIONS: [Unexported; 3] = [
    Unexported { version: (11, 3), node: 20, bytecode_positions: 32, code_data: 16, code_flags: 48, code_size: 56, has_early_start: false },
    Unexported { version: (12, 4), node: 22, bytecode_positions: 24, code_data: 8, code_flags: 48, code_size: 52, has_early_start: false },
    Unexported { version: (13, 6), node: 24, bytecode_positions: 24, code_data: 8, code_flags: 52, code_size: 56, has_early_start: true },
];

pub struct Offsets {
    pub own: Unexported,
    pub function_shared: u64,
    pub shared_name: u64,
    pub shared_script: u64,
    /// It numbers the functions of one script.
    pub shared_literal: u64,
    pub scope_variables: u64,
    pub bytecode_data: u64,
    pub baseline_kind: u64,
    /// Places in the deoptimisation data.
    pub deopt_literals: u64,
    pub deopt_optimisation_id: u64,
    pub deopt_shared: u64,
    pub deopt_inlinings: u64,
    pub types: Types,
    pub entry_frames: RangeInclusive<u64>,
    pub builtin_exit_frame: u64,
    /// Of each bytecode, for each of three sizes of operand. Empty if the file doesn't say.
    pub bytecode_sizes: Vec<u8>,
}

/// The types of object, as a map gives them.
pub struct Types {
    pub shared: u16,
    /// 0 before there was one.
    pub shared_wrapper: u16,
    pub scope: u16,
    pub script: u16,
    pub debug_info: u16,
    pub bytecode: u16,
    pub code: u16,
    pub instructions: u16,
    pub byte_arrays: [u16; 2],
}

impl Offsets {
    /// `None` if the file only imports V8.
    pub fn load(binary: &Binary) -> Option<Result<Self, String>> {
        let table = RawSymbols::dynamic(binary)?;
        // A field's name ends with its C++ type, which changes.
        let key = |name: &'_ str| {
            name.match_indices("__")
                .nth(usize::from(name.starts_with("v8dbg_class_")))
                .map_or(name.len(), |it| it.0)
        };
        let wanted = defined_symbols(&table, "v8dbg_").chain(defined_symbols(&table, VERSION));
        let addresses =
            FxHashMap::from_iter(wanted.map(|(name, at)| (&name[..key(name)], at.start)));
        // One that is 0 has no bytes in the file.
        let read = |name: &str| {
            Some(
                binary
                    .read_address(*addresses.get(name)?, 4)
                    .and_then(|it| u32_at(&it, 0))
                    .unwrap_or(0),
            )
        };
        read("v8dbg_SmiTag")?;
        let version =
            ["6major_E", "6minor_E"].map(|it| read(&format!("{VERSION}{it}")).unwrap_or(0));
        let constant = |names: &str| {
            Some(u64::from(
                names
                    .split('|')
                    .find_map(|it| read(&format!("v8dbg_{it}")))?
                    & 0xffff,
            ))
        };
        let own = VERSIONS.iter().find(|it| it.version == version.into());
        let sizes = || {
            bytecode_sizes(binary, &table)
                .or_else(|| bytecode_sizes(binary, &RawSymbols::full(binary)?))
        };
        let offsets = own.filter(|_| constant("TaggedSize") == Some(8));
        let offsets =
            offsets.and_then(|&own| Self::new(own, constant, sizes().unwrap_or_default()));
        Some(offsets.ok_or_else(|| {
            let ([major, minor], known) = (version, VERSIONS.map(|it| it.node.to_string()).join(", "));
            format!("runs V8 {major}.{minor}, so only native frames are shown; that of Node {known} can be read")
        }))
    }

    fn new(
        own: Unexported,
        constant: impl Fn(&str) -> Option<u64>,
        bytecode_sizes: Vec<u8>,
    ) -> Option<Self> {
        let kind = |name: &str| constant(&format!("type_{name}")).map(|it| it as u16);
        Some(Self {
            own,
            function_shared: constant("class_JSFunction__shared")?,
            shared_name: constant("class_SharedFunctionInfo__name_or_scope_info")?,
            shared_script: constant(
                "class_SharedFunctionInfo__script|class_SharedFunctionInfo__script_or_debug_info",
            )?,
            shared_literal: constant("class_SharedFunctionInfo__flags")? + 4,
            scope_variables: constant("scopeinfo_idx_first_vars")?,
            bytecode_data: constant("class_BytecodeArray__data")?,
            baseline_kind: constant("CodeKindBaseline")?,
            deopt_literals: constant("DeoptimizationDataLiteralArrayIndex")?,
            deopt_optimisation_id: constant("DeoptimizationDataOptimizationIdIndex")?,
            deopt_shared: constant(
                "DeoptimizationDataSharedFunctionInfoIndex|DeoptimizationDataWrappedSharedFunctionInfoIndex",
            )?,
            deopt_inlinings: constant("DeoptimizationDataInliningPositionsIndex")?,
            types: Types {
                shared: kind("SharedFunctionInfo")?,
                shared_wrapper: kind("SharedFunctionInfoWrapper").unwrap_or(0),
                scope: kind("ScopeInfo")?,
                script: kind("Script")?,
                debug_info: kind("DebugInfo")?,
                bytecode: kind("BytecodeArray")?,
                code: kind("Code")?,
                instructions: kind("InstructionStream")?,
                byte_arrays: [
                    kind("ByteArray")?,
                    kind("TrustedByteArray").or(kind("ByteArray"))?,
                ],
            },
            entry_frames: constant("frametype_EntryFrame")?
                ..=constant("frametype_ConstructEntryFrame")?,
            builtin_exit_frame: constant("frametype_BuiltinExitFrame")?,
            bytecode_sizes,
        })
    }
}

fn bytecode_sizes(binary: &Binary, table: &RawSymbols) -> Option<Vec<u8>> {
    let [at] = find_symbols(table, [BYTECODE_SIZES]);
    let at = at?;
    binary.read_address(at.start, (at.end - at.start).min(3 * 256))
}
