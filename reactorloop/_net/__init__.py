"""Servers, sockets, transports, TLS, name resolution and child processes."""
