//! Throttled readers, writers and streams, on a manual clock and on tokio's paused one.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use permitbook::io::Throttled;
use permitbook::{Clock, Limiter, ManualClock, Reason, Refusal};

const MS: Duration = Duration::from_millis(1);

fn limiter(limit: &str, clock: impl Clock) -> Limiter {
    let builder = Limiter::builder(limit.parse().unwrap());
    builder.clock(clock).build().unwrap()
}

fn reason(error: io::Error) -> Reason {
    error.downcast::<Refusal>().unwrap().reason()
}

fn pattern(length: usize) -> Vec<u8> {
    (0..length).map(|at| (at % 251) as u8).collect()
}

/// Runs `work` on a thread, and moves the clock whenever that waits for the limiter.
fn drive<T: Send>(clock: &ManualClock, limiter: &Limiter, work: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| {
        let worker = scope.spawn(work);
        while !worker.is_finished() {
            match limiter.stats().queued {
                0 => thread::yield_now(),
                _ => clock.advance(MS),
            }
        }
        worker.join().unwrap()
    })
}

/// A writer that does what its closure says with each buffer.
struct Sink<F>(F);

impl<F: FnMut(&[u8]) -> io::Result<usize>> Write for Sink<F> {
    fn write(&mut self, buf: &[u8]) -> io::Result<usize> {
        self.0(buf)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Checks moves of `(milliseconds, bytes)` against 1 MB/s with a burst of 100 kB.
#[track_caller]
fn assert_paced_at_a_megabyte_a_second(moves: &[(u128, usize)], total: usize) {
    let mut moved = 0;
    for &(ms, bytes) in moves {
        moved += bytes;
        let allowed = 100_000 + 1_000 * ms as usize;
        assert!(bytes <= 50_000, "{bytes} bytes in one call");
        assert!(moved <= allowed, "{moved} bytes at {ms} ms is too fast");
        assert!(moved + 100_000 >= allowed, "{moved} bytes at {ms} ms lags");
    }
    assert_eq!(moved, total);
}

#[test]
fn one_write_all_of_5_mb_is_paced_throughout() {
    let clock = ManualClock::new();
    let limiter = limiter("1MB/s", clock.clone());
    let (data, mut copy, mut moves) = (pattern(5_000_000), Vec::new(), Vec::new());
    let sink = Sink(|buf: &[u8]| {
        moves.push((clock.now().as_millis(), buf.len()));
        copy.write(buf)
    });
    let mut writer = Throttled::new(sink, limiter.clone());
    drive(&clock, &limiter, move || writer.write_all(&data)).unwrap();

    assert_paced_at_a_megabyte_a_second(&moves, 5_000_000);
    assert_eq!(clock.now(), 4_900 * MS);
    assert!(copy == pattern(5_000_000));
}

#[test]
fn reads_are_paced_whatever_the_buffer() {
    for size in [1_000, 8_192, 1 << 20] {
        let clock = ManualClock::new();
        let limiter = limiter("1MB/s", clock.clone());
        let (data, mut copy, mut moves) = (pattern(1_000_000), Vec::new(), Vec::new());
        let mut reader = Throttled::new(&data[..], limiter.clone());
        drive(&clock, &limiter, || {
            let mut buf = vec![0; size];
            while let read @ 1.. = reader.read(&mut buf).unwrap() {
                moves.push((clock.now().as_millis(), read));
                copy.extend_from_slice(&buf[..read]);
            }
        });
        assert_paced_at_a_megabyte_a_second(&moves, data.len());
        assert!(copy == data);
    }
}

#[test]
fn threads_on_real_sockets_never_get_ahead_of_their_shared_limit() {
    let clock = ManualClock::new();
    let limiter = limiter("1MB/s", clock.clone());
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (data, received) = (pattern(250_000), AtomicUsize::new(0));
    let transfer = || {
        let mut sender = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let data = &data;
        thread::scope(|scope| {
            scope.spawn(move || sender.write_all(data).unwrap());
            let mut reader = Throttled::new(listener.accept().unwrap().0, limiter.clone());
            let (mut buf, mut copy) = (vec![0; 1 << 16], Vec::new());
            while let read @ 1.. = reader.read(&mut buf).unwrap() {
                let total = received.fetch_add(read, SeqCst) + read;
                // Each of the other three threads may overlap this one by a call.
                let allowed = 100_000 + 1_000 * clock.now().as_millis() as usize;
                assert!(total <= allowed + 3 * 50_000);
                copy.extend_from_slice(&buf[..read]);
            }
            assert!(copy == *data);
        });
    };
    drive(&clock, &limiter, || {
        thread::scope(|scope| (0..4).for_each(|_| _ = scope.spawn(transfer)));
    });
    assert_eq!(received.into_inner(), 1_000_000);
}

#[test]
fn short_failed_and_panicking_calls_are_charged_only_what_moved() {
    let limiter = limiter("1MB/s", ManualClock::new());
    let write = |result: fn(&[u8]) -> io::Result<usize>| {
        Throttled::new(Sink(result), limiter.clone()).write(&[0; 1_000])
    };
    assert_eq!(write(|_| Ok(10)).unwrap(), 10);
    assert!(write(|_| Err(io::ErrorKind::WouldBlock.into())).is_err());
    assert!(thread::scope(|scope| scope.spawn(|| write(|_| panic!())).join()).is_err());
    let reader = Throttled::new(&b"seven.."[..], limiter.clone());
    assert_eq!(io::read_to_string(reader).unwrap(), "seven..");

    assert_eq!(limiter.stats().available, 100_000 - 17);
}

#[test]
fn a_blocked_write_gives_its_permits_up_and_is_charged_when_it_ends() {
    let clock = ManualClock::new();
    let limiter = limiter("1MB/s", clock.clone());
    let ((entered, blocked), (unblock, released)) = (mpsc::channel(), mpsc::channel::<()>());
    let socket = Sink(move |buf: &[u8]| {
        entered.send(()).unwrap();
        let _ = released.recv();
        Ok(buf.len())
    });
    let mut writer = Throttled::new(socket, limiter.clone());
    let writing = thread::spawn(move || writer.write(&[0; 30_000]).unwrap());

    blocked.recv().unwrap();
    clock.advance(50 * MS);
    assert_eq!(limiter.stats().available, 100_000);
    drop(unblock);
    assert_eq!(writing.join().unwrap(), 30_000);
    assert_eq!(limiter.stats().available, 70_000);
}

#[test]
fn a_write_in_the_middle_of_a_turn_keeps_its_permits_from_others() {
    for (limit, size) in [("at most 100kB/h", 10), ("1MB/s", 40_000)] {
        let limiter = limiter(limit, ManualClock::new());
        // While a write is under way, someone else takes all that is free.
        let mut taken = 0;
        let socket = Sink(|buf: &[u8]| {
            if buf.len() == size {
                taken = limiter.stats().available;
                drop(limiter.try_acquire(taken).unwrap());
            }
            Ok(buf.len())
        });
        let mut writer = Throttled::new(socket, limiter.clone());
        writer.write_all(b"head").unwrap();
        writer.write_all(&pattern(size)).unwrap();
        assert_eq!(4 + size + taken as usize, 100_000, "{limit}");
    }
}

#[test]
fn every_kind_of_limit_carries_more_than_it_holds() {
    for (limit, seconds) in [
        ("rate 100/s, burst 1", 3),
        ("100/s", 3),
        ("fixed window 101/s", 2),
        ("token bucket 50/500ms, burst 100", 2),
        ("sliding window 100/s, 4 segments", 3),
        ("2 at a time", 0),
    ] {
        let clock = ManualClock::new();
        let limiter = limiter(limit, clock.clone());
        let mut writer = Throttled::new(Vec::new(), limiter.clone());
        drive(&clock, &limiter, || writer.write_all(&pattern(301))).unwrap();
        assert_eq!(clock.now().as_secs(), seconds, "{limit}");
        assert_eq!(writer.into_inner(), pattern(301));
    }
}

#[test]
fn a_closed_limiter_fails_the_next_call_and_loses_no_bytes() {
    let limiter = limiter("1MB/s", ManualClock::new());
    let mut writer = Throttled::new(Vec::new(), limiter.clone());
    let mut reader = Throttled::new(&b"abcd"[..], limiter.clone());
    writer.write_all(b"ab").unwrap();
    limiter.close();

    assert_eq!(reason(writer.write(b"cd").unwrap_err()), Reason::Closed);
    assert_eq!(writer.get_ref(), b"ab");
    assert_eq!(
        reason(reader.read(&mut [0; 2]).unwrap_err()),
        Reason::Closed
    );
    assert_eq!(reader.get_ref(), b"abcd");
}

/// A blocking writer with its own limit, if any, and the size of its buffer.
type WriterConfig<'a> = (Option<&'a str>, usize);

#[derive(Clone, Copy, Debug)]
enum SharedLayer {
    Outer,
    Inner,
}

/// Runs each writer on a thread under `shared_limit`, whose quantum is `shared_quantum`. Returns
/// the bytes per second of each, measured for 6 s after a warm-up of 1 s.
fn measure_writer_rates(
    shared_limit: &str,
    shared_quantum: u64,
    shared_layer: SharedLayer,
    writers: &[WriterConfig<'_>],
) -> Vec<usize> {
    let clock = ManualClock::new();
    let shared = limiter(shared_limit, clock.clone());
    let own_limiters: Vec<_> = writers
        .iter()
        .map(|(limit, _)| limiter(limit.unwrap_or("1000GB/s"), clock.clone()))
        .collect();
    let run_writer = |own: &Limiter, buffer_size: usize| {
        let mut byte_count = 0;
        let sink = Sink(|buf: &[u8]| {
            if clock.now() > 1_000 * MS {
                byte_count += buf.len();
            }
            Ok(buf.len())
        });
        let (inner, outer) = match shared_layer {
            SharedLayer::Outer => (own, &shared),
            SharedLayer::Inner => (&shared, own),
        };
        let mut writer = Throttled::new(Throttled::new(sink, inner.clone()), outer.clone());
        let buffer = vec![0; buffer_size];
        while writer.write_all(&buffer).is_ok() {}
        byte_count / 6
    };
    // A thread that is queued on its own limiter stays there until the clock advances, so those
    // limiters are read first.
    let count_queued_threads = || {
        let own_count = own_limiters.iter().filter(|own| own.stats().queued > 0);
        own_count.count() + (shared.stats().queued / shared_quantum) as usize
    };
    thread::scope(|scope| {
        let threads: Vec<_> = own_limiters
            .iter()
            .zip(writers)
            .map(|(own, &(_, buffer_size))| scope.spawn(move || run_writer(own, buffer_size)))
            .collect();
        loop {
            while count_queued_threads() < writers.len() {
                thread::yield_now();
            }
            if clock.now() >= 7_000 * MS {
                break;
            }
            // The step does not divide a quantum, so threads wake late, as on a real clock.
            clock.advance(Duration::from_micros(3_100));
        }
        own_limiters.iter().for_each(Limiter::close);
        shared.close();
        let rates = threads.into_iter().map(|thread| thread.join().unwrap());
        rates.collect()
    })
}

#[test]
fn writers_wrapped_twice_reach_their_own_limits_in_either_order() {
    for (shared_limit, quantum) in [("1MB/s", 50_000), ("1MB/s, burst 20kB", 10_000)] {
        for layer in [SharedLayer::Outer, SharedLayer::Inner] {
            for buffer_size in [500, 8_192, 1 << 20] {
                let writers = [(Some("20kB/s"), buffer_size); 40];
                let rates = measure_writer_rates(shared_limit, quantum, layer, &writers);
                let total: usize = rates.iter().sum();
                assert!(
                    (760_000..=820_000).contains(&total),
                    "{total} B/s under {shared_limit}, {layer:?}, with {buffer_size} B buffers"
                );
            }
        }
    }
}

#[test]
fn blocking_writers_get_equal_shares_of_a_shared_bottleneck() {
    let unlimited = [100, 1_000, 8_192, 65_536, 1 << 20].map(|size| (None, size));
    let limited = [(Some("400kB/s"), 1 << 20); 5];
    for layer in [SharedLayer::Outer, SharedLayer::Inner] {
        for writers in [unlimited, limited] {
            let rates = measure_writer_rates("1MB/s", 50_000, layer, &writers);
            assert!(
                rates.iter().all(|rate| (160_000..=240_000).contains(rate)),
                "{rates:?} B/s for {writers:?}, {layer:?}"
            );
        }
    }
}

#[test]
fn write_size_shrinks_after_a_short_write_and_grows_back() {
    let limiter = limiter("at most 5MB/s", ManualClock::new());
    let mut sizes = Vec::new();
    let sink = Sink(|buf: &[u8]| {
        sizes.push(buf.len());
        Ok(if sizes.len() == 1 { 2_000 } else { buf.len() })
    });
    let mut writer = Throttled::new(sink, limiter);
    writer.write_all(&pattern(1_000_000)).unwrap();
    assert_eq!(sizes[..3], [50_000, 2_000, 2_500]);
    assert!(sizes[3..].contains(&50_000), "{sizes:?}");
}

#[test]
fn a_stalled_write_expires_50_ms_after_its_own_start() {
    let clock = ManualClock::new();
    let limiter = limiter("at most 1MB/h", clock.clone());
    let sink = Sink(|buf: &[u8]| {
        if buf.len() == 2_000 {
            // The timer that the first write set fires during this step.
            clock.advance(49 * MS);
            assert_eq!(limiter.stats().available, 997_000);
            clock.advance(MS);
            assert_eq!(limiter.stats().available, 999_000);
        }
        Ok(buf.len())
    });
    let mut writer = Throttled::new(sink, limiter.clone());
    writer.write_all(&[0; 1_000]).unwrap();
    clock.advance(30 * MS);
    writer.write_all(&[0; 2_000]).unwrap();
    assert_eq!(limiter.stats().available, 997_000);

    writer.write_all(&[0; 1_000]).unwrap();
    drop(writer);
    assert_eq!(clock.until_next_timer(), None);
}

#[test]
fn a_large_write_that_fails_or_panics_cancels_its_reservation() {
    type WriteFn = fn(&[u8]) -> io::Result<usize>;
    let limiter = limiter("1MB/s", ManualClock::new());
    let results: [WriteFn; 2] = [|_| Err(io::ErrorKind::TimedOut.into()), |_| panic!()];
    for result in results {
        let mut writer = Throttled::new(Sink(result), limiter.clone());
        let outcome = thread::scope(|scope| scope.spawn(|| writer.write(&[0; 30_000])).join());
        assert!(!matches!(outcome, Ok(Ok(_))));
        assert_eq!(limiter.stats().available, 100_000);
    }
}

#[cfg(feature = "tokio")]
mod with_tokio {
    use futures_util::FutureExt;
    use permitbook::{ManualClock, TokioClock};
    use tokio::io::{AsyncReadExt, AsyncWriteExt, duplex, sink};
    use tokio::time::{Instant, sleep, timeout};

    use super::{Limiter, MS, Throttled, assert_paced_at_a_megabyte_a_second, pattern};

    pub fn limiter(limit: &str) -> Limiter {
        super::limiter(limit, TokioClock::current())
    }

    /// How many bytes go through in `ms`, with a buffer of `size`.
    async fn write_for(ms: u32, size: usize, limiter: Limiter) -> usize {
        let (mut writer, buf, mut total) = (Throttled::new(sink(), limiter), vec![0; size], 0);
        let writing = async {
            loop {
                total += writer.write(&buf).await.unwrap();
            }
        };
        let _ = timeout(ms * MS + MS / 2, writing).await;
        total
    }

    #[tokio::test(start_paused = true)]
    async fn writes_and_reads_are_paced_throughout() {
        let (data, start) = (pattern(5_000_000), Instant::now());
        let mut reader = Throttled::new(&data[..], limiter("1MB/s"));
        let (mut copy, mut moves) = (Vec::with_capacity(data.len() + 1), Vec::new());
        while let read @ 1.. = reader.read_buf(&mut copy).await.unwrap() {
            moves.push((start.elapsed().as_millis(), read));
        }
        assert_paced_at_a_megabyte_a_second(&moves, data.len());
        assert!(copy == data);

        assert_eq!(
            write_for(2_000, 5_000_000, limiter("1MB/s")).await,
            2_100_000
        );
    }

    #[tokio::test(start_paused = true)]
    async fn streams_get_equal_shares_whatever_their_buffers() {
        let limiter = limiter("1MB/s");
        let sizes = [100, 1_000, 8_192, 65_536, 1 << 22];
        let writers = sizes.map(|size| tokio::spawn(write_for(10_000, size, limiter.clone())));
        let mut total = 0;
        for writer in writers {
            let share = writer.await.unwrap();
            assert!((1_900_000..=2_150_000).contains(&share), "{share}");
            total += share;
        }
        assert_eq!(total, 10_100_000);
    }

    #[test]
    fn a_busy_writer_that_wakes_late_keeps_its_quantum_until_it_is_idle_or_dropped() {
        for is_dropped in [false, true] {
            let clock = ManualClock::new();
            let limiter = super::limiter("1MB/s, starting with 50kB", clock.clone());
            let mut writer = Throttled::new(Vec::new(), limiter.clone());
            assert!(writer.write_all(&[0; 50_000]).now_or_never().is_some());
            assert!(writer.write_all(&[0; 100]).now_or_never().is_none());
            let mut next_waiter = limiter.acquire(50_000);
            assert!((&mut next_waiter).now_or_never().is_none());

            clock.advance(53 * MS);
            for _ in 0..10 {
                assert!(writer.write_all(&[0; 100]).now_or_never().is_some());
            }
            assert!((&mut next_waiter).now_or_never().is_none());
            if is_dropped {
                drop(writer);
            } else {
                clock.advance(5 * MS);
            }
            assert!(next_waiter.now_or_never().is_some());
        }
    }

    #[tokio::test(start_paused = true)]
    async fn many_short_streams_cannot_pass_the_limit() {
        let (limiter, start) = (limiter("1MB/s"), Instant::now());
        let mut writers = tokio::task::JoinSet::new();
        for _ in 0..1_000 {
            let mut writer = Throttled::new(sink(), limiter.clone());
            writers.spawn(async move { writer.write_all(&[0; 1_000]).await.unwrap() });
        }
        writers.join_all().await;
        assert!((900 * MS..=950 * MS).contains(&start.elapsed()));
    }

    #[tokio::test(start_paused = true)]
    async fn streams_that_are_not_ready_hold_nothing() {
        let limiter = limiter("1MB/s");
        let (near, _far) = duplex(10);
        let (mut reader, mut writer) = tokio::io::split(Throttled::new(near, limiter.clone()));
        let mut buf = [0; 100];
        tokio::select! {
            biased;
            _ = reader.read(&mut buf) => panic!("nothing was sent"),
            _ = writer.write_all(&[0; 100]) => panic!("the pipe is full"),
            () = async {} => assert_eq!(limiter.stats().available, 100_000 - 10),
        }
    }

    #[tokio::test(start_paused = true)]
    async fn writes_cancelled_in_the_queue_do_not_stop_the_others() {
        let limiter = limiter("1MB/s, starting with 0");
        let mut idle = [(); 4].map(|()| Throttled::new(Vec::new(), limiter.clone()));
        for writer in &mut idle {
            assert!(timeout(MS, writer.write(b"late")).await.is_err());
        }
        assert!(write_for(1_000, 1 << 20, limiter.clone()).await >= 850_000);

        for writer in &mut idle {
            writer.write_all(b"again").await.unwrap();
            assert_eq!(writer.get_ref(), b"again");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_waiting_writer_follows_a_limit_lowered_below_its_turn() {
        let limiter = limiter("1MB/s, starting with 0");
        let writer = tokio::spawn(write_for(10_000, 1 << 20, limiter.clone()));
        sleep(MS).await;
        limiter
            .set_limit("fixed window 1kB/2s".parse().unwrap())
            .unwrap();
        assert_eq!(writer.await.unwrap(), 5_000);
    }

    #[tokio::test(start_paused = true)]
    async fn a_pause_stops_a_writer_in_the_middle_of_its_turn() {
        let (limiter, start) = (limiter("1MB/s"), Instant::now());
        let mut writer = Throttled::new(sink(), limiter.clone());
        writer.write_all(b"before").await.unwrap();
        limiter.pause_for(700 * MS);
        writer.write_all(b"after").await.unwrap();
        assert_eq!(start.elapsed(), 700 * MS);
    }
}

#[cfg(all(feature = "stream", feature = "tokio"))]
mod streams {
    use futures_util::StreamExt;
    use futures_util::stream::iter;
    use permitbook::Order;
    use permitbook::io::ThrottledStream;
    use tokio::time::{Instant, sleep, timeout};

    use super::with_tokio::limiter;
    use super::{MS, Reason};

    #[tokio::test(start_paused = true)]
    async fn items_go_at_the_rate_and_the_end_costs_nothing() {
        let start = Instant::now();
        let stream = ThrottledStream::new(iter(0..3), limiter("rate 1/s"));
        let timed = stream.map(|item| (item.unwrap(), start.elapsed().as_millis()));
        assert_eq!(
            timed.collect::<Vec<_>>().await,
            [(0, 0), (1, 1_000), (2, 2_000)]
        );
        assert_eq!(start.elapsed(), 2_000 * MS);
    }

    #[tokio::test(start_paused = true)]
    async fn an_item_larger_than_the_limit_is_paid_in_parts_and_survives_cancellation() {
        let start = Instant::now();
        let mut stream = ThrottledStream::weighted(iter([1_100_000]), limiter("1MB/s"), |&n| n);
        assert!(timeout(500 * MS, stream.next()).await.is_err());
        assert_eq!(stream.next().await, Some(Ok(1_100_000)));
        assert_eq!(start.elapsed(), 1_000 * MS);
    }

    #[tokio::test(start_paused = true)]
    async fn closing_is_reported_once_and_the_item_is_kept() {
        let limiter = limiter("1/s");
        let mut stream = ThrottledStream::new(iter(0..3), limiter.clone());
        limiter.close();
        assert_eq!(stream.next().await, Some(Err(Reason::Closed.into())));
        assert_eq!(stream.next().await, None);
        assert_eq!(stream.into_parts().0, Some(0));
    }

    #[tokio::test(start_paused = true)]
    async fn a_concurrency_limit_is_reported_once_and_no_item_is_taken() {
        let mut stream = ThrottledStream::new(iter(0..64), limiter("4 at a time"));
        assert_eq!(stream.next().await, Some(Err(Reason::Unsupported.into())));
        assert_eq!(stream.next().await, None);
        let (item, rest) = stream.into_parts();
        assert_eq!((item, rest.count().await), (None, 64));
    }

    #[tokio::test(start_paused = true)]
    async fn a_full_queue_is_reported_once_per_item_and_the_stream_continues() {
        let start = Instant::now();
        let limiter = limiter("rate 2/s, burst 1");
        limiter.set_queue(0, Order::OldestFirst);
        let stream = ThrottledStream::weighted(iter([1, 1, 3]), limiter, |&cost| cost);
        let results = stream.map(|result| result.map_err(|refusal| refusal.reason()));
        let full = Err(Reason::QueueFull);
        assert_eq!(
            results.take(10).collect::<Vec<_>>().await,
            [Ok(1), full, Ok(1), full, Ok(3)]
        );
        assert_eq!(start.elapsed(), 2_000 * MS);
    }

    #[tokio::test(start_paused = true)]
    async fn a_retrying_stream_notices_replenish_and_close() {
        let limiter = limiter("fixed window 1/h, manual");
        limiter.set_queue(0, Order::OldestFirst);
        let stream = ThrottledStream::new(iter(0..3), limiter.clone());
        let results = stream.map(|result| result.map_err(|refusal| refusal.reason()));
        let control = async {
            sleep(2_500 * MS).await;
            limiter.replenish();
            sleep(2_000 * MS).await;
            limiter.close();
        };
        let (results, ()) = tokio::join!(results.take(10).collect::<Vec<_>>(), control);
        let full = Err(Reason::QueueFull);
        assert_eq!(results, [Ok(0), full, Ok(1), full, Err(Reason::Closed)]);
    }

    #[test]
    fn wrappers_are_send_sync_and_unpin() {
        fn assert_auto_traits<T: Send + Sync + Unpin>() {}
        assert_auto_traits::<super::Throttled<Vec<u8>>>();
        assert_auto_traits::<ThrottledStream<futures_util::stream::Empty<u8>>>();
    }
}
