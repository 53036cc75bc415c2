"""The machine's energy and CO₂ over a stretch of time, from CodeCarbon, with no network."""

import logging

from nplayers.extras import require

WORLD_CARBON_INTENSITY = 475.0
"""Grams of CO₂ for a kWh: the world average that CodeCarbon falls back on."""

# How CodeCarbon describes a CPU whose energy it reads from a counter and does not model.
_COUNTERS = ("Rapl", "Power Gadget", "Emi", "AppleSiliconChip", "Raspberry")


class EnergyMeter:
    """Meters the whole machine between `start` and `stop`, so the machine must be idle."""

    def __init__(self, carbon_intensity: float = WORLD_CARBON_INTENSITY) -> None:
        self.carbon_intensity = carbon_intensity
        codecarbon = require("codecarbon", "carbon")
        logging.getLogger("codecarbon").setLevel(logging.ERROR)
        # Even the offline tracker obeys a user's configuration file. A fixed intensity keeps it
        # from asking a grid operator, and the empty outputs keep it from reporting anywhere.
        self._tracker = codecarbon.OfflineEmissionsTracker(
            force_carbon_intensity_g_co2e_kwh=carbon_intensity,
            output_methods=[],
            emissions_endpoint=None,
            live_output_file=None,
            cloud_provider=None,
            tracking_mode="machine",
            allow_multiple_runs=True,
            log_level="error",
        )
        # The first task finds the hardware, which is slow.
        self.start()
        self.stop()
        # CodeCarbon has no public way to tell what it found.
        self._hardware = " ".join(self._tracker._conf["hardware"])
        measured = any(counter in self._hardware for counter in _COUNTERS)
        self.basis = "measured" if measured else "estimated"

    def start(self) -> None:
        """Begin a stretch."""
        self._tracker.start_task()

    def stop(self) -> tuple[float, float]:
        """The joules and the grams of CO₂ since `start`."""
        task = self._tracker.stop_task()
        return 3.6e6 * task.energy_consumed, 1e3 * task.emissions

    def method(self) -> str:
        """Which figures are measured and which estimated, in words."""
        how = "by its counters" if self.basis == "measured" else "from its load and rated power"
        gpu = ", the GPU's is measured by its driver" if "GPU" in self._hardware else ""
        return (
            f"The CPU's energy is {self.basis} {how}{gpu}, and the RAM's is estimated. "
            f"CO₂ is energy times {self.carbon_intensity:g} g/kWh."
        )
