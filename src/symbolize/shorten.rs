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
    cut(short)
}

/// Shortens a Go name as Go's own tracebacks do: `main.Map[go.shape.int]` is `main.Map[...]`.
pub fn shorten_go(name: &str) -> String {
    cut(match (name.find('['), name.rfind(']')) {
        (Some(open), Some(close)) if open < close && !name.starts_with("type") => {
            format!("{}[...{}", &name[..open], &name[close..])
        }
        _ => name.to_owned(),
    })
}

fn cut(mut name: String) -> String {
    if name.len() > LONGEST {
        name.truncate(name.floor_char_boundary(LONGEST));
        name.push_str("...");
    }
    name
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_brackets_around_arguments_collapse() {
        for (name, short) in [
            ("a<b<c> >::operator<< <d>", "a<...>::operator<< <...>"),
            ("a<b>::operator->", "a<...>::operator->"),
            ("a<b>::operator<=>", "a<...>::operator<=>"),
            (
                "<a<fn() -> b> as c<d>>::e::<f>",
                "<a<...> as c<...>>::e::<...>",
            ),
            ("a::<impl b for c<d>>::e", "a::<impl b for c<...>>::e"),
        ] {
            assert_eq!(arguments_up_to(name, 0), short);
        }
    }

    #[test]
    fn go_s_shapes_collapse() {
        let name = "main.(*Set[go.shape.[]int]).Add";
        assert_eq!(shorten_go(name), "main.(*Set[...]).Add");
    }
}
