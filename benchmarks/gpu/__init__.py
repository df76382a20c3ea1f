"""The acceptance command. `stages` lists the jobs, `runner` gives each a process, and `report` writes the results.

Those three load no torch. The jobs themselves are in `machine`, `kernels`, `commands` and `speeds`.
"""
