//! Where profiles go, with which credentials, and what the server's answers mean.

use std::io::Read;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use ureq::http::{HeaderValue, Response, Uri};

use crate::model::text::printable;

const PUSH_PATH: &str = "/push.v1.PusherService/Push";
const TIMEOUT: Duration = Duration::from_secs(10);
const LONGEST_ANSWER: u64 = 4096;

const TOKEN: &str = "PYROSCOPE_AUTH_TOKEN";
const USER: &str = "PYROSCOPE_BASIC_AUTH_USER";
const PASSWORD: &str = "PYROSCOPE_BASIC_AUTH_PASSWORD";
const TENANT: &str = "PYROSCOPE_TENANT_ID";

pub struct Server {
    agent: ureq::Agent,
    endpoint: String,
    headers: Vec<(&'static str, HeaderValue)>,
    /// Taken out of whatever the server says, since it may quote the request.
    secrets: Vec<String>,
}

#[derive(Debug)]
pub struct Failure {
    pub reason: String,
    /// The least wait before another try, if one may help.
    pub retry_after: Option<Duration>,
}

impl Server {
    pub fn new(url: &str, variable: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let variable = |name| variable(name).filter(|value| !value.is_empty());
        let [token, user, password, tenant] = [TOKEN, USER, PASSWORD, TENANT].map(variable);
        ensure!(
            user.is_some() == password.is_some(),
            "set both {USER} and {PASSWORD}, or neither"
        );
        ensure!(
            token.is_none() || user.is_none(),
            "set either {TOKEN} or {USER}, not both"
        );
        let pair = user.zip(password.as_ref());
        let basic =
            pair.map(|(user, password)| BASE64_STANDARD.encode(format!("{user}:{password}")));
        let mut headers = Vec::new();
        for (header, prefix, value, source) in [
            ("Authorization", "Bearer ", &token, TOKEN),
            ("Authorization", "Basic ", &basic, USER),
            ("X-Scope-OrgID", "", &tenant, TENANT),
        ] {
            let Some(value) = value else { continue };
            let value = HeaderValue::from_str(&format!("{prefix}{}", value.trim())).ok();
            let problem = || format!("{source} has a character that an HTTP header cannot hold");
            headers.push((header, value.with_context(problem)?));
        }
        let secrets = [basic, token, password, tenant].into_iter().flatten();
        let secrets = secrets.map(|secret| secret.trim().to_owned());
        Ok(Self {
            endpoint: endpoint(url)?,
            agent: crate::http::agent(TIMEOUT),
            headers,
            secrets: secrets.filter(|secret| !secret.is_empty()).collect(),
        })
    }

    pub fn post(&self, body: &[u8]) -> Result<(), Failure> {
        // A redirect would turn the POST into a GET, whose success would mean nothing.
        let config = self.agent.post(&self.endpoint).config();
        let request = config.http_status_as_error(false).max_redirects(0).build();
        let request =
            (self.headers.iter()).fold(request, |it, (name, value)| it.header(*name, value));
        match request.content_type("application/json").send(body) {
            Ok(response) if response.status().is_success() => Ok(()),
            Ok(response) => Err(self.refusal(response)),
            Err(error) => Err(Failure {
                reason: format!("cannot reach {}: {error}; check the URL", self.endpoint),
                retry_after: Some(Duration::ZERO),
            }),
        }
    }

    fn refusal(&self, response: Response<ureq::Body>) -> Failure {
        let status = response.status();
        let asked = response.headers().get("Retry-After");
        let seconds = asked.and_then(|value| value.to_str().ok()?.parse().ok());
        let remedy = match status.as_u16() {
            300..=399 => "; give the URL that it redirects to".to_owned(),
            401 | 403 => format!("; check {USER} and {PASSWORD}, or {TOKEN}, and {TENANT}"),
            404 | 405 => "; give the base URL of a Pyroscope server".to_owned(),
            _ => String::new(),
        };
        let mut answer = Vec::new();
        let reader = response.into_body().into_reader();
        // The status alone will do if the rest does not come.
        let _ = reader.take(LONGEST_ANSWER).read_to_end(&mut answer);
        let may_pass = status.is_server_error() || status.as_u16() == 429;
        Failure {
            reason: format!(
                "{} answered {status}{}{remedy}",
                self.endpoint,
                self.quote(&answer)
            ),
            retry_after: may_pass.then(|| Duration::from_secs(seconds.unwrap_or(0))),
        }
    }

    /// The message of a Connect error, or the start of any other answer.
    fn quote(&self, answer: &[u8]) -> String {
        let json: serde_json::Value = serde_json::from_slice(answer).unwrap_or_default();
        let whole = String::from_utf8_lossy(answer);
        let message = json["message"].as_str().unwrap_or(&whole).trim().to_owned();
        let message = (self.secrets.iter()).fold(message, |text, it| text.replace(it, "***"));
        let message: String = message.chars().take(400).collect();
        match message.is_empty() {
            true => message,
            false => format!(" ({})", printable(&message)),
        }
    }
}

/// No message quotes the URL, since a wrong one may hold a password.
fn endpoint(url: &str) -> Result<String> {
    const EXPECTED: &str = "--push needs a URL such as http://localhost:4040";
    let uri: Uri = url.parse().ok().context(EXPECTED)?;
    let scheme = uri
        .scheme_str()
        .filter(|it| matches!(*it, "http" | "https"));
    let (scheme, authority) = scheme.zip(uri.authority()).context(EXPECTED)?;
    ensure!(
        !url.contains('@'),
        "--push takes no credentials in its URL; set {USER} and {PASSWORD}"
    );
    let has_sound_port = authority.port_u16().is_some() || authority.as_str() == authority.host();
    ensure!(
        uri.query().is_none() && !authority.host().is_empty() && has_sound_port,
        EXPECTED
    );
    let path = uri.path().trim_end_matches('/');
    let base = path.strip_suffix(PUSH_PATH).unwrap_or(path);
    Ok(format!("{scheme}://{authority}{base}{PUSH_PATH}"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::for_all;

    fn server(variables: &[(&str, &str)]) -> Result<Server> {
        let variable = |name: &str| Some(variables.iter().find(|it| it.0 == name)?.1.to_owned());
        Server::new("http://localhost:4040", variable)
    }

    #[test]
    fn the_push_path_is_added_once() {
        for url in [
            "https://h:1/base",
            "https://h:1/base/",
            "https://h:1/base/push.v1.PusherService/Push",
        ] {
            assert_eq!(
                endpoint(url).unwrap(),
                format!("https://h:1/base{PUSH_PATH}")
            );
        }
    }

    #[test]
    fn a_wrong_url_is_refused_without_being_quoted() {
        for url in [
            "hush:4040",
            "ftp://hush",
            "http://u:hush@h",
            "http://h?k=hush",
            "http://h:hush",
            "",
        ] {
            let message = endpoint(url).unwrap_err().to_string();
            assert!(
                message.starts_with("--push") && !message.contains("hush"),
                "{message}"
            );
        }
        for_all("(https?://)?\\PC{0,12}", |url| {
            assert!(endpoint(&url).ok().is_none_or(|it| it.ends_with(PUSH_PATH)));
        });
    }

    #[test]
    fn credentials_must_be_whole_and_of_one_kind() {
        assert!(server(&[(USER, "u")]).is_err());
        assert!(server(&[(USER, "u"), (PASSWORD, "p"), (TOKEN, "t")]).is_err());
        assert!(server(&[(TOKEN, "a\nb")]).is_err());
        assert_eq!(server(&[(TOKEN, "t\n")]).unwrap().headers[0].1, "Bearer t");
    }

    #[test]
    fn an_answer_is_quoted_without_secrets_or_escapes() {
        let server = server(&[(TOKEN, "hush")]).unwrap();
        let answer = br#"{"code":"unauthenticated","message":"bad hush\u001b[2J"}"#;
        assert_eq!(server.quote(answer), " (bad ***\\x1b[2J)");
    }
}
