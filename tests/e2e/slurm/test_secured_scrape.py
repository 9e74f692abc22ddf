"""Prometheus itself scrapes over mutual TLS and with a password. This rig has it at hand."""

import json

from gpuwarden.sim.machine import Machine
from rigs.agent import Agent, wait_for
from rigs.certificates import Authority, hashed
from rigs.prometheus import Prometheus


def test_only_the_scrape_with_a_certificate_and_the_password_succeeds(tmp_path):
    (machine := Machine(tmp_path / "machine")).create("t4")
    authority = Authority(tmp_path)
    authority.issue("server")
    certificate, key = authority.issue("client", "DNS:prometheus")
    tls = {"cert_file": "server.crt", "key_file": "server.key", "client_ca_file": "ca.crt"}
    tls |= {"client_auth_type": "RequireAndVerifyClientCert", "client_allowed_sans": ["prometheus"]}
    web = {"tls_server_config": tls, "basic_auth_users": {"prometheus": hashed("right")}}
    (tmp_path / "web.yml").write_text(json.dumps(web))
    agent = Agent(tmp_path, "--web-config-file", tmp_path / "web.yml", GPUWARDEN_SIM=machine.folder)

    def job(name, password, **identity):
        return {
            "job_name": name,
            "scheme": "https",
            "scrape_interval": "1s",
            "tls_config": {"ca_file": str(authority.certificate), **identity},
            "basic_auth": {"username": "prometheus", "password": password},
            "static_configs": [{"targets": [agent.url.removeprefix("https://")]}],
        }

    def by_job(query):
        return {each["metric"]["job"]: each["value"][1] for each in prometheus.query(query)}

    identity = {"cert_file": str(certificate), "key_file": str(key)}
    try:
        jobs = [
            job("both", "right", **identity),
            job("guess", "x", **identity),
            job("bare", "right"),
        ]
        with Prometheus(tmp_path / "prometheus", config={"scrape_configs": jobs}) as prometheus:
            wait_for(lambda: len(by_job("up")) == 3 and by_job("gpuwarden_device_up"))
            assert by_job("up") == {"both": "1", "guess": "0", "bare": "0"}
            assert by_job("gpuwarden_device_up") == {"both": "1"}
    finally:
        agent.stop()
