//! Fetches debug files into the cache that every debuginfod client shares.

use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs};

use rustc_hash::FxHashSet;

use crate::binary::Binary;
use crate::http;
use crate::model::text::{hex, printable, printable_bytes};

const SILENCE_SECONDS: u64 = 30;
const DOWNLOAD_SECONDS: u64 = 600;
const LARGEST_DOWNLOAD: u64 = 8 << 30;

/// The servers that are still worth asking.
pub struct Debuginfod {
    servers: Vec<String>,
    /// Why nothing can be fetched, until it has been said.
    obstacle: Option<&'static str>,
    asked: FxHashSet<Vec<u8>>,
    agent: ureq::Agent,
    silence: Duration,
}

enum Failure {
    NotThere,
    /// The server answered, but not with the file.
    Refused(String),
    Unreachable(String),
    Cache(io::Error),
}

/// Where elfutils keeps downloads.
pub fn cache_folder() -> Option<PathBuf> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty());
    let under = |name, rest: &str| Some(PathBuf::from(variable(name)?).join(rest));
    (variable("DEBUGINFOD_CACHE_PATH").map(PathBuf::from))
        .or_else(|| under("HOME", ".debuginfod_client_cache").filter(|old| old.is_dir()))
        .or_else(|| under("XDG_CACHE_HOME", "debuginfod_client"))
        .or_else(|| under("HOME", ".cache/debuginfod_client"))
}

impl Debuginfod {
    pub fn from_environment() -> Self {
        let seconds = |name, default| {
            let given = env::var(name)
                .ok()
                .and_then(|text| text.parse::<u32>().ok());
            Duration::from_secs(given.filter(|&given| given > 0).map_or(default, u64::from))
        };
        Self::new(
            &env::var("DEBUGINFOD_URLS").unwrap_or_default(),
            seconds("DEBUGINFOD_TIMEOUT", SILENCE_SECONDS),
            seconds("DEBUGINFOD_MAXTIME", DOWNLOAD_SECONDS),
        )
    }

    fn new(urls: &str, silence: Duration, longest: Duration) -> Self {
        // Words such as `ima:enforcing` stand among the URLs.
        let urls = urls
            .split_whitespace()
            .filter(|url| !url.starts_with("ima:"));
        let servers: Vec<_> = urls
            .map(|url| match url.trim_end_matches('/') {
                url if url.contains("://") => url.to_owned(),
                host => format!("http://{host}"),
            })
            .collect();
        let unset = "--debuginfod has no server to ask; set DEBUGINFOD_URLS";
        Self {
            obstacle: servers.is_empty().then_some(unset),
            servers,
            asked: FxHashSet::default(),
            agent: http::agent(longest),
            silence,
        }
    }

    /// The path of the downloaded file. `progress` hears how many bytes have come.
    pub fn fetch(
        &mut self,
        build_id: &[u8],
        cache: Option<&Path>,
        progress: &mut dyn FnMut(u64),
        warnings: &mut Vec<String>,
    ) -> Option<PathBuf> {
        if cache.is_none() && !self.servers.is_empty() {
            self.servers.clear();
            self.obstacle = Some("--debuginfod has no cache folder; set DEBUGINFOD_CACHE_PATH");
        }
        warnings.extend(self.obstacle.take().map(String::from));
        if build_id.is_empty() || !self.asked.insert(build_id.to_vec()) {
            return None;
        }
        let (cache, id) = (cache?, hex(build_id));
        for server in self.servers.clone() {
            let shown = without_credentials(&server);
            match self.download(&server, build_id, cache, progress) {
                Ok(path) => return Some(path),
                Err(Failure::NotThere) => {}
                Err(Failure::Refused(why)) => warnings.push(format!(
                    "debuginfod server {shown} {why} for build id {id}; check DEBUGINFOD_URLS"
                )),
                Err(Failure::Unreachable(why)) => {
                    self.servers.retain(|other| *other != server);
                    warnings.push(format!(
                        "gave up on debuginfod server {shown}: {}; check DEBUGINFOD_URLS, or \
                         raise DEBUGINFOD_TIMEOUT",
                        printable(&why)
                    ));
                }
                Err(Failure::Cache(error)) => {
                    self.servers.clear();
                    warnings.push(format!(
                        "cannot save debug files in {}: {error}; set DEBUGINFOD_CACHE_PATH",
                        printable_bytes(cache.as_os_str().as_encoded_bytes())
                    ));
                    break;
                }
            }
        }
        None
    }

    /// The file gets its name only once it is whole and checked.
    fn download(
        &self,
        server: &str,
        build_id: &[u8],
        cache: &Path,
        progress: &mut dyn FnMut(u64),
    ) -> Result<PathBuf, Failure> {
        progress(0);
        let body = self.request(&format!("{server}/buildid/{}/debuginfo", hex(build_id)))?;
        let folder = cache.join(hex(build_id));
        fs::create_dir_all(&folder).map_err(Failure::Cache)?;
        let mut file = tempfile::NamedTempFile::new_in(&folder).map_err(Failure::Cache)?;
        save(body, &mut file, progress)?;
        let binary = file.reopen().and_then(Binary::open);
        if !binary.is_ok_and(|binary| binary.build_id == build_id) {
            return Err(Failure::Refused("sent the wrong file".into()));
        }
        let path = folder.join("debuginfo");
        let persisted = file.persist(&path);
        persisted.map_err(|failed| Failure::Cache(failed.error))?;
        Ok(path)
    }

    fn request(&self, url: &str) -> Result<impl Read + use<>, Failure> {
        let silence = Some(self.silence);
        let request = self.agent.get(url).config();
        let request = request.timeout_resolve(silence).timeout_connect(silence);
        match request.timeout_per_read(silence).build().call() {
            Ok(response) => Ok(response.into_body().into_reader()),
            Err(ureq::Error::StatusCode(404)) => Err(Failure::NotThere),
            Err(ureq::Error::StatusCode(code)) => Err(Failure::Refused(format!("answered {code}"))),
            Err(error) => Err(Failure::Unreachable(error.to_string())),
        }
    }
}

fn save(
    mut body: impl Read,
    file: &mut impl Write,
    progress: &mut dyn FnMut(u64),
) -> Result<(), Failure> {
    const PIECE: u64 = 256 << 10;
    let (mut piece, mut total) = (Vec::new(), 0);
    while total <= LARGEST_DOWNLOAD {
        piece.clear();
        match body.by_ref().take(PIECE).read_to_end(&mut piece) {
            Ok(0) => return Ok(()),
            Ok(read) => total += read as u64,
            Err(error) => return Err(Failure::Unreachable(error.to_string())),
        }
        file.write_all(&piece).map_err(Failure::Cache)?;
        progress(total);
    }
    Err(Failure::Refused("sent more than 8 GiB".into()))
}

fn without_credentials(url: &str) -> String {
    let host = url.rsplit_once('@').map_or(url, |(_, host)| host);
    printable(host).into_owned()
}

#[cfg(test)]
mod tests;
