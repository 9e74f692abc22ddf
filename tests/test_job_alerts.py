"""The optional alerts, from the agent's series through the recording rules."""

import pytest

from rules.runner import expect, failures_of, series

pytestmark = pytest.mark.usefixtures("promtool")

FILES = ("recording.yaml", "job-alerts.yaml")
MINUTES = 36
STEADY = f"1x{MINUTES}"


def device(name, activity, *, clock=1980, model="H100", profile="", held=STEADY, busy=""):
    """A GPU, or a slice of one, on a node of its own. The job's id is `name` without its last."""
    gpu = {"node_name": name, "instance": name, "gpu": "0", "UUID": name}
    own = gpu | ({"GPU_I_ID": "1"} if profile else {})
    owner = {"source": "slurm", "job_id": name[:-1], "user": "ann"}
    found = [
        series("gpuwarden_device_up", STEADY, **own),
        series("gpuwarden_device_info", STEADY, **own, model=model, profile=profile),
        series("gpuwarden_device_share_ratio", f"{0.5 if profile else 1}x{MINUTES}", **own),
        series("gpuwarden_device_read_timestamp_seconds", f"0+60x{MINUTES}", **own),
        series("gpuwarden_board_sm_clock_hertz", f"{clock}e6x{MINUTES}", **gpu),
        series("gpuwarden_owner_info", held, **own, **owner),
    ]
    if activity is not None:
        busy = busy or f"0+{activity * 60}x{MINUTES}"
        found.append(series("gpuwarden_device_busy_seconds_total", busy, **own))
    return found


def job(name, *activities, **options):
    return [
        each
        for number, activity in enumerate(activities)
        for each in device(f"{name}{number}", activity, **options)
    ]


def firing(alert, by, at, *labels):
    alerts = f'sum by ({by}) (ALERTS{{alertname="{alert}"}})'
    return expect(alerts, at, dict.fromkeys(labels, 1))


def test_only_gpus_that_were_measured_idle_for_half_an_hour_alert(tmp_path):
    fleet = [
        *job("idle", 0),
        *job("partly", 0.9, 0.01, 0),
        *job("slow", 0.1),
        *job("unmeasured", None),
        *job("blind", 0, busy="0x10 stale _x10 0x14"),
        *job("restarted", 0, busy="0x10 stale 0x24"),
        *job("late", 0, held="_x15 1x21"),
        *job("ended", 0, held="1x32 stale"),
        *job("woke", 0, busy="0x30 60+60x5"),
    ]
    early = ("idle", "partly", "restarted", "ended", "woke")
    told = [
        {
            "exp_labels": {"severity": "info", "source": "slurm", "user": "ann"}
            | {"job_id": name, "owner": name},
            "exp_annotations": {
                "summary": f"Job {name} of ann has left {gpus} idle for half an hour",
                "description": "Nobody else can use what it holds. End it, or ask for fewer GPUs "
                "next time. 'gpuwarden report job' shows which GPUs are idle.",
            },
        }
        for name, gpus in (("idle", "1 GPU"), ("partly", "2 GPUs"), ("restarted", "1 GPU"))
    ]
    test = {
        "input_series": fleet,
        "promql_expr_test": [
            firing("GpusHeldIdle", "owner", "27m"),
            firing("GpusHeldIdle", "owner", "30m", *(f'owner="{name}"' for name in early)),
        ],
        "alert_rule_test": [{"eval_time": "35m", "alertname": "GpusHeldIdle", "exp_alerts": told}],
    }
    assert failures_of(tmp_path, [test], files=FILES) == ""


def test_a_straggler_is_one_device_that_stays_apart_from_its_like(tmp_path):
    fleet = [
        *job("low", 0.9, 0.9, 0.9, 0.3),
        *job("high", 0.4, 0.4, 1),
        *job("pair", 0.9, 0.2),
        *job("braked", 0.9, 0.9),
        *device("braked2", 0.9, clock=900),
        *job("sliced", 0.9, profile="3g"),
        *device("sliced1", 0.9, profile="3g", clock=900),
        *job("ended", 0.9, 0.2, held="1x15 stale"),
        # None of these has one.
        *job("single", 0.2, clock=900),
        *job("even", 0.9, 0.8, 0.7),
        *job("halves", 0.9, 0.9, 0.1, 0.1),
        *job("alone", 0.9, 0, 0),
        *job("unmeasured", 0.9, 0.9),
        *device("unmeasured2", None, clock=900),
        *job("models", 0.9, 0.9),
        *device("models2", 0.3, model="A100", clock=1410),
        *job("sizes", 0.9, 0.9, profile="1g"),
        *device("sizes2", 0.3, profile="3g"),
        *job("brief", 0.9, 0.9),
        *device("brief2", 0, busy="0+54x5 270x5 324+54x20"),
        *job("shared", 0.9, 0.9, 0.2),
        series(
            "gpuwarden_owner_info",
            STEADY,
            node_name="shared2",
            instance="shared2",
            gpu="0",
            UUID="shared2",
            source="slurm",
            job_id="other",
        ),
        # Its clock is low because it has no work, so only its activity is apart.
        *job("resting", 0.9, 0.9),
        *device("resting2", 0, clock=345),
    ]
    apart = [
        *(f'UUID="{name}",reason="activity"' for name in ("low3", "high2", "pair1", "resting2")),
        *(f'UUID="{name}",reason="clock"' for name in ("braked2", "sliced1")),
    ]
    test = {
        "input_series": fleet,
        "promql_expr_test": [
            firing("GpuStraggler", "UUID, reason", "12m"),
            firing(
                "GpuStraggler", "UUID, reason", "14m", *apart, 'UUID="ended1",reason="activity"'
            ),
            firing("GpuStraggler", "UUID, reason", "16m", *apart),
        ],
    }
    told = {
        "exp_labels": {"severity": "warning", "reason": "clock", "model": "H100", "gpu": "0"}
        | {"source": "slurm", "user": "ann", "job_id": "7", "owner": "7"}
        | {"node_name": "71", "UUID": "71"},
        "exp_annotations": {
            "summary": "GPU 0 on 71 has a lower clock than the other GPUs of job 7",
            "description": "The other GPUs may be waiting for it. Run 'gpuwarden status' on the "
            "node, and check the GPU's cooling and power limit.",
        },
    }
    wording = {
        "input_series": device("70", 0.9) + device("71", 0.9, clock=900),
        "alert_rule_test": [
            {"eval_time": "14m", "alertname": "GpuStraggler", "exp_alerts": [told]}
        ],
    }
    assert failures_of(tmp_path, [test, wording], files=FILES) == ""
