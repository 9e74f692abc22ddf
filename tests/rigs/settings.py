"""Each integration's part of the agent's settings."""

from gpuwarden.integrations.job_files import JobFileIntegration
from gpuwarden.integrations.kubernetes import KubernetesIntegration
from gpuwarden.integrations.slurm import SlurmIntegration
from gpuwarden.integrations.web import WebIntegration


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
