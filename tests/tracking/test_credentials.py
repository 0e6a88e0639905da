"""No test here opens a connection: the errors are raised by mocks, or by parsers."""

import logging
import os
import random
import re
import sqlite3
from contextlib import closing
from pathlib import Path
from urllib.parse import quote, unquote

import pytest
import requests
import sqlalchemy
from urllib3.util import parse_url

from ddb.tracking import mlflow_writer
from ddb.tracking.credentials import (
    encode_userinfo,
    redact_log_record,
    redact_secrets,
    strip_credentials,
)
from ddb.tracking.outbox import Outbox
from tests.support.tracking import open_client

WORDS = ("Xq7zz", "wv9Kk", "jjY3h")
TEMPLATES = {
    "http://me:{}@host:5000": "http://host:5000",
    "https://{}@host/mlflow": "https://host/mlflow",
    "postgresql+psycopg2://me:{}@host/db": "postgresql+psycopg2://host/db",
    "postgresql://me@host/db?password={}": "postgresql://host/db",
    "postgresql:///db?host=a&password={}&port=5": "postgresql:///db?host=a&port=5",
    "http://host?token={}": "http://host",
}


def generate_passwords(count):
    rng = random.Random(0)
    separators = [*"/@#?&= :+;é\\", "%2F", "%40", "://"]
    for _ in range(count):
        yield f"{WORDS[0]}{rng.choice(separators)}{WORDS[1]}{rng.choice(separators)}{WORDS[2]}"


def has_secret(text):
    return any(word.lower() in text.lower() for word in WORDS)


def test_no_part_of_a_password_is_shown_however_a_library_splits_the_uri(monkeypatch):
    for password in generate_passwords(40):
        for template, expected in TEMPLATES.items():
            monkeypatch.setenv("MLFLOW_REGISTRY_URI", uri := template.format(password))
            assert strip_credentials(uri) == expected
            quoted = [uri, quote(uri), requests.utils.requote_uri(uri)]
            for parse in (parse_url, lambda text: tuple(sqlalchemy.make_url(text))):
                try:
                    quoted.append(repr(parse(uri)))
                except Exception as error:
                    quoted.append(str(error))
            assert not has_secret(redact_secrets("\n".join(quoted))), uri


def test_password_with_reserved_characters_reaches_the_right_host():
    for password in generate_passwords(100):
        parsed = parse_url(encode_userinfo(f"http://me:{password}@host:5000"))
        assert (parsed.host, unquote(parsed.auth)) == ("host", unquote(f"me:{password}"))
        parsed = sqlalchemy.make_url(encode_userinfo(f"postgresql://me:{password}@host/db"))
        assert (parsed.host, parsed.password) == ("host", unquote(password))


@pytest.mark.parametrize(
    "uri",
    [
        "https://hub.example.org/user/me@example.org/mlflow",
        "https://me:pw@hub.example.org/user/me@example.org",
        "postgresql://host/db?password=a@b",
        "sqlite:////home/me@example/runs.db",
    ],
)
def test_valid_uri_with_an_at_sign_after_its_host_is_not_encoded(uri):
    assert encode_userinfo(uri) == uri


def test_token_is_redacted_in_a_logged_traceback(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", WORDS[0])
    error = ValueError(f"bad header Bearer {WORDS[0]}")
    record = logging.makeLogRecord({"msg": "failed", "exc_info": (ValueError, error, None)})
    assert redact_log_record(record)
    assert logging.Formatter().format(record) == "failed\nValueError: bad header Bearer ***"


@pytest.mark.parametrize("is_uri_set", [True, False])
@pytest.mark.parametrize(
    "uri", ["http://me:Xq7zz/wv9Kk jjY3h@host", "postgresql://me@host/db?password=Xq7zz"]
)
def test_outbox_of_the_first_release_loses_its_password_and_keeps_its_entries(
    ddb, project, monkeypatch, uri, is_uri_set
):
    def refuse_connection(root):
        raise ConnectionError(f"cannot reach {uri}")

    outbox = Outbox(project)
    outbox.destination = (
        re.sub(r"(?<=://)[^/\s]*@", "", uri) + " my roads"
    )  # as that release stored it
    outbox.open_run("key", {"title": "run", "tags": {}, "inputs": {}, "started": 0})
    outbox.add_entries("key", "metric", [("loss", 2.0)])
    with closing(sqlite3.connect(outbox.directory / "outbox.db")) as database, database:
        database.execute("UPDATE runs SET is_open = 0")
    os.environ["MLFLOW_EXPERIMENT_NAME"] = "my roads"
    output = "" if is_uri_set else ddb("sync")[1]
    with monkeypatch.context() as patch:
        patch.setattr(mlflow_writer, "open_experiment", refuse_connection)
        patch.setenv("MLFLOW_TRACKING_URI", uri)
        output += ddb("sync")[1]
        assert [entry.kind for entry in Outbox(project).get_pending_entries()] == [
            "status",
            "metric",
        ]
    assert "://host" in output and not has_secret(output)
    assert not has_secret(Path(".resume/outbox/outbox.db").read_text("latin-1"))
    assert ddb("sync", "--here")[0]
    assert open_client().search_runs(["1"])[0].data.metrics == {"loss": 2}
