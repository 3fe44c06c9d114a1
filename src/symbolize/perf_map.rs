//! Names JIT code from the `START SIZE NAME` lines that a runtime writes for perf.

use std::collections::BTreeSet;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::Arc;

use super::search::path_of;
use super::shorten::shorten;
use super::{Answer, Answers, bare};
use crate::binary::Source;
use crate::model::record::{Module, Symbol};
use crate::model::text::printable_bytes;

/// Of a longer map, only this much of the end is read.
const LARGEST_MAP: u64 = 1 << 30;
const PIECE: u64 = 1 << 20;
const LONGEST_NAME: usize = 4096;

/// V8's labels for a JavaScript function. A mark for the compiler that made the code follows.
const V8_KINDS: [&str; 6] = [
    "JS:",
    "LazyCompile:",
    "Function:",
    "InterpretedFunction:",
    "Script:",
    "Eval:",
];

/// Nothing unless the process's map is held or can be found.
pub fn answers(
    module: &Module,
    source: Option<&Source>,
    addresses: &BTreeSet<u64>,
    warnings: &mut Vec<String>,
) -> Answers {
    let Some(Source::Jit {
        map,
        inherited,
        root,
        uid,
    }) = source
    else {
        return Answers::default();
    };
    let is_linked = |file: &Arc<File>| file.metadata().is_ok_and(|about| about.nlink() > 0);
    let on_disk = || Some(Arc::new(root.as_ref()?.open(path_of(&module.path)).ok()?));
    let own = (map.clone().filter(is_linked).or_else(on_disk)).or_else(|| map.clone());
    let mut answers = Answers::default();
    for (most, file) in own.map(|file| (u64::MAX, file)).iter().chain(inherited) {
        let Ok(about) = file.metadata() else {
            continue;
        };
        if [*uid, 0].contains(&about.uid()) {
            let unnamed = addresses
                .iter()
                .copied()
                .filter(|it| !answers.contains_key(it));
            let found = look_up(file, about.len().min(*most), unnamed.collect());
            answers.extend(found);
        } else if *most == u64::MAX {
            warnings.push(format!(
                "{} belongs to another user than the process does; remove it, so that the \
                 runtime can write its own",
                printable_bytes(&module.path)
            ));
        }
    }
    answers
}

/// Reads backwards, since a runtime reuses addresses and the latest entry wins.
fn look_up(file: &File, size: u64, mut unnamed: BTreeSet<u64>) -> Answers {
    let mut answers = Answers::default();
    let mut end = size;
    while end > size.saturating_sub(LARGEST_MAP) && !unnamed.is_empty() {
        let start = end.saturating_sub(PIECE);
        let mut piece = vec![0; (end - start) as usize];
        if file.read_exact_at(&mut piece, start).is_err() {
            break;
        }
        // The first line may begin in the piece before; the last may still be being written.
        let mut lines = piece.split_inclusive(|&byte| byte == b'\n');
        let carried = lines
            .by_ref()
            .take(usize::from(start > 0))
            .flatten()
            .count() as u64;
        end = start + if carried < PIECE / 2 { carried } else { 0 };
        for (range, name) in lines.rev().filter_map(parse) {
            let covered: Vec<_> = unnamed.range(range).copied().collect();
            for address in covered {
                unnamed.remove(&address);
                answers.insert(address, Answer::Named(vec![symbol(name)]));
            }
        }
    }
    answers
}

fn parse(line: &[u8]) -> Option<(Range<u64>, &[u8])> {
    let mut words = line.strip_suffix(b"\n")?.splitn(3, |&byte| byte == b' ');
    let mut number = || {
        let word = str::from_utf8(words.next()?).ok()?;
        u64::from_str_radix(word.trim_start_matches("0x"), 16).ok()
    };
    let (start, size) = (number()?, number()?);
    let name = words.next()?.trim_ascii();
    let name = &name[..name.len().min(LONGEST_NAME)];
    (!name.is_empty()).then_some((start..start.checked_add(size)?, name))
}

fn symbol(raw: &[u8]) -> Symbol {
    let text = printable_bytes(raw);
    let known = javascript(&text).or_else(|| python(&text));
    let mut symbol = known.unwrap_or_else(|| bare(java(&text).unwrap_or(&text).to_owned()));
    symbol.name = shorten(&symbol.name);
    symbol
}

/// `JS:*parse /srv/app.js:12:5` is `parse app.js:12`, whichever compiler made it.
fn javascript(text: &str) -> Option<Symbol> {
    let rest = V8_KINDS.iter().find_map(|kind| text.strip_prefix(kind))?;
    let rest = rest.trim_start_matches(['~', '^', '+', '*', '\'']);
    // Both a function's name (`get size`) and a path may hold spaces.
    let space = (rest.find(" /").or_else(|| rest.find(" file:"))).or_else(|| rest.rfind(' '))?;
    let function = match &rest[..space] {
        "" => "(anonymous)",
        function => function,
    };
    let mut place = rest[space + 1..].rsplitn(3, ':');
    let (_column, line, file) = (place.next()?, place.next()?, place.next()?);
    let file_name = match file.starts_with("node:") {
        true => file,
        false => file.rsplit('/').next()?,
    };
    Some(Symbol {
        name: format!("{function} {file_name}:{line}"),
        file: file.trim_start_matches("file://").to_owned(),
        line: 0,
    })
}

/// `py::Class.method:/srv/app.py` is `py::Class.method`.
fn python(text: &str) -> Option<Symbol> {
    let (function, file) = text.strip_prefix("py::")?.split_once(':')?;
    Some(Symbol {
        name: format!("py::{function}"),
        file: file.to_owned(),
        line: 0,
    })
}

/// `int java.lang.String.indexOf(int, int)` is `java.lang.String.indexOf`.
fn java(text: &str) -> Option<&str> {
    let (before_parameters, _) = text.strip_suffix(')')?.split_once('(')?;
    let (_result, method) = before_parameters.split_once(' ')?;
    (method.contains('.') && !method.contains(' ')).then_some(method)
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;
    use crate::testing::for_all_damage;

    fn names(map: &[u8], addresses: &[u64]) -> Vec<Option<String>> {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(map).unwrap();
        let mut answers = look_up(&file, map.len() as u64, addresses.iter().copied().collect());
        let name = |address| match answers.remove(address)? {
            Answer::Named(symbols) => Some(symbols[0].name.clone()),
            _ => None,
        };
        addresses.iter().map(name).collect()
    }

    #[test]
    fn the_latest_whole_line_wins() {
        let map = b"100 100 old\nnonsense\n0x140 0x10 new one\nffffffffffffffff 9 x\n100 100 unfin";
        let expected = [Some("old"), Some("new one"), Some("old"), None];
        let found = names(map, &[0x100, 0x14f, 0x150, 0x200]);
        assert_eq!(found, expected.map(|name| name.map(String::from)));
        for_all_damage(map, |map| {
            let mut names = names(map, &[0x100, 0x14f]).into_iter().flatten();
            assert!(names.all(|name| !name.is_empty() && !name.contains(char::is_control)));
        });
    }

    #[test]
    fn no_line_is_lost_between_pieces() {
        let addresses: Vec<u64> = (0..5000).collect();
        let line = |address| format!("{address:x} 1 f{address}{:500}\n", "");
        let mut map: String = addresses.iter().map(line).collect();
        map.push_str(&"x".repeat(3 * PIECE as usize));
        let expected: Vec<_> = addresses.iter().map(|at| Some(format!("f{at}"))).collect();
        assert_eq!(names(map.as_bytes(), &addresses), expected);
    }

    #[test]
    fn runtimes_names_are_tidied() {
        for (raw, name) in [
            ("JS:*hot [eval]:1:13", "hot [eval]:1"),
            ("LazyCompile:~get size /my app/a.js:3:1", "get size a.js:3"),
            ("JS:^ node:fs/x:7:2", "(anonymous) node:fs/x:7"),
            ("Builtin:JSEntry", "Builtin:JSEntry"),
            ("py::A.run:/srv/a.py", "py::A.run"),
            ("long a.B.sum(int[], java.lang.String)", "a.B.sum"),
            ("StubRoutines (1)", "StubRoutines (1)"),
        ] {
            assert_eq!(symbol(raw.as_bytes()).name, name);
        }
    }
}
