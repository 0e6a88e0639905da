"""Keep the credentials of MLflow's URIs out of messages, logs and the outbox."""

import logging
import os
import re
from typing import NamedTuple
from urllib.parse import quote, unquote

DATABASE_SCHEMES = ("sqlite", "postgres", "mysql", "mssql")
URI_VARIABLES = ("MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI")
SECRET_VARIABLES = ("MLFLOW_TRACKING_PASSWORD", "MLFLOW_TRACKING_TOKEN", "PGPASSWORD")
# Query parameters that identify a store. Any other may hold a credential.
PUBLIC_PARAMETER = re.compile(
    r"(host|hostaddr|port|dbname|database|service|options|unix_socket|sslmode|driver|charset)=",
    re.IGNORECASE,
)
HOST_AND_PATH = re.compile(r"(\[[^\]]*\]|[^:/?#@\s]*)(:\d+)?(/[^?]*)?")
QUERY_START = re.compile(r"\?[\w.-]+=")
CREDENTIAL_PARAMETER = re.compile(r"[?&][\w.-]*(user|pass|pwd|token|secret|key)[\w.-]*=", re.I)
QUALIFIED_HOST = re.compile(r"(localhost|[\w-]+(\.[\w-]+)+)(:\d+)?")
MIN_SUBSTRING_LENGTH = 4  # a shorter part of a secret is redacted only as a whole word
REDACTED = "***"


class ParsedUri(NamedTuple):
    scheme: str  # with "://"
    userinfo: str
    location: str  # host, port and path
    query: str


def parse_uri(uri: str) -> ParsedUri:
    """Unlike `urlsplit`, accept reserved characters that are not percent-encoded in a password."""
    scheme = match[0] if (match := re.match(r"[\w+.-]+://", uri)) else ""
    rest = uri.removeprefix(scheme)
    # The userinfo ends at the last "@", unless that is in a file path or in the query.
    userinfo_end = -1 if rest.startswith("/") else rest.rfind("@")
    for query in QUERY_START.finditer(rest, 0, max(userinfo_end, 0)):
        separator = rest.rfind("@", 0, query.start())
        location = rest[separator + 1 : query.start()]
        is_query = "/" in location or CREDENTIAL_PARAMETER.search(rest, query.start())
        if is_query and HOST_AND_PATH.fullmatch(location):
            userinfo_end = separator
            break
    location, _, query_text = rest[userinfo_end + 1 :].partition("?")
    return ParsedUri(scheme, rest[: max(userinfo_end, 0)], location, query_text)


def strip_credentials(uri: str) -> str:
    scheme, _, location, query = parse_uri(uri)
    public = "&".join(filter(PUBLIC_PARAMETER.match, query.split("&")))
    return f"{scheme}{location}{'?' if public else ''}{public}"


def encode_userinfo(uri: str) -> str:
    """Percent-encode the userinfo, or a client would take part of a password for the host."""
    scheme, userinfo, _, _ = parse_uri(uri)
    authority, slash, _ = userinfo.partition("/")
    if slash and QUALIFIED_HOST.fullmatch(authority.rpartition("@")[2]):
        return uri  # valid as it is: the last "@" is in its path
    return scheme + quote(userinfo, safe="%:") + uri[len(scheme + userinfo) :]


def _find_secrets(uri: str) -> list[str]:
    parsed = parse_uri(uri)
    user, _, password = parsed.userinfo.partition(":")
    private = [item for item in parsed.query.split("&") if not PUBLIC_PARAMETER.match(item)]
    token = "" if parsed.scheme.startswith(DATABASE_SCHEMES) else user  # as HTTP servers take it
    return [token, password, *(item.split("=", 1)[-1] for item in private)]


def _build_pattern(secret: str) -> str:
    """Match `secret` with any of its characters percent-encoded."""
    pattern = "".join(
        f"(?:{re.escape(character)}|{''.join(f'%{byte:02x}' for byte in os.fsencode(character))})"
        for character in secret
    )
    is_short = len(secret) < MIN_SUBSTRING_LENGTH
    return rf"(?:(?<![^\W_])|(?<=%\w\w)){pattern}(?![^\W_])" if is_short else pattern


def redact_secrets(message: object) -> str:
    """Libraries quote a URI whole, re-encoded, or split at a reserved character of its password."""
    text = str(message)
    uris = [uri for name in URI_VARIABLES if (uri := os.environ.get(name))]
    secrets = {os.environ.get(name, "") for name in SECRET_VARIABLES}
    for uri in uris:
        secrets.update(_find_secrets(uri))
        for spelling in (uri, encode_userinfo(uri)):
            text = text.replace(spelling, strip_credentials(uri))
    secrets |= {unquote(secret) for secret in secrets}
    secrets |= {
        part for secret in secrets for part in re.findall(r"[a-zA-Z0-9]+|[^\W_a-zA-Z0-9]+", secret)
    }
    if longest_first := sorted(filter(None, secrets), key=len, reverse=True):
        text = re.sub("|".join(map(_build_pattern, longest_first)), REDACTED, text, flags=re.I)
    return re.sub(r"(?<=://)[^/\s]*@", "", text)  # other URIs, such as a proxy's


def redact_log_record(record: logging.LogRecord) -> bool:
    """A filter for a logging handler."""
    text = redact_secrets(logging.Formatter().format(record))  # includes the traceback
    record.msg, record.args, record.exc_info, record.exc_text = text, (), None, None
    return True
