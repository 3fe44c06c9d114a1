//! Turns a linker's name for a function into a person's.

use std::fmt::{self, Write};

use super::shorten::shorten;
use crate::model::text::{printable, printable_bytes};

/// A few hundred mangled bytes can stand for gigabytes.
const LONGEST_DEMANGLED: usize = 64 << 10;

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

/// The name without hashes or clone marks, demangled, short, and safe to print.
/// A C++ name stays mangled, for [`CppDemangler`](super::cpp::CppDemangler).
pub fn readable(raw: &[u8]) -> String {
    let raw = printable_bytes(raw);
    let name = without_clone_marks(&raw);
    match rust(name).or_else(|| super::d::demangle(name)) {
        Some(demangled) => shorten(&printable(&demangled)),
        None if name.starts_with("_Z") => name.to_owned(),
        // glibc calls its own functions by hidden aliases, which is what DWARF records.
        None => shorten(name.strip_prefix("__GI_").unwrap_or(name)),
    }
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
    // LLVM numbers its copies of a function, after a dot.
    let mangled = match name.starts_with("_R") {
        true => name.split('.').next()?,
        // The older mangling is also valid C++, which its closing hash tells it from.
        false => {
            let (path, _) = name.rsplit_once('E')?;
            let hash = path
                .get(path.len().checked_sub(19)?..)?
                .strip_prefix("17h")?;
            u64::from_str_radix(hash, 16).ok()?;
            &name[..=path.len()]
        }
    };
    let demangled = rustc_demangle::try_demangle(mangled).ok()?;
    let mut text = Bounded::default();
    write!(text, "{demangled:#}").ok()?;
    Some(without_type_brackets(text.0))
}

/// The newer mangling writes `<a::Type>::method` for the older one's `a::Type::method`.
fn without_type_brackets(name: String) -> String {
    let mut depth = 0;
    let close = name.char_indices().find(|&(at, character)| {
        depth += i32::from(character == '<');
        depth -= i32::from(character == '>' && !name[..at].ends_with('-'));
        depth == 0 || depth == 1 && name[at..].starts_with(" as ")
    });
    match close {
        Some((at, '>')) if at > 0 && name[1..].starts_with(char::is_alphabetic) => {
            [&name[1..at], &name[at + 1..]].concat()
        }
        _ => name,
    }
}

/// Text that refuses to grow without end.
#[derive(Default)]
pub struct Bounded(pub String);

impl Write for Bounded {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.0.push_str(text);
        match self.0.len() <= LONGEST_DEMANGLED {
            true => Ok(()),
            false => Err(fmt::Error),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::for_all_damage;

    const EXAMPLES: [(&str, &str); 16] = [
        ("f", "f"),
        ("_DYNAMIC", "_DYNAMIC"),
        ("_Dmain", "D main"),
        ("_D3app4Cart5totalMxFNaNbZi", "app.Cart.total"),
        ("_D3app5outerFiAyaZ5innerMFZv", "app.outer.inner"),
        ("_D3app__T3BoxTiVii3ZQl3getMFZi", "app.Box.get"),
        ("_D3std5stdio__T7writelnTAyaZQnFNfQjZv", "std.stdio.writeln"),
        ("parse.part.0.cold", "parse"),
        ("__GI___clone", "__clone"),
        ("line\nbreak", "line\\x0abreak"),
        ("_ZN2ns4drawEif.isra.0", "_ZN2ns4drawEif"),
        (
            "_ZN4core3fmt5write17h0123456789abcdefE.llvm.42",
            "core::fmt::write",
        ),
        (
            "_ZN3app4main28_$u7b$$u7b$closure$u7d$$u7d$17h0123456789abcdefE",
            "app::main::{{closure}}",
        ),
        ("_ZN3app3run17h0123456789abcdefE.17", "app::run"),
        ("_RNvMCs1234_3appNtB2_4Pool3run.17", "app::Pool::run"),
        (
            "_RNvXCs1234_3appNtB2_4PoolNtB2_4Work3run",
            "<app::Pool as app::Work>::run",
        ),
    ];

    #[test]
    fn names_are_readable() {
        let names = EXAMPLES.map(|(raw, _)| readable(raw.as_bytes()));
        assert_eq!(names, EXAMPLES.map(|(_, name)| name));
    }

    #[test]
    fn damaged_names_stay_short_and_printable() {
        let nested = format!("_R{}", "Nv".repeat(1000));
        for raw in EXAMPLES.map(|(raw, _)| raw).into_iter().chain([&*nested]) {
            for_all_damage(raw.as_bytes(), |raw| {
                let name = readable(raw);
                assert!(name.len() < 400 && !name.contains(char::is_control));
            });
        }
    }
}
