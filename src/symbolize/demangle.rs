//! Turns a linker's name for a function into a person's.

use std::fmt::{self, Write};

use cpp_demangle::{DemangleOptions, ParseOptions};

use super::shorten::shorten;
use crate::model::text::printable_bytes;

/// A few hundred mangled bytes can stand for gigabytes.
const LONGEST_DEMANGLED: usize = 64 << 10;
/// Enough for Boost.
const DEEPEST_NESTING: u32 = 320;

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
    let demangled = rust(name).or_else(|| with_deep_stack(|| cpp(name)));
    // glibc calls its own functions by hidden aliases, which is what DWARF records.
    let plain = || name.strip_prefix("__GI_").unwrap_or(name);
    let name = demangled.as_deref().unwrap_or_else(plain);
    shorten(&printable_bytes(name.as_bytes()))
}

/// Runs `work` on a stack that holds the C++ demangler at its deepest: its frames are huge.
/// One call around many names saves making a stack for each.
pub fn with_deep_stack<T>(work: impl FnOnce() -> T) -> T {
    const NEEDED: usize = 32 << 20;
    stacker::maybe_grow(NEEDED, NEEDED + (4 << 20), work)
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

fn cpp(name: &str) -> Option<String> {
    // Any other name that parses would be a type: `f` is `float`.
    if !name.starts_with("_Z") {
        return None;
    }
    let mangled = name.split('.').next()?;
    // Some of gcc's signatures defeat the demangler, but the name comes first and ends in `E`.
    let starts = mangled.match_indices('E').map(|(at, _)| &mangled[..=at]);
    let mut attempts = std::iter::once(mangled).chain(starts.take(32));
    let limit = ParseOptions::default().recursion_limit(DEEPEST_NESTING);
    let symbol =
        attempts.find_map(|text| cpp_demangle::Symbol::new_with_options(text, &limit).ok())?;
    let options = DemangleOptions::new()
        .recursion_limit(DEEPEST_NESTING)
        .no_params()
        .no_return_type()
        .hide_expression_literal_types();
    let mut text = Bounded::default();
    symbol.structured_demangle(&mut text, &options).ok()?;
    let name = text.0.replace("[abi:cxx11]", "").replace("__cxx11::", "");
    Some(without_parameters(&name))
}

/// The demangler keeps the parameters of a lambda, and of the function around it.
fn without_parameters(name: &str) -> String {
    let mut bare = String::with_capacity(name.len());
    let mut depth = 0;
    for (at, character) in name.char_indices() {
        let before = &name[..at];
        let follows_name = || {
            let is_operator = before.ends_with("operator");
            at > 0 && !before.ends_with([' ', '<', ':', '(', '*', '&']) && !is_operator
        };
        match character {
            '(' if depth > 0 || follows_name() => depth += 1,
            ')' if depth > 0 => depth -= 1,
            _ if depth == 0 => bare.push(character),
            _ => {}
        }
    }
    bare.trim_end_matches(" const").replace(" const::", "::")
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::for_all_damage;

    const EXAMPLES: [(&str, &str); 17] = [
        ("f", "f"),
        ("parse.part.0.cold", "parse"),
        ("__GI___clone", "__clone"),
        ("line\nbreak", "line\\x0abreak"),
        (
            "_ZN4core3fmt5write17h0123456789abcdefE.llvm.42",
            "core::fmt::write",
        ),
        (
            "_ZN3app4main28_$u7b$$u7b$closure$u7d$$u7d$17h0123456789abcdefE",
            "app::main::{{closure}}",
        ),
        ("_RNvMCs1234_3appNtB2_4Pool3run", "app::Pool::run"),
        (
            "_RNvXCs1234_3appNtB2_4PoolNtB2_4Work3run",
            "<app::Pool as app::Work>::run",
        ),
        ("_ZN2ns6Widget4drawEif.isra.0", "ns::Widget::draw"),
        ("_ZNK2ns6Widget4nameB5cxx11Ev", "ns::Widget::name"),
        ("_Z3maxIiET_S0_S0_", "max<int>"),
        ("_ZN12_GLOBAL__N_14workEv", "(anonymous namespace)::work"),
        ("_ZZ4workiENKUlvE_clEv", "work::{lambda#1}::operator()"),
        (
            "_ZThn8_N6Widget4drawEi",
            "non-virtual thunk to Widget::draw",
        ),
        (
            "_ZNSt6vectorINSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEESaIS5_EE9push_backERKS5_",
            "std::vector<std::basic_string<...>, std::allocator<...> >::push_back",
        ),
        ("_ZN2ns4showIlEEXsr!unparsable", "ns::show<long>"),
        ("_Znot_mangled", "_Znot_mangled"),
    ];

    #[test]
    fn names_are_readable() {
        let names = EXAMPLES.map(|(raw, _)| readable(raw.as_bytes()));
        assert_eq!(names, EXAMPLES.map(|(_, name)| name));
    }

    #[test]
    fn damaged_names_stay_short_and_printable() {
        for (raw, _) in EXAMPLES {
            for_all_damage(raw.as_bytes(), |raw| {
                let name = readable(raw);
                assert!(name.len() < 400 && !name.contains(char::is_control));
            });
        }
    }

    #[test]
    fn endless_nesting_does_not_overflow_the_stack() {
        for (start, nested) in [
            ("_Z1fI", "1aI"),
            ("_Z1fIX", "ng"),
            ("_Z", "Z"),
            ("_Z1f", "PF"),
            ("_R", "Nv"),
        ] {
            let raw = format!("{start}{}", nested.repeat(10_000));
            assert!(readable(raw.as_bytes()).starts_with(start));
        }
    }

    #[test]
    fn a_name_that_doubles_with_each_word_is_left_mangled() {
        let digits = ('1'..='9').chain('A'..='Z');
        let pairs: String = digits
            .map(|digit| format!("S0_IS{digit}_S{digit}_E"))
            .collect();
        let raw = format!("_Z1fI1PIiiE{pairs}Evv");
        assert!(readable(raw.as_bytes()).starts_with("_Z1f"));
    }
}
