//! Bringing forks back together.
