//! tokio's readers and writers. A call that returns `Pending` drops its budget, and so holds nothing.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::Throttled;
use super::throttle::Throttle;
use crate::Limiter;

impl Throttle {
    /// Calls `transfer` with a size of up to `requested`, and charges the byte count that it returns.
    #[inline]
    fn poll_transfer(
        &mut self,
        cx: &mut Context<'_>,
        limiter: &Limiter,
        requested: usize,
        transfer: impl FnOnce(&mut Context<'_>, usize) -> Poll<io::Result<usize>>,
    ) -> Poll<io::Result<usize>> {
        let requested = requested as u64;
        let budget = match self.try_get_budget(limiter, requested) {
            Some(budget) => budget,
            None if requested == 0 => return transfer(cx, 0),
            None => ready!(self.poll_quantum(cx, limiter, requested)).map_err(io::Error::other)?,
        };
        let Poll::Ready(transferred) = transfer(cx, budget.size as usize)? else {
            self.margin = None;
            return Poll::Pending;
        };
        self.charge(budget, transferred as u64);
        Poll::Ready(Ok(transferred))
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for Throttled<T> {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        let inner = Pin::new(&mut this.inner);
        let requested = buf.remaining();
        this.read_throttle
            .poll_transfer(cx, &this.limiter, requested, |cx, size| {
                if size == requested {
                    ready!(inner.poll_read(cx, buf))?;
                } else {
                    // `ReadBuf::take` would avoid zeroing `prefix`, but advancing `buf` afterwards
                    // would need `unsafe`.
                    let mut prefix = ReadBuf::new(buf.initialize_unfilled_to(size));
                    ready!(inner.poll_read(cx, &mut prefix))?;
                    let bytes_read = prefix.filled().len();
                    buf.advance(bytes_read);
                }
                Poll::Ready(Ok(requested - buf.remaining()))
            })
            .map_ok(drop)
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for Throttled<T> {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        let this = self.get_mut();
        this.write_throttle
            .poll_transfer(cx, &this.limiter, buf.len(), |cx, size| {
                Pin::new(&mut this.inner).poll_write(cx, &buf[..size])
            })
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.get_mut().inner).poll_flush(cx)
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.get_mut().inner).poll_shutdown(cx)
    }
}
