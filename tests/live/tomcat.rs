//! A real server under load.

use crate::cases;
use anyhow::Result;
use jvmprobe_tests::{Jdk, Tomcat, Tracer};
use std::time::Duration;

cases! {
    every_request_is_counted on ONE,
}

const CONNECTIONS: u32 = 4;

fn every_request_is_counted(jdk: &Jdk) -> Result<()> {
    let tomcat = Tomcat::start(jdk, &[])?;
    let load = |path, seconds| tomcat.load(path, CONNECTIONS, Duration::from_secs(seconds))?.finish();
    let missing = load("/missing", 2)?;
    assert_eq!(missing.failed, missing.requests);

    let tracer = Tracer::attach(
        tomcat.pid(),
        &["--trace", "CatalogServlet,org.apache.catalina.*", "--budget", "off"],
    )?;
    let served = load("/catalog", 2)?;
    let calls = tracer.stop()?.number("CatalogServlet.doGet", "calls");
    assert_eq!(served.failed, 0);
    // wrk does not count the requests that it leaves unanswered.
    assert!(
        (served.requests..=served.requests + u64::from(CONNECTIONS)).contains(&calls),
        "{calls}, {served:?}"
    );
    tomcat.jvm.finish().map(drop)
}
