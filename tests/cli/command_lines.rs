//! What a recording keeps of each process's arguments and title.

use crate::lab::Lab;

#[test]
fn secrets_stay_out_of_the_capture() {
    let lab = Lab::new();
    let run = |options: &str| {
        let command = "sh -c 'sleep 0.3; :' plain --password=hunter2 db://me:hunter2@host";
        lab.shell(&format!(
            "$SAMPLER run -o out.sampler {options} -- {command}"
        ))
        .ok();
        let report = "report out.sampler --group-by command -o p.txt -o p.folded -o p.trace.json";
        lab.sampler(report).ok();
        ["p.txt", "p.folded", "p.trace.json"]
            .map(|name| lab.read(name))
            .concat()
    };
    let masked = run("");
    assert!(
        masked.contains("plain --password=***") && !masked.contains("hunter2"),
        "{masked}"
    );
    let bare = run("--no-arguments");
    assert!(
        !bare.contains("plain") && !bare.contains("sleep 0.3") && bare.contains("sh;sleep;"),
        "{bare}"
    );
}

#[test]
fn a_changed_title_is_recorded() {
    let lab = Lab::new();
    // A first change can be noticed half a second late.
    lab.write(
        "title.c",
        "#include <string.h>\n#include <unistd.h>\nint main(int n, char **words) {
        usleep(400000); strcpy(words[0], \"db: SELECT\"); usleep(1000000); }",
    );
    lab.run(&["cc", "title.c", "-o", "a_server"]).ok();
    let (stacks, _) = lab.record("--group-by command", "./a_server");
    assert!(
        stacks.count(&["a_server"]) > 20 && stacks.count(&["db: SELECT"]) > 20,
        "{stacks:?}"
    );
}
