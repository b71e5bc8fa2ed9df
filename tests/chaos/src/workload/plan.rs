//! The random choices of one request, all made before it begins.

use std::time::Duration;

use rand::RngExt;
use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use redlock::Acquire;

use super::{Habit, Mix, PERMITS, POOL, RESOURCES};
use crate::history::{Mode, Request};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Lock,
    Read,
    All,
    ReadAll,
    Reentrant,
    Permit,
}

/// When the holder asks for its fencing token and reads the counter. It writes just before it
/// lets go, so a holder that lingers past its lease makes a stale write.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Fence {
    Never,
    Early,
    Late,
}

#[derive(Clone)]
pub(super) struct Plan {
    pub kind: Kind,
    pub names: Vec<String>,
    pub ttl: Duration,
    pub waits: bool,
    pub fixed: bool,
    pub wait_at_most: Option<Duration>,
    pub hold_at_most: Option<Duration>,
    pub hold_at_least: Option<Duration>,
    pub cancel_after: Option<Duration>,
    pub stay: Duration,
    pub extend: bool,
    pub fence: Fence,
    /// Whether a re-entry outlives the guard that it re-entered.
    pub outer_first: bool,
    pub drops: bool,
    /// The holder detaches for this long, and then perhaps nobody resumes in time.
    pub detach: Option<Duration>,
    pub abandons: bool,
    /// The task resumes the latest handle even if that is used up.
    pub resumes_any: bool,
    pub think: Duration,
}

impl Plan {
    pub fn draw(rng: &mut StdRng, mix: &Mix, suffix: &str) -> Self {
        let alike = mix.alike > 0.0 && rng.random_bool(mix.alike);
        let kind = match rng.random_range(0..10) {
            0..8 if mix.habit == Some(Habit::Read) => Kind::Read,
            0..3 if alike => Kind::Permit,
            _ if alike => Kind::Lock,
            0..4 => Kind::Lock,
            4 if rng.random() => Kind::ReadAll,
            4..6 => Kind::Read,
            6 => Kind::All,
            7 => Kind::Reentrant,
            _ => Kind::Permit,
        };
        let mut names = RESOURCES[..mix.resources].to_vec();
        names.shuffle(rng);
        match kind {
            Kind::Permit => names = vec![POOL],
            Kind::All | Kind::ReadAll => names.truncate(rng.random_range(2..=RESOURCES.len())),
            _ => names.truncate(1),
        }
        // A lease that was passed on has only what is left of its validity. To show that, its holder
        // must stay until a rival can have it, which a short TTL makes cheap.
        let expires = alike && mix.short_ttl < mix.hold * 50 && rng.random_bool(0.1);
        let lingers = rng.random_bool(mix.lingering);
        let long = !lingers && !alike && rng.random_bool(0.25);
        let waits = alike || rng.random_bool(0.8);
        let short = mix.short_ttl;
        Self {
            kind,
            names: names.iter().map(|&name| [name, suffix].concat()).collect(),
            ttl: if long { mix.long_ttl } else { short },
            waits,
            fixed: expires || rng.random_bool(0.4),
            wait_at_most: sometimes(rng, 0.2, short).filter(|_| waits),
            hold_at_most: sometimes(rng, 0.1, short)
                .filter(|_| !alike)
                .map(|extra| short / 2 + extra),
            hold_at_least: sometimes(rng, 0.03, mix.hold * 4).filter(|_| !alike),
            // Squared, so that many land inside the first round.
            cancel_after: (rng.random_bool(0.1))
                .then(|| (mix.hold * 4).mul_f64(rng.random::<f64>() * rng.random::<f64>())),
            stay: if expires {
                short
            } else {
                up_to(rng, if lingers { short * 2 } else { mix.hold })
            },
            extend: !expires && rng.random_bool(0.2),
            fence: match rng.random_range(0..4) {
                0 => Fence::Never,
                1 => Fence::Late,
                _ => Fence::Early,
            },
            outer_first: rng.random(),
            drops: rng.random_bool(0.3),
            detach: sometimes(rng, 0.05, short / 2).map(|extra| short / 2 + extra),
            abandons: rng.random_bool(0.05),
            resumes_any: rng.random_bool(if mix.habit == Some(Habit::RetryHandles) {
                0.8
            } else {
                0.05
            }),
            think: up_to(rng, mix.think),
        }
    }

    pub fn modify<T: 'static>(&self, mut call: Acquire<T>) -> Acquire<T> {
        if self.fixed {
            call = call.fixed();
        }
        if let Some(limit) = self.wait_at_most {
            call = call.wait_at_most(limit);
        }
        if let Some(limit) = self.hold_at_most {
            call = call.hold_at_most(limit.max(self.hold_at_least.unwrap_or_default()));
        }
        if let Some(minimum) = self.hold_at_least {
            call = call.hold_at_least(minimum);
        }
        call
    }

    pub fn request(&self) -> Request {
        Request {
            resources: self.names.clone(),
            mode: match self.kind {
                Kind::Read | Kind::ReadAll => Mode::Read,
                Kind::Permit => Mode::Permit(PERMITS),
                _ => Mode::Exclusive,
            },
            waits: self.waits,
        }
    }
}

fn up_to(rng: &mut StdRng, most: Duration) -> Duration {
    most.mul_f64(rng.random())
}

fn sometimes(rng: &mut StdRng, chance: f64, most: Duration) -> Option<Duration> {
    rng.random_bool(chance).then(|| up_to(rng, most))
}
