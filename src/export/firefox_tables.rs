//! The stacks, frames, functions and strings of one thread of a Firefox profile.

use rustc_hash::FxHashMap;
use serde::ser::{Serialize, SerializeMap, Serializer};
use serde_json::{Value, json};

use crate::profile::{Frame, FrameKind, Interner, Profile, StackId};

/// Names and colours. The viewer needs a grey one, and gives a stack its innermost frame's.
pub const CATEGORIES: [(&str, &str); 4] = [
    ("Other", "grey"),
    ("User", "yellow"),
    ("Kernel", "orange"),
    ("Waiting", "lightblue"),
];
const LIBRARY_RESOURCE: u32 = 1;

pub struct Tables<'p> {
    profile: &'p Profile<'p>,
    strings: Interner<&'p str>,
    /// Each module, and its name among the strings.
    resources: Interner<(u32, usize)>,
    /// Name, file and resource.
    functions: Interner<(usize, Option<usize>, Option<usize>)>,
    /// The profile's frame, its function, and how many times it is inlined.
    frames: Interner<(u32, usize, u32)>,
    /// Caller and frame.
    stacks: Vec<(Option<usize>, usize)>,
    known: FxHashMap<StackId, usize>,
}

impl<'p> Tables<'p> {
    pub fn new(profile: &'p Profile<'p>) -> Self {
        Self {
            profile,
            strings: Interner::default(),
            resources: Interner::default(),
            functions: Interner::default(),
            frames: Interner::default(),
            stacks: Vec::new(),
            known: FxHashMap::default(),
        }
    }

    pub fn string(&mut self, text: &'p str) -> usize {
        self.strings.insert_full(text).0
    }

    pub fn stack(&mut self, mut stack: StackId) -> Option<usize> {
        let mut unknown = Vec::new();
        while !self.known.contains_key(&stack)
            && let Some((callers, frame)) = self.profile.stacks.split(stack)
        {
            unknown.push((stack, frame));
            stack = callers;
        }
        let mut caller = self.known.get(&stack).copied();
        for (stack, frame) in unknown.into_iter().rev() {
            let frame = self.frame(frame, caller);
            self.known.insert(stack, self.stacks.len());
            self.stacks.push((caller, frame));
            caller = Some(self.stacks.len() - 1);
        }
        caller
    }

    fn frame(&mut self, id: u32, caller: Option<usize>) -> usize {
        let stacks = &self.profile.stacks;
        let frame = stacks.frame(id);
        let inlined_into = caller.filter(|_| frame.inlined);
        let depth = inlined_into.map_or(0, |caller| self.frames[self.stacks[caller].1].2 + 1);
        let resource = frame.module.map(|module| {
            let name = self.string(&self.profile.modules[module as usize].name);
            self.resources.insert_full((module, name)).0
        });
        let file = (frame.file != 0).then(|| self.string(stacks.text(frame.file)));
        let name = self.string(stacks.text(frame.label));
        let function = self.functions.insert_full((name, file, resource)).0;
        self.frames.insert_full((id, function, depth)).0
    }

    fn category(&self, frame: &Frame) -> usize {
        match frame.kind {
            FrameKind::User => 1,
            FrameKind::Kernel => 2,
            FrameKind::Wait => 3,
            FrameKind::End | FrameKind::Marker => 0,
        }
    }

    fn frame_table(&self) -> Value {
        let frames = || self.frames.iter().map(|it| self.profile.stacks.frame(it.0));
        let all = |value: Value| vec![value; self.frames.len()];
        let address = |frame: &Frame| frame.module.and(i32::try_from(frame.address).ok());
        json!({
            "length": self.frames.len(),
            "func": Value::from_iter(self.frames.iter().map(|it| it.1)),
            "inlineDepth": Value::from_iter(self.frames.iter().map(|it| it.2)),
            "address": Value::from_iter(frames().map(|frame| address(frame).unwrap_or(-1))),
            "line": Value::from_iter(frames().map(|frame| Some(frame.line).filter(|&it| it != 0))),
            "category": Value::from_iter(frames().map(|frame| self.category(frame))),
            "subcategory": all(json!(0)),
            "innerWindowID": all(json!(0)),
            "nativeSymbol": all(Value::Null),
            "column": all(Value::Null),
        })
    }

    fn function_table(&self) -> Value {
        let functions = || self.functions.iter();
        let all = |value: Value| vec![value; self.functions.len()];
        json!({
            "length": self.functions.len(),
            "name": Value::from_iter(functions().map(|it| it.0)),
            "fileName": Value::from_iter(functions().map(|it| it.1)),
            "resource": Value::from_iter(functions().map(|it| it.2.map_or(-1, |it| it as i64))),
            "isJS": all(json!(false)),
            "relevantForJS": all(json!(false)),
            "lineNumber": all(Value::Null),
            "columnNumber": all(Value::Null),
        })
    }
}

impl Serialize for Tables<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let stacks = json!({
            "length": self.stacks.len(),
            "prefix": Value::from_iter(self.stacks.iter().map(|it| it.0)),
            "frame": Value::from_iter(self.stacks.iter().map(|it| it.1)),
        });
        let resources = json!({
            "length": self.resources.len(),
            "lib": Value::from_iter(self.resources.iter().map(|it| it.0)),
            "name": Value::from_iter(self.resources.iter().map(|it| it.1)),
            "host": vec![Value::Null; self.resources.len()],
            "type": vec![LIBRARY_RESOURCE; self.resources.len()],
        });
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry("stackTable", &stacks)?;
        map.serialize_entry("frameTable", &self.frame_table())?;
        map.serialize_entry("funcTable", &self.function_table())?;
        map.serialize_entry("resourceTable", &resources)?;
        map.serialize_entry("stringArray", &Vec::from_iter(&self.strings))?;
        map.end()
    }
}
