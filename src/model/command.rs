//! Command lines: bounded and masked for the capture, and shortened for a frame.

use std::sync::LazyLock;

use regex::Regex;

use super::text::printable_bytes;
use super::words::shortened;

/// Of a command line, no more is read or kept.
pub const MOST_BYTES: usize = 4096;
const LABEL_WIDTH: usize = 60;
const MASK: &str = "***";

/// A name that says that its value is secret.
const SECRET_NAME: &str = r"[\w.-]*(?:pass(?:word|wd|phrase)|secret|token|credentials?|(?:api|access|private|auth|license)[_-]?key)[\w.-]*|(?:[\w.-]*[_.-]|require|master)?(?:pass|pwd|auth|authorization|cookie)";
/// Options whose values say little about what a compiler or a runtime is working on.
const DULL_OPTIONS: &str = "-o -I -L -D -U -A -W -C -Z -x -cp -classpath -MD -MMD -MF -MT -MQ \
    -isystem -iquote -iprefix -idirafter -imultiarch -include -dumpbase -dumpdir -dumpbase-ext \
    -plugin --param --cfg --check-cfg --cap-lints --extern --out-dir --crate-type --target";

struct Patterns {
    /// A whole argument after which comes a secret.
    option: Regex,
    /// The start of an argument whose rest is a secret.
    assignment: Regex,
    /// Within an argument, such as a URL or a script. The first group stays.
    inner: Regex,
}

static PATTERNS: LazyLock<Option<Patterns>> = LazyLock::new(|| {
    let compile = |pattern: String| Regex::new(&format!("(?i-u){pattern}")).ok();
    let value = r#"(?:'(?u:[^'])*'?|"(?u:[^"])*"?|(?u:[^ &;'"])+)"#;
    let inner = [
        format!(r"(\b(?:{SECRET_NAME})['\x22]?(?:=|: ?)(?:bearer |basic |token )?){value}"),
        format!(r"((?:^| )--?(?:{SECRET_NAME}) +){value}"),
        r"([\w.%+-]:)(?u:[^ /:'\x22])+(@)".to_owned(),
        r"(://:)(?u:[^ /'\x22])+(@)".to_owned(),
        r"((?:^| )(?:-u|--user)[ =]?[\w.@-]+:)(?u:[^ ])+".to_owned(),
    ];
    Some(Patterns {
        option: compile(format!("^--?(?:{SECRET_NAME})$"))?,
        assignment: compile(format!("^(?:{SECRET_NAME})="))?,
        inner: compile(inner.join("|"))?,
    })
});

/// The words of a command line as they may be kept: printable, bounded, and without the obvious
/// secrets.
pub fn masked<'a>(words: impl IntoIterator<Item = &'a [u8]>) -> Vec<String> {
    let (mut kept, mut room) = (Vec::<String>::new(), MOST_BYTES);
    let mut before = String::new();
    for word in words {
        let Some(patterns) = PATTERNS.as_ref().filter(|_| room > 0) else {
            break;
        };
        let word = printable_bytes(&word[..word.len().min(room)]);
        room = room.saturating_sub(word.len() + 1);
        let program = kept.first().map_or("", |first| base_name(first));
        kept.push(patterns.mask(program, &before, &word));
        before = word;
    }
    kept
}

impl Patterns {
    fn mask(&self, program: &str, before: &str, word: &str) -> String {
        let is_mysql = program.starts_with("mysql") || program.starts_with("mariadb");
        let follows_secret_option = match (program, before) {
            ("redis-cli" | "redis-benchmark" | "valkey-cli", "-a") | ("sshpass", "-p") => true,
            _ => self.option.is_match(before) && !word.starts_with("--"),
        };
        if follows_secret_option {
            return MASK.to_owned();
        }
        let shown = match (self.assignment.find(word), word.find(':')) {
            (Some(name), _) => name.end(),
            (_, Some(colon)) if matches!(before, "-u" | "--user") && program == "curl" => colon + 1,
            _ if is_mysql && word.starts_with("-p") && word.len() > 2 => 2,
            _ => {
                let replacement = format!("${{1}}${{2}}${{3}}${{5}}${{7}}{MASK}${{4}}${{6}}");
                return self.inner.replace_all(word, replacement).into_owned();
            }
        };
        format!("{}{MASK}", &word[..shown])
    }
}

/// What tells a process from others of its name, short enough for a frame.
pub fn label(words: &[String]) -> String {
    let is_plain = |word: &str| !word.contains([' ', '=', ':']);
    let short = |word| match is_plain(word) {
        true => base_name(word),
        false => word,
    };
    let all = Vec::from_iter(words.iter().map(|word| short(word)));
    let whole = all.join(" ");
    if whole.chars().count() <= LABEL_WIDTH {
        return whole;
    }
    let mut telling = indexmap::IndexSet::from([all[0]]);
    for (before, word) in words.iter().zip(&all[1..]) {
        let is_dull = DULL_OPTIONS.split(' ').any(|option| option == before)
            || word.starts_with('-')
            || word.contains('=') && !word.contains(' ');
        telling.extend((!is_dull).then_some(*word));
    }
    shortened(&Vec::from_iter(telling).join(" "), LABEL_WIDTH).into_owned()
}

fn base_name(path: &str) -> &str {
    let mut parts = path.rsplit('/');
    parts.find(|part| !part.is_empty()).unwrap_or(path)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::for_all;

    fn kept(line: &str) -> String {
        masked(line.split('|').map(str::as_bytes)).join("|")
    }

    #[test]
    fn obvious_secrets_are_masked() {
        for (line, expected) in [
            ("app|--password=a b|x", "app|--password=***|x"),
            ("app|--db-password|a b|x", "app|--db-password|***|x"),
            ("java|-Dapi.token=abc|Main", "java|-Dapi.token=***|Main"),
            (
                "env|AWS_SECRET_ACCESS_KEY=abc",
                "env|AWS_SECRET_ACCESS_KEY=***",
            ),
            (
                "psql|postgres://me:a%40b@db/shop",
                "psql|postgres://me:***@db/shop",
            ),
            (
                "psql|postgres://me:a@b@db/shop",
                "psql|postgres://me:***@db/shop",
            ),
            ("app|me:abc@db", "app|me:***@db"),
            ("app|redis://:abc@db", "app|redis://:***@db"),
            (
                "psql|host=db password=abc user=me",
                "psql|host=db password=*** user=me",
            ),
            ("curl|-u|me:abc|x", "curl|-u|me:***|x"),
            (
                "curl|-H|Authorization: Bearer abc",
                "curl|-H|Authorization: Bearer ***",
            ),
            (
                "curl|http://x/?api_key=abc&q=1",
                "curl|http://x/?api_key=***&q=1",
            ),
            (
                "curl|-d|{\"password\": \"a b\"}",
                "curl|-d|{\"password\": ***}",
            ),
            ("sh|-c|app --token 'a b'; ls", "sh|-c|app --token ***; ls"),
            ("sh|-c|PGPASSWORD=abc psql", "sh|-c|PGPASSWORD=***"),
            ("/bin/mysql|-pabc|shop", "/bin/mysql|-p***|shop"),
            ("redis-cli|-a|abc|ping", "redis-cli|-a|***|ping"),
            (
                "redis-server|--requirepass|abc",
                "redis-server|--requirepass|***",
            ),
        ] {
            assert_eq!(kept(line), expected);
        }
    }

    #[test]
    fn the_rest_stays() {
        for line in [
            "cc|-c|token.c|-o|passes/secret.o",
            "git|log|--author=me|me@host:path",
            "curl|http://host:80/@me",
            "app|--no-password|--verbose|compass=1",
            "postgres: app shop 127.0.0.1(5432) SELECT",
        ] {
            assert_eq!(kept(line), line);
        }
    }

    #[test]
    fn a_label_keeps_what_tells_processes_apart() {
        let label = |line: &str| label(&Vec::from_iter(line.split(' ').map(str::to_owned)));
        assert_eq!(label("./step core.c 1"), "step core.c 1");
        let cc = "/usr/lib/gcc/cc1plus -quiet -I include -imultiarch x86_64-linux-gnu -D_GNU_SOURCE \
            src/parser.cpp -dumpbase parser.cpp -mtune=generic -O2 -o /tmp/ccX.s";
        assert_eq!(label(cc), "cc1plus parser.cpp");
        let rustc = "rustc --crate-name regex --edition=2021 /a/regex-1/src/lib.rs \
            --error-format=json --crate-type lib -C opt-level=3 --cfg feature=std";
        assert_eq!(label(rustc), "rustc regex lib.rs");
    }

    #[test]
    fn any_bytes_give_bounded_printable_words() {
        let word = prop::collection::vec(any::<u8>(), 0..2000);
        for_all(prop::collection::vec(word, 1..8), |words| {
            let kept = masked(words.iter().map(Vec::as_slice));
            assert!(kept.concat().len() <= 6 * MOST_BYTES);
            assert!(!kept.concat().contains(char::is_control));
            assert!(label(&kept).chars().count() <= LABEL_WIDTH);
        });
    }
}
