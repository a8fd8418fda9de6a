"""The server, as a browser and as others on the machine meet it."""

import socket
from concurrent.futures import ThreadPoolExecutor

import psutil
from helpers import command, table
from review_server import Client, serving


def test_it_answers_only_its_own_user_and_serves_only_the_runs_photos(run):
    with serving(run) as client:
        stamp, process = client.get("overview")["stamp"], psutil.Process(client.process.pid)
        assert {c.laddr.ip for c in process.net_connections() if c.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
        action = {"kind": "confirm", "stamp": stamp, "photos": [0]}
        for path, body in (("", None), ("overview", None), (f"picture/{stamp}/0", None), ("action", action)):
            wrong = [{"token": None}, {"token": "é"}, {"headers": {"Host": "localhost.example"}}]
            wrong += [
                {"headers": {"Origin": origin}} for origin in ("http://localhost.example", "http://127.0.0.1:1", "null")
            ]
            assert {client.request(path, body, **how).status_code for how in wrong} == {403}
        assert not (run / "edits.csv").exists()
        assert client.request("", headers={"Host": "localhost:9000", "Origin": "http://localhost:9000"}).ok  # a tunnel
        for path in (f"picture/{stamp}/100", f"picture/{stamp}/-1", "picture/0-0/0", "run.json", "docs"):
            assert client.request(path).status_code == 404
        assert client.request("action", action | {"photos": [-1]}).json() == {"detail": "This run has no such photo."}

        photo = client.get("photos", category="novel-001")["photos"][0]
        file, address = run.parent / "photos" / photo["path"], f"picture/{stamp}/{photo['id']}"
        assert client.request(address, full=True).content == (content := file.read_bytes())
        file.write_bytes((run.parent / "photos/unlabelled/0-9.png").read_bytes())
        assert client.request(address, full=True).content == content
        assert client.get(f"details/{stamp}/{photo['id']}")["missing"]


def test_actions_from_two_tabs_survive_a_kill(run):
    with serving(run) as client, ThreadPoolExecutor(2) as threads:
        tabs = [client, Client(client.address, None)]
        list(threads.map(lambda n: [tabs[n].act("move", photos=[i], to=f"tab {n}") for i in range(n, 20, 2)], (0, 1)))
        port = client.base.split(":")[2].strip("/")
    assert sorted(row["label"] for row in table(run / "edits.csv")) == ["tab 0"] * 10 + ["tab 1"] * 10
    with serving(run, "--port", port) as again:
        assert again.base == client.base and again.token != client.token
        again.act("undo", entry=again.get("overview")["undo"]["entry"])
    assert len(table(run / "edits.csv")) == 19


def test_a_busy_port_is_one_message(run):
    with socket.create_server(("127.0.0.1", 0)) as other:
        done = command("review", run, "--port", other.getsockname()[1], status=2)
    assert done.stdout == "" and "is busy" in done.stderr and "Traceback" not in done.stderr
