"""What was fetched is used without the network, and what has gone from the hub's cache is fetched again."""

import hashlib
import http.server
import json
import shutil
import threading

import huggingface_hub.constants
import pytest

from nemo_distill.errors import BadInput
from nemo_distill.hub import local_folder

FIRST, SECOND = "a" * 40, "b" * 40
FILES = ("config.json", "tokenizer.json", "model-1.safetensors", "model-2.safetensors")


class Hub(http.server.BaseHTTPRequestHandler):
    """One repository, each of whose files holds its commit and its name."""

    def _answer(self):
        self.server.requests += 1
        commit = next((commit for commit in (FIRST, SECOND) if commit in self.path), self.server.main)
        body = f"{commit} {self.path.rpartition('/')[2]}".encode()
        if self.path.startswith("/api/"):
            body = json.dumps(
                {"id": "org/model", "sha": commit, "siblings": [{"rfilename": f} for f in FILES]}
            ).encode()
        self.send_response(404 if self.server.branches_alone and f"/revision/{commit}" in self.path else 200)
        for header in {
            "X-Repo-Commit": commit,
            "ETag": hashlib.sha1(body).hexdigest(),
            "Content-Length": len(body),
        }.items():
            self.send_header(*header)
        self.end_headers()
        return body

    def do_HEAD(self):
        self._answer()

    def do_GET(self):
        self.wfile.write(self._answer())


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.main, server.requests, address = FIRST, 0, f"http://127.0.0.1:{server.server_port}"
        server.branches_alone = False
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        settings = {"ENDPOINT": address, "HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_OFFLINE": False}
        for name, value in (settings | {"HF_HUB_DISABLE_IMPLICIT_TOKEN": True}).items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr("huggingface_hub.file_download.HUGGINGFACE_CO_URL_TEMPLATE", template)
        assert huggingface_hub.HfApi().endpoint == address and huggingface_hub.hf_hub_url("a/b", "c").startswith(
            address
        )
        monkeypatch.setenv("NEMO_DISTILL_HOME", str(tmp_path / "home"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server
        server.shutdown()


def _fetch():
    return local_folder("hf://org/model", "teacher.weights", weights=True)


PURGES = {
    "a link": lambda folder: (folder / "tokenizer.json").unlink(),
    "a link's file": lambda folder: (folder / "config.json").resolve().unlink(),
    "a shard": lambda folder: (folder / "model-2.safetensors").unlink(),
    "everything": lambda folder: shutil.rmtree(folder.parents[1]),
}


@pytest.mark.parametrize(
    ("purge", "has_lists"), [*((purge, True) for purge in PURGES), ("a link's file", False), ("a shard", False)]
)
def test_purged_files_come_again_from_the_same_commit(hub, tmp_path, purge, has_lists):
    PURGES[purge](_fetch())
    for file in () if has_lists else list(tmp_path.glob("home/hub/*.files")):  # as an earlier release left it
        file.unlink()
    hub.main = SECOND
    folder = _fetch()
    assert [(folder / name).read_text() for name in FILES] == [f"{FIRST} {name}" for name in FILES]
    hub.requests = 0
    assert _fetch() == folder and not hub.requests


def test_without_a_network_a_purged_file_is_named(hub):
    folder = _fetch()
    hub.shutdown()
    hub.server_close()
    assert _fetch() == folder
    PURGES["a link"](folder)
    for _ in range(2):
        with pytest.raises(BadInput, match=r"tokenizer\.json of hf://org/model .* where there is a network"):
            _fetch()


def test_a_mirror_that_serves_branches_alone_gives_the_weights_of_the_settings_commit_or_none(hub):
    hub.branches_alone = True
    local_folder("hf://org/model", "teacher.weights")
    hub.main = SECOND
    with pytest.raises(BadInput, match="cannot get the weights of hf://org/model"):
        _fetch()
    hub.main = FIRST  # The failure is not remembered.
    PURGES["a link"](_fetch())
    assert [(_fetch() / name).read_text() for name in FILES] == [f"{FIRST} {name}" for name in FILES]
