//! The sandbox's name server. It asks the host's resolver, and keeps back what is out of reach.

use std::cell::RefCell;
use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddrV4};

use dns_lookup::{AddrInfoHints, LookupErrorKind, getaddrinfo};
use simple_dns::rdata::{A, RData};
use simple_dns::{CLASS, Packet, PacketFlag, QTYPE, RCODE, ResourceRecord, TYPE};
use tokio::sync::OnceCell;
use tokio::task::{JoinSet, spawn_blocking};

use super::route;
use crate::Spec;
use crate::policy::{self, HostName, Verdict};

/// At once. More wait their turn.
pub const MAX_LOOKUPS: usize = 32;
/// So many fit in the 512 bytes that every client takes, whatever the name.
const MAX_ADDRESSES: usize = 12;
const TTL_SECONDS: u32 = 30;
const MAX_REMEMBERED: usize = 16384;

pub struct Names {
    pub spec: Spec,
    /// Each address that an allowed name has had, with a name for each rule that led to it.
    known: RefCell<HashMap<Ipv4Addr, Vec<HostName>>>,
    caught_up: OnceCell<()>,
}

impl Names {
    pub fn new(spec: Spec) -> Self {
        Self { spec, known: RefCell::default(), caught_up: OnceCell::new() }
    }

    /// The reply to a DNS message. `None` if that is not a query.
    pub async fn answer(&self, message: &[u8]) -> Option<Vec<u8>> {
        let query = Packet::parse(message).ok()?;
        let [question] = &query.questions[..] else { return None };
        let name = HostName::new(&question.qname.to_string());
        let found = match name.filter(|name| self.spec.may_look_up(name)) {
            None => Err(RCODE::NameError),
            Some(_) if question.qtype != QTYPE::TYPE(TYPE::A) => Ok(Vec::new()),
            Some(name) => self.resolve(name).await,
        };
        let mut reply = Packet::new_reply(query.id());
        reply.set_flags(PacketFlag::RECURSION_DESIRED | PacketFlag::RECURSION_AVAILABLE);
        reply.questions.push(question.clone());
        match found {
            Ok(addresses) => reply.answers.extend(addresses.into_iter().map(|address| {
                let data = RData::A(A::from(address));
                ResourceRecord::new(question.qname.clone(), CLASS::IN, TTL_SECONDS, data)
            })),
            Err(code) => *reply.rcode_mut() = code,
        }
        reply.build_bytes_vec_compressed().ok()
    }

    /// For a name that may be looked up.
    pub async fn resolve(&self, name: HostName) -> Result<Vec<Ipv4Addr>, RCODE> {
        let found = spawn_blocking(move || look_up(name)).await;
        let (name, found) = found.map_err(|_| RCODE::ServerFailure)?;
        found.inspect(|addresses| self.remember(&name, addresses))
    }

    /// For a TCP connection.
    pub async fn judge(&self, to: SocketAddrV4) -> Verdict {
        let judge = || {
            let known = self.known.borrow();
            self.spec.judge(to, known.get(to.ip()).map_or(&[], |names| names))
        };
        if judge() == Verdict::Refuse && policy::is_public(*to.ip()) {
            self.caught_up.get_or_init(|| self.catch_up()).await;
        }
        judge()
    }

    /// A restored process may use an address that an earlier gateway gave it.
    async fn catch_up(&self) {
        let mut lookups = JoinSet::new();
        for name in self.spec.allowed_names().cloned() {
            lookups.spawn_blocking(move || look_up(name));
        }
        for (name, found) in lookups.join_all().await {
            self.remember(&name, &found.unwrap_or_default());
        }
    }

    fn remember(&self, name: &HostName, addresses: &[Ipv4Addr]) {
        let mut known = self.known.borrow_mut();
        if known.len() > MAX_REMEMBERED {
            known.clear();
        }
        for rule in self.spec.allow.iter().filter(|rule| rule.covers_name(name)) {
            for &address in addresses {
                let names = known.entry(address).or_default();
                if !names.iter().any(|other| rule.covers_name(other)) {
                    names.push(name.clone());
                }
            }
        }
    }
}

/// A name whose addresses are all out of reach looks like one that does not exist.
fn look_up(name: HostName) -> (HostName, Result<Vec<Ipv4Addr>, RCODE>) {
    let hints =
        AddrInfoHints { address: libc::AF_INET, socktype: libc::SOCK_STREAM, ..Default::default() };
    let found = match getaddrinfo(Some(name.as_str()), None, Some(hints)) {
        Ok(entries) => {
            let in_reach = entries.flatten().filter_map(|entry| match entry.sockaddr.ip() {
                IpAddr::V4(ip) if policy::is_public(ip) && route::leaves_host(ip) => Some(ip),
                _ => None,
            });
            let addresses = Vec::from_iter(in_reach.take(MAX_ADDRESSES));
            if addresses.is_empty() { Err(RCODE::NameError) } else { Ok(addresses) }
        }
        Err(error) => match error.kind() {
            LookupErrorKind::NoName | LookupErrorKind::NoData => Err(RCODE::NameError),
            _ => Err(RCODE::ServerFailure),
        },
    };
    (name, found)
}
