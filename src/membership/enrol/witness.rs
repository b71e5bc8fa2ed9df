//! Keeping a copy of the register, so that a holder which is stalled while every node is wiped is
//! still known. Each node has a few places for witnesses, so traffic does not grow with the square
//! of the clients. The periods keep an idle client under one command a second on each node.

use std::time::Duration;

use futures::future::join_all;
use tokio::time::sleep;

use super::register::Register;
use super::sets::{Set, WITNESSES};
use crate::error::Problem;
use crate::holder::Holder;
use crate::membership::nodes::Nodes;
use crate::membership::seen::Standing;
use crate::quorum::NodeSet;
use crate::round::{Call, Check};
use crate::time::Moment;
use crate::transport::{Script, script};

static TAKE_PLACE: Script = script!("place.lua");

/// A client that lives less long than this never asks for a place.
const FIRST: Duration = Duration::from_secs(1);
/// How often a witness reads the register. Nodes push what is new, so this is for the rest, and for
/// noticing within the pause that a server has vanished.
const PERIOD: Duration = Duration::from_millis(1_250);
/// After how many periods a witness renews its place, and another client asks for one.
const RENEW: u32 = 8;
const ASK: u32 = 3;
/// How long a place lasts: about two renewals.
const PLACE: Duration = Duration::from_secs(20);

impl Nodes {
    /// Acts as a witness where there is a place, for as long as the client lives.
    pub async fn witness(&self) {
        let nodes = || self.all().iter();
        let reads = join_all(nodes().map(|node| self.keep_copy(node)));
        tokio::join!(reads, join_all(nodes().map(|node| self.write_back(node))));
    }

    /// Takes in a message from a node, if it is a record of the register.
    pub(in crate::membership) fn hear(&self, message: &[u8]) -> Option<()> {
        let (ms, record) = str::from_utf8(message).ok()?.split_once(' ')?;
        let until = self.now() + Duration::from_millis(ms.parse().ok()?);
        self.remember([(record.to_owned(), until)]);
        Some(())
    }

    pub(super) fn remember(&self, records: impl IntoIterator<Item = (String, Moment)>) {
        let (now, witness) = (self.now(), &mut *self.enrolments.witness.lock());
        records.into_iter().for_each(|(record, until)| witness.register.add(record, until, now));
    }

    /// Frees this client's places for others.
    pub fn stop_witnessing(&self) {
        let places = std::mem::take(&mut self.enrolments.witness.lock().places);
        for node in places.iter() {
            self.nodes[node].post(self.take_place(Duration::ZERO));
        }
    }

    fn take_place(&self, life: Duration) -> Call {
        let host = Holder::parse(self.names.holder()).unwrap_or_default().host;
        let args = (format!("{:016x}@{host}", self.id), WITNESSES, life.as_millis() as u64);
        Call::script(&TAKE_PLACE).args(args).check(Check::None)
    }

    async fn keep_copy(&self, node: usize) {
        let (mut stamp, mut ask_in) = (0, 0_u32);
        sleep(FIRST).await;
        loop {
            let view = self.view();
            // Holders renew during a recovery too, and the nodes may be wiped again.
            if view.usable().contains(node) {
                let now = view.nodes[node].stamp();
                ask_in = if std::mem::replace(&mut stamp, now) == now { ask_in } else { 0 };
                ask_in = self.read_as_witness(node, ask_in).await.unwrap_or(0);
            }
            {
                let witness = &mut *self.enrolments.witness.lock();
                // A copy that is not kept up would miss withdrawals, and hold up a recovery in vain.
                if witness.places.is_empty() && self.view().has_majority() {
                    witness.register = Register::default();
                }
                witness.register.trim(self.now());
            }
            sleep(PERIOD).await;
        }
    }

    /// Asks for a place if `ask_in` is zero, and reads if it has one. Gives the next `ask_in`.
    async fn read_as_witness(&self, node: usize, mut ask_in: u32) -> Result<u32, Problem> {
        if ask_in == 0 {
            let has_place: bool = self.nodes[node].call(self.take_place(PLACE), None).await?;
            self.nodes[node].endpoint.set_witness(has_place);
            let places = &mut self.enrolments.witness.lock().places;
            let only = NodeSet::only(node);
            (*places, ask_in) =
                if has_place { (*places | only, RENEW) } else { (*places - only, ASK) };
        }
        if self.enrolments.witness.lock().places.contains(node) {
            self.recall(NodeSet::only(node)).await?;
        }
        Ok(ask_in - 1)
    }

    /// Gives the copy to a node whenever it may have lost its own.
    async fn write_back(&self, node: usize) {
        let mut written = None;
        loop {
            let view = self.view();
            let (seen, may_lack) = (&view.nodes[node], view.usable() - view.voters());
            // A node that is out keeps what it is given for as long as its nonce.
            let is_out = matches!(seen.standing, Standing::Out(_));
            let due = Some((seen.nonce(), (!is_out).then(|| seen.stamp())));
            if may_lack.contains(node) && written != due {
                let records = self.enrolments.witness.lock().register.records(self.now());
                // It fails when the connection does, and the node then gets a new stamp.
                if self.write_set(node, Set::Register, &records).await.is_ok() {
                    written = due;
                }
            }
            self.changed(&view).await;
        }
    }
}
