"""Grafana dashboards. They are made at build time, with grafana-foundation-sdk."""
