"""Each integration's part of the agent's settings."""

import time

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
