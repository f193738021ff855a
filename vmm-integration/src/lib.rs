//! Firecracker's API and process, snapshot capture and the userfaultfd page server.
