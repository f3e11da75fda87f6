"""The page, in headless Chromium. With SCREENSHOTS set to a folder, it leaves pictures there."""

import os
import shutil

import pytest
from selenium import webdriver
from selenium.webdriver.support.select import Select

from tests.server.harness import KEY, running, wait_until

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("chromedriver"), reason="needs Chromium and its driver"),
]

SHUFFLE, SORT = "Shuffle: A B C D E F G H I J", "Sort: 42, 7, 19, 88, 3"


@pytest.fixture
def browser():
    options = webdriver.ChromeOptions()
    no_network = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    for argument in ("--headless", "--no-sandbox", "--disable-dev-shm-usage", no_network):
        options.add_argument(argument)
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as own:
        yield own


def test_chatting_scrubbing_and_comparing(browser, demo):
    def find(selector):
        return browser.find_elements("css selector", selector)

    def texts(selector):
        return [each.get_attribute("textContent") for each in find(selector)]

    def finish(answers):
        wait_until(lambda: len(find(".answer")) == answers and texts("#send") == ["Send"])

    def look(name, width, height, scheme):
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": width < 500}
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
        assert browser.execute_script("return document.documentElement.scrollWidth") <= width
        if folder := os.environ.get("SCREENSHOTS"):
            browser.save_screenshot(f"{folder}/{name}.png")
        return find("body")[0].value_of_css_property("background-color")

    with running(demo, examples=[SORT, SHUFFLE]) as server:
        browser.get(f"http://127.0.0.1:{server.port}/")
        wait_until(find("#key")[0].is_displayed)
        find("#key")[0].send_keys(f"{KEY}\n")
        wait_until(lambda: texts("#examples button") == [SORT, SHUFFLE])
        browser.get_log("browser")  # The 401.

        find("#temperature")[0].send_keys("0")
        find("#examples button")[0].click()
        finish(1)
        assert texts(".text") == ["3, 7, 19, 42, 88<|im_end|>"]

        for name, sampler in (("a", "low_confidence_static"), ("b", "remasking")):
            Select(find(f"#sampler-{name}")[0]).select_by_visible_text(sampler)
        for name, value in (("block_length", "16"), ("denoising_steps", "40")):
            find(f"#{name}")[0].send_keys(value)
        Select(find("#pace")[0]).select_by_value("0")
        find("#examples button")[1].click()
        finish(3)
        assert texts(".answer h2")[1:] == ["low_confidence_static", "remasking"]
        assert all("passes" in each and "tokens/s" in each for each in texts(".figures"))
        assert not find(".text .mask")

        find(".scrub input")[1].send_keys(webdriver.Keys.HOME + webdriver.Keys.RIGHT * 6)
        assert texts(".step")[1].startswith("step 7 of")
        assert find(".text .mask")
        light = look("desktop", 1000, 640, "light")
        by_step = [each.value_of_css_property("background-color") for each in find(".text .token")]
        Select(find("#colour")[0]).select_by_value("confidence")
        assert by_step != [
            each.value_of_css_property("background-color") for each in find(".text .token")
        ]
        assert look("phone", 380, 900, "dark") != light

        # A reply in which a token is overwritten, and which is markup.
        markup = "<img src=x onerror=alert(1)>"
        browser.execute_script(
            """const answer = new Answer($("chat"), arguments[0]);
            const token = arguments[0];
            for (const id of [1, 2]) answer.add({ delta: {}, block: [{ id, token }] });
            answer.show(1);""",
            markup,
        )
        assert texts(".text .edited")[-1] == markup
        find("#prompt")[0].send_keys(f"{markup}\n")
        finish(6)
        assert (texts(".question")[-1], find("img")) == (markup, [])
        assert browser.get_log("browser") == []
