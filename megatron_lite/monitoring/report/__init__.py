"""Compare runs: one HTML page, which has no script and loads nothing, and its figures and data as files.

`runs` reads the logs, `groups` merges seeds, `charts` says what to plot, `drawing` plots it, and `page` lays it out.
"""
