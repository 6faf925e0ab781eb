//! What each path answers, and to whom.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use http_body_util::Full;
use hyper::header::{self, HeaderValue};
use hyper::http::request::Parts;
use hyper::{Method, StatusCode};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};

use super::engine::Request;
use super::export::{Export, call_clock_cpu};
use super::metrics::Status;
use super::{Settings, lock};
use crate::formats::{self, Format};
use crate::profile::Profile;
use crate::scope::cgroup::Hierarchy;
use crate::scope::container;
use crate::text::printable;
use crate::views::View;

/// Answers of each kind that may be in the making or unread at once. They are what takes memory.
const MOST_AT_ONCE: u32 = 8;
const DEFAULT_SECONDS: u64 = 30;
const MOST_SECONDS: u64 = 300;
/// How long a scrape waits for the capture thread, which may be draining, before it takes older figures.
const REFRESH_TIME: Duration = Duration::from_millis(500);
/// With no drain for this long, or for three times `--drain-interval`, draining has stalled.
const STALL: Duration = Duration::from_secs(10);
const PLAIN: &str = "text/plain; charset=utf-8";

type Response = hyper::Response<Full<Bytes>>;
type Refusal = (StatusCode, String);

pub struct Routes {
    token: Option<String>,
    samples_memory: bool,
    status: Arc<Mutex<Status>>,
    engine: mpsc::Sender<Request>,
    exports: Vec<Arc<Export>>,
    scrapes: Arc<Semaphore>,
    profiles: Arc<Semaphore>,
}

/// A body that keeps its place until the client has read it.
struct Held {
    body: Vec<u8>,
    _place: OwnedSemaphorePermit,
}

impl AsRef<[u8]> for Held {
    fn as_ref(&self) -> &[u8] {
        &self.body
    }
}

fn response(content_type: &'static str, body: impl AsRef<[u8]> + Send + 'static) -> Response {
    let mut response = Response::new(Bytes::from_owner(body).into());
    response.headers_mut().extend([
        (header::CONTENT_TYPE, HeaderValue::from_static(content_type)),
        (header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff")),
        (header::CACHE_CONTROL, HeaderValue::from_static("no-store")),
    ]);
    response
}

fn refusal((status, reason): Refusal) -> Response {
    let mut response = response(PLAIN, format!("{}\n", printable(&reason)));
    *response.status_mut() = status;
    let extra: &[_] = match status {
        StatusCode::UNAUTHORIZED => &[("www-authenticate", "Bearer"), ("www-authenticate", "Basic realm=\"profiler\"")],
        StatusCode::METHOD_NOT_ALLOWED => &[("allow", "GET, HEAD")],
        StatusCode::TOO_MANY_REQUESTS => &[("retry-after", "1")],
        _ => &[],
    };
    // With this header, `go tool pprof` shows the reason.
    for &(name, value) in extra.iter().chain(&[("x-go-pprof", "1")]) {
        response.headers_mut().append(name, HeaderValue::from_static(value));
    }
    response
}

fn place(places: &Arc<Semaphore>) -> Result<OwnedSemaphorePermit, Refusal> {
    let reason = || format!("the limit of {MOST_AT_ONCE} such requests at once is reached; try again");
    places.clone().try_acquire_owned().map_err(|_| (StatusCode::TOO_MANY_REQUESTS, reason()))
}

/// Whether an `Authorization` header carries `token`: as a bearer token, or as a password, which is all that browsers
/// and `go tool pprof` can send.
fn carries(authorization: &str, token: &str) -> bool {
    let given = match authorization.trim().split_once(' ') {
        Some((scheme, given)) if scheme.eq_ignore_ascii_case("bearer") => given.trim().as_bytes().to_vec(),
        Some((scheme, given)) if scheme.eq_ignore_ascii_case("basic") => {
            let pair = BASE64_STANDARD.decode(given.trim()).unwrap_or_default();
            pair.splitn(2, |&byte| byte == b':').nth(1).unwrap_or_default().to_vec()
        }
        _ => return false,
    };
    // The time taken must not tell how much of a guess was right.
    let difference = given.iter().zip(token.bytes()).fold(0, |sum, (a, b)| std::hint::black_box(sum | (a ^ b)));
    difference == 0 && given.len() == token.len()
}

/// The length and the cgroup that a query asks for.
fn parse_query(query: &str) -> Result<(Duration, Option<String>), String> {
    let (mut seconds, mut cgroup) = (DEFAULT_SECONDS, None);
    for (name, value) in form_urlencoded::parse(query.as_bytes()) {
        match &*name.to_ascii_lowercase() {
            "seconds" => {
                let number = value.trim().parse().ok().filter(|number| (1..=MOST_SECONDS).contains(number));
                seconds = number.ok_or(format!("seconds must be a whole number from 1 to {MOST_SECONDS}"))?;
            }
            "cgroup" if value.trim().is_empty() => return Err("cgroup names no cgroup".into()),
            "cgroup" => cgroup = Some(value.trim().into()),
            _ => return Err(format!("there is no parameter `{name}`; there are seconds and cgroup")),
        }
    }
    Ok((Duration::from_secs(seconds), cgroup))
}

/// The path of the cgroup or container that a client means.
fn find_cgroup(wanted: String) -> anyhow::Result<String> {
    let hierarchy = Hierarchy::holding(std::slice::from_ref(&wanted));
    hierarchy.find(&wanted).map(|cgroup| cgroup.path).or_else(|no_path| {
        let paths: Vec<_> = hierarchy.all().into_iter().map(|cgroup| cgroup.path).collect();
        container::find(&wanted, &paths).map_err(|no_name| if wanted.starts_with('/') { no_path } else { no_name })
    })
}

/// Does slow work away from the thread that answers everyone. Its failure has this status.
async fn aside<T: Send + 'static>(
    status: StatusCode,
    work: impl FnOnce() -> anyhow::Result<T> + Send + 'static,
) -> Result<T, Refusal> {
    let done = tokio::task::spawn_blocking(work).await.unwrap_or_else(|crash| Err(crash.into()));
    done.map_err(|error| (status, format!("{error:#}")))
}

async fn render(
    format: Format,
    view: View,
    place: OwnedSemaphorePermit,
    profile: impl FnOnce() -> Arc<Profile> + Send + 'static,
) -> Result<Held, Refusal> {
    aside(StatusCode::INTERNAL_SERVER_ERROR, move || {
        // Rendering takes several times the memory of its result, so only one runs at a time.
        static TURN: Mutex<()> = Mutex::new(());
        let (_turn, mut body) = (lock(&TURN), Vec::new());
        formats::render(&profile(), format, &view, &mut body)?;
        Ok(Held { body, _place: place })
    })
    .await
}

impl Routes {
    pub fn new(
        settings: &Settings,
        status: Arc<Mutex<Status>>,
        engine: mpsc::Sender<Request>,
        exports: Vec<Arc<Export>>,
    ) -> Self {
        let [scrapes, profiles] = [(); 2].map(|()| Arc::new(Semaphore::new(MOST_AT_ONCE as usize)));
        Self {
            token: settings.token.clone(),
            samples_memory: settings.plan.samples_memory(),
            status,
            engine,
            exports,
            scrapes,
            profiles,
        }
    }

    pub async fn answer(&self, request: Parts) -> Response {
        self.route(&request).await.unwrap_or_else(refusal)
    }

    /// Waits until every client that asked for a profile has it.
    pub async fn answered(&self) {
        let _ = self.profiles.acquire_many(MOST_AT_ONCE).await;
    }

    async fn route(&self, request: &Parts) -> Result<Response, Refusal> {
        let path = request.uri.path().trim_end_matches('/');
        let authorization = request.headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok());
        if path != "/healthz" && self.token.as_ref().is_some_and(|token| !carries(authorization.unwrap_or(""), token)) {
            return Err((StatusCode::UNAUTHORIZED, "send the agent's token, as a bearer token or a password".into()));
        }
        if ![Method::GET, Method::HEAD].contains(&request.method) {
            return Err((StatusCode::METHOD_NOT_ALLOWED, "use GET".into()));
        }
        match path {
            "" => self.page(request.uri.query().unwrap_or_default()).await,
            "/metrics" => self.metrics().await,
            "/healthz" => self.health().await,
            "/debug/pprof/profile" => self.profile(request.uri.query().unwrap_or_default()).await,
            "/debug/pprof/heap" => self.heap(request.uri.query().unwrap_or_default()).await,
            _ => Err((
                StatusCode::NOT_FOUND,
                "there are /, /metrics, /healthz, /debug/pprof/profile and /debug/pprof/heap".into(),
            )),
        }
    }

    async fn ask<T>(&self, request: impl FnOnce(oneshot::Sender<T>) -> Request) -> Result<T, Refusal> {
        let (reply, answer) = oneshot::channel();
        let _ = self.engine.send(request(reply)).await;
        answer.await.map_err(|_| {
            (StatusCode::SERVICE_UNAVAILABLE, "the capture has ended, or its profiles are backed up".into())
        })
    }

    async fn refresh(&self) -> Result<(), Refusal> {
        tokio::time::timeout(REFRESH_TIME, self.ask(Request::Refresh)).await.unwrap_or(Ok(()))
    }

    async fn metrics(&self) -> Result<Response, Refusal> {
        let place = place(&self.scrapes)?;
        self.refresh().await?;
        let body = lock(&self.status).render(&self.exports).into_bytes();
        Ok(response("text/plain; version=0.0.4; charset=utf-8", Held { body, _place: place }))
    }

    async fn health(&self) -> Result<Response, Refusal> {
        let age = || lock(&self.status).drained.elapsed();
        let stall = STALL.max(3 * lock(&self.status).health.fresh_for);
        if age() > stall / 2 {
            self.refresh().await?;
        }
        match age() {
            age if age <= stall => Ok(response(PLAIN, "ok\n")),
            age => Err((StatusCode::SERVICE_UNAVAILABLE, format!("the last drain was {} s ago", age.as_secs()))),
        }
    }

    async fn profile(&self, query: &str) -> Result<Response, Refusal> {
        let (length, wanted) = parse_query(query).map_err(|reason| (StatusCode::BAD_REQUEST, reason))?;
        self.pprof(length, wanted, call_clock_cpu).await
    }

    /// What is resident now.
    async fn heap(&self, query: &str) -> Result<Response, Refusal> {
        if !self.samples_memory {
            return Err((StatusCode::NOT_FOUND, "this agent keeps no memory profile; start it with --memory".into()));
        }
        if form_urlencoded::parse(query.as_bytes()).any(|(name, _)| name.eq_ignore_ascii_case("seconds")) {
            return Err((
                StatusCode::BAD_REQUEST,
                "the heap is of one moment; give two of those to `profiler diff`".into(),
            ));
        }
        let (_, wanted) = parse_query(query).map_err(|reason| (StatusCode::BAD_REQUEST, reason))?;
        self.pprof(Duration::ZERO, wanted, Profile::retain_levels).await
    }

    /// The profile of the next `length` of time, for the cgroup that is `wanted`, as `finish` leaves it.
    async fn pprof(
        &self,
        length: Duration,
        wanted: Option<String>,
        finish: fn(&mut Profile),
    ) -> Result<Response, Refusal> {
        let place = place(&self.profiles)?;
        let find = move || Ok((wanted.map(find_cgroup).transpose()?, place));
        let (cgroup, place) = aside(StatusCode::NOT_FOUND, find).await?;
        let mut profile = self.ask(|reply| Request::Profile(length, reply)).await?;
        let narrowed = move || {
            cgroup.inspect(|path| profile.retain_cgroup(path));
            finish(&mut profile);
            Arc::new(profile)
        };
        Ok(response("application/octet-stream", render(Format::Pprof, View::default(), place, narrowed).await?))
    }

    async fn page(&self, query: &str) -> Result<Response, Refusal> {
        let is_off = |value: &str| ["0", "false", "no", "off"].iter().any(|off| off.eq_ignore_ascii_case(value.trim()));
        let idle = form_urlencoded::parse(query.as_bytes())
            .any(|(name, value)| name.eq_ignore_ascii_case("idle") && !is_off(&value));
        let place = place(&self.profiles)?;
        let pieces = self.ask(Request::Recent).await?;
        let merged = move || {
            // A piece that is as large as the limits allow is alone, and a copy of it would be the agent's peak of memory.
            if let [only] = &pieces[..] {
                return only.clone();
            }
            let mut profile = Profile::default();
            pieces.iter().for_each(|piece| profile.merge(piece));
            Arc::new(profile)
        };
        Ok(response(
            "text/html; charset=utf-8",
            render(Format::Html, View { idle, ..View::default() }, place, merged).await?,
        ))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn only_the_whole_token_passes(token in "[a-c:]{1,3}", guess in "[a-c:]{0,4}") {
            prop_assert_eq!(carries(&format!("bearer  {guess}"), &token), guess == token);
            let basic = BASE64_STANDARD.encode(format!("anyone:{guess}"));
            prop_assert_eq!(carries(&format!("Basic {basic}"), &token), guess == token);
        }

        #[test]
        fn seconds_are_taken_within_their_limits(seconds in -5..400i64) {
            let parsed = parse_query(&format!("seconds={seconds}&cgroup=%2Fa%20b"));
            let expected = (Duration::from_secs(seconds.unsigned_abs()), Some("/a b".into()));
            prop_assert_eq!(parsed.ok(), (1..=300).contains(&seconds).then_some(expected));
        }
    }
}
