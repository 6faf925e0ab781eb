//! Posting protobuf to a receiver, and what its answer means.

use std::time::{Duration, SystemTime};

use prost::Message;
use ureq::SendBody;
use ureq::http::{HeaderName, HeaderValue, Uri, header};

use super::Failure;

/// How much of an answer is read, and how much of a refusal is shown.
const MOST_READ: u64 = 64 << 10;
const MOST_SHOWN: usize = 200;

pub type Header = (HeaderName, HeaderValue);

pub struct Receiver {
    client: ureq::Agent,
    url: Uri,
    headers: Vec<Header>,
}

/// The URL of the API at `path` under `base`, which may end in that path already.
pub fn url(base: &str, path: &str) -> Result<Uri, String> {
    let (base, query) = base.trim().split_at(base.trim().find('?').unwrap_or(base.trim().len()));
    let url = format!("{}{path}{query}", base.trim_end_matches('/').trim_end_matches(path)).parse::<Uri>().ok();
    url.filter(|url| matches!(url.scheme_str(), Some("http" | "https")) && url.host().is_some_and(|it| !it.is_empty()))
        .ok_or_else(|| "expected a URL that begins with http:// or https://".into())
}

/// Reads `NAME: VALUE` or `NAME=VALUE`. The error does not repeat it, as it may be a secret.
pub fn header(text: &str) -> Result<Header, &'static str> {
    let parts = text.split_once([':', '=']);
    let header = parts.and_then(|(name, value)| Some((name.trim().parse().ok()?, value.trim().parse().ok()?)));
    header.ok_or("a header is written NAME: VALUE, on one line")
}

impl Receiver {
    pub fn new(url: Uri, headers: Vec<Header>, timeout: Duration) -> Self {
        Self { client: crate::http::client(&url, timeout), url, headers }
    }

    /// Gives the body of a successful answer. `passes` says which other statuses and texts are worth another attempt.
    pub fn post(
        &self,
        headers: &[(&str, &str)],
        body: &[u8],
        passes: fn(u16, &str) -> bool,
    ) -> Result<Vec<u8>, Failure> {
        // A redirect would turn the POST into a GET, whose success says nothing, and take the headers elsewhere.
        let mut request = self.client.post(&self.url).config().max_redirects(0).build();
        for (name, value) in headers {
            request = request.header(*name, *value);
        }
        for (name, value) in &self.headers {
            request = request.header(name, value);
        }
        let host = self.url.host().unwrap_or_default();
        let mut unsent = body;
        let sent = request.header(header::CONTENT_LENGTH, body.len()).send(SendBody::from_reader(&mut unsent));
        let mut response = sent.map_err(|error| match unsent {
            [] => Failure::Unsure(format!("{host} gave no answer: {error}")),
            _ => Failure::Down(format!("cannot send to {host}: {error}")),
        })?;
        let answer = response.body_mut().with_config().limit(MOST_READ).read_to_vec().unwrap_or_default();
        if response.status().is_success() {
            let kind = response.body().mime_type().unwrap_or("text");
            let reason = || {
                format!("{host} answered {} with {kind}, as a login page would and no receiver does", response.status())
            };
            return if is_from_receiver(kind, &answer) { Ok(answer) } else { Err(Failure::Final(reason())) };
        }
        let text: String = String::from_utf8_lossy(&answer).trim().chars().take(MOST_SHOWN).collect();
        let reason = format!("{host} answered {}{}{text}", response.status(), if text.is_empty() { "" } else { ": " });
        let asked = response.headers().get(header::RETRY_AFTER).and_then(|value| retry_after(value.to_str().ok()?));
        Err(match passes(response.status().as_u16(), &text) {
            true if is_lasting_limit(&text) => Failure::Final(reason),
            true => Failure::Busy(reason, asked.unwrap_or_default()),
            false if response.status().is_server_error() => Failure::Unsure(reason),
            false => Failure::Final(reason),
        })
    }
}

/// Whether the `text` of a refusal names a limit that holds for some series and not for others, for hours or for good. Pyroscope
/// answers those with the same status as its rate limit, and a pause after each would hold up the series that it does take.
fn is_lasting_limit(text: &str) -> bool {
    ["active series limit exceeded", "reached for usage group"].iter().any(|limit| text.contains(limit))
}

/// Whether a successful answer can be that of a receiver. Both protocols answer with a message, nearly always an
/// empty one. Some servers write that as JSON.
fn is_from_receiver(mime_type: &str, body: &[u8]) -> bool {
    let is_reply = |fields: serde_json::Map<_, _>| fields.keys().all(|name| name == "partialSuccess");
    !mime_type.to_ascii_lowercase().contains("html")
        && (<()>::decode(body).is_ok() || serde_json::from_slice(body).is_ok_and(is_reply))
}

fn retry_after(text: &str) -> Option<Duration> {
    let until_date = || httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).ok();
    text.parse().ok().map(Duration::from_secs).or_else(until_date)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_page_is_no_acknowledgement() {
        let protobuf = "application/x-protobuf";
        for body in ["", "\n\0", "{}", r#"{"partialSuccess":{}}"#] {
            assert!(is_from_receiver(protobuf, body.as_bytes()) && !is_from_receiver("Text/HTML", body.as_bytes()));
        }
        for body in ["<html>", "\n<!doctype html>", "Please log in", r#"{"error":"no session"}"#] {
            assert!(!is_from_receiver(protobuf, body.as_bytes()), "{body}");
        }
    }

    #[test]
    fn each_spelling_gives_the_same_url_or_header() {
        for base in ["http://a:1/x", " http://a:1/x/ ", "HTTP://a:1/x/v1/p", "http://a:1/x/v1/p/"] {
            assert_eq!(url(base, "/v1/p").unwrap(), "http://a:1/x/v1/p");
        }
        assert_eq!(url("https://a/?k=v", "/p").unwrap(), "https://a/p?k=v");
        assert!(["", "a:1", "ftp://a", "http://", "http://a b"].iter().all(|base| url(base, "/p").is_err()));
        assert_eq!(header("X-Key: a=b:c").unwrap(), header(" x-key=a=b:c\r").unwrap());
        assert!(header("secret").is_err() && header("a: b\nc: d").is_err());
    }
}
