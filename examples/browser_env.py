"""An env that is a web page, driven through Selenium in headless Chromium.

The page shows a shape's name, and pays for a click on the button with that name. Each copy serves
its own page on loopback and starts its own browser. It needs Selenium, Chromium and ChromeDriver:

    krp train examples/browser_env.py:BrowserEnv --steps 1500 --actors 3
"""

import http.server
import os
import shutil
import threading
from typing import Any

import gymnasium
import numpy as np
from selenium import webdriver
from selenium.webdriver.common.by import By

SHAPES = ["circle", "square", "star"]
ROUNDS = 5
PAGE = f"""<!doctype html>
<title>Pick the shape</title>
<h1 id="wanted"></h1>
<p>Score: <span id="score">0</span></p>
{"".join(f'<button id="{shape}" onclick="pick(this.id)">{shape}</button>' for shape in SHAPES)}
<script>
  const queue = new URLSearchParams(location.search).getAll("shape");
  const show = () => {{ wanted.textContent = queue.shift(); }};
  function pick(shape) {{
    score.textContent = Number(score.textContent) + (shape === wanted.textContent);
    show();
  }}
  show();
</script>"""
FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


class _Page(http.server.BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.send_response(200)
        self.send_header("Content-Type", "text/html; charset=utf-8")
        self.end_headers()
        self.wfile.write(PAGE.encode())

    def log_message(self, *arguments: Any) -> None:
        pass


class BrowserEnv(gymnasium.Env):
    """It handles no errors: when the browser dies, the run replaces the actor."""

    observation_space = gymnasium.spaces.MultiBinary(len(SHAPES))
    action_space = gymnasium.spaces.Discrete(len(SHAPES))

    def __init__(self) -> None:
        # The browser starts at the first reset, so the copy that only shows its spaces is cheap.
        self._browser: webdriver.Chrome | None = None
        self._server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Page)
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self._browser = self._browser or _start_browser()
        query = "&".join(f"shape={shape}" for shape in self.np_random.choice(SHAPES, ROUNDS + 1))
        self._browser.get(f"http://127.0.0.1:{self._server.server_port}/?{query}")
        self._round = self._score = 0
        return self._observe(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        self._find(SHAPES[action]).click()
        earlier, self._score = self._score, int(self._find("score").text)
        self._round += 1
        return self._observe(), self._score - earlier, self._round == ROUNDS, False, {}

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()
        if self._browser:
            self._browser.quit()

    def _observe(self) -> np.ndarray:
        return np.array(SHAPES) == self._find("wanted").text

    def _find(self, name: str) -> Any:
        assert self._browser is not None
        return self._browser.find_element(By.ID, name)


def _start_browser() -> webdriver.Chrome:
    browser, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (browser and driver):
        raise FileNotFoundError("Put `chromium` and `chromedriver` on the PATH.")
    os.environ.update(SE_AVOID_STATS="true", SE_OFFLINE="true")
    options = webdriver.ChromeOptions()
    options.binary_location = browser
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0  # Chromium's sandbox refuses root.
    for flag in FLAGS + ["--no-sandbox"] * is_root:
        options.add_argument(flag)
    return webdriver.Chrome(options, webdriver.ChromeService(driver))
