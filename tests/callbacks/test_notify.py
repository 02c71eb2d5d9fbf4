import base64
import http.server
import json
import logging
import threading
from pathlib import Path

import pytest
from helpers import small_agent

from keras_rl_parallel.callbacks import Notify, StopOn

PNG = b"\x89PNG"

OPTIONS = {"actors": 0, "run_dir": "run"}


@pytest.fixture
def server(monkeypatch):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            server.posts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(server.answer)
            self.end_headers()

        def log_message(self, *arguments):
            pass

    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.posts, server.answer = [], 200
        server.url = f"json://me:hunter2@127.0.0.1:{server.server_port}/hunter2"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_result_and_curve_reach_an_apprise_url(server):
    small_agent().fit(100, callbacks=[Notify(server.url)], **OPTIONS)
    (post,) = server.posts
    assert "D3QN on Match" in post["title"] and "Finished after 100 steps" in post["message"]
    assert base64.b64decode(post["attachments"][0]["base64"]).startswith(PNG)


def test_failed_notification_is_a_warning_and_the_url_appears_nowhere(server, capfd, caplog):
    server.answer = 500
    caplog.set_level(logging.DEBUG)
    with pytest.warns(UserWarning, match="notification was not sent") as warned:
        assert small_agent().fit(100, callbacks=[Notify(server.url)], **OPTIONS).steps == 100
    with pytest.raises(ValueError, match="does not recognise") as refused:
        Notify("nonsense://me:hunter2@127.0.0.1")
    shown = [
        *capfd.readouterr(),
        caplog.text,
        str(refused.value),
        *(str(w.message) for w in warned),
    ]
    assert server.posts and not any("hunter2" in text for text in shown)
    assert not any(b"hunter2" in path.read_bytes() for path in Path().rglob("*") if path.is_file())


def test_failure_reaches_a_function_with_its_traceback():
    def fail(logs):
        raise KeyError("mine")

    reports = []
    with pytest.raises(KeyError):
        small_agent().fit(100, callbacks=[Notify(reports.append), StopOn(fail, 1)], **OPTIONS)
    (report,) = reports
    assert report.failed and "in fail" in report and "KeyError: 'mine'" in report
    assert report.curve.startswith(PNG)
