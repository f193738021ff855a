//! What a user asks of a sandbox's network.

use std::fmt;
use std::net::{Ipv4Addr, SocketAddr};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::{Allow, Error, Result};

const MAX_ALLOWED: usize = 1024;
const MAX_PUBLISHED: usize = 256;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Spec {
    pub access: Access,
    /// If there are any, public access is to these alone.
    pub allow: Vec<Allow>,
    pub publish: Vec<Publish>,
}

impl Spec {
    /// From the values of `--net`, `--allow` and `-p`.
    pub fn parse(net: Option<&str>, allow: &[String], publish: &[String]) -> Result<Self> {
        let implied = if allow.is_empty() { Access::None } else { Access::Public };
        let spec = Self {
            access: net.map_or(Ok(implied), str::parse)?,
            allow: parse_all(allow, MAX_ALLOWED, "allowed hosts")?,
            publish: parse_all(publish, MAX_PUBLISHED, "published ports")?,
        };
        if spec.access == Access::None && !spec.allow.is_empty() {
            return Err(Error::AllowWithoutAccess);
        }
        for (at, port) in spec.publish.iter().enumerate() {
            if port.host.port() != 0 && spec.publish[..at].iter().any(|p| p.host == port.host) {
                let reason = "that port of the host is named twice";
                return Err(Error::BadPublish { text: port.to_string(), reason });
            }
        }
        Ok(spec)
    }

    /// Nothing goes in or out, so no gateway is needed.
    pub fn is_off(&self) -> bool {
        self.access == Access::None && self.publish.is_empty()
    }

    /// The source keeps its ports, and the fork gets free ones.
    pub fn for_fork(&self) -> Self {
        let mut spec = self.clone();
        spec.publish.iter_mut().for_each(|port| port.host.set_port(0));
        spec
    }
}

fn parse_all<T>(texts: &[String], limit: usize, what: &'static str) -> Result<Vec<T>>
where
    T: FromStr<Err = Error>,
{
    if texts.len() > limit {
        return Err(Error::TooMany { what, limit });
    }
    texts.iter().map(|text| text.trim().parse()).collect()
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Access {
    #[default]
    None,
    Public,
}

impl FromStr for Access {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.to_ascii_lowercase().as_str() {
            "none" => Ok(Self::None),
            "public" => Ok(Self::Public),
            _ => Err(Error::BadAccess(text.into())),
        }
    }
}

impl fmt::Display for Access {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(if *self == Self::None { "none" } else { "public" })
    }
}

/// A TCP port of the host that leads to one in the sandbox.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Publish {
    /// Port 0 is any that is free.
    pub host: SocketAddr,
    pub inside: u16,
}

impl FromStr for Publish {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let bad = |reason| Error::BadPublish { text: text.into(), reason };
        let ports = text.strip_suffix("/tcp").unwrap_or(text);
        if ports.ends_with("/udp") {
            return Err(bad("only TCP ports can be published"));
        }
        let (host, inside) = ports.rsplit_once(':').unwrap_or(("0", ports));
        let inside = inside.parse().ok().filter(|&port| port != 0);
        let inside = inside.ok_or_else(|| bad("the port inside must be from 1 to 65535"))?;
        let loopback = |port| SocketAddr::from((Ipv4Addr::LOCALHOST, port));
        let host = match host.strip_prefix("localhost:").unwrap_or(host) {
            host if host.contains(':') => host.parse().ok(),
            port => port.parse().ok().map(loopback),
        };
        let host =
            host.ok_or_else(|| bad("the host's side must be a port, after any IP address"))?;
        Ok(Self { host, inside })
    }
}

impl fmt::Display for Publish {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}:{}", self.host, self.inside)
    }
}

/// Records hold these as users write them.
macro_rules! serde_as_text {
    ($($type:ty),*) => {$(
        impl Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
                to.collect_str(self)
            }
        }

        impl<'de> Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
                String::deserialize(from)?.parse().map_err(serde::de::Error::custom)
            }
        }
    )*};
}
serde_as_text!(Access, Allow, Publish);

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(net: Option<&str>, allow: &[&str], publish: &[&str]) -> Result<Spec> {
        let own = |texts: &[&str]| Vec::from_iter(texts.iter().map(|text| text.to_string()));
        Spec::parse(net, &own(allow), &own(publish))
    }

    #[test]
    fn a_port_is_on_loopback_unless_an_address_is_named() {
        for (text, meant) in [
            ("8080:80", "127.0.0.1:8080:80"),
            ("80", "127.0.0.1:0:80"),
            ("localhost:1:2/tcp", "127.0.0.1:1:2"),
            ("0.0.0.0:8080:80", "0.0.0.0:8080:80"),
            ("[::1]:8080:80", "[::1]:8080:80"),
        ] {
            assert_eq!(text.parse::<Publish>().unwrap().to_string(), meant);
        }
        for text in ["", ":", ":80", "80:", "80:0", "65536:80", "a.b:1:2", "1:2/udp", "1:2:3"] {
            assert!(text.parse::<Publish>().is_err(), "{text}");
        }
    }

    #[test]
    fn the_network_is_off_unless_asked_for() {
        assert!(parse(None, &[], &[]).unwrap().is_off());
        let inbound = parse(None, &[], &["1:2"]).unwrap();
        assert!(!inbound.is_off() && inbound.access == Access::None);
        assert_eq!(parse(None, &["a.example"], &[]).unwrap().access, Access::Public);
    }

    #[test]
    fn contradictions_are_refused() {
        assert!(matches!(parse(Some("none"), &["a.example"], &[]), Err(Error::AllowWithoutAccess)));
        assert!(matches!(parse(Some("host"), &[], &[]), Err(Error::BadAccess(_))));
        assert!(matches!(parse(None, &[], &["1:2", "1:3"]), Err(Error::BadPublish { .. })));
        assert!(matches!(parse(None, &[], &["1"; 257]), Err(Error::TooMany { .. })));
    }

    #[test]
    fn a_fork_keeps_the_policy_and_gets_other_ports() {
        let spec = parse(None, &["*.a.example:443"], &["[::1]:1:2"]).unwrap().for_fork();
        let json = r#"{"access":"public","allow":["*.a.example:443"],"publish":["[::1]:0:2"]}"#;
        assert_eq!(serde_json::to_string(&spec).unwrap(), json);
        assert_eq!(serde_json::from_str::<Spec>(json).unwrap(), spec);
    }
}
