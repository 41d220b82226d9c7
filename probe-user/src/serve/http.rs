//! As much of HTTP/1.1 as a scraper needs: one GET for each connection, within fixed limits.

use std::{
    io::{self, ErrorKind, Read, Write},
    net::{IpAddr, TcpListener, TcpStream},
    sync::Arc,
    thread::{self, Builder},
    time::{Duration, Instant},
};

const MAX_CONNECTIONS: usize = 64;
const MAX_HEAD_BYTES: usize = 8192;
const MAX_HEADERS: usize = 64;
/// For the whole of a request, and again for the whole of its answer.
const PATIENCE: Duration = Duration::from_secs(10);

pub struct Request<'a> {
    pub path: &'a str,
    query: &'a str,
}

impl Request<'_> {
    pub fn parameter(&self, name: &str) -> Option<&str> {
        self.query.split('&').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))
    }
}

pub struct Response {
    status: u16,
    content_type: &'static str,
    body: Vec<u8>,
}

impl Response {
    pub fn new(content_type: &'static str, body: Vec<u8>) -> Self {
        Self { status: 200, content_type, body }
    }

    pub fn text(status: u16, text: &str) -> Self {
        Self { status, ..Self::new("text/plain; charset=utf-8", format!("{text}\n").into()) }
    }

    fn send(&self, mut stream: &TcpStream) -> io::Result<()> {
        let Self { status, content_type, body } = self;
        let head = format!(
            "HTTP/1.1 {status} {}\r\nContent-Type: {content_type}\r\nContent-Length: {}\r\nAllow: GET\r\n\
             X-Content-Type-Options: nosniff\r\nConnection: close\r\n\r\n",
            if *status == 200 { "OK" } else { "Refused" },
            body.len()
        );
        let (all, deadline) = ([head.as_bytes(), body].concat(), Instant::now() + PATIENCE);
        let mut rest = &all[..];
        while !rest.is_empty() {
            stream.set_write_timeout(Some(time_left(deadline)?))?;
            rest = &rest[stream.write(rest)?..];
        }
        Ok(())
    }
}

fn time_left(deadline: Instant) -> io::Result<Duration> {
    deadline.checked_duration_since(Instant::now()).ok_or(ErrorKind::TimedOut.into())
}

/// Answers on threads of its own, for as long as the process lives.
pub fn serve(
    listener: TcpListener,
    answer: impl Fn(&Request<'_>) -> Response + Send + Sync + 'static,
) -> io::Result<()> {
    let (is_private, answer) = (listener.local_addr()?.ip().is_loopback(), Arc::new(answer));
    let accept = move || {
        for stream in listener.incoming() {
            let Ok(stream) = stream else {
                // Such as for want of descriptors.
                thread::sleep(Duration::from_millis(100));
                continue;
            };
            if Arc::strong_count(&answer) > MAX_CONNECTIONS {
                let _ = Response::text(503, "there are too many connections").send(&stream);
                continue;
            }
            let answer = Arc::clone(&answer);
            let _ = Builder::new().spawn(move || converse(&stream, is_private, &*answer));
        }
    };
    Builder::new().spawn(accept).map(drop)
}

fn converse(
    mut stream: &TcpStream,
    is_private: bool,
    answer: &dyn Fn(&Request<'_>) -> Response,
) -> io::Result<()> {
    let (mut head, mut length, deadline) = ([0; MAX_HEAD_BYTES], 0, Instant::now() + PATIENCE);
    loop {
        stream.set_read_timeout(Some(time_left(deadline)?))?;
        match stream.read(&mut head[length..])? {
            0 => return Ok(()),
            read => length += read,
        }
        match parse(&head[..length], is_private) {
            Ok(Some(request)) => return answer(&request).send(stream),
            Ok(None) if length < MAX_HEAD_BYTES => {}
            Ok(None) => return Response::text(431, "the request is too long").send(stream),
            Err(refusal) => return refusal.send(stream),
        }
    }
}

/// `None` if more is to come.
fn parse(head: &[u8], is_private: bool) -> Result<Option<Request<'_>>, Response> {
    let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let mut request = httparse::Request::new(&mut headers);
    if request.parse(head).map_err(|error| Response::text(400, &error.to_string()))?.is_partial() {
        return Ok(None);
    }
    if request.method != Some("GET") {
        return Err(Response::text(405, "only GET is served"));
    }
    let mut hosts = request.headers.iter().filter(|header| header.name.eq_ignore_ascii_case("host"));
    if is_private && !hosts.all(|host| is_local(&String::from_utf8_lossy(host.value))) {
        return Err(Response::text(403, "on loopback, ask for localhost or for an IP address"));
    }
    let target = request.path.unwrap_or_default();
    let (path, query) = target.split_once('?').unwrap_or((target, ""));
    Ok(Some(Request { path, query }))
}

/// A web page can point its own name at loopback, and would then be let read the answer.
fn is_local(host: &str) -> bool {
    let name = host.rsplit_once(':').filter(|_| !host.ends_with(']')).map_or(host, |(name, _)| name);
    name.eq_ignore_ascii_case("localhost") || name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn status(head: &str, is_private: bool) -> Option<u16> {
        parse(head.as_bytes(), is_private)
            .map_or_else(|refusal| Some(refusal.status), |request| request.map(|_| 200))
    }

    #[test]
    fn only_whole_gets_for_this_host_are_answered() {
        let get = |host: &str| format!("GET / HTTP/1.1\r\nHost: {host}\r\n\r\n");
        for host in ["localhost", "LOCALHOST:1", "127.0.0.1:9779", "[::1]", "[::1]:9779"] {
            assert_eq!(status(&get(host), true), Some(200), "{host}");
        }
        assert_eq!(
            [true, false].map(|is_private| status(&get("a.example:80"), is_private)),
            [Some(403), Some(200)]
        );
        assert_eq!(status("POST / HTTP/1.1\r\n\r\n", true), Some(405));
        assert_eq!(status("\u{16}\u{3}\u{1}", true), Some(400));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_request_is_read_once_it_is_whole(pid in "[0-9]{1,7}", other in "[a-z]{0,5}", cut in 1..20usize) {
            let head = format!("GET /a?pid{other}x=1&pid={pid} HTTP/1.1\r\nHost: localhost\r\n\r\n");
            prop_assert_eq!(status(&head[..head.len() - cut], true), None);
            let request = parse(head.as_bytes(), true).ok().flatten().unwrap();
            prop_assert_eq!((request.path, request.parameter("pid")), ("/a", Some(pid.as_str())));
        }
    }
}
