//! Sharing memory, streams and events with other libraries.
