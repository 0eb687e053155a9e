"""No secret in a URL reaches a message, an attribute, a pickle, another rank or the commands' output."""

import copy
import ftplib
import pickle
import traceback
import uuid
from pathlib import Path

import fsspec
import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from launching import WITHOUT_TORCH, run
from lbsummary import DummySummary, Summary, SummaryError, SummaryWarning, SummaryWriter
from lbsummary._base import urls
from lbsummary._base.urls import public_location, without_secrets
from lbsummary._cli import main
from lbsummary._dropin import handle

PASSWORD, TOKEN = "hunter-SECRET", "SECRET%2Bsignature"


class Vault(MemoryFileSystem):
    """A driver that needs a password, and whose errors quote all that it was given."""

    protocol, cachable, is_down = "vault", False, False

    def __init__(self, password=None, url_query=None, **_options):
        super().__init__()
        self.given = password, url_query
        if password != PASSWORD:
            self.fail()

    def fail(self):
        try:
            raise KeyError(self.given)
        except KeyError as error:
            raise ftplib.error_perm(f"530 no login with {self.given[0]!r} and SECRET+signature") from error

    def pipe_file(self, path, data):
        if Vault.is_down:
            self.fail()
        super().pipe_file(path, data)

    @classmethod
    def _strip_protocol(cls, path):
        return fsspec.utils.infer_storage_options(path)["path"] if "://" in path else path

    @staticmethod
    def _get_kwargs_from_urls(url):
        options = fsspec.utils.infer_storage_options(url)
        return {name: options.get(name) for name in ("password", "url_query")}


@pytest.fixture
def vault(monkeypatch):
    """A URL with secrets, and the same without."""
    fsspec.register_implementation("vault", Vault, clobber=True)
    monkeypatch.setattr(urls, "_known_secrets", set())
    name = uuid.uuid4().hex
    return f"vault://me:{PASSWORD}@host/{name}?sig={TOKEN}", f"vault://host/{name}"


def all_that_is_said(error):
    said = ""
    while error is not None:
        said += repr(error) + "".join(traceback.format_exception_only(error))
        error = error.__cause__ or error.__context__
    return said


@pytest.mark.parametrize(
    ("url", "public"),
    [
        ("ftp://me:SECRET@host:21/run@2", "ftp://host:21/run@2"),
        ("ftp://me@mail.org:1S@E:CRET@host/run", "ftp://host/run"),
        ("ftp://me:12345@host/run", "ftp://host/run"),
        ("s3://KEY:SE/CR+E/T@bucket/run@2", "s3://bucket/run@2"),
        ("s3://KEY:/SECRET@bucket/run", "s3://bucket/run"),
        ("ftp://me:S?E#C'R::ET@host/run", "ftp://host/run"),
        ("ftp:/me:SECRET@host/run", "ftp:/host/run"),
        ("https://SECRET@host/run#access_token=SECRET", "https://host/run"),
        ("https://host:8080?who=a@b&X-Amz-Signature=SECRET", "https://host:8080"),
        ("zip://run?SECRET::simplecache::sftp://me:SECRET@host/a?b=SECRET", "zip://run::simplecache::sftp://host/a"),
        ("abfs://container@account.net/run?sv=1&sig=SECRET", "abfs://container@account.net/run"),
        ("sftp://me@host:22/a:b@c#1", None),
        ("hdfs://[::1]:8020/run@2", None),
        ("runs/a:b@c", None),
    ],
)
def test_a_url_loses_its_secrets_and_nothing_else(url, public):
    assert public_location(url) == (public or url)
    sentence = "Why? Cannot open '{0}', nor {0}: ask me@host.\n({0})"
    assert without_secrets(sentence.format(url)) == sentence.format(public or url)


def test_a_quoted_path_loses_its_query_but_a_local_folder_keeps_its_name():
    assert (
        without_secrets("retries exceeded with url: /run?sig=SECRET (403)") == "retries exceeded with url: /run (403)"
    )
    assert [public_location(name) for name in ("runs/a?b=1", "file:///a?b=1")] == ["runs/a?b=1", "file:///a?b=1"]


@pytest.mark.parametrize("kind", [Summary, SummaryWriter])
def test_a_log_that_cannot_be_opened(vault, kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    url = vault[0]
    for logdir, cause in [
        (url.replace("hunter", "wrong"), "530 no login"),
        ("simplecache::" + url.replace("hunter", "a wrong"), "530 no login"),
        (url.replace("hunter", "SECRET/"), "cannot hold /"),
        (url.replace("vault", "nonsense"), "not known"),
        (Path(url), "lost a slash"),
    ]:
        with pytest.raises(SummaryError, match=cause) as caught:
            kind(logdir)
        assert "SECRET" not in all_that_is_said(caught.value) and "/host/" in str(caught.value)
    assert not list(tmp_path.iterdir())


def test_an_outage(vault, monkeypatch):
    writer = SummaryWriter(vault[0])
    monkeypatch.setattr(Vault, "is_down", True)
    with pytest.raises(OSError, match="530") as embedding:
        writer.add_embedding(np.ones((1, 1)))
    with pytest.warns(SummaryWarning) as warned, pytest.raises(SummaryError, match="530") as closing:
        writer.add_scalar("loss", 1, 0)
        writer.add_scalars("lines", {"a": 1}, 0)
        writer.close()
    said = [str(warning.message) for warning in warned]
    assert sum("530" in text for text in said) == 2
    assert "SECRET" not in "".join([*said, all_that_is_said(embedding.value), all_that_is_said(closing.value)])


def test_attributes_and_pickles_hold_none_and_a_copy_still_writes(vault, monkeypatch, capsys):
    url, public = vault
    with Summary(url) as summary, SummaryWriter(url) as writer:
        writer.add_scalars("lines", {"a": 7}, 0)
        assert list(writer.all_writers) == [public]
        for one in (summary, writer, writer.summary, DummySummary(url), SummaryWriter(url, write_to_disk=False)):
            assert one.logdir == public and b"SECRET" not in pickle.dumps(one) and "SECRET" not in repr(vars(one))
    stored = pickle.dumps(writer)
    for tag, again in {"reopened": writer, "copied": copy.deepcopy(writer), "loaded": pickle.loads(stored)}.items():
        with again:
            again.add_scalar(tag, 1, 0)
    assert main(["show", url]) == 0
    out = capsys.readouterr().out
    assert all(word in out for word in ("reopened", "copied", "loaded", "lines/a")) and "SECRET" not in out
    monkeypatch.setattr(handle, "_whole_urls", {})  # As in another process.
    with pytest.raises(SummaryError, match=r"does not hold the credentials.*Construct a SummaryWriter"):
        pickle.loads(stored).add_scalar("loss", 1, 0)


def test_the_commands(vault, capsys):
    url, wrong = vault[0], vault[0].replace("hunter", "wrong")
    for arguments in (["show", url], ["show", wrong], ["diff", wrong, url], ["inspect", url]):
        assert main(arguments) == 2
    with pytest.raises(SystemExit):
        main(["doctor", url])
    out, err = capsys.readouterr()
    assert err.count("vault://host/") == 5 and "SECRET" not in out + err


ON_RANKS = """
from job import rank, scenario
from lbsummary import Summary, SummaryWriter
with scenario("refused"):
    Summary("nonsense://me:SECRET@host/run")
with scenario("opened") as facts, SummaryWriter(f"memory://run{rank}?sig=SECRET", comm="world") as writer:
    facts["logdirs"] = [writer.logdir, writer.summary.logdir]
with scenario("crashed"), Summary("log") as summary:
    if rank == 0:
        raise OSError("x" * 180 + " ftp://me:SECRET-and-more@host/data")
    summary.flush()
"""


@pytest.mark.mpi
def test_other_ranks(tmp_path):
    job = run(tmp_path, "-c", ON_RANKS, launcher="mpirun", ranks=2, env=WITHOUT_TORCH)
    assert "in 'nonsense://host/run'" in job.result("refused", 1)["message"]
    assert job.result("opened", 1)["logdirs"] == ["memory://run0"] * 2
    assert " ftp://host/data" in job.result("crashed", 1)["message"]
