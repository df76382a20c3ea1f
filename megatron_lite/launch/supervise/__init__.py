"""Supervising ranks, however they were started.

Each rank keeps a connection (`client`) to one `supervisor`, which loads no torch. The supervisor hands out the config,
forwards requests to stop, detects a failure or a hang (`watchdog`), reports it once, and ends every rank.
"""
