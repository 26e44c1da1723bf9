"""`pytest --freebench`."""
