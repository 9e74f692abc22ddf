"""The node page, in headless Chromium."""

import json
import re

import pytest
from playwright.sync_api import expect, sync_playwright

from rigs.agent import TIMEOUT
from rigs.certificates import hashed
from rigs.programs import needed
from rigs.scheduled import plugin

HOSTILE = """</title><img src=x onerror="document.title='owned'">&amp;'"""
# Whatever the browser would look up by itself goes nowhere.
_OFFLINE = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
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
    program = needed("chromium", "chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=[_OFFLINE])
        yield browser
        browser.close()


@pytest.fixture
def browser(chromium):
    yield chromium
    for context in chromium.contexts:
        context.close()


def visit(browser, agent, **context):
    page = browser.new_page(**context)
    page.asked, page.complaints = [], []
    page.on("request", lambda request: page.asked.append(request.url))
    page.on("console", lambda message: page.complaints.append(message.text))
    page.goto(agent.url)
    return page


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
    assert places(page, 0) == pytest.approx([2, 1, 4, 4], abs=0.02)
    expect(page.locator("#gpu-1 .activity")).to_contain_text("50%")
    expect(page.locator(".sources")).to_contain_text("nvml")
    repair_node.machine.fault("0", "xid=48")
    repair_node.machine.fault("1", "lost")
    expect(page.locator("#gpu-0 .issue")).to_contain_text("xid_48")
    expect(page.locator("#gpu-1 .badge")).to_have_text("down")
    expect(page.locator("#gpu-1 .activity")).to_contain_text("n/a")
    assert page.locator("#gpu-1 .bar i").count() == 0
    assert (set(page.asked), page.complaints) == ({agent.url + "/"}, [])


def test_unknown_positions_are_not_made_up(browser, repair_node):
    repair_node.machine.create("h100", privileged=False)
    repair_node.machine.add_slice("0", "3g.40gb", 4)
    page = visit(browser, repair_node.serve())
    expect(page.locator("#gpu-0")).to_contain_text("the positions are not known")
    assert places(page, 0) == pytest.approx([0, 8 * 3 / 7], abs=0.02)


def test_names_stay_text_and_it_is_legible_on_a_phone_day_and_night(
    browser, repair_node, kubelet_pods
):
    name = HOSTILE + "x" * 200
    kubelet_pods.give(name, plugin(repair_node.gpu(1)["slices"][0]["uuid"]))
    repair_node.machine.fault("0", "ecc")
    agent = repair_node.serve("--node-name", HOSTILE, "--kubelet-socket", kubelet_pods.socket)
    agent.until(lambda scrape: scrape.find("gpuwarden_owner_info", source="kubelet"))
    grounds = []
    for scheme in ("light", "dark"):
        page = visit(browser, agent, color_scheme=scheme, viewport={"width": 320, "height": 640})
        assert page.title() == f"{HOSTILE} · gpuwarden"
        expect(page.locator("#gpu-1 .owners")).to_have_text(f"pod ns/{name}")
        assert page.locator("#gpu-1 .slice").get_attribute("title").endswith(name)
        assert page.locator("img, script, form").count() == 0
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
    expect(page.locator(".card")).to_have_count(2)
    assert page.request.post(agent.url).status == 405


def test_without_a_driver_it_says_why(repair_node):
    repair_node.machine.unload_driver()
    status, headers, body = repair_node.serve().get("/")
    assert (status, headers["Cache-Control"]) == (200, "no-store")
    assert b"No values: no simulated driver" in body
