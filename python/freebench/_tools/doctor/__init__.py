"""`freebench doctor`: shows on one device that freebench keeps its promises there."""
