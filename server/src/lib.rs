//! The sbx service, its gRPC front and access control.
