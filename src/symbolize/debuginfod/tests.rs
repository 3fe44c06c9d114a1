use std::io::{BufRead, BufReader};
use std::net::TcpListener;
use std::thread;

use super::*;
use crate::symbolize::tests::Workshop;

/// Answers one request on loopback, and then waits for the client to hang up.
fn serve(status: u16, body: &[u8], missing_bytes: usize) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://me:secret@{}/", listener.local_addr().unwrap());
    let length = body.len() + missing_bytes;
    let head =
        format!("HTTP/1.1 {status} X\r\nContent-Length: {length}\r\nConnection: close\r\n\r\n");
    let response = [head.as_bytes(), body].concat();
    thread::spawn(move || {
        let (mut stream, _) = listener.accept().unwrap();
        let lines = BufReader::new(&stream).lines().map_while(Result::ok);
        lines.take_while(|line| !line.is_empty()).for_each(drop);
        let _ = stream.write_all(&response);
        let _ = stream.read(&mut [0]);
    });
    url
}

/// A client that no proxy in the environment can lead away from loopback.
fn client(urls: &[String], silence: Duration) -> Debuginfod {
    Debuginfod {
        agent: ureq::Agent::config_builder()
            .proxy(None)
            .build()
            .new_agent(),
        ..Debuginfod::new(&urls.join(" "), silence, Duration::MAX)
    }
}

const BUILD: &str = "cc -g -Wl,--build-id=0xab12 $SRC/inlined.c -o right
    cc -g -Wl,--build-id=0xcd34 $SRC/inlined.c -o wrong";

#[test]
fn servers_are_asked_in_turn_until_one_has_the_right_file() {
    let workshop = Workshop::with(BUILD);
    let [right, wrong] = ["right", "wrong"].map(|name| fs::read(workshop.path(name)).unwrap());
    let urls = [
        serve(404, b"", 0),
        serve(200, &wrong, 0),
        serve(200, &right, 0),
    ];
    let (cache, mut warnings, mut received) = (workshop.path("cache"), Vec::new(), 0);
    let mut client = client(&urls, Duration::from_secs(60));
    let path = client.fetch(
        &[0xab, 0x12],
        Some(&cache),
        &mut |n| received = n,
        &mut warnings,
    );
    assert_eq!(path, Some(cache.join("ab12/debuginfo")));
    assert_eq!(fs::read(path.unwrap()).unwrap(), right);
    assert_eq!(fs::read_dir(cache.join("ab12")).unwrap().count(), 1);
    assert_eq!(received, right.len() as u64);
    let is_expected = |only: &str| only.contains("the wrong file") && !only.contains("secret");
    assert!(
        matches!(&warnings[..], [only] if is_expected(only)),
        "{warnings:?}"
    );
}

#[test]
fn a_server_that_stalls_is_given_up_once_and_leaves_no_file() {
    let cache = tempfile::tempdir().unwrap();
    let mut client = client(&[serve(200, b"half", 4)], Duration::from_millis(200));
    let mut warnings = Vec::new();
    for id in [1, 2] {
        assert_eq!(
            client.fetch(&[id], Some(cache.path()), &mut |_| {}, &mut warnings),
            None
        );
    }
    assert!(
        matches!(&warnings[..], [only] if only.contains("gave up")),
        "{warnings:?}"
    );
    let left = fs::read_dir(cache.path().join("01")).map_or(0, Iterator::count);
    assert_eq!(left, 0);
}

#[test]
fn a_missing_list_of_servers_is_reported_once() {
    let (mut client, mut warnings) = (client(&[], Duration::MAX), Vec::new());
    for id in [1, 2] {
        assert_eq!(client.fetch(&[id], None, &mut |_| {}, &mut warnings), None);
    }
    assert!(matches!(&warnings[..], [only] if only.contains("set DEBUGINFOD_URLS")));
}
