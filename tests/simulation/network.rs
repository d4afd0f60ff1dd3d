//! Carries packets between the client and the server, and brings on the schedule's trouble.

use std::{
    collections::{BTreeMap, VecDeque},
    future::poll_fn,
    pin::pin,
    sync::{Arc, Mutex, MutexGuard},
    task::{Context, Poll, Waker},
    time::Duration,
};

use tokio::time::{Instant, sleep_until};

use crate::{
    record::{Exchange, Fate, Flow, Outcome, Record},
    schedule::{Aftermath, Kind, Millis, NEVER, Schedule, Trouble},
    server::{Failure, Reply, Request, Server, Session},
};

/// The longest that TCP takes to resend what a silence has held up.
pub const RESEND: Millis = 200;

enum Event {
    Trouble(Trouble),
    /// The next request of this connection reaches the server.
    Arrive(usize),
    /// The server is done with this request of this connection.
    Finish(usize, usize),
    Deliver(usize, Reply),
    Hangup(usize),
}

/// The counts are of a connection's exchanges.
#[derive(Default)]
struct Wire {
    arrived: usize,
    finished: usize,
    delivered: usize,
    unread: VecDeque<Reply>,
    reader: Option<Waker>,
    /// The latest arrival in each direction, since packets keep their order.
    latest: [Millis; 2],
    is_hung_up: bool,
}

pub struct Network {
    pub record: Record,
    schedule: Arc<Schedule>,
    server: Server,
    wires: Vec<Wire>,
    events: BTreeMap<(Millis, u64), Event>,
    posted: u64,
    origin: Instant,
    /// The task that runs the events, and when it will next look.
    runner: Option<(Waker, Millis)>,
}

/// One run's network and server.
#[derive(Clone)]
pub struct World(Arc<Mutex<Network>>);

impl World {
    pub fn start(schedule: &Arc<Schedule>) -> Self {
        let fate = Fate {
            outcome: Outcome::Hung,
            ended: NEVER,
            leased: NEVER,
            flows: Vec::new(),
            commits: 0,
        };
        let mut network = Network {
            record: Record {
                fates: vec![fate; schedule.calls.len()],
                ..Record::default()
            },
            schedule: schedule.clone(),
            server: Server::new(schedule),
            wires: Vec::new(),
            events: BTreeMap::new(),
            posted: 0,
            origin: Instant::now(),
            runner: None,
        };
        for episode in &schedule.episodes {
            network.post(episode.span.start, Event::Trouble(episode.trouble));
        }
        let world = Self(Arc::new(Mutex::new(network)));
        tokio::spawn(world.clone().run());
        world
    }

    pub fn lock(&self) -> MutexGuard<'_, Network> {
        self.0.lock().expect("the simulation has panicked")
    }

    pub fn id(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    async fn run(self) {
        let mut timer = pin!(sleep_until(Instant::now()));
        poll_fn(|cx| {
            let mut network = self.lock();
            let now = network.now();
            network.runner = None;
            while let Some(entry) = network.events.first_entry().filter(|it| it.key().0 <= now) {
                let event = entry.remove();
                network.handle(event, now);
            }
            let next = network.events.first_key_value().map(|(key, _)| key.0);
            network.runner = Some((cx.waker().clone(), next.unwrap_or(NEVER)));
            if let Some(next) = next {
                timer.as_mut().reset(network.instant(next));
                let _ = timer.as_mut().poll(cx);
            }
            Poll::Pending
        })
        .await
    }
}

impl Network {
    pub fn now(&self) -> Millis {
        let elapsed = self.origin.elapsed();
        elapsed.as_secs() * 1_000 + u64::from(elapsed.subsec_millis())
    }

    pub fn instant(&self, time: Millis) -> Instant {
        self.origin + Duration::from_millis(time)
    }

    pub fn take_record(&mut self) -> Record {
        let mut record = self.record.clone();
        record.ended = self.now();
        for (fate, &commits) in record.fates.iter_mut().zip(&self.server.commits) {
            fate.commits = commits;
        }
        record
    }

    pub fn offend(&mut self, offence: String) {
        let now = self.now();
        self.record.offences.push((now, offence));
    }

    /// Starts a connection and its login.
    pub fn dial(&mut self, is_probe: bool) -> usize {
        let (flow, now) = (self.wires.len(), self.now());
        let is_mute =
            (self.schedule.at(now)).any(|it| it.trouble == Trouble::Silent(Aftermath::Muted));
        self.record.flows.push(Flow {
            exchanges: Vec::new(),
            broken: if is_mute { now } else { NEVER },
            is_mute,
            is_probe,
            closed: NEVER,
        });
        self.wires.push(Wire::default());
        self.server.sessions.push(None);
        self.send(flow, Request::Login);
        flow
    }

    pub fn send(&mut self, flow: usize, request: Request) {
        let sent = self.now();
        let exchange = Exchange {
            request,
            sent,
            finished: NEVER,
            replied: NEVER,
            failure: None,
        };
        self.record.flows[flow].exchanges.push(exchange);
        self.transmit(flow, Event::Arrive(flow), sent);
    }

    pub fn hang_up(&mut self, flow: usize) {
        let now = self.now();
        self.record.flows[flow].closed = now;
        self.transmit(flow, Event::Hangup(flow), now);
    }

    /// The next reply, or `None` if none is owed.
    pub fn poll_reply(&mut self, flow: usize, cx: &Context<'_>) -> Poll<Option<Reply>> {
        let wire = &mut self.wires[flow];
        if wire.unread.is_empty() && wire.delivered < self.record.flows[flow].exchanges.len() {
            wire.reader = Some(cx.waker().clone());
            return Poll::Pending;
        }
        Poll::Ready(wire.unread.pop_front())
    }

    fn post(&mut self, at: Millis, event: Event) {
        self.posted += 1;
        self.events.insert((at, self.posted), event);
        if let Some((runner, _)) = self.runner.take_if(|(_, looks_at)| at < *looks_at) {
            runner.wake();
        }
    }

    fn transmit(&mut self, flow: usize, event: Event, now: Millis) {
        let mut at = now + self.schedule.round_trip(now..now) / 2;
        while let Some(silence) =
            (self.schedule.at(at)).find(|it| matches!(it.trouble, Trouble::Silent(_)))
        {
            at = silence.span.end + (self.schedule.seed % RESEND + 67 * flow as u64) % RESEND;
        }
        let latest = &mut self.wires[flow].latest[usize::from(matches!(event, Event::Deliver(..)))];
        *latest = at.max(*latest);
        let at = *latest;
        self.post(at, event);
    }

    fn handle(&mut self, event: Event, now: Millis) {
        match event {
            Event::Trouble(trouble) => self.bring_on(trouble, now),
            Event::Finish(flow, index) if self.wires[flow].finished == index => {
                let request = self.record.flows[flow].exchanges[index].request;
                if let Request::Cancel(target) = request {
                    self.cancel(target, now);
                }
                let calls = &self.schedule.calls;
                let writes =
                    matches!(request, Request::Statement(call) if calls[call].kind.writes());
                let reply = self.server.execute(flow, request, writes, now);
                self.finish(flow, reply, now);
            }
            Event::Finish(..) => {}
            Event::Arrive(flow) | Event::Deliver(flow, _) | Event::Hangup(flow)
                if self.record.flows[flow].is_mute => {}
            Event::Arrive(flow) => {
                let wire = &mut self.wires[flow];
                wire.arrived += 1;
                if wire.arrived == wire.finished + 1 {
                    self.start_next(flow, now);
                }
            }
            Event::Deliver(flow, reply) => {
                let wire = &mut self.wires[flow];
                let exchange = &mut self.record.flows[flow].exchanges[wire.delivered];
                (exchange.replied, exchange.failure) = (now, reply.as_ref().err().copied());
                wire.delivered += 1;
                wire.unread.push_back(reply);
                wire.reader.take().into_iter().for_each(Waker::wake);
            }
            Event::Hangup(flow) => {
                let wire = &mut self.wires[flow];
                wire.is_hung_up = true;
                // The server notices only once its statement has ended.
                if wire.arrived == wire.finished {
                    self.server.end_session(flow);
                }
            }
        }
    }

    fn start_next(&mut self, flow: usize, now: Millis) {
        let index = self.wires[flow].finished;
        let request = self.record.flows[flow].exchanges[index].request;
        if request == Request::Login {
            if let Some(refusal) = self.refusal(now) {
                return self.finish(flow, Err(refusal), now);
            }
            let session = Session {
                has_logged_in: false,
                is_active: false,
                blocked_until: 0,
                changed_at: now,
                transaction: None,
            };
            self.server.sessions[flow] = Some(session);
        }
        let ends = self.end_of(request, now);
        let Some(session) = &mut self.server.sessions[flow] else {
            return self.finish(flow, Err(Failure::Reset), now);
        };
        (session.is_active, session.changed_at) = (true, now);
        session.blocked_until = match request {
            Request::Statement(call) => ends - self.schedule.calls[call].work,
            _ => now,
        };
        if ends == now {
            self.handle(Event::Finish(flow, index), now);
        } else {
            self.post(ends, Event::Finish(flow, index));
        }
    }

    fn refusal(&self, now: Millis) -> Option<Failure> {
        let sessions = || self.server.sessions.iter().flatten().count();
        let refusals = self
            .schedule
            .at(now)
            .filter_map(|episode| match episode.trouble {
                Trouble::Refused | Trouble::PortClosed => Some(Failure::Refused),
                Trouble::Full(room) if sessions() >= room => Some(Failure::Full),
                _ => None,
            });
        refusals.min_by_key(|&refusal| refusal == Failure::Full)
    }

    fn end_of(&self, request: Request, now: Millis) -> Millis {
        let schedule = &self.schedule;
        match request {
            // With the packets around it, a login takes three round trips.
            Request::Login => {
                let delays = schedule
                    .at(now)
                    .filter_map(|episode| match episode.trouble {
                        Trouble::SlowLogins(delay) => Some(delay),
                        _ => None,
                    });
                now + 2 * schedule.round_trip(now..now) + delays.max().unwrap_or(0)
            }
            Request::Statement(call) => {
                let call = schedule.calls[call];
                let waits = |trouble| trouble == Trouble::Lock && call.kind == Kind::Contended;
                let locks = schedule.at(now).filter(|episode| waits(episode.trouble));
                locks.map(|lock| lock.span.end).fold(now, Millis::max) + call.work
            }
            _ => now,
        }
    }

    fn finish(&mut self, flow: usize, reply: Reply, now: Millis) {
        if let Some(session) = &mut self.server.sessions[flow] {
            (session.is_active, session.changed_at) = (false, now);
        }
        let wire = &mut self.wires[flow];
        self.record.flows[flow].exchanges[wire.finished].finished = now;
        wire.finished += 1;
        let (has_more, is_hung_up) = (wire.finished < wire.arrived, wire.is_hung_up);
        self.transmit(flow, Event::Deliver(flow, reply), now);
        if has_more {
            self.start_next(flow, now);
        } else if is_hung_up {
            self.server.end_session(flow);
        }
    }

    fn cancel(&mut self, flow: usize, now: Millis) {
        let Some(session) = self.server.sessions[flow]
            .as_ref()
            .filter(|it| it.is_active)
        else {
            return;
        };
        let request = self.record.flows[flow].exchanges[self.wires[flow].finished].request;
        let is_awaited =
            matches!(request, Request::Statement(call) if self.record.fates[call].ended == NEVER);
        if session.transaction.is_none() || is_awaited {
            self.offend(format!(
                "{request:?} was cancelled, though it may commit or is awaited"
            ));
        }
        let reply = self.server.fail_statement(flow);
        self.finish(flow, reply, now);
    }

    fn bring_on(&mut self, trouble: Trouble, now: Millis) {
        let (one_in, mutes) = match trouble {
            Trouble::Refused | Trouble::Silent(Aftermath::Rebooted) => {
                self.server.restart();
                (1, false)
            }
            Trouble::Reset(one_in) => (one_in, false),
            Trouble::Silent(Aftermath::Muted) => (1, true),
            Trouble::Mute(one_in) => (one_in, true),
            _ => return,
        };
        for flow in (0..self.wires.len()).step_by(one_in) {
            let record = &mut self.record.flows[flow];
            let mutes_it = mutes && record.closed == NEVER;
            if mutes || self.server.sessions[flow].is_some() {
                record.broken = record.broken.min(now);
            }
            record.is_mute |= mutes_it;
            if !mutes && self.server.sessions[flow].is_some() {
                self.server.end_session(flow);
                if self.wires[flow].finished < self.wires[flow].arrived {
                    self.finish(flow, Err(Failure::Reset), now);
                }
            }
        }
    }
}
