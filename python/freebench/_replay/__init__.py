"""`freebench replay`."""
