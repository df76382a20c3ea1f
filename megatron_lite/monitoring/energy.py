"""The energy of all of a job's machines, from CodeCarbon. Nothing here uses the network."""

import logging
import socket
import time
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist

from megatron_lite.config.logging import LoggingConfig
from megatron_lite.monitoring.record_format import Energy
from megatron_lite.utils.errors import ConfigError, UserError
from megatron_lite.utils.extras import import_extra
from megatron_lite.utils.notices import notice

MEASURING_SECONDS = 15


def hosts_of_ranks() -> list[str]:
    """Collective."""
    hosts: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(hosts, socket.gethostname())
    return hosts


class EnergyMeter:
    """The first rank of each machine measures all of that machine."""

    def __init__(self, config: LoggingConfig, hosts: list[str], device: torch.device) -> None:
        self.total: Energy | None = None
        self._is_on, self._device, self._machines = config.track_energy, device, len(set(hosts))
        self._began = time.monotonic()
        self._own: _Tracker | None = None
        if self._is_on and hosts.index(hosts[dist.get_rank()]) == dist.get_rank():
            try:
                self._own = _Tracker(config.carbon_intensity)
            except ConfigError:
                raise
            except Exception as error:  # whatever it is, the run matters more
                cause = error if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
                notice(f"energy is not tracked: {cause}")

    def add_up(self, fresh: bool) -> None:
        """Collective: bring `total` up to date, from a `fresh` reading or else from the last periodic one."""
        if not self._is_on:
            return
        own = self._own
        figures = torch.tensor([*own.read(fresh), 1] if own else [0, 0, 0], dtype=torch.float64, device=self._device)
        dist.all_reduce(figures)
        kwh, estimated, machines = figures.tolist()
        if own is not None:
            missing = [f"only {machines:.0f} of {self._machines} machines are counted"] * (machines < self._machines)
            self.total = Energy(
                kwh=kwh,
                estimated_kwh=estimated,
                co2_kg=kwh * own.grams_per_kwh / 1000,
                tracked_seconds=time.monotonic() - self._began,
                notes=own.notes + missing,
            )

    def close(self) -> None:
        if self._own is not None:
            self._own.stop()


class _Tracker:
    """One machine's offline tracker. It is also that tracker's only output."""

    def __init__(self, intensity: float | str | None) -> None:
        def part(name: str) -> Any:
            return import_extra(f"codecarbon{name}", extra="energy", needed_for="track_energy")

        codecarbon = part("")
        logging.getLogger("codecarbon").disabled = True
        self.grams_per_kwh, origin = _carbon_intensity(part(".input").DataSource(), intensity)
        self._cpu_is_metered = part(".core.cpu").is_rapl_available()
        self.notes = [
            "the memory's power is an estimate, from its size",
            *["the CPU's power is an estimate, from its load: RAPL cannot be read"] * (not self._cpu_is_metered),
            f"CO2 is an estimate, at {self.grams_per_kwh:g} g/kWh ({origin})",
        ]
        self._reading = (0.0, 0.0)
        # Each of these would otherwise come from a .codecarbon.config or the environment, which may name a server.
        self._tracker = codecarbon.OfflineEmissionsTracker(
            output_methods=[],
            output_handlers=[self],
            emissions_endpoint=None,
            live_output_file=None,
            cloud_provider=None,
            force_carbon_intensity_g_co2e_kwh=self.grams_per_kwh,
            allow_multiple_runs=True,
            tracking_mode="machine",
            measure_power_secs=MEASURING_SECONDS,
            api_call_interval=1,
        )
        self._tracker.start()

    def read(self, fresh: bool) -> tuple[float, float]:
        """kWh so far, and how many of them are estimated."""
        if fresh:
            with suppress(Exception):  # the last reading stands
                self._tracker.flush()
        return self._reading

    def stop(self) -> None:
        self._tracker.stop()

    def out(self, total: Any, change: Any) -> None:
        self._reading = (total.energy_consumed, total.ram_energy + (0 if self._cpu_is_metered else total.cpu_energy))

    live_out = out

    def exit(self) -> None:
        """CodeCarbon calls this as it stops."""


def _carbon_intensity(tables: Any, given: float | str | None) -> tuple[float, str]:
    if given is None:
        return tables.get_carbon_intensity_per_source_data()["world_average"], "the world's average"
    if not isinstance(given, str):
        return given, "as configured"
    if (country := tables.get_global_energy_mix_data().get(given.upper())) is None:
        raise ConfigError(f"carbon_intensity: CodeCarbon knows no country {given}. Give an ISO code, or g/kWh.")
    return country["carbon_intensity"], f"the average of {country['country_name']}"
