//! Copies within a device.
