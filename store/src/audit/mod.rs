//! What an agent did: searching history, blame and bisect.
