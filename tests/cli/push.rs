//! `--push`, against a stand-in for Pyroscope on loopback.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::mpsc::{Receiver, channel};

use base64::prelude::{BASE64_STANDARD, Engine};
use flate2::read::GzDecoder;
use serde_json::{Value, json};

use crate::capture::{reported, with_fixture};
use crate::continuous::{series, start_crowd};
use crate::lab::{Done, Lab, wait_until};

struct Request {
    /// The request line and the headers, with their names in lower case.
    head: String,
    body: Value,
}

impl Request {
    fn pprof(&self) -> Vec<u8> {
        let text = self.body["series"][0]["samples"][0]["rawProfile"].as_str();
        BASE64_STANDARD.decode(text.unwrap()).unwrap()
    }
}

fn listen() -> (TcpListener, String) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    (listener, url)
}

/// Answers with these statuses, then with 200. Each answer quotes the request's headers.
fn stand_in(statuses: &'static [u16]) -> (String, Receiver<Request>) {
    let ((listener, url), (sender, requests)) = (listen(), channel());
    std::thread::spawn(move || {
        for status in statuses.iter().chain(std::iter::repeat(&200)) {
            let mut stream = BufReader::new(listener.accept().unwrap().0);
            let mut head = String::new();
            while stream.read_line(&mut head).unwrap() > 2 {}
            let length = head
                .lines()
                .find_map(|it| it.strip_prefix("content-length: "));
            let mut body = vec![0; length.unwrap().parse().unwrap()];
            stream.read_exact(&mut body).unwrap();
            let answer = format!("HTTP/1.1 {status} X\r\nconnection: close\r\n\r\n{head}");
            let body = serde_json::from_slice(&body).unwrap();
            sender.send(Request { head, body }).unwrap();
            stream.get_mut().write_all(answer.as_bytes()).unwrap();
        }
    });
    (url, requests)
}

/// The sampler with only these variables, so that the tester's proxy and credentials stay out.
fn line(variables: &str, arguments: &str) -> String {
    format!("exec env -i PATH=\"$PATH\" {variables} \"$SAMPLER\" {arguments}")
}

fn push(lab: &Lab, variables: &str, url: &str) -> Done {
    lab.shell(&line(
        variables,
        &format!("report v1.sampler --push {url} --label zone=eu"),
    ))
}

#[test]
fn a_capture_is_sent_with_labels_and_credentials() {
    let (lab, (url, requests)) = (with_fixture(), stand_in(&[]));
    let variables =
        "PYROSCOPE_BASIC_AUTH_USER=u PYROSCOPE_BASIC_AUTH_PASSWORD=p PYROSCOPE_TENANT_ID=team";
    push(&lab, variables, &url).ok().says("Pushed 1 profile");
    let request = requests.try_recv().unwrap();
    for part in [
        "POST /push.v1.PusherService/Push ",
        "authorization: Basic dTpw\r",
        "x-scope-orgid: team\r",
        "content-type: application/json",
    ] {
        assert!(request.head.contains(part), "{part}: {}", request.head);
    }
    let labels = [
        ("__name__", "wall"),
        ("service_name", "shop"),
        ("zone", "eu"),
    ];
    let labels = labels.map(|(name, value)| json!({"name": name, "value": value}));
    assert_eq!(request.body["series"][0]["labels"], json!(labels));
    assert_eq!(lab.files(), ["v1.sampler"]);
}

#[test]
fn no_argument_is_sent() {
    let (lab, (url, requests)) = (Lab::new(), stand_in(&[]));
    let options = format!("--push {url} --blame --group-by command -o out.folded");
    let arguments = format!("run {options} -- sh -c 'sleep 0.31415 | cat' private");
    lab.shell(&line("", &arguments)).ok();
    let (request, mut pprof) = (requests.try_recv().unwrap(), Vec::new());
    let packed = request.pprof();
    GzDecoder::new(&packed[..]).read_to_end(&mut pprof).unwrap();
    let sent = format!("{}{}", String::from_utf8_lossy(&pprof), request.body);
    assert!(lab.read("out.folded").contains("sleep 0.31415"));
    assert!(sent.contains("[pipe written by sleep]"), "{sent}");
    assert!(
        !sent.contains("31415") && !sent.contains("private"),
        "{sent}"
    );
}

#[test]
#[ignore = "needs go"]
fn pprof_reads_what_was_pushed() {
    let (lab, (url, requests)) = (with_fixture(), stand_in(&[]));
    push(&lab, "", &url).ok();
    lab.write("pushed", requests.try_recv().unwrap().pprof());
    for (options, total) in [
        ("", 3980),
        ("-sample_index=cpu", 410),
        ("-tagfocus=thread=worker", 1400),
    ] {
        let script =
            format!("go tool pprof -symbolize=none -top -unit=ms -nodefraction=0 {options} pushed");
        let table = lab.shell(&script).ok().stdout;
        assert!(
            table.contains(&format!("accounting for {total}ms")),
            "{table}"
        );
    }
}

#[test]
fn a_busy_server_is_tried_again_with_the_same_profile() {
    let (lab, (url, requests)) = (with_fixture(), stand_in(&[429, 503]));
    push(&lab, "", &url).ok();
    let bodies = Vec::from_iter(requests.try_iter().map(|it| it.body));
    assert!(bodies.len() == 3 && bodies[0] == bodies[2]);
}

#[test]
fn a_refusal_is_shown_once_and_no_credential_is_written_anywhere() {
    let (lab, (url, requests)) = (Lab::new(), stand_in(&[401]));
    let variables = "PYROSCOPE_AUTH_TOKEN=hush-token PYROSCOPE_TENANT_ID=hush-tenant";
    let arguments = format!("run --push {url} --stats stats.json -- sleep 0.2");
    let done = lab.shell(&line(variables, &arguments)).exits(1);
    let done = done.says("401").says("check PYROSCOPE").says("Bearer ***");
    assert_eq!(requests.try_iter().count(), 1);
    assert!(reported(&lab, "flamegraph.sampler").total() > 0);
    assert!(!done.stderr.contains("hush"), "{}", done.stderr);
    assert!(
        lab.files()
            .iter()
            .all(|name| !lab.read(name).contains("hush"))
    );
    let done = lab
        .sampler("run --push http://u:hush@127.0.0.1:1 -- true")
        .exits(2);
    assert!(!done.stderr.contains("hush"), "{}", done.stderr);
}

#[test]
fn each_interval_is_pushed() {
    let (lab, (url, requests)) = (Lab::new(), stand_in(&[]));
    let target = start_crowd(&lab);
    let options = "-d 1 --every 250ms -o p.folded --label service_name=api";
    lab.shell(&line(
        "",
        &format!("attach -p {} {options} --push {url}", target.pid()),
    ))
    .ok();
    let requests = Vec::from_iter(requests.try_iter());
    assert_eq!(requests.len(), series(&lab, ".sampler").len());
    for request in requests {
        assert_eq!(request.body["series"][0]["labels"][1]["value"], "api");
        let mut pprof = Vec::new();
        flate2::read::GzDecoder::new(&request.pprof()[..])
            .read_to_end(&mut pprof)
            .unwrap();
        assert!(String::from_utf8_lossy(&pprof).contains("parked"));
    }
}

#[test]
fn a_server_that_never_answers_delays_no_interval() {
    let (lab, (_listener, url)) = (Lab::new(), listen());
    let target = start_crowd(&lab);
    let arguments = format!(
        "attach -p {} --every 100ms -o p.folded --push {url}",
        target.pid()
    );
    let _sampler = lab.start(&["sh", "-c", &line("", &arguments)]);
    // Waiting for the first profile's five time-outs would have kept the queue empty.
    wait_until("the queue overflows", || {
        lab.read("stderr").contains("has not kept up")
    });
    assert!(!lab.read("stderr").contains("cannot reach"));
    let written = series(&lab, ".folded");
    assert!(written.len() >= 9, "{written:?}");
    assert!(
        written[1..]
            .iter()
            .all(|name| lab.stacks(name).count(&["parked"]) >= 30)
    );
}

#[test]
fn a_server_that_hangs_up_is_given_up_on() {
    let (lab, (listener, url)) = (with_fixture(), listen());
    let server = std::thread::spawn(move || listener.incoming().take(5).count());
    push(&lab, "", &url)
        .exits(1)
        .says("cannot reach")
        .says("1 of 1 profiles");
    assert!(server.is_finished());
}
