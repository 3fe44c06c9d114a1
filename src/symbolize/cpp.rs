//! Demangles C++ on a thread of its own: the demangler's frames are huge, and a crafted name
//! takes it exponential time, with no way to interrupt it.

use std::sync::mpsc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use cpp_demangle::{DemangleOptions, ParseOptions};
use rustc_hash::{FxHashMap, FxHashSet};

use super::demangle::Bounded;
use super::shorten::shorten;
use crate::model::text::printable;

/// Enough for Boost.
const DEEPEST_NESTING: u32 = 320;
const STACK_SIZE: usize = 32 << 20;
/// A real name takes well under a millisecond.
const PATIENCE: Duration = Duration::from_secs(3);
const MOST_STUCK: usize = 2;

/// Remembers the names that it gave up on.
#[derive(Default)]
pub struct CppDemangler {
    stuck: Vec<(String, JoinHandle<()>)>,
}

impl CppDemangler {
    /// Demangles and shortens the C++ names among these, keeping an ending such as `@plt` or `+0x8`.
    pub fn demangle<'a>(&mut self, names: impl Iterator<Item = &'a mut String>) {
        let names: Vec<_> = names.filter(|name| name.starts_with("_Z")).collect();
        let distinct: FxHashSet<_> = names.iter().map(|name| split_ending(name).0).collect();
        let demangled = self.demangle_all(distinct.into_iter().map(String::from).collect());
        for name in names {
            let (mangled, ending) = split_ending(name);
            *name = match demangled.get(mangled) {
                Some(Some(demangled)) => shorten(&format!("{demangled}{ending}")),
                _ => shorten(name),
            };
        }
    }

    fn demangle_all(&mut self, mut left: Vec<String>) -> FxHashMap<String, Option<String>> {
        let mut done = FxHashMap::default();
        self.stuck.retain(|(_, worker)| !worker.is_finished());
        left.retain(|name| self.stuck.iter().all(|(stuck, _)| stuck != name));
        while !left.is_empty() && self.stuck.len() < MOST_STUCK {
            let (sender, results) = mpsc::channel();
            let names = left.clone();
            let work = move || {
                let mut results = names.iter().rev().map(|name| demangle(name));
                let _ = results.try_for_each(|result| sender.send(result));
            };
            let Ok(worker) = thread::Builder::new().stack_size(STACK_SIZE).spawn(work) else {
                break;
            };
            while let Some(name) = left.pop() {
                let Ok(result) = results.recv_timeout(PATIENCE) else {
                    self.stuck.push((name, worker));
                    break;
                };
                done.insert(name, result);
            }
        }
        done
    }
}

fn split_ending(name: &str) -> (&str, &str) {
    name.split_at(name.find(['@', '+']).unwrap_or(name.len()))
}

fn demangle(name: &str) -> Option<String> {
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
    let name = shorten(&printable(&without_parameters(&name)));
    (!name.is_empty()).then_some(name)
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::text::printable_bytes;
    use crate::testing::for_all_damage;

    const EXAMPLES: [(&str, &str); 11] = [
        ("plain", "plain"),
        ("_ZN2ns6Widget4drawEif", "ns::Widget::draw"),
        ("_Znwm@plt", "operator new@plt"),
        ("_ZN2ns4poolE+0x28", "ns::pool+0x28"),
        ("_ZNK2ns6Widget4nameB5cxx11Ev", "ns::Widget::name"),
        ("_Z3maxIiET_S0_S0_", "max<int>"),
        ("_ZN12_GLOBAL__N_14workEv", "(anonymous namespace)::work"),
        ("_ZZ4workiENKUlvE_clEv", "work::{lambda#1}::operator()"),
        (
            "_ZNSt6vectorINSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEESaIS5_EE9push_backERKS5_",
            "std::vector<std::basic_string<...>, std::allocator<...> >::push_back",
        ),
        ("_ZN2ns4showIlEEXsr!unparsable", "ns::show<long>"),
        ("_Znot_mangled", "_Znot_mangled"),
    ];

    fn demangled<const N: usize>(mut names: [String; N]) -> [String; N] {
        CppDemangler::default().demangle(names.iter_mut());
        names
    }

    #[test]
    fn names_are_readable() {
        let names = demangled(EXAMPLES.map(|(raw, _)| raw.into()));
        assert_eq!(names, EXAMPLES.map(|(_, name)| name));
    }

    #[test]
    fn damaged_names_stay_short_and_printable() {
        for (raw, _) in EXAMPLES {
            for_all_damage(raw.as_bytes(), |raw| {
                let [name] = demangled([printable_bytes(raw)]);
                assert!(name.len() < 400 && !name.contains(char::is_control));
            });
        }
    }

    #[test]
    fn endless_nesting_and_doubling_leave_a_name_mangled() {
        let digits = ('1'..='9').chain('A'..='Z');
        let pairs: String = digits.map(|n| format!("S0_IS{n}_S{n}_E")).collect();
        let names = demangled([
            format!("_Z1fI1PIiiE{pairs}Evv"),
            format!("_Z1fI{}", "1aI".repeat(10_000)),
            format!("_Z1fIX{}", "sp".repeat(10_000)),
        ]);
        assert!(names.iter().all(|n| n.starts_with("_Z1f") && n.len() < 400));
    }

    #[test]
    #[ignore = "leaves a thread busy until the tests end"]
    fn a_name_that_takes_for_ever_costs_only_itself() {
        let endless = format!("_Z1fIX{}", "LA".repeat(60));
        let names = demangled(["_Z1av".into(), endless.clone(), "_Z1bv".into()]);
        assert_eq!(names, ["a", &endless, "b"]);
    }
}
