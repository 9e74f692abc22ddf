"""Turns a snapshot into families of series, and families into Prometheus's text format."""
