"""`freebench verify`: each recorded call by itself, against its reference."""
