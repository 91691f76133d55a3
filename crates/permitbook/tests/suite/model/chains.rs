//! Random chains over shared limiters and keys, audited link by link with the naive counters.

use fastrand::Rng;
use permitbook::{CancelToken, Chain, ChainLease, Keyed, Limiter, ManualClock};

use super::counter::{Counter, Shape};
use super::{Log, MAX_KEYS, Request, random_queue, seeds};
use crate::support::*;

const LIMITERS: usize = 3;
const KEYS: [u64; 3] = [0, 1, 2];

/// Links are numbered: the limiters, and then each key of each keyed limiter.
const LINKS: usize = LIMITERS + 2 * KEYS.len();

#[test]
fn any_mix_of_chains_keeps_every_bound_ends_and_gives_all_permits_back() {
    for seed in seeds() {
        let (mut rng, clock) = (Rng::with_seed(seed), ManualClock::new());
        let shapes: [_; LIMITERS + 2] = std::array::from_fn(|_| Shape::random(&mut rng));
        let site = Site::new(&shapes, &clock, &mut rng);
        let audit = |link| Audit::new(shapes[owner(link)]);
        let mut run = Run {
            log: Log(vec![format!("seed {seed}: {shapes:#?}")]),
            site: &site,
            audits: std::array::from_fn(audit),
            clock,
            rng,
            waiters: Vec::new(),
            leases: Vec::new(),
        };
        (0..120).for_each(|_| run.step());
        run.drain();
    }
}

/// Which limiter or keyed limiter a link belongs to.
fn owner(link: usize) -> usize {
    (link.checked_sub(LIMITERS)).map_or(link, |key| LIMITERS + key / KEYS.len())
}

struct Site {
    limiters: Vec<Limiter>,
    keyed: Vec<Keyed<u64>>,
}

enum Link<'a> {
    Shared(&'a Limiter),
    Key(&'a Keyed<u64>, &'a u64),
}

impl Site {
    fn new(shapes: &[Shape], clock: &ManualClock, rng: &mut Rng) -> Self {
        let (mut limiters, mut keyed) = (Vec::new(), Vec::new());
        for shape in shapes {
            let (room, order) = random_queue(rng);
            if limiters.len() < LIMITERS {
                let builder = Limiter::builder(shape.limit()).queue(room, order);
                limiters.push(builder.clock(clock.clone()).build().unwrap());
            } else {
                let builder = Keyed::builder(shape.limit())
                    .max_keys(MAX_KEYS)
                    .queue(room, order);
                keyed.push(builder.clock(clock.clone()).build().unwrap());
            }
        }
        Self { limiters, keyed }
    }

    fn link(&self, link: usize) -> Link<'_> {
        match link.checked_sub(LIMITERS) {
            None => Link::Shared(&self.limiters[link]),
            Some(key) => Link::Key(&self.keyed[key / KEYS.len()], &KEYS[key % KEYS.len()]),
        }
    }

    fn chain(&self, parts: &Parts) -> Chain<'_, '_> {
        parts.iter().fold(Chain::new(), |chain, &(link, request)| {
            match (self.link(link), request.reserves) {
                (Link::Shared(limiter), false) => chain.take(limiter, request.permits),
                (Link::Shared(limiter), true) => chain.reserve(limiter, request.permits),
                (Link::Key(keyed, key), false) => chain.take(keyed.key(key), request.permits),
                (Link::Key(keyed, key), true) => chain.reserve(keyed.key(key), request.permits),
            }
        })
    }

    /// Available and queued.
    fn stats(&self, link: usize) -> (u64, u64) {
        let stats = match self.link(link) {
            Link::Shared(limiter) => limiter.stats(),
            Link::Key(keyed, key) => keyed.stats_of(key),
        };
        (stats.available, stats.queued)
    }
}

/// What one link should have left, going only by the grants that came out.
struct Audit {
    counter: Counter,
    reserved: u64,
    paused_until: u64,
    /// All that was charged beyond an estimate.
    overruns: u64,
}

impl Audit {
    fn new(shape: Shape) -> Self {
        Self {
            counter: Counter::new(shape, 0),
            reserved: 0,
            paused_until: 0,
            overruns: 0,
        }
    }

    fn free(&self) -> u64 {
        self.counter.available().saturating_sub(self.reserved)
    }
}

/// Each link of a chain, once, with what is asked of it.
type Parts = Vec<(usize, Request)>;

struct Waiter<'a> {
    task: Task<'a, ChainLease<'a>>,
    parts: Parts,
    token: CancelToken,
    overruns_before: [u64; LINKS],
}

struct Run<'a> {
    site: &'a Site,
    audits: [Audit; LINKS],
    clock: ManualClock,
    rng: Rng,
    waiters: Vec<Waiter<'a>>,
    leases: Vec<(ChainLease<'a>, Parts)>,
    log: Log,
}

impl<'a> Run<'a> {
    fn step(&mut self) {
        let waiter = self.rng.choice(0..self.waiters.len());
        let lease = self.rng.choice(0..self.leases.len());
        let link = self.rng.usize(..LINKS);
        match (self.rng.u8(..100), waiter, lease) {
            (0..25, ..) => self.wait(),
            (25..28, Some(waiter), _) => drop(self.waiters.swap_remove(waiter)),
            (28..31, Some(waiter), _) => self.waiters[waiter].token.cancel(),
            (31..55, _, Some(lease)) => self.finish(lease, true),
            (55..72, ..) => (0..self.rng.u8(1..15)).for_each(|_| self.tick()),
            (72..76, ..) => self.replenish(),
            (76..80, ..) => self.pause(link),
            (80..84, ..) => self.set_limit(link),
            _ => self.try_now(),
        }
        if self.rng.bool() {
            self.run_waiters();
        }
        if self.waiters.is_empty() && self.rng.bool() {
            self.check_balances();
        }
    }

    fn random_parts(&mut self) -> Parts {
        let mut links: Vec<_> = (0..LINKS).collect();
        self.rng.shuffle(&mut links);
        links.truncate(self.rng.usize(1..=5));
        let request = |link: usize| {
            let permits = (self.rng).u64(1..=self.audits[link].counter.shape.size.div_ceil(2));
            let reserves = self.rng.u8(..4) == 0;
            (link, Request::new(permits, reserves))
        };
        links.into_iter().map(request).collect()
    }

    fn overruns(&self) -> [u64; LINKS] {
        self.audits.each_ref().map(|audit| audit.overruns)
    }

    fn try_now(&mut self) {
        let parts = self.random_parts();
        let blocked = |&(link, request): &(usize, Request)| {
            let audit = &self.audits[link];
            audit.free() < request.permits || audit.counter.now < audit.paused_until
        };
        match self.site.chain(&parts).try_acquire() {
            Ok(lease) => self.audit_grant(lease, parts, self.overruns()),
            Err(refusal) if self.waiters.is_empty() => {
                assert!(blocked(&parts[refusal.link().unwrap()]), "{refusal}");
            }
            Err(_) => {}
        }
    }

    fn wait(&mut self) {
        let (parts, token) = (self.random_parts(), CancelToken::new());
        let mut request = self.site.chain(&parts).acquire().cancel_on(&token);
        if self.rng.u8(..3) == 0 {
            request = request.timeout(ms(self.rng.u64(..60)));
        }
        self.log.0.push(format!("wait for {parts:?}"));
        let waiter = Waiter {
            task: start(request),
            parts,
            token,
            overruns_before: self.overruns(),
        };
        self.run_waiter(waiter);
    }

    fn run_waiter(&mut self, mut waiter: Waiter<'a>) {
        match waiter.task.take_answer() {
            None => self.waiters.push(waiter),
            Some(Ok(lease)) => {
                assert!(!waiter.token.is_cancelled());
                self.audit_grant(lease, waiter.parts, waiter.overruns_before);
            }
            Some(Err(_)) => {}
        }
    }

    fn run_waiters(&mut self) {
        self.rng.shuffle(&mut self.waiters);
        while let Some(next) = self.waiters.iter().position(|w| w.task.is_woken()) {
            let waiter = self.waiters.swap_remove(next);
            self.run_waiter(waiter);
        }
    }

    /// A chain may pass a limit only by what others overran after it could have been chosen.
    fn audit_grant(&mut self, lease: ChainLease<'a>, parts: Parts, overruns_before: [u64; LINKS]) {
        self.log.0.push(format!("granted {parts:?}"));
        for &(
            link,
            Request {
                permits, reserves, ..
            },
        ) in &parts
        {
            let audit = &mut self.audits[link];
            let excused = audit.overruns - overruns_before[link];
            assert!(permits <= audit.free() + excused, "link {link} is passed");
            assert!(audit.counter.now >= audit.paused_until, "{link} is paused");
            match reserves {
                true => audit.reserved += permits,
                false => audit.counter.charge(permits),
            }
        }
        self.leases.push((lease, parts));
    }

    fn finish(&mut self, which: usize, settles: bool) {
        let (mut lease, parts) = self.leases.swap_remove(which);
        self.log.0.push(format!("finish {parts:?}"));
        for (
            position,
            (
                link,
                Request {
                    permits, reserves, ..
                },
            ),
        ) in parts.into_iter().enumerate()
        {
            let audit = &mut self.audits[link];
            if !reserves {
                audit.counter.release(permits);
                continue;
            }
            let mut actual = permits;
            if settles && self.rng.bool() {
                actual = self.rng.u64(..=2 * permits);
                lease.settle_at(position, actual).unwrap();
            }
            audit.reserved -= permits;
            if !audit.counter.shape.is_concurrency() {
                audit.overruns += actual.saturating_sub(permits);
                audit.counter.charge(actual);
            }
        }
    }

    fn tick(&mut self) {
        self.clock.advance(MS);
        (self.audits.iter_mut()).for_each(|audit| audit.counter.tick());
        let passer_by = self.rng.u64(100..);
        for keyed in &self.site.keyed {
            drop(keyed.try_acquire(&passer_by, 1));
        }
        if self.rng.bool() {
            self.run_waiters();
        }
    }

    fn replenish(&mut self) {
        (self.site.limiters.iter()).for_each(|limiter| _ = limiter.replenish());
        (self.site.keyed.iter()).for_each(|keyed| _ = keyed.replenish());
        (self.audits.iter_mut()).for_each(|audit| audit.counter.replenish());
    }

    fn pause(&mut self, link: usize) {
        let (millis, audit) = (self.rng.u64(..30), &mut self.audits[link]);
        self.log.0.push(format!("pause {link} for {millis}"));
        audit.paused_until = audit.paused_until.max(audit.counter.now + millis);
        match self.site.link(link) {
            Link::Shared(limiter) => limiter.pause_for(ms(millis)),
            Link::Key(keyed, key) => keyed.pause_key_for(key, ms(millis)).unwrap(),
        }
    }

    fn set_limit(&mut self, link: usize) {
        let shape = self.audits[link].counter.shape.successor(&mut self.rng);
        self.log.0.push(format!("set {link} to {shape:?}"));
        match self.site.link(link) {
            Link::Shared(limiter) => limiter.set_limit(shape.limit()).unwrap(),
            Link::Key(keyed, _) => keyed.set_limit(shape.limit()).unwrap(),
        }
        for sibling in (0..LINKS).filter(|other| owner(*other) == owner(link)) {
            self.audits[sibling].counter.set_limit(shape);
        }
    }

    fn check_balances(&self) {
        for (link, audit) in self.audits.iter().enumerate() {
            assert_eq!(self.site.stats(link), (audit.free(), 0), "link {link}");
        }
    }

    /// With no further cancelling, every waiter must be answered as leases end and time passes.
    fn drain(&mut self) {
        for millis in 0.. {
            while !self.leases.is_empty() {
                self.finish(0, false);
            }
            if self.waiters.is_empty() {
                break;
            }
            assert!(millis < 20_000, "{} chains are stuck", self.waiters.len());
            self.replenish();
            self.tick();
        }
        self.check_balances();
        assert_eq!(self.clock.until_next_timer(), None);
    }
}
