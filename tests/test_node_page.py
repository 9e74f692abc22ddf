"""The node page, in headless Chromium."""

import contextlib
import json
import re
import signal
import socket
from types import SimpleNamespace

import pytest
from msgspec.structs import replace
from playwright.sync_api import Error, expect

from gpuwarden.integrations.web.routes import Reply, text_reply
from gpuwarden.model.status import OwnerStatus
from rigs.agent import TIMEOUT, wait_for
from rigs.browser import Site, running_chromium
from rigs.certificates import hashed
from rigs.health import restart
from rigs.scheduled import plugin

HOSTILE = """</title><img src=x onerror="document.title='owned'">&amp;'"""
CONTROLS, ESCAPED = "\x1b[2J\n\u202e\x07", r"\x1b[2J\n\u202e\x07"
NOON = 1_800_000_000
_CONTRASTS = """() => {
  const light = colour => colour.match(/[\\d.]+/g).slice(0, 3).map(c => c / 255)
    .map(c => c <= 0.04045 ? c / 12.92 : ((c + 0.055) / 1.055) ** 2.4)
    .reduce((sum, c, i) => sum + c * [0.2126, 0.7152, 0.0722][i], 0.05);
  const behind = e => (c => c === 'rgba(0, 0, 0, 0)' ? behind(e.parentElement) : c)(
    getComputedStyle(e).backgroundColor);
  return [...document.body.querySelectorAll('*')].filter(e => e.textContent).map(e => {
    const ratio = light(getComputedStyle(e).color) / light(behind(e));
    return Math.max(ratio, 1 / ratio);
  });
}"""

expect.set_options(timeout=1000 * TIMEOUT)


@pytest.fixture(scope="module")
def chromium():
    with running_chromium() as browser:
        yield browser


@pytest.fixture
def browser(chromium):
    yield chromium
    for context in chromium.contexts:
        context.close()


@pytest.fixture
def site(node):
    """Eight busy GPUs, of which GPU 5 has a pod."""
    node.machine.create("h100*8")
    for index in range(8):
        node.machine.load(str(index), 0.5)
    node.start()
    node.cycle(3)
    with Site(node.agent.status(with_history=True)) as site:
        change(site, 5, owners=(pod("b"),))
        yield site


@pytest.fixture
def address():
    """One that no other test is given, even while no agent listens on it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{holder.getsockname()[1]}"


def pod(name, utilisation=0.25):
    return OwnerStatus(f"pod team/{name}", "kubelet", {}, None, None, utilisation)


def change(site, index, **values):
    gpus = (replace(e, **values) if e.index == index else e for e in site.status.gpus)
    site.status = replace(site.status, gpus=tuple(gpus))


def visit(browser, server, fragment="", **context):
    """Open the page. Its clocks stand still until the test moves them."""
    page = browser.new_page(**context)
    if context.get("java_script_enabled", True):
        page.clock.install(time=NOON - 3600)
        page.clock.pause_at(NOON)
    page.asked, page.complaints = [], []
    page.on("request", lambda request: page.asked.append(request.url))
    page.on("console", lambda message: page.complaints.append(message.text))
    page.goto(server.url + fragment)
    return page


def hurry(page, condition):
    """Let the page's time pass quickly until the condition holds."""
    wait_for(lambda: condition() or page.clock.run_for(1000), lambda: shown(page), 1.0)


def shown(page):
    return page.evaluate("document.body.innerText")


def is_withdrawn(page):
    text = shown(page)
    values = re.findall(r"healthy\n|[0-9]%|GiB|°C|pod ", text)
    return not values and "No values: the agent has not answered since" in text


def select(page, selector):
    page.evaluate("s => getSelection().selectAllChildren(document.querySelector(s))", selector)


def selection(page):
    return page.evaluate("getSelection().toString()")


def corners(page):
    """Where each card is, from the corner of the first."""
    return page.evaluate(
        """() => [...document.querySelectorAll('main .card')].map(e => e.getBoundingClientRect())
          .map((box, _, [first]) => [box.y - first.y, box.x - first.x])"""
    )


def places(page, gpu):
    """Where each slice begins and how long it is, in eighths of its GPU."""
    return page.evaluate(
        """gpu => {
          const all = document.querySelector(`#gpu-${gpu} .layout`).getBoundingClientRect();
          return [...document.querySelectorAll(`#gpu-${gpu} .slice`)]
            .map(each => each.getBoundingClientRect())
            .flatMap(box => [8 * (box.x - all.x) / all.width, 8 * box.width / all.width]);
        }""",
        gpu,
    )


def test_it_is_to_scale_refreshes_itself_and_asks_for_nothing_else(browser, repair_node):
    agent = repair_node.serve()
    agent.until(lambda scrape: scrape.find("DCGM_FI_PROF_GR_ENGINE_ACTIVE", gpu=1))
    page = visit(browser, agent)
    hurry(page, lambda: "50%" in shown(page) and page.locator(".card").count() == 2)
    assert places(page, 0) == pytest.approx([2, 1, 4, 4], abs=0.02)
    expect(page.locator(".sources")).to_contain_text("nvml")
    repair_node.machine.fault("0", "xid=48")
    repair_node.machine.fault("1", "lost")
    hurry(page, lambda: page.title().startswith("GPU 0 unhealthy, GPU 1 down · "))
    issue = page.locator("#gpu-0 .issue")
    expect(issue).to_contain_text(re.compile("xid_48: .* UTC.; run 'gpuwarden reset 0'"))
    expect(page.locator("#gpu-0 .xids")).to_contain_text("XID 48: Uncorrectable ECC error")
    gpu = repair_node.gpu(0)
    expect(page.locator("#gpu-0")).to_contain_text(gpu["pci_bus_id"])
    expect(page.locator("#gpu-0")).to_contain_text(gpu["slices"][0]["uuid"])
    assert page.locator("#gpu-1 .activity path").get_attribute("d")
    expect(page.locator("#gpu-1 .badge")).to_have_text("down")
    expect(page.locator("#gpu-1 .activity")).to_contain_text("n/a")
    assert page.locator("#gpu-1 .bar i").count() == 0
    assert (set(page.asked), page.complaints) == ({agent.url + "/"}, [])


def test_unknown_positions_are_not_made_up(browser, repair_node):
    repair_node.machine.create("h100", privileged=False)
    repair_node.machine.add_slice("0", "3g.40gb", 4)
    page = visit(browser, repair_node.serve())
    hurry(page, lambda: "the positions are not known" in shown(page))
    assert places(page, 0) == pytest.approx([0, 8 * 3 / 7], abs=0.02)


def test_names_stay_text_and_it_is_legible_on_a_phone_day_and_night(
    browser, repair_node, kubelet_pods
):
    name = HOSTILE + "x" * 200
    kubelet_pods.give(name + CONTROLS, plugin(repair_node.gpu(1)["slices"][0]["uuid"]))
    repair_node.machine.fault("0", "ecc")
    agent = repair_node.serve("--node-name", HOSTILE, "--kubelet-socket", kubelet_pods.socket)
    agent.until(lambda scrape: scrape.find("gpuwarden_owner_info", source="kubelet"))
    grounds = []
    for scheme in ("light", "dark"):
        page = visit(browser, agent, color_scheme=scheme, viewport={"width": 320, "height": 640})
        assert page.title().endswith(f"{HOSTILE} · gpuwarden")
        expect(page.locator("#gpu-1 .owners")).to_have_text(f"pod ns/{name}{ESCAPED}")
        assert page.locator("#gpu-1 .slice").get_attribute("title").endswith(name + ESCAPED)
        assert (page.locator("img, form").count(), page.locator("script").count()) == (0, 1)
        assert page.evaluate("document.documentElement.scrollWidth") == 320
        assert min(page.evaluate(_CONTRASTS)) >= 4.5
        ground = page.evaluate("getComputedStyle(document.body).backgroundColor")
        grounds.append(int(re.search(r"\d+", ground)[0]))
    assert grounds[0] > 200 > 50 > grounds[1]


def test_it_is_behind_the_password_and_read_only(browser, repair_node, serve):
    (web := repair_node.folder / "web.yml").write_text(
        json.dumps({"basic_auth_users": {"me": hashed("pw")}})
    )
    agent = serve("--web-config-file", web)
    assert agent.status("/") == 401
    page = visit(browser, agent, http_credentials={"username": "me", "password": "pw"})
    hurry(page, lambda: page.locator(".card").count() == 2)
    assert page.request.post(agent.url).status == 405
    in_address = visit(browser, SimpleNamespace(url=agent.url.replace("//", "//me:pw@")))
    repair_node.machine.fault("0", "xid=48")
    for each in (page, in_address):
        hurry(each, lambda each=each: each.title().startswith("GPU 0 unhealthy"))


def test_without_a_driver_it_says_why(repair_node):
    repair_node.machine.unload_driver()
    status, headers, body = repair_node.serve().get("/")
    assert (status, headers["Cache-Control"]) == (200, "no-store")
    assert b"No values: no simulated driver" in body


def test_a_frozen_agent_and_a_restart_withdraw_the_values_until_it_is_back(
    browser, repair_node, address
):
    agent = repair_node.serve("--listen", address)
    page = visit(browser, agent, "/#gpu-1")
    page.evaluate("window.isSamePage = true")
    agent.process.send_signal(signal.SIGSTOP)
    try:
        hurry(page, lambda: is_withdrawn(page))
    finally:
        agent.process.send_signal(signal.SIGCONT)
    hurry(page, lambda: "50%" in shown(page))
    agent.stop()
    hurry(page, lambda: is_withdrawn(page))
    repair_node.machine.fault("0", "ecc")
    repair_node.serve("--listen", address)
    hurry(page, lambda: page.title().startswith("GPU 0 unhealthy"))
    assert "has not answered" not in shown(page)
    assert page.evaluate("window.isSamePage")


def test_a_policy_that_stops_the_script_makes_it_reload_instead(repair_node, serve):
    headers = {"content-security-policy": "default-src 'none'; style-src 'unsafe-inline'"}
    web = repair_node.folder / "web.yml"
    web.write_text(json.dumps({"http_server_config": {"headers": headers}}))
    agent = serve("--web-config-file", web)
    assert agent.get("/")[1]["Refresh"] == "5; url=./"
    assert agent.get("/metrics")[1]["Refresh"] is None


@pytest.mark.parametrize(
    ("instead", "cause"),
    [
        (None, " UTC. This page keeps asking"),
        (text_reply(502, "bad gateway"), "(HTTP status 502)"),
        (text_reply(200, "please log in"), "(another page answers in its place)"),
    ],
)
def test_without_answers_it_withdraws_within_15_s_and_comes_back_as_it_was(
    browser, site, instead, cause
):
    change(site, 2, up=False, healthy=None, problem="it hangs")
    page = visit(browser, site, "#gpu-7", viewport={"width": 400, "height": 500})
    page.locator("#summary a").evaluate("link => link.focus({preventScroll: true})")
    select(page, "#gpu-5 bdi")
    scrolled = page.evaluate("scrollY")
    assert scrolled > 1000
    site.instead = instead
    if not instead:
        site.answers.clear()
    page.clock.run_for(5000)
    assert "50%" in shown(page)
    page.clock.run_for(9000)
    assert is_withdrawn(page)
    assert page.title() == "no answer · node · gpuwarden"
    expect(page.locator("#stale")).to_be_in_viewport()
    hurry(page, lambda: cause in shown(page))
    site.instead = None
    site.answers.set()
    hurry(page, lambda: "50%" in shown(page))
    assert page.title() == "GPU 2 down · node · gpuwarden"
    assert (selection(page), page.evaluate("scrollY")) == ("pod team/b", scrolled)
    expect(page.locator("#summary a")).to_be_focused()


def test_a_stopped_cycle_withdraws_the_values_and_keeps_the_cards_places(browser, site, node):
    page = visit(browser, site, "#gpu-7", viewport={"width": 400, "height": 500})
    before, places = site.status, corners(page)
    node.now += 11
    site.status = node.agent.status(with_history=True)
    hurry(page, lambda: "No values: the last cycle is too old" in shown(page))
    assert not re.findall(r"healthy\n|[0-9]%", shown(page))
    assert corners(page) == places
    expect(page.locator("#gpu-7 .name")).to_be_in_viewport()
    site.status = before
    hurry(page, lambda: "50%" in shown(page))


@pytest.mark.parametrize("event", ["timer", "visibilitychange", "resume"])
def test_after_sleep_or_in_a_tab_without_timers_old_values_go_at_once(browser, site, event):
    page = visit(browser, site)
    site.answers.clear()
    page.clock.set_system_time(NOON + 3600)  # the steady clock and the timers stand still
    if event == "timer":
        page.clock.run_for(2000)
    else:
        page.evaluate("name => document.dispatchEvent(new Event(name))", event)
    assert is_withdrawn(page)
    site.answers.set()
    expect(page.locator("#gpu-0 .badge")).to_be_visible()


def test_an_answer_from_before_the_sleep_is_not_shown(browser, site):
    page = visit(browser, site)
    site.answers.clear()
    page.clock.run_for(2000)
    wait_for(lambda: len(site.asked) == 2)
    page.clock.set_system_time(NOON + 3600)
    site.answers.set()
    wait_for(lambda: is_withdrawn(page))


def test_back_from_the_metrics_it_comes_from_the_cache_and_goes_on(browser, site):
    page = visit(browser, site)
    # Playwright loses track of a page that comes from the cache.
    session = page.context.new_cdp_session(page)

    def evaluate(code):
        with contextlib.suppress(Error):  # it was between two pages
            return session.send("Runtime.evaluate", {"expression": code})["result"].get("value")

    page.evaluate(
        """() => {
          addEventListener('pagehide', () => {
            const later = Date.now() + 60000;
            Date.now = () => later;
          });
          addEventListener('pageshow', event => {
            if (event.persisted) window.textFromCache = document.body.innerText;
          });
        }"""
    )
    page.click("text=metrics")
    page.wait_for_url(f"{site.url}metrics")
    change(site, 7, up=False, healthy=None, problem="it hangs")
    evaluate("history.back()")
    at_first = wait_for(lambda: evaluate("window.textFromCache"))
    assert "has not answered" in at_first
    assert "50%" not in at_first
    wait_for(lambda: evaluate("document.title") == "GPU 7 down · node · gpuwarden")


def test_the_selection_stays_while_all_around_it_changes(browser, site):
    page = visit(browser, site, viewport={"width": 400, "height": 500})
    page.locator("#gpu-5").scroll_into_view_if_needed()
    select(page, "#gpu-5 bdi")
    top = page.locator("#gpu-5").bounding_box()["y"]
    change(site, 0, up=False, healthy=None, problem="it hangs")
    for number, names in enumerate(["b", "abc", "cab", "bca", "b"], 1):
        owners = tuple(pod(each, number / 10) for each in names)
        change(site, 5, owners=owners, quarantined=number % 2 == 0)
        wanted = [f"pod team/{each} ({number}0%)" for each in names]
        hurry(page, lambda w=wanted: page.locator("#gpu-5 .owners li").all_inner_texts() == w)
        assert selection(page) == "pod team/b"
    assert page.locator("#gpu-5").bounding_box()["y"] == pytest.approx(top, abs=1)
    change(site, 5, owners=(pod("d"),))
    hurry(page, lambda: "pod team/d" in shown(page))
    assert selection(page) == ""  # or another pod's name would be copied
    assert (set(site.asked), page.complaints) == ({"/nodes/a/"}, [])


def test_names_stay_text_when_they_arrive_in_an_update(browser, site):
    page = visit(browser, site)
    name = HOSTILE + CONTROLS
    change(site, 5, owners=(pod(name, None),), model=name, up=False, healthy=None, problem=name)
    site.status = replace(site.status, node_name=name)
    hurry(page, lambda: page.title() == f"GPU 5 down · {HOSTILE}{ESCAPED} · gpuwarden")
    assert page.locator("#gpu-5 .owners").inner_text() == f"pod team/{HOSTILE}{ESCAPED}"
    site.answers.clear()
    hurry(page, lambda: page.title() == f"no answer · {HOSTILE}{ESCAPED} · gpuwarden")
    assert (page.locator("img").count(), page.complaints) == (0, [])


def test_the_first_screen_names_dead_and_missing_gpus_whose_cards_stay_in_order(
    browser, site, node
):
    page = visit(browser, site, viewport={"width": 1200, "height": 400})
    expect(page.locator("#summary")).to_have_text("GPUs: 8 healthy")
    before, bus = corners(page), site.status.gpus[2].pci_bus_id
    node.machine.fault("7", "fallen-off")
    node.cycle(3)
    site.status = node.agent.status()
    hurry(page, lambda: page.title() == "GPU 7 down · node · gpuwarden")
    expect(page.locator("#summary li")).to_have_text(
        "GPU 7 down: The GPU is gone from the PCIe bus"
    )
    expect(page.locator("#summary li")).to_be_in_viewport()
    assert corners(page) == sorted(corners(page))
    assert [x for _, x in corners(page)] == [x for _, x in before]
    page.click("#summary a")
    expect(page.locator("#gpu-7")).to_be_in_viewport()
    node.stop()
    node.machine.reboot()
    node.machine.fault("2", "missing")
    restart(node)
    site.status = node.agent.status()
    hurry(page, lambda: f"GPU {bus} missing" in page.title())
    assert page.locator("main .name").all_inner_texts()[1:4] == ["GPU 1", f"GPU {bus}", "GPU 2"]


def test_after_an_upgrade_it_loads_the_new_script(browser, site):
    page = visit(browser, site)
    page.evaluate("document.documentElement.dataset.build = 'older'")
    with page.expect_event("load", timeout=1000 * TIMEOUT):
        page.evaluate("dispatchEvent(new Event('online'))")
    assert page.locator("html").get_attribute("data-build") != "older"


def test_without_scripts_it_reloads_at_a_fragment_and_withdraws_if_it_cannot(browser, site):
    size = {"width": 400, "height": 500}
    page = visit(browser, site, "#gpu-7", java_script_enabled=False, viewport=size)
    expect(page.locator("#stale")).to_be_hidden()
    change(site, 7, activity_ratio=0.77)
    expect(page.locator("#gpu-7 .activity")).to_contain_text("77%")
    site.instead = Reply(204, {}, b"")  # the browser stays on the old page
    expect(page.locator("#gpu-7")).to_be_in_viewport()
    assert page.locator("#metrics").get_attribute("target") == "_blank"
    # As if it had not been reloaded for 15 s.
    text = page.evaluate(
        """() => {
          document.getAnimations().forEach(each => { each.currentTime = 15000 });
          return document.body.innerText;
        }"""
    )
    assert "could not reload itself" in text
    assert not re.findall(r"healthy\n|[0-9]%", text)
