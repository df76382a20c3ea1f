"""The result of `verify`, as JSON data and as text."""

from typing import Any

from megatron_lite.monitoring.metrics_file import json_safe
from megatron_lite.verification.tolerances import CHECKS, Finding, first_fault

VERSION = 1
_PARAMETERS_SHOWN = 12


def build_report(findings: list[Finding], layers: list[str], error: str | None, **facts: Any) -> dict[str, Any]:
    """A difference that is not finite, or was never measured, is None."""
    worst: dict[tuple[str, str], Finding] = {}
    for each in sorted(findings, key=lambda finding: finding.severity):
        worst[each.check, each.name] = each
    ranked = sorted(worst.values(), key=lambda finding: finding.severity, reverse=True)
    by_check = {check: [each for each in ranked if each.check == check] for check in CHECKS}
    checks = {check: _described(found[0]) for check, found in by_check.items() if found}
    fault, layer = first_fault(findings, layers) or (None, None)
    return {
        "version": VERSION,
        "agrees": fault is None and error is None,
        "loss_difference": checks.get("loss", {}).get("difference"),
        "grad_norm_difference": checks.get("grad_norm", {}).get("difference"),
        "first_layer": layer,
        "first_difference": fault and {"check": fault.check, **_described(fault)},
        "error": error,
        **facts,
        "checks": checks,
        "gradients": [_described(each) for each in by_check["gradient"]],
    }


def report_text(report: dict[str, Any]) -> str:
    lines = [f"{report['steps']} step(s) on {report['world_size']} rank(s), with tolerances for {report['precision']}."]
    if report["shrunk"]:
        lines.append(f"Shrunk for the reference: {changes_in_words(report['shrunk'])}.")
    lines += ["", f"{'':24}{'difference':>11}{'tolerance':>11}  {'':8}largest at"]
    lines += [_row(CHECKS[check].title, each) for check, each in report["checks"].items()]
    shown = report["gradients"][:_PARAMETERS_SHOWN]
    lines += ["", *(_row("" if index else "gradient of", each) for index, each in enumerate(shown))]
    if len(shown) < len(report["gradients"]):
        lines.append(f"{'':24}These are the worst of {len(report['gradients']):,}. --json lists them all.")
    lines.append("")
    if report["error"]:
        lines.append(f"Training stopped: {report['error']}")
    if first := report["first_difference"]:
        where = f"The first layer that disagrees is {report['first_layer']}. " if report["first_layer"] else ""
        check = CHECKS[first["check"]]
        lines.append(
            f"DISAGREES. {where}" + (check.meaning or f"It shows first in the {check.title}: {_place(first)}.")
        )
        if first["difference"] and first["difference"] < 2 * (first["rounding"] or 0):
            lines.append(f"The reference kernels differ about as much in {report['precision']}: try a wider format.")
    else:
        lines.append("AGREES." if report["agrees"] else "DISAGREES.")
    return "\n".join(lines)


def changes_in_words(changes: dict[str, list[int]]) -> str:
    return ", ".join(f"{key} from {old:,} to {new:,}" for key, (old, new) in changes.items())


def _described(finding: Finding) -> dict[str, Any]:
    fields = {key: json_safe(value) for key, value in finding._asdict().items() if key != "check"}
    return fields | {"name": finding.name or None, "agrees": finding.agrees}


def _row(title: str, finding: dict[str, Any]) -> str:
    difference = "not finite" if finding["difference"] is None else f"{finding['difference']:.1e}"
    verdict, place = "ok" if finding["agrees"] else "DIFFERS", "" if finding["difference"] == 0 else _place(finding)
    return f"{title:24}{difference:>11}{finding['tolerance']:>11.1e}  {verdict:8}{place}".rstrip()


def _place(finding: dict[str, Any]) -> str:
    step, rank = finding["step"], finding["rank"]
    parts = [finding["name"], step and f"step {step}", rank and f"the copy on rank {rank}"]
    return ", ".join(filter(None, parts))
