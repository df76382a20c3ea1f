"""One HTML page about one run or several. It has no script and loads nothing, so it can be mailed or archived."""

from megatron_lite.monitoring.report.logs import read_runs
from megatron_lite.monitoring.report.page import render_page

__all__ = ["read_runs", "render_page"]
