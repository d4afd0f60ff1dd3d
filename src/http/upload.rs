//! Tells the time that a request spends waiting for its client from the time that the service takes.

use std::{
    any::Any,
    pin::Pin,
    sync::{Arc, Mutex},
    task::{Context, Poll},
    time::Duration,
};

use axum::{
    body::{Body, Bytes, HttpBody},
    http::Request,
};
use http_body::{Frame, SizeHint};
use tokio::time::Instant;

use crate::{
    breaker::{Alarm, lock},
    error::BoxError,
};

/// How long a client may keep a trial waiting before another request gets its slot.
const GRACE: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, Default, PartialEq)]
enum Client {
    #[default]
    NeverAwaited,
    Awaited,
    AwaitedUntil(Instant),
}

/// What is known of a request's body.
pub struct Upload {
    client: Option<Arc<Mutex<Client>>>,
    /// It may have a body, of a type that cannot be watched.
    is_opaque: bool,
    grace: Option<Alarm>,
}

impl Upload {
    #[inline]
    pub fn watch<B: 'static>(request: &mut Request<B>) -> Self {
        let may_have_body = !request.method().is_safe();
        let body = (request.body_mut() as &mut dyn Any).downcast_mut::<Body>();
        let is_opaque = may_have_body && body.is_none();
        let client = body.filter(|body| !body.is_end_stream()).map(|body| {
            let client = Arc::<Mutex<Client>>::default();
            *body = Body::new(Watched { body: std::mem::take(body), client: client.clone() });
            client
        });
        Self { client, is_opaque, grace: None }
    }

    #[inline]
    fn client(&self) -> Client {
        self.client.as_ref().map_or(Client::NeverAwaited, |client| *lock(client))
    }

    /// The part of `elapsed` since the service last had to wait for the client.
    #[inline]
    pub fn service_time(&self, elapsed: Duration) -> Duration {
        match self.client() {
            Client::NeverAwaited => elapsed,
            Client::Awaited => Duration::ZERO,
            Client::AwaitedUntil(then) => then.elapsed(),
        }
    }

    /// Whether the client may be why a request ran out of time after `elapsed`.
    pub fn excuses_timeout(&self, elapsed: Duration) -> bool {
        self.is_opaque || self.service_time(elapsed) < elapsed / 2
    }

    /// Ready once the client is found to be holding the request up.
    pub fn poll_stalled(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if self.client() != Client::Awaited {
            return Poll::Pending;
        }
        self.grace.get_or_insert_with(|| Alarm::at(Instant::now() + GRACE)).poll(cx)
    }
}

struct Watched {
    body: Body,
    client: Arc<Mutex<Client>>,
}

impl HttpBody for Watched {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        // The new `Body` wraps it again, and axum looks only two layers deep for a size limit's error.
        let frame = Pin::new(&mut self.body).poll_frame(cx).map_err(axum::Error::into_inner);
        let mut client = lock(&self.client);
        if frame.is_pending() {
            *client = Client::Awaited;
        } else if *client == Client::Awaited {
            *client = Client::AwaitedUntil(Instant::now());
        }
        frame
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
