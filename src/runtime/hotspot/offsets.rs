//! What is needed from the tables. Where versions differ, a field that one lacks is 0.

use super::tables::Tables;

macro_rules! offsets {
    (always { $($field:ident: $names:literal,)* } some { $($optional:ident: $other_names:literal,)* }) => {
        /// Offsets of fields, addresses of static ones, and sizes of types.
        #[derive(Clone, Copy)]
        pub struct Offsets {
            pub version: u32,
            $(pub $field: u64,)*
            $(pub $optional: u64,)*
        }

        impl Offsets {
            /// The error is the name of what is missing.
            pub fn new(version: u32, tables: &Tables) -> Result<Self, &'static str> {
                Ok(Self {
                    version,
                    $($field: tables.get($names).ok_or($names)?,)*
                    $($optional: tables.get($other_names).unwrap_or(0),)*
                })
            }
        }
    };
}

offsets! {
    always {
        thread_list: "ThreadsSMRSupport::_java_thread_list|Threads::_thread_list",
        thread_count: "Threads::_number_of_threads",
        thread_os: "JavaThread::_osthread|Thread::_osthread",
        thread_anchor: "JavaThread::_anchor",
        thread_state: "JavaThread::_thread_state",
        thread_object: "JavaThread::_threadObj",
        thread_stack_base: "JavaThread::_stack_base",
        thread_stack_size: "JavaThread::_stack_size",
        thread_monitor: "JavaThread::_current_pending_monitor|Thread::_current_pending_monitor",
        os_thread_id: "OSThread::_thread_id",
        anchor_sp: "JavaFrameAnchor::_last_Java_sp",
        anchor_pc: "JavaFrameAnchor::_last_Java_pc",
        anchor_fp: "JavaFrameAnchor::_last_Java_fp",
        wrapper_slot: "frame::entry_frame_call_wrapper_offset",
        wrapper_anchor: "JavaCallWrapper::_anchor",
        call_stub_return: "StubRoutines::_call_stub_return_address",
        interpreter: "AbstractInterpreter::_code",
        queue_buffer: "StubQueue::_stub_buffer",
        queue_limit: "StubQueue::_buffer_limit",
        code_heaps: "CodeCache::_heaps",
        growable_length: "GrowableArrayBase::_len|GenericGrowableArray::_len",
        growable_data: "GrowableArray<int>::_data",
        heap_memory: "CodeHeap::_memory",
        heap_segment_map: "CodeHeap::_segmap",
        heap_segment_bits: "CodeHeap::_log2_segment_size",
        space_low: "VirtualSpace::_low_boundary",
        space_high: "VirtualSpace::_high_boundary",
        block_size: "HeapBlock",
        block_used: "HeapBlock::Header::_used",
        blob_name: "CodeBlob::_name",
        blob_size: "CodeBlob::_size",
        blob_code: "CodeBlob::_code_begin|CodeBlob::_code_offset",
        blob_frame_size: "CodeBlob::_frame_size",
        blob_frame_complete: "CodeBlob::_frame_complete_offset",
        nmethod_method: "CompiledMethod::_method|nmethod::_method",
        nmethod_id: "nmethod::_compile_id",
        nmethod_entry: "nmethod::_verified_entry_point|nmethod::_verified_entry_offset",
        nmethod_pcs: "nmethod::_scopes_pcs_offset",
        nmethod_pcs_end: "nmethod::_dependencies_offset|nmethod::_scopes_data_offset",
        nmethod_scopes: "CompiledMethod::_scopes_data_begin|nmethod::_scopes_data_offset",
        nmethod_metadata: "nmethod::_metadata_offset|CodeBlob::_relocation_size",
        nmethod_deopt: "CompiledMethod::_deopt_handler_begin|nmethod::_deopt_handler_offset",
        nmethod_handle_deopt: "CompiledMethod::_deopt_mh_handler_begin|nmethod::_deopt_mh_handler_offset",
        nmethod_original_pc: "nmethod::_orig_pc_offset",
        pc_size: "PcDesc",
        pc_offset: "PcDesc::_pc_offset",
        pc_scope: "PcDesc::_scope_decode_offset",
        method_constant: "Method::_constMethod",
        constant_size: "ConstMethod",
        constant_words: "ConstMethod::_constMethod_size",
        constant_pool: "ConstMethod::_constants",
        constant_flags: "ConstMethod::_flags|ConstMethod::_flags._flags",
        constant_code_size: "ConstMethod::_code_size",
        constant_name: "ConstMethod::_name_index",
        pool_size: "ConstantPool",
        pool_holder: "ConstantPool::_pool_holder",
        source_file: "ConstantPool::_source_file_name_index|InstanceKlass::_source_file_name_index",
        symbol_length: "Symbol::_length",
        symbol_body: "Symbol::_body",
        class_name: "Klass::_name",
        class_super: "Klass::_super",
        class_pool: "InstanceKlass::_constants",
        class_fields: "InstanceKlass::_fieldinfo_stream|InstanceKlass::_fields",
        oop_base: "CompressedOops::_base|CompressedOops::_narrow_oop._base|Universe::_narrow_oop._base",
        oop_shift: "CompressedOops::_shift|CompressedOops::_narrow_oop._shift|Universe::_narrow_oop._shift",
        class_base: "CompressedKlassPointers::_base|CompressedKlassPointers::_narrow_klass._base|Universe::_narrow_klass._base",
        class_shift: "CompressedKlassPointers::_shift|CompressedKlassPointers::_narrow_klass._shift|Universe::_narrow_klass._shift",
        monitor_owner: "ObjectMonitor::_owner",
        monitor_object: "ObjectMonitor::_object",
        collected_heap: "Universe::_collectedHeap",
        collections: "CollectedHeap::_total_collections",
        is_collecting: "CollectedHeap::_is_stw_gc_active|CollectedHeap::_is_gc_active",
    }
    some {
        thread_next: "JavaThread::_next",
        list_length: "ThreadsList::_length",
        list_threads: "ThreadsList::_threads",
        thread_owner_id: "JavaThread::_monitor_owner_id",
        thread_lock_stack: "JavaThread::_lock_stack",
        lock_stack_top: "LockStack::_top",
        lock_stack_base: "LockStack::_base[0]",
        nmethod_immutable: "nmethod::_immutable_data",
        blob_mutable: "CodeBlob::_mutable_data",
        class_field_count: "InstanceKlass::_java_fields_count",
    }
}
