//! The sbx.v1 gRPC API and its generated code.
