//! `--focus` and `--ignore`: each frame is matched once, however many stacks hold it.

use regex::Regex;

use super::{StackId, Stacks, View};

pub struct StackFilter {
    focus: Option<Matcher>,
    ignore: Option<Matcher>,
}

impl StackFilter {
    pub fn new(view: &View) -> Self {
        Self {
            focus: view.focus.clone().map(Matcher::new),
            ignore: view.ignore.clone().map(Matcher::new),
        }
    }

    pub fn keeps(&mut self, stacks: &Stacks, stack: StackId) -> bool {
        let matches = |matcher: &mut Matcher| matcher.matches(stacks, stack);
        self.focus.as_mut().is_none_or(matches) && !self.ignore.as_mut().is_some_and(matches)
    }
}

struct Matcher {
    pattern: Regex,
    by_frame: Vec<bool>,
    by_stack: Vec<bool>,
}

impl Matcher {
    fn new(pattern: Regex) -> Self {
        Self {
            pattern,
            by_frame: Vec::new(),
            by_stack: vec![false],
        }
    }

    fn matches(&mut self, stacks: &Stacks, stack: StackId) -> bool {
        for frame in &stacks.frames[self.by_frame.len()..] {
            let matches = |text| self.pattern.is_match(stacks.text(text));
            let found = matches(frame.function) || matches(frame.label);
            self.by_frame.push(found);
        }
        while let Some((callers, frame)) = stacks.split(self.by_stack.len() as StackId) {
            let found = self.by_stack[callers as usize] || self.by_frame[frame as usize];
            self.by_stack.push(found);
        }
        self.by_stack[stack as usize]
    }
}
