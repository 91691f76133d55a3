//! A polite crawler on blocking threads: a gap per host, a cap overall, and a prompt exit on Ctrl-C.
//!
//! `cargo run --release --example crawler`

mod site;

use std::collections::VecDeque;
use std::error::Error;
use std::sync::Mutex;
use std::time::{Duration, Instant};
use std::{io, thread};

use permitbook::{CancelToken, Chain, Keyed, Limit, Limiter, first_of};

use site::Site;

const THREADS: usize = 4;
const GAP: Duration = Duration::from_millis(200);

/// A host, and the pages still to be fetched from it.
type Backlog = (String, Vec<String>);

struct Crawler {
    per_host: Keyed<String>,
    overall: Limiter,
    stop: CancelToken,
}

impl Crawler {
    /// Fetches every page, unless stopped.
    fn crawl(&self, site: &Site, hosts: VecDeque<Backlog>) -> io::Result<()> {
        let hosts = Mutex::new(hosts);
        let work = || {
            loop {
                // One thread at a time waits, and for every host, so none waits on the wrong one.
                let next = self.next_page(&mut hosts.lock().unwrap());
                let Some((host, path)) = next else {
                    return Ok(());
                };
                site.fetch(&host, &path)?;
            }
        };
        thread::scope(|scope| {
            let workers = [(); THREADS].map(|()| scope.spawn(work));
            (workers.into_iter()).try_for_each(|worker| worker.join().expect("no worker panics"))
        })
    }

    /// Waits for whichever host is ready first. `None` if there are no more, or on being stopped.
    fn next_page(&self, hosts: &mut VecDeque<Backlog>) -> Option<(String, String)> {
        let requests = hosts.iter().map(|(host, _)| {
            let chain = Chain::new().take(self.per_host.key(host), 1);
            chain.take(&self.overall, 1).acquire()
        });
        let (ready, _) = first_of(requests).cancel_on(&self.stop).wait().ok()?;

        let (host, mut paths) = hosts.remove(ready)?;
        let path = paths.pop()?;
        if !paths.is_empty() {
            hosts.push_back((host.clone(), paths));
        }
        Some((host, path))
    }
}

/// 48 pages, listed host by host.
fn backlog() -> VecDeque<Backlog> {
    let paths: Vec<_> = (0..6).rev().map(|page| format!("/{page}")).collect();
    let hosts = (0..8).map(|host| (format!("host{host}.test"), paths.clone()));
    hosts.collect()
}

fn main() -> Result<(), Box<dyn Error>> {
    let crawler = Crawler {
        per_host: Keyed::new(Limit::rate(1, GAP, 1))?,
        overall: Limiter::new("100/s".parse()?)?,
        stop: CancelToken::new(),
    };
    let stop = crawler.stop.clone();
    ctrlc::set_handler(move || stop.cancel())?;

    let start = Instant::now();
    let site = Site::serve(move |url| println!("{:>5} ms  {url}", start.elapsed().as_millis()))?;
    crawler.crawl(&site, backlog())?;
    let pages = crawler.overall.stats().granted;
    println!("{pages} pages in {:.2?}", start.elapsed());
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;
    use std::sync::mpsc::{Receiver, channel};

    use permitbook::ManualClock;

    use super::*;

    /// Crawls while `watch` moves the clock and receives each URL that the site is asked for.
    fn crawl(overall: &str, watch: impl FnOnce(&Crawler, &ManualClock, &Receiver<String>)) {
        let clock = ManualClock::new();
        let per_host = Keyed::builder(Limit::rate(1, GAP, 1)).clock(clock.clone());
        let overall = Limiter::builder(overall.parse().unwrap()).clock(clock.clone());
        let crawler = Crawler {
            per_host: per_host.build().unwrap(),
            overall: overall.build().unwrap(),
            stop: CancelToken::new(),
        };
        let (seen, urls) = channel();
        let site = Site::serve(move |url| seen.send(url).unwrap()).unwrap();
        thread::scope(|scope| {
            scope.spawn(|| crawler.crawl(&site, backlog()).unwrap());
            watch(&crawler, &clock, &urls);
        });
        assert_eq!(urls.try_iter().count(), 0, "more pages than were allowed");
    }

    #[test]
    fn every_host_gives_one_page_per_gap_so_48_pages_take_five_gaps() {
        crawl("100/s", |_, clock, urls| {
            for page in 0..6 {
                clock.advance(if page == 0 { Duration::ZERO } else { GAP });
                let fetched: BTreeSet<_> = urls.iter().take(8).collect();
                let expected = (0..8).map(|host| format!("host{host}.test/{page}"));
                assert_eq!(fetched, expected.collect());
            }
        });
    }

    #[test]
    fn the_overall_cap_holds_back_ready_hosts_and_stopping_needs_no_time_to_pass() {
        crawl("3/min", |crawler, clock, urls| {
            assert_eq!(urls.iter().take(3).count(), 3);
            clock.advance(GAP);
            while crawler.overall.stats().queued < 8 {
                thread::yield_now();
            }
            crawler.stop.cancel();
        });
    }
}
