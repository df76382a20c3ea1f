"""The `verify` verb. Read `run` first.

`isolation` cuts a config off from the real run's outputs, and `sizing` shrinks it if the reference would be too slow.
`steps` holds each training step to the `reference`, and `resuming` holds a resumed run to one that went on. A check
only yields `Measurement`s: `tolerances` judges them, and `report` prints the result.
"""
