//! Records a runtime's frames. Each place in its code gets a number, which serves as its address.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::merge;
use super::recorder::{Recorder, Unwound};
use crate::model::Pid;
use crate::model::record::{Name, Record, Sink, StackEnd, Symbol, Task};
use crate::model::runtime::{RuntimeFrame, RuntimeStack};
use crate::runtime::Loaded;
use crate::unwind::{AddressSpace, Walk};

/// Beyond this, places get new numbers, which costs some bytes of file instead of memory.
const MOST_PLACES: usize = 200_000;

#[derive(Default)]
pub struct RuntimeNames {
    /// By code and instruction.
    by_instruction: FxHashMap<(u64, i64), Arc<Name>>,
    /// With the module. Processes that run the same source share these.
    by_symbol: FxHashMap<(u32, Symbol), Arc<Name>>,
    last_address: u64,
}

impl RuntimeNames {
    fn of(&mut self, module: u32, frame: &RuntimeFrame) -> Arc<Name> {
        if self.by_instruction.len() > MOST_PLACES {
            (self.by_instruction, self.by_symbol) = Default::default();
        }
        let decode = || {
            let symbol = frame.code.symbol(frame.instruction);
            let named = self.by_symbol.entry((module, symbol));
            let name = named.or_insert_with_key(|(_, symbol)| {
                self.last_address += 1;
                Arc::new(Name {
                    module,
                    address: self.last_address,
                    symbols: vec![symbol.clone()],
                    is_stub: frame.code.is_stub(),
                    ..Name::default()
                })
            });
            name.clone()
        };
        let key = (frame.code.id(), frame.instruction);
        self.by_instruction
            .entry(key)
            .or_insert_with(decode)
            .clone()
    }
}

impl<S: Sink> Recorder<S> {
    /// Adds a runtime's frames to a stack whose last frames are those of the walk. `unread` is
    /// given if any generated code in that walk should have had frames.
    pub(super) fn merge(
        &mut self,
        unwound: &mut Unwound,
        walk: &Walk,
        (runtime, stack): (&Loaded, &RuntimeStack),
        unread: Option<&AddressSpace>,
    ) {
        let (evaluator, is_sound) = (
            runtime.layout.evaluator(runtime.bias),
            walk.end.error().is_none(),
        );
        if stack.frames.is_empty() {
            let is_in_evaluator = |&address: &u64| match unread.filter(|_| evaluator.is_empty()) {
                Some(code) => code.is_generated(address, true) == Some(true),
                None => evaluator.contains(&address),
            };
            unwound.end = match stack.end {
                _ if !is_sound => walk.end,
                StackEnd::RuntimeTorn => stack.end,
                // The innermost may be only beginning.
                StackEnd::Root if !walk.frames.iter().skip(1).any(is_in_evaluator) => walk.end,
                _ if walk.frames.iter().any(is_in_evaluator) => StackEnd::RuntimeNotRead,
                _ => walk.end,
            };
            return;
        }
        unwound.names = self.runtime_names(runtime, &stack.frames);
        let kernel_frames = unwound.frames.len() - walk.frames.len();
        let (natives, mut next) = (unwound.frames.split_off(kernel_frames), 0);
        for (name, place) in unwound
            .names
            .iter()
            .zip(merge::places(walk, &evaluator, stack))
        {
            unwound.frames.extend(&natives[next..place]);
            unwound.frames.push((name.module, name.address));
            next = place;
        }
        unwound.frames.extend(&natives[next..]);
        if is_sound && stack.end != StackEnd::Root {
            unwound.end = stack.end;
        }
    }

    fn runtime_names(&mut self, runtime: &Loaded, frames: &[RuntimeFrame]) -> Vec<Arc<Name>> {
        if frames.is_empty() {
            return Vec::new();
        }
        let module = self.modules.runtime(runtime.layout.language());
        self.define_module(module);
        frames.iter().map(|it| self.names.of(module, it)).collect()
    }

    pub(super) fn write_tasks(&mut self, pid: Pid, tid: Pid) -> Option<()> {
        let live = self.processes.get(&pid)?;
        let (process, name, space) = (live.record.id, live.record.name.clone(), live.space.clone());
        for runtime in &space.runtimes {
            let memory = self.host.memory(tid)?;
            let mut warn = |reason: &str| {
                self.journal
                    .write(Record::Warning(format!("{name} ({pid}) {reason}")));
            };
            let tasks = runtime
                .layout
                .tasks(runtime.bias, memory.as_ref(), &mut warn);
            drop(memory);
            for task in tasks {
                let names = self.runtime_names(runtime, &task.frames);
                names.iter().for_each(|name| self.journal.name(name));
                let named = names.iter().map(|it| (it.module, it.address));
                let frames =
                    Vec::from_iter(named.chain(task.addresses.iter().map(|&it| space.locate(it))));
                let creator = Vec::from_iter(task.creator.map(|it| space.locate(it)));
                let [node, creator] = [frames, creator]
                    .map(|it| self.journal.stack(&it, |id| self.modules.note_sample(id)));
                self.journal.write(Record::Task(Task {
                    process,
                    name: task.name,
                    awaits: task.awaits,
                    node,
                    end: task.end.into(),
                    count: task.count,
                    waited_ns: task.waited_ns,
                    creator,
                    language: runtime.layout.language().into(),
                }));
            }
        }
        Some(())
    }
}
