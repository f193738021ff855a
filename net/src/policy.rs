//! Where a sandbox may connect to, as pure functions.

use std::fmt;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::str::FromStr;

use smoltcp::wire::Ipv4Cidr;

use crate::{Access, Error, Result, Spec};

const NOT_PUBLIC: [([u8; 4], u8); 15] = [
    ([0, 0, 0, 0], 8),        // this host
    ([10, 0, 0, 0], 8),       // private
    ([100, 64, 0, 0], 10),    // carriers' NAT, and many VPNs
    ([127, 0, 0, 0], 8),      // loopback
    ([168, 63, 129, 16], 32), // Azure's services for the host
    ([169, 254, 0, 0], 16),   // link-local, with the clouds' metadata services
    ([172, 16, 0, 0], 12),    // private
    ([192, 0, 0, 0], 24),     // protocol assignments
    ([192, 0, 2, 0], 24),     // documentation
    ([192, 88, 99, 0], 24),   // 6to4 relays
    ([192, 168, 0, 0], 16),   // private
    ([198, 18, 0, 0], 15),    // benchmarks
    ([198, 51, 100, 0], 24),  // documentation
    ([203, 0, 113, 0], 24),   // documentation
    ([224, 0, 0, 0], 3),      // multicast, reserved and broadcast
];

fn not_public() -> impl Iterator<Item = Ipv4Cidr> {
    NOT_PUBLIC.into_iter().map(|(address, bits)| Ipv4Cidr::new(address.into(), bits))
}

pub(crate) fn is_public(address: Ipv4Addr) -> bool {
    !not_public().any(|range| range.contains_addr(&address))
}

/// A name on the internet: well formed, in lower case, and not one that asks the local network.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct HostName(String);

impl HostName {
    pub fn new(text: &str) -> Option<Self> {
        let name = text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase();
        let is_label = |label: &str| {
            (1..64).contains(&label.len())
                && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
        };
        let (_, top) = name.rsplit_once('.')?;
        let is_global = top.starts_with(|c: char| c.is_ascii_alphabetic())
            && !["local", "localhost"].contains(&top);
        (is_global && name.len() <= 253 && name.split('.').all(is_label)).then_some(Self(name))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

/// One `--allow`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Allow {
    hosts: Hosts,
    port: Option<u16>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Hosts {
    Named(HostName),
    Under(HostName),
    Range(Ipv4Cidr),
}

impl Allow {
    pub(crate) fn covers_name(&self, name: &HostName) -> bool {
        match &self.hosts {
            Hosts::Named(own) => own == name,
            Hosts::Under(domain) => {
                name.0.strip_suffix(&domain.0).is_some_and(|rest| rest.ends_with('.'))
            }
            Hosts::Range(_) => false,
        }
    }

    fn covers_address(&self, address: &Ipv4Addr) -> bool {
        matches!(self.hosts, Hosts::Range(range) if range.contains_addr(address))
    }
}

impl FromStr for Allow {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let bad = |reason| Error::BadAllow { text: text.into(), reason };
        if text.contains("://") {
            return Err(bad("it is a URL, not a host"));
        }
        if text.matches(':').count() > 1 {
            return Err(bad("sandboxes have IPv4 only"));
        }
        let (host, port) = text.split_once(':').map_or((text, None), |(a, b)| (a, Some(b)));
        let port = port.map(|port| {
            let port = port.parse().ok().filter(|&port| port != 0);
            port.ok_or_else(|| bad("the port must be from 1 to 65535"))
        });
        let name = |text| HostName::new(text).ok_or_else(|| bad("it is not a public host's name"));
        let (address, bits) = host.split_once('/').unwrap_or((host, "32"));
        let hosts = if let Ok(address) = address.parse() {
            let bits = bits.parse().ok().filter(|&bits| bits <= 32);
            let range = Ipv4Cidr::new(address, bits.ok_or_else(|| bad("BITS is at most 32"))?);
            if not_public().any(|closed| closed.contains_subnet(&range)) {
                return Err(bad("private and local addresses are always out of reach"));
            }
            Hosts::Range(range)
        } else if let Some(domain) = host.strip_prefix("*.") {
            Hosts::Under(name(domain)?)
        } else {
            Hosts::Named(name(host)?)
        };
        Ok(Self { hosts, port: port.transpose()? })
    }
}

impl fmt::Display for Allow {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match &self.hosts {
            Hosts::Named(name) => write!(f, "{}", name.0),
            Hosts::Under(domain) => write!(f, "*.{}", domain.0),
            Hosts::Range(range) if range.prefix_len() == 32 => write!(f, "{}", range.address()),
            Hosts::Range(range) => write!(f, "{range}"),
        }?;
        self.port.map_or(Ok(()), |port| write!(f, ":{port}"))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    Refuse,
    Pass,
    /// One address can serve many sites, so the client's first words must name an allowed one.
    PassIfNamed(Greeting),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Greeting {
    Http,
    Tls,
}

impl Spec {
    /// A look-up carries data out too, so only allowed names get one.
    pub(crate) fn may_look_up(&self, name: &HostName) -> bool {
        self.access == Access::Public
            && (self.allow.is_empty() || self.allow.iter().any(|rule| rule.covers_name(name)))
    }

    pub(crate) fn allows_name(&self, name: &HostName, port: u16) -> bool {
        self.rules_for(port).any(|rule| rule.covers_name(name))
    }

    /// The names that are allowed one by one.
    pub(crate) fn allowed_names(&self) -> impl Iterator<Item = &HostName> {
        self.allow.iter().filter_map(|rule| match &rule.hosts {
            Hosts::Named(name) => Some(name),
            _ => None,
        })
    }

    /// `names` are those that the host's resolver gave this address for.
    pub(crate) fn judge(&self, to: SocketAddrV4, names: &[HostName]) -> Verdict {
        if self.access == Access::None || !is_public(*to.ip()) || to.port() == 0 {
            return Verdict::Refuse;
        }
        if self.allow.is_empty() || self.rules_for(to.port()).any(|r| r.covers_address(to.ip())) {
            return Verdict::Pass;
        }
        if !names.iter().any(|name| self.allows_name(name, to.port())) {
            return Verdict::Refuse;
        }
        match to.port() {
            80 => Verdict::PassIfNamed(Greeting::Http),
            443 => Verdict::PassIfNamed(Greeting::Tls),
            _ => Verdict::Pass,
        }
    }

    fn rules_for(&self, port: u16) -> impl Iterator<Item = &Allow> {
        self.allow.iter().filter(move |rule| rule.port.is_none_or(|own| own == port))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn public(allow: &[&str]) -> Spec {
        let allow = allow.iter().map(|rule| rule.parse().unwrap()).collect();
        Spec { access: Access::Public, allow, publish: Vec::new() }
    }

    fn name(text: &str) -> HostName {
        HostName::new(text).unwrap()
    }

    fn judge(spec: &Spec, to: &str, names: &[&str]) -> Verdict {
        spec.judge(to.parse().unwrap(), &Vec::from_iter(names.iter().map(|text| name(text))))
    }

    #[test]
    fn no_rule_and_no_answer_opens_what_the_standard_library_calls_special() {
        let specs = [public(&[]), public(&["0.0.0.0/0"]), public(&["a.example"])];
        let names = [name("a.example")];
        let mut random = fastrand::Rng::with_seed(1);
        let mut special = 0;
        for network in 0..=u16::MAX {
            let ip = Ipv4Addr::from(u32::from(network) << 16 | random.u32(..1 << 16));
            if ip.is_private() || ip.is_loopback() || ip.is_link_local() || ip.is_multicast() {
                special += 1;
                for spec in &specs {
                    assert_eq!(spec.judge(SocketAddrV4::new(ip, 22), &names), Verdict::Refuse);
                }
            }
        }
        assert_eq!(special, 256 + 16 + 1 + 256 + 1 + 16 * 256);
    }

    #[test]
    fn ranges_end_where_they_should() {
        let closed = "0.0.0.0 0.1.2.3 100.64.0.0 100.127.255.255 168.63.129.16 172.31.255.255 \
            192.0.0.192 198.19.255.255 240.0.0.1 255.255.255.255";
        let open = "1.0.0.0 9.255.255.255 11.0.0.0 100.63.255.255 100.128.0.0 128.0.0.0 \
            169.255.0.0 172.15.255.255 172.32.0.0 192.169.0.0 198.20.0.0 223.255.255.255";
        for (addresses, verdict) in [(closed, Verdict::Refuse), (open, Verdict::Pass)] {
            for address in addresses.split(' ') {
                let to = format!("{address}:443");
                assert_eq!(judge(&public(&[]), &to, &[]), verdict, "{address}");
                assert_eq!(judge(&Spec::default(), &to, &[]), Verdict::Refuse);
            }
        }
    }

    #[test]
    fn allowed_names_and_ports_narrow_it() {
        let spec = public(&["A.Example.", "*.b.example:443", "11.1.0.0/16:22"]);
        for (to, names, verdict) in [
            ("11.0.0.1:22", &[][..], Verdict::Refuse),
            ("11.0.0.1:22", &["a.example"], Verdict::Pass),
            ("11.0.0.1:22", &["x.a.example", "x.b.example"], Verdict::Refuse),
            ("11.0.0.1:80", &["a.example"], Verdict::PassIfNamed(Greeting::Http)),
            ("11.0.0.1:443", &["y.x.b.example"], Verdict::PassIfNamed(Greeting::Tls)),
            ("11.0.0.1:443", &["b.example", "xb.example", "b.example.org"], Verdict::Refuse),
            ("11.1.2.3:22", &[], Verdict::Pass),
            ("11.1.2.3:23", &[], Verdict::Refuse),
        ] {
            assert_eq!(judge(&spec, to, names), verdict, "{to} {names:?}");
        }
        assert!(spec.may_look_up(&name("x.B.example")) && !spec.may_look_up(&name("c.example")));
        assert!(!Spec::default().may_look_up(&name("a.example")));
    }

    #[test]
    fn rules_that_could_never_match_are_refused() {
        let rules = "|*|*.|*.com|a..b|a b.c|https://a.example|a.example/x|a.example:|a.example:0|\
            localhost|printer.local|10.0.0.1|192.168.1.0/24|1.2.3.4/33|1.2.3|::1|a.*.example";
        for rule in rules.split('|') {
            assert!(rule.parse::<Allow>().is_err(), "{rule}");
        }
    }
}
