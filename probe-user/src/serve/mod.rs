//! Offers what is traced to the scrapers that a fleet already runs. Nothing here changes what is traced.

mod http;
mod metrics;

use crate::{
    cli::Serve,
    ledger::Ledger,
    model::{Chunk, Figures, Profile},
    output::{Measure, View, pprof},
    say,
    session::{Background, Stop},
    target::{self, Target},
};
use anyhow::{Context, Result};
use http::{Request, Response};
use metrics::{Counters, Metrics};
use std::{
    collections::{BTreeMap, BTreeSet},
    net::TcpListener,
    sync::{Arc, Mutex, MutexGuard, PoisonError, Weak},
    time::Duration,
};

/// Chunks go into the counters at each scrape, or when there are this many.
const MAX_UNCOUNTED: usize = 15;
const DEFAULT_SECONDS: u64 = 30;
const MAX_SECONDS: u64 = 300;
/// For each JVM. Each holds its chunks until it is answered.
const MAX_PROFILES: usize = 8;
const PROFILES: [(&str, Measure); 4] = [
    ("profile", Measure::Cpu),
    ("block", Measure::OffCpu),
    ("mutex", Measure::Locks),
    ("allocs", Measure::Alloc),
];

type Inbox = Mutex<Vec<Arc<Figures>>>;

/// What is kept of one JVM.
struct Feed {
    /// Holds only definitions between uses.
    ledger: Ledger,
    counters: Counters,
    uncounted: Vec<Arc<Figures>>,
    /// One for each request for a profile that is under way.
    inboxes: Vec<Weak<Inbox>>,
    has_ended: bool,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Feed {
    fn add(&mut self, chunk: Chunk) {
        self.ledger.define(chunk.definitions);
        let figures = Arc::new(chunk.figures);
        self.inboxes
            .retain(|inbox| inbox.upgrade().map(|inbox| lock(&inbox).push(Arc::clone(&figures))).is_some());
        self.uncounted.push(figures);
        if self.uncounted.len() >= MAX_UNCOUNTED {
            self.count();
        }
    }

    fn end(&mut self) {
        self.count();
        self.counters.set_up(false);
        (self.ledger, self.has_ended) = (Ledger::default(), true);
    }

    fn profile(&mut self, figures: Vec<Arc<Figures>>) -> Profile {
        self.ledger.window(figures.into_iter().map(Arc::unwrap_or_clone))
    }

    fn count(&mut self) {
        let figures = std::mem::take(&mut self.uncounted);
        if !figures.is_empty() {
            let profile = self.profile(figures);
            self.counters.add(&profile);
        }
    }
}

struct Server {
    metrics: Metrics,
    feeds: BTreeMap<u32, Arc<Mutex<Feed>>>,
}

pub async fn run(options: &Serve) -> Result<()> {
    let pids: BTreeSet<_> = options.pid.iter().copied().collect();
    let targets = pids.into_iter().map(Target::open).collect::<Result<Vec<_>>>()?;
    target::require_privileges()?;
    let listener = TcpListener::bind(options.listen).with_context(|| {
        format!("cannot listen on {}; choose another address with --listen", options.listen)
    })?;
    let mut stop = Stop::listen()?;

    let mut server = Server { metrics: Metrics::new(), feeds: BTreeMap::new() };
    let mut sessions = Vec::new();
    for target in targets {
        let pid = target.pid;
        let counters = server.metrics.counters(pid, options.max_methods as usize);
        let (ledger, uncounted, inboxes) = Default::default();
        let feed = Arc::new(Mutex::new(Feed { ledger, counters, uncounted, inboxes, has_ended: false }));
        server.feeds.insert(pid, Arc::clone(&feed));
        let each = move |chunk| match chunk {
            Some(chunk) => lock(&feed).add(chunk),
            None => {
                lock(&feed).end();
                say(&format!("JVM {pid} is no longer traced"));
            }
        };
        let session = Background::start(target, options.tracing.request(), "until Ctrl-C", each);
        sessions.push(session.with_context(|| format!("cannot trace JVM {pid}"))?);
    }
    crate::tell(&format!("Serving http://{}/", listener.local_addr()?));
    http::serve(listener, move |request| server.answer(request).unwrap_or_else(|refusal| refusal))?;
    stop.requested().await;
    Ok(())
}

impl Server {
    fn answer(&self, request: &Request<'_>) -> Result<Response, Response> {
        let kind = request.path.strip_prefix("/debug/pprof/");
        match (request.path, PROFILES.iter().find(|(name, _)| Some(*name) == kind)) {
            ("/metrics", _) => {
                self.feeds.values().for_each(|feed| lock(feed).count());
                Ok(Response::new(metrics::CONTENT_TYPE, self.metrics.text().into()))
            }
            (_, Some(&(_, measure))) => self.profile(request, measure),
            ("/" | "/debug/pprof/", _) => Ok(Response::text(200, &self.index())),
            _ => Err(Response::text(404, &self.index())),
        }
    }

    fn index(&self) -> String {
        let profiles = self.feeds.keys().flat_map(|pid| {
            PROFILES.map(|(name, _)| format!("\n/debug/pprof/{name}?seconds={DEFAULT_SECONDS}&pid={pid}"))
        });
        format!("jvmprobe serves:\n/metrics{}", profiles.collect::<String>())
    }

    fn feed(&self, request: &Request<'_>) -> Result<&Mutex<Feed>, Response> {
        let only = self.feeds.keys().next().copied().filter(|_| self.feeds.len() == 1);
        let pid = request.parameter("pid").map_or(only, |pid| pid.parse().ok());
        let refusal = || Response::text(400, &format!("give one of pid={:?}", self.feeds.keys()));
        Ok(self.feeds.get(&pid.ok_or_else(refusal)?).ok_or_else(refusal)?)
    }

    /// What happens from now on for some seconds, as Go's `net/http/pprof` gives it.
    fn profile(&self, request: &Request<'_>, measure: Measure) -> Result<Response, Response> {
        let feed = self.feed(request)?;
        let Ok(seconds @ 1..=MAX_SECONDS) =
            request.parameter("seconds").map_or(Ok(DEFAULT_SECONDS), str::parse)
        else {
            return Err(Response::text(400, &format!("give seconds from 1 to {MAX_SECONDS}")));
        };
        let open = || {
            let feed = lock(feed);
            if feed.has_ended { Err(Response::text(410, "this JVM has exited")) } else { Ok(feed) }
        };
        let inbox = Arc::<Inbox>::default();
        {
            let mut feed = open()?;
            if feed.inboxes.iter().filter(|inbox| inbox.strong_count() > 0).count() >= MAX_PROFILES {
                return Err(Response::text(429, "too many profiles are being taken; try again later"));
            }
            feed.inboxes.push(Arc::downgrade(&inbox));
        }
        std::thread::sleep(Duration::from_secs(seconds));
        // A chunk takes a little over a second.
        while lock(&inbox).is_empty() {
            drop(open()?);
            std::thread::sleep(Duration::from_millis(50));
        }
        let figures = std::mem::take(&mut *lock(&inbox));
        let profile = open()?.profile(figures);
        if let Some(obstacle) = measure.obstacle(&profile) {
            return Err(Response::text(404, obstacle));
        }
        let mut body = Vec::new();
        pprof::render(&profile, &View { focus: &[], width: 0, measure }, &[measure], &mut body)
            .map_err(|error| Response::text(500, &error.to_string()))?;
        Ok(Response::new("application/octet-stream", body))
    }
}
