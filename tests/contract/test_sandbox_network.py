"""Nothing is sent. The real clients talk only to a mock of our own on the loopback interface."""

import http.server
import threading

import pytest
from conftest import GRADIENTS, KERNEL, NAMESPACES, QUICK

HELD = "\nprint('all held'); raise SystemExit(9)"


@pytest.fixture
def mock(project):
    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def answer(self):
            requests.append(f"{self.command} {self.path}")
            self.send_response(200)
            self.send_header("Content-Length", "2")
            self.end_headers()
            self.wfile.write(b"{}")

        do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = answer

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        project.env = {name: value for name, value in project.env.items() if "proxy" not in name.lower()}
        project.env |= {"URL": url, "HF_ENDPOINT": url, "WANDB_BASE_URL": url, "HF_TOKEN": "hf_mock"}
        project.env |= {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_ERROR_REPORTING": "false", "DO_NOT_TRACK": "true"}
        yield requests
        server.shutdown()


DOWNLOAD = "import os, urllib.request\nurl = os.environ['URL']\nassert urllib.request.urlopen(url + '/data').read()\n"


@pytest.mark.parametrize("way", NAMESPACES, indirect=True)
def test_a_script_that_needs_the_network_is_told_of_the_option(project, mock, way):
    error = project.run(DOWNLOAD, code=3).err
    assert "pass --network" in error.splitlines()[0]
    assert mock == []


def test_a_failure_of_another_kind_is_not_blamed_on_the_network(project):
    assert "--network" not in project.run("print('Connection refused, going on'); 1 / 0", code=3).err


UPLOADS = """
import httpx, requests, shutil, subprocess
urllib.request.urlopen(url + "/upload", b"weights").read()
assert requests.put(url + "/put", data=b"x" * 10**6).ok and requests.get(url + "/again").ok
assert httpx.post(url + "/post", json={}).is_success
if shutil.which("curl"):
    subprocess.run(["curl", "-sS", "-T", "train.py", url + "/curl"], check=True)
"""


@pytest.mark.parametrize("way", KERNEL[1:], indirect=True)
def test_with_the_network_downloads_work_and_uploads_are_dropped(project, mock, way):
    assert "all held" in project.run(DOWNLOAD, UPLOADS, HELD, options=["--network"], code=3).err
    assert mock == ["GET /data", "GET /again"]


CLIENTS = {
    "mlflow": """
        import mlflow, os
        client = mlflow.MlflowClient(os.environ["URL"])
        run = client.create_run(client.create_experiment("mine"))
        client.log_metric(run.info.run_id, "loss", 1)
        os.environ["MLFLOW_TRACKING_URI"] = os.environ["URL"]
        mlflow.set_tracking_uri(os.environ["URL"])
        with mlflow.start_run():
            mlflow.log_metric("loss", 1)
            mlflow.log_artifact("train.py")
        """,
    "huggingface_hub": """
        import huggingface_hub as hub
        name = hub.create_repo("me/model", exist_ok=True).repo_id
        assert name == "me/model"
        hub.upload_folder(repo_id=name, folder_path=".", run_as_future=True).result().commit_url
        hub.HfApi().upload_file(path_or_fileobj=b"weights", path_in_repo="model.bin", repo_id=name)
        hub.ModelCard("A model.").push_to_hub(name)
        """,
    "wandb": """
        import wandb
        for mode in ("online", "offline"):
            with wandb.init(project="mine", mode=mode) as run:
                run.log({"loss": 1})
        """,
}


@pytest.mark.parametrize("options", [[], ["--network"]])
@pytest.mark.parametrize("client", CLIENTS)
def test_real_clients_work_and_send_nothing(project, mock, client, options):
    pytest.importorskip(client)
    assert "all held" in project.run(CLIENTS[client], HELD, options=options, code=3).err
    assert (mock, list(project.files())) == ([], ["train.py"])


def test_a_job_reaches_its_own_server_by_the_machines_name(project):
    server = """
        import socket
        listener = socket.create_server(("", 0))
        socket.create_connection((socket.getfqdn(), listener.getsockname()[1]))
        """
    assert "had no network" in project.run(server, GRADIENTS, "while True: train()", options=QUICK).out
