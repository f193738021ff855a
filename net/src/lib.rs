//! A sandbox's network.
