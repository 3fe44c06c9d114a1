//! The source keeps to the layout that docs/architecture.md describes.

use std::fs;
use std::path::{Path, PathBuf};

/// A part may import only those before it.
const CRATE: &str = "model arch sys http binary unwind runtime engine record capture import symbolize \
    waits profile analysis export push session api cli";
const ENGINE: &str = "calls settings channel activity blocked memory peers targets backend attach \
    examine peer_search tick ptrace perf driver";
/// arm64 strips pointers with an instruction, and `unsafe` lives in `sys`.
const EXCEPTIONS: [(&str, &str); 1] = [("arch", "sys")];

fn sources(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries
            .flat_map(|it| sources(&it.unwrap().path()))
            .collect(),
        Err(_) => vec![path.to_owned()],
    }
}

/// Each import in `folder`, outside tests, of a part that comes later than its own.
fn backward_imports(folder: &str, prefix: &str, order: &str) -> Vec<String> {
    let (root, order) = (
        Path::new(env!("CARGO_MANIFEST_DIR")).join(folder),
        Vec::from_iter(order.split(' ')),
    );
    let mut found = Vec::new();
    for path in sources(&root) {
        let name = path.strip_prefix(&root).unwrap().to_str().unwrap();
        let part = name.split(['/', '.']).next().unwrap();
        if ["lib", "main", "mod"].contains(&part) || name.contains("test") || name.contains("fuzz")
        {
            continue;
        }
        let place = order.iter().position(|&it| it == part).expect(part);
        let text = fs::read_to_string(&path).unwrap();
        let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
        let sibling = if name.contains('/') {
            prefix
        } else {
            "super::"
        };
        let imports = [prefix, sibling]
            .into_iter()
            .flat_map(|it| code.split(it).skip(1));
        // What follows is one name, or a list of paths in braces.
        let paths = imports.flat_map(|rest| match rest.strip_prefix('{') {
            Some(list) => list.split(';').next().unwrap().split(',').collect(),
            None => vec![rest],
        });
        for imported in paths.filter_map(|it| {
            it.trim_start()
                .split(|c: char| !c.is_alphabetic() && c != '_')
                .next()
        }) {
            if order[place + 1..].contains(&imported) && !EXCEPTIONS.contains(&(part, imported)) {
                found.push(format!("{name} imports {imported}"));
            }
        }
    }
    found
}

#[test]
fn no_part_imports_a_later_one() {
    assert_eq!(backward_imports("src", "crate::", CRATE), [""; 0]);
    assert_eq!(
        backward_imports("src/engine", "crate::engine::", ENGINE),
        [""; 0]
    );
}

#[test]
fn a_wrong_order_would_be_noticed() {
    let swapped = CRATE.replace("engine record capture", "record engine capture");
    assert_eq!(
        backward_imports("src", "crate::", &swapped),
        [""; 0],
        "the two know nothing of each other"
    );
    let swapped = CRATE.replace("profile analysis", "analysis profile");
    assert!(
        backward_imports("src", "crate::", &swapped)
            .contains(&"analysis/summary.rs imports profile".to_owned())
    );
}
