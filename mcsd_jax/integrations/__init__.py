"""Integrations with other libraries. Each needs the pip extra of the same name."""
