"""The live page, in headless Chromium. With ROUSE_SCREENSHOT set, the first test saves its picture there."""

import json
import os
import shutil
import signal
import subprocess
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from conftest import serve
from playwright.sync_api import expect, sync_playwright
from support import ROUSE, SOURCE, eventually

TINY = Path(__file__).parents[1] / "fixtures" / "granite"
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium")
    assert program, "put `chromium` on PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def page(browser):
    """It fails a test in which a script breaks, or the page asks for anything but its own data."""
    page, faults, paths = browser.new_page(viewport={"width": 1040, "height": 600}, locale="en-GB"), [], set()
    page.on("pageerror", lambda error: faults.append(error))
    page.on("request", lambda request: paths.add(request.url.removeprefix(page.url.removesuffix("/ui"))))
    yield page
    paths.discard(page.url)
    page.close()
    assert not faults and paths <= {"/ui", "/status", "/savings"}, (faults, paths)


def move(server, verb, name):
    urllib.request.urlopen(f"{server.url}/models/{name}/{verb}", b"").close()


def row(page, name):
    return page.locator("#models tr").filter(has=page.get_by_text(name, exact=True))


def test_a_model_is_seen_to_wake(page, tmp_path):
    others = [f"{name}={SOURCE}" for name in ["support", "billing", "triage"]]
    with serve(tmp_path, *others, "--memory=3GiB", "--host-memory=4GiB", "--price-per-hour=2.5") as server:
        page.goto(f"{server.url}/ui")
        expect(page.locator("#devices")).to_contain_text("No worker is running")
        expect(row(page, "granite").locator(".tier")).to_have_text("remote")
        for verb, name in [("wake", "support"), ("wake", "billing"), ("park", "billing")]:
            move(server, verb, name)
        expect(row(page, "billing").locator(".tier")).to_have_text("parked")

        # A wake is quicker than the page, so the worker is held up.
        [worker] = server.status()["workers"]
        with ThreadPoolExecutor() as threads:
            os.kill(worker["pid"], signal.SIGSTOP)
            try:
                reply = threads.submit(server.client.completions.create, model="granite", prompt="Hi", max_tokens=1)
                expect(page.locator("#devices .bar .loading")).to_have_text("granite")
                expect(row(page, "granite").locator(".tier")).to_have_text("waking")
                expect(row(page, "granite").locator(".number").nth(2)).to_have_text("1")
                if picture := os.environ.get("ROUSE_SCREENSHOT"):
                    page.screenshot(path=picture, full_page=True)
            finally:
                os.kill(worker["pid"], signal.SIGCONT)
        assert reply.result().usage.completion_tokens == 1

        expect(page.locator("#devices .bar .serving")).to_have_text(["support", "granite"])
        expect(page.locator("#wakes tr td:nth-child(2)")).to_have_text(["granite", "billing", "support"])
        share = server.status()["models"][0]["memory"]["predicted_bytes"] / (3 << 30)
        bar, first = (page.locator(f"#devices .bar {it}").first.bounding_box()["width"] for it in ["", "span"])
        assert first / bar == pytest.approx(share, abs=0.01)
        assert page.locator("#wakes tr").last.locator(".worker_start").bounding_box()["width"] > 0
        expect(page.locator("#figures")).to_contain_text("cost saved")
        savings = json.loads(server.get("/savings"))
        used, always = savings["used"], savings["always_on"]
        assert 0 < used["device_seconds"] < savings["seconds"] < always["device_seconds"] <= 4 * savings["seconds"]
        assert [it["cost"] / it["device_seconds"] for it in [used, always]] == pytest.approx([2.5 / 3600] * 2, rel=1e-3)


def test_the_page_asks_for_a_key_shows_markup_as_text_and_says_when_it_is_out_of_date(page, tmp_path):
    keys, markup = tmp_path / "keys.yaml", "<img src=x onerror=alert(1)>"
    key = subprocess.check_output([ROUSE, "keys", "create", "admin", "--file", keys], text=True).strip()
    folder = shutil.copytree(TINY, tmp_path / "broken")
    config = json.loads((folder / "config.json").read_text()) | {"architectures": [markup], "model_type": markup}
    (folder / "config.json").write_text(json.dumps(config))
    with serve(tmp_path, f"broken={folder}", "--api-keys", keys, source=TINY) as server:
        page.goto(f"{server.url}/ui")
        expect(page.get_by_label("API key")).to_be_visible()
        assert "broken" not in page.content()
        for typed, place, shown in [("wrong", "#notice", "is not known here"), (key, "#models .fault", markup)]:
            page.get_by_label("API key").fill(typed)
            page.get_by_role("button").click()
            expect(page.locator(place)).to_contain_text(shown)
        assert page.locator("img").count() == 0
    eventually("the notice", lambda: "out of date" in page.locator("#notice").inner_text())
