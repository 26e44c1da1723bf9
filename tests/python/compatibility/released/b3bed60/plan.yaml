# What freebench keeps wide. Use it with `freebench run --plan`, or with freebench.apply.
format: 1
modules:
  - name: 0
    dtype: float32
    returns: [float16]
lines:
  - train.py:6
