"""The lowest floor: what all of freebench's Python shares. It hooks into no program."""
