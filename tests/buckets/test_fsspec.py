"""gs://, az:// and hf://, through the real gcsfs, adlfs and huggingface_hub, from servers on loopback."""

import io
import os

import fsspec
import pytest
import torch
from huggingface_hub import constants as hub

import unickpt
from tests.buckets import clouds
from tests.support.files import files_in, tag_of
from tests.support.paths import sample
from unickpt import StorageError, UsageError
from unickpt.storage import source, stores
from unickpt.storage.objects.store import Denied

SAVED = sample("ds0.20-zero2-bf16-dp3-frozen-tied")
ROOTS = {"gs": "gs://box", "az": "az://box", "hf": "hf://team/box"}
every_cloud = pytest.mark.parametrize("cloud", ROOTS, indirect=True)


@pytest.fixture
def cloud(request, monkeypatch):
    """No client can reach anything but this server."""
    scheme = request.param
    for name in [name for name in os.environ if name.startswith(("AZURE_", "GOOGLE_", "HF_"))]:
        monkeypatch.delenv(name)
    with clouds.serving({"gs": clouds.Google, "az": clouds.Azure, "hf": clouds.Hub}[scheme]) as server:
        account = f"AccountName=account;AccountKey=ZHVtbXk=;BlobEndpoint={server.url}/account"
        monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", f"DefaultEndpointsProtocol=http;{account}")
        monkeypatch.setitem(fsspec.config.conf, "gs", {"endpoint_url": server.url, "token": "anon", "project": "dummy"})
        monkeypatch.setenv("NO_GCE_CHECK", "true")
        monkeypatch.setenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")  # it speaks gRPC
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_TOKEN", "dummy")
        template = hub.HUGGINGFACE_CO_URL_TEMPLATE.replace(hub.ENDPOINT, server.url)
        monkeypatch.setattr(hub, "HUGGINGFACE_CO_URL_TEMPLATE", template)  # it read HF_ENDPOINT when it was imported
        monkeypatch.setattr(hub, "ENDPOINT", server.url)
        monkeypatch.setattr(hub, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(hub, "HF_HUB_DISABLE_TELEMETRY", True)
        server.root = ROOTS[scheme]
        yield server
        fsspec.get_filesystem_class(scheme).clear_instance_cache()  # the next test has another port


def put_run(cloud, prefix="run/"):
    cloud.files |= {prefix + name: data for name, data in files_in(SAVED).items()}


def put_model(cloud, name):
    torch.save({"model": (model := torch.nn.Linear(2, 2)).state_dict()}, saved := io.BytesIO())
    cloud.files[name] = saved.getvalue()
    return model.weight


def loaded_weight(url):
    return model.weight if unickpt.load(model := torch.nn.Linear(2, 2), url)[0] else None


@every_cloud
def test_a_cloud_is_read_and_not_written(cloud, tmp_path, monkeypatch):
    monkeypatch.setattr("unickpt.storage.by_fsspec._REQUEST_BYTES", 20_000)
    put_run(cloud)
    cloud.files |= {"run2/latest": b"other", "run.txt": b"a name that begins alike"}
    url = f"{cloud.root}/run"
    assert unickpt.diff(SAVED, unickpt.convert(url, tmp_path / "out", to="universal")).same and unickpt.verify(url).ok
    with pytest.raises(unickpt.OutputError, match="is only read"):
        unickpt.convert(url, to="universal")
    with pytest.raises(unickpt.CheckpointNotFoundError, match="does not exist"):
        unickpt.open(f"{url}/typo")


@pytest.mark.parametrize(
    ("cloud", "root"),
    [
        *ROOTS.items(),
        ("az", "az://box@account.dfs.core.windows.net"),
        ("az", "az://account.dfs.core.windows.net/box"),
        ("hf", "hf://models/team/box"),
        ("hf", "hf://datasets/team/box@main"),
        ("hf", "hf://team/box@refs/pr/1"),
    ],
    indirect=["cloud"],
)
def test_every_spelling_leads_to_a_file_a_folder_and_the_root(cloud, root):
    weight = put_model(cloud, "run/last.pt")
    assert all(torch.equal(loaded_weight(f"{root}/{path}"), weight) for path in ("run", "run/last.pt"))
    cloud.files = files_in(tag_of(SAVED))
    assert unickpt.verify(root).ok


@every_cloud
def test_a_job_starts_afresh_only_while_a_listing_shows_nothing(cloud):
    assert loaded_weight(cloud.root) is None and loaded_weight(f"{cloud.root}/run") is None
    cloud.files["README.md"] = b"mine"
    assert loaded_weight(f"{cloud.root}/run") is None
    weight = put_model(cloud, "run/last.pt")
    assert torch.equal(loaded_weight(f"{cloud.root}/run"), weight)


@pytest.mark.parametrize(
    ("cloud", "url", "error", "cause"),
    [
        ("gs", "gs://typo", StorageError, "the bucket gs://typo does not exist"),
        ("az", "az://typo", StorageError, "the container az://typo does not exist"),
        ("az", "az://box@other.dfs.core.windows.net", UsageError, "is for the account account"),
        ("az", "az://box?sig=dummy-token", UsageError, "^An az:// URL takes no query"),
        ("hf", "hf://team/typo", StorageError, "the repository hf://team/typo does not exist"),
        ("hf", "hf://team/box@typo", StorageError, "its revision"),
    ],
    indirect=["cloud"],
)
def test_a_wrong_root_is_no_fresh_start(cloud, url, error, cause):
    put_model(cloud, "run/last.pt")
    for path in ("", "/run", "/run/last.pt"):
        with pytest.raises(error, match=cause):
            loaded_weight(url + path)


@pytest.mark.parametrize("cloud", ["hf"], indirect=True)
def test_a_wrong_token_or_an_account_alone_is_no_fresh_start(cloud, monkeypatch):
    with pytest.raises(UsageError, match="names no repository"):
        loaded_weight("hf://team")
    assert loaded_weight("hf://team/box/run") is None
    monkeypatch.setenv("HF_TOKEN", "expired")
    with pytest.raises(StorageError, match="HF_TOKEN"):
        loaded_weight("hf://team/box/run")


@every_cloud
def test_a_denial_is_no_fresh_start_and_shows_no_token(cloud):
    cloud.refuse = lambda path: 403
    with pytest.raises(Denied) as raised:
        loaded_weight(f"{cloud.root}/run")
    assert "dummy-token" not in str(raised.value)


@pytest.mark.parametrize("cloud", ["gs"], indirect=True)
@pytest.mark.parametrize(
    ("text", "is_denial"),
    [("401 Client Error", True), ("No access, 403", True), ("run/step-401 timed out", False), ("byte 4030", False)],
)
def test_only_a_status_makes_a_failure_a_denial(text, is_denial, cloud, monkeypatch):
    """What is denied beside a checkpoint counts as absent."""

    def fail(*_, **__):
        raise OSError(text)

    put_run(cloud)
    monkeypatch.setattr("gcsfs.GCSFileSystem._cat_file", fail)
    with pytest.raises(StorageError) as raised:
        unickpt.open(f"{cloud.root}/run")
    assert isinstance(raised.value, Denied) == is_denial


@every_cloud
def test_the_last_listing_shows_a_file_that_has_changed(cloud):
    put_model(cloud, "run/last.pt")
    stores.forget(everything=True)
    stamps = source.list_stamps(source.absolute(f"{cloud.root}/run"))
    source.require_unchanged(stamps)
    put_model(cloud, "run/last.pt")
    with pytest.raises(unickpt.DamagedCheckpointError, match="changed while"):
        source.require_unchanged(stamps)
