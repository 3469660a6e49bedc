"""The scenario: every setting, from YAML, a preset name or overrides."""

from localecb.scenario.scenario import Scenario, list_preset_names, load_scenario

__all__ = ["Scenario", "list_preset_names", "load_scenario"]
