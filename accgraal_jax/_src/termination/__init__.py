"""The termination test: from a point to its error, and from that to a status."""
