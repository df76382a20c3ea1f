"""Plugins: Python modules that register layer types, objectives, optimizers, schedules, callbacks and config keys.

`loading` imports them, and `registry` records what each one registered. A plugin is loaded because the user named it or
installed it, never because a config or a checkpoint names it.
"""
