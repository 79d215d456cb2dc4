"""Loading from a hub of our own, on loopback, that fails or changes in chosen ways."""

import contextlib
import hashlib
import http.server
import json
import struct
import threading

import huggingface_hub
import pytest

import mcsd_jax as mcsd
from mcsd_jax.loading.load import Checkpoint
from mcsd_jax.loading.tokenizers import find_tokenizer
from tests import ggufs, tiny
from tests.loading.test_load import CONFIG, PARAMS, assert_holds, write_shards

FIRST, SECOND = "a" * 40, "b" * 40


class Hub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        revision, name = self.path.split("/resolve/")[1].split("/", 1)
        commit = self.server.head if revision == "main" else revision
        path, fault = self.server.root / commit / name, self.server.fault(name)
        if fault == "hang up":
            self.close_connection = True
            return b""
        status, code = fault or ((200, "") if path.exists() else (404, "EntryNotFound"))
        data = path.read_bytes() if status == 200 else b""
        self.send_response(status)
        headers = {
            "X-Repo-Commit": commit,
            "X-Error-Code": code,
            "ETag": hashlib.sha1(data).hexdigest(),
        }
        for header in (headers | {"Content-Length": len(data)}).items():
            self.send_header(*header)
        self.end_headers()
        return data

    def do_GET(self):
        if "/tree/" in self.path:
            paths = (self.server.root / self.server.head).iterdir()
            data = json.dumps(
                [{"type": "file", "path": path.name, "size": 1, "oid": "0"} for path in paths]
            ).encode()
            self.send_response(503 if self.server.fault("the list") else 200)
            self.send_header("Content-Length", len(data))
            self.end_headers()
            self.wfile.write(data)
            return
        data = self.do_HEAD()
        with contextlib.suppress(
            ConnectionError
        ):  # A client that wants only a header hangs up early.
            self.wfile.write(data)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    for commit, params in {FIRST: PARAMS, SECOND: tiny.params(CONFIG, seed=5)}.items():
        (tmp_path / commit).mkdir()
        (write_shards(tmp_path / commit, params) / "generation_config.json").write_text(
            '{"eos_token_id": [2, 7]}'
        )
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.root, server.head, server.fault = tmp_path, FIRST, lambda name: None
        address, constants = f"http://127.0.0.1:{server.server_port}", huggingface_hub.constants
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants,
            "HUGGINGFACE_CO_URL_TEMPLATE",
            address + "/{repo_id}/resolve/{revision}/{filename}",
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr("time.sleep", lambda seconds: None)  # between retries
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("fault", [(503, ""), (429, ""), (403, ""), "hang up"], ids=str)
@pytest.mark.parametrize(
    "file", ["config.json", "generation_config.json", "adapter_config.json", "part-1-model"]
)
def test_unreachable_file_is_never_taken_to_be_absent(hub, file, fault):
    hub.fault = lambda name: fault if name.startswith(file) else None
    with pytest.raises(
        mcsd.InputError,
        match=rf"^owner/model could not be downloaded, at {file}.*can be reached.*$",
    ):
        mcsd.load_model("owner/model")
    hub.fault = lambda name: None
    assert mcsd.load_model("owner/model").eos_ids == (2, 7)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ((403, "GatedRepo"), "is gated"),
        ((404, "RepoNotFound"), "check the name"),
        ((404, "RevisionNotFound"), "revision"),
    ],
)
def test_refusal_gives_the_remedy(hub, fault, cause):
    hub.fault = lambda name: fault
    with pytest.raises(ValueError, match=f"owner/model.*{cause}"):
        mcsd.load_model("owner/model")


def test_mirror_that_answers_a_bare_404_lacks_that_file_also_when_it_is_down_or_we_are_offline(
    hub, monkeypatch
):
    hub.fault = lambda name: None if (hub.root / FIRST / name).exists() else (404, "")
    assert mcsd.load_model("owner/model").eos_ids == (2, 7)
    hub.fault = lambda name: (503, "")
    for offline in (False, True):
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", offline)
        assert mcsd.load_model("owner/model").eos_ids == (2, 7)


def test_push_between_two_shards_changes_nothing(hub):
    hub.fault = lambda name: setattr(hub, "head", SECOND) if name.startswith("part-0") else None
    assert_holds(mcsd.load_model("owner/model", dtype="float32"), PARAMS)
    assert mcsd.load_model("owner/model").source.revision == SECOND


def test_model_that_was_downloaded_loads_while_the_hub_is_down(hub):
    mcsd.load_model("owner/model")
    hub.fault = lambda name: (503, "")
    assert mcsd.load_model("owner/model").eos_ids == (2, 7)


def test_a_type_downloads_only_its_own_parts_and_opens_again_with_no_hub(hub, tmp_path):
    ggufs.write_llama(tmp_path / FIRST / "model-Q8_0.gguf", usual="Q8_0")
    floats = ggufs.write_llama(tmp_path / FIRST / "model-Q4_K_M.gguf", split_max_tensors=8)
    tiny.assert_stands_for(mcsd.load_model("owner/model:q4_k_m", dtype="float32"), floats)
    fetched = sorted(path.name for path in (tmp_path / "cache").rglob("*.gguf"))
    assert fetched == [f"model-Q4_K_M-0000{part}-of-00002.gguf" for part in (1, 2)]
    hub.fault = lambda name: (503, "")
    assert mcsd.Pipeline.from_pretrained("owner/model:Q4_K_M").eos_ids == (257,)
    with pytest.raises(mcsd.InputError, match="could not be downloaded, at its list of files"):
        mcsd.load_model("owner/other:Q4_K_M")


@pytest.mark.parametrize(
    ("kind", "old", "new", "cause"),
    [
        ("IQ3_M", b"", b"", "type IQ3_M"),
        ("UD-Q2_K_XL", struct.pack("<QI", 256, 12), struct.pack("<QI", 256, 17), "type IQ2_XS"),
        ("Q4_K_M", b"\5\0\0\0\0\0\0\0llama", b"\5\0\0\0\0\0\0\0mamba", "architecture 'mamba'"),
    ],
    ids=["by its name", "by a tensor", "by its architecture"],
)
@pytest.mark.parametrize(
    "parts", [{}, {"split_max_tensors": 8, "small_first_shard": True}], ids=["whole", "in parts"]
)
def test_a_file_that_we_cannot_read_is_refused_before_the_download(
    hub, tmp_path, kind, old, new, cause, parts
):
    long_header = {"general.description": "." * 100_000}
    ggufs.write_llama(tmp_path / FIRST / f"model-{kind}.gguf", metadata=long_header, **parts)
    for path in (tmp_path / FIRST).glob("*.gguf"):
        path.write_bytes(path.read_bytes().replace(old, new))
    with pytest.raises(mcsd.InputError, match=f"{cause}, which is not supported"):
        mcsd.load_model(f"owner/model:{kind}")
    assert not list((tmp_path / "cache").rglob("*.gguf"))


def test_weights_that_were_never_downloaded_are_blamed_on_being_offline(hub, monkeypatch):
    find_tokenizer(Checkpoint.open("owner/model").source)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(mcsd.InputError, match="never downloaded, and HF_HUB_OFFLINE"):
        mcsd.load_model("owner/model")


@pytest.mark.parametrize(
    "file", ["generation_config.json", "tokenizer_config.json", "chat_template.jinja"]
)
def test_offline_settings_that_were_never_fetched_are_not_taken_to_be_absent(
    hub, tmp_path, monkeypatch, file
):
    mcsd.load_model("owner/model")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert mcsd.load_model("owner/model").eos_ids == (2, 7)
    for path in (tmp_path / "cache").rglob(file):
        path.unlink()
    with pytest.raises(mcsd.InputError, match=f"HF_HUB_OFFLINE is set.*{file}"):
        mcsd.load_model("owner/model")


@pytest.mark.filterwarnings("error")
def test_repository_that_was_downloaded_whole_loads_offline(hub, monkeypatch):
    (hub.root / FIRST / ".gitattributes").write_text("*.safetensors filter=lfs")
    for path in (hub.root / FIRST).iterdir():
        huggingface_hub.hf_hub_download("owner/model", path.name)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert mcsd.load_model("owner/model").eos_ids == (2, 7)
