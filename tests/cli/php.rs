//! PHP's own frames, on real versions of it.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use crate::lab::{Lab, versions_of, wait_until, workload};

/// Sends one request by FastCGI, and returns the answer.
fn request(mut socket: UnixStream, number: u32) -> String {
    let query = format!("n={number}");
    let script = workload("php/request.php");
    let mut parameters = Vec::new();
    for (name, value) in [
        ("REQUEST_METHOD", "GET"),
        ("QUERY_STRING", &query),
        ("SCRIPT_FILENAME", &script),
    ] {
        parameters.push(name.len() as u8);
        parameters.extend((value.len() as u32 | 1 << 31).to_be_bytes());
        parameters.extend([name, value].concat().bytes());
    }
    let records: [(u8, &[u8]); 4] = [
        (1, &[0, 1, 0, 0, 0, 0, 0, 0]),
        (4, &parameters),
        (4, &[]),
        (5, &[]),
    ];
    for (kind, body) in records {
        let [high, low] = (body.len() as u16).to_be_bytes();
        socket
            .write_all(&[&[1, kind, 0, 1, high, low, 0, 0], body].concat())
            .unwrap();
    }
    let mut answer = Vec::new();
    socket.read_to_end(&mut answer).unwrap();
    String::from_utf8_lossy(&answer).into_owned()
}

#[test]
#[ignore = "needs PHP-FPM"]
fn a_name_never_outlives_its_request_with_opcache_or_without() {
    for cache in ["opcache.enable=0", "opcache.enable=1"] {
        let lab = Lab::new();
        let (socket, folder) = (lab.path("fpm.sock"), lab.path("."));
        let (place, folder) = (socket.display(), folder.display());
        lab.write("fpm.conf", format!(
            "[global]\nerror_log = {folder}/log\n[www]\nlisten = {place}\npm = static\npm.max_children = 2\nenv[MADE] = {folder}\n"
        ));
        for n in 100..300 {
            lab.write(&format!("made_{n}.php"), format!(
                "<?php function inner_{n}() {{ spin(); }} function outer_{n}() {{ inner_{n}(); }} outer_{n}();"
            ));
        }
        let mut sampler = lab.start(&[
            env!("CARGO_BIN_EXE_sampler"),
            "run",
            "-r",
            "1000",
            "-o",
            "out.folded",
            "--",
            "/usr/sbin/php-fpm8.2",
            "-F",
            "-R",
            "-y",
            "fpm.conf",
            "-g",
            &format!("{folder}/pid"),
            "-d",
            cache,
            "-d",
            "opcache.file_update_protection=0",
        ]);
        wait_until("it listens", || UnixStream::connect(&socket).is_ok());
        for n in 100..300 {
            let answer = request(UnixStream::connect(&socket).unwrap(), n);
            assert!(answer.contains("done"), "{answer}");
        }
        lab.run(&["sh", "-c", "kill $(cat pid)"]).ok();
        sampler.wait();
        let stacks = lab.stacks("out.folded");
        assert!(stacks.generations() > 100, "{cache}: {stacks:?}");
        let chain = [
            "{main} (request.php)",
            "a (request.php)",
            "b (request.php)",
            "array_map",
            "c (request.php)",
        ];
        assert!(
            stacks.out_of_order(&chain).is_empty(),
            "{cache}: {stacks:?}"
        );
        let whole = stacks.count(&[
            "php_execute_script",
            chain[2],
            "zend_call_function",
            chain[4],
            "spin (request.php)",
        ]);
        assert!(
            whole * 100 >= stacks.count(&["spin (request.php)"]) * 98,
            "{cache}: {stacks:?}"
        );
    }
}

#[test]
#[ignore = "needs each version of PHP"]
fn a_dump_has_a_fiber_and_its_generators_with_their_lines() {
    for php in [vec!["/usr/bin/php".to_owned()], versions_of("php")].concat() {
        let lab = Lab::new();
        let mut target = lab.start_ready(&[&php, &workload("php/parked.php")]);
        wait_until("it sleeps", || lab.dump(&target, "").contains("nanosleep"));
        let text = lab.dump(&target, "");
        for part in [
            "Shop\\second (parked.php)  at",
            "parked.php:11\n",
            "Fiber.start",
        ] {
            assert!(
                text.contains(part) && !text.contains("[unwind error"),
                "{php} {text}"
            );
        }
        target.assert_untouched();
    }
}

#[test]
fn a_build_that_cannot_be_read_keeps_its_native_frames_and_says_why() {
    for (facts, reason) in [
        (
            "char executor_globals[8]; const char *it = \"X-Powered-By: PHP/9.9.0\";",
            "runs PHP 9.9, so",
        ),
        (
            "const char *it = \"X-Powered-By: PHP/8.3.0\";",
            "a thread-safe build of PHP",
        ),
        (
            "const char ruby_version[] = \"9.9.0\"; void rb_iseq_eval(void) {}",
            "runs Ruby 9.9.0, so",
        ),
    ] {
        let lab = Lab::new();
        let evaluator = if facts.contains("PHP") {
            "execute_ex"
        } else {
            "vm_exec"
        };
        lab.write(
            "other.c",
            format!(
                "#include <unistd.h>\n{facts}\nvoid {evaluator}(void) {{ usleep(300000); }}\n\
            void zend_execute(void) {{ {evaluator}(); }}\nint main(void) {{ zend_execute(); }}"
            ),
        );
        lab.run(&["cc", "-rdynamic", "other.c", "-o", "other"]).ok();
        let (stacks, done) = lab.record("", "./other");
        done.says(reason);
        assert!(stacks.count(&["main", evaluator]) > 0, "{stacks:?}");
    }
}
