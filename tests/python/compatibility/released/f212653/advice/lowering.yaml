# What freebench would lower. Try it with freebench.apply.
format: 2
modules: []
lines: []
lowered:
  - {name: 0, to: int8}
