import shutil

import pytest

from tests.runtime.server.support import saying
from tests.support import tiny
from tests.support.server import running

playwright = pytest.importorskip("playwright.sync_api")
FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-sync"]
MARKUP = '<img src=x onerror="document.title=1"><script>document.title=1</script> 北京'


@pytest.fixture
def page():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on the PATH")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=FLAGS)
        playwright.expect.set_options(timeout=60_000)
        yield browser.new_page()
        browser.close()


def test_the_page_chats_shows_reuse_and_keeps_output_as_text(page):
    expect, requested, errors = playwright.expect, [], []
    page.on("request", lambda request: requested.append(request.url))
    page.on("pageerror", errors.append)
    with running(tiny.safetensors(), api_key="secret") as server, saying(server, MARKUP):
        page.goto(server.url)
        page.get_by_label("API key").fill("secret")
        expect(page.locator("#link")).to_have_text("live")
        for turn in range(2):
            page.get_by_label("Message").fill("<b>Hello</b>")
            page.keyboard.press("Enter")
            expect(page.locator(".note").nth(turn)).to_contain_text("prompt tokens reused")
            expect(page.locator("#send")).to_have_text("Send")

        expect(page.locator(".answer")).to_have_text([MARKUP] * 2)
        assert page.locator("#log img, #log script, #log b").count() == 0
        assert page.title() == "Woodstar"
        status = server.service.monitor.status()
        cached = status["requests"][0]["cached_tokens"]
        assert cached > len(MARKUP) // 2
        expect(page.locator("#requests tr").first.locator("td").nth(3)).to_contain_text(
            f"{cached} ("
        )
        expect(page.locator("#requests td.done")).to_have_count(2)
        expect(page.locator("#cached")).to_contain_text("36 of 36 cached")
        expect(page.locator("#uses")).to_contain_text("Dense weights")
        page.locator("#map").hover(position={"x": 1, "y": 1})
        uses = status["experts"]["routed"][0][0]
        expect(page.locator("#pointed")).to_have_text(
            f"Layer 0, expert 0: cached, used {uses} times"
        )
    assert not errors and all(url.startswith(server.url) for url in requested)
