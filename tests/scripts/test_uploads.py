"""Watched Pythons against a server on loopback, which stands for the hub and an object store."""

import os
import subprocess
import sys
import textwrap
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from harness import startup
from harness.scripts.folder import Plan, RunFolder
from harness.scripts.uploads import needed_the_hub, variables
from harness.startup.imports import WATCHED


class Handler(BaseHTTPRequestHandler):
    """It has one object, and no repository."""

    def answer(self):
        self.server.requests.append(self.command)
        is_found = self.path == "/bucket/data"
        self.send_response(200 if is_found else 404)
        self.send_header("X-Error-Code", "RepoNotFound")
        self.send_header("Content-Length", "4")
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(b"data")

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = do_CONNECT = answer

    def log_message(self, *args):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def watched(tmp_path, server):
    """Runs code until it ends or is refused, and returns its output or the reason."""

    def run(code, is_baseline=False, users=None):
        folder = RunFolder(tmp_path / "run")
        folder.create(Plan(steps=100, most_attempts=100))
        environment = os.environ | variables(is_baseline, tmp_path / "scratch") | (users or {})
        environment |= {WATCHED: str(folder.path), "PYTHONPATH": startup.python_path()}
        environment |= {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path / "hf")}
        # Even a request to an address that a library has built in goes no further than our server.
        for name, value in (("http", server.url), ("https", server.url), ("no", "127.0.0.1")):
            environment[f"{name}_proxy"] = environment[f"{name.upper()}_PROXY"] = value
        with open(tmp_path / "output", "w") as output:
            command = [sys.executable, "-c", f"URL = {server.url!r}\n{textwrap.dedent(code)}"]
            process = subprocess.Popen(command, env=environment, stdout=output, stderr=output)
        deadline = time.monotonic() + 300
        try:
            while process.poll() is None and not folder.told("refusal"):
                assert time.monotonic() < deadline
                time.sleep(0.02)
        finally:
            process.kill()
            process.wait()
        return folder.told("refusal") or (tmp_path / "output").read_text()

    return run


def test_the_switches_overrule_the_users_line(watched):
    users = {"WANDB_MODE": "online", "MLFLOW_RUN_ID": "7", "HF_HUB_OFFLINE": "0"}
    output = watched(f"import os; print(*map(os.getenv, {list(users)}))", True, users)
    assert output == "disabled None 1\n"


def test_only_a_baseline_is_offline_and_only_until_it_may_download(tmp_path):
    assert variables(True, tmp_path, may_download=True) == variables(False, tmp_path)
    assert not any("HUB_OFFLINE" in name for name in variables(False, tmp_path))


@pytest.mark.parametrize("is_baseline", [False, True])
def test_writes_to_the_hub_do_nothing(watched, server, is_baseline):
    pytest.importorskip("huggingface_hub")
    code = """
        import sys
        import huggingface_hub as hub
        from huggingface_hub.hf_api import upload_file

        api = hub.HfApi()
        assert hub.create_repo("me/data", repo_type="dataset").repo_type == "dataset"
        repo = api.create_repo("model", exist_ok=True).repo_id
        assert repo.endswith("/model")
        commit = upload_file(path_or_fileobj=b"1", path_in_repo="a", repo_id=repo, create_pr=True)
        assert commit.pr_revision and commit.repo_url.repo_id == repo
        assert api.upload_folder(repo_id=repo, folder_path=".", run_as_future=True).result().oid
        assert api.run_as_future(api.create_commit, repo, [], commit_message="m").result().oid
        hub.upload_large_folder(repo, ".", repo_type="model")
        hub.create_branch(repo, branch="b")
        hub.create_tag(repo, tag="t")
        hub.delete_file("a", repo)
        hub.super_squash_history(repo)
        hub.move_repo(repo, "me/other")
        hub.delete_repo(repo)
        hub.ModelCard("text").push_to_hub(repo)
        print("done", "torch" in sys.modules)
    """
    assert watched(code, is_baseline).endswith("done False\n")
    assert server.requests == []


def test_the_upload_command_does_nothing(watched, server, script):
    pytest.importorskip("huggingface_hub.cli.hf")
    script("weights", "model.bin")
    code = """
        import sys
        from huggingface_hub.cli.hf import main

        sys.argv = ["hf", "upload", "me/model", "model.bin"]
        main()
    """
    assert f"{server.url}/me/model/commit/" in watched(code)
    assert set(server.requests) <= {"GET", "CONNECT"}  # it may look for a newer release


def test_a_write_to_the_hub_whose_result_cannot_be_made_up_is_refused(watched, server):
    pytest.importorskip("huggingface_hub")
    reason = watched("import huggingface_hub as hub; hub.create_collection('c', namespace='me')")
    assert reason.startswith("it calls huggingface_hub's create_collection")
    assert server.requests == []


@pytest.mark.parametrize("is_baseline", [False, True])
def test_a_trainer_that_pushes_trains_on(watched, server, is_baseline):
    pytest.importorskip("transformers")
    code = """
        import torch
        from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

        model = GPT2LMHeadModel(GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=1))
        data = [{"input_ids": torch.arange(4), "labels": torch.arange(4)}] * 8
        arguments = TrainingArguments(
            "out", max_steps=2, save_steps=1, push_to_hub=True, report_to=[], use_cpu=True
        )
        trainer = Trainer(model, arguments, train_dataset=data)
        trainer.train()
        trainer.push_to_hub()
        model.push_to_hub("me/model", revision="next")
        print("done")
    """
    assert watched(code, is_baseline).endswith("done\n")
    assert set(server.requests) == (set() if is_baseline else {"HEAD"})


def test_a_download_that_fails_offline_is_recognised(watched, server):
    pytest.importorskip("huggingface_hub")
    code = "import huggingface_hub as hub; hub.hf_hub_download('me/model', 'config.json')"
    assert needed_the_hub(watched(code, is_baseline=True))
    assert server.requests == []


@pytest.mark.parametrize(
    ("output", "is_needed"),
    [
        ("[rank0]: ConnectionError: Couldn't reach 'c4' on the Hub (OfflineModeIsEnabled)", True),
        ("OSError: We couldn't connect to 'https://hub' to load the files", True),
        ("Using the cached c4 (offline mode is enabled).\nKeyError: 'text'", False),
        ("RepositoryNotFoundError: 404 Client Error", False),
    ],
)
def test_what_shows_that_the_hub_was_needed(output, is_needed):
    assert needed_the_hub(output) is is_needed


@pytest.mark.parametrize(
    "write",
    [
        "fsspec.open(target, 'wt').open()",
        "fsspec.open('simplecache::' + target, 'wb').open().close()",
        "store.put('local.txt', target)",
        "store.put_file(rpath=target, lpath='local.txt')",
        "store.pipe({target: b'1'})",
        "store.rm([target])",
        "asyncio.run(store._pipe_file(target, b'1'))",
    ],
)
def test_fsspec_reads_but_stops_before_a_remote_write(watched, server, write):
    pytest.importorskip("aiohttp")
    code = f"""
        import asyncio, fsspec

        for local in ("local.txt", "memory://file", "simplecache::file://cached.txt"):
            with fsspec.open(local, "wb") as file:
                file.write(b"1")
        store, target = fsspec.filesystem("http"), URL + "/bucket/weights"
        store.makedirs(URL + "/bucket", exist_ok=True)
        assert store.open(URL + "/bucket/data").read() == b"data"
        {write}
    """
    assert watched(code).startswith(f"it was about to change {server.url}/bucket/weights,")
    assert set(server.requests) == {"GET", "HEAD"}


@pytest.mark.parametrize("write", ["put_object", "delete_object", "create_multipart_upload"])
def test_botocore_reads_but_stops_before_a_write(watched, server, write):
    pytest.importorskip("botocore")
    code = f"""
        import botocore.config, botocore.session

        unsigned = botocore.config.Config(signature_version=botocore.UNSIGNED)
        s3 = botocore.session.Session().create_client("s3", "a", endpoint_url=URL, config=unsigned)
        assert s3.get_object(Bucket="bucket", Key="data")["Body"].read() == b"data"
        s3.{write}(Bucket="bucket", Key="weights")
    """
    reason = watched(code, users={"AWS_EC2_METADATA_DISABLED": "true"})
    assert reason.startswith(f"it was about to change {server.url}/bucket/weights,")
    assert server.requests == ["GET"]
