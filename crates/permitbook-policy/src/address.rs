//! Client addresses, and lists of networks.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};

use ipnet::IpNet;
use permitbook::ConfigError;

use crate::key_id::KeyId;

/// The first 96 bits of an IPv4 address as IPv6 holds it, and as a NAT64 gateway does (RFC 6052).
const MAPPED_PREFIX: u128 = 0xffff;
const NAT64_PREFIX: u128 = 0x0064_ff9b_0000_0000_0000_0000;

/// An IP address as IPv6 bits, so that an IPv4 address and its IPv4-mapped form are equal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Address(u128);

impl Address {
    #[inline]
    fn from_ipv4_bits(bits: u32) -> Self {
        Self(MAPPED_PREFIX << 32 | u128::from(bits))
    }

    /// Returns the address, with an IPv4-mapped one as IPv4.
    pub fn to_ip(self) -> IpAddr {
        Ipv6Addr::from_bits(self.0).to_canonical()
    }

    /// Returns the IPv4 address that this is or, behind NAT64, stands for.
    #[inline]
    pub(crate) fn to_ipv4(self) -> Option<Self> {
        matches!(self.0 >> 32, MAPPED_PREFIX | NAT64_PREFIX)
            .then(|| Self::from_ipv4_bits(self.0 as u32))
    }

    /// Returns the key of an IPv4 address, or of the first `ipv6_prefix` bits of an IPv6 one.
    #[inline]
    pub(crate) fn to_key(self, ipv6_prefix: u8) -> KeyId {
        KeyId::from_bits(match self.to_ipv4() {
            Some(Self(bits)) => bits,
            None => self.0 & u128::MAX << (128 - ipv6_prefix),
        })
    }
}

impl From<IpAddr> for Address {
    #[inline]
    fn from(address: IpAddr) -> Self {
        match address {
            IpAddr::V4(v4) => Self::from_ipv4_bits(v4.to_bits()),
            IpAddr::V6(v6) => Self(v6.to_bits()),
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_ip().fmt(f)
    }
}

/// A set of addresses, searched in logarithmic time.
#[derive(Clone, Debug, Default)]
pub struct Networks {
    /// The first and last address of each range. They are sorted, and do not overlap.
    ranges: Vec<(Address, Address)>,
}

impl Networks {
    /// Parses addresses and networks such as `10.0.0.0/8`. An entry may list several, separated by
    /// commas or white space.
    ///
    /// # Errors
    /// If one is malformed. The error names `field`.
    pub fn parse(field: &'static str, entries: &[String]) -> Result<Self, ConfigError> {
        Self::parse_entries(entries).map_err(|problem| ConfigError::new(field, problem))
    }

    pub(crate) fn parse_entries(entries: &[String]) -> Result<Self, String> {
        let parse_range = |text: &str| {
            let network = (text.parse::<IpNet>())
                .or_else(|_| text.parse::<IpAddr>().map(IpNet::from))
                .map_err(|_| {
                    format!("{text:?} is not an address or a network such as 10.0.0.0/8")
                })?;
            Ok((network.network().into(), network.broadcast().into()))
        };
        let mut ranges: Vec<(Address, Address)> = (entries.iter())
            .flat_map(|entry| entry.split(|c: char| c == ',' || c.is_whitespace()))
            .filter(|text| !text.is_empty())
            .map(parse_range)
            .collect::<Result<_, String>>()?;
        // Two networks are disjoint or nested, and the outer one is sorted first.
        ranges.sort_by_key(|&(first, last)| (first, std::cmp::Reverse(last)));
        ranges.dedup_by(|inner, outer| inner.1 <= outer.1);
        Ok(Self { ranges })
    }

    /// Whether `address` is in one of the networks.
    #[inline]
    pub fn contains(&self, address: Address) -> bool {
        self.contains_range(address, address)
    }

    /// Whether one of the networks has every IPv4 address.
    pub fn contains_all_ipv4(&self) -> bool {
        self.contains_range(
            Address::from_ipv4_bits(0),
            Address::from_ipv4_bits(u32::MAX),
        )
    }

    #[inline]
    fn contains_range(&self, first: Address, last: Address) -> bool {
        let index = self.ranges.partition_point(|range| range.1 < last);
        self.ranges.get(index).is_some_and(|range| range.0 <= first)
    }
}
