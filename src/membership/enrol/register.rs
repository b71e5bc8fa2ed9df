//! The register: which clients may have a valid lease, and until when.
//!
//! It is a set of records that only grows and expires, so copies of any age merge by union. A
//! client never edits its enrolment. It withdraws one version and enrols the next, and the
//! withdrawal lasts as long as any copy of the old version can.

use std::collections::{BTreeMap, BTreeSet};

use crate::time::Moment;

/// The most records that a client keeps of other clients: about 16 MB with the longest labels.
const RECORDS: usize = 50_000;

/// One version of one client's enrolment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::membership) struct Version {
    pub client: u64,
    pub number: u64,
}

impl Version {
    /// The record that enrols `holder` under this version.
    pub fn enrolment(self, holder: &str) -> String {
        format!("{}:{holder}", self.withdrawal())
    }

    /// The record that voids this version and all before it. A report has the same form.
    pub fn withdrawal(self) -> String {
        format!("{:016x}:{}", self.client, self.number)
    }

    /// Takes a record apart. Only an enrolment has a holder.
    pub fn parse(record: &str) -> Option<(Self, Option<&str>)> {
        let mut parts = record.splitn(3, ':');
        let client = u64::from_str_radix(parts.next()?, 16).ok()?;
        Some((Self { client, number: parts.next()?.parse().ok()? }, parts.next()))
    }
}

/// For each client, the latest version that it has withdrawn, or reported under.
#[derive(Clone, Debug, Default)]
pub(in crate::membership) struct Settled(BTreeMap<u64, u64>);

impl Settled {
    pub fn covers(&self, version: Version) -> bool {
        self.0.get(&version.client).is_some_and(|&number| number >= version.number)
    }
}

impl FromIterator<Version> for Settled {
    fn from_iter<I: IntoIterator<Item = Version>>(versions: I) -> Self {
        let mut latest = BTreeMap::new();
        for Version { client, number } in versions {
            latest.entry(client).and_modify(|known| *known = number.max(*known)).or_insert(number);
        }
        Self(latest)
    }
}

/// The records of two reads in a row, each of which took several calls.
///
/// A client that starts a new version between two calls can show a read its withdrawal, and not the
/// enrolment that came with it. The second read has that enrolment, unless it is torn in turn. So a
/// client's withdrawals are left out if the second read has one that the first lacks.
pub(super) fn untorn(
    first: Vec<(String, Moment)>,
    second: Vec<(String, Moment)>,
) -> Vec<(String, Moment)> {
    let withdrawn = |(record, _): &(String, Moment)| match Version::parse(record) {
        Some((version, None)) => Some(version),
        _ => None,
    };
    let known: Settled = first.iter().filter_map(withdrawn).collect();
    let news = second.iter().filter_map(withdrawn).filter(|&version| !known.covers(version));
    let changing: BTreeSet<u64> = news.map(|version| version.client).collect();
    let mut records = [first, second].concat();
    records.retain(|record| withdrawn(record).is_none_or(|old| !changing.contains(&old.client)));
    records
}

/// A client that may have a valid lease.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(in crate::membership) struct Enrolled {
    /// Its latest version.
    pub version: Version,
    pub holder: String,
    /// When the last of its enrolments ends.
    pub until: Moment,
}

/// Records, each with its end on this client's clock.
#[derive(Clone, Debug, Default)]
pub(in crate::membership) struct Register(BTreeMap<String, Moment>);

impl Register {
    /// Adds a record, or lengthens it. Text that is no record is ignored.
    pub fn add(&mut self, record: String, until: Moment, now: Moment) {
        if let Some(known) = self.0.get_mut(&record) {
            *known = until.max(*known);
        } else if Version::parse(&record).is_some() {
            self.0.insert(record, until);
            if self.0.len() > RECORDS + RECORDS / 4 {
                self.trim(now);
            }
        }
    }

    /// Drops what has ended or is withdrawn. Past the bound it drops withdrawals first: without one
    /// a client is waited for in vain, but without an enrolment it is not waited for at all.
    pub fn trim(&mut self, now: Moment) {
        let withdrawn = self.withdrawn();
        let version =
            |record: &str| Version::parse(record).and_then(|(v, holder)| holder.and(Some(v)));
        self.0.retain(|record, until| {
            *until > now && version(record).is_none_or(|enrolled| !withdrawn.covers(enrolled))
        });
        let mut excess = self.0.len().saturating_sub(RECORDS);
        self.0.retain(|record, _| {
            let goes = excess > 0 && version(record).is_none();
            excess -= usize::from(goes);
            !goes
        });
        while self.0.len() > RECORDS {
            self.0.pop_last();
        }
    }

    /// The records that have not ended, each with its end.
    pub fn records(&self, now: Moment) -> Vec<(String, Moment)> {
        let live = self.0.iter().filter(|(_, until)| **until > now);
        live.map(|(record, until)| (record.clone(), *until)).collect()
    }

    fn withdrawn(&self) -> Settled {
        let records = self.0.keys().filter_map(|record| Version::parse(record));
        records.filter_map(|(version, holder)| holder.is_none().then_some(version)).collect()
    }

    /// The clients whose enrolment stands at `now`.
    pub fn enrolled(&self, now: Moment) -> Vec<Enrolled> {
        let (withdrawn, mut clients) = (self.withdrawn(), BTreeMap::<u64, Enrolled>::new());
        for (record, &until) in self.0.iter().filter(|(_, until)| **until > now) {
            let Some((version, Some(holder))) = Version::parse(record) else { continue };
            if !withdrawn.covers(version) {
                let new = Enrolled { version, holder: holder.to_owned(), until };
                let known = clients.entry(version.client).or_insert(new);
                (known.version, known.until) = (version.max(known.version), until.max(known.until));
            }
        }
        clients.into_values().collect()
    }

    /// The clients that a founding must wait for. `reports` has an item for each of its members.
    ///
    /// A client must have reported on a `majority` of the seats. Its leases are then where a grant
    /// would have put them, and outlast a minority's loss. Those nodes also meet any majority on which
    /// it has renewed them since.
    pub fn awaited(&self, now: Moment, reports: &[Settled], majority: usize) -> Vec<Enrolled> {
        let suffice = |Version { client, number }| {
            // A report may be later than the copy of the register. It voids the earlier ones too.
            let numbers = reports.iter().filter_map(|node| node.0.get(&client).copied());
            let latest = Version { client, number: numbers.fold(number, u64::max) };
            reports.iter().filter(|node| node.covers(latest)).count() >= majority
        };
        let mut clients = self.enrolled(now);
        clients.retain(|client| !suffice(client.version));
        clients
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng, rngs::StdRng, seq::SliceRandom};

    use super::*;

    fn at(seconds: u64) -> Moment {
        Moment::ORIGIN + std::time::Duration::from_secs(seconds)
    }

    const fn version(client: u64, number: u64) -> Version {
        Version { client, number }
    }

    fn register(records: impl IntoIterator<Item = (String, Moment)>) -> Register {
        let mut register = Register::default();
        records.into_iter().for_each(|(record, until)| register.add(record, until, at(0)));
        register
    }

    #[test]
    fn a_withdrawal_beats_an_old_copy_but_not_a_later_version() {
        let old = (version(1, 9).enrolment("7@a/b:c"), at(100));
        let withdrawal = (version(1, 9).withdrawal(), at(100));
        assert_eq!(register([old.clone()]).enrolled(at(99))[0].holder, "7@a/b:c");
        assert_eq!(register([old.clone()]).enrolled(at(100)), []);
        assert_eq!(register([withdrawal.clone(), old.clone()]).enrolled(at(0)), []);
        let next = (version(1, 10).enrolment("7@a/"), at(5));
        let enrolled = register([next, withdrawal, old]).enrolled(at(0));
        assert_eq!((enrolled[0].version, enrolled[0].until), (version(1, 10), at(5)));
    }

    #[test]
    fn a_client_is_awaited_until_its_reports_make_a_majority() {
        let register = register([(version(1, 2).enrolment(""), at(9))]);
        let reported = |number| Settled::from_iter([version(1, number)]);
        let cases = [
            (vec![reported(3), reported(3), Settled::default()], false),
            (vec![reported(2), reported(3), Settled::default()], true),
            (vec![reported(2), reported(2)], false),
            (vec![reported(2), Settled::default()], true),
            (vec![reported(2), Settled::default(), Settled::default()], true),
            (vec![reported(1), reported(1), reported(2)], true),
        ];
        for (reports, awaited) in cases {
            assert_eq!(
                register.awaited(at(0), &reports, 2).len(),
                usize::from(awaited),
                "{reports:?}"
            );
        }
    }

    #[test]
    fn a_read_that_is_torn_by_a_new_version_keeps_the_client_enrolled() {
        let enrolment = |number| (version(1, number).enrolment(""), at(9));
        let withdrawal = |number| (version(1, number).withdrawal(), at(14));
        let torn = || vec![enrolment(0), withdrawal(0)];
        for (first, second, enrolled) in [
            (torn(), vec![enrolment(1), withdrawal(0)], 1),
            (torn(), vec![withdrawal(1)], 1),
            (vec![enrolment(0)], torn(), 1),
            // It has exited.
            (torn(), vec![withdrawal(0)], 0),
        ] {
            let records = untorn(first, second);
            assert_eq!(register(records.clone()).enrolled(at(0)).len(), enrolled, "{records:?}");
        }
    }

    #[test]
    fn copies_merge_to_the_same_clients_in_any_order_and_trimming_changes_nothing() {
        let mut rng = StdRng::seed_from_u64(4);
        for _ in 0..500 {
            let mut records: Vec<_> = (0..12)
                .map(|_| {
                    let version = version(rng.random_range(0..3), rng.random_range(8..12));
                    match rng.random_bool(0.8) {
                        true => (version.enrolment("h"), at(rng.random_range(0..9))),
                        false => (version.withdrawal(), at(9)),
                    }
                })
                .collect();
            let expected = register(records.clone()).enrolled(at(3));
            records.shuffle(&mut rng);
            let mut merged = Register::default();
            for copy in records.chunks(3) {
                copy.iter().cloned().for_each(|(record, until)| merged.add(record, until, at(3)));
                merged.trim(at(3));
            }
            assert_eq!(merged.enrolled(at(3)), expected);
        }
    }

    #[test]
    fn past_the_bound_withdrawals_go_before_enrolments() {
        let exits = (0..RECORDS as u64 + 5).map(|client| (version(client, 0).withdrawal(), at(9)));
        let mut register = register(exits.chain([(version(u64::MAX, 0).enrolment("h"), at(9))]));
        register.trim(at(0));
        assert_eq!((register.0.len(), register.enrolled(at(0)).len()), (RECORDS, 1));
    }
}
