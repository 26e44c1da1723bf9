"""The middle floor: brings a running program before the engine. It imports only `_core`."""
