"""`freebench compare` on two records."""
