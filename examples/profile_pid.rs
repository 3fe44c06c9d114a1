//! Profiles a process for two seconds, and prints where its time went.

use std::time::Duration;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let pid = std::env::args().nth(1).ok_or("give a pid")?.parse()?;
    let sampler = sampler::Sampler::new().max_depth(200);
    let capture = sampler.attach(pid, Duration::from_secs(2))?;
    for warning in capture.warnings() {
        eprintln!("warning: {warning}");
    }
    Ok(capture.write("text", &mut std::io::stdout())?)
}
