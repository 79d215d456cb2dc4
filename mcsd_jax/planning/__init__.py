"""Measuring a device, and picking a plan."""
