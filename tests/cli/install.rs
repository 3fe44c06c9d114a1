//! What a packager installs beside the binary.

use crate::lab::Lab;

const COMMANDS: [&str; 8] = [
    "run",
    "attach",
    "report",
    "diff",
    "dump",
    "top",
    "doctor",
    "completions",
];

#[test]
fn bash_completes_commands_and_options() {
    let lab = Lab::new();
    lab.write("script", lab.sampler("completions bash").ok().stdout);
    let complete = |words: &str| {
        let script = format!(
            r#"source ./script; COMP_WORDS=(sampler {words}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
            _sampler sampler "${{COMP_WORDS[-1]}}" "${{COMP_WORDS[-2]}}"; echo "${{COMPREPLY[@]}}""#
        );
        lab.run(&["bash", "-c", &script]).ok().stdout
    };
    assert_eq!(complete("att"), "attach\n");
    assert_eq!(complete("run --guard"), "--guard-calls\n");
    assert_eq!(complete("report --mode b"), "blocked\n");
}

#[test]
fn other_shells_get_every_command() {
    for shell in ["zsh", "fish"] {
        let done = Lab::new().sampler(&format!("completions {shell}")).ok();
        assert!(
            COMMANDS.iter().all(|it| done.stdout.contains(it)),
            "{shell}"
        );
    }
}

#[test]
fn the_manual_page_has_every_option() {
    let lab = Lab::new();
    let page = lab.sampler("man").ok().stdout.replace("\\-", "-");
    for command in COMMANDS {
        let heading = format!(".SH \"SAMPLER {}\"", command.to_uppercase());
        let (_, rest) = page.split_once(&heading).expect(command);
        let section = rest.split("\n.SH ").next().unwrap();
        let help = lab.sampler(&format!("{command} -h")).ok().stdout;
        let words = help.split([' ', ',', '\n']);
        for option in words.filter(|word| word.starts_with("--") && word.len() > 2) {
            assert!(section.contains(option), "{command} {option}");
        }
    }
}
