"""The machine: its cache folder, clock, hosts, locks and safe writes."""
