"""Each integration's part of the agent's settings."""

import time

from gpuwarden.dcgm_exporter.flags import parse_flags
from gpuwarden.dcgm_exporter.source import ExporterSource
from gpuwarden.integrations import Context
from gpuwarden.integrations.job_files import JobFileIntegration
from gpuwarden.integrations.kubernetes import KubernetesIntegration
from gpuwarden.integrations.slurm import SlurmIntegration
from gpuwarden.integrations.web import WebIntegration


def context_of(tasks=None, changed=lambda: None):
    """The context for a part that runs without an agent."""
    unused = dict.fromkeys(Context._fields)
    given = {"tasks": tasks, "changed": changed, "clock": time.monotonic}
    return Context(**unused | given | {"sees_all_processes": True})


def exporter_settings(*words, **environ):
    """The settings of `gpuwarden dcgm-exporter` with these arguments and variables."""
    return ExporterSource(parse_flags([*map(str, words)], environ), environ).first


def kubernetes_of(settings):
    return settings.integration(KubernetesIntegration).settings


def plugin_of(settings):
    return settings.integration(KubernetesIntegration).plugin


def slurm_of(settings):
    return settings.integration(SlurmIntegration).settings


def web_of(settings):
    return settings.integration(WebIntegration).settings


def job_folder_of(settings):
    return settings.integration(JobFileIntegration).folder
