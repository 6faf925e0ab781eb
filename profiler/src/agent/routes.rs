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
use super::export::{Export, types};
use super::metrics::Status;
use super::past::{LONGEST_CHART, LONGEST_WINDOW, Past};
use super::query::{PageQuery, parse_pprof};
use super::recent::Snapshot;
use super::{Settings, lock, usage};
use crate::clock_time::now_ns;
use crate::formats;
use crate::profile::Profile;
use crate::scope::cgroup::Hierarchy;
use crate::scope::container;
use crate::text::printable;

/// Answers of each kind that may be in the making or unread at once. They are what takes memory.
const MOST_AT_ONCE: u32 = 8;
/// How long a scrape waits for the capture thread, which may be draining, before it takes older figures.
const REFRESH_TIME: Duration = Duration::from_millis(500);
/// With no drain for this long, or for three times `--drain-interval`, draining has stalled.
const STALL: Duration = Duration::from_secs(10);
const PLAIN: &str = "text/plain; charset=utf-8";
const HTML: &str = "text/html; charset=utf-8";
const JSON: &str = "application/json";

type Response = hyper::Response<Full<Bytes>>;
pub type Refusal = (StatusCode, String);

pub struct Routes {
    token: Option<String>,
    samples_memory: bool,
    past: Past,
    status: Arc<Mutex<Status>>,
    engine: mpsc::Sender<Request>,
    exports: Vec<Arc<Export>>,
    scrapes: Arc<Semaphore>,
    profiles: Arc<Semaphore>,
    pages: Arc<Semaphore>,
    /// For making pprof files, and for making the page's answers. A long window then holds up no scraper.
    pprof_turn: Arc<Semaphore>,
    page_turn: Arc<Semaphore>,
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

/// Has `write` make a body that holds a `place`. That takes several times the memory of the result, so only one runs at a time.
async fn render(
    turn: &Arc<Semaphore>,
    place: OwnedSemaphorePermit,
    write: impl FnOnce(&mut Vec<u8>) -> Result<(), Refusal> + Send + 'static,
) -> Result<Held, Refusal> {
    // A client that leaves while it waits here causes no work.
    let turn = turn.clone().acquire_owned().await;
    let work = move || {
        let (_turn, mut body) = (turn, Vec::new());
        Ok(write(&mut body).map(|()| Held { body, _place: place }))
    };
    aside(StatusCode::INTERNAL_SERVER_ERROR, work).await?
}

pub fn failure(error: impl Into<anyhow::Error>) -> Refusal {
    (StatusCode::INTERNAL_SERVER_ERROR, format!("{:#}", error.into()))
}

fn bad_request(reason: String) -> Refusal {
    (StatusCode::BAD_REQUEST, reason)
}

impl Routes {
    pub fn new(
        settings: &Settings,
        status: Arc<Mutex<Status>>,
        engine: mpsc::Sender<Request>,
        exports: Vec<Arc<Export>>,
    ) -> Self {
        let [scrapes, profiles, pages] = [(); 3].map(|()| Arc::new(Semaphore::new(MOST_AT_ONCE as usize)));
        Self {
            token: settings.token.clone(),
            samples_memory: settings.plan.samples_memory(),
            past: Past { directory: settings.output_dir.clone(), stack_bytes: settings.plan.tuning.stack_bytes },
            status,
            engine,
            exports,
            scrapes,
            profiles,
            pages,
            pprof_turn: Semaphore::new(1).into(),
            page_turn: Semaphore::new(1).into(),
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
        let query = request.uri.query().unwrap_or_default();
        match path {
            "" => self.page(query).await,
            "/page/data" => self.page_data(query).await,
            "/page/chart" => self.page_chart(query).await,
            "/metrics" => self.metrics().await,
            "/healthz" => self.health().await,
            "/debug/pprof/profile" => self.profile(query).await,
            "/debug/pprof/heap" => self.heap(query).await,
            _ if let Some(value) = path.strip_prefix("/debug/pprof/profile/") => self.one_value(value, query).await,
            _ => Err((
                StatusCode::NOT_FOUND,
                "there are /, /metrics, /healthz, /debug/pprof/profile, /debug/pprof/profile/VALUE and /debug/pprof/heap".into(),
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
        let (length, wanted) = parse_pprof(query).map_err(bad_request)?;
        self.pprof(length, wanted, |profile, body| types::write_all(profile, body).map_err(failure)).await
    }

    async fn one_value(&self, value: &str, query: &str) -> Result<Response, Refusal> {
        let (length, wanted) = parse_pprof(query).map_err(bad_request)?;
        let value = percent_encoding::percent_decode_str(value).decode_utf8_lossy().trim().to_owned();
        let write = move |profile: Profile, body: &mut Vec<u8>| {
            let index = types::find(&profile, &value).map_err(|reason| (StatusCode::NOT_FOUND, reason))?;
            types::Type::of(&profile, index).write_pprof(&profile.only_column(index), body).map_err(failure)
        };
        self.pprof(length, wanted, write).await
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
        let (_, wanted) = parse_pprof(query).map_err(bad_request)?;
        let write = |mut profile: Profile, body: &mut Vec<u8>| {
            profile.retain_levels();
            // Parca takes a profile that has a duration for a sum over that time, and draws it as a rate.
            profile.start_ns += std::mem::take(&mut profile.duration_ns);
            formats::pprof::write(&profile, body).map_err(failure)
        };
        self.pprof(Duration::ZERO, wanted, write).await
    }

    /// The profile of the next `length` of time, for the cgroup that is `wanted`, as `write` gives it.
    async fn pprof(
        &self,
        length: Duration,
        wanted: Option<String>,
        write: impl FnOnce(Profile, &mut Vec<u8>) -> Result<(), Refusal> + Send + 'static,
    ) -> Result<Response, Refusal> {
        let place = place(&self.profiles)?;
        let find = move || Ok((wanted.map(find_cgroup).transpose()?, place));
        let (cgroup, place) = aside(StatusCode::NOT_FOUND, find).await?;
        let mut profile = self.ask(|reply| Request::Profile(length, reply)).await?;
        let write = move |body: &mut Vec<u8>| {
            cgroup.inspect(|path| profile.retain_cgroup(path));
            write(profile, body)
        };
        Ok(response("application/octet-stream", render(&self.pprof_turn, place, write).await?))
    }

    async fn page(&self, query: &str) -> Result<Response, Refusal> {
        let query = PageQuery::of_page(query);
        self.of_past(HTML, move |past, recent, body| past.data(&query, recent)?.write(body).map_err(failure)).await
    }

    async fn page_data(&self, query: &str) -> Result<Response, Refusal> {
        let query = PageQuery::parse(query, LONGEST_WINDOW, now_ns()).map_err(bad_request)?;
        self.of_past(JSON, move |past, recent, body| {
            serde_json::to_writer(body, &past.data(&query, recent)?).map_err(failure)
        })
        .await
    }

    async fn page_chart(&self, query: &str) -> Result<Response, Refusal> {
        let window = PageQuery::parse(query, LONGEST_CHART, now_ns()).map_err(bad_request)?.window;
        let window = window.ok_or_else(|| bad_request("give since, such as since=15m".into()))?;
        self.of_past(JSON, move |past, recent, body| {
            serde_json::to_writer(body, &past.chart(window, recent)?).map_err(failure)
        })
        .await
    }

    /// The answer that `write` makes of the files and of what is still in memory.
    async fn of_past(
        &self,
        content_type: &'static str,
        write: impl FnOnce(&Past, &Snapshot, &mut Vec<u8>) -> Result<(), Refusal> + Send + 'static,
    ) -> Result<Response, Refusal> {
        let place = place(&self.pages)?;
        let (past, recent) = (self.past.clone(), self.ask(Request::Recent).await?);
        let write = move |body: &mut Vec<u8>| usage::for_reader(|| write(&past, &recent, body));
        Ok(response(content_type, render(&self.page_turn, place, write).await?))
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
    }
}
