"""Validation of Ray Serve configuration files."""

import yaml
from ray.serve.schema import ServeDeploySchema

from localecb import Scenario
from localecb.scenario.scenario import read_settings
from localecb_serve.deploy import Arguments


def check_serve_config(text):
    """Validate the YAML `text` against Ray's schema and `Arguments`. Returns its scenario names."""
    names = []
    for application in ServeDeploySchema.model_validate(yaml.safe_load(text)).applications:
        arguments = Arguments.model_validate(application.args)
        settings = read_settings(arguments.scenario, changes=arguments.set)
        names.append(Scenario().with_settings(settings).name)
    return names
