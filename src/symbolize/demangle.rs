//! Turns a linker's name for a function into a person's.

use std::fmt::{self, Write};

use cpp_demangle::DemangleOptions;

use super::shorten::shorten;
use crate::model::text::printable_bytes;

/// A few hundred mangled bytes can stand for gigabytes.
const LONGEST_DEMANGLED: usize = 32 << 10;

/// What compilers append, after a dot, to a part or a specialised copy of a function.
const CLONE_MARKS: [&str; 12] = [
    "cold",
    "part",
    "isra",
    "constprop",
    "lto_priv",
    "llvm",
    "localalias",
    "__uniq",
    "__part",
    "specialized",
    "argprom",
    "warm",
];

/// The name demangled, without parameters, hashes or clone marks, short, and safe to print.
pub fn readable(raw: &[u8]) -> String {
    let raw = printable_bytes(raw);
    let name = without_clone_marks(&raw);
    let demangled = rust(name).or_else(|| cpp(name));
    // glibc calls its own functions by hidden aliases, which is what DWARF records.
    let plain = || name.strip_prefix("__GI_").unwrap_or(name);
    let name = demangled.as_deref().unwrap_or_else(plain);
    shorten(&printable_bytes(name.as_bytes()))
}

fn without_clone_marks(name: &str) -> &str {
    let is_mark = |dot: &usize| {
        let word = name[dot + 1..].split('.').next().unwrap_or_default();
        *dot > 0 && CLONE_MARKS.contains(&word)
    };
    let first = name.match_indices('.').map(|(dot, _)| dot).find(is_mark);
    &name[..first.unwrap_or(name.len())]
}

fn rust(name: &str) -> Option<String> {
    // The older mangling is also valid C++, which the hash tells it from.
    let has_hash = name.len() > 20 && name.as_bytes()[name.len() - 20..].starts_with(b"17h");
    if !name.starts_with("_R") && !has_hash {
        return None;
    }
    let demangled = rustc_demangle::try_demangle(name).ok()?;
    let mut text = Bounded::default();
    write!(text, "{demangled:#}").ok()?;
    Some(text.0)
}

fn cpp(name: &str) -> Option<String> {
    // Any other name that parses would be a type: `f` is `float`.
    if !name.starts_with("_Z") {
        return None;
    }
    let mangled = name.split('.').next()?;
    let symbol = cpp_demangle::Symbol::new(mangled.as_bytes()).ok()?;
    let options = DemangleOptions::new()
        .no_params()
        .no_return_type()
        .hide_expression_literal_types();
    let mut text = Bounded::default();
    symbol.structured_demangle(&mut text, &options).ok()?;
    Some(text.0.replace("[abi:cxx11]", "").replace("__cxx11::", ""))
}

#[derive(Default)]
struct Bounded(String);

impl Write for Bounded {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.0.push_str(text);
        match self.0.len() <= LONGEST_DEMANGLED {
            true => Ok(()),
            false => Err(fmt::Error),
        }
    }
}
