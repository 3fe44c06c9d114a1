//! Cuts the type arguments of a long name down to what can be read.

/// Type arguments give way, innermost first, until a name is this short.
const COMFORTABLE: usize = 80;
const LONGEST: usize = 300;
const DEEPEST_KEPT: usize = 3;

/// Shortens a demangled name.
pub fn shorten(name: &str) -> String {
    let mut short = name.to_owned();
    for depth in (0..=DEEPEST_KEPT).rev() {
        if short.len() > COMFORTABLE {
            short = arguments_up_to(&short, depth);
        }
    }
    if short.len() > LONGEST {
        short.truncate(short.floor_char_boundary(LONGEST));
        short.push_str("...");
    }
    short
}

/// Replaces each argument list that is nested in `kept` others by `<...>`.
fn arguments_up_to(name: &str, kept: usize) -> String {
    let mut short = String::with_capacity(name.len());
    // For each open bracket, whether it holds arguments: Rust's `<T as Trait>` doesn't.
    let mut open = Vec::new();
    let mut depth = 0;
    for (at, character) in name.char_indices() {
        let was_shown = depth <= kept;
        let before = &name[..at];
        match character {
            '<' if !continues_operator(before, '<') => {
                let holds_arguments = begins_arguments(before, &name[at..]);
                open.push(holds_arguments);
                depth += usize::from(holds_arguments);
            }
            '>' if !before.ends_with('-') && !continues_operator(before, '>') => {
                depth -= usize::from(open.pop() == Some(true));
            }
            _ => {}
        }
        match (was_shown, depth <= kept) {
            (true, false) => short.push_str("<..."),
            (_, true) => short.push(character),
            (false, false) => {}
        }
    }
    short
}

fn begins_arguments(before: &str, rest: &str) -> bool {
    let follows_name = !before.is_empty() && !before.ends_with(['<', '(', '[', '&', ' ']);
    (follows_name || before.ends_with("< ")) && !rest.starts_with("<impl ")
}

/// Whether `bracket` belongs to the name of a C++ operator such as `operator<<`.
fn continues_operator(before: &str, bracket: char) -> bool {
    let doubled = before.strip_suffix(bracket).unwrap_or(before);
    doubled.ends_with("operator") || before.ends_with("operator<=")
}
