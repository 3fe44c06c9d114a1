//! Ruby's own frames, on real versions of it.

use std::path::Path;

use crate::lab::{Lab, versions_of, wait_until, workload};

const DEBIAN: &str = "/usr/bin/ruby";
const CHAIN: [&str; 4] = [
    "a (churn.rb)",
    "b (churn.rb)",
    "block in b (churn.rb)",
    "c (churn.rb)",
];

fn rubies() -> Vec<String> {
    [vec![DEBIAN.to_owned()], versions_of("ruby")].concat()
}

#[test]
#[ignore = "needs each version of Ruby"]
fn freeing_compacting_and_forking_never_give_a_wrong_stack_with_yjit_or_without() {
    let newest = rubies().pop().unwrap();
    let plain = rubies().into_iter().map(|it| (it, ""));
    for (ruby, option) in
        plain.chain([DEBIAN.to_owned(), newest].map(|it| (it, "--yjit --yjit-call-threshold=2")))
    {
        let command = format!("{ruby} {option} {}", workload("ruby/churn.rb"));
        let (stacks, _) = Lab::new().record("-r 1000", &command);
        assert!(
            stacks.generations() > 110,
            "{command}: {}",
            stacks.generations()
        );
        let wrong = stacks.out_of_order(&CHAIN);
        assert!(wrong.is_empty(), "{command}: {wrong:?}");
        let spinning = stacks.count(&["spin (churn.rb)"]);
        let whole = stacks.count(&["ruby_run_node", CHAIN[0], CHAIN[2], "spin (churn.rb)"]);
        assert!(
            whole * 100 >= spinning * 98,
            "{command}: {whole} of {spinning}"
        );
    }
}

#[test]
#[ignore = "needs each version of Ruby"]
fn a_wait_for_the_gvl_leads_to_its_holder() {
    for ruby in rubies() {
        let lab = Lab::new();
        let (stacks, done) = lab.record("", &format!("{ruby} {}", workload("ruby/gvl.rb")));
        assert!(
            stacks.count(&["respond (gvl.rb)", "[blocked: GVL]"]) > 30,
            "{ruby} {stacks:?}"
        );
        let idle = stacks.count(&["idle (gvl.rb)", "Kernel.sleep"]);
        assert!(
            stacks.count(&["idle (gvl.rb)", "[blocked: GVL]"]) * 2 < idle,
            "{ruby} {stacks:?}"
        );
        let link = [
            "respond (gvl.rb)",
            "[lock GVL held by report-builder]",
            "crunch (gvl.rb)",
        ];
        assert!(lab.view("--blame").count(&link) > 30, "{ruby}");
        done.says("for the GVL");
    }
}

#[test]
#[ignore = "needs each version of Ruby"]
fn a_stripped_library_has_every_thread_and_fiber_in_its_place() {
    for ruby in versions_of("ruby") {
        let lab = Lab::new();
        let library = Path::new(&ruby).with_file_name("../lib/libruby.so");
        // Ruby looks for its own library beside this file.
        lab.shell(&format!(
            "mkdir lib && strip -o lib/stripped.so {0} && ln -s $(dirname {0})/ruby lib",
            library.display()
        ))
        .ok();
        let mut target = lab.start_ready(&[
            "env",
            "LD_PRELOAD=./lib/stripped.so",
            &ruby,
            &workload("ruby/parked.rb"),
        ]);
        wait_until("all wait", || {
            lab.dump(&target, "").matches("Kernel.sleep").count() == 3
        });
        let stacks = lab.attach(&target, "-d 0.3");
        let order = [
            "start_thread",
            "Shop::Cart.total (parked.rb)",
            "rb_ary_each",
            "block in Shop::Cart.total (parked.rb)",
            "rb_ensure",
        ];
        assert!(stacks.count(&order) > 0, "{ruby} {stacks:?}");
        let text = lab.read("out.folded");
        assert!(
            text.contains("stripped.so+0x") && !text.contains("[unwind error"),
            "{ruby} {text}"
        );
        target.assert_untouched();
    }
}

#[test]
#[ignore = "needs each version of Ruby"]
fn a_ractor_and_a_thread_that_follows_another_have_their_own_frames() {
    let script = "def inside = (stop = Time.now + 0.5; sleep(0) while Time.now < stop)\ndef first = sleep(0.2)\ndef second = sleep(0.2)\n\
        ractor = Ractor.new { inside }\nThread.new { first }.join\nsleep 0.02\nThread.new { second }.join\nractor.take";
    for ruby in rubies() {
        let lab = Lab::new();
        lab.write("turns.rb", script);
        let (stacks, _) = lab.record("", &format!("{ruby} turns.rb"));
        for name in ["inside", "first", "second"] {
            assert!(
                stacks.count(&[&format!("{name} (turns.rb)")]) > 0,
                "{ruby} {stacks:?}"
            );
        }
    }
}

#[test]
#[ignore = "needs each version of Ruby"]
fn the_waiters_for_a_mutex_make_one_finding() {
    let lab = Lab::new();
    lab.write(
        "save.rb",
        "LOCK = Mutex.new
        def save = LOCK.synchronize { sleep 0.5 }
        4.times.map { Thread.new { save } }.each(&:join)",
    );
    for ruby in rubies() {
        let (_, done) = lab.record("", &format!("{ruby} save.rb"));
        done.says(" threads wait ")
            .says("in save (save.rb) for a lock");
    }
}
