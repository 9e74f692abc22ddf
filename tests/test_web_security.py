"""TLS and passwords, on the real command."""

import base64
import http.client
import json
import ssl
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuwarden.base.errors import InputError
from gpuwarden.integrations.web.access_control import ConfigFile, TokenBucket
from gpuwarden.integrations.web.config import Tls, parse_web_config
from rigs.agent import TIMEOUT, run, wait_for
from rigs.certificates import Authority, hashed

TLS = {"cert_file": "server.crt", "key_file": "server.key"}
MUTUAL = TLS | {"client_auth_type": "RequireAndVerifyClientCert", "client_ca_file": "ca.crt"}


@pytest.fixture
def ca(tmp_path):
    authority = Authority(tmp_path)
    authority.issue("server")
    return authority


@pytest.fixture
def web(tmp_path):
    def write(tls=None, **more):
        (tmp_path / "web.yml").write_text(json.dumps({"tls_server_config": tls, **more}))
        return tmp_path / "web.yml"

    return write


@pytest.fixture
def secured(serve, machine):
    machine.create("t4")
    return lambda path: serve("--web-config-file", path)


def connect(agent, context=None):
    address = agent.url.partition("//")[2]
    if context:
        return http.client.HTTPSConnection(address, context=context, timeout=TIMEOUT)
    return http.client.HTTPConnection(address, timeout=TIMEOUT)


def status(agent, context=None, login=None, path="/metrics"):
    """None when there is no answer in HTTP."""
    headers = (
        {"Authorization": f"Basic {base64.b64encode(login.encode()).decode()}"} if login else {}
    )
    connection = connect(agent, context)
    try:
        connection.request("GET", path, headers=headers)
        return connection.getresponse().status
    except (OSError, http.client.HTTPException):
        return None
    finally:
        connection.close()


def test_passwords_guard_every_route(secured, web):
    long = "p" * 72
    users = {"ada": hashed("sécret:1"), "bob": hashed(long).replace("$2b$", "$2y$")}
    headers = {"headers": {"x-frame-options": "deny"}}
    agent = secured(web(basic_auth_users=users, http_server_config=headers))
    for _ in range(2):  # the second time from memory
        logins = ("ada:sécret:1", f"bob:{long}more", "ada:wrong", "eve:sécret:1", "ada:\0", "ada")
        assert [status(agent, login=each) for each in logins] == [200, 200, 401, 401, 401, 401]
    assert {status(agent, path=each) for each in ("/metrics", "/health", "/ready", "/x")} == {401}
    code, headers, body = agent.get("/metrics", Authorization="Basic é!")
    assert (code, headers["X-Frame-Options"], b"DCGM" in body) == (401, "deny", False)
    assert headers["WWW-Authenticate"].startswith("Basic ")

    web(basic_auth_users={"ada": hashed("new")})
    wait_for(lambda: status(agent, login="ada:new") == 200)
    assert status(agent, login="ada:sécret:1") == 401
    web().write_text("")
    wait_for(lambda: "turned off only by a restart" in agent.log)
    assert status(agent) == 401


def test_only_clients_of_the_authority_with_an_allowed_name_get_in(secured, web, ca, tmp_path):
    agent = secured(web(MUTUAL | {"client_allowed_sans": ["prometheus.example", "::1"]}))
    assert agent.url.startswith("https://")
    pairs = (
        ca.issue("named", "DNS:prometheus.example"),
        ca.issue("numbered", "IP:::1"),
        ca.issue("prometheus.example", "DNS:other.example"),
        Authority(tmp_path, "other").issue("foreign", "DNS:prometheus.example"),
        None,
    )
    assert [status(agent, ca.client(each)) for each in pairs] == [200, 200, 403, None, None]
    assert status(agent) is None
    assert (agent.stop(), "Traceback" in agent.log) == (0, False)


def test_a_reload_lowers_no_demand_and_a_new_authority_ends_old_connections(
    secured, web, ca, tmp_path
):
    agent, trusted = secured(web(MUTUAL)), ca.client(ca.issue("client"))
    assert status(agent, trusted) == 200
    web(TLS)
    wait_for(lambda: "lowered only by a restart" in agent.log)
    assert status(agent, ca.client()) is None
    (connection := connect(agent, trusted)).request("GET", "/health")
    assert connection.getresponse().read() == b"OK\n"
    Authority(tmp_path, "other")
    web(MUTUAL | {"client_ca_file": "other.crt"})
    assert connection.sock.recv(1) == b""
    connection.close()


def test_certificates_are_rotated_and_a_broken_pair_changes_nothing(secured, web, ca, tmp_path):
    agent = secured(web(TLS))
    assert status(agent, ca.client()) == 200
    (tmp_path / "server.key").write_text(ca.issue("other")[1].read_text())
    wait_for(lambda: "key values mismatch" in agent.log, lambda: agent.log)
    assert status(agent, ca.client()) == 200
    successor = Authority(tmp_path, "successor")
    successor.issue("server")
    wait_for(lambda: status(agent, successor.client()) == 200)
    assert status(agent, ca.client()) is None


@pytest.mark.parametrize(
    ("setting", "agreed"),
    [
        ({"min_version": "TLS13"}, None),
        ({"cipher_suites": ["TLS_AES_128_GCM_SHA256"]}, None),
        ({"cipher_suites": ["TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256"]}, "CHACHA20"),
    ],
)
def test_versions_and_suites_bind_a_client_of_tls_12(secured, web, ca, setting, agreed):
    agent, context = secured(web(TLS | setting)), ca.client()
    assert status(agent, context) == 200
    context.maximum_version = ssl.TLSVersion.TLSv1_2
    assert status(agent, context) == (200 if agreed else None)
    if agreed:
        connection = connect(agent, context)
        connection.connect()
        assert agreed in connection.sock.cipher()[0]
        connection.close()


def test_certificates_may_be_inline(web, ca, tmp_path):
    texts = {
        key: (tmp_path / f"server.{end}").read_text()
        for key, end in (("cert", "crt"), ("key", "key"))
    }
    policy = {
        "client_auth_type": "VerifyClientCertIfGiven",
        "client_ca": ca.certificate.read_text(),
    }
    assert ConfigFile(web(texts | policy)).load().context.verify_mode == ssl.CERT_OPTIONAL


@pytest.mark.parametrize(
    ("tls", "more", "cause"),
    [
        (None, {"basic_auth_user": {}}, "did you mean basic_auth_users"),
        (None, {"basic_auth_users": {"ada": "hunter2"}}, "not a bcrypt hash"),
        (None, {"basic_auth_users": {"ada": None}}, "'ada' is not a bcrypt hash"),
        (None, {"basic_auth_users": None}, "is empty"),
        ({"cert_file": None, "key_file": None}, {}, "lacks cert_file"),
        (MUTUAL | {"client_allowed_sans": None}, {}, "is empty"),
        (None, {"basic_auth_users": ["ada"]}, "wrong form"),
        (None, {"rate_limit": {"interval": "soon"}}, "interval: 'soon' is not a duration; write"),
        (None, {"rate_limit": {"interval": "5"}}, "has no unit"),
        (None, {"rate_limit": {"intervall": "1s"}}, "did you mean interval"),
        (None, {"rate_limit": {"interval": "1s", "burst": -1}}, "wrong form"),
        (None, {"http_server_config": {"headers": {"Server": "x"}}}, "cannot be set"),
        (None, {"http_server_config": {"headers": {"X-XSS-Protection": "1\nA: b"}}}, "one line"),
        ({"min_version": "TLS13"}, {}, "lacks cert_file"),
        (TLS | {"curve_preferences": ["P256"]}, {}, "'P256' is not a curve"),
        (TLS | {"min_version": "SSL3"}, {}, "use TLS12 or TLS13"),
        (TLS | {"min_version": "TLS13", "max_version": "TLS12"}, {}, "above max_version"),
        (TLS | {"cipher_suites": ["TLS_RSA_WITH_RC4_128_SHA"]}, {}, "not supported"),
        (TLS | {"client_auth_type": "RequireAnyClientCert"}, {}, "not supported"),
        (TLS | {"client_ca_file": "ca.crt"}, {}, "would admit everyone"),
        (TLS | {"client_allowed_sans": ["a"]}, {}, "needs client_auth_type"),
        (MUTUAL | {"client_ca_file": None}, {}, "add client_ca_file"),
        (MUTUAL | {"client_ca_file": "ca.key"}, {}, "no usable certificate"),
        (TLS | {"key_file": "gone"}, {}, "cannot read .*gone"),
        (TLS | {"key_file": "ca.key"}, {}, "key values mismatch"),
        (TLS | {"key_file": "locked.key"}, {}, "passphrase"),
    ],
)
def test_what_cannot_be_honoured_is_refused(web, ca, tmp_path, tls, more, cause):
    lock = [
        "-in",
        tmp_path / "server.key",
        "-out",
        tmp_path / "locked.key",
        "-passout",
        "pass:1234",
    ]
    subprocess.run(["openssl", "pkey", "-aes128", *lock], check=True)
    with pytest.raises(InputError, match=cause) as refusal:
        ConfigFile(web(tls, **more)).load()
    assert "hunter2" not in str(refusal.value)


def test_a_rate_limit_counts_every_request_and_outlasts_a_half_written_file(secured, web):
    users = {"ada": hashed("pw")}
    agent = secured(web(basic_auth_users=users, rate_limit={"interval": "1h30m", "burst": 3}))
    logins = ("ada:pw", "ada:guess", "ada:pw", "ada:pw", "ada:guess")
    assert [status(agent, login=each) for each in logins] == [200, 401, 200, 429, 429]
    web(
        basic_auth_users=users | {"bob": users["ada"]}, rate_limit={"interval": "1h30m", "burst": 3}
    )
    wait_for(lambda: "and its certificates" in agent.log)
    assert status(agent, login="bob:pw") == 429
    web(basic_auth_users=users)
    wait_for(lambda: "rate_limit can be turned off only by a restart" in agent.log)
    assert status(agent, login="ada:pw", path="/health") == 429
    web(basic_auth_users=users, rate_limit={"interval": "1us", "burst": 1})
    wait_for(lambda: status(agent, login="ada:pw") == 200)


def test_a_rate_limit_refills_up_to_its_burst():
    limit = parse_web_config({"rate_limit": {"interval": "1s1000ms", "burst": 2}}).rate_limit
    times = iter([0, 0, 0, 0, 1, 2, 2, 100, 100, 100])
    bucket = TokenBucket(limit, lambda: next(times))
    assert [int(bucket.take()) for _ in range(9)] == [1, 1, 0, 0, 1, 0, 1, 1, 0]


@pytest.mark.parametrize(
    ("listed", "offered"),
    [(["CurveP521", "X25519"], "X25519"), (["CurveP384"], "secp384r1")],
)
def test_no_curve_but_a_listed_one_is_used(secured, web, ca, listed, offered):
    def status_with(curve):
        client = ca.client()
        client.set_ecdh_curve(curve)
        return status(agent, client)

    agent = secured(web(TLS | {"curve_preferences": listed}))
    assert [status_with(each) for each in (offered, "prime256v1")] == [200, None]
    older = ca.client()
    older.maximum_version = ssl.TLSVersion.TLSv1_2
    assert status(agent, older) == 200
    assert ("only X25519 is offered" in agent.log) == (len(listed) > 1)


def test_an_old_version_and_any_certificate_start_with_stricter_rules(secured, web, ca, tmp_path):
    path = web(MUTUAL | {"client_auth_type": "RequireAnyClientCert", "min_version": "TLS10"})
    agent = secured(path)
    pairs = (ca.issue("client"), Authority(tmp_path, "other").issue("foreign"), None)
    assert [status(agent, ca.client(each)) for each in pairs] == [200, None, None]
    assert ConfigFile(path).load().context.minimum_version == ssl.TLSVersion.TLSv1_2
    checked = run("dcgm-exporter", "--web-config-file", path, "config", "validate")
    assert checked.returncode == 0
    for warning in ("raised from TLS10 to TLS12", "acts as RequireAndVerifyClientCert"):
        assert (agent.log.count(warning), checked.stderr.count(warning)) == (1, 1)


@pytest.mark.parametrize("policy", ["VerifyClientCertIfGiven", "RequestClientCert"])
def test_allowed_names_bind_even_where_a_certificate_is_optional(secured, web, ca, policy):
    agent = secured(web(MUTUAL | {"client_auth_type": policy, "client_allowed_sans": ["a"]}))
    pairs = (ca.issue("a", "DNS:a"), ca.issue("b", "DNS:b"), None)
    assert [status(agent, ca.client(each)) == 200 for each in pairs] == [True, False, False]


@pytest.mark.parametrize(
    ("tls", "more", "warning"),
    [
        (MUTUAL | {"client_auth_type": "RequestClientCert"}, {}, "admits everyone"),
        (None, {"rate_limit": {"burst": 5}}, "no effect without an interval"),
        (None, {"rate_limit": {"interval": 10**9}}, "every request gets 429"),
    ],
)
def test_what_is_likely_a_mistake_starts_with_a_warning(web, ca, tls, more, warning):
    file = ConfigFile(web(tls, **more))
    assert warning in "".join(file.warnings(file.load()))


def test_a_bad_file_ends_the_agent_and_quotes_no_secret(tmp_path):
    (tmp_path / "web.yml").write_text("basic_auth_users:\n  ada: hunter2: x\n")
    done = run("serve", "--listen", "127.0.0.1:0", "--web-config-file", tmp_path / "web.yml")
    assert (done.returncode, done.stderr.count("\n"), "hunter2" in done.stderr) == (2, 1, False)
    assert "web.yml, line 2" in done.stderr


KEYS = ("tls_server_config", "basic_auth_users", "http_server_config", "headers", "http2")
VALUES = st.recursive(
    st.sampled_from([None, True, 0, "", "x", "TLS13", "RequireAndVerifyClientCert"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(KEYS + Tls.__struct_fields__), inner, max_size=4)
    ),
)


@given(st.dictionaries(st.sampled_from(KEYS[:3]), VALUES))
def test_whatever_asks_for_protection_gets_it_or_is_refused(content):
    try:
        config = parse_web_config(content)
    except InputError:
        return
    tls = content.get("tls_server_config") or {}
    assert bool(config.tls) == bool(tls)
    assert not content.get("basic_auth_users"), "none of these values is a hash"
